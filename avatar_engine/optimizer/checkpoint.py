"""Where a search stood at the end of its last whole epoch or stage."""

from typing import Any, Literal

from pydantic import Field, model_validator

from avatar_engine.core.comparison import Selection
from avatar_engine.core.data import Data
from avatar_engine.core.policy import Policy
from avatar_engine.core.stage import StageName

CHECKPOINT_FORMAT = 2


class Checkpoint(Data, frozen=True):
    """`best` runs from the incumbent, which scored `val`, down to the baseline.

    `idle` counts epochs in a row with no acceptance. `ended` is why the search is over, unless
    that was a limit, which can be raised. `pending` stages of training come before the next epoch.
    `pace` has the seconds that a query takes, by policy.

    `tries` and `selection` are the gate's. The search must beat the last of `best`, or the one that
    is `released` places above it: format 1 kept no tries, so what it had saved stands.
    """

    format: Literal[1, 2] = 2
    epoch: int
    best: tuple[Policy, ...]
    val: float
    rng: dict[str, Any]
    idle: int = 0
    ended: str | None = None
    pending: tuple[StageName, ...] = ()
    pace: dict[str, float] = Field(default_factory=dict)
    tries: tuple[tuple[float, ...], ...] = ()
    selection: Selection | None = None
    released: int = 0

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, saved: dict[str, Any]) -> dict[str, Any]:
        return (
            {"released": len(saved.get("best", ())) - 1} | saved
            if saved.get("format") == 1
            else saved
        )

    @property
    def start(self) -> Policy:
        return self.best[-1 - self.released]

    @property
    def shipped(self) -> tuple[Policy, ...]:
        """From the policy to ship down to the baseline."""
        proven = self.selection and self.selection.shipped
        return self.best if proven else self.best[-1 - self.released :]
