"""The nodes of a knowledge base, held as the columns of an Arrow table.

A node is known by its *position* in the table, which indexes every array of scores.
"""

import json
import os
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, overload

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from avatar_engine.core import images
from avatar_engine.core.data import Array, digest, encodable
from avatar_engine.core.errors import InputError, suggest
from avatar_engine.retrieval.knowledge.image_checks import checked_keys
from avatar_engine.retrieval.signals import WHOLE

FIELD = "field:"
"""Starts the name of a further field's column."""
_LARGE = 100_000
DEFAULT_TYPE = "node"

T = TypeVar("T")

BATCH = 16_384
TEXT = pa.large_string()


class Region(NamedTuple):
    """A thing in an image: the `phrases` that describe it, and where it is, if that is known."""

    id: str
    phrases: tuple[str, ...]
    box: images.Box | None = None


@dataclass(frozen=True, slots=True)
class Node:
    """`aliases` are other names by which a query may name the node. Ids and fields become text.

    `image` is given like an example's, and `regions` are the things in it.
    """

    id: str
    type: str = DEFAULT_TYPE
    name: str = ""
    text: str = ""
    aliases: tuple[str, ...] = ()
    fields: Mapping[str, str] = field(default_factory=dict)
    image: str | None = None
    regions: tuple[Region, ...] = ()

    def __post_init__(self) -> None:
        aliases = [self.aliases] if isinstance(self.aliases, str) else self.aliases
        object.__setattr__(self, "id", str(self.id))
        object.__setattr__(self, "aliases", tuple(map(str, aliases)))
        object.__setattr__(self, "fields", {k: str(v) for k, v in self.fields.items()})
        if self.image is not None:
            object.__setattr__(self, "image", images.source_of(self.image))


class Column(Sequence[T]):
    """An Arrow column that reads like a list, without holding a Python object for each row.

    `key` is a hash of the content, for the caches.
    """

    def __init__(self, size: int, key: str) -> None:
        self._size, self.key = size, key

    def __len__(self) -> int:
        return self._size

    @overload
    def __getitem__(self, at: int) -> T: ...
    @overload
    def __getitem__(self, at: slice) -> list[T]: ...
    def __getitem__(self, at: int | slice) -> T | list[T]:
        if not isinstance(at, slice):
            return self._get(range(self._size)[at])
        rows = range(self._size)[at]
        return self._slice(rows.start, rows.stop) if rows.step == 1 else [*map(self._get, rows)]

    def __iter__(self) -> Iterator[T]:
        for start in range(0, self._size, BATCH):
            yield from self[start : start + BATCH]

    def _get(self, row: int) -> T:
        raise NotImplementedError

    def _slice(self, start: int, stop: int) -> list[T]:
        raise NotImplementedError


class TextColumn(Column[str]):
    """A string for each row."""

    def __init__(self, array: Any, key: str) -> None:
        super().__init__(len(array), key)
        self.array, self._offsets = array, _offsets(array).data
        self._bytes = memoryview(array.buffers()[2] or b"")

    @property
    def filled(self) -> int:
        return len(self.filled_rows)

    @property
    def filled_rows(self) -> Array:
        return np.flatnonzero(np.diff(self._offsets))

    def _get(self, row: int) -> str:
        return str(self._bytes[self._offsets[row] : self._offsets[row + 1]], "utf-8")

    def _slice(self, start: int, stop: int) -> list[str]:
        return self.array[start:stop].to_pylist()


class _Blanks(Column[str]):
    """Stands for a column that the table lacks."""

    filled_rows = np.empty(0, int)

    def _get(self, row: int) -> str:
        return ""

    def _slice(self, start: int, stop: int) -> list[str]:
        return [""] * (stop - start)


class ListColumn(Column[tuple[str, ...]]):
    """A tuple of strings for each row."""

    def __init__(self, array: Any, key: str) -> None:
        super().__init__(len(array), key)
        self.array = array
        self._offsets, self._items = _offsets(array).data, TextColumn(array.values, key)

    def _get(self, row: int) -> tuple[str, ...]:
        return tuple(map(self._items.__getitem__, range(*self._offsets[row : row + 2])))

    def _slice(self, start: int, stop: int) -> list[tuple[str, ...]]:
        if start >= stop or self._offsets[start] == self._offsets[stop]:
            return [()] * (stop - start)
        return [*map(self._get, range(start, stop))]


class AllNames(NamedTuple):
    """Every name and alias, and the position of each one's node."""

    texts: TextColumn
    owners: Array


class Nodes:
    """Nodes in ascending order of id (whole numbers by value), which is also the order of ties.

    `table` is as `build_nodes` makes it. Only nodes of the `candidate_types` are ranked, if
    any are named. The paths of images that were saved with it start from its `folder`.
    """

    def __init__(self, table: Any, folder: Path | None = None) -> None:
        self.table, about = table, json.loads(table.schema.metadata[b"nodes"])
        keys: dict[str, str] = about["keys"]
        self.keys = keys
        arrays = {name: table[name].chunk(0) for name in keys}
        self.ids, self.names, self.texts = (
            TextColumn(arrays[name], keys[name]) for name in ("id", "name", "text")
        )
        self.aliases = ListColumn(arrays["aliases"], keys["aliases"])
        self.fields = {
            name.removeprefix(FIELD): TextColumn(arrays[name], keys[name])
            for name in sorted(keys)
            if name.startswith(FIELD)
        }
        self._folder = folder
        self._images, self.image_keys, self._regions = (
            TextColumn(arrays[name], keys[name]) if name in keys else _Blanks(len(self.ids), "")
            for name in ("image", "image_key", "regions")
        )
        self.types: Array = arrays["type"].to_numpy()
        self.types_key = keys["type"]
        self.type_names: list[str] = about["types"]
        self.candidate_types: list[str] = about["candidates"]
        self._documents = _Documents(self)
        self._positions: dict[str, int] = {}
        self._masks: dict[str, Array] = {}

    def __len__(self) -> int:
        return len(self.types)

    def __contains__(self, node_id: object) -> bool:
        return isinstance(node_id, str) and self._find(node_id) is not None

    def __getitem__(self, position: int) -> Node:
        fields = ((key, values[position]) for key, values in self.fields.items())
        return Node(
            self.ids[position],
            self.type_names[self.types[position]],
            self.names[position],
            self.texts[position],
            self.aliases[position],
            {key: value for key, value in fields if value},
            self.image(position),
            _read_regions(self._regions[position]),
        )

    def image(self, position: int) -> str | None:
        """Its source. If the user's file is gone, that is the run's link to it."""
        first, *others = self._sources(position)
        is_there = not others or Path(first).is_file()
        return (first if is_there else next(filter(os.path.isfile, others), first)) or None

    def unchanged_image(self, position: int) -> str:
        """The same, for reading it: the user may have changed their file since a run."""
        for source in (sources := self._sources(position)):
            with suppress(images.ImageError):
                if images.is_copy_of(source, self.image_keys[position]):
                    return source
        problem = "is gone, or has changed since the run. Put it back, or use avatar update."
        raise images.ImageError(sources[0], problem)

    def link_name(self, position: int) -> str:
        return f"images/{self.image_keys[position]}{Path(self._images[position]).suffix}"

    def _sources(self, position: int) -> list[str]:
        source = self._images[position]
        if self._folder is None or not source or images.is_inline(source):
            return [source]
        return [str(self._folder / name) for name in (source, self.link_name(position))]

    def image_path(self, position: int) -> str | None:
        """None also for an image that is in no file."""
        source = self.image(position)
        return None if source is None or images.is_inline(source) else source

    @cached_property
    def with_images(self) -> Array:
        """Their positions."""
        return self.image_keys.filled_rows

    @cached_property
    def with_text(self) -> Array:
        """The positions of those that have any: a name, a text, an alias or a field."""
        columns = (self.names, self.texts, *self.fields.values())
        has = np.diff(_offsets(self.aliases.array)) > 0
        for column in columns:
            has[column.filled_rows] = True
        return np.flatnonzero(has)

    @property
    def has_images(self) -> bool:
        return "image" in self.keys

    @property
    def has_text(self) -> bool:
        return not self.has_images or bool(len(self.with_text))

    def with_sources(self, sources: Sequence[str]) -> "Nodes":
        """The same nodes, with their images in these places."""
        column, about = pa.array(sources, TEXT), json.loads(self.table.schema.metadata[b"nodes"])
        about["keys"]["image"] = key_of(column)
        table = self.table.set_column(self.table.column_names.index("image"), "image", column)
        return Nodes(table.replace_schema_metadata({"nodes": json.dumps(about)}))

    def position(self, node_id: str) -> int:
        if (position := self._find(str(node_id))) is None:
            raise InputError(f"no node has the id {node_id!r}.")
        return position

    @property
    def is_large(self) -> bool:
        """Too many to score in full, or to embed, as a matter of course."""
        return len(self) > _LARGE

    def label(self, position: int) -> str:
        return self.names[position] or self.ids[position]

    def of_type(self, name: str) -> Array:
        """A mask, empty for a type that no node has."""
        if name not in self._masks:
            code = self.type_names.index(name) if name in self.type_names else -1
            self._masks[name] = self.types == code
        return self._masks[name]

    def is_candidate(self, position: int) -> bool:
        return self.candidates is None or bool(self.candidates[position])

    @cached_property
    def candidates(self) -> Array | None:
        """A mask, or None if every node is one."""
        ranked = np.array([name in self.candidate_types for name in self.type_names])
        return ranked[self.types] if ranked.any() and not ranked.all() else None

    @cached_property
    def blank_scores(self) -> Array:
        """0 for a candidate, and minus infinity for any other node."""
        ranked = np.ones(len(self), bool) if self.candidates is None else self.candidates
        return np.where(ranked, np.float32(0), np.float32(-np.inf))

    @cached_property
    def all_names(self) -> AllNames:
        aliases = self.aliases.array
        texts = pa.concat_arrays([self.names.array, aliases.flatten()])
        owners = np.append(np.arange(len(self)), pc.list_parent_indices(aliases))
        key = digest([self.names.key, self.aliases.key])
        return AllNames(TextColumn(texts, key) if len(owners) > len(self) else self.names, owners)

    def column(self, name: str) -> Column[str]:
        if name == WHOLE:
            return self._documents
        columns = {"name": self.names, "text": self.texts, **self.fields}
        if name not in columns:
            raise InputError(f"the nodes have no field {name!r}.{suggest(name, columns)}")
        return columns[name]

    def _find(self, node_id: str) -> int | None:
        if node_id not in self._positions:
            position = bisect_left(self.ids, _id_order(node_id), key=_id_order)
            if position == len(self) or self.ids[position] != node_id:
                return None
            self._positions[node_id] = position
        return self._positions[node_id]


class _Documents(Column[str]):
    """Each node's name, text, aliases and fields together."""

    def __init__(self, nodes: Nodes) -> None:
        self._names = list(nodes.fields)
        self._columns: list[Column[Any]] = [nodes.names, nodes.texts, nodes.aliases]
        self._columns += nodes.fields.values()
        super().__init__(len(nodes), digest([*self._names, *(c.key for c in self._columns)]))

    def _get(self, row: int) -> str:
        return self._joined(*(column[row] for column in self._columns))

    def _slice(self, start: int, stop: int) -> list[str]:
        return [*map(self._joined, *(column[start:stop] for column in self._columns))]

    def _joined(self, name: str, text: str, aliases: Sequence[str], *values: str) -> str:
        after = text[len(name) : len(name) + 1]
        head = "" if text.startswith(name) and not after.isalnum() else name
        extras = (f"{k}: {value}" for k, value in zip(self._names, values, strict=True) if value)
        return "\n".join(filter(None, [head, text, "; ".join(aliases), *extras]))


def build_nodes(nodes: Iterable[Node], candidates: Sequence[str] = ()) -> tuple[Nodes, Array]:
    """The table of a stream of nodes, and for each position, the node's place in the stream."""
    columns = _columns(nodes)
    order = _order(columns["id"])
    is_sorted = bool((order[1:] > order[:-1]).all())
    for name, column in columns.items():
        whole = column.combine_chunks()
        whole = whole.fill_null("") if whole.null_count else whole
        columns[name] = whole if is_sorted else whole.take(order)
    ids = columns["id"]
    if len(twice := ids[1:].filter(pc.equal(ids[1:], ids[:-1]))):
        raise InputError(f"two nodes have the id {twice[0].as_py()!r}. Give each its own.")
    if "image" in columns:
        sources = columns["image"].to_pylist()
        found = iter(checked_keys([*filter(None, sources)]))
        columns["image_key"] = pa.array([source and next(found) for source in sources], TEXT)
    types = sorted(columns["type"].unique().to_pylist())
    columns["type"] = pc.index_in(columns["type"], pa.array(types, TEXT))
    named = [candidates] if isinstance(candidates, str) else list(candidates)
    if unknown := [name for name in named if name not in types]:
        hint = suggest(unknown[0], types)
        raise InputError(f"candidates: no node has the type {unknown[0]!r}.{hint}")
    keys = {name: key_of(column) for name, column in columns.items()}
    about = json.dumps({"types": types, "candidates": named, "keys": keys})
    return Nodes(pa.table(columns, metadata={"nodes": about})), order


def _columns(nodes: Iterable[Node]) -> dict[str, Any]:
    stream, tables = iter(nodes), []
    while batch := list(islice(stream, BATCH)):
        columns = {
            name: pa.array([encodable(getattr(node, name)) for node in batch], TEXT)
            for name in ("id", "type", "name", "text")
        }
        aliases = [[*map(encodable, node.aliases)] for node in batch]
        columns["aliases"] = pa.array(aliases, pa.large_list(TEXT))
        for key in {key for node in batch for key in node.fields}:
            values = [encodable(node.fields.get(key, "")) for node in batch]
            columns[FIELD + encodable(key)] = pa.array(values, TEXT)
        if any(node.image for node in batch):
            columns["image"] = pa.array([_path_text(node.image or "") for node in batch], TEXT)
            regions = [json.dumps(node.regions) if node.regions else "" for node in batch]
            columns["regions"] = pa.array(regions, TEXT)
        tables.append(pa.table(columns))
    if not tables:
        raise InputError("the knowledge base has no nodes.")
    table = pa.concat_tables(tables, promote_options="default")
    return {name: table[name] for name in sorted(table.column_names)}


def _path_text(source: str) -> str:
    if encodable(source) != source:
        raise images.ImageError(encodable(source), "has a name that is not in UTF-8. Rename it.")
    return source


def _read_regions(written: str) -> tuple[Region, ...]:
    rows = json.loads(written) if written else ()
    return tuple(Region(name, tuple(phrases), box and tuple(box)) for name, phrases, box in rows)


def _order(ids: Any) -> Array:
    """The permutation that sorts ids as `_id_order` does."""
    is_number = pc.ascii_is_decimal(ids)
    digits = pc.if_else(is_number, pc.utf8_ltrim(ids, "0"), ids)
    keys = [pc.invert(is_number), pc.if_else(is_number, pc.binary_length(digits), 0), digits, ids]
    table = pa.table(keys, names=list("abcd"))
    return pc.sort_indices(table, [(name, "ascending") for name in "abcd"]).to_numpy()


def _id_order(node_id: str) -> tuple[bool, int, str, str]:
    if node_id.isascii() and node_id.isdigit():
        digits = node_id.lstrip("0")
        return (False, len(digits), digits, node_id)
    return (True, 0, node_id, "")


def key_of(array: Any) -> str:
    """A hash of a column's content. Saved runs hold the ids' key, so it must never change."""
    if pa.types.is_integer(array.type):
        return digest([array.to_numpy().data])
    offsets = _offsets(array)
    if array.type == TEXT:
        items = memoryview(array.buffers()[2] or b"")[offsets[0] : offsets[-1]]
        return digest([(offsets - offsets[0]).data, items])
    return digest([(offsets - offsets[0]).data, key_of(array.flatten())])


def _offsets(array: Any) -> Array:
    if not len(array):
        return np.zeros(1, np.int64)
    return np.frombuffer(array.buffers()[1], np.int64, len(array) + 1, 8 * array.offset)
