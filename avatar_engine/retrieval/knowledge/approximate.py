"""An approximate vector index: Faiss's inverted lists, with a byte for each number."""

from pathlib import Path
from typing import Any

import numpy as np

from avatar_engine.core.data import Array, digest
from avatar_engine.core.progress import progress
from avatar_engine.models.cache import cached
from avatar_engine.retrieval.knowledge.columns import BATCH

_VERSION = "1"  # raise when the index is built in another way
_LISTS_PER_ROOT = 2
_TRAINING_PER_LIST = 40
_PROBES = 48


def index_of(matrix: Array, key: str) -> Any:
    import faiss

    def write(folder: Path) -> None:
        lists = round(_LISTS_PER_ROOT * len(matrix) ** 0.5)
        index = faiss.index_factory(matrix.shape[1], f"IVF{lists},SQ8", faiss.METRIC_INNER_PRODUCT)
        count = min(len(matrix), _TRAINING_PER_LIST * lists)
        sample = np.random.default_rng(0).choice(len(matrix), count, replace=False)
        with progress("Indexing vectors (once)", len(matrix)) as advance:
            index.train(matrix[np.sort(sample)])
            for start in range(0, len(matrix), BATCH):
                index.add(block := matrix[start : start + BATCH])
                advance(len(block))
        try:
            faiss.write_index(index, str(folder / "index.faiss"))
        except RuntimeError as error:
            raise OSError(f"cannot write the vector index in {folder}") from error

    def read(folder: Path) -> Any:
        try:
            index: Any = faiss.read_index(str(folder / "index.faiss"), faiss.IO_FLAG_MMAP_IFC)
        except RuntimeError as error:
            raise ValueError(str(error)) from None
        index.nprobe = _PROBES
        return index

    return cached("nearest", digest([_VERSION, key]), write, read)


def search(index: Any, queries: Array, k: int) -> tuple[Array, Array]:
    """Rows and scores. Where fewer than `k` are found, row 0 fills in with a score of 0.

    Queries go one by one: in a batch, rounding could make one's result depend on the others.
    """
    found = [index.search(query[None], k) for query in queries]
    scores, rows = map(np.concatenate, zip(*found, strict=True))
    return np.maximum(rows, 0), np.where(rows >= 0, scores, 0)
