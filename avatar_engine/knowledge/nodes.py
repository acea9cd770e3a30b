"""The nodes of a knowledge base, by column."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from avatar_engine.core.data import Array
from avatar_engine.core.errors import InputError, suggest
from avatar_engine.core.signals import WHOLE
from avatar_engine.knowledge.amounts import percentiles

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
    """Nodes in ascending order of id (whole numbers by value), which is also the order of ties."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        rows = sorted(nodes, key=lambda node: _id_order(node.id))
        self.ids = [node.id for node in rows]
        self.names = [node.name for node in rows]
        self.texts = [node.text for node in rows]
        self.aliases = [node.aliases for node in rows]
        keys = sorted({key for node in rows for key in node.fields})
        self.fields = {key: [node.fields.get(key, "") for node in rows] for key in keys}
        self.type_names = sorted({node.type for node in rows})
        codes = {name: code for code, name in enumerate(self.type_names)}
        self.types = np.array([codes[node.type] for node in rows], dtype=np.int32)
        self._positions = {node_id: position for position, node_id in enumerate(self.ids)}
        if not rows:
            raise InputError("the knowledge base has no nodes.")
        if len(self._positions) < len(rows):
            twice = next(i for p, i in enumerate(self.ids) if self._positions[i] != p)
            raise InputError(f"two nodes have the id {twice!r}. Give each its own.")

    def __len__(self) -> int:
        return len(self.ids)

    def __contains__(self, node_id: object) -> bool:
        return node_id in self._positions

    def __getitem__(self, position: int) -> Node:
        return Node(
            self.ids[position],
            self.type_names[self.types[position]],
            self.names[position],
            self.texts[position],
            self.aliases[position],
            {key: values[position] for key, values in self.fields.items() if values[position]},
        )

    def position(self, node_id: str) -> int:
        try:
            return self._positions[str(node_id)]
        except KeyError:
            raise InputError(f"no node has the id {node_id!r}.") from None

    def label(self, position: int) -> str:
        return self.names[position] or self.ids[position]

    def of_type(self, name: str) -> Array:
        """A mask, empty for a type that no node has."""
        return self.types == (self.type_names.index(name) if name in self.type_names else -1)

    def column(self, name: str) -> Sequence[str]:
        if name == WHOLE:
            return self._documents
        columns = {"name": self.names, "text": self.texts, **self.fields}
        if name not in columns:
            raise InputError(f"the nodes have no field {name!r}.{suggest(name, columns)}")
        return columns[name]

    @cached_property
    def amounts(self) -> dict[str, Array]:
        """For each numeric field, where each node's value stands among all."""
        found = ((name, percentiles(values)) for name, values in self.fields.items())
        return {name: shares for name, shares in found if shares is not None}

    @cached_property
    def _documents(self) -> list[str]:
        return [_document(self[position]) for position in range(len(self))]


def _document(node: Node) -> str:
    after = node.text[len(node.name) :]
    head = "" if node.text.startswith(node.name) and not after[:1].isalnum() else node.name
    extras = (f"{key}: {value}" for key, value in node.fields.items())
    return "\n".join(filter(None, [head, node.text, "; ".join(node.aliases), *extras]))


def _id_order(node_id: str) -> tuple[bool, int, str, str]:
    if node_id.isascii() and node_id.isdigit():
        digits = node_id.lstrip("0")
        return (False, len(digits), digits, node_id)
    return (True, 0, node_id, "")
