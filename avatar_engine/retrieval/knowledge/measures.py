"""The numbers that nodes have: their numeric fields, and the counts of their edges."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from math import isfinite
from typing import NamedTuple

import numpy as np

from avatar_engine.core import text
from avatar_engine.core.data import Array
from avatar_engine.models.cache import cached_arrays
from avatar_engine.retrieval.knowledge.graph import Graph
from avatar_engine.retrieval.knowledge.nodes import Nodes
from avatar_engine.retrieval.knowledge.units import Unit, unit_of
from avatar_engine.retrieval.signals import Measure

_VERSION = "2"  # raise when numbers are read in another way
_NUMERIC_SHARE = 0.8
_MISSING = frozenset(["", "-", "?", "n/a", "na", "nan", "none", "null", "unknown"])
_DATE = re.compile(r"(\d{4})-(\d\d)(?:-(\d\d)(?:[T ].*)?)?")
_DATES = "date"


class Numbers(NamedTuple):
    """A field's value for each node, or NaN. `label` is what stands beside them, such as "kg".

    A date is its year and a fraction.
    """

    values: Array
    label: str

    @property
    def are_dates(self) -> bool:
        return self.label == _DATES


class Measures:
    """`graph` is called only if edges are counted."""

    def __init__(self, nodes: Nodes, graph: Callable[[], Graph]) -> None:
        self._nodes, self._graph = nodes, graph
        self.values = lru_cache(maxsize=32)(self._values)
        self.types = lru_cache(maxsize=1024)(self._types)
        self.percentiles = lru_cache(maxsize=32)(self._percentiles)

    @cached_property
    def fields(self) -> dict[str, Numbers]:
        found = {}
        for name, column in self._nodes.fields.items():
            read = partial(_as_arrays, column)
            values, label = cached_arrays("numbers", _VERSION + column.key, Numbers._fields, read)
            if len(values):
                found[name] = Numbers(values, str(label[0]))
        return found

    def unit(self, field: str) -> Unit | None:
        """By its values, or by the end of its name, as in `weight_kg`."""
        *start, last = text.spoken(field).split() or [""]
        return unit_of(self.fields[field].label) or (unit_of(last) if start or last[3:] else None)

    def _values(self, measure: Measure) -> Array:
        """For each node, or NaN. A count is NaN for the types of node that have no such edge."""
        nodes = self._nodes
        if measure.field is not None:
            known = self.fields.get(measure.field)
            return known.values if known else np.full(len(nodes), np.nan)
        graph = self._graph()
        counts = graph.counts([graph.labels.get(hop, -1) for hop in measure.count]).astype(float)
        return np.where((np.bincount(nodes.types, counts) > 0)[nodes.types], counts, np.nan)

    def _types(self, measure: Measure) -> tuple[str, ...]:
        """The types of the nodes that have it."""
        codes = np.unique(self._nodes.types[np.isfinite(self.values(measure))])
        return tuple(self._nodes.type_names[code] for code in codes)

    def _percentiles(self, field: str) -> Array:
        """Each value's percentile less a half, and 0 for one that is missing."""
        values = self.values(Measure(field=field))
        known = np.sort(values[np.isfinite(values)])
        place = np.searchsorted(known, values) + np.searchsorted(known, values, "right")
        shares = place / max(1, 2 * len(known)) - 0.5
        return np.where(np.isfinite(values), shares, 0).astype(np.float32)


def _as_arrays(values: Sequence[str]) -> list[Array]:
    numbers = read_numbers(values)
    return [numbers.values, np.array([numbers.label])]


def read_numbers(values: Sequence[str]) -> Numbers:
    """A column is numeric if most of what is filled in is dates, or numbers in one style and of
    one dimension, such as "£1,234.50" or "12,5 kg". Otherwise it has no values."""
    counts = Counter(values)
    filled = sum(count for value, count in counts.items() if value.casefold() not in _MISSING)
    readings = [
        *(_parse_numbers(counts, *style) for style in _NUMBER_FORMATS),
        _parse_dates(counts),
    ]
    parsed, label = max(readings, key=lambda each: sum(map(counts.__getitem__, each[0])))
    if not parsed or sum(map(counts.__getitem__, parsed)) < _NUMERIC_SHARE * filled:
        return Numbers(np.empty(0), "")
    numbers = (parsed.get(value, np.nan) for value in values)
    return Numbers(np.fromiter(numbers, float, len(values)), label)


def _number_format(
    thousands: str, point: str
) -> tuple[re.Pattern[str], dict[int, str | int | None]]:
    whole = rf"\d{{1,3}}(?:[{thousands}]\d{{3}})+|\d+"
    number = rf"(?:(?:{whole})(?:[{point}]\d+)?|[{point}]\d+)(?:[eE][-+]?\d+)?"
    pattern = re.compile(rf"([-+]?)([^\w\s.,+-]|[A-Z]{{3}} )? ?({number}) ?(\D{{0,8}})", re.ASCII)
    return pattern, {**dict.fromkeys(map(ord, thousands)), ord(point): "."}


_NUMBER_FORMATS = (
    _number_format(", '", "."),
    _number_format(". \u202f'", ","),
)  # French has a narrow space


def _parse_numbers(
    counts: Counter[str], pattern: re.Pattern[str], plain: dict[int, str | int | None]
) -> tuple[dict[str, float], str]:
    """Those that have the usual label, or a unit that converts to it."""
    matches = [
        (m, f"{m[2] or ''}{m[4]}".strip()) for value in counts if (m := pattern.fullmatch(value))
    ]
    labels = Counter[str]()
    for match, label in matches:
        labels[label] += counts[match[0]]
    usual = max(labels, key=labels.__getitem__, default="")
    factors, target = {usual: 1.0}, unit_of(usual)
    for label in labels:
        if target and (unit := unit_of(label)) and unit.dimension == target.dimension:
            factors[label] = unit.size / target.size
    found = (
        (match[0], float(match[1] + match[3].translate(plain)) * factors[label])
        for match, label in matches
        if label in factors
    )
    return {value: number for value, number in found if isfinite(number)}, usual


def _parse_dates(counts: Counter[str]) -> tuple[dict[str, float], str]:
    dates = {value: year for value in counts if (year := as_year(value)) is not None}
    return dates, _DATES


def as_year(date: str) -> float | None:
    """An ISO date as its year and a fraction."""
    if not (match := _DATE.fullmatch(date)):
        return None
    return int(match[1]) + (int(match[2]) - 1) / 12 + (int(match[3] or 1) - 1) / 372
