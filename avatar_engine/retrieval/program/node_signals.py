"""The value of each node recipe, for a batch of queries and the whole knowledge base."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextvars import copy_context
from functools import cached_property, partial
from itertools import compress
from math import log1p
from sys import getsizeof
from typing import NamedTuple, TypeGuard, assert_never

import numpy as np
from scipy import sparse

from avatar_engine.core import text, workers
from avatar_engine.core.data import Array
from avatar_engine.core.memo import MB, ByteCache
from avatar_engine.core.usage import Usage
from avatar_engine.retrieval import signals as s
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.knowledge.sparse import above_cutoff
from avatar_engine.retrieval.knowledge.text_index import Terms
from avatar_engine.retrieval.knowledge.vectors import NodeVectors
from avatar_engine.retrieval.parsing.folds import CrossFitted
from avatar_engine.retrieval.parsing.query import ParsedQuery
from avatar_engine.retrieval.program import constraints
from avatar_engine.retrieval.program.image_signals import ImageSignals
from avatar_engine.retrieval.program.priors import Priors
from avatar_engine.retrieval.program.shortlist import ShortlistScores
from avatar_engine.retrieval.signals import Match
from avatar_engine.retrieval.tools.kb_tools import RetrievalTools

_SPREAD_FROM = 10
_WIDEST_SPREAD, _MAX_SPREAD = 1000, 2000
_LEAST_CHANCE = 0.003
_TERMS: dict[str, Terms] = {"phrase": "phrases", "letters": "letters", "codes": "codes"}
_UNBOUNDED = ("bm25", "phrase")

DEFAULT_POOL = 1000
_FEWER_BY_VECTOR = 4


class TopK(NamedTuple):
    """A row per text: nodes and their scores, in no order."""

    nodes: Array
    scores: Array


class FirstStage:
    """First-stage retrieval, for a knowledge base too large to score in full.

    It finds the top nodes by each kind of match. They do not depend on the program, so they are
    cached for later rollouts and epochs.
    """

    def __init__(self, kb: KnowledgeBase, pool: int) -> None:
        self._kb, self.pool = kb, pool
        self._cache = ByteCache[tuple[str, str, str], tuple[Array, Array]](
            200 * MB, lambda found: sum(map(getsizeof, found))
        )

    def prefetch(self, match: Match, texts: Sequence[str]) -> Future[TopK] | None:
        """A lone query is embedded and its nearest found on another core, beside the other work."""
        vectors = self._kb.vectors
        if match.method != "vector" or len(texts) > 1 or not vectors or vectors.embedder.paid:
            return None
        if self._cache.get((match.method, match.field, texts[0])) is not None:
            return None
        return workers.started(partial(copy_context().run, self, match, texts))

    def __call__(self, match: Match, texts: Sequence[str]) -> TopK:
        """The top nodes for each text. BM25 finds them for the other lexical matches too."""
        kind = match.method if match.method in ("vector", *_TERMS) else "bm25"
        found = self._cache.many(
            [(kind, match.field, text) for text in texts],
            lambda new: self._find(kind, match.field, [text for _, _, text in new]),
        )
        return TopK(*map(np.stack, zip(*found, strict=True)))

    def _find(self, kind: str, field: str, texts: list[str]) -> list[tuple[Array, Array]]:
        if kind != "vector":
            index = self._kb.index(field, _TERMS.get(kind, "words"))
            return [index.top_k(text, self.pool) for text in texts]
        found = self.nearest(RetrievalTools(self._kb).vectors.of_texts(texts), field)
        return [(nodes.copy(), scores.copy()) for nodes, scores in zip(*found, strict=True)]

    def nearest(self, queries: Array, field: str) -> TopK:
        nodes = RetrievalTools(self._kb).vectors.of_nodes(field)
        return TopK(*nodes.nearest(queries, -(-self.pool // _FEWER_BY_VECTOR)))


class NodeSignals:
    """Computes each node recipe once. Values are about 0 to 1, so that weights can be compared.

    With a `first_stage`, a match is *approximate*: only its top nodes get values, which are their
    margins over the last of them. `exact` then gives the true values of the nodes that turn out to
    matter.
    """

    def __init__(
        self,
        kb: KnowledgeBase,
        priors: Priors,
        query_map: CrossFitted | None,
        images: ImageSignals,
        image_map: CrossFitted | None,
        parsed_queries: list[ParsedQuery],
        costly: Callable[[s.Costly], tuple[Array, dict[int, ShortlistScores]]],
        first_stage: FirstStage | None,
    ) -> None:
        self._kb, self._priors, self._query_map = kb, priors, query_map
        self._images, self._image_map = images, image_map
        self._parsed_queries, self._costly = parsed_queries, costly
        self.first_stage, self.usage = first_stage, [Usage()] * len(parsed_queries)
        self.unscored: dict[int, ShortlistScores] = {}
        """By row, a costly signal that its model's server left without a value."""
        self._shape = (len(parsed_queries), len(kb.nodes))
        has_text = np.array([[bool(parsed.typed)] for parsed in parsed_queries], np.float32)
        self._has_text = None if has_text.all() else has_text
        self._cache: dict[s.NodeRecipe, Array | sparse.csr_array] = {}
        self._top: dict[s.Match, tuple[TopK, Array]] = {}
        self._pending: dict[s.Match, Future[TopK] | None] = {}
        self._spreads: dict[tuple[s.Match, tuple[int, ...]], sparse.csr_array] = {}

    def is_approximate(self, recipe: s.NodeRecipe) -> TypeGuard[s.Match]:
        return bool(self.first_stage) and isinstance(recipe, s.Match) and recipe.method != "chunks"

    def prefetch(self, recipes: Iterable[s.NodeRecipe]) -> None:
        """Begin what can go on in the background."""
        sources = (each.source if isinstance(each, s.Spread) else each for each in recipes)
        for match in dict.fromkeys(sources):
            if self.first_stage and self.is_approximate(match):
                self._pending[match] = self.first_stage.prefetch(match, self._texts(match))

    def _texts(self, match: s.Match) -> list[str]:
        return [getattr(parsed, match.part) for parsed in self._parsed_queries]

    def exact(self, match: s.Match, row: int, nodes: Array) -> Array:
        """A match's true values for one query and some nodes."""
        if not self._parsed_queries[row].typed:
            return np.zeros(len(nodes), np.float32)
        if match.method == "learned":
            return self._node_vectors().cosines(self._mapped[row : row + 1], nodes)[0]
        query_text = getattr(self._parsed_queries[row], match.part)
        scores = RetrievalTools(self._kb).match([query_text], match.method, match.field, nodes)[0]
        return scores / self._top_k(match)[1][row] if match.method in _UNBOUNDED else scores

    def __call__(self, recipe: s.NodeRecipe) -> Array | sparse.csr_array:
        """A read-only matrix, perhaps sparse, with a row per query and a column per node."""
        if recipe not in self._cache:
            values = self._values(recipe)
            if isinstance(values, np.ndarray):
                values = np.broadcast_to(values, self._shape)
            if self._has_text is not None and s.needs_vectors(recipe):  # no text has a vector too
                values = values * self._has_text
                values = values if isinstance(values, np.ndarray) else values.tocsr()
            self._cache[recipe] = values
        return self._cache[recipe]

    def _values(self, recipe: s.NodeRecipe) -> Array | sparse.csr_array:
        nodes = self._kb.nodes
        match recipe:
            case s.Match():
                return (
                    self._approximate(recipe)
                    if self.is_approximate(recipe)
                    else self._match(recipe)
                )
            case s.ImageMatch():
                return self._images.match(recipe, self._parsed_queries, self._image_map)
            case s.Distinct():
                return self._images.distinctness(
                    recipe, self._parsed_queries, self._priors.answered
                )
            case s.Spread():
                return self._spread(recipe)
            case s.OfType(type=str(name)):
                return nodes.of_type(name)
            case s.OfType():
                return self._queried_types()
            case s.Amount():
                return self._kb.measures.percentiles(recipe.field)
            case s.AnswerType():
                return self._answer_types()
            case s.Alone():
                return self._by_node([dict.fromkeys(q.alone, 1.0) for q in self._parsed_queries])
            case s.Closest():
                return self._by_node([parsed.closest for parsed in self._parsed_queries])
            case s.Limits():
                return constraints.breaches(self._kb, self._parsed_queries)
            case s.Negated():
                found = (constraints.negated(self._kb, parsed) for parsed in self._parsed_queries)
                return self._by_node([dict.fromkeys(each.tolist(), 1.0) for each in found])
            case s.Prior():
                return self._priors.values(recipe, self._parsed_queries)
            case s.Code() | s.Rerank():
                values, by_row = self._costly(recipe)
                for row, scores in by_row.items():
                    self.usage[row] = self.usage[row].plus(scores.usage)
                    if scores.status != "ok":
                        self.unscored.setdefault(row, scores)
                return values
            case s.Named():
                return self._by_node([*map(_named, self._parsed_queries)])
        assert_never(recipe)

    def _match(self, match: s.Match) -> Array:
        texts = self._texts(match)
        if match.method == "learned":
            return self._node_vectors().cosines(self._mapped)
        if match.method == "chunks":
            whole = None if self.first_stage else self(s.Match(method="vector", part=match.part))
            return RetrievalTools(self._kb).vectors.best_chunk(texts, whole)
        scores = RetrievalTools(self._kb).match(texts, match.method, match.field)
        if match.method in _UNBOUNDED:
            scores /= np.maximum(scores.max(axis=1, keepdims=True), 1e-9)
        return scores

    def _top_k(self, match: s.Match) -> tuple[TopK, Array]:
        """The first stage's results, and what to divide each row's scores by."""
        if match not in self._top:
            assert self.first_stage is not None
            pending = self._pending.get(match)
            if match.method == "learned":
                found = self.first_stage.nearest(self._mapped, s.WHOLE)
            else:
                found = pending.result() if pending else self.first_stage(match, self._texts(match))
            peaks = np.maximum(found.scores.max(axis=1), 1e-9)
            self._top[match] = found, np.ones_like(peaks) if s.needs_vectors(match) else peaks
        return self._top[match]

    def _approximate(self, match: s.Match) -> sparse.csr_array:
        (nodes, scores), peaks = self._top_k(match)
        margin = (scores - np.maximum(scores.min(axis=1, keepdims=True), 0)) / peaks[:, None]
        starts = np.append(0, (ahead := margin > 0).sum(axis=1).cumsum()).astype(np.int32)
        return sparse.csr_array((margin[ahead], nodes[ahead], starts), self._shape)

    def _node_vectors(self) -> NodeVectors:
        return RetrievalTools(self._kb).vectors.of_nodes()

    @cached_property
    def _mapped(self) -> Array:
        """The queries' vectors under the learned map."""
        queries = self._parsed_queries
        vectors = RetrievalTools(self._kb).vectors.of_texts([parsed.query for parsed in queries])
        if self._query_map is None:
            return np.zeros_like(vectors)
        maps = (self._query_map.for_query(parsed.identity) for parsed in queries)
        return np.stack([vector @ own for vector, own in zip(vectors, maps, strict=True)])

    def _answer_types(self) -> Array:
        """The log of each type's chance, from 0 for none to 1 for a certain one."""
        nodes, queries = self._kb.nodes, self._parsed_queries
        chances = [[q.answer_types.get(name, 0) for name in nodes.type_names] for q in queries]
        logs = np.log1p(np.array(chances, np.float32) / _LEAST_CHANCE) / log1p(1 / _LEAST_CHANCE)
        return logs[:, nodes.types]

    def _by_node(self, rows: Sequence[dict[int, float]]) -> sparse.csr_array:
        values = np.array([value for row in rows for value in row.values()], np.float32)
        nodes = np.array([node for row in rows for node in row], np.int32)
        return sparse.csr_array((values, nodes, np.cumsum([0, *map(len, rows)])), self._shape)

    def _queried_types(self) -> Array:
        """For each query, a mask of the nodes of the type whose name comes first in it."""
        nodes = self._kb.nodes
        names = [set(text.terms(text.spoken(name))) for name in nodes.type_names]
        asked = np.zeros(self._shape, bool)
        for row, parsed in zip(asked, self._parsed_queries, strict=True):
            matches = ([term in name for name in names] for term in text.terms(parsed.query))
            for name in compress(nodes.type_names, next(filter(any, matches), ())):
                row |= nodes.of_type(name)
        return asked

    def _spread(self, spread: s.Spread) -> sparse.csr_array:
        graph = self._kb.graph
        labels = [graph.labels.get(hop, -1) for hop in spread.hops]
        reached = self._reached(spread.source, tuple(labels))
        return sparse.csr_array(
            (np.log1p(reached.data), reached.indices, reached.indptr), self._shape
        )

    def _reached(self, source: s.Match, labels: tuple[int, ...]) -> sparse.csr_array:
        """The weight that arrives at each node from the best matches, along these hops."""
        if (source, labels) not in self._spreads:
            *before, last = labels
            sets = (
                self._reached(source, tuple(before)) if before else self._best_matches(source, last)
            )
            most = _MAX_SPREAD if self.first_stage else None
            self._spreads[source, labels] = self._kb.graph.follow(sets, last, _WIDEST_SPREAD, most)
        return self._spreads[source, labels]

    def _best_matches(self, source: s.Match, label: int) -> sparse.csr_array:
        """The best matches among the nodes that have this hop, weighted 1 down to 0."""
        graph = self._kb.graph
        if self.is_approximate(source):
            sources, scores = self._top_k(source)[0]
            scores = scores * graph.leaves(sources, label)
        else:
            values, leaving = self(source), graph.leaving(label)
            values = values if isinstance(values, np.ndarray) else values.toarray()
            scores = values.take(leaving, axis=1)
            sources = np.broadcast_to(leaving, scores.shape)
        row, column, cutoff = above_cutoff(scores, _SPREAD_FROM)
        margin = scores[row, column] - cutoff
        weights = (margin / margin[np.searchsorted(row, row)]) ** 2
        starts = np.searchsorted(row, np.arange(len(scores) + 1))
        parts = (weights, sources[row, column], starts)
        return sparse.csr_array(parts, self._shape)


def _named(parsed: ParsedQuery) -> dict[int, float]:
    pairs = (pair for m in parsed.mentions for pair in zip(m.nodes, m.strengths, strict=True))
    return dict(sorted(pairs, key=lambda pair: pair[1]))
