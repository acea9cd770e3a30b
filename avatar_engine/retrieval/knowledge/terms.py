"""Words and runs of words as 64-bit codes, so that an index needs no dictionary in memory."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from hashlib import blake2b

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from avatar_engine.core.data import Array, encodable
from avatar_engine.core.memo import per_word
from avatar_engine.retrieval.knowledge.columns import TEXT
from avatar_engine.retrieval.knowledge.sparse import spans

_BASE = 0x9E3779B97F4A7C15
_INVERSE = pow(_BASE, -1, 2**64)


@per_word
def _code(word: str) -> bytes:
    return blake2b(word.encode("utf-8", "surrogatepass"), digest_size=8).digest()


def codes(words: Iterable[str]) -> Array:
    return np.frombuffer(b"".join(map(_code, words)), "<u8")


def pairs(words: Array) -> Array:
    return words[:-1] + words[1:] * np.uint64(_BASE)


def of_sequences(words: Array, owner: Array) -> tuple[Array, Array, Array]:
    """A code for each owner's words together. Also returns the owners and their lengths."""
    starts = np.flatnonzero(np.diff(owner, prepend=-1))
    lengths = np.diff(starts, append=len(owner))
    place = np.arange(len(owner)) - np.repeat(starts, lengths)
    weighted = words * _powers(_BASE, lengths.max(initial=0))[place]
    return np.add.reduceat(weighted, starts), owner[starts], lengths


def of_spans(words: Array, lengths: Array) -> tuple[Array, Array, Array]:
    """The start, end and code of every run of words that has one of these lengths."""
    ends = np.arange(len(words))[:, None] + lengths
    start, length = np.nonzero(ends <= len(words))
    sums = np.zeros(len(words) + 1, np.uint64)
    np.cumsum(words * _powers(_BASE, len(words)), out=sums[1:])
    end = ends[start, length]
    return start, end, (sums[end] - sums[start]) * _powers(_INVERSE, len(words))[start]


def places(known: Array, sought: Array) -> Array:
    """Where each stands among the sorted `known`, or -1."""
    if not len(known):
        return np.full(len(sought), -1)
    place = known.searchsorted(sought)
    return np.where(known.take(place, mode="clip") == sought, place, -1)


class Coder:
    """Codes the words of many texts. `split` sees each distinct piece between spaces once."""

    def __init__(self, split: Callable[[str], Sequence[str]]) -> None:
        self._piece = lru_cache(maxsize=1 << 20)(lambda piece: b"".join(map(_code, split(piece))))

    def __call__(self, texts: Sequence[str]) -> tuple[Array, Array]:
        """Each word's code and the number of its text, in reading order."""
        pieces = pc.utf8_split_whitespace(pa.array([*map(encodable, texts)], TEXT))
        encoded = pieces.flatten().dictionary_encode()
        known = [*map(self._piece, encoded.dictionary.to_pylist())]
        sizes = np.fromiter(map(len, known), np.int64, len(known)) // 8
        piece = encoded.indices.to_numpy()
        taken = sizes[piece]
        words = np.frombuffer(b"".join(known), "<u8")[spans((sizes.cumsum() - sizes)[piece], taken)]
        return words, np.repeat(pc.list_parent_indices(pieces).to_numpy(), taken)


def _powers(base: int, count: int) -> Array:
    powers = np.full(count, base, np.uint64)
    powers[:1] = 1
    return powers.cumprod()
