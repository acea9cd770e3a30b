"""JSON in fewer tokens, with every key and value kept: no needless quotes, and tables."""

import ast
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

_UNCLEAR = re.compile(r'[{}\[\]|"\x00-\x1f\x85\u2028\u2029]|[,:](?:\s|$)|^\s|\s$|^$')
_ODD_ESCAPE = re.compile(r"\\[^\\'nrtxuU]")  # Python would warn of it
_LITERAL = re.compile(r"-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?|true|false|null")


class _Number(str):
    """As it was written."""


def compacted(text: str) -> str | None:
    """None unless the text is an object or a list, in JSON or as Python prints them."""
    if (text := text.strip())[:1] + text[-1:] not in ("{}", "[]"):
        return None
    try:
        return _written(_parsed(text))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


def _parsed(text: str) -> Any:
    numbers: dict[str, Any] = dict.fromkeys(("parse_int", "parse_float", "parse_constant"), _Number)
    try:
        return json.loads(text, object_pairs_hook=_distinct, **numbers)
    except json.JSONDecodeError:
        value = None if _ODD_ESCAPE.search(text) else ast.literal_eval(text)
        if "".join(repr(value).split()) != "".join(text.split()):
            raise  # NumPy prints ['a' 'b'], which Python would read as one string
        return json.loads(json.dumps(value), object_pairs_hook=_distinct, **numbers)


def _distinct(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a key is given twice")
    return found


def _written(value: Any, tables: bool = True) -> str:
    if isinstance(value, dict | list) and tables and (table := _table(value)):
        return table
    if isinstance(value, dict):
        parts = (f"{_written(key)}: {_written(item, tables)}" for key, item in value.items())
        return f"{{{', '.join(parts)}}}"
    if isinstance(value, list):
        return f"[{', '.join(_written(item, tables) for item in value)}]"
    if isinstance(value, _Number):
        return value
    bare = isinstance(value, str) and not (_UNCLEAR.search(value) or _LITERAL.fullmatch(value))
    return value if bare else json.dumps(value, ensure_ascii=False)


def _table(value: Sequence[Any] | Mapping[str, Any]) -> str | None:
    """Records that mostly share their keys. Those of a list of lists are numbered by list."""
    named: list[tuple[str, Any]]
    title, named = "", [("", item) for item in value]
    if isinstance(value, Mapping):
        title, named = "(key)", [(_written(key), item) for key, item in value.items()]
    elif all(isinstance(group, list) and group for group in value):
        title, named = "(list)", [(str(n), x) for n, group in enumerate(value, 1) for x in group]
    if len(named) < 2 or not all(isinstance(item, dict) and item for _, item in named):
        return None
    rows = [dict(_flat(item)) for _, item in named]
    columns = list(dict.fromkeys(column for row in rows for column in row))
    if 3 * sum(map(len, rows)) < 2 * len(rows) * len(columns):
        return None
    lines = [[title, *(".".join(map(_written, column)) for column in columns)]]
    for (name, _), row in zip(named, rows, strict=True):
        lines.append([name, *(_written(row[c], False) if c in row else "" for c in columns)])
    return "\n".join(["[", *("|".join(line[not title :]) for line in lines), "]"])


def _flat(record: Mapping[str, Any]) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in record.items():
        if isinstance(value, dict) and value:
            yield from (((key, *path), item) for path, item in _flat(value))
        else:
            yield (key,), value
