"""The knowledge base: nodes and edges, with indexes that are built when first used."""

import copy
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np

from avatar_engine.core.data import Array, digest
from avatar_engine.core.errors import InputError
from avatar_engine.core.images import is_image
from avatar_engine.models.cache import cached_array
from avatar_engine.models.embedding import Embedder, unit
from avatar_engine.retrieval.knowledge.graph import Edges, Graph
from avatar_engine.retrieval.knowledge.image_vectors import ImageVectors
from avatar_engine.retrieval.knowledge.linking import Linker
from avatar_engine.retrieval.knowledge.measures import Measures
from avatar_engine.retrieval.knowledge.nodes import DEFAULT_TYPE, Node, Nodes, build_nodes
from avatar_engine.retrieval.knowledge.text_index import Terms, TextIndex
from avatar_engine.retrieval.knowledge.vectors import NodeVectors, Vectors
from avatar_engine.retrieval.signals import WHOLE

if TYPE_CHECKING:
    import networkx

J = TypeVar("J")
R = TypeVar("R")

_MENTION_STRENGTH = 0.5
_MENTIONS_VERSION = "6"  # raise when linking changes

DEFAULT_RELATION = "related to"
Edge = tuple[str, str, str]


class Workers(Protocol):
    def map(
        self, work: Callable[["KnowledgeBase", Any, J], R], shared: Any, jobs: Iterable[J]
    ) -> Iterator[R]:
        """`work(kb, shared, job)` for each job, in order, on their own copies of it."""


class KnowledgeBase:
    """Nodes, `(source, relation, target)` edges, and optionally a vector for each node.

    Without edges, a node whose text names another node `mentions` it. With `candidates`, only
    nodes of those types can be answers.
    """

    def __init__(
        self,
        nodes: Iterable[Node],
        edges: Iterable[tuple[str, str, str]] = (),
        vectors: Mapping[str, Sequence[float] | Array] | None = None,
        *,
        candidates: Sequence[str] = (),
    ) -> None:
        built, _ = build_nodes(nodes, candidates)
        self._init_from(
            built, build_edges(built, edges), _node_vectors(built, vectors) if vectors else None
        )

    def _init_from(self, nodes: Nodes, edges: Edges, precomputed: NodeVectors | None) -> None:
        self.nodes, self._edges, self._precomputed = nodes, edges, precomputed
        self.vectors: Vectors | None = None
        self._image_vectors: ImageVectors | None = None
        self.cluster: Workers | None = None
        self._folder: Path | None = None
        self._indexes: dict[tuple[str, Terms], TextIndex] = {}

    @classmethod
    def from_networkx(cls, graph: "networkx.Graph") -> "KnowledgeBase":
        """Nodes may have `type`, `name`, `text`, `aliases`, `image`, `vector` and any further
        attributes; edges may have `relation`. An undirected edge runs both ways."""
        return cls(*read_networkx(graph))

    def to_networkx(self) -> "networkx.MultiDiGraph":
        return _write_networkx(self.nodes, self.edges(), self.vectors_by_id() or {})

    @property
    def key(self) -> str:
        """Changes whenever the content does."""
        nodes, precomputed = self.nodes, self._precomputed.key if self._precomputed else ""
        kinds = json.dumps([nodes.type_names, nodes.candidate_types, self._edges.relations])
        columns = (nodes.ids.key, nodes.types_key, nodes.column(WHOLE).key)
        images = [nodes.image_keys.key] if nodes.has_images else []
        return digest([*columns, kinds, self._edges.key, precomputed, *images])

    @property
    def image_vectors(self) -> ImageVectors:
        if self._image_vectors is None:
            raise InputError("this needs an image model, and none is in use.")
        return self._image_vectors

    @property
    def relations(self) -> Sequence[str]:
        return self._edges.relations

    @property
    def edge_list(self) -> Edges:
        return self._edges

    @property
    def edge_count(self) -> int:
        return len(self._edges)

    @property
    def ready_vectors(self) -> NodeVectors | None:
        return self._precomputed

    @property
    def has_ready_vectors(self) -> bool:
        return self._precomputed is not None

    def edges(self) -> Iterable[tuple[str, str, str]]:
        """The edges that were given, each once."""
        ids = self.nodes.ids
        return ((ids[source], name, ids[target]) for source, name, target in self._edges)

    def vectors_by_id(self) -> dict[str, Array] | None:
        """The precomputed vectors, at unit length."""
        if self._precomputed is None:
            return None
        return dict(
            zip(self.nodes.ids, self._precomputed.of(np.arange(len(self.nodes))), strict=True)
        )

    def embedded_by(
        self, embedder: Embedder | None, image_vectors: ImageVectors | None = None
    ) -> "KnowledgeBase":
        """The same knowledge base with vector search on, or off."""
        other = copy.copy(self)
        other.vectors, other._image_vectors = None, image_vectors
        if embedder:
            other.vectors = Vectors(self.nodes, self._edges, embedder, self._precomputed)
        return other

    def index(self, field: str = WHOLE, terms: Terms = "words") -> TextIndex:
        if (field, terms) not in self._indexes:
            self._indexes[field, terms] = TextIndex(self.nodes.column(field), terms)
        return self._indexes[field, terms]

    def warm(self) -> None:
        """Build or load the indexes that the tools use."""
        _ = self.linker, self.graph, self.vectors and self.vectors.of_nodes().warm()
        if self._image_vectors and self.nodes.has_images:
            self._image_vectors.of_nodes()

    @cached_property
    def linker(self) -> Linker:
        return Linker(self.nodes, self.index().rarity)

    @cached_property
    def names_index(self) -> TextIndex:
        """Its documents are those of `nodes.all_names`."""
        return TextIndex(self.nodes.all_names.texts)

    @cached_property
    def measures(self) -> Measures:
        return Measures(self.nodes, lambda: self.graph)

    @cached_property
    def graph(self) -> Graph:
        if len(self._edges):
            return Graph(self.nodes, self._edges)
        key = digest([_MENTIONS_VERSION, self.nodes.column(WHOLE).key])
        source, target = cached_array("mentions", key, self._mentions).T
        block = (source, np.zeros(len(source), int), target)
        return Graph(self.nodes, Edges.of([block], ["mentions"], len(self.nodes)))

    def _mentions(self) -> Array:
        rows = (
            (source, target)
            for source, content in enumerate(self.nodes.texts)
            for mention in self.linker.link(content)
            if mention.strength >= _MENTION_STRENGTH and source not in mention.nodes
            for target in mention.nodes
        )
        return np.fromiter(rows, dtype=(np.int32, 2))


def from_columns(
    nodes: Nodes, edges: Edges, precomputed: NodeVectors | None = None
) -> KnowledgeBase:
    """A knowledge base from parts that are already in columns."""
    kb = KnowledgeBase.__new__(KnowledgeBase)
    kb._init_from(nodes, edges, precomputed)
    return kb


def build_edges(nodes: Nodes, edges: Iterable[tuple[str, str, str]]) -> Edges:
    """The edge list of `(source id, relation, target id)` triples."""
    codes: dict[str, int] = {}
    at = nodes.position
    rows = ((at(s), codes.setdefault(r, len(codes)), at(t)) for s, r, t in edges)
    source, relation, target = np.fromiter(rows, dtype=(np.int32, 3)).T
    return Edges.of([(source, relation, target)], list(codes), len(nodes))


def _node_vectors(nodes: Nodes, vectors: Mapping[str, Sequence[float] | Array]) -> NodeVectors:
    if missing := [node_id for node_id in nodes.ids if node_id not in vectors]:
        raise InputError(f"node {missing[0]!r} has no vector. Give one to every node, or to none.")
    problem = "the nodes' vectors must be lists of finite numbers, all of one length."
    try:
        matrix = np.array([vectors[node_id] for node_id in nodes.ids], dtype=np.float32)
    except (TypeError, ValueError):
        raise InputError(problem) from None
    if matrix.ndim != 2 or not np.isfinite(matrix).all():
        raise InputError(problem)
    return NodeVectors.precomputed(unit(matrix), len(nodes))


def read_networkx(
    graph: "networkx.Graph", has_images: bool = True
) -> tuple[list[Node], list[Edge], dict[str, Any]]:
    """A networkx graph's nodes, edges and vectors, as `KnowledgeBase` takes them."""
    nodes, vectors = [], {}
    for key, attributes in graph.nodes(data=True):
        given = {str(name): value for name, value in attributes.items() if value is not None}
        if "vector" in given:
            vectors[str(key)] = given.pop("vector")
        nodes.append(
            Node(
                id=str(key),
                type=str(given.pop("type", DEFAULT_TYPE)),
                name=str(given.pop("name", key)),
                text=str(given.pop("text", "")),
                aliases=given.pop("aliases", ()),
                image=given.pop("image") if has_images and is_image(given.get("image")) else None,
                fields=given,
            )
        )
    edges = [
        (str(source), str(relation), str(target))
        for source, target, relation in graph.edges(data="relation", default=DEFAULT_RELATION)
    ]
    if not graph.is_directed():
        edges += [(target, relation, source) for source, relation, target in edges]
    return nodes, edges, vectors


def _write_networkx(
    nodes: Nodes, edges: Iterable[Edge], vectors: Mapping[str, Array]
) -> "networkx.MultiDiGraph":
    import networkx

    graph = networkx.MultiDiGraph()
    for position in range(len(nodes)):
        node = nodes[position]
        attributes: dict[str, Any] = {"type": node.type, "name": node.name, "text": node.text}
        if node.aliases:
            attributes["aliases"] = list(node.aliases)
        if node.image:
            attributes["image"] = node.image
        if vectors:
            attributes["vector"] = vectors[node.id].tolist()
        graph.add_nodes_from([(node.id, {**node.fields, **attributes})])
    graph.add_edges_from((source, target, {"relation": name}) for source, name, target in edges)
    return graph
