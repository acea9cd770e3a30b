"""Reading a column of text as numbers."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from avatar_engine.core.data import Array

_NUMERIC_SHARE = 0.8
_BLANKS = frozenset(["", "-", "?", "n/a", "na", "nan", "none", "null", "unknown"])


def _style(thousands: str, point: str) -> tuple[re.Pattern[str], dict[int, str | int | None]]:
    whole = rf"\d{{1,3}}(?:[{thousands}]\d{{3}})+|\d+"
    number = rf"(?:(?:{whole})(?:[{point}]\d+)?|[{point}]\d+)(?:[eE][-+]?\d+)?"
    pattern = re.compile(rf"([-+]?)([^\w\s.,+-]|[A-Z]{{3}} )? ?({number}) ?(\D{{0,8}})", re.ASCII)
    return pattern, {**dict.fromkeys(map(ord, thousands)), ord(point): "."}


_STYLES = (_style(", '", "."), _style(". '", ","))


def percentiles(values: Sequence[str]) -> Array | None:
    """Each value's percentile less a half, and 0 for one that is missing; None for a text column.

    A column is numeric if most of what is filled in is numbers in one style and with one unit,
    such as "£1,234.50" or "12,5 kg".
    """
    filled = sum(value.casefold() not in _BLANKS for value in values)
    numbers = max(
        (_numbers(values, *style) for style in _STYLES), key=lambda x: np.isfinite(x).sum()
    )
    known = np.sort(numbers[np.isfinite(numbers)])
    if not len(known) or len(known) < _NUMERIC_SHARE * filled:
        return None
    place = np.searchsorted(known, numbers) + np.searchsorted(known, numbers, "right")
    return np.where(np.isfinite(numbers), place / (2 * len(known)) - 0.5, 0).astype(np.float32)


def _numbers(
    values: Sequence[str], pattern: re.Pattern[str], plain: dict[int, str | int | None]
) -> Array:
    matches = [pattern.fullmatch(value) for value in values]
    units = Counter(match.group(2, 4) for match in matches if match)
    usual = max(units, key=units.__getitem__, default=None)
    return np.array(
        [
            float(m[1] + m[3].translate(plain)) if m and m.group(2, 4) == usual else np.nan
            for m in matches
        ]
    )
