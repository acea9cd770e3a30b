"""Running an actor over examples and judging what it did."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from avatar_engine.core.example import Example
from avatar_engine.core.policy import Policy
from avatar_engine.core.progress import progress
from avatar_engine.core.trajectory import Trajectory
from avatar_engine.task.task import Task


class Acts(Protocol):
    def __call__(self, policy: Policy, examples: Sequence[Example]) -> Iterable[Trajectory]:
        """A trajectory for each example, in order."""


def rollout(
    actor: Acts, policy: Policy, task: Task, examples: Sequence[Example], label: str
) -> list[Trajectory]:
    judged = []
    with progress(label, len(examples)) as advance:
        for example, trajectory in zip(examples, actor(policy, examples), strict=True):
            judged.append(task.judge(example, trajectory))
            advance(1)
    return judged


def scores(trajectories: Iterable[Trajectory]) -> list[float]:
    """For reports, in which every query counts and one without a score counts as 0."""
    return [trajectory.score or 0.0 for trajectory in trajectories]
