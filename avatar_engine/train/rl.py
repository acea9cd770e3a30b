"""Curriculum RL: rounds of sampling and clipped policy updates, with a decaying sigma."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from avatar_engine.agents.hook import Hook
from avatar_engine.core.data import Array
from avatar_engine.core.progress import Advance, progress
from avatar_engine.core.trajectory import GOOD, Trajectory
from avatar_engine.models.budget import BudgetError
from avatar_engine.models.local.template import thinks
from avatar_engine.models.model import Model
from avatar_engine.train import adaptive, rewards
from avatar_engine.train.groups import Group, Sampler
from avatar_engine.train.losses import Item, chosen
from avatar_engine.train.pareto import pareto_select
from avatar_engine.train.pool import Pool
from avatar_engine.train.rewards import GradedGroup
from avatar_engine.train.stage import StageTrainer

_RATE = 1e-4
_LEAST_DEVIATION = 0.25  # so that a small saving weighs less than a right answer
_PROBING = 0.4  # of a round's time
_KEPT = 0.5  # of the questions probed
_SIZES = {"cuda": (1024, 64)}
_SMALL_SIZES = (128, 16)
"""Questions in a round's pool, and in a batch."""


class CurriculumRL:
    """A round takes its questions adaptively, by Pareto sampling, or else at random."""

    def __init__(self, trainer: StageTrainer, reward: rewards.Reward | None) -> None:
        self._trainer, self._context, self._state = trainer, trainer.context, trainer.state
        self._settings, self._reward = trainer.context.settings.rl, reward
        pool, batch = _SIZES.get(trainer.student.device.type, _SMALL_SIZES)
        self._pool, self._batch = self._settings.pool or pool, self._settings.batch or batch
        self._live = trainer.context.folder.training / "live"
        self._sampler: tuple[int, Model] | None = None
        self._seen: list[Array] = []
        self._is_adaptive = self._settings.adaptive and not self._settings.pareto
        self._is_shrewd = self._is_adaptive and reward is None
        """What is known of the built-in reward cannot be assumed of the user's own."""

    def run(self) -> list[str]:
        """Returns notes on how it went."""
        state, rounds = self._state, self._settings.rounds
        try:
            with progress("RL", 100) as advance:
                while state.round < rounds and self._trainer.timed < 1:
                    self._adaptive_round(advance) if self._is_adaptive else self._round(advance)
                    state.round += 1
                    state.questions, state.position, state.probed = None, 0, {}
        except BudgetError as error:
            if not state.steps:
                raise
            return [f"It ended early: {error}."]
        finally:
            shutil.rmtree(self._live, ignore_errors=True)
        return [] if state.steps else [f"Nothing was learned: {self._why_not()}."]

    @cached_property
    def _pool_at_start(self) -> Pool:
        return self._context.pool()

    def _adaptive_round(self, advance: Advance) -> None:
        """It ends early once half a pool of questions in a row have had nothing to teach."""
        state, settings, train = self._state, self._settings, self._context.task.train
        state.chances = state.chances or adaptive.first_chances(train, self._pool_at_start)
        size = min(self._pool, len(train))
        batches, idle = math.ceil(settings.passes * size / self._batch), 0
        while (
            state.position < batches
            and idle < size / 2
            and (self._passed < 1 or not state.position)
        ):
            numbers = adaptive.drawn(state.chances, self._batch, self._rng("draw", state.position))
            groups = self._sample(numbers, "batch", state.position)
            for number, group in zip(numbers, groups, strict=True):
                state.chances[number] = adaptive.next_chance(
                    state.chances[number], self._teaches(group)
                )
                idle = 0 if self._teaches(group) else idle + 1
            values = self._learn(groups)
            state.position += 1
            done = (state.round + state.position / batches) / settings.rounds
            self._trainer.report(advance, done, values)

    def _teaches(self, group: GradedGroup) -> bool:
        """Under adaptive sampling, a group with no success does not, nor one that nearly ties."""
        known = [reward for reward in group.rewards if not math.isnan(reward)]
        if not self._is_shrewd:
            return bool(rewards.advantages(np.array(known)).any())
        return max(known, default=0) > 0 and np.ptp(known) >= adaptive.LEAST_SPREAD

    def _round(self, advance: Advance) -> None:
        state, settings = self._state, self._settings
        if state.questions is None:
            train = self._context.task.train
            pool = self._rng("pool").permutation(len(train))[: self._pool].tolist()
            state.questions = self._probe(pool, advance) if settings.pareto else pool
        laps = [self._rng("lap", n).permutation(state.questions) for n in range(settings.passes)]
        batches = [
            lap[n : n + self._batch] for lap in laps for n in range(0, len(lap), self._batch)
        ]
        while state.position < len(batches) and (self._passed < 1 or not state.position):
            numbers = batches[state.position].tolist()
            known = [state.probed.pop(n) for n in numbers if n in state.probed]
            values = self._learn(known or self._sample(numbers, "batch", state.position))
            state.position += 1
            within = state.position / len(batches)
            within = _PROBING + (1 - _PROBING) * within if settings.pareto else within
            self._trainer.report(advance, (state.round + within) / settings.rounds, values)

    @property
    def _passed(self) -> float:
        """The share of this round's time that is gone."""
        return self._trainer.timed * self._settings.rounds - self._state.round

    def _probe(self, pool: Sequence[int], advance: Advance) -> list[int]:
        """The rollouts that choose the questions are also the first to be learned from."""
        state, found = self._state, self._state.probed
        while len(found) < len(pool) and (self._passed < _PROBING or not found):
            numbers = pool[len(found) : len(found) + self._batch]
            found |= zip(numbers, self._sample(numbers, "probe", len(found)), strict=True)
            within = _PROBING * len(found) / len(pool)
            self._trainer.report(advance, (state.round + within) / self._settings.rounds, {})
        spreads = np.array([self._spread(group) for group in found.values()])
        kept = pareto_select(spreads, max(self._batch, round(_KEPT * len(found))))
        state.probed = {pool[n]: found[pool[n]] for n in kept}
        self._fill_logprobs([*state.probed.values()])
        return [*state.probed]

    def _spread(self, group: GradedGroup) -> tuple[float, float]:
        """With the user's own reward, that stands for correctness."""
        own = np.array(group.rewards)
        if (known := ~np.isnan(own)).sum() < 2:
            return 0.0, 0.0
        scores = own if self._reward else np.nan_to_num(group.scores)
        calls = np.array(group.calls)[known] if np.ptp(own[known]) else [0]
        return round(float(np.std(scores[known])), 9), round(float(np.std(calls)), 9)

    def _sample(self, numbers: Sequence[int], *purpose: object) -> list[GradedGroup]:
        groups = [Group(self._context.task.train[number]) for number in numbers]
        policy, size = self._trainer.policy, self._settings.group
        sampler = Sampler(self._context, policy, self._model(), self._rng(*purpose), self._hooks)
        unsettled = groups
        if self._is_shrewd and size > adaptive.FIRST_LOOK:
            sampler.fill(groups, adaptive.FIRST_LOOK)
            unsettled = [group for group in groups if not self._is_mastered(group)]
        sampler.fill(unsettled, size)
        return [*map(self._graded, groups)]

    @cached_property
    def _hooks(self) -> list[Hook]:
        calls = adaptive.usual_calls(self._pool_at_start) if self._is_shrewd else None
        return [adaptive.GivingUp(calls)] if calls else []

    @cached_property
    def _cap(self) -> int | None:
        """Successes say nothing of how long a student will think, or of what a reward asks for."""
        own = self._context.models.endpoints["actor"]
        if not self._is_shrewd or thinks(own.template_variables()):
            return own.max_output_tokens
        caps = own.max_output_tokens, adaptive.longest_turn(self._pool_at_start)
        return min(filter(None, caps))

    def _is_mastered(self, group: Group) -> bool:
        found = self._shaped(group)
        return bool(found.min() >= GOOD and np.ptp(found) < adaptive.LEAST_SPREAD)

    def _shaped(self, group: Group) -> Array:
        """A rollout that was given up is a plain miss, and so is one that was right by luck.

        One whose answer the cap cut short gets no reward, since it might have been right.
        """
        settings, decay = self._settings, self._settings.sigma_decay**self._state.round

        def counted(rollout: Trajectory) -> Trajectory:
            if rollout.error == adaptive.GIVEN_UP:
                return replace(rollout, status="ok", error=None)
            if self._is_shrewd and rollout.status == "ok" and rollout.error:
                return replace(rollout, score=None)
            is_judged = self._is_shrewd and rollout.score and not self._context.settings.smart.on
            is_lucky = is_judged and self._pool_at_start.luck(group.example, rollout.steps)
            return replace(rollout, score=0) if is_lucky else rollout

        sigmas = settings.sigma_calls * decay, settings.sigma_length * decay
        return rewards.shaped([*map(counted, group.trajectories)], *sigmas)

    def _model(self) -> Model:
        """The back end gets the adapter anew after each update, under a new name."""
        trainer, steps = self._trainer, self._state.steps
        if self._sampler is None or self._sampler[0] != steps:
            shutil.rmtree(self._live, ignore_errors=True)
            folder = (
                str(trainer.student.save(self._live)) if steps else trainer.student.spec.adapter
            )
            sampling = {"temperature": self._settings.temperature, "max_output_tokens": self._cap}
            model = self._context.models.variant("actor", cached=False, adapter=folder, **sampling)
            self._sampler = steps, model
        return self._sampler[1]

    def _graded(self, group: Group) -> GradedGroup:
        trajectories = group.trajectories
        if self._reward:
            given = rewards.from_user(
                self._reward, group.example, trajectories, self._context.task.metric_timeout
            )
        else:
            given = self._shaped(group)
        self._seen.append(given)
        turns = [
            adaptive.to_blame(own, rollout) if self._is_shrewd and not rollout.score else own
            for own, rollout in zip(group.turns, trajectories, strict=True)
        ]
        return GradedGroup(
            turns=turns,
            scores=[np.nan if each.score is None else each.score for each in trajectories],
            calls=[each.tool_calls for each in trajectories],
            rewards=given.tolist(),
        )

    def _learn(self, batch: Sequence[GradedGroup]) -> dict[str, float]:
        settings, trainer = self._settings, self._trainer
        self._fill_logprobs(batch)
        lessons = [items for group in filter(self._teaches, batch) if (items := self._items(group))]
        rate, losses = trainer.rate(settings.learning_rate, _RATE), []
        for part in range(min(settings.updates, len(lessons))):
            items = [item for lesson in lessons[part :: settings.updates] for item in lesson]
            warm = min(1, (self._state.steps + 1) / 4)
            losses.append(trainer.step(items, rate * warm, settings.clip, settings.temperature))
        values = {
            "reward": np.concatenate([group.rewards for group in batch]),
            "score": np.concatenate([group.scores for group in batch]),
            "calls": np.concatenate([group.calls for group in batch]),
            "loss": np.array(losses),
        }
        return {k: float(np.nanmean(v)) for k, v in values.items() if not np.isnan(v).all()}

    def _items(self, group: GradedGroup) -> list[Item]:
        """Every chosen token gets its rollout's advantage, so a shared prefix gets their sum."""
        items: list[Item] = []
        gains = rewards.advantages(np.array(group.rewards), _LEAST_DEVIATION * self._is_shrewd)
        weighted = [*zip(group.turns, gains.tolist(), strict=True)]
        for rollout, gain in (
            adaptive.thinned(group.turns, gains) if self._is_adaptive else weighted
        ):
            turns = [Item(turn, gain) for turn in rollout if chosen(turn)]
            if gain and turns and self._trainer.fits(turns):
                items += turns
                self._state.rows += 1
        return sorted(items, key=lambda item: list(item.turn.prompt))

    def _fill_logprobs(self, batch: Sequence[GradedGroup]) -> None:
        """What the back end did not give is computed, before any update moves the weights."""
        limit, student = self._context.settings.train.max_length, self._trainer.student
        places = [
            (turns, number)
            for group in batch
            if self._teaches(group)
            for turns in group.turns
            for number, turn in enumerate(turns)
            if turn.logprobs is None and chosen(turn) and len(turn.prompt) < limit
        ]
        found = student.logprobs([turns[n] for turns, n in places], self._settings.temperature)
        for (turns, number), turn in zip(places, found, strict=True):
            turns[number] = turn

    def _why_not(self) -> str:
        known = [each[~np.isnan(each)] for each in self._seen]
        if not known:
            return "there was no time or round for a rollout"
        if self._state.dropped:
            return "the rollouts were too long"
        if not any(len(each) > 1 for each in known):
            return "no question had two rollouts with a reward"
        if any(len(each) and np.ptp(each) for each in known):
            return "the rollouts differed in neither correctness nor calls"
        return "the rollouts of each question had equal rewards"

    def _rng(self, *purpose: object) -> np.random.Generator:
        return self._context.rng("rl", self._context.recorder.epoch, self._state.round, *purpose)
