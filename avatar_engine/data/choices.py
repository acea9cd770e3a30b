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
AnswerStyle = Literal["letter", "text", "from_0", "from_1"]
"""How an answer names its option."""

LABELLED = re.compile(r"\(?([A-Za-z]|\d\d?(?=[).:]\s))[).:]\s*(.*)", re.S)
_LABEL = re.compile(r"[(\[]?([A-Za-z]|\d\d?)[)\].:]?")
_POSITION = re.compile(r"([0-9]{1,2})(?:\.0+)?")
_BEFORE_LETTER = re.compile(r"\s+(?=\(?[B-Z][).:]\s)")
_STYLES: dict[AnswerStyle, str] = {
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


class _Answer(NamedTuple):
    """One right answer of a row, as its file gives it."""

    row: Row
    options: Options
    cell: Any


def as_options(given: str) -> str:
    """Options in any form that a file's cell can have, as a model is shown them."""
    return lettered_text(options_of(Row(OPTIONS, {OPTIONS: given}, {})).texts)


def lettered_text(options: Sequence[str]) -> str:
    return "\n".join(f"{key}) {text}" for key, text in zip(ascii_uppercase, options, strict=False))


def letter_columns(row: Row) -> list[str]:
    return list(takewhile(row.extra.__contains__, ascii_lowercase))


def options_of(row: Row) -> Options:
    """Repeated and blank options keep their places, since answers go by them."""
    if OPTIONS not in row.values:
        return Options([], [], [])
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


def with_letters(rows: Sequence[Row], named: AnswerStyle | None) -> list[Row]:
    """Each answer as the letters of the right options. All rows are read in one way."""
    by_row = [_answers(row) for row in rows]
    style = named or _answer_style([answer for answers in by_row for answer in answers])
    return [
        row.updated({"answer": [each for answer in answers for each in _letters(answer, style)]})
        if answers
        else row
        for row, answers in zip(rows, by_row, strict=True)
    ]


def _answers(row: Row) -> list[_Answer]:
    options, given = options_of(row), row.values.get("answer")
    if len(options.texts) == 1:
        raise row.error('there is only one option. Join them by |, or write ["a", "b"].')
    cells = given if isinstance(given, list) else [given]
    return [_Answer(row, options, cell) for cell in cells if options.texts and as_text(cell)]


def _answer_style(answers: Sequence[_Answer]) -> AnswerStyle | None:
    """The one that fits every answer. None if letters and texts are mixed."""
    picks = {style: [_position(answer, style) for answer in answers] for style in _STYLES}
    fitting = [style for style, found in picks.items() if None not in found]
    if "letter" in fitting and all(answer.options.labels for answer in answers):
        return "letter"
    if "from_0" in fitting:
        fitting = ["from_0"] if all(map(_is_index, answers)) else fitting
        fitting = [style for style in fitting if style != "from_1"]
    for answer in answers:
        _check_agree(answer, fitting)
    if not fitting:
        likeliest = min(picks, key=lambda style: picks[style].count(None))
        return likeliest if likeliest.startswith("from") else None
    if fitting[0].startswith("from") and (fitting[0] == "from_1" or 0 not in picks["from_0"]):
        message = "%s: each answer is read as %s. If that is wrong: %s"
        log.warning(message, answers[0].row.where, _STYLES[fitting[0]], _SETTING)
    return fitting[0]


def _is_index(answer: _Answer) -> bool:
    """Where cells have types, a number is not the text of an option that is a string."""
    given = answer.row.values.get(OPTIONS)
    has_numbers = isinstance(given, list) and any(isinstance(v, int | float) for v in given)
    return isinstance(answer.cell, int | float) and not has_numbers


def _check_agree(answer: _Answer, styles: Sequence[AnswerStyle]) -> None:
    places = {style: _position(answer, style) for style in styles}
    meant = {answer.options.texts[n]: style for style, n in places.items() if n is not None}
    if len(meant) > 1:
        either = " or ".join(f"{_STYLES[way]} ({text[:40]!r})" for text, way in meant.items())
        raise answer.row.error(
            f"the answer {as_shown(answer.cell)!r} could be {either}. {_SETTING}"
        )


def _letters(answer: _Answer, style: AnswerStyle | None) -> list[str]:
    """The option's own letter, then those of any others with the same text."""
    styles: list[AnswerStyle] = [style] if style else ["letter", "text"]
    _check_agree(answer, styles)
    place = next((n for way in styles if (n := _position(answer, way)) is not None), None)
    written, texts = as_shown(answer.cell), answer.options.texts
    if place is None and (style or _POSITION.fullmatch(written)):
        way = _STYLES[style] if style else "an option's letter or text"
        raise InputError(
            f"{answer.row.where}: the answer {written[:60]!r} is not {way}, as the others are. "
            f"There are {len(texts)} options. Correct it."
        )
    if place is None:
        return [written]  # the metric may understand it, and the task's check says if not
    twins = (n for n, text in enumerate(texts) if text == texts[place] and n != place)
    return [ascii_uppercase[n] for n in (place, *twins)]


def _position(answer: _Answer, style: AnswerStyle) -> int | None:
    options, written = answer.options, " ".join(as_shown(answer.cell).split())
    if style == "text":
        for same in (str, str.casefold):
            for items in (options.texts, options.written):
                if same(written) in (known := [*map(same, items)]):
                    return known.index(same(written))
        return None
    if style == "letter":
        label = (found[1] if (found := _LABEL.fullmatch(written)) else written).upper()
        for labels in (options.labels, list(ascii_uppercase[: len(options.texts)])):
            if label in labels:
                return labels.index(label)
        return None
    if not (found := _POSITION.fullmatch(as_text(answer.cell))):
        return None
    place = int(found[1]) - 1 if style == "from_1" else int(found[1])
    return place if 0 <= place < len(options.texts) else None
