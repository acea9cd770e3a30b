"""The options of multiple-choice questions, and which of them an answer names."""

import logging
import re
from collections.abc import Sequence
from itertools import takewhile
from string import ascii_lowercase, ascii_uppercase
from typing import Any, Literal, NamedTuple

from avatar_engine.core.errors import InputError
from avatar_engine.data.rows import Row, as_shown, as_text, nested

log = logging.getLogger(__name__)

OPTIONS = "options"
Reading = Literal["letter", "text", "from_0", "from_1"]
"""How an answer names its option."""

LABELLED = re.compile(r"\(?([A-Za-z]|\d\d?(?=[).:]\s))[).:]\s*(.*)", re.S)
_LABEL = re.compile(r"[(\[]?([A-Za-z]|\d\d?)[)\].:]?")
_POSITION = re.compile(r"([0-9]{1,2})(?:\.0+)?")
_BEFORE_LETTER = re.compile(r"\s+(?=\(?[B-Z][).:]\s)")
_READINGS: dict[Reading, str] = {
    "letter": "an option's letter",
    "text": "an option's text",
    "from_0": "a position counted from 0",
    "from_1": "a position counted from 1",
}
_SETTING = 'Put option_answers = "text", "letter", "from_0" or "from_1" in task.toml.'


class Options(NamedTuple):
    """`labels` are the file's own letters or numbers, if any; `written` has them in front."""

    texts: list[str]
    labels: list[str]
    written: list[str]


class _Case(NamedTuple):
    row: Row
    options: Options
    answer: Any


def as_options(given: str) -> str:
    """Options in any form that a file's cell can have, as a model is shown them."""
    return lettered_text(options_of(Row(OPTIONS, {OPTIONS: given}, {})).texts)


def lettered_text(options: Sequence[str]) -> str:
    return "\n".join(f"{key}) {text}" for key, text in zip(ascii_uppercase, options, strict=False))


def letter_columns(row: Row) -> list[str]:
    return list(takewhile(row.extra.__contains__, ascii_lowercase))


def options_of(row: Row) -> Options:
    """Repeated and blank options keep their places, since answers go by them."""
    labels, written = _labels_and_items(row)
    written = [" ".join(item.split()) for item in written]
    while written and not written[-1]:
        written.pop()
    if len(written) > len(ascii_uppercase):
        raise row.error(f"there are {len(written)} options, and at most 26 can be lettered.")
    matches = [match for item in written if (match := LABELLED.fullmatch(item))]
    own, size = [match[1].upper() for match in matches], len(written)
    in_order = (list(ascii_uppercase[:size]), [str(n + 1) for n in range(size)])
    if size > 1 and own in in_order:
        return Options([match[2] for match in matches], own, written)
    return Options(written, [label.upper() for label in labels[:size]], written)


def _labels_and_items(row: Row) -> tuple[list[str], list[str]]:
    value = nested(row.values.get(OPTIONS))
    if isinstance(value, list) and all(isinstance(v, dict) and "text" in v for v in value):
        value = {key: [item.get(key) for item in value] for key in ("text", "label")}
    if isinstance(value, dict) and isinstance(value.get("text"), list):
        labels = value["label"] if isinstance(value.get("label"), list) else []
        return [*filter(None, map(as_text, labels))], [*map(as_text, value["text"])]
    if isinstance(value, dict):
        return [*map(as_text, value)], [*map(as_text, value.values())]
    if isinstance(value, list):
        return [], [*map(as_shown, value)]
    text = re.sub(r"\n\s*\n", "\n", as_text(value))
    if LABELLED.match(text):
        mark = next((mark for mark in "\n|;" if mark in text), None)
        return [], text.split(mark) if mark else _BEFORE_LETTER.split(text)
    return [], row.updated({OPTIONS: text}).listed(OPTIONS, "\n|;")


def with_letters(rows: Sequence[Row], named: Reading | None) -> list[Row]:
    """Each answer as the letters of the right options. All rows are read in one way."""
    by_row = [_cases(row) for row in rows]
    reading = named or _reading([case for cases in by_row for case in cases])
    return [
        row.updated({"answer": [each for case in cases for each in _letters(case, reading)]})
        if cases
        else row
        for row, cases in zip(rows, by_row, strict=True)
    ]


def _cases(row: Row) -> list[_Case]:
    options, given = options_of(row), row.values.get("answer")
    if len(options.texts) == 1:
        raise row.error('there is only one option. Join them by |, or write ["a", "b"].')
    answers = given if isinstance(given, list) else [given]
    return [_Case(row, options, answer) for answer in answers if options.texts and as_text(answer)]


def _reading(cases: Sequence[_Case]) -> Reading | None:
    """The one that fits every answer. None if letters and texts are mixed."""
    picks = {reading: [_position(case, reading) for case in cases] for reading in _READINGS}
    fitting = [reading for reading, found in picks.items() if None not in found]
    if "letter" in fitting and all(case.options.labels for case in cases):
        return "letter"
    if "from_0" in fitting:
        fitting = ["from_0"] if all(map(_is_index, cases)) else fitting
        fitting = [reading for reading in fitting if reading != "from_1"]
    for case in cases:
        _check_agree(case, fitting)
    if not fitting:
        likeliest = min(picks, key=lambda reading: picks[reading].count(None))
        return likeliest if likeliest.startswith("from") else None
    if fitting[0].startswith("from") and (fitting[0] == "from_1" or 0 not in picks["from_0"]):
        said = "%s: each answer is read as %s. If that is wrong: %s"
        log.warning(said, cases[0].row.where, _READINGS[fitting[0]], _SETTING)
    return fitting[0]


def _is_index(case: _Case) -> bool:
    """Where cells have types, a number is not the text of an option that is a string."""
    given = case.row.values.get(OPTIONS)
    has_numbers = isinstance(given, list) and any(isinstance(v, int | float) for v in given)
    return isinstance(case.answer, int | float) and not has_numbers


def _check_agree(case: _Case, readings: Sequence[Reading]) -> None:
    places = {reading: _position(case, reading) for reading in readings}
    meant = {case.options.texts[n]: reading for reading, n in places.items() if n is not None}
    if len(meant) > 1:
        either = " or ".join(f"{_READINGS[way]} ({text[:40]!r})" for text, way in meant.items())
        raise case.row.error(f"the answer {as_shown(case.answer)!r} could be {either}. {_SETTING}")


def _letters(case: _Case, reading: Reading | None) -> list[str]:
    """The option's own letter, then those of any others with the same text."""
    readings: list[Reading] = [reading] if reading else ["letter", "text"]
    _check_agree(case, readings)
    place = next((n for way in readings if (n := _position(case, way)) is not None), None)
    answer, texts = as_shown(case.answer), case.options.texts
    if place is None and (reading or _POSITION.fullmatch(answer)):
        way = _READINGS[reading] if reading else "an option's letter or text"
        raise InputError(
            f"{case.row.where}: the answer {answer[:60]!r} is not {way}, as the others are. There "
            f"are {len(texts)} options. Correct it."
        )
    if place is None:
        return [answer]  # the metric may understand it, and the task's check says if not
    twins = (n for n, text in enumerate(texts) if text == texts[place] and n != place)
    return [ascii_uppercase[n] for n in (place, *twins)]


def _position(case: _Case, reading: Reading) -> int | None:
    options, answer = case.options, " ".join(as_shown(case.answer).split())
    if reading == "text":
        for same in (str, str.casefold):
            for items in (options.texts, options.written):
                if same(answer) in (known := [*map(same, items)]):
                    return known.index(same(answer))
        return None
    if reading == "letter":
        label = (found[1] if (found := _LABEL.fullmatch(answer)) else answer).upper()
        for labels in (options.labels, list(ascii_uppercase[: len(options.texts)])):
            if label in labels:
                return labels.index(label)
        return None
    if not (found := _POSITION.fullmatch(as_text(case.answer))):
        return None
    place = int(found[1]) - 1 if reading == "from_1" else int(found[1])
    return place if 0 <= place < len(options.texts) else None
