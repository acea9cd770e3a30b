"""Where a step is taken: by which agent, for which task, and after what."""

from collections.abc import Sequence
from typing import NamedTuple

from avatar_engine.core.trajectory import Step


class Scene(NamedTuple):
    """`steps` are the agent's earlier ones. `outer` is the scene of the agent that called it."""

    task: str
    steps: Sequence[Step]
    agent: str | None = None
    outer: "Scene | None" = None

    @property
    def callers(self) -> list["Scene"]:
        """From the outermost agent down to this one."""
        return [*(self.outer.callers if self.outer else ()), self]

    def interventions(self, *, trigger: str | None = None, action: str | None = None) -> int:
        """How many there have been."""
        past = (each for step in self.steps for each in step.interventions)
        return sum(trigger in (None, x.trigger) and action in (None, x.action) for x in past)
