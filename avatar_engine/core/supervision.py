"""The record of what the supervisor did to a step."""

from dataclasses import dataclass, field
from typing import Literal

from avatar_engine.core.usage import Usage

Trigger = Literal["report", "error", "loop", "interval", "long"]
Action = Literal["approve", "provide_guidance", "correct_observation", "run_verification"]

CUT = "[Supervisor: shortened."
"""It opens the note on an observation that has lost something."""


@dataclass(frozen=True, slots=True)
class Intervention:
    """With no `action` it failed, and `note` says why.

    It `removed` this many tokens from the observation, which the agent's model then read `reads`
    times. A hint removes fewer than none.
    """

    trigger: Trigger
    action: Action | None
    note: str = ""
    usage: Usage = field(default=Usage())
    removed: int = 0
    reads: int = 1

    @property
    def saving(self) -> int:
        """In tokens, net of its own cost, had the agent done the same without it."""
        return self.removed * self.reads - self.usage.tokens
