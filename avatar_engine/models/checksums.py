"""Checksums of a folder's files, so that damage is found before the files are used.

A small file is checked in full whenever it is opened. A large one is checked in full once, and then
has a *stamp* in the cache. While its size, times and inode are the stamp's, a few blocks are
checked.
"""

import os
import random
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from avatar_engine.core.data import Data, digest
from avatar_engine.models.cache_space import cache_root

FILE = "CHECKSUMS"
_BLOCK = 1 << 18
_SMALL = 1 << 22
_SAMPLED = 4


class _Sums(Data, frozen=True):
    """A file's size, and the CRC-32 of each of its blocks."""

    size: int
    blocks: tuple[int, ...]


class _Manifest(Data, frozen=True):
    label: str
    files: dict[str, _Sums]


def is_sealed(folder: Path) -> bool:
    return (folder / FILE).exists()


def seal(folder: Path, label: str = "") -> None:
    """Flush the files to the disk and write their checksums. `label` says what they are."""
    (folder / FILE).unlink(missing_ok=True)  # it may be linked to another folder's
    files = {}
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        size = path.stat().st_size
        sums = _Sums(size=size, blocks=_crcs(path, range(-(-size // _BLOCK))))
        files[path.relative_to(folder).as_posix()] = sums
        _flush(path)
        _stamp(path, _state(path), _claim(sums))
    (folder / FILE).write_text(_Manifest(label=label, files=files).model_dump_json(), "utf-8")
    _flush(folder / FILE)


def verify(folder: Path, label: str | None = None) -> None:
    """Raises OSError or ValueError unless the files are as they were sealed, under this label."""
    try:
        manifest = _Manifest.model_validate_json((folder / FILE).read_bytes())
    except ValidationError:
        raise ValueError(f"{FILE} cannot be read") from None
    if label not in (None, manifest.label):
        raise ValueError(f"it holds {manifest.label}")
    for name, sums in manifest.files.items():
        if not _matches(folder / name, sums):
            raise ValueError(f"{name} does not match its checksum")


def check_once(path: Path, claim: str, holds: Callable[[], bool]) -> bool:
    """Whether a `claim` about a file's content `holds`. A large file's stamp can vouch for it."""
    state = _state(path)
    if _stamped(path, state) == claim:
        return True
    if sound := holds():
        _stamp(path, state, claim)
    return sound


def link(source: Path, target: Path) -> None:
    """Make a hard link. That changes one of the file's times, so its stamp is renewed."""
    claim = _stamped(source, _state(source))
    os.link(source, target)
    if claim:
        _stamp(source, _state(source), claim)


def _matches(path: Path, sums: _Sums) -> bool:
    def same(blocks: Sequence[int]) -> bool:
        return _crcs(path, blocks) == tuple(sums.blocks[block] for block in blocks)

    every = range(len(sums.blocks))
    if path.stat().st_size != sums.size:
        return False
    if sums.size <= _SMALL:
        return same(every)
    if same(random.SystemRandom().sample(every, _SAMPLED)):
        return check_once(path, _claim(sums), lambda: same(every))
    with suppress(OSError):  # or the next sample could miss the damage
        _stamp_path(path).unlink()
    return False


def _crcs(path: Path, blocks: Iterable[int]) -> tuple[int, ...]:
    found = []
    with path.open("rb") as file:
        for block in blocks:
            file.seek(block * _BLOCK)
            found.append(zlib.crc32(file.read(_BLOCK)))
    return tuple(found)


def _claim(sums: _Sums) -> str:
    return digest([sums.model_dump_json()])


def _state(path: Path) -> str:
    stat = path.stat()
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def _stamp_path(path: Path) -> Path:
    stat = path.stat()
    return cache_root() / "verified" / f"{stat.st_dev}-{stat.st_ino}"


def _stamped(path: Path, state: str) -> str | None:
    """The claim that was found to hold for the file in this state."""
    with suppress(OSError, ValueError):
        then, claim = _stamp_path(path).read_text("utf-8").split("\n")
        if then == state:
            return claim
    return None


def _stamp(path: Path, state: str, claim: str) -> None:
    with suppress(OSError):  # with no cache to write to, the file is checked in full each time
        if path.stat().st_size > _SMALL:
            _flush(path)  # what was checked must be what a power cut leaves
            (stamp := _stamp_path(path)).parent.mkdir(parents=True, exist_ok=True)
            stamp.write_text(f"{state}\n{claim}", "utf-8")


def _flush(path: Path) -> None:
    with path.open("rb") as file, suppress(OSError):  # not every file system can
        os.fsync(file.fileno())
