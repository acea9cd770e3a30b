"""Arrow columns that read like lists, without holding a Python object per row."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar, overload

import numpy as np
import pyarrow as pa

from avatar_engine.core.data import Array, digest

T = TypeVar("T")

BATCH = 16_384
TEXT = pa.large_string()


class Rows(Sequence[T]):
    """`key` changes whenever the content does."""

    def __init__(self, size: int, key: str) -> None:
        self._size, self.key = size, key

    def __len__(self) -> int:
        return self._size

    @overload
    def __getitem__(self, at: int) -> T: ...
    @overload
    def __getitem__(self, at: slice) -> list[T]: ...
    def __getitem__(self, at: int | slice) -> T | list[T]:
        if not isinstance(at, slice):
            return self._one(range(self._size)[at])
        rows = range(self._size)[at]
        return self._run(rows.start, rows.stop) if rows.step == 1 else [*map(self._one, rows)]

    def __iter__(self) -> Iterator[T]:
        for start in range(0, self._size, BATCH):
            yield from self[start : start + BATCH]

    def _one(self, row: int) -> T:
        raise NotImplementedError

    def _run(self, start: int, stop: int) -> list[T]:
        raise NotImplementedError


class Texts(Rows[str]):
    def __init__(self, array: Any, key: str) -> None:
        super().__init__(len(array), key)
        self.array, self._offsets = array, _offsets(array).data
        self._bytes = memoryview(array.buffers()[2] or b"")

    @property
    def filled(self) -> int:
        return int(np.count_nonzero(np.diff(self._offsets)))

    def _one(self, row: int) -> str:
        return str(self._bytes[self._offsets[row] : self._offsets[row + 1]], "utf-8")

    def _run(self, start: int, stop: int) -> list[str]:
        return self.array[start:stop].to_pylist()


class Lists(Rows[tuple[str, ...]]):
    def __init__(self, array: Any, key: str) -> None:
        super().__init__(len(array), key)
        self._offsets, self._items = _offsets(array).data, Texts(array.values, key)

    def _one(self, row: int) -> tuple[str, ...]:
        return tuple(map(self._items.__getitem__, range(*self._offsets[row : row + 2])))

    def _run(self, start: int, stop: int) -> list[tuple[str, ...]]:
        if start >= stop or self._offsets[start] == self._offsets[stop]:
            return [()] * (stop - start)
        return [*map(self._one, range(start, stop))]


def key_of(array: Any) -> str:
    """Saved runs hold the ids' key, so the way that it is made must never change."""
    if pa.types.is_integer(array.type):
        return digest([array.to_numpy().data])
    offsets = _offsets(array)
    if array.type == TEXT:
        items = memoryview(array.buffers()[2] or b"")[offsets[0] : offsets[-1]]
        return digest([(offsets - offsets[0]).data, items])
    return digest([(offsets - offsets[0]).data, key_of(array.flatten())])


def _offsets(array: Any) -> Array:
    if not len(array):
        return np.zeros(1, np.int64)
    return np.frombuffer(array.buffers()[1], np.int64, len(array) + 1, 8 * array.offset)
