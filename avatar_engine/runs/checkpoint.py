"""Where a search stood at the end of its last whole epoch or stage."""

from typing import Any, Literal

from pydantic import Field

from avatar_engine.core.data import Data
from avatar_engine.core.policy import Policy
from avatar_engine.core.stage import StageName

CHECKPOINT_FORMAT = 1


class Checkpoint(Data, frozen=True):
    """`best` runs from the incumbent, which scored `val`, down to the baseline.

    `idle` counts epochs in a row with no acceptance. `ended` is why the search is over, unless
    that was a limit, which can be raised. `pending` stages of training come before the next epoch.
    `pace` has the seconds that a query takes, by policy.
    """

    format: Literal[1] = 1
    epoch: int
    best: tuple[Policy, ...]
    val: float
    rng: dict[str, Any]
    idle: int = 0
    ended: str | None = None
    pending: tuple[StageName, ...] = ()
    pace: dict[str, float] = Field(default_factory=dict)
