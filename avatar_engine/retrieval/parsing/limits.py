"""Limits in a query, such as "under $50", "from 2 to 4 kg" or "at least three authors"."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from math import inf, isfinite

import numpy as np

from avatar_engine.core import text
from avatar_engine.core.data import Array
from avatar_engine.retrieval.knowledge.measures import Measures
from avatar_engine.retrieval.knowledge.units import Unit, unit_of
from avatar_engine.retrieval.parsing import english
from avatar_engine.retrieval.parsing.schema import Schema
from avatar_engine.retrieval.signals import Measure, Sense

_MAX_BOUNDS = 12
_CONTEXT_CHARS, _WORDS_BEFORE, _WORDS_AFTER = 80, 5, 3
_ROUNDING = 1e-9


def _amount(name: str) -> str:
    digits = r"\d{1,3}(?:,\d{3})+(?:\.\d+)?|\d{1,15}(?:\.\d+)?|\.\d+"
    spelled = "|".join(english.NUMBER_WORDS)
    return (
        rf"(?P<{name}_sign>[$€£¥₹] ?)?"
        rf"(?P<{name}>-?(?:{digits})(?![\d,.]?\d)|(?:{spelled})\b"
        r"|an?(?= (?:hundred|thousand|[mb]illion)))"
        rf"(?: ?(?P<{name}_times>{'|'.join(english.MULTIPLES)})\b)?"
    )


_AMOUNTS = re.compile(
    rf"(?<![\w.,-]){_amount('first')}"
    rf"(?:(?P<first_unit> ?[a-z$€£%]+)?(?P<link> ?[-–] ?| to | and ){_amount('second')})?"
    r"(?P<plus>\+)?(?: ?(?P<unit>[$€£%\"]|[a-z]+\b))?",
    re.IGNORECASE,
)
_SIDES = {  # whether it sets a floor, and whether the number itself is within it
    (False, False): "under below beneath before < prior_to",
    (False, True): "at_most up_to within until max maximum <= ≤",
    (True, False): "over above after beyond exceeding exceeds exceed > upwards_of",
    (True, True): "at_least min minimum since >= ≥",
}
_SIDE_OF = {w.replace("_", " "): side for side, words in _SIDES.items() for w in words.split()}
_BEFORE = re.compile(
    r"(?P<negation>(?:\bno|\bnot|n['’]t|\bnothing) (?:\w+ )?)?"
    rf"(?:(?P<side>(?<![\w<>])(?:{'|'.join(_SIDE_OF)}))|\b(?P<range>between|from)"
    r"|\b(?:(?P<degree>more|less|fewer) )?(?P<adjective>\w+) than)"
    r"(?: (?:of|about|around|the year|the|that of))? ?$",
    re.IGNORECASE,
)
_AFTER = re.compile(r" ?(?:(?:or|and|&) (\w+)|(max|min|maximum|minimum|at most|at least))\b", re.I)
_SIDES_AFTER = {"up": True, "upwards": True, "onwards": True, "tops": False}
_BREAK = re.compile(r"[,;.?!\d]|\b(?:and|but|or)\b", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Limit:
    """A node is within it if its measure is from `low` to `high`."""

    measure: Measure
    low: float = -inf
    high: float = inf

    def holds(self, values: Array) -> Array:
        return (values >= self.low) & (values <= self.high)

    def breaches(self, measures: Measures, types: Array) -> Array:
        """1 for each node outside it, and a half for one that lacks what its type usually has."""
        values = measures.values(self.measure)
        known = np.isfinite(values)
        lacking = ~known & (np.bincount(types, known) > 0)[types]
        return (known & ~self.holds(values)) + np.float32(0.5) * lacking


@dataclass(frozen=True, slots=True)
class Bound:
    """A number in a query with the words around it, before it is known what it limits.

    `numbers` has both ends of a range. Otherwise `floor` gives the side, if the wording does.
    `before` and `after` are the words nearest to it, in reading order.
    """

    start: int
    end: int
    numbers: tuple[float, ...]
    before: tuple[str, ...]
    after: tuple[str, ...]
    unit: Unit | None = None
    floor: bool | None = None
    inclusive: bool = True
    adjective: english.Adjective | None = None

    @property
    def words(self) -> tuple[str, ...]:
        """The nearest first."""
        return (*self.after[:1], *reversed(self.before), *self.after[1:])

    @property
    def has_noun(self) -> bool:
        """Whether a word that is no unit follows the number, as in "three authors"."""
        word = self.after[0]
        return bool(word) and not (self.unit or word in english.FUNCTION_WORDS)

    def on(self, schema: Schema, measure: Measure, floor: bool | None) -> Limit | None:
        """None if the side is unknown, or if the unit does not suit the measure."""
        numbers, field = list(self.numbers), measure.field
        own = schema.measures.unit(field) if field in schema.measures.fields and field else None
        if self.unit and own and self.unit.dimension == own.dimension:
            numbers = [number * self.unit.size / own.size for number in numbers]
        elif self.unit and own and (self.after[0], own.dimension) != ("pounds", "gbp"):
            return None
        known = schema.measures.fields.get(field or "")
        year = 1 - 1e-6 if known and known.are_dates else 0  # a year lasts to its last day
        slack = _ROUNDING * max(map(abs, [1, *numbers]))
        if len(numbers) == 2:
            return Limit(measure, min(numbers) - slack, max(numbers) + year + slack)
        if floor is None:
            return None
        if floor:
            return Limit(measure, low=numbers[0] + (-slack if self.inclusive else year + slack))
        return Limit(measure, high=numbers[0] + (year + slack if self.inclusive else -slack))


def find_bounds(query: str) -> Iterator[Bound]:
    """Every number of the query that could be a limit."""
    place = 0
    for _ in range(_MAX_BOUNDS):
        if not (match := _AMOUNTS.search(query, place)):
            return
        lead = query[max(0, match.start() - _CONTEXT_CHARS) : match.start()]
        said = _BEFORE.search(lead)
        if match["link"] == " and " and not (said and said["range"]):  # two numbers, and no range
            match = _AMOUNTS.search(query, place, match.start("link")) or match
        yield (bound := _bound(query, match, lead, said))
        place = bound.end


def _bound(query: str, match: re.Match[str], lead: str, said: re.Match[str] | None) -> Bound:
    written = match["unit"] or match["first_unit"] or ""
    sign = match["first_sign"] or match["second_sign"]
    is_attached = bool(match["unit"]) and query[match.start("unit") - 1] != " "
    unit = unit_of(written) if written.lower() != "in" or is_attached else None
    end = match.end() if unit or not match["unit"] else match.start("unit")
    numbers = [_number(match, name) for name in ("first", "second") if match[name]]
    if match["second_times"] and not match["first_times"]:  # "2 to 3 million"
        numbers[0] *= english.MULTIPLES[match["second_times"].lower()]
    if sign and written.lower() == "m":
        numbers = [1e6 * number for number in numbers]
    rest = query[match.start("unit") if match["unit"] else match.end() :][:_CONTEXT_CHARS]
    bound = Bound(
        start=match.start(),
        end=end,
        numbers=tuple(numbers),
        before=_last_words(lead),
        after=(*text.words(_BREAK.split(rest)[0])[:_WORDS_AFTER], "")[:_WORDS_AFTER],
        unit=unit_of(sign) if sign else unit,
        floor=True if match["plus"] else None,
    )
    if said and (sided := _sided(bound, said)):
        return replace(sided, start=bound.start - len(said[0]))
    for place in dict.fromkeys([end, match.end()]):
        if (later := _AFTER.match(query, place)) and len(numbers) == 1:
            word = (later[1] or later[2]).lower()
            adjective = english.comparative(word)
            floor = _SIDE_OF[word][0] if word in _SIDE_OF else _SIDES_AFTER.get(word)
            if adjective or floor is not None:
                floor = adjective.high if adjective else floor
                return replace(bound, end=later.end(), floor=floor, adjective=adjective)
    return bound


def _last_words(lead: str) -> tuple[str, ...]:
    return tuple(text.words(_BREAK.split(lead)[-1])[-_WORDS_BEFORE:])


def _sided(bound: Bound, said: re.Match[str]) -> Bound | None:
    """With the side that the words before it give."""
    if said["range"] or len(bound.numbers) == 2:
        return bound if len(bound.numbers) == 2 else None
    adjective = None
    if said["side"]:
        floor, inclusive = _SIDE_OF[said["side"].lower()]
    elif degree := (said["degree"] or "").lower():
        adjective = english.ADJECTIVES.get(said["adjective"].lower())
        floor, inclusive = (degree == "more") == (adjective.high if adjective else True), False
    elif adjective := english.comparative(said["adjective"].lower()):
        floor, inclusive = adjective.high, False
    else:
        return None
    if said["negation"]:
        floor, inclusive = not floor, not inclusive
    return replace(bound, floor=floor, inclusive=inclusive, adjective=adjective)


def _number(match: re.Match[str], name: str) -> float:
    written = match[name].lower().replace(",", "")
    number = float(written) if written[-1].isdecimal() else english.NUMBER_WORDS.get(written, 1)
    return number * english.MULTIPLES.get((match[f"{name}_times"] or "").lower(), 1)


def compared_with(query: str, start: int, end: int) -> Bound | None:
    """The bound, still without its number, if a name at this place follows "longer than"."""
    lead = query[max(0, start - _CONTEXT_CHARS) : start]
    if not (said := _BEFORE.search(lead)) or not said["adjective"]:
        return None
    return _sided(Bound(start - len(said[0]), end, (0.0,), _last_words(lead), ("",)), said)


def by_entity(
    schema: Schema, bound: Bound, nodes: Sequence[int], query: Sequence[str]
) -> Limit | None:
    """The limit whose number is that of the first of these nodes to have the measure."""
    sizes = (Measure(field=f) for kind in schema.kb.nodes.type_names for f in schema.sizes_of(kind))
    is_vague = bound.adjective is not None and bound.adjective.scale in english.VAGUE
    found = [*_named_readings(schema, bound, query), *((m, bound.floor) for m in sizes if is_vague)]
    for measure, floor in found:
        for value in schema.measures.values(measure)[list(nodes)].tolist():
            if isfinite(value):
                slack = _ROUNDING * max(1, abs(value))
                return (
                    Limit(measure, low=value + slack)
                    if floor
                    else Limit(measure, high=value - slack)
                )
    return None


def resolve(
    schema: Schema, senses: Sequence[Sense], bound: Bound, query: Sequence[str]
) -> Limit | None:
    """What the bound limits: by learned words, by named measures, or else by its unit and size.

    `query` has all the query's words.
    """
    stems = [*map(text.stem, bound.words)]
    learned = (
        (sense.measure, bound.floor if sense.high is None else sense.high)
        for sense in senses
        if sense.role == "limit" and text.stem(sense.word) in stems
    )
    implied = ((Measure(field=name), bound.floor) for name in _implied_fields(schema, bound))
    readings: Iterator[tuple[Measure, bool | None]] = chain(
        learned, _named_readings(schema, bound, query), implied
    )
    if suited := _in_its_unit(schema, bound, schema.measures.fields):
        readings = (reading for reading in readings if reading[0].field in suited)
    return next(filter(None, (bound.on(schema, *reading) for reading in readings)), None)


def _named_readings(
    schema: Schema, bound: Bound, query: Sequence[str]
) -> Iterator[tuple[Measure, bool | None]]:
    """The measures that its words speak of, likeliest first, each with its side."""
    on_scale = schema.on_scale(bound.adjective) if bound.adjective else []

    def fields(*names: str | None) -> Iterator[tuple[Measure, bool | None]]:
        for name in filter(None, names):  # to be older is to have a lower year
            is_turned = bound.adjective and (name, not bound.adjective.high) in on_scale
            yield Measure(field=name), not bound.floor if is_turned else bound.floor

    before, after = (
        [w for w in side if w not in english.FUNCTION_WORDS] for side in (bound.before, bound.after)
    )
    if bound.has_noun:
        yield from fields(schema.best_field(after[:2]))
        if count := schema.count(bound.after, query):
            yield count, bound.floor
    yield from fields(schema.best_field(before), schema.best_field(after) if bound.unit else None)
    yield from fields(*_in_its_unit(schema, bound, (name for name, _ in on_scale)))
    if not (bound.unit and bound.adjective and bound.adjective.scale in english.VAGUE):
        yield from fields(*(name for name, _ in on_scale if not bound.has_noun))
    for adjective in map(english.ADJECTIVES.get, after[:2] if bound.unit else ()):  # "5 km long"
        yield from fields(*(name for name, _ in schema.on_scale(adjective)) if adjective else ())


def _implied_fields(schema: Schema, bound: Bound) -> list[str]:
    fields = list(schema.measures.fields)
    if bound.unit:
        suited = _in_its_unit(schema, bound, fields)
        suited = suited or schema.fields_called(english.NOUNS_OF_UNITS.get(bound.unit.kind, ""))
        return sorted(suited, key=lambda name: not _spans(schema, name, bound))
    if bound.has_noun or (bound.floor is None and {"between", "from"}.isdisjoint(bound.before)):
        return []
    fitting = [name for name in fields if _spans(schema, name, bound)]
    is_time = not {"before", "after", "since", "until"}.isdisjoint(bound.before)
    usual = schema.on_scale(english.ADJECTIVES["new" if is_time else "dear"])
    return fitting if len(fitting) == 1 else [name for name, _ in usual if name in fitting]


def _in_its_unit(schema: Schema, bound: Bound, fields: Iterable[str]) -> list[str]:
    """The fields whose unit the bound's converts to."""
    if not bound.unit:
        return []
    units = ((name, schema.measures.unit(name)) for name in fields)
    return [name for name, unit in units if unit and unit.dimension == bound.unit.dimension]


def _spans(schema: Schema, field: str, bound: Bound) -> bool:
    """Whether the limit would part the field's values."""
    limit, (lowest, highest) = bound.on(schema, Measure(field=field), True), schema.extent(field)
    return limit is not None and any(
        lowest - 1 <= x <= highest + 1 for x in (limit.low, limit.high)
    )
