"""The options of multiple-choice questions."""

import re
from collections.abc import Sequence
from itertools import takewhile
from string import ascii_lowercase, ascii_uppercase

from avatar_engine.task.rows import Row, as_text

OPTIONS = "options"
_LETTERED = re.compile(r"\(?([A-Za-z])[).:]\s*(.*)", re.S)


def as_options(given: str) -> str:
    """Options in any form that a file's cell can have, as a model is shown them."""
    return lettered_text(options_of(Row(OPTIONS, {OPTIONS: given}, {})))


def options_of(row: Row) -> list[str]:
    """Without their letters. ArxivQA's lists can go on with stray headings and rationales."""
    value = row.values.get(OPTIONS, [row.extra[name] for name in letter_columns(row)])
    if isinstance(value, dict):
        value = value.get("text") or list(value.values())
    items = list(map(as_text, value)) if isinstance(value, list) else row.items(OPTIONS, "\n|;")
    lettered: list[str] = []
    for match in filter(None, map(_LETTERED.fullmatch, items)):
        if match[1].upper() == ascii_uppercase[len(lettered) : len(lettered) + 1]:
            lettered.append(match[2])
    if len(options := lettered if len(lettered) > 1 else items) > len(ascii_uppercase):
        raise row.error(f"there are {len(options)} options, and at most 26 can be lettered.")
    return [" ".join(option.split()) for option in options]


def letter_columns(row: Row) -> list[str]:
    """Options can also be the columns A, B, C and so on."""
    names = list(takewhile(lambda name: as_text(row.extra.get(name)), ascii_lowercase))
    return names if len(names) > 2 else []


def lettered_text(options: Sequence[str]) -> str:
    return "\n".join(f"{key}) {text}" for key, text in zip(ascii_uppercase, options, strict=False))


def letter_of(row: Row, answer: str) -> str:
    """A whole number that is no option's text counts the options from 0, as in MMLU."""
    options = options_of(row)
    if answer in options and not (isinstance(row.values.get("answer"), int) or answer.isalpha()):
        return ascii_uppercase[options.index(answer)]
    if answer.isascii() and answer.isdigit() and len(answer) < 3 and int(answer) < len(options):
        return ascii_uppercase[int(answer)]
    return answer
