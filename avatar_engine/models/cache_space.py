"""The cache's folder, and keeping it under its size by dropping the least recently used entries."""

import os
import re
import secrets
import shutil
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import filelock
import platformdirs

from avatar_engine.core.errors import AvatarError, InputError

_DEFAULT_GB = "50"
_TRIM_EVERY = 0.01  # of the limit, in bytes written
_KINDS = (
    "amounts",
    "embedders",
    "embeddings",
    "graph",
    "knowledge",
    "images",
    "mentions",
    "names",
    "nearest",
    "tasks",
    "text",
    "vectors",
)
_OWN = re.compile(r"\.?(\d*[0-9a-f]{32}(?:-mass|\.sqlite)?)")
"""An entry's name or its draft's. The folder may hold a user's files too, which are left alone."""

_lock = threading.Lock()
_holders: dict[tuple[int, Path], "_Holder"] = {}
_written: dict[Path, int] = {}


def cache_root() -> Path:
    root = os.environ.get("AVATAR_CACHE") or platformdirs.user_cache_dir("avatar-engine")
    return Path(root).expanduser().absolute()


def cache_folder(kind: str) -> Path:
    folder = cache_root() / kind
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise AvatarError(
            f"cannot use the cache folder {folder}: {error.strerror}. "
            "Set AVATAR_CACHE to a folder that you can write to."
        ) from error
    return folder


def entry_lock(entry: Path) -> filelock.BaseFileLock:
    """Held while an entry is written or removed."""
    return filelock.FileLock(entry.with_name(f".{entry.name}.lock"))


def hold(entry: Path) -> None:
    """Mark an entry as just used, and keep it from being dropped until this process ends."""
    root = entry.parents[1]
    with _lock, suppress(OSError):  # nothing is dropped from a cache that is only read
        holder = _holders.get((os.getpid(), root))
        if holder is None or not holder.path.exists():
            holder = _holders[os.getpid(), root] = _Holder(root)
        holder.add(_name(entry))
        os.utime(entry)


def wrote(entry: Path, size: int | None = None) -> None:
    """Make room for a new entry, or for `size` more bytes in one."""
    root, limit = entry.parents[1], _limit()
    with _lock:
        written = _written.get(root, limit) + (_bytes(entry) if size is None else size)
        due = written >= _TRIM_EVERY * limit
        _written[root] = 0 if due else written
    if due:
        _trim(root, limit)


class _Holder:
    """A file that lists the entries which a process uses. It counts for as long as it is locked."""

    def __init__(self, root: Path) -> None:
        self.path, self._names = root / "in-use" / f"{secrets.token_hex(8)}.entries", set[str]()
        self.path.parent.mkdir(exist_ok=True)
        self._lock = _holder_lock(self.path)
        self._lock.acquire()

    def add(self, name: str) -> None:
        if name not in self._names:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(f"{name}\n")
            self._names.add(name)


def _holder_lock(path: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(path.with_suffix(".lock"), blocking=False, thread_local=False)


def _held(root: Path) -> set[str]:
    """Also removes the lists of processes that have ended."""
    names = set[str]()
    for path in root.glob("in-use/*.entries"):
        with suppress(FileNotFoundError):
            try:
                with _holder_lock(path):
                    path.unlink()
                path.with_suffix(".lock").unlink()
            except OSError:  # it is locked, or is another user's
                names.update(path.read_text(encoding="utf-8", errors="replace").split())
    return names


def _limit() -> int:
    given = os.environ.get("AVATAR_CACHE_GB") or _DEFAULT_GB
    if not re.fullmatch(r"\d*\.?\d+", given.strip()):
        raise InputError(f"AVATAR_CACHE_GB is {given!r}. Give a number of gigabytes, such as 50.")
    return round(float(given) * 1e9)


def _trim(root: Path, limit: int) -> None:
    found = sorted(_entries(root))
    excess, held = sum(size for _, size, _, _ in found) - limit, _held(root)
    for _, size, path, entry in found:
        if excess <= 0:
            return
        if _name(entry) in held:
            continue
        with suppress(OSError), entry_lock(entry).acquire(blocking=False):
            if _name(entry) not in (held := _held(root)):
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()
                excess -= size


def _entries(root: Path) -> Iterator[tuple[float, int, Path, Path]]:
    """For each entry or draft: when it was last used, its bytes, its path and the entry's."""
    for kind in _KINDS:
        for path in root.glob(f"{kind}/*"):
            if own := _OWN.fullmatch(path.name):
                with suppress(OSError):  # another process removed it
                    yield path.stat().st_mtime, _bytes(path), path, path.with_name(own[1])


def _bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


def _name(entry: Path) -> str:
    return f"{entry.parent.name}/{entry.name}"
