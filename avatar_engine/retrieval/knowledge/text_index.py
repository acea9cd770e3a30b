"""An inverted index over one column of text, with BM25 and other lexical scores.

A term is stored as a 64-bit hash, its *code*, so the index needs no dictionary in memory. The code
of a run of words is a polynomial rolling hash of theirs.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property, lru_cache
from hashlib import blake2b
from math import log, log1p
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from avatar_engine.core import text
from avatar_engine.core.data import Array, digest, encodable
from avatar_engine.core.memo import per_word
from avatar_engine.core.metrics import leading
from avatar_engine.core.progress import progress
from avatar_engine.models.cache import cached_array, cached_arrays
from avatar_engine.retrieval.knowledge.nodes import TEXT, Column
from avatar_engine.retrieval.knowledge.sparse import concat_ranges, find_sorted

_VERSION = "4"  # raise when tokenizing or weighting changes
_LEAD_POSTINGS = 250_000
_SPARSE = 12
_LONGEST_KEPT = 100  # characters of a term, in a cache
_SLOW_TO_BUILD = 50_000

_K1, _B = 1.5, 0.75
_CHARACTERS = 1 << 24

_DIGIT = re.compile(r"\d")
_SHORTEST_CODE, _LONGEST_CODE = 3, 14

Terms = Literal["words", "phrases", "letters", "codes"]
"""Stems; pairs of adjacent stems; three letters in a row; or the beginnings of model numbers."""

_KEPT_POWERS = 1024
_BASE = 0x9E3779B97F4A7C15
_INVERSE = pow(_BASE, -1, 2**64)


class Postings(NamedTuple):
    """Term `codes[n]` has the `documents` and `weights` from `starts[n]` to `starts[n + 1]`."""

    codes: Array
    starts: Array
    documents: Array
    weights: Array


class _Term(NamedTuple):
    """A query term's posting list, and how many `times` the query has it."""

    documents: Array
    weights: Array
    times: int
    idf: float
    place: int


def _by_rarity(term: _Term) -> tuple[int, int]:
    return len(term.documents), term.place


class TextIndex:
    """Lexical scores, with a row per query, and a column per document or per one of `among`."""

    def __init__(self, documents: Sequence[str], terms: Terms = "words") -> None:
        self._terms, self._size = terms, len(documents)
        content = [documents.key] if isinstance(documents, Column) else documents
        kind = terms if terms in _SPLITS else str(terms == "phrases")
        self._key = digest([_VERSION, kind, *content])
        shown = f"Indexing {terms} (once)" if self._size > _SLOW_TO_BUILD else None
        arrays = cached_arrays(
            "text", self._key, Postings._fields, lambda: _build_postings(documents, terms, shown)
        )
        self._postings = Postings(*arrays)
        self._term = lru_cache(maxsize=1 << 14)(self._look_up)
        self._recent_terms = lru_cache(maxsize=256)(self._find_terms)

    def bm25(self, queries: Sequence[str], among: Array | None = None) -> Array:
        return self._score(queries, among, None)

    def query_share(self, queries: Sequence[str], among: Array | None = None) -> Array:
        """The share of each query's distinct terms that each document holds."""
        counts = [
            [max(1, len(found) + unknown)] for found, unknown in map(self._query_terms, queries)
        ]
        return self._score(queries, among, lambda term: 1.0) / np.array(counts, "f4")

    def rare_share(self, queries: Sequence[str], among: Array | None = None) -> Array:
        """The same, with terms weighted by rarity, and unknown ones left out."""
        totals = [[sum(term.idf for term in self._query_terms(query)[0]) or 1] for query in queries]
        return self._score(queries, among, lambda term: term.idf) / np.array(totals, "f4")

    def whole_share(self, queries: Sequence[str], among: Array | None = None) -> Array:
        """The same, with an unknown term counting as one of the rarest."""
        rarest = float(_idf(np.array(1), self._size))
        totals = [
            [sum(term.idf for term in found) + unknown * rarest or 1]
            for found, unknown in map(self._query_terms, queries)
        ]
        return self._score(queries, among, lambda term: term.idf) / np.array(totals, "f4")

    def cosine(self, queries: Sequence[str], among: Array | None = None) -> Array:
        """The cosine of TF-IDF vectors in which each term counts once."""
        squares = [[sum(t.idf**2 for t in self._query_terms(query)[0]) or 1] for query in queries]
        lengths = self._document_length if among is None else self._document_length[among]
        scores = self._score(queries, among, lambda term: term.idf**2)
        return scores / lengths / np.sqrt(np.array(squares, "f4"))

    def document_share(self, queries: Sequence[str], among: Array | None = None) -> Array:
        """The share of each document's terms, weighted by rarity, that each query holds."""
        mass = self._document_mass if among is None else self._document_mass[among]
        return self._score(queries, among, lambda term: term.idf) / mass

    def top_k(self, query: str, k: int) -> tuple[Array, Array]:
        """About the best `k` documents, and their exact BM25 scores.

        They are found by the query's rarer terms: the commonest cost most and tell least.
        """
        found = self._query_terms(query)[0]
        lengths = np.cumsum([len(term.documents) for term in found])
        rare = max(1, int(lengths.searchsorted(_LEAD_POSTINGS, "right")))
        scores = np.zeros(self._size, np.float32)
        _accumulate(scores, found[:rare], None, None)
        if lengths[:rare].max(initial=0) > self._size // _SPARSE:
            best = leading(scores, k).astype(np.int32)
        else:  # only those that hold a term, and enough others to make up the number
            first = np.arange(min(k, self._size), dtype=np.int32)
            held = np.sort(np.concatenate([first, *(term.documents for term in found[:rare])]))
            held = held[np.append(True, held[1:] != held[:-1])]
            best = held[leading(scores[held], k)]
        scores = scores[best]
        _accumulate(scores, found[rare:], best, None)
        return best, scores

    def rarity(self, phrase: str) -> float:
        """From 0 to 1, where 1 means that its words are enough to single out one document."""
        terms = map(self._term, set(text.terms(phrase)))
        counts = (len(term.documents) if term else 1 for term in terms)
        information = sum(log((self._size + 1) / count) for count in counts)
        return min(1.0, information / log(self._size + 1))

    def count(self, word: str) -> int:
        """How many documents hold a word, or two words together in an index of phrases."""
        found, _ = self._find_terms(word)
        return len(found[0].documents) if found else 0

    def holding(self, phrase: str) -> Array:
        """The documents that hold every term of the phrase."""
        found, unknown = self._query_terms(phrase)
        if unknown or not found:
            return np.empty(0, np.int32)
        held = found[0].documents
        for term in found[1:]:
            held = held[find_sorted(term.documents, held) >= 0]
        return held

    def _query_terms(self, query: str) -> tuple[list[_Term], int]:
        return (self._recent_terms if len(query) < 10 * _LONGEST_KEPT else self._find_terms)(query)

    def _find_terms(self, query: str) -> tuple[list[_Term], int]:
        """The distinct terms that some document holds, rarest first, and how many none does."""
        if split := _SPLITS.get(self._terms):
            terms = [term for piece in query.split() for term in split(piece)]
        else:
            terms = text.pairs(text.terms(query)) if self._terms == "phrases" else text.terms(query)
        counts, found = Counter(terms), []
        for spelled, times in counts.items():
            if (
                term := self._term(spelled)
                if len(spelled) < _LONGEST_KEPT
                else self._look_up(spelled)
            ):
                found.append(term if times == 1 else term._replace(times=times))
        return sorted(found, key=_by_rarity), len(counts) - len(found)

    def _look_up(self, term: str) -> _Term | None:
        known, starts, documents, weights = self._postings
        words = term.split(" ") if self._terms == "phrases" else [term]
        codes = (int.from_bytes(_hash_word(word), "little") for word in words)
        code = np.uint64(sum(each * _BASE**n for n, each in enumerate(codes)) % 2**64)
        if (place := int(known.searchsorted(code))) == len(known) or known[place] != code:
            return None
        first, last = starts[place : place + 2].tolist()
        idf = log1p((self._size - (last - first) + 0.5) / (last - first + 0.5))
        return _Term(documents[first:last], weights[first:last], 1, idf, place)

    def _score(
        self,
        queries: Sequence[str],
        among: Array | None,
        term_weight: Callable[[_Term], float] | None,
    ) -> Array:
        among = None if among is None else np.asarray(among, np.int32)
        scores = np.zeros((len(queries), self._size if among is None else len(among)), np.float32)
        for row, query in zip(scores, queries, strict=True):
            _accumulate(row, self._query_terms(query)[0], among, term_weight)
        return scores

    @cached_property
    def _document_mass(self) -> Array:
        return cached_array("text", f"{self._key}-mass", lambda: self._rarity_sums(1))

    @cached_property
    def _document_length(self) -> Array:
        return cached_array("text", f"{self._key}-length", lambda: np.sqrt(self._rarity_sums(2)))

    def _rarity_sums(self, power: int) -> Array:
        counts, sums = np.diff(self._postings.starts), np.zeros(self._size, np.float32)
        rarity = _idf(counts, self._size).astype(np.float32) ** power
        np.add.at(sums, self._postings.documents, np.repeat(rarity, counts))
        return np.maximum(sums, 1e-9)


def _trigrams(piece: str) -> list[str]:
    """Hyphens and the like are left out, so that they make no difference."""
    padded = f" {''.join(text.words(piece))} "
    return [padded[start : start + 3] for start in range(len(padded) - 2)]


def _code_starts(piece: str) -> list[str]:
    """For what has a digit: the whole, and each beginning, since models differ in their ends."""
    code = "".join(text.words(piece))
    if not (digit := _DIGIT.search(code)):
        return []
    lengths = range(max(_SHORTEST_CODE, digit.end()), min(len(code), _LONGEST_CODE) + 1)
    return [f"{code} ", *(code[:length] for length in lengths)]


_SPLITS: dict[str, Callable[[str], list[str]]] = {"letters": _trigrams, "codes": _code_starts}


def _accumulate(
    scores: Array,
    found: list[_Term],
    among: Array | None,
    term_weight: Callable[[_Term], float] | None,
) -> None:
    """Add each term's BM25 weight, or else its `term_weight`, to the documents that hold it."""
    for term in found:
        if among is None:
            weights = term.weights if term.times == 1 else term.times * term.weights
            np.add.at(
                scores, term.documents, np.float32(term_weight(term)) if term_weight else weights
            )
            continue
        place = term.documents.searchsorted(among)
        held = (term.documents.take(place, mode="clip") == among).nonzero()[0]
        scores[held] += term_weight(term) if term_weight else term.times * term.weights[place[held]]


def _idf(counts: Array, size: int) -> Array:
    return np.log1p((size - counts + 0.5) / (counts + 0.5))


def _build_postings(documents: Sequence[str], terms: Terms, label: str | None) -> Postings:
    """Index the documents a batch at a time.

    The weights are those of bm25s, whose own builder holds every word as a Python object.
    """
    coder = WordHasher(_SPLITS.get(terms, text.terms))
    lengths, batches, indexed = np.zeros(len(documents)), [], 0
    with progress(label, len(documents)) as advance:
        for batch in _batches(documents):
            words, owner = coder(batch)
            if terms == "phrases":
                within = owner[1:] == owner[:-1]
                words, owner = hash_pairs(words)[within], owner[1:][within]
            lengths[indexed : indexed + len(batch)] = np.bincount(owner, minlength=len(batch))
            codes, term = np.unique(words, return_inverse=True)
            where = (term.astype(np.int32), owner.astype(np.int32))
            counts = sparse.csr_array((np.ones(len(term), "f4"), where), (len(codes), len(batch)))
            times = np.minimum(counts.data, 2**16 - 1).astype(np.uint16)
            batches.append(Postings(codes, counts.indptr, counts.indices + indexed, times))
            indexed += len(batch)
            advance(len(batch))
    return _merge_postings(batches, _K1 * (1 - _B + _B * lengths / max(lengths.mean(), 1e-9)))


def _batches(documents: Sequence[str]) -> Iterator[list[str]]:
    batch, size = list[str](), 0
    for document in documents:
        batch.append(document)
        if (size := size + len(document)) > _CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def _merge_postings(batches: list[Postings], length_norm: Array) -> Postings:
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
        place = concat_ranges(filled[term], sizes)
        rarity = np.repeat(_idf(starts[1:][term] - starts[term], len(length_norm)), sizes)
        documents[place], weights[place] = (
            document,
            rarity * times / (times + length_norm[document]),
        )
        filled[term] += sizes
    return Postings(codes, starts, documents, weights)


class WordHasher:
    """Hashes the words of many texts. `split` sees each distinct piece between spaces once."""

    def __init__(self, split: Callable[[str], Sequence[str]]) -> None:
        self._piece = lru_cache(maxsize=1 << 20)(
            lambda piece: b"".join(map(_hash_word, split(piece)))
        )

    def __call__(self, texts: Sequence[str]) -> tuple[Array, Array]:
        """Each word's code and the number of its text, in reading order."""
        pieces = pc.utf8_split_whitespace(pa.array([*map(encodable, texts)], TEXT))
        encoded = pieces.flatten().dictionary_encode()
        known = [*map(self._piece, encoded.dictionary.to_pylist())]
        sizes = np.fromiter(map(len, known), np.int64, len(known)) // 8
        piece = encoded.indices.to_numpy()
        taken = sizes[piece]
        words = np.frombuffer(b"".join(known), "<u8")[
            concat_ranges((sizes.cumsum() - sizes)[piece], taken)
        ]
        return words, np.repeat(pc.list_parent_indices(pieces).to_numpy(), taken)


@per_word
def _hash_word(word: str) -> bytes:
    return blake2b(word.encode("utf-8", "surrogatepass"), digest_size=8).digest()


def hash_words(words: Iterable[str]) -> Array:
    return np.frombuffer(b"".join(map(_hash_word, words)), "<u8")


def hash_pairs(words: Array) -> Array:
    """The code of each two adjacent words, given the words' codes."""
    return words[:-1] + words[1:] * np.uint64(_BASE)


def hash_sequences(words: Array, owner: Array) -> tuple[Array, Array, Array]:
    """A code for each owner's words together. Also returns the owners and their lengths."""
    starts = np.flatnonzero(np.diff(owner, prepend=-1))
    lengths = np.diff(starts, append=len(owner))
    place = np.arange(len(owner)) - np.repeat(starts, lengths)
    weighted = words * _powers(_BASE, lengths.max(initial=0))[place]
    return np.add.reduceat(weighted, starts), owner[starts], lengths


def hash_spans(words: Array, lengths: Array) -> tuple[Array, Array, Array]:
    """The start, end and code of every run of words that has one of these lengths."""
    ends = np.arange(len(words))[:, None] + lengths
    start, length = np.nonzero(ends <= len(words))
    sums = np.zeros(len(words) + 1, np.uint64)
    np.cumsum(words * _powers(_BASE, len(words)), out=sums[1:])
    end = ends[start, length]
    return start, end, (sums[end] - sums[start]) * _powers(_INVERSE, len(words))[start]


def _powers(base: int, count: int) -> Array:
    return _first_powers(base)[:count] if count <= _KEPT_POWERS else _computed_powers(base, count)


@cache
def _first_powers(base: int) -> Array:
    return _computed_powers(base, _KEPT_POWERS)


def _computed_powers(base: int, count: int) -> Array:
    powers = np.full(count, base, np.uint64)
    powers[:1] = 1
    return powers.cumprod()
