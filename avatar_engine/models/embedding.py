"""Sentence vectors from an ONNX model, with no torch."""

import hashlib
import json
import shutil
import sqlite3
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from avatar_engine.core.data import Array, digest
from avatar_engine.core.errors import AvatarError
from avatar_engine.core.progress import progress
from avatar_engine.core.workers import cores
from avatar_engine.models.cache import cache_folder

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
_WEIGHTS = ("onnx/model_quantized.onnx", "onnx/model.onnx", "model_quantized.onnx", "model.onnx")
_MAX_TOKENS = 256


class ModelUnavailableError(AvatarError):
    """An embedding model could not be found, downloaded or loaded."""


class Embedder(Protocol):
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


class OnnxEmbedder:
    """A model on the Hugging Face hub, or a folder, with `tokenizer.json` and ONNX weights.

    `files` are what another folder needs to be this model, by their names there.
    """

    paid = False

    def __init__(self, name: str, threads: int | None = None) -> None:
        import onnxruntime

        self._threads = threads or cores()
        tokenizer, weights = _find(name, ["tokenizer.json"]), _find(name, _WEIGHTS)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 3
        try:
            self._encode = _encoder(tokenizer)
            self._session = onnxruntime.InferenceSession(
                str(weights), options, providers=["CPUExecutionProvider"]
            )
        except Exception as error:  # both libraries raise plain subclasses of Exception
            raise ModelUnavailableError(f"cannot load the model {name}: {error}") from error
        self._inputs = [item.name for item in self._session.get_inputs()]
        pooling = tokenizer.parent / "1_Pooling" / "config.json"
        self._first_token = pooling.is_file() and bool(
            json.loads(pooling.read_bytes()).get("pooling_mode_cls_token")
        )
        self.files = {"tokenizer.json": tokenizer, "model.onnx": weights}
        self.files |= {"1_Pooling/config.json": pooling} if pooling.is_file() else {}
        self.files |= {data.name: data for data in weights.parent.glob(f"{weights.name}[._]data")}
        with weights.open("rb") as file:
            content = hashlib.file_digest(file, "sha256").digest()
        self.key = digest([content, tokenizer.read_bytes(), f"{_MAX_TOKENS} {self._first_token}"])

    def embed(self, texts: Sequence[str]) -> Array:
        # One text per call: a quantized model scales its activations by the whole batch, so in
        # a batch a text's vector would depend on its neighbours. Threads supply the speed.
        if len(texts) == 1 or self._threads == 1:
            return unit(np.stack([*map(self._one, texts)]))
        pool = ThreadPoolExecutor(self._threads)
        try:
            return unit(np.stack(list(pool.map(self._one, texts))))
        finally:
            pool.shutdown(cancel_futures=True)

    def copy_to(self, folder: Path) -> None:
        for name, source in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, folder / name)

    def _one(self, text: str) -> Array:
        ids = np.array([self._encode(text[: 32 * _MAX_TOKENS]).ids], dtype=np.int64)
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
        output = self._session.run(None, {name: feed[name] for name in self._inputs})[0][0]
        if output.ndim == 1:
            return output
        return output[0] if self._first_token else output.mean(axis=0)


def embed_cached(embedder: Embedder, texts: Sequence[str], label: str | None) -> Array:
    """Embed only the texts never seen before, so an edit or an interruption costs little."""
    path = cache_folder("embeddings") / f"{embedder.key}.sqlite"
    found: dict[str, bytes] = {}
    try:
        with closing(sqlite3.connect(path, timeout=60)) as db:
            db.execute("CREATE TABLE IF NOT EXISTS vectors (key TEXT PRIMARY KEY, vector BLOB)")
            missing = []
            for text in dict.fromkeys(texts):
                row = db.execute("SELECT vector FROM vectors WHERE key = ?", [digest([text])])
                if stored := row.fetchone():
                    found[text] = stored[0]
                else:
                    missing.append(text)
            with progress(label, len(missing)) as advance:
                for start in range(0, len(missing), 256):
                    batch = missing[start : start + 256]
                    found.update(zip(batch, map(bytes, embedder.embed(batch)), strict=True))
                    with db:
                        rows = [(digest([text]), found[text]) for text in batch]
                        db.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?)", rows)
                    advance(len(batch))
    except sqlite3.Error as error:
        raise AvatarError(
            f"cannot use the vector cache {path}: {error}. Check the disk; the file can be deleted."
        ) from error
    return np.frombuffer(b"".join(found[text] for text in texts), np.float32).reshape(
        len(texts), -1
    )


def _encoder(path: Path) -> Callable[[str], Any]:
    import tokenizers

    tokenizer: Any = tokenizers.Tokenizer.from_file(str(path))
    if hasattr(tokenizer, "compile"):  # tokenizers 1.0 and later
        tokenizer.padding = None
        tokenizer.truncation = tokenizers.Truncation(max_length=_MAX_TOKENS)
        return tokenizer.compile().encode
    tokenizer.no_padding()
    tokenizer.enable_truncation(_MAX_TOKENS)
    return tokenizer.encode


def _find(name: str, files: Sequence[str]) -> Path:
    """The first of `files` that the model has. The network is used only if none is on disk."""
    if Path(name).is_dir():
        for file in files:
            if Path(name, file).is_file():
                return Path(name, file)
        raise ModelUnavailableError(f"the model folder {name} has no {' or '.join(files)}")

    from huggingface_hub import errors, hf_hub_download

    cause: Exception | None = None
    for offline in (True, False):
        for file in files:
            try:
                return Path(hf_hub_download(name, file, local_files_only=offline))
            except (OSError, ValueError, errors.EntryNotFoundError) as error:
                cause = error
    raise ModelUnavailableError(
        f"cannot get {files[0]} of the model {name} ({type(cause).__name__})"
    ) from cause
