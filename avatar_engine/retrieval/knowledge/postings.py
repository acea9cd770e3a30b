"""Building a BM25 index in a stream of batches.

The weights are those of bm25s, whose own builder holds every word as a Python object.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from avatar_engine.core import text
from avatar_engine.core.data import Array
from avatar_engine.core.progress import progress
from avatar_engine.retrieval.knowledge import terms
from avatar_engine.retrieval.knowledge.sparse import spans

_K1, _B = 1.5, 0.75
_CHARACTERS = 1 << 24


class Postings(NamedTuple):
    """Term `codes[n]` has the `documents` and `weights` from `starts[n]` to `starts[n + 1]`."""

    codes: Array
    starts: Array
    documents: Array
    weights: Array


def idf(counts: Array, size: int) -> Array:
    return np.log1p((size - counts + 0.5) / (counts + 0.5))


def build(documents: Sequence[str], phrases: bool, label: str | None) -> Postings:
    coder, lengths, batches, done = terms.Coder(text.terms), np.zeros(len(documents)), [], 0
    with progress(label, len(documents)) as advance:
        for batch in _batches(documents):
            words, owner = coder(batch)
            if phrases:
                within = owner[1:] == owner[:-1]
                words, owner = terms.pairs(words)[within], owner[1:][within]
            lengths[done : done + len(batch)] = np.bincount(owner, minlength=len(batch))
            codes, term = np.unique(words, return_inverse=True)
            where = (term.astype(np.int32), owner.astype(np.int32))
            counts = sparse.csr_array((np.ones(len(term), "f4"), where), (len(codes), len(batch)))
            times = np.minimum(counts.data, 2**16 - 1).astype(np.uint16)
            batches.append(Postings(codes, counts.indptr, counts.indices + done, times))
            done += len(batch)
            advance(len(batch))
    return _merged(batches, _K1 * (1 - _B + _B * lengths / max(lengths.mean(), 1e-9)))


def _batches(documents: Sequence[str]) -> Iterator[list[str]]:
    batch, size = list[str](), 0
    for document in documents:
        batch.append(document)
        if (size := size + len(document)) > _CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def _merged(batches: list[Postings], damping: Array) -> Postings:
    """The batches' weights are counts. The list is emptied, to free them as it goes."""
    codes = np.concatenate([batch.codes for batch in batches])
    codes.sort()
    codes = codes[np.append(True, codes[1:] != codes[:-1])[: len(codes)]]
    total = sum(len(batch.documents) for batch in batches)
    starts: Array = np.zeros(len(codes) + 1, np.int32 if total < 2**31 else np.int64)
    for number, batch in enumerate(batches):
        batches[number] = batch = batch._replace(codes=codes.searchsorted(batch.codes).astype("u4"))
        starts[1:][batch.codes] += np.diff(batch.starts)
    np.cumsum(starts, out=starts)
    filled, documents, weights = starts[:-1].copy(), np.empty(total, "i4"), np.empty(total, "f4")
    while batches:
        term, own, document, times = batches.pop(0)
        sizes = np.diff(own)
        place = spans(filled[term], sizes)
        rarity = np.repeat(idf(starts[1:][term] - starts[term], len(damping)), sizes)
        documents[place], weights[place] = document, rarity * times / (times + damping[document])
        filled[term] += sizes
    return Postings(codes, starts, documents, weights)
