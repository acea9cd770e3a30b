"""A table's row, and its cells as text, as lists and as references to ids."""

import ast
import json
import logging
import math
import re
import warnings
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from avatar_engine.core.data import encodable
from avatar_engine.core.errors import InputError
from avatar_engine.retrieval.knowledge.nodes import Nodes

log = logging.getLogger(__name__)


INPUT = "input "
"""Starts the role of a column that task.toml lists among its inputs."""
Columns = Mapping[str, Sequence[str]]
"""For each column that the caller knows, the names it may go by, in order of preference."""
Records = Iterator[tuple[str, Mapping[str, Any]]]

Grid = Iterator[tuple[str, Sequence[Any]]]
"""Each row's place and cells."""

_BETWEEN_WORDS = re.compile(r"[\s_-]+")
_CLOSING = {"[": "]", "(": ")", "{": "}"}
_QUOTED = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)\s*+,?""")
_NESTED = re.compile(r"\{|\[\s*[{\[]")
_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
_LONGEST_LITERAL = 1_000_000  # Python's parser takes hundreds of bytes for each character

_WHOLE = re.compile(r"([0-9]+)(?:\.0+)?")
_ROUNDED = re.compile(r"\d[.,]\d+E\+\d\d")


class NoColumnError(InputError):
    """A table lacks a column that it needs, so it may be another table."""


class Formatted(str):
    """The value of a workbook's cell, where its number format has it `shown` in another way."""

    shown: str


@dataclass(frozen=True, slots=True)
class Row:
    """`values` holds the known columns, under the caller's names, and `extra` all the others.

    `names` gives the file's own name for each of the known columns.
    """

    where: str
    values: Mapping[str, Any]
    extra: Mapping[str, Any]
    names: Mapping[str, str] = field(default_factory=dict)

    def updated(self, values: Mapping[str, Any], without: Container[str] = ()) -> "Row":
        """With these values, and `without` the other columns that they were made from."""
        extra = self.extra
        if without:
            extra = {name: cell for name, cell in extra.items() if name not in without}
        return Row(self.where, {**self.values, **values}, extra, self.names)

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.where}: {problem}")

    def text(self, column: str) -> str:
        return as_text(self.values.get(column))

    def need(self, column: str) -> str:
        if value := self.text(column):
            return value
        raise self.error(f"{column} is empty. Fill it in or remove the row.")

    def items(self, column: str, separators: str, known: Container[str] = ()) -> tuple[str, ...]:
        """A list, given as one, as JSON or Python text, or joined by one of `separators`.

        Of the ways to divide a text, one that gives only `known` items is preferred.
        """
        if column not in self.values:
            return ()
        return tuple(dict.fromkeys(filter(None, self.listed(column, separators, known))))

    def listed(self, column: str, separators: str, known: Container[str] = ()) -> list[str]:
        """The same with its repeats and blanks, for a list in which positions count."""
        value = self.values.get(column)
        if not isinstance(value, list | tuple | np.ndarray):
            value = self._divided(column, separators, known)
        return list(map(as_text, value))

    def _divided(self, column: str, separators: str, known: Container[str]) -> Sequence[Any]:
        if not (value := self.text(column)) or value in known:
            return [value]
        if (listed := literal_list(value)) is not None:
            return listed
        if value[0] == "[" and value[-1] != "]":
            raise self.error(f'{column} is not a valid list: {value[:60]!r}. Write ["a", "b"].')
        bare = value[1:-1] if _CLOSING.get(value[0]) == value[-1] else value
        ways = [bare.split(mark) for mark in separators if mark in bare]
        for way in (*ways, re.split(f"[{re.escape(separators)}]", bare), bare.split()):
            if all(item in known for item in filter(None, map(as_text, way))):
                return way
        return ways[0] if ways else [bare if value[0] == "[" else value]


def literal_list(text: str) -> list[Any] | None:
    """A list as JSON, Python or NumPy write it, or a tuple or set; None for any other text."""
    if not text or _CLOSING.get(text[0]) != text[-1] or len(text) > _LONGEST_LITERAL:
        return None
    with suppress(ValueError, RecursionError):
        parsed = json.loads(text, parse_float=str)  # 1.10 may be another id than 1.1
        return parsed if isinstance(parsed, list) and _flat(parsed) else None
    with suppress(*_UNREADABLE), warnings.catch_warnings(action="ignore"):
        # NumPy puts no commas between strings, and Python would join those into one.
        parsed = ast.literal_eval("[" + _QUOTED.sub(r"\1,", text[1:-1]) + "]")
        return parsed if _flat(parsed) and "_" not in _QUOTED.sub("", text) else None
    return None


def nested(cell: Any) -> Any:
    """The object or list of objects in a cell, where JSON or pandas wrote it out as text."""
    if not isinstance(cell, str) or len(cell) > _LONGEST_LITERAL or not _NESTED.match(cell):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    with suppress(*_UNREADABLE), warnings.catch_warnings(action="ignore"):
        tree = ast.parse(re.sub(r"\}\s*\n\s*\{", "}, {", cell), mode="eval")
        return ast.literal_eval(_ArraysAsLists().visit(tree))
    return cell


class _ArraysAsLists(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.expr:
        is_array = isinstance(node.func, ast.Name) and node.func.id == "array"
        return self.visit(node.args[0]) if is_array and node.args else node


def _flat(items: Sequence[Any]) -> bool:
    return all(isinstance(item, str | int | float | None) for item in items)


def as_text(value: Any) -> str:
    """A cell as text. A whole number reads the same whether it was stored as 17 or 17.0."""
    if isinstance(value, str) and value.isascii():
        return value.strip()
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, list | tuple | np.ndarray):
        return "; ".join(filter(None, map(as_text, value)))
    if isinstance(value, dict):
        return "; ".join(f"{as_text(key)}: {as_text(item)}" for key, item in value.items())
    return encodable(str(value).replace("\xa0", " ").strip())


def as_shown(value: Any) -> str:
    """A cell as its author sees it, for a model to be shown the same."""
    return value.shown if isinstance(value, Formatted) else as_text(value)


def column_key(name: str) -> str:
    return _BETWEEN_WORDS.sub("_", as_text(name).casefold())


def absent(header: Sequence[str], required: Columns) -> list[str]:
    """The roles that none of these column names has."""
    keys = set(map(column_key, header))
    return [role for role, names in required.items() if keys.isdisjoint(map(column_key, names))]


def no_column(path: Path, role: str, name: str, found: Sequence[str]) -> NoColumnError:
    hint = f'Rename the column, or put {role} = "its name" under [columns] in task.toml.'
    return NoColumnError(
        f"{path}: there is no {name!r} column (found: {', '.join(found[:12]) or 'none'}). "
        + ("It is one of the task's inputs." if role.startswith(INPUT) else hint)
    )


class References:
    """An id as it is written comes first. Failing that, 17, 17.0 and 017 are one number."""

    def __init__(self, known: Nodes | Mapping[str, object]) -> None:
        self._known, self._warned = known, False

    def __contains__(self, written: object) -> bool:
        return written in self._known or bool(self._equal(str(written)))

    def __call__(self, where: str, written: str) -> str:
        """The id, or else the text as it is."""
        if written in self._known:
            return written
        if not (equal := self._equal(written)):
            return unrounded(where, written)
        if (whole := written.partition(".")[0]) in equal:
            return whole
        if len(equal) > 1:
            raise InputError(
                f"{where}: {written!r} could be the id {' or '.join(map(repr, equal))}. Write it "
                "in full, in a column that is formatted as text."
            )
        if not self._warned:
            self._warned = True
            log.warning("%s: %r is read as the id %r, and so on.", where, written, equal[0])
        return equal[0]

    def _equal(self, written: str) -> list[str]:
        whole = _WHOLE.fullmatch(written)
        return self._by_value.get(whole[1].lstrip("0"), []) if whole else []

    @cached_property
    def _by_value(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        ids = self._known.ids if isinstance(self._known, Nodes) else self._known
        for whole in filter(None, map(_WHOLE.fullmatch, ids)):
            found.setdefault(whole[1].lstrip("0"), []).append(whole[0])
        return found


def unrounded(where: str, written: str) -> str:
    if _ROUNDED.fullmatch(written):
        raise InputError(
            f"{where}: a spreadsheet has rounded the id {written} and lost its digits. Format the "
            "column as text, and fill it in again."
        )
    return written
