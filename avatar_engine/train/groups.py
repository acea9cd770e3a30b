"""Groups of rollouts for RL, through the agent's own loop, with ARPO's branching."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from avatar_engine.agents.episode import Episode
from avatar_engine.core import workers
from avatar_engine.core.example import Example
from avatar_engine.core.policy import Policy
from avatar_engine.core.trajectory import Trajectory
from avatar_engine.models.chat import Sampled
from avatar_engine.models.model import Model
from avatar_engine.train.workshop import Workshop

_FORK, _FORK_PER_ENTROPY = 0.5, 0.2


@dataclass
class Rollout:
    """A fork has its parent's `turns` so far. It is not forked again at the turn that made it."""

    episode: Episode
    turns: list[Sampled] = field(default_factory=list)
    forked_at: int = 0


@dataclass
class Group:
    example: Example
    rollouts: list[Rollout]
    done: list[Trajectory] = field(default_factory=list)


@dataclass
class Graded:
    """What is learned from a group, rollout by rollout. A score or reward may be NaN."""

    turns: list[list[Sampled]]
    scores: list[float]
    calls: list[int]
    rewards: list[float]


def fork_chance(turns: Sequence[Sampled]) -> float:
    """It rises with how much less sure the model is after the latest result than at the start."""
    rise = (turns[-1].entropy or 0) - (turns[0].entropy or 0)
    return float(np.clip(_FORK + _FORK_PER_ENTROPY * rise, 0, 1))


def sample(
    shop: Workshop,
    policy: Policy,
    model: Model,
    examples: Sequence[Example],
    rng: np.random.Generator,
) -> list[Group]:
    """All rollouts take each turn together. Under ARPO, half start from the prompt. The others
    are forks, which take a turn after a tool's result again, or fresh ones if slots are left."""
    agent, size = shop.agent, shop.settings.rl.group
    starts, groups = agent.episodes(policy, examples), [Group(e, []) for e in examples]

    def seed() -> int:
        return int(rng.integers(2**31))

    def fill(group: Group, start: Episode, count: int) -> None:
        group.rollouts += [Rollout(start.fork(seed())) for _ in range(count - len(group.rollouts))]

    for group, start in zip(groups, starts, strict=True):
        fill(group, start, (size + 1) // 2 if shop.settings.rl.algorithm == "arpo" else size)
    while live := [(g, r) for g in groups for r in g.rollouts if r.episode.status is None]:
        before = [rollout.episode.fork(seed()) for _, rollout in live]
        episodes = [rollout.episode for _, rollout in live]
        replies = workers.each(lambda e: agent.turn(e, model), episodes, agent.at_once(model))
        for (group, rollout), earlier, reply in zip(live, before, list(replies), strict=True):
            if reply is None or reply.sampled is None:
                continue
            shared, rollout.turns = rollout.turns, [*rollout.turns, reply.sampled]
            may_fork = len(shared) > rollout.forked_at and len(group.rollouts) < size
            if may_fork and rng.random() < fork_chance(rollout.turns):
                group.rollouts.append(Rollout(earlier, shared, len(shared)))
        for group, start in zip(groups, starts, strict=True):
            if all(rollout.episode.status for rollout in group.rollouts):
                fill(group, start, size)
    ended = [(g.example, r.episode) for g in groups for r in g.rollouts]
    done = shop.finished([episode for _, episode in ended], [example for example, _ in ended])
    for number, group in enumerate(groups):
        group.done = done[number * size : (number + 1) * size]
        for trajectory in group.done:
            shop.recorder.made(policy, group.example, trajectory, "rl", None)
    return groups
