"""Vector similarity between texts and nodes."""

from collections.abc import Sequence
from functools import cached_property
from sys import getsizeof

import numpy as np

from avatar_engine.core import text
from avatar_engine.core.data import Array, digest
from avatar_engine.core.errors import InputError
from avatar_engine.core.memo import MB, ByteCache
from avatar_engine.models.cache import cached_array, unsealed_array
from avatar_engine.models.embedding import Embedder, embed_cached, is_unit
from avatar_engine.retrieval.knowledge.node_vectors import NodeVectors, cosines
from avatar_engine.retrieval.knowledge.nodes import Nodes
from avatar_engine.retrieval.signals import WHOLE


class Vectors:
    """Embeds each field when it is first used. `ready` stands in for whole nodes' vectors."""

    def __init__(self, nodes: Nodes, embedder: Embedder, ready: NodeVectors | None = None) -> None:
        self._nodes, self.embedder = nodes, embedder
        self._fields: dict[str, NodeVectors] = {}
        self._queries = ByteCache[str, Array](96 * MB, getsizeof)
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
        return np.stack(self._queries.many(texts, self._embed))

    def _embed(self, texts: list[str]) -> list[Array]:
        """Each row is a copy, since a view would keep its whole batch in memory."""
        if self.embedder.paid:
            return [row.copy() for row in embed_cached(self.embedder, texts, None)]
        return [row.copy() for row in self.embedder.embed(texts)]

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
        def build() -> Array:
            shipped = unsealed_array("vectors", key)  # making it again could take a server
            if shipped is not None and shipped.shape[:-1] == (len(texts),) and is_unit(shipped):
                return shipped
            return embed_cached(self.embedder, texts, f"Embedding {label} (once)")

        return cached_array("vectors", key, build)
