"""Where derived data is kept between runs. All of it can be deleted and will be made again."""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import TypeVar

import filelock
import numpy as np
import platformdirs

from avatar_engine.core.data import Array
from avatar_engine.core.errors import AvatarError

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
def supplied_by(fetch: Callable[[str, Path], bool]) -> Iterator[None]:
    """Before an entry is made, `fetch("kind/key", folder)` may fill it from elsewhere."""
    token = _supply.set(fetch)
    try:
        yield
    finally:
        _supply.reset(token)


def cache_folder(kind: str) -> Path:
    root = os.environ.get("AVATAR_CACHE") or platformdirs.user_cache_dir("avatar-engine")
    folder = Path(root).expanduser() / kind
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise AvatarError(
            f"cannot use the cache folder {folder}: {error.strerror}. "
            "Set AVATAR_CACHE to a folder that you can write to."
        ) from error
    return folder


def cached(kind: str, key: str, write: Callable[[Path], None], read: Callable[[Path], T]) -> T:
    """Read the entry for `key`, first writing it if it is absent or damaged.

    An entry appears by a rename, so a killed process or a second one never leaves half of it.
    """

    def use(entry: Path) -> T:
        if not entry.is_dir():
            raise FileNotFoundError(entry)
        value = read(entry)
        if (used := _used.get()) is not None:
            used.add(entry)
        return value

    for root in tuple(_shipped):
        with suppress(*_DAMAGED):
            return use(root / kind / key)
    entry = cache_folder(kind) / key
    with suppress(*_DAMAGED):
        return use(entry)
    with filelock.FileLock(entry.with_name(f".{key}.lock")):  # others wait, and do not repeat it
        with suppress(*_DAMAGED):
            return use(entry)
        draft = entry.with_name(f".{key}")
        for stale in (entry, draft):
            shutil.rmtree(stale, ignore_errors=True)
        try:
            draft.mkdir()
            if not ((supply := _supply.get()) and supply(f"{kind}/{key}", draft)):
                write(draft)
            draft.rename(entry)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return use(entry)


def cached_arrays(
    kind: str, key: str, names: Sequence[str], build: Callable[[], Sequence[Array]]
) -> list[Array]:
    def write(folder: Path) -> None:
        for name, array in zip(names, build(), strict=True):
            np.save(folder / f"{name}.npy", array)

    return cached(kind, key, write, lambda folder: [mapped(folder / f"{n}.npy") for n in names])


def cached_array(kind: str, key: str, build: Callable[[], Array]) -> Array:
    return cached_arrays(kind, key, ["array"], lambda: [build()])[0]


def mapped(path: Path) -> Array:
    """Read-only, and read from the disk as it is used."""
    return np.asarray(np.load(path, mmap_mode="r"))
