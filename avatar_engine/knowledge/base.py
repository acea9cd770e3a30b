"""The knowledge base: nodes and edges, with indexes that are built when first used."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from avatar_engine.core.data import Array, digest
from avatar_engine.core.errors import InputError
from avatar_engine.core.signals import WHOLE
from avatar_engine.knowledge import networkx_form
from avatar_engine.knowledge.graph import Graph
from avatar_engine.knowledge.linking import Linker
from avatar_engine.knowledge.nodes import Node, Nodes
from avatar_engine.knowledge.text_index import TextIndex
from avatar_engine.knowledge.vectors import Vectors
from avatar_engine.models.cache import cached_array
from avatar_engine.models.embedding import Embedder

if TYPE_CHECKING:
    import networkx

_MENTION_STRENGTH = 0.5
_MENTIONS_VERSION = "2"  # raise when linking changes


class KnowledgeBase:
    """Nodes, `(source, relation, target)` edges, and optionally a ready vector for each node.

    Without edges, a node whose text names another node `mentions` it.
    """

    def __init__(
        self,
        nodes: Iterable[Node],
        edges: Iterable[tuple[str, str, str]] = (),
        vectors: Mapping[str, Sequence[float] | Array] | None = None,
    ) -> None:
        self.nodes = Nodes(nodes)
        self.vectors: Vectors | None = None
        self.ready_vectors = _matrix(self.nodes, vectors) if vectors else None
        self._indexes: dict[tuple[str, bool], TextIndex] = {}
        codes: dict[str, int] = {}
        at = self.nodes.position
        rows = ((at(s), codes.setdefault(r, len(codes)), at(t)) for s, r, t in edges)
        self._edges = np.fromiter(rows, dtype=(np.int64, 3))
        self._relations = sorted(codes)
        renumbered = np.argsort([codes[relation] for relation in self._relations])
        self._edges[:, 1] = renumbered[self._edges[:, 1]]

    @classmethod
    def from_networkx(cls, graph: "networkx.Graph") -> "KnowledgeBase":
        """Nodes may have `type`, `name`, `text`, `aliases`, `vector` and any further attributes;
        edges may have `relation`. An undirected edge runs both ways."""
        return cls(*networkx_form.read(graph))

    def to_networkx(self) -> "networkx.MultiDiGraph":
        return networkx_form.write(self.nodes, self.edges(), self.ready_vectors)

    @property
    def edge_count(self) -> int:
        return len(self.graph) if len(self._edges) else 0

    def edges(self) -> Iterable[tuple[str, str, str]]:
        """The edges that were given, each once."""
        ids = self.nodes.ids
        if not len(self._edges):
            return ()
        return ((ids[source], name, ids[target]) for source, name, target in self.graph.edges())

    def vectors_by_id(self) -> dict[str, Array] | None:
        """The ready vectors, in the form in which they were given."""
        if self.ready_vectors is None:
            return None
        return dict(zip(self.nodes.ids, self.ready_vectors, strict=True))

    def embedded_by(self, embedder: Embedder | None) -> "KnowledgeBase":
        """The same knowledge base with vector search on, or off."""
        other = copy.copy(self)
        other.vectors = Vectors(self.nodes, embedder, self.ready_vectors) if embedder else None
        return other

    def index(self, field: str = WHOLE, phrases: bool = False) -> TextIndex:
        if (field, phrases) not in self._indexes:
            self._indexes[field, phrases] = TextIndex(self.nodes.column(field), phrases)
        return self._indexes[field, phrases]

    def warm(self) -> None:
        """Build or load the indexes that the tools use."""
        _ = self.linker, self.graph, self.vectors and self.vectors.of_nodes()

    @cached_property
    def linker(self) -> Linker:
        return Linker(self.nodes, self.index().rarity)

    @cached_property
    def graph(self) -> Graph:
        if len(self._edges):
            return Graph(self.nodes, self._edges, self._relations)
        key = digest([_MENTIONS_VERSION, *self.nodes.names, *self.nodes.column(WHOLE)])
        return Graph(self.nodes, cached_array("mentions", key, self._mentions), ["mentions"])

    def _mentions(self) -> Array:
        rows = (
            (source, 0, target)
            for source, content in enumerate(self.nodes.texts)
            for mention in self.linker.link(content)
            if mention.strength >= _MENTION_STRENGTH and source not in mention.nodes
            for target in mention.nodes
        )
        return np.fromiter(rows, dtype=(np.int64, 3))


def _matrix(nodes: Nodes, vectors: Mapping[str, Sequence[float] | Array]) -> Array:
    if missing := [node_id for node_id in nodes.ids if node_id not in vectors]:
        raise InputError(f"node {missing[0]!r} has no vector. Give one to every node, or to none.")
    problem = "the nodes' vectors must be lists of finite numbers, all of one length."
    try:
        matrix = np.array([vectors[node_id] for node_id in nodes.ids], dtype=np.float32)
    except (TypeError, ValueError):
        raise InputError(problem) from None
    if matrix.ndim != 2 or not np.isfinite(matrix).all():
        raise InputError(problem)
    return matrix
