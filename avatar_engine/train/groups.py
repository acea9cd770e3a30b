"""Sampling a group of rollouts for each question: all from the prompt, or with ARPO's forks."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from avatar_engine.agents.agent import Agent
from avatar_engine.agents.hook import Hook
from avatar_engine.agents.loop import Episode
from avatar_engine.core import workers
from avatar_engine.core.example import Example
from avatar_engine.core.policy import Policy
from avatar_engine.core.trajectory import Trajectory
from avatar_engine.models.chat import Reply, Sampled
from avatar_engine.models.model import Model
from avatar_engine.train.context import TrainingContext
from avatar_engine.train.players import Draft

_FORK, _FORK_PER_ENTROPY = 0.5, 0.2


@dataclass
class Group:
    """The rollouts of one question: what the model wrote in each, and how each ended."""

    example: Example
    turns: list[list[Sampled]] = field(default_factory=list)
    trajectories: list[Trajectory] = field(default_factory=list)


@dataclass
class _Branch:
    """A fork has its parent's `turns` so far. It is not forked again at the turn that made it."""

    episode: Episode
    turns: list[Sampled] = field(default_factory=list)
    forked_at: int = 0


@dataclass(frozen=True)
class Sampler:
    context: TrainingContext
    policy: Policy
    model: Model
    rng: np.random.Generator
    hooks: Sequence[Hook] = ()

    def fill(self, groups: Sequence[Group], size: int) -> None:
        """Add rollouts until each group has so many. A world or a user cannot be forked."""
        context, agent = self.context, self.context.agent
        owners = [group for group in groups for _ in range(size - len(group.turns))]
        if not owners:
            return
        if agent and context.settings.rl.algorithm == "arpo" and not context.task.is_interactive:
            turns, trajectories = self._forked(agent, groups, size)
        else:
            turns, trajectories = self._from_the_prompt([group.example for group in owners])
        for group, own, trajectory in zip(owners, turns, trajectories, strict=True):
            group.turns.append(own)
            group.trajectories.append(trajectory)
            context.recorder.made(self.policy, group.example, trajectory, "rl", None)

    def _seed(self) -> int:
        return int(self.rng.integers(2**31))

    def _from_the_prompt(
        self, examples: Sequence[Example]
    ) -> tuple[list[list[Sampled]], list[Trajectory]]:
        turns: list[list[Sampled]] = [[] for _ in examples]

        def heard(number: int, reply: Reply) -> None:
            turns[number] += filter(None, [reply.sampled])

        drafts = [Draft(example, seed=self._seed(), hooks=self.hooks) for example in examples]
        return turns, self.context.play(self.policy, drafts, self.model, heard=heard)

    def _forked(
        self, agent: Agent, groups: Sequence[Group], size: int
    ) -> tuple[list[list[Sampled]], list[Trajectory]]:
        """All rollouts take each turn together. Half start from the prompt. The others are forks,
        which take a turn after a tool's result again, or fresh ones if slots are left."""
        starts = agent.episodes(self.policy, [group.example for group in groups])
        for start in starts:
            start.hooks += self.hooks
        slots = [size - len(group.turns) for group in groups]
        trees = [
            [_Branch(start.fork(self._seed())) for _ in range((count + 1) // 2)]
            for start, count in zip(starts, slots, strict=True)
        ]
        while live := [(n, b) for n, own in enumerate(trees) for b in own if not b.episode.status]:
            before = [branch.episode.fork(self._seed()) for _, branch in live]
            episodes = [branch.episode for _, branch in live]
            replies = workers.each(
                lambda e: e.step(self.model), episodes, agent.at_once(self.model)
            )
            for (n, branch), earlier, reply in zip(live, before, list(replies), strict=True):
                if reply is None or reply.sampled is None:
                    continue
                shared, branch.turns = branch.turns, [*branch.turns, reply.sampled]
                may_fork = len(shared) > branch.forked_at and len(trees[n]) < slots[n]
                if may_fork and self.rng.random() < fork_chance(branch.turns):
                    trees[n].append(_Branch(earlier, shared, len(shared)))
            for own, start, count in zip(trees, starts, slots, strict=True):
                if all(branch.episode.status for branch in own):
                    own += [_Branch(start.fork(self._seed())) for _ in range(count - len(own))]
        episodes = [branch.episode for own in trees for branch in own]
        scored = self.context.scored([e.example for e in episodes], agent.play(episodes))
        return [branch.turns for own in trees for branch in own], scored


def fork_chance(turns: Sequence[Sampled]) -> float:
    """It rises with how much less sure the model is after the latest result than at the start."""
    rise = (turns[-1].entropy or 0) - (turns[0].entropy or 0)
    return float(np.clip(_FORK + _FORK_PER_ENTROPY * rise, 0, 1))
