"""From a group's rollouts to their rewards, and to what is learned from them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from avatar_engine.agents.hook import Hook
from avatar_engine.core.data import Array
from avatar_engine.core.example import Example
from avatar_engine.core.trajectory import GOOD, Trajectory
from avatar_engine.models.chat import Sampled
from avatar_engine.models.local.template import thinks
from avatar_engine.train import adaptive, rewards
from avatar_engine.train.context import TrainingContext
from avatar_engine.train.groups import Group
from avatar_engine.train.pool import Pool
from avatar_engine.train.rewards import GradedGroup

_LEAST_DEVIATION = 0.25  # so that a small saving weighs less than a right answer


class Grader:
    """Every rollout runs to its end, and gets the user's `reward` or else ET-Agent's."""

    def __init__(self, context: TrainingContext, reward: rewards.Reward | None) -> None:
        self._context, self._reward = context, reward

    @property
    def hooks(self) -> Sequence[Hook]:
        return ()

    @property
    def max_output_tokens(self) -> int | None:
        return self._context.models.endpoints["actor"].max_output_tokens

    def first_look(self, size: int) -> int:
        """The rollouts after which a group that `is_mastered` gets no more."""
        return size

    def is_mastered(self, group: Group, round: int) -> bool:
        return False

    def graded(self, group: Group, round: int) -> GradedGroup:
        return GradedGroup(
            turns=group.turns,
            scores=[np.nan if each.score is None else each.score for each in group.trajectories],
            calls=[each.tool_calls for each in group.trajectories],
            rewards=self._rewards(group.example, group.trajectories, round).tolist(),
        )

    def advantages(self, group: GradedGroup) -> Array:
        return rewards.advantages(np.array(group.rewards))

    def _rewards(self, example: Example, rollouts: Sequence[Trajectory], round: int) -> Array:
        if self._reward:
            seconds = self._context.task.metric_timeout
            return rewards.from_user(self._reward, example, rollouts, seconds)
        settings = self._context.settings.rl
        decay = settings.sigma_decay**round
        return rewards.shaped(rollouts, settings.sigma_calls * decay, settings.sigma_length * decay)


class AdaptiveGrader(Grader):
    """It saves work by what the stored successes show, so it is for the built-in reward alone."""

    def __init__(self, context: TrainingContext, pool: Pool) -> None:
        super().__init__(context, None)
        self._pool = pool

    @cached_property
    def hooks(self) -> Sequence[Hook]:
        calls = adaptive.usual_calls(self._pool)
        return [adaptive.GivingUp(calls)] if calls else []

    @cached_property
    def max_output_tokens(self) -> int | None:
        """Successes say nothing of how long a student will think."""
        own = self._context.models.endpoints["actor"]
        usual = None if thinks(own.template_variables()) else adaptive.longest_turn(self._pool)
        return min(filter(None, [own.max_output_tokens, usual]))

    def first_look(self, size: int) -> int:
        return min(size, adaptive.FIRST_LOOK)

    def is_mastered(self, group: Group, round: int) -> bool:
        found = self._rewards(group.example, group.trajectories, round)
        return bool(found.min() >= GOOD and np.ptp(found) < adaptive.LEAST_SPREAD)

    def graded(self, group: Group, round: int) -> GradedGroup:
        def learned(turns: list[Sampled], rollout: Trajectory) -> list[Sampled]:
            return turns if rollout.score else adaptive.to_blame(turns, rollout)

        turns = [*map(learned, group.turns, group.trajectories)]
        return replace(super().graded(group, round), turns=turns)

    def advantages(self, group: GradedGroup) -> Array:
        """A group with no success has none, nor has one that nearly ties."""
        known = [reward for reward in group.rewards if not math.isnan(reward)]
        if max(known, default=0) <= 0 or np.ptp(known) < adaptive.LEAST_SPREAD:
            return np.zeros(len(group.rewards))
        return rewards.advantages(np.array(group.rewards), _LEAST_DEVIATION)

    def _rewards(self, example: Example, rollouts: Sequence[Trajectory], round: int) -> Array:
        return super()._rewards(example, [self._counted(example, x) for x in rollouts], round)

    def _counted(self, example: Example, rollout: Trajectory) -> Trajectory:
        """One that was given up is a plain miss, and so is one that was right by luck.

        One whose answer the cap cut short gets no reward, since it might have been right.
        """
        if rollout.error == adaptive.GIVEN_UP:
            return replace(rollout, status="ok", error=None)
        if rollout.status == "ok" and rollout.error:
            return replace(rollout, score=None)
        is_judged = rollout.score and not self._context.settings.smart.on
        is_lucky = is_judged and self._pool.luck(example, rollout.steps)
        return replace(rollout, score=0) if is_lucky else rollout
