"""The values of the recipes that compare a query with the nodes' images, or an image with nodes."""

from collections.abc import Sequence
from functools import cached_property
from sys import getsizeof

import numpy as np
from scipy import sparse
from scipy.special import logsumexp

from avatar_engine.core.data import Array, digest
from avatar_engine.core.memo import MB, ByteCache, by_identity
from avatar_engine.core.metrics import top
from avatar_engine.models.cache import cached_array
from avatar_engine.models.embedding import unit
from avatar_engine.retrieval import signals as s
from avatar_engine.retrieval.components import Answered
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.knowledge.vectors import NodeVectors
from avatar_engine.retrieval.parsing import english
from avatar_engine.retrieval.parsing.folds import CrossFitted
from avatar_engine.retrieval.parsing.query import ParsedQuery

# These bring the lead of a good match to about 1. A text's cosine with an image is always small.
_ACROSS, _ALIKE = 10.0, 3.0
_AWAY = 0.5
_REGIONS_OF = 64  # the best images for a query, whose regions are looked at
_MAX_BANK, _SHARPNESS, _BLOCK = 1000, 50.0, 4096


class ImageSignals:
    """A match is measured from the mean of all nodes, which a node with no image gets."""

    def __init__(self, kb: KnowledgeBase) -> None:
        self._kb, self._nodes = kb, kb.nodes
        self._by_regions = ByteCache[tuple[str, str], tuple[Array, Array]](
            32 * MB, lambda found: sum(map(getsizeof, found))
        )
        self._bank = by_identity(self._query_bank, 2)

    def warm(self, recipe: s.ImageMatch | s.Distinct) -> None:
        self._kb.image_vectors.encoder.warm()
        is_text = isinstance(recipe, s.ImageMatch) and recipe.node == "text"
        self._node_vectors("text" if is_text or not self._nodes.has_images else "image")

    def match(
        self, recipe: s.ImageMatch, queries: Sequence[ParsedQuery], image_map: CrossFitted | None
    ) -> Array | sparse.csr_array:
        values = np.zeros((len(queries), len(self._nodes)), np.float32)
        rows = [row for row, parsed in enumerate(queries) if _has(parsed, recipe.query)]
        some = [queries[row] for row in rows]
        if some and recipe.query == "learned" and image_map:
            asked, targets = self.learned_sides(some)
            maps = (image_map.for_query(parsed.identity) for parsed in some)
            values[rows] = targets.cosines(np.stack([*map(np.matmul, asked, maps)]))
        can_match = recipe.node == "text" or self._nodes.has_images
        if not (some and can_match) or recipe.query == "learned":
            return values
        parts = self._parts(recipe.query, some)
        scale = _ALIKE if (recipe.query == "image") != (recipe.node == "text") else _ACROSS
        if recipe.node != "regions":
            values[rows] = scale * self._centred(np.stack([v.mean(0) for v in parts]), recipe.node)
            return values
        for row, parsed, vectors in zip(rows, some, parts, strict=True):
            nodes, scores = self._best_regions(recipe.query, parsed, vectors)
            values[row, nodes] = scale * scores
        return sparse.csr_array(values)

    def learned_sides(self, queries: Sequence[ParsedQuery]) -> tuple[Array, NodeVectors]:
        """What a learned map joins: each query's text and image as one vector, and the nodes."""
        nodes = self._node_vectors("image" if self._nodes.has_images else "text")
        vectors = np.zeros((len(queries), nodes.matrix.shape[1]), np.float32)
        for part in ("text", "image"):
            if rows := [row for row, parsed in enumerate(queries) if _has(parsed, part)]:
                vectors[rows] += np.concatenate(self._parts(part, [queries[row] for row in rows]))
        return unit(vectors), nodes

    def distinctness(
        self, recipe: s.Distinct, queries: Sequence[ParsedQuery], answered: Sequence[Answered]
    ) -> Array:
        """Some images are hubs, close to many texts. This is minus their soft maximum over a bank.

        A training query is no part of its own bank, nor of its answers'.
        """
        values = np.zeros((len(queries), len(self._nodes)), np.float32)
        if not (len(owners := self._nodes.with_images) and (answered or recipe.among == "texts")):
            return values
        own, totals = self._bank(answered) if recipe.among == "queries" else ({}, self._text_totals)
        for row, parsed in enumerate(queries):
            left = totals
            if (number := own.get(parsed.typed)) is not None:
                shares = self._fits([answered[number]], slice(None))[0]
                left = totals + np.log1p(-np.minimum(np.exp(shares - totals), 0.999))
            if _has(parsed, "text"):
                values[row, owners] = (left.mean() - left) * _ACROSS / _SHARPNESS
        return values

    def _parts(self, part: str, queries: Sequence[ParsedQuery]) -> list[Array]:
        """For each query, a row for its text or its image, or one for each of its phrases."""
        vectors = self._kb.image_vectors
        if part == "image":
            return list(vectors.of_images([parsed.image or "" for parsed in queries])[:, None])
        if part == "text":
            return list(self._of_texts(queries)[:, None])
        texts = [english.phrases(parsed.affirmed or parsed.query) for parsed in queries]
        flat = vectors.texts.of_texts([text for own in texts for text in own])
        return np.split(flat, np.cumsum([*map(len, texts)])[:-1])

    def _of_texts(self, queries: Sequence[ParsedQuery]) -> Array:
        """The encoder takes "a mug that is not red" for a red mug. So from the vector of "a mug",
        this steps the other way."""
        embed = self._kb.image_vectors.texts.of_texts
        whole = embed([parsed.query for parsed in queries])
        for row, parsed in enumerate(queries):
            if parsed.affirmed:
                affirmed = embed([parsed.affirmed])[0]
                whole[row] = unit(affirmed + _AWAY * (affirmed - whole[row]))
        return whole

    def _node_vectors(self, part: str) -> NodeVectors:
        vectors = self._kb.image_vectors
        return vectors.texts.of_nodes() if part == "text" else vectors.of_nodes()

    def _centred(self, queries: Array, part: str) -> Array:
        has = self._nodes.with_text if part == "text" else self._nodes.with_images
        cosines = self._node_vectors(part).cosines(queries)[:, has]
        values = np.zeros((len(queries), len(self._nodes)), np.float32)
        values[:, has] = cosines - cosines.sum(axis=1, keepdims=True) / max(len(has), 1)
        return values

    def _best_regions(self, part: str, parsed: ParsedQuery, vectors: Array) -> tuple[Array, Array]:
        """The best images for the whole query, and by how much each one's regions fit better than
        the worst one's. Each phrase finds its own region."""
        if (found := self._by_regions.get(key := (part, parsed.identity + parsed.query))) is None:
            [whole] = self._parts("image" if part == "image" else "text", [parsed])
            cosines = self._kb.image_vectors.of_nodes().matrix @ whole[0]
            nodes = self._nodes.with_images[np.sort(top(cosines, _REGIONS_OF))]
            scores = (self._kb.image_vectors.of_regions(nodes) @ vectors.T).max(axis=1).mean(axis=1)
            self._by_regions.put(key, found := (nodes, scores - scores.min()))
        return found

    @cached_property
    def _text_totals(self) -> Array:
        """The bank is a sample of the nodes' own texts, and always has the image's own."""
        images, texts = self._node_vectors("image"), self._node_vectors("text")
        owners, written = self._nodes.with_images, self._nodes.with_text
        bank = written[:: -(-len(written) // _MAX_BANK) or 1]

        def block(rows: slice) -> Array:
            own = np.vecdot(texts.of(owners[rows]), images.matrix[rows])
            others = np.where(
                bank[:, None] == owners[rows], -1, texts.of(bank) @ images.matrix[rows].T
            )
            own[~np.isin(owners[rows], written)] = -1
            return logsumexp(_SHARPNESS * np.vstack([own, others]), axis=0)

        key = digest(["hubs", images.key, texts.key])
        return cached_array("vectors", key, lambda: np.concatenate([*map(block, self._blocks)]))

    def _query_bank(self, answered: Sequence[Answered]) -> tuple[dict[str, int], Array]:
        own = {each.query: number for number, each in enumerate(answered[:_MAX_BANK])}
        bank = [answered[number] for number in own.values()]

        def build() -> Array:
            return np.concatenate([logsumexp(self._fits(bank, r), axis=0) for r in self._blocks])

        rows = (each.model_dump_json() for each in bank)
        key = digest(["hubs", self._node_vectors("image").key, self._nodes.ids.key, *rows])
        return own, cached_array("vectors", key, build)

    def _fits(self, bank: Sequence[Answered], rows: slice) -> Array:
        """How well each training query fits some images, unless one is its answer."""
        nodes, queries = self._nodes, [each.query for each in bank]
        vectors = self._kb.image_vectors.texts.of_texts(queries)
        cosines = (vectors @ self._node_vectors("image").matrix[rows].T).astype(float)
        for own, each in zip(cosines, bank, strict=True):
            answers = [nodes.position(node) for node in each.answer_ids if node in nodes]
            own[np.isin(nodes.with_images[rows], answers)] = 0
        return _SHARPNESS * cosines

    @property
    def _blocks(self) -> list[slice]:
        return [slice(n, n + _BLOCK) for n in range(0, len(self._nodes.with_images), _BLOCK)]


def _has(parsed: ParsedQuery, part: str) -> bool:
    has_text, has_image = bool(parsed.query.strip()), bool(parsed.image)
    return {"image": has_image, "learned": has_text or has_image}.get(part, has_text)
