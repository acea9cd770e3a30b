"""Where derived data is kept between runs. All of it can be deleted and will be made again."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import TypeVar

import numpy as np
import platformdirs

from avatar_engine.core.data import Array
from avatar_engine.core.errors import AvatarError

T = TypeVar("T")

_DAMAGED = (OSError, ValueError, EOFError)
_shipped: set[Path] = set()
_used: ContextVar[set[Path] | None] = ContextVar("used", default=None)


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
    if entry.exists():
        try:
            return use(entry)
        except _DAMAGED:
            shutil.rmtree(entry, ignore_errors=True)
    with tempfile.TemporaryDirectory(dir=entry.parent, prefix=".") as scratch:
        draft = Path(scratch, key)
        draft.mkdir()
        write(draft)
        try:
            draft.rename(entry)
        except OSError:
            if not entry.exists():
                raise
    return use(entry)


def cached_array(kind: str, key: str, build: Callable[[], Array]) -> Array:
    return cached(
        kind,
        key,
        write=lambda folder: np.save(folder / "array.npy", build()),
        read=lambda folder: np.asarray(np.load(folder / "array.npy", mmap_mode="r")),
    )
