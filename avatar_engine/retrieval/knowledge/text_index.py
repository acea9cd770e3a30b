"""Word matching over one column of text."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from avatar_engine.core import text
from avatar_engine.core.data import Array, digest
from avatar_engine.core.memo import MB, memoized
from avatar_engine.core.metrics import leading
from avatar_engine.models.cache import cached_array, cached_arrays
from avatar_engine.retrieval.knowledge import postings, terms
from avatar_engine.retrieval.knowledge.columns import Rows
from avatar_engine.retrieval.knowledge.postings import Postings

_VERSION = "4"  # raise when tokenizing or weighting changes
_LEAD_POSTINGS = 250_000
_SPARSE = 12
_TERM_BYTES = 350  # its arrays are views of the index
_SLOW_TO_BUILD = 50_000


class _Term(NamedTuple):
    documents: Array
    weights: Array
    times: int
    idf: float


class TextIndex:
    """Each method gives a row per query, and a column per document or per one of `among`.

    With `phrases`, the terms are pairs of adjacent words.
    """

    def __init__(self, documents: Sequence[str], phrases: bool = False) -> None:
        self._phrases, self._size = phrases, len(documents)
        content = [documents.key] if isinstance(documents, Rows) else documents
        self._key = digest([_VERSION, str(phrases), *content])
        label = f"Indexing {'phrases' if phrases else 'words'} (once)"
        shown = label if self._size > _SLOW_TO_BUILD else None
        arrays = cached_arrays(
            "text", self._key, Postings._fields, lambda: postings.build(documents, phrases, shown)
        )
        self._postings = Postings(*arrays)
        self._read = memoized(self._terms, 8 * MB, lambda read: _TERM_BYTES * len(read[0]))

    def bm25(self, queries: Sequence[str], among: Array | None = None) -> Array:
        return self._sums(queries, among, None)

    def query_share(self, queries: Sequence[str], among: Array | None = None) -> Array:
        """The share of each query's distinct terms that each document holds."""
        counts = [[max(1, len(found) + unknown)] for found, unknown in map(self._read, queries)]
        return self._sums(queries, among, lambda term: 1.0) / np.array(counts, "f4")

    def rare_share(self, queries: Sequence[str], among: Array | None = None) -> Array:
        """The same, with terms weighted by rarity, and unknown ones left out."""
        totals = [[sum(term.idf for term in self._read(query)[0]) or 1] for query in queries]
        return self._sums(queries, among, lambda term: term.idf) / np.array(totals, "f4")

    def document_share(self, queries: Sequence[str], among: Array | None = None) -> Array:
        """The share of each document's terms, weighted by rarity, that each query holds."""
        mass = self._document_mass if among is None else self._document_mass[among]
        return self._sums(queries, among, lambda term: term.idf) / mass

    def leaders(self, query: str, k: int) -> tuple[Array, Array]:
        """About the best `k` documents, and their exact BM25 scores.

        They are found by the query's rarer terms: the commonest cost most and tell least.
        """
        found = self._read(query)[0]
        read = np.cumsum([len(term.documents) for term in found])
        rare = max(1, int(read.searchsorted(_LEAD_POSTINGS, "right")))
        scores = np.zeros(self._size, np.float32)
        _add(scores, found[:rare], None, None)
        if read[:rare].max(initial=0) > self._size // _SPARSE:
            best = leading(scores, k).astype(np.int32)
        else:  # only those that hold a term, and enough others to make up the number
            first = np.arange(min(k, self._size), dtype=np.int32)
            held = np.sort(np.concatenate([first, *(term.documents for term in found[:rare])]))
            held = held[np.append(True, held[1:] != held[:-1])]
            best = held[leading(scores[held], k)]
        scores = scores[best]
        _add(scores, found[rare:], best, None)
        return best, scores

    def rarity(self, phrase: str) -> float:
        """From 0 to 1, where 1 means that its terms are enough to single out one document."""
        found, unknown = self._read(phrase)
        counts = [1] * unknown + [len(term.documents) for term in found]
        surprise = sum(np.log((self._size + 1) / count) for count in counts)
        return min(1.0, float(surprise / np.log(self._size + 1)))

    def holding(self, phrase: str) -> Array:
        """A mask of the documents that hold every term of the phrase."""
        return self.query_share([phrase])[0] == 1

    def _terms(self, query: str) -> tuple[list[_Term], int]:
        """The distinct terms that some document holds, rarest first, and how many none does."""
        known, starts, documents, weights = self._postings
        words = terms.codes(text.terms(query))
        codes, times = np.unique(terms.pairs(words) if self._phrases else words, return_counts=True)
        place = terms.places(known, codes)
        place, times = place[place >= 0], times[place >= 0]
        first, last = starts[place], starts[place + 1]
        columns = (first, last, times, postings.idf(last - first, self._size))
        found = [
            _Term(documents[a:b], weights[a:b], count, idf)
            for a, b, count, idf in zip(*(column.tolist() for column in columns), strict=True)
        ]
        return sorted(found, key=lambda term: len(term.documents)), len(codes) - len(found)

    def _sums(
        self, queries: Sequence[str], among: Array | None, worth: Callable[[_Term], float] | None
    ) -> Array:
        among = None if among is None else np.asarray(among, np.int32)
        scores = np.zeros((len(queries), self._size if among is None else len(among)), np.float32)
        for row, query in zip(scores, queries, strict=True):
            _add(row, self._read(query)[0], among, worth)
        return scores

    @cached_property
    def _document_mass(self) -> Array:
        def build() -> Array:
            counts, mass = np.diff(self._postings.starts), np.zeros(self._size, np.float32)
            rarity = postings.idf(counts, self._size).astype(np.float32)
            np.add.at(mass, self._postings.documents, np.repeat(rarity, counts))
            return np.maximum(mass, 1e-9)

        return cached_array("text", f"{self._key}-mass", build)


def _add(
    scores: Array, found: list[_Term], among: Array | None, worth: Callable[[_Term], float] | None
) -> None:
    """Add each term's BM25 weight, or else its `worth`, to the documents that hold it."""
    for term in found:
        if among is None:
            weights = term.weights if term.times == 1 else term.times * term.weights
            np.add.at(scores, term.documents, np.float32(worth(term)) if worth else weights)
            continue
        place = term.documents.searchsorted(among)
        held = (term.documents.take(place, mode="clip") == among).nonzero()[0]
        scores[held] += worth(term) if worth else term.times * term.weights[place[held]]
