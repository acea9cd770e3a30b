"""Vector similarity between texts and nodes."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from avatar_engine.core import text
from avatar_engine.core.data import Array, digest
from avatar_engine.core.errors import InputError
from avatar_engine.core.signals import WHOLE
from avatar_engine.knowledge.node_vectors import NodeVectors, cosines
from avatar_engine.knowledge.nodes import Nodes
from avatar_engine.models.cache import cached_array
from avatar_engine.models.embedding import Embedder, embed_cached

_REMEMBERED_QUERIES = 50_000


class Vectors:
    """Embeds each field when it is first used. `ready` stands in for whole nodes' vectors."""

    def __init__(self, nodes: Nodes, embedder: Embedder, ready: NodeVectors | None = None) -> None:
        self._nodes, self.embedder = nodes, embedder
        self._fields: dict[str, NodeVectors] = {}
        self._queries: dict[str, Array] = {}
        if ready is not None:
            given, width = ready.matrix.shape[1], self.of_texts(["width"]).shape[1]
            if given != width:
                raise InputError(
                    f"the nodes' vectors have {given} numbers but the embedding model "
                    f"gives {width}. Set --embedding-model to the model that made them."
                )
            self._fields[WHOLE] = ready

    def of_texts(self, texts: Sequence[str]) -> Array:
        """Queries' vectors are remembered in memory only, unless they were paid for."""
        if len(self._queries) > _REMEMBERED_QUERIES:
            self._queries = {}
        known = self._queries
        if missing := [item for item in dict.fromkeys(texts) if item not in known]:
            if self.embedder.paid:
                vectors = embed_cached(self.embedder, missing, None)
            else:
                vectors = self.embedder.embed(missing)
            known.update(zip(missing, vectors, strict=True))
        return np.stack([known[item] for item in texts])

    def of_nodes(self, field: str = WHOLE) -> NodeVectors:
        if field not in self._fields:
            column = self._nodes.column(field)
            label = "nodes" if field == WHOLE else f"each node's {field}"
            key = digest([self.embedder.key, column.key])
            self._fields[field] = NodeVectors(self._matrix(column, key, label), key, len(column))
        return self._fields[field]

    def similarity(
        self, texts: Sequence[str], field: str = WHOLE, among: Array | None = None
    ) -> Array:
        return self.of_nodes(field).cosines(self.of_texts(texts), among)

    def best_chunk(self, texts: Sequence[str], whole: Array | None = None) -> Array:
        """Multi-vector search: each node's best similarity over the chunks of its content.

        A short node is its own chunk; pass `whole` if `similarity` is already at hand.
        """
        long, starts, matrix = self._chunks
        scores = self.similarity(texts) if whole is None else whole.copy()
        if len(long):
            scores[:, long] = np.maximum.reduceat(cosines(self.of_texts(texts), matrix), starts, 1)
        return scores

    @cached_property
    def _chunks(self) -> tuple[Array, Array, Array]:
        """The nodes with several chunks, where each one's start, and the chunks' vectors."""
        pieces = [text.chunks(document) for document in self._nodes.column(WHOLE)]
        long = np.flatnonzero([len(parts) > 1 for parts in pieces])
        flat = [part for node in long for part in pieces[node]]
        starts = np.cumsum([0, *(len(pieces[node]) for node in long)])[:-1]
        key = digest([self.embedder.key, *flat])
        return long, starts, self._matrix(flat, key, "passages") if flat else np.empty(0)

    def _matrix(self, texts: Sequence[str], key: str, label: str) -> Array:
        said = f"Embedding {label} (once)"
        return cached_array("vectors", key, lambda: embed_cached(self.embedder, texts, said))
