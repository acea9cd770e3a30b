"""Where derived data is kept between runs. All of it can be deleted and will be made again."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from tokenize import TokenError
from typing import TypeVar

import numpy as np
from numpy.lib.format import open_memmap

from avatar_engine.core.data import Array
from avatar_engine.core.errors import AvatarError
from avatar_engine.models import cache_space, checksums
from avatar_engine.models.cache_space import cache_folder

T = TypeVar("T")

_DAMAGED = (OSError, ValueError, EOFError)
_shipped: set[Path] = set()
_used: ContextVar[set[Path] | None] = ContextVar("used", default=None)
_supply: ContextVar[Callable[[str, Path], bool] | None] = ContextVar("supply", default=None)


def also_in(folder: Path) -> None:
    """Look for entries here first. A bundle brings its own, and they are only read."""
    _shipped.add(folder.resolve())


@contextmanager
def noting() -> Iterator[set[Path]]:
    """Gather the entries that this thread reads, each as ROOT/kind/key."""
    token = _used.set(entries := set[Path]())
    try:
        yield entries
    finally:
        _used.reset(token)


@contextmanager
def unnoted() -> Iterator[None]:
    """For entries that are read only to make another."""
    token = _used.set(None)
    try:
        yield
    finally:
        _used.reset(token)


@contextmanager
def supplied_by(fetch: Callable[[str, Path], bool]) -> Iterator[None]:
    """Before an entry is made, `fetch("kind/key", folder)` may fill it from elsewhere."""
    token = _supply.set(fetch)
    try:
        yield
    finally:
        _supply.reset(token)


def cached(kind: str, key: str, write: Callable[[Path], None], read: Callable[[Path], T]) -> T:
    """Read the entry for `key`, first writing it if it is absent or fails its checksums.

    An entry appears by a rename, so a killed process or a second one never leaves half of it. Its
    files are never changed, since runs and bundles may link to them.
    """
    name = f"{kind}/{key}"

    def use(entry: Path) -> T:
        checksums.verify(entry, name)
        value = read(entry)
        if (used := _used.get()) is not None:
            used.add(entry)
        return value

    for entry in _shipped_as(name):
        with suppress(*_DAMAGED):
            return use(entry)
    entry = cache_space.cache_root() / name
    cache_space.hold(entry)
    with suppress(*_DAMAGED):
        return use(entry)
    if _shipped and not _is_writable(kind):  # a bundle needs no cache
        entry = _temporary_cache() / name
    else:
        cache_folder(kind)
    with cache_space.entry_lock(entry):  # others wait, and do not repeat it
        cache_space.hold(entry)
        with suppress(*_DAMAGED):
            return use(entry)
        _make(entry, name, write)
    cache_space.wrote(entry)
    return use(entry)


def _make(entry: Path, name: str, write: Callable[[Path], None]) -> None:
    draft = entry.with_name(f".{entry.name}")
    _remove(entry)
    _remove(draft)
    try:
        draft.mkdir()
        if not _fetched(name, draft):
            write(draft)
            checksums.seal(draft, name)
        draft.rename(entry)
    finally:
        _remove(draft)


def _fetched(name: str, draft: Path) -> bool:
    """Whether a sound copy came from elsewhere. If not, the draft is left empty."""
    if (supply := _supply.get()) is None or not supply(name, draft):
        return False
    try:
        checksums.verify(draft, name)
    except _DAMAGED:
        _remove(draft)
        draft.mkdir()
        return False
    return True


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def _shipped_as(name: str) -> list[Path]:
    return [root / name for root in tuple(_shipped) if (root / name).exists()]


def _is_writable(kind: str) -> bool:
    try:
        return os.access(cache_folder(kind), os.W_OK)
    except AvatarError:
        return False


@cache
def _temporary_cache() -> Path:
    folder = tempfile.mkdtemp(prefix="avatar-cache-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def cached_arrays(
    kind: str, key: str, names: Sequence[str], build: Callable[[], Sequence[Array]]
) -> list[Array]:
    def write(folder: Path) -> None:
        for name, array in zip(names, build(), strict=True):
            np.save(folder / f"{name}.npy", array)

    return cached(kind, key, write, lambda folder: [mapped(folder / f"{n}.npy") for n in names])


def cached_array(kind: str, key: str, build: Callable[[], Array]) -> Array:
    return cached_arrays(kind, key, ["array"], lambda: [build()])[0]


def unsealed_array(kind: str, key: str) -> Array | None:
    """A bundle's array that has no checksums, for a caller that can tell whether it is sound."""
    for entry in _shipped_as(f"{kind}/{key}"):
        if not checksums.is_sealed(entry):
            with suppress(*_DAMAGED):
                return mapped(entry / "array.npy")
    return None


def mapped(path: Path) -> Array:
    """Read-only, and read from the disk as it is used."""
    try:
        return np.asarray(open_memmap(path, mode="r"))
    except (SyntaxError, TokenError, TypeError) as error:  # the header is parsed as Python
        raise ValueError(f"{path.name} has a damaged header") from error
