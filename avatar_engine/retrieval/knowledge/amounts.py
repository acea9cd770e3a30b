"""Reading a column of text as numbers."""

import re
from collections import Counter
from collections.abc import Sequence
from math import isfinite

import numpy as np

from avatar_engine.core.data import Array

_NUMERIC_SHARE = 0.8
_BLANKS = frozenset(["", "-", "?", "n/a", "na", "nan", "none", "null", "unknown"])


def _style(thousands: str, point: str) -> tuple[re.Pattern[str], dict[int, str | int | None]]:
    whole = rf"\d{{1,3}}(?:[{thousands}]\d{{3}})+|\d+"
    number = rf"(?:(?:{whole})(?:[{point}]\d+)?|[{point}]\d+)(?:[eE][-+]?\d+)?"
    pattern = re.compile(rf"([-+]?)([^\w\s.,+-]|[A-Z]{{3}} )? ?({number}) ?(\D{{0,8}})", re.ASCII)
    return pattern, {**dict.fromkeys(map(ord, thousands)), ord(point): "."}


_STYLES = (_style(", '", "."), _style(". \u202f'", ","))  # French has a narrow space


def percentiles(values: Sequence[str]) -> Array:
    """Each value's percentile less a half, and 0 for one that is missing; none for a text column.

    A column is numeric if most of what is filled in is numbers in one style and with one unit,
    such as "£1,234.50" or "12,5 kg".
    """
    counts = Counter(values)
    filled = sum(count for value, count in counts.items() if value.casefold() not in _BLANKS)
    read = (_numbers(counts, *style) for style in _STYLES)
    parsed = max(read, key=lambda each: sum(map(counts.__getitem__, each)))
    if not parsed or sum(map(counts.__getitem__, parsed)) < _NUMERIC_SHARE * filled:
        return np.empty(0, np.float32)
    numbers = np.fromiter((parsed.get(value, np.nan) for value in values), float, len(values))
    known = np.sort(numbers[np.isfinite(numbers)])
    place = np.searchsorted(known, numbers) + np.searchsorted(known, numbers, "right")
    return np.where(np.isfinite(numbers), place / (2 * len(known)) - 0.5, 0).astype(np.float32)


def _numbers(
    counts: Counter[str], pattern: re.Pattern[str], plain: dict[int, str | int | None]
) -> dict[str, float]:
    matches = [match for value in counts if (match := pattern.fullmatch(value))]
    units = Counter[tuple[str, ...]]()
    for match in matches:
        units[match.group(2, 4)] += counts[match[0]]
    usual = max(units, key=units.__getitem__, default=None)
    found = ((m[0], float(m[1] + m[3].translate(plain))) for m in matches if m.group(2, 4) == usual)
    return {value: number for value, number in found if isfinite(number)}
