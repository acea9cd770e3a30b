"""A tool's return value as text. Libraries shorten what they print, so this takes the data."""

import dataclasses
import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from types import SimpleNamespace
from typing import Any
from xml.etree import ElementTree

import numpy as np
from pydantic import BaseModel

from avatar_engine.core import images
from avatar_engine.core.messages import Image

_MOST_VALUES = 2_000_000
_IMAGE_START, _IMAGE_DEPTH = re.compile(rb"\x89PNG\r\n|\xff\xd8\xff|RIFF....WEBP", re.DOTALL), 3
_CONVERTERS = ("_asdict", "to_dicts", "to_pylist", "as_py", "tolist", "to_dict", "as_dict")
"""Of named tuples and SQLAlchemy's rows, Polars, Arrow, arrays, and many clients' objects."""


def shown(image: Any) -> str:
    """The URL to send a model, for an image that the user's own code gave."""
    if isinstance(image, str) and images.is_address(image):
        return image
    return images.for_model(images.source_of(image) or "")


def split_images(value: Any) -> tuple[Any, tuple[str, ...]]:
    """The value without the images in it, or in its lists and dicts; and their URLs."""
    urls: list[str] = []

    def without(item: Any, depth: int) -> Any:
        is_file = isinstance(item, bytes) and _IMAGE_START.match(item)
        if is_file or isinstance(item, Image) or images.is_pillow_image(item):
            urls.append(shown(item.url if isinstance(item, Image) else item))
            return f"[image {len(urls)}]"
        if depth and type(item) is dict:
            return {key: without(each, depth - 1) for key, each in item.items()}
        if depth and type(item) in (list, tuple):
            return [without(each, depth - 1) for each in item]
        return item

    rest = without(value, _IMAGE_DEPTH)
    return rest if urls else value, tuple(urls)


def as_text(value: Any) -> str:
    """Text as it is, and all else as JSON."""
    if isinstance(value, bytes | bytearray) or _has(value, "status_code", "text", "headers"):
        value = as_data(value)
    return value if isinstance(value, str) else json.dumps(as_data(value), ensure_ascii=False)


def as_data(value: Any) -> Any:
    """Made of dicts, lists, strings, numbers and None alone."""
    within, left = set[int](), _MOST_VALUES

    def convert(value: Any) -> Any:
        nonlocal left
        if (left := left - 1) < 0:  # an iterator may have no end
            raise ValueError(f"the result has more than {_MOST_VALUES:,} values")
        if value is None or type(value) in (str, int, float, bool):
            return value
        if id(value) in within:
            return f"(the {type(value).__name__} that holds this)"
        within.add(id(value))
        data: Any
        if type(value) is dict:
            data = {_key(convert(key)): convert(item) for key, item in value.items()}
        elif type(value) in (list, tuple) or isinstance(value, Iterator):
            data = [convert(item) for item in _rows(value)]
        else:
            data = convert(_opened(value))
        within.remove(id(value))
        return data

    return convert(value)


def _opened(value: Any) -> Any:
    """One step nearer to plain data."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, str):
        return "".join(value)
    if isinstance(value, np.ndarray | np.generic):
        return _array(np.asanyarray(value))
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="backslashreplace")
    if isinstance(value, type):
        return str(value)
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json", fallback=as_data)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if isinstance(value, ElementTree.Element):
        return ElementTree.tostring(value, encoding="unicode")
    if _has(value, "status_code", "text", "headers"):  # an HTTP response
        return value.text
    if _has(value, "iloc", "index"):
        return _labelled(value)
    if _has(value, "detach", "cpu", "numpy"):  # NumPy has no bfloat16
        tensor = value.detach().cpu().to_dense()
        return tensor.float().numpy() if "bfloat16" in str(tensor.dtype) else tensor.numpy()
    if _has(value, "toarray"):  # a sparse matrix
        return iter(value) if value.ndim > 1 and value.shape[0] > 1 else value.toarray().ravel()
    if _has(value, "adj", "nodes", "edges"):  # a NetworkX graph
        return {"nodes": list(value.nodes(data=True)), "edges": list(value.edges(data=True))}
    if _has(value, "fetchall"):
        return _rows(value)
    for name in _CONVERTERS:
        if _has(value, name) and callable(converter := getattr(value, name)):
            return converter()
    if _has(value, "keys", "__getitem__"):
        return {key: value[key] for key in value.keys()}  # noqa: SIM118 - a row iterates its values
    if _has(value, "__array__"):
        return np.asarray(value)
    if isinstance(value, Iterable):
        return iter(value)
    return _attributes(value) or str(value)


def _has(value: Any, *names: str) -> bool:
    return all(hasattr(value, name) for name in names)


def _key(key: Any) -> str:
    return key if isinstance(key, str) else json.dumps(key, ensure_ascii=False)


def _rows(value: Any) -> Any:
    """A database cursor's rows get the names of their columns."""
    if not _has(value, "fetchall"):
        return value
    names, rows = (
        [column[0] for column in getattr(value, "description", ()) or ()],
        value.fetchall(),
    )
    if names and len(set(names)) == len(names):
        return [dict(zip(names, r, strict=True)) if type(r) is tuple else r for r in rows]
    return rows


def _array(array: Any) -> Any:
    """`tolist` alone would give times as integers, and 0.1 as 0.10000000149011612."""
    if array.dtype.names:
        return list(array) if array.ndim else {name: array[name] for name in array.dtype.names}
    if array.dtype.kind in "Mmc":
        return array.astype(str).tolist()
    if array.dtype.kind == "f" and array.dtype.itemsize != 8:
        return array.astype(str).astype(float).tolist()
    return array.tolist()


def _labelled(table: Any) -> Any:
    """A pandas series, or a frame as records. An index is kept unless it only counts the rows."""
    index = table.index
    counts = index.name is None and list(index) == list(range(len(index)))
    if table.ndim == 1:
        values = [None if gap else x for x, gap in zip(table.array, table.isna(), strict=True)]
        if counts:
            return values
        pairs = list(zip(index, values, strict=True))
        return dict(pairs) if index.is_unique else pairs
    table = table.reset_index(drop=counts, allow_duplicates=True)
    names = list(table.columns)
    rows = zip(*(_labelled(table.iloc[:, n]) for n in range(len(names))), strict=True)
    if table.columns.is_unique:
        return [dict(zip(names, row, strict=True)) for row in rows]
    return [names, *rows]


def _attributes(value: Any) -> dict[str, Any]:
    """The public ones. Dates, paths, decimals and the like have none, as they print in full."""
    kinds = type(value).__mro__[:-1]
    if any(_prints_in_full(kind) for kind in kinds):
        return {}
    names = list(getattr(value, "__dict__", ()))
    names += [n for kind in kinds for n, x in vars(kind).items() if hasattr(type(x), "__set__")]
    return {n: getattr(value, n) for n in names if not n.startswith("_") and hasattr(value, n)}


def _prints_in_full(kind: type) -> bool:
    standard = kind.__module__.partition(".")[0] in sys.stdlib_module_names
    return (
        standard and kind is not SimpleNamespace and bool({"__str__", "__repr__"} & {*vars(kind)})
    )
