"""The record of one stage of training."""

from typing import Literal

from avatar_engine.core.data import Data
from avatar_engine.core.policy import Adapter

StageName = Literal["distill", "rl"]


class Stage(Data, frozen=True):
    """It ran after `epoch`, from the policy `start`. It has no `adapter` if it learned nothing.

    `rows` are the trajectories that it trained on, counting repeats, and `dropped` those that were
    too long. `loss` and `reward` are means over its first and its last steps.
    """

    name: StageName
    epoch: int
    start: str
    adapter: Adapter | None
    steps: int
    rows: int
    tokens: int
    seconds: float
    dropped: int = 0
    loss: tuple[float, float] | None = None
    reward: tuple[float, float] | None = None
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        said = f"{self.steps:,} steps on {self.rows:,} trajectories in {self.seconds:,.0f} s"
        name, ends = ("reward", self.reward) if self.reward else ("loss", self.loss)
        return f"{said}, {name} {ends[0]:.3f} → {ends[1]:.3f}" if ends else said
