"""Sentence vectors from an ONNX model, with no torch, and a SQLite cache of any model's vectors."""

import hashlib
import json
import re
import shutil
import sqlite3
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from avatar_engine.core.data import Array, digest
from avatar_engine.core.errors import AvatarError
from avatar_engine.core.failures import is_outage
from avatar_engine.core.progress import progress
from avatar_engine.core.workers import cores
from avatar_engine.models import cache_space, checksums

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
_WEIGHTS = ("onnx/model_quantized.onnx", "onnx/model.onnx", "model_quantized.onnx", "model.onnx")
_POOLING = "1_Pooling/config.json"
_FED = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_MAX_TOKENS = 256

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


class ModelUnavailableError(AvatarError):
    """An embedding model could not be found, downloaded or loaded."""


class Embedder(Protocol):
    """An embedding model, here or on a server."""

    paid: bool
    """Whether even queries' vectors should be kept on disk."""

    @property
    def key(self) -> str:
        """Changes whenever the vectors would."""

    def embed(self, texts: Sequence[str]) -> Array:
        """One unit-length float32 row per text."""


def unit(vectors: Array) -> Array:
    length = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return (vectors / np.maximum(length, 1e-12)).astype(np.float32)


def is_unit(vectors: Array) -> bool:
    """Whether every vector has length 1."""
    with np.errstate(all="ignore"):
        return bool((abs(np.einsum("...d,...d->...", vectors, vectors) - 1) < 1e-4).all())


class OnnxEmbedder:
    """A model on the Hugging Face hub, or a folder, with `tokenizer.json` and ONNX weights.

    `files` are what another folder needs to be this model, by their names there.
    """

    paid = False

    def __init__(self, name: str, threads: int | None = None) -> None:
        import onnxruntime

        self._threads = threads or cores()
        self._pool = ThreadPoolExecutor(self._threads)
        self.files = _files(name)
        tokenizer, weights = self.files["tokenizer.json"], self.files["model.onnx"]
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 3
        try:
            self._encode = _encoder(tokenizer)
            self._first_token = _takes_first_token(self.files.get(_POOLING))
            self._session = onnxruntime.InferenceSession(
                str(weights), options, providers=["CPUExecutionProvider"]
            )
        except Exception as error:  # both libraries raise plain subclasses of Exception
            raise ModelUnavailableError(f"cannot load the model {name}: {error}") from error
        self._inputs = [item.name for item in self._session.get_inputs()]
        if unknown := [each for each in self._inputs if each not in _FED]:
            raise ModelUnavailableError(f"{name} is no embedding model: it needs {unknown[0]}")
        hashes = (file_hash(path) for file, path in self.files.items() if ".onnx" in file)
        self.key = digest([*hashes, tokenizer.read_bytes(), f"{_MAX_TOKENS} {self._first_token}"])

    def embed(self, texts: Sequence[str]) -> Array:
        # One text per call: a quantized model scales its activations by the whole batch, so in
        # a batch a text's vector would depend on its neighbours. Threads supply the speed.
        if len(texts) == 1 or self._threads == 1:
            return unit(np.stack([*map(self._one, texts)]))
        pending = [self._pool.submit(self._one, text) for text in texts]
        try:
            return unit(np.stack([each.result() for each in pending]))
        finally:
            for each in pending:
                each.cancel()

    def copy_to(self, folder: Path) -> None:
        for name, source in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, folder / name)

    def _one(self, text: str) -> Array:
        ids = np.array([self._encode(text[: 32 * _MAX_TOKENS]).ids], dtype=np.int64)
        places = np.arange(ids.size, dtype=np.int64)[None]
        feed = dict(zip(_FED, (ids, np.ones_like(ids), 0 * ids, places), strict=True))
        output = self._session.run(None, {name: feed[name] for name in self._inputs})[0][0]
        if output.ndim == 1:
            return output
        return output[0] if self._first_token else output.mean(axis=0)


def _encoder(path: Path) -> Callable[[str], Any]:
    import tokenizers

    tokenizer: Any = tokenizers.Tokenizer.from_file(str(path))
    tokenizer.no_padding()
    tokenizer.enable_truncation(_MAX_TOKENS)
    return tokenizer.encode


def file_hash(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _takes_first_token(pooling: Path | None) -> bool:
    """Models on the hub have a flag for each mode. sentence-transformers now writes its name."""
    config = json.loads(pooling.read_bytes()) if pooling else {}
    flagged = [key for key, on in config.items() if key.startswith("pooling_mode_") and on]
    mode = str(config.get("pooling_mode") or " and ".join(flagged) or "mean")
    if not (known := re.fullmatch(r"(?:pooling_mode_)?(mean|cls)(?:_tokens?)?", mode)):
        raise ValueError(f"it asks for {mode}, and only mean and cls pooling are supported")
    return known[1] == "cls"


def _files(name: str) -> dict[str, Path]:
    """The network is used only if the model is not on disk, or is damaged there."""
    if Path(name).is_dir():
        return _gathered(name, partial(_in_folder, name))

    from huggingface_hub import hf_hub_download

    def download(file: str) -> Path:
        path = Path(hf_hub_download(name, file))
        if _is_intact(path):
            return path
        return Path(hf_hub_download(name, file, force_download=True))

    with suppress(ModelUnavailableError):
        files = _gathered(name, partial(hf_hub_download, name, local_files_only=True))
        if all(map(_is_intact, files.values())):
            return files
    return _gathered(name, download)


def _is_intact(path: Path) -> bool:
    """The hub's cache links each file to one that is named by its SHA-256, or by its Git hash."""
    claim = path.readlink().name if path.is_symlink() else ""

    def holds() -> bool:
        if len(claim) == 64:
            return file_hash(path).hex() == claim
        content = path.read_bytes()
        blob = b"blob %d\0%b" % (len(content), content)
        return hashlib.sha1(blob, usedforsecurity=False).hexdigest() == claim

    if not re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", claim):
        return True
    return checksums.check_once(path, claim, holds)


def _in_folder(folder: str, file: str) -> Path:
    if not (path := Path(folder, file)).is_file():
        raise FileNotFoundError(path)
    return path


def _gathered(name: str, get: Callable[[str], Any]) -> dict[str, Path]:
    """The tokenizer comes last, so that a download which has it is whole.

    An outage stops it: going on without a file that the model has would give other vectors.
    """
    causes: list[str] = []

    def first(*files: str) -> tuple[str, Path] | None:
        for file in files:
            try:
                return file, Path(get(file))
            except Exception as error:  # noqa: BLE001 - the hub lets its client's errors through
                causes.append(type(error).__name__)
                if is_outage(error):
                    raise unavailable(file) from None
        return None

    def unavailable(file: str) -> ModelUnavailableError:
        return ModelUnavailableError(f"cannot get {file} of the model {name} ({causes[-1]})")

    if (weights := first(*_WEIGHTS)) is None:
        raise unavailable(_WEIGHTS[0])
    found = {"model.onnx": weights[1]}
    for file in (f"{weights[0]}_data", f"{weights[0]}.data", _POOLING, "tokenizer.json"):
        if got := first(file):
            found[file.removeprefix("onnx/")] = got[1]
    if "tokenizer.json" not in found:
        raise unavailable("tokenizer.json")
    return found


def embed_cached(embedder: Embedder, texts: Sequence[str], label: str | None) -> Array:
    """Embed only the texts never seen before, so an edit or an interruption costs little."""

    def embed(batch: list[str]) -> list[bytes]:
        return [*map(bytes, embedder.embed(batch))]

    found: dict[str, bytes] = {}
    fill_cached(embedder.key, texts, embed, found.__setitem__, label, _BATCH)
    joined = b"".join(found[text] for text in texts)
    return np.frombuffer(joined, np.float32).reshape(len(texts), -1)


def fill_cached(
    name: str,
    items: Sequence[str],
    embed: Callable[[list[str]], list[bytes]],
    keep: Callable[[str, bytes], None],
    label: str | None,
    batch_size: int,
) -> None:
    """Give `keep` each item's vector. Those that the cache of this `name` lacks are embedded, and
    each batch is saved at once."""
    path, waiting = cache_space.cache_folder("embeddings") / f"{name}.sqlite", dict.fromkeys(items)
    cache_space.hold(path)

    def fill() -> None:
        with closing(sqlite3.connect(path, timeout=60)) as db:
            db.executescript(_TABLES)
            for item in list(waiting):
                if vector := _stored(db, digest([item])):
                    keep(item, vector)
                    del waiting[item]
            missing = list(waiting)
            with progress(label, len(missing)) as advance:
                for start in range(0, len(missing), batch_size):
                    batch = missing[start : start + batch_size]
                    rows = list(zip(batch, embed(batch), strict=True))
                    for item, vector in rows:
                        keep(item, vector)
                        del waiting[item]
                    _store(db, [(digest([item]), vector) for item, vector in rows])
                    cache_space.wrote(path, sum(len(vector) for _, vector in rows))
                    advance(len(batch))

    try:
        try:
            fill()
        except (sqlite3.Error, UnicodeDecodeError) as error:  # a message may quote damaged bytes
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in _NOT_DAMAGE:
                raise
            path.unlink(missing_ok=True)
            fill()
    except (sqlite3.Error, PermissionError) as error:
        raise AvatarError(
            f"cannot use the vector cache {path}: {error}. Check the disk; the file can be deleted."
        ) from error


def _store(db: sqlite3.Connection, rows: Sequence[tuple[str, bytes]]) -> None:
    with db:
        db.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?)", rows)
        sums = [(key, _crc(key, vector)) for key, vector in rows]
        db.executemany("INSERT OR REPLACE INTO checksums VALUES (?, ?)", sums)


def _stored(db: sqlite3.Connection, key: str) -> bytes | None:
    """None if it is absent or damaged. A vector with no checksum must be of unit length."""
    vector, crc = db.execute(_READ, [key]).fetchone() or (None, None)
    if not isinstance(vector, bytes) or len(vector) % 4:
        return None
    sound = is_unit(np.frombuffer(vector, np.float32)) if crc is None else crc == _crc(key, vector)
    return vector if sound else None


def _crc(key: str, vector: bytes) -> int:
    return zlib.crc32(key.encode() + vector)
