"""When the supervisor steps in, and the record of what it did."""

from dataclasses import dataclass, field
from typing import Literal

from pydantic import Field, TypeAdapter

from avatar_engine.core.data import Data
from avatar_engine.core.policy import Component
from avatar_engine.core.usage import Usage

Trigger = Literal["report", "error", "loop", "interval", "long"]
Action = Literal["approve", "provide_guidance", "correct_observation", "run_verification"]

CUT = "[Supervisor: shortened."
"""It opens the note on an observation that has lost something."""


class Thresholds(Data, frozen=True):
    """An observation of over `long` characters is tidied, and then cut down to `keep`.

    A loop is `window` equal calls in a row. Progress is reviewed every `interval` steps, and a
    sub-task gets up to `hints` pieces of guidance. 0 turns each off.
    """

    long: int = Field(default=200, ge=0)
    keep: int = Field(default=3000, ge=0)
    window: int = Field(default=3, ge=0)
    interval: int = Field(default=8, ge=0)
    hints: int = Field(default=2, ge=0)


SUPERVISOR = Component[Thresholds | None]("supervisor", TypeAdapter(Thresholds | None), None)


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
