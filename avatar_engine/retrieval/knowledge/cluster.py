"""Work on a knowledge base, shared among the workers of a Ray cluster.

Workers only compute. Model calls, keys, the budget and the store stay with the process that
started the job, so what Ray runs again after a worker's death costs and records nothing twice.
"""

import logging
from collections import deque
from collections.abc import Callable, Generator, Iterable
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from avatar_engine.core.data import Array
from avatar_engine.core.errors import AvatarError, InputError, missing_extra
from avatar_engine.models.cache import cached
from avatar_engine.models.embedding import OnnxEmbedder
from avatar_engine.retrieval.knowledge import cluster_worker, saved
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.knowledge.cluster_worker import Depot, Plan, Unembedded

J = TypeVar("J")
R = TypeVar("R")

_RETRIES = 5
_AHEAD_PER_CPU = 4


class Cluster:
    def __init__(self, address: str, kb: KnowledgeBase) -> None:
        self._ray, self._kb = _connected(address), kb
        self._task = self._ray.remote(num_cpus=1, max_retries=_RETRIES)(cluster_worker.work)
        embedder = kb.vectors.embedder if kb.vectors else None
        entry = cached("knowledge", kb.key, lambda folder: saved.write(kb, folder), Path)
        if isinstance(embedder, OnnxEmbedder):
            cached("embedders", embedder.key, embedder.copy_to, Path)
        self._plan = Plan(
            depot=_depot(self._ray.get_runtime_context().get_job_id(), entry.resolve().parents[1]),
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
            return self._task.remote(self._plan, work, kept, job, vectors)

        try:
            ahead = _AHEAD_PER_CPU * max(1, int(ray.cluster_resources().get("CPU", 1)))
            sent.extend((job, send(job, {})) for job in islice(waiting, ahead))
            while sent:
                (job, pending), vectors = sent.popleft(), dict[str, Array]()
                sent.extend((later, send(later, {})) for later in islice(waiting, 1))
                while isinstance(result := ray.get(pending), Unembedded):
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


def _connected(address: str) -> Any:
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
def _depot(job: str, root: Path) -> Any:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    lasting = {"max_restarts": -1, "max_task_retries": -1}
    return ray.remote(num_cpus=0, scheduling_strategy=here, **lasting)(Depot).remote(root)
