"""A price on tokens and time, in units of the score. It decides between policies, and is never
part of a score that is reported."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from avatar_engine.core.data import Array
from avatar_engine.core.trajectory import Trajectory


@dataclass(frozen=True)
class Price:
    """The score, from 0 to 1, that 1,000 tokens of an episode are worth, and that a second is."""

    tokens: float = 0.0
    seconds: float = 0.0

    def __bool__(self) -> bool:
        return bool(self.tokens or self.seconds)

    def of(self, trajectories: Sequence[Trajectory]) -> Array:
        return np.array(
            [self.tokens * t.usage.tokens / 1000 + self.seconds * t.seconds for t in trajectories]
        )

    def change(self, before: Sequence[Trajectory], after: Sequence[Trajectory]) -> str:
        """In whatever has a price, such as "1,200 → 800 tokens a query"."""
        tokens = (f"{fmean(t.usage.tokens for t in side):,.0f}" for side in (before, after))
        seconds = (f"{fmean(t.seconds for t in side):.3g}" for side in (before, after))
        said = [f"{' → '.join(tokens)} tokens"] if self.tokens else []
        said += [f"{' → '.join(seconds)} s"] if self.seconds else []
        return f"{' and '.join(said)} a query"


FREE = Price()
