"""Work on a knowledge base, shared among the workers of a Ray cluster.

Workers only compute. Model calls, keys, the budget and the store stay with the process that
started the job, so what Ray runs again after a worker's death costs and records nothing twice.
"""

import logging
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from functools import cache, lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from avatar_engine.core.data import Array
from avatar_engine.core.errors import AvatarError, InputError, missing_extra
from avatar_engine.models.cache import cached, supplied_by
from avatar_engine.models.embedding import Embedder, OnnxEmbedder
from avatar_engine.retrieval.knowledge import saved
from avatar_engine.retrieval.knowledge.base import KnowledgeBase

J = TypeVar("J")
R = TypeVar("R")

_RETRIES = 5
_AHEAD_PER_CPU = 4

_CHUNK_BYTES = 1 << 25
_sent_vectors: dict[str, Array] = {}


class Cluster:
    """The driver's side. Each worker fetches the knowledge base from this machine's cache, once."""

    def __init__(self, address: str, kb: KnowledgeBase) -> None:
        self._ray, self._kb = _connect(address), kb
        self._task = self._ray.remote(num_cpus=1, max_retries=_RETRIES)(_run_job)
        embedder = kb.vectors.embedder if kb.vectors else None
        entry = cached("knowledge", kb.key, lambda folder: saved.write(kb, folder), Path)
        if isinstance(embedder, OnnxEmbedder):
            cached("embedders", embedder.key, embedder.copy_to, Path)
        self._config = WorkerConfig(
            cache_server=_cache_server(
                self._ray.get_runtime_context().get_job_id(), entry.resolve().parents[1]
            ),
            knowledge=kb.key,
            embedder=embedder.key if embedder else None,
            embeds=isinstance(embedder, OnnxEmbedder),
        )

    def map(
        self, work: Callable[[KnowledgeBase, Any, J], R], shared: Any, jobs: Iterable[J]
    ) -> Generator[R, None, None]:
        """`work(kb, shared, job)` for each job, in order. Workers must be able to import it."""
        ray, waiting, sent = self._ray, iter(jobs), deque[tuple[J, Any]]()
        kept = None if shared is None else ray.put(shared)

        def send(job: J, vectors: dict[str, Array]) -> Any:
            return self._task.remote(self._config, work, kept, job, vectors)

        try:
            ahead = _AHEAD_PER_CPU * max(1, int(ray.cluster_resources().get("CPU", 1)))
            sent.extend((job, send(job, {})) for job in islice(waiting, ahead))
            while sent:
                (job, pending), vectors = sent.popleft(), dict[str, Array]()
                sent.extend((later, send(later, {})) for later in islice(waiting, 1))
                while isinstance(result := ray.get(pending), MissingVectors):
                    assert self._kb.vectors is not None
                    texts = result.args
                    vectors |= zip(texts, self._kb.vectors.of_texts(texts), strict=True)
                    pending = send(job, vectors)
                if isinstance(result, AvatarError):
                    raise result
                yield result
        except ray.exceptions.RayError as error:
            cause = str(getattr(error, "cause", error)).strip().splitlines() or [repr(error)]
            raise AvatarError(
                f"the Ray cluster could not do the work: {cause[0]}. Every machine needs this "
                "version of avatar-engine, and room in its cache folder."
            ) from None


def _connect(address: str) -> Any:
    try:
        import ray
    except ImportError as error:
        raise missing_extra("--ray", "ray", error) from None
    if address.startswith("ray://"):
        raise InputError("--ray: run this on one of the cluster's machines, with --ray auto.")
    if not ray.is_initialized():
        options: dict[str, Any] = {"include_dashboard": False} if address == "local" else {}
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(
                f"--ray: cannot join a cluster at {address} ({str(error).split('. ')[0]}). Give "
                "HOST:PORT, auto for the one on this machine, or local to start one."
            ) from None
    return ray


@cache
def _cache_server(job: str, root: Path) -> Any:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    lasting = {"max_restarts": -1, "max_task_retries": -1}
    return ray.remote(num_cpus=0, scheduling_strategy=here, **lasting)(CacheServer).remote(root)


class CacheServer:
    """A Ray actor that hands out the cache of the machine where the job began."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def files(self, entry: str) -> dict[str, int]:
        folder = self._root / entry
        found = (path for path in folder.rglob("*") if path.is_file())
        return {path.relative_to(folder).as_posix(): path.stat().st_size for path in found}

    def read(self, entry: str, name: str, start: int) -> bytes:
        with (self._root / entry / name).open("rb") as file:
            file.seek(start)
            return file.read(_CHUNK_BYTES)


class WorkerConfig(NamedTuple):
    """Where a worker finds the knowledge base and the embedder: the keys of their cache entries.

    Unless the worker `embeds` by itself, vectors are paid for, and the driver sends them.
    """

    cache_server: Any
    knowledge: str
    embedder: str | None
    embeds: bool


class MissingVectors(Exception):
    """A job's request to the driver. Its arguments are the texts whose vectors it needs."""


def _run_job(
    config: WorkerConfig,
    function: Callable[[KnowledgeBase, Any, Any], Any],
    shared: Any,
    job: Any,
    vectors: dict[str, Array],
) -> Any:
    """The worker's side. An error that the driver should handle is returned, not raised."""
    _sent_vectors.clear()
    _sent_vectors.update(vectors)
    try:
        with supplied_by(partial(_fetch, config.cache_server)):
            return function(_open_kb(*config[1:]), shared, job)
    except (MissingVectors, AvatarError) as error:
        return error


@lru_cache(maxsize=2)
def _open_kb(knowledge: str, embedder: str | None, embeds: bool) -> KnowledgeBase:
    kb = cached("knowledge", knowledge, _missing_entry, saved.read)
    if embedder is None:
        return kb
    model: Embedder = _SentVectors(embedder)
    if embeds:
        model = OnnxEmbedder(str(cached("embedders", embedder, _missing_entry, Path)), threads=1)
    return kb.embedded_by(model)


class _SentVectors:
    """An embedder that knows only the vectors that came with the job."""

    paid = False

    def __init__(self, key: str) -> None:
        self.key = key

    def embed(self, texts: Sequence[str]) -> Array:
        if missing := [text for text in texts if text not in _sent_vectors]:
            raise MissingVectors(*missing)
        return np.stack([_sent_vectors[text] for text in texts])


def _fetch(cache_server: Any, entry: str, folder: Path) -> bool:
    import ray

    files = ray.get(cache_server.files.remote(entry))
    for name, size in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("wb") as file:
            for start in range(0, size, _CHUNK_BYTES):
                file.write(ray.get(cache_server.read.remote(entry, name, start)))
    return bool(files)


def _missing_entry(folder: Path) -> None:
    raise AvatarError("the cache folder was emptied or damaged during the run. Resume it.")
