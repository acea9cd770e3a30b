"""The vector of every text that was embedded, in a SQLite file for each model."""

import sqlite3
import zlib
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from avatar_engine.core.data import Array, digest
from avatar_engine.core.errors import AvatarError
from avatar_engine.core.progress import progress
from avatar_engine.models import cache_space
from avatar_engine.models.embedding import Embedder, is_unit

_BATCH = 256
_NOT_DAMAGE = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_PERM,
}
_TABLES = """
CREATE TABLE IF NOT EXISTS vectors (key TEXT PRIMARY KEY, vector BLOB);
CREATE TABLE IF NOT EXISTS checksums (key TEXT PRIMARY KEY, crc INTEGER) WITHOUT ROWID;
"""
_READ = "SELECT vector, crc FROM vectors LEFT JOIN checksums USING (key) WHERE key = ?"


def embed_cached(embedder: Embedder, texts: Sequence[str], label: str | None) -> Array:
    """Embed only the texts never seen before, so an edit or an interruption costs little."""
    path = cache_space.cache_folder("embeddings") / f"{embedder.key}.sqlite"
    cache_space.hold(path)
    found: dict[str, bytes] = {}
    try:
        try:
            _fill(found, path, embedder, texts, label)
        except (sqlite3.Error, UnicodeDecodeError) as error:  # a message may quote damaged bytes
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in _NOT_DAMAGE:
                raise
            path.unlink(missing_ok=True)
            _fill(found, path, embedder, texts, label)
    except (sqlite3.Error, PermissionError) as error:
        raise AvatarError(
            f"cannot use the vector cache {path}: {error}. Check the disk; the file can be deleted."
        ) from error
    joined = b"".join(found[text] for text in texts)
    return np.frombuffer(joined, np.float32).reshape(len(texts), -1)


def _fill(
    found: dict[str, bytes], path: Path, embedder: Embedder, texts: Sequence[str], label: str | None
) -> None:
    with closing(sqlite3.connect(path, timeout=60)) as db:
        db.executescript(_TABLES)
        for text in dict.fromkeys(texts):
            if text not in found and (vector := _stored(db, digest([text]))):
                found[text] = vector
        missing = [text for text in dict.fromkeys(texts) if text not in found]
        with progress(label, len(missing)) as advance:
            for start in range(0, len(missing), _BATCH):
                batch = missing[start : start + _BATCH]
                found.update(zip(batch, map(bytes, embedder.embed(batch)), strict=True))
                rows = [(digest([text]), found[text]) for text in batch]
                with db:
                    db.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?)", rows)
                    sums = [(key, _crc(key, vector)) for key, vector in rows]
                    db.executemany("INSERT OR REPLACE INTO checksums VALUES (?, ?)", sums)
                cache_space.wrote(path, sum(len(vector) for _, vector in rows))
                advance(len(batch))


def _stored(db: sqlite3.Connection, key: str) -> bytes | None:
    """None if it is absent or damaged. A vector with no checksum must be of unit length."""
    vector, crc = db.execute(_READ, [key]).fetchone() or (None, None)
    if not isinstance(vector, bytes) or len(vector) % 4:
        return None
    sound = is_unit(np.frombuffer(vector, np.float32)) if crc is None else crc == _crc(key, vector)
    return vector if sound else None


def _crc(key: str, vector: bytes) -> int:
    return zlib.crc32(key.encode() + vector)
