"""Caches in memory, each bounded in bytes, since a client chooses how long its texts are."""

import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from sys import getsizeof
from typing import Generic, TypeVar

from cachetools import LRUCache

from avatar_engine.core.data import digest

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")
W = TypeVar("W", str, bytes)

MB = 1 << 20
_ENTRY_BYTES = 400  # its places in the cache's tables, and its key's own header
_WORD_ENTRY_BYTES = 200
_LONGEST_KEY = 200
_LONGEST_WORD = 100


class ByteCache(Generic[K, V]):
    """A thread-safe cache that drops its least recently used values to stay under `max_bytes`.

    `sizeof` gives about how many bytes a value holds. Values are never None. A key is text, a
    number or a tuple of keys, and long text in it is held as a hash.
    """

    def __init__(self, max_bytes: int, sizeof: Callable[[V], int]) -> None:
        self._sizeof, self._lock = sizeof, threading.Lock()
        self._entries: LRUCache[Hashable, tuple[V, int]] = LRUCache(max_bytes, lambda e: e[1])

    def get(self, key: K) -> V | None:
        held = _shortened(key)
        with self._lock:
            try:
                return self._entries[held][0]
            except KeyError:
                return None

    def put(self, key: K, value: V) -> None:
        """A value that is larger than the whole cache is not kept."""
        held = _shortened(key)
        size = _ENTRY_BYTES + _key_bytes(held) + self._sizeof(value)
        if size <= self._entries.maxsize:
            with self._lock:
                self._entries[held] = value, size

    def many(self, keys: Sequence[K], compute: Callable[[list[K]], Iterable[V]]) -> list[V]:
        """The value of each key. One call of `compute` gives those of the distinct missing keys."""
        found = {key: value for key in keys if (value := self.get(key)) is not None}
        if missing := [key for key in dict.fromkeys(keys) if key not in found]:
            for key, value in zip(missing, compute(missing), strict=True):
                found[key] = value
                self.put(key, value)
        return [found[key] for key in keys]


def memoized(
    function: Callable[[K], V], max_bytes: int, sizeof: Callable[[V], int]
) -> Callable[[K], V]:
    """`function`, behind a `ByteCache`."""
    cache = ByteCache[K, V](max_bytes, sizeof)

    def cached(key: K) -> V:
        if (value := cache.get(key)) is None:
            cache.put(key, value := function(key))
        return value

    return cached


def text_bytes(texts: Iterable[str]) -> int:
    """What a list or tuple of these texts holds."""
    return sum(8 + getsizeof(text) for text in texts)


def per_word(function: Callable[[str], W]) -> Callable[[str], W]:
    """Memoize a function that is called for every word: a hit is one look-up in a dict."""
    return _Words(function, 64 * MB).__getitem__


class _Words(dict[str, W]):
    """Starts afresh when it is full, and keeps no long word."""

    __slots__ = ("_bytes", "_function", "_max_bytes")

    def __init__(self, function: Callable[[str], W], max_bytes: int) -> None:
        self._function: Callable[[str], W] = function
        self._max_bytes, self._bytes = max_bytes, 0

    def __missing__(self, word: str) -> W:
        value = self._function(word)
        if len(word) <= _LONGEST_WORD:
            if self._bytes > self._max_bytes:
                self.clear()
                self._bytes = 0
            self._bytes += _WORD_ENTRY_BYTES + 4 * (len(word) + len(value))  # at most
            self[word] = value
        return value


def _shortened(key: Hashable) -> Hashable:
    if isinstance(key, str):
        return key if len(key) <= _LONGEST_KEY else digest([key]).encode()
    return tuple(map(_shortened, key)) if isinstance(key, tuple) else key


def _key_bytes(key: Hashable) -> int:
    return getsizeof(key) + (sum(map(_key_bytes, key)) if isinstance(key, tuple) else 0)


def by_identity(function: Callable[..., V], size: int = 4) -> Callable[..., V]:
    """Memoize a function of immutable values that are slow to hash, for its last few calls."""
    known: dict[tuple[int, ...], tuple[object, V]] = {}
    lock = threading.Lock()

    def cached(*arguments: object) -> V:
        with lock:
            if (entry := known.pop(key := tuple(map(id, arguments)), None)) is None:
                entry = arguments, function(*arguments)  # held, so that their ids stay theirs
            known[key] = entry
            if len(known) > size:
                del known[next(iter(known))]
        return entry[1]

    return cached
