"""The nodes of a knowledge base, by column."""

import json
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from avatar_engine.core.data import Array, digest
from avatar_engine.core.errors import InputError, suggest
from avatar_engine.models.cache import cached_array
from avatar_engine.retrieval.knowledge.amounts import percentiles
from avatar_engine.retrieval.knowledge.columns import Lists, Rows, Texts
from avatar_engine.retrieval.signals import WHOLE

FIELD = "field:"
"""Starts the name of a further field's column."""
_LARGE = 100_000
_AMOUNTS_VERSION = "1"  # raise when numbers are read in another way
DEFAULT_TYPE = "node"


@dataclass(frozen=True, slots=True)
class Node:
    """`aliases` are other names by which a query may name the node. Ids and fields become text."""

    id: str
    type: str = DEFAULT_TYPE
    name: str = ""
    text: str = ""
    aliases: tuple[str, ...] = ()
    fields: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        aliases = [self.aliases] if isinstance(self.aliases, str) else self.aliases
        object.__setattr__(self, "id", str(self.id))
        object.__setattr__(self, "aliases", tuple(map(str, aliases)))
        object.__setattr__(self, "fields", {k: str(v) for k, v in self.fields.items()})


class Nodes:
    """Nodes in ascending order of id (whole numbers by value), which is also the order of ties.

    `table` is as `node_table.build` makes it. Only nodes of the `candidate_types` are ranked, if
    any are named.
    """

    def __init__(self, table: Any) -> None:
        self.table, about = table, json.loads(table.schema.metadata[b"nodes"])
        keys: dict[str, str] = about["keys"]
        self.keys = keys
        arrays = {name: table[name].chunk(0) for name in keys}
        self.ids, self.names, self.texts = (
            Texts(arrays[name], keys[name]) for name in ("id", "name", "text")
        )
        self.aliases = Lists(arrays["aliases"], keys["aliases"])
        self.fields = {
            name.removeprefix(FIELD): Texts(arrays[name], keys[name])
            for name in sorted(keys)
            if name.startswith(FIELD)
        }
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
        )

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

    def column(self, name: str) -> Rows[str]:
        if name == WHOLE:
            return self._documents
        columns = {"name": self.names, "text": self.texts, **self.fields}
        if name not in columns:
            raise InputError(f"the nodes have no field {name!r}.{suggest(name, columns)}")
        return columns[name]

    @cached_property
    def amounts(self) -> dict[str, Array]:
        """For each numeric field, where each node's value stands among all."""
        found = {
            name: cached_array("amounts", _AMOUNTS_VERSION + each.key, partial(percentiles, each))
            for name, each in self.fields.items()
        }
        return {name: shares for name, shares in found.items() if len(shares)}

    def _find(self, node_id: str) -> int | None:
        if node_id not in self._positions:
            position = bisect_left(self.ids, _id_order(node_id), key=_id_order)
            if position == len(self) or self.ids[position] != node_id:
                return None
            self._positions[node_id] = position
        return self._positions[node_id]


class _Documents(Rows[str]):
    """Each node's name, text, aliases and fields together."""

    def __init__(self, nodes: Nodes) -> None:
        self._names = list(nodes.fields)
        self._columns: list[Rows[Any]] = [nodes.names, nodes.texts, nodes.aliases]
        self._columns += nodes.fields.values()
        super().__init__(len(nodes), digest([*self._names, *(c.key for c in self._columns)]))

    def _one(self, row: int) -> str:
        return self._joined(*(column[row] for column in self._columns))

    def _run(self, start: int, stop: int) -> list[str]:
        return [*map(self._joined, *(column[start:stop] for column in self._columns))]

    def _joined(self, name: str, text: str, aliases: Sequence[str], *values: str) -> str:
        after = text[len(name) : len(name) + 1]
        head = "" if text.startswith(name) and not after.isalnum() else name
        extras = (f"{k}: {value}" for k, value in zip(self._names, values, strict=True) if value)
        return "\n".join(filter(None, [head, text, "; ".join(aliases), *extras]))


def _id_order(node_id: str) -> tuple[bool, int, str, str]:
    if node_id.isascii() and node_id.isdigit():
        digits = node_id.lstrip("0")
        return (False, len(digits), digits, node_id)
    return (True, 0, node_id, "")
