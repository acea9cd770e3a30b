"""Word matching over one column of text."""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from scipy import sparse

from avatar_engine.core import text
from avatar_engine.core.data import Array, digest
from avatar_engine.models.cache import cached

_VERSION = "2"  # raise when tokenizing or weighting changes


class TextIndex:
    """BM25 weights from bm25s, as a term-by-document matrix that scores queries in batches.

    With `phrases`, the terms are pairs of adjacent words.
    """

    def __init__(self, documents: Sequence[str], phrases: bool = False) -> None:
        self._phrases = phrases
        key = digest([_VERSION, str(phrases), *documents])
        self._terms, self._weights = cached(
            "text", key, lambda folder: self._write(documents, folder), self._read
        )
        self._size = len(documents)
        self._counts = np.diff(self._weights.indptr)
        self._idf = np.log1p((self._size - self._counts + 0.5) / (self._counts + 0.5))

    def bm25(self, queries: Sequence[str]) -> Array:
        return (self._bags(queries) @ self._weights).toarray()

    def query_share(self, queries: Sequence[str]) -> Array:
        """The share of each query's distinct terms that each document holds."""
        counts = np.array([[max(1, len(set(self._split(query))))] for query in queries], "f4")
        return (self._bags(queries).sign() @ self._present).toarray() / counts

    def rare_share(self, queries: Sequence[str]) -> Array:
        """The same, with terms weighted by rarity, and unknown ones left out."""
        bags = self._rare_bags(queries)
        return (bags @ self._present).toarray() / np.maximum(bags.sum(axis=1), 1e-9)[:, None]

    def document_share(self, queries: Sequence[str]) -> Array:
        """The share of each document's terms, weighted by rarity, that each query holds."""
        return (self._rare_bags(queries) @ self._present).toarray() / self._document_mass

    def rarity(self, phrase: str) -> float:
        """From 0 to 1, where 1 means that its terms are enough to single out one document."""
        found = (self._terms.get(term) for term in set(self._split(phrase)))
        counts = sorted(1 if term is None else int(self._counts[term]) for term in found)
        surprise = sum(np.log((self._size + 1) / count) for count in counts)
        return min(1.0, float(surprise / np.log(self._size + 1)))

    def holding(self, phrase: str) -> Array:
        """A mask of the documents that hold every term of the phrase."""
        return self.query_share([phrase])[0] == 1

    def _split(self, content: str) -> list[str]:
        terms = text.terms(content)
        return text.pairs(terms) if self._phrases else terms

    def _bags(self, queries: Sequence[str]) -> sparse.csr_array:
        rows = [[self._terms[t] for t in self._split(q) if t in self._terms] for q in queries]
        columns = np.array([term for row in rows for term in row], dtype=np.int32)
        starts = np.cumsum([0, *map(len, rows)], dtype=np.int32)
        bags = sparse.csr_array(
            (np.ones(len(columns), np.float32), columns, starts), (len(rows), len(self._terms))
        )
        bags.sum_duplicates()
        return bags

    def _rare_bags(self, queries: Sequence[str]) -> sparse.csr_array:
        bags = self._bags(queries)
        bags.data[:] = self._idf[bags.indices]
        return bags

    @cached_property
    def _present(self) -> sparse.csr_array:
        return self._weights.sign()

    @cached_property
    def _document_mass(self) -> Array:
        return np.maximum(self._idf @ self._present, 1e-9).astype(np.float32)

    def _write(self, documents: Sequence[str], folder: Path) -> None:
        import bm25s

        terms: dict[str, int] = {}
        corpus = [[terms.setdefault(t, len(terms)) for t in self._split(d)] for d in documents]
        weights = sparse.csr_array((len(terms), len(documents)), dtype=np.float32)
        if terms:
            model = bm25s.BM25()
            model.index((corpus, terms), create_empty_token=False, show_progress=False)
            data, indices, starts = (model.scores[key] for key in ("data", "indices", "indptr"))
            weights = sparse.csr_array(sparse.csr_matrix((data, indices, starts), weights.shape))
        for name in ("data", "indices", "indptr", "shape"):
            np.save(folder / f"{name}.npy", getattr(weights, name))
        (folder / "terms.json").write_text(json.dumps(list(terms)))

    @staticmethod
    def _read(folder: Path) -> tuple[dict[str, int], sparse.csr_array]:
        terms = json.loads((folder / "terms.json").read_bytes())
        parts = tuple(np.load(folder / f"{name}.npy") for name in ("data", "indices", "indptr"))
        weights = sparse.csr_array(parts, tuple(np.load(folder / "shape.npy")))
        return {term: row for row, term in enumerate(terms)}, weights
