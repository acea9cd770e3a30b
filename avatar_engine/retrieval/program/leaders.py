"""The best nodes by each kind of match, for knowledge bases too large to score in full."""

from collections.abc import Sequence
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial
from sys import getsizeof
from typing import NamedTuple

import numpy as np

from avatar_engine.core import workers
from avatar_engine.core.data import Array
from avatar_engine.core.memo import MB, ByteCache
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.signals import Match
from avatar_engine.retrieval.tools.scoring import RetrievalTools

USUAL_POOL = 1000
_FEWER_BY_VECTOR = 4


class Leading(NamedTuple):
    """A row per text: nodes and their scores, in no order."""

    nodes: Array
    scores: Array


class Leaders:
    """They do not depend on the program, so they are kept for later rollouts and epochs."""

    def __init__(self, kb: KnowledgeBase, pool: int) -> None:
        self._kb, self.pool = kb, pool
        self._known = ByteCache[tuple[str, str, str], tuple[Array, Array]](
            200 * MB, lambda found: sum(map(getsizeof, found))
        )

    def prepare(self, match: Match, texts: Sequence[str]) -> Future[Leading] | None:
        """A lone query is embedded and its nearest found on another core, beside the other work."""
        vectors = self._kb.vectors
        if match.method != "vector" or len(texts) > 1 or not vectors or vectors.embedder.paid:
            return None
        if self._known.get((match.method, match.field, texts[0])) is not None:
            return None
        return workers.started(partial(copy_context().run, self, match, texts))

    def __call__(self, match: Match, texts: Sequence[str]) -> Leading:
        """BM25 finds the leaders for the other ways of matching words too."""
        kind = match.method if match.method in ("vector", "phrase") else "bm25"
        found = self._known.many(
            [(kind, match.field, text) for text in texts],
            lambda new: self._find(kind, match.field, [text for _, _, text in new]),
        )
        return Leading(*map(np.stack, zip(*found, strict=True)))

    def _find(self, kind: str, field: str, texts: list[str]) -> list[tuple[Array, Array]]:
        if kind != "vector":
            index = self._kb.index(field, phrases=kind == "phrase")
            return [index.leaders(text, self.pool) for text in texts]
        vectors, count = RetrievalTools(self._kb).vectors, -(-self.pool // _FEWER_BY_VECTOR)
        found = vectors.of_nodes(field).nearest(vectors.of_texts(texts), count)
        return [(nodes.copy(), scores.copy()) for nodes, scores in zip(*found, strict=True)]
