"""What runs on a cluster's machines: opening the knowledge base once, and doing jobs on it."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from avatar_engine.core.data import Array
from avatar_engine.core.errors import AvatarError
from avatar_engine.models import cache
from avatar_engine.models.embedding import Embedder, OnnxEmbedder
from avatar_engine.retrieval.knowledge import saved
from avatar_engine.retrieval.knowledge.base import KnowledgeBase

_PIECE = 1 << 25
_given: dict[str, Array] = {}


class Plan(NamedTuple):
    """The keys of cache entries. Unless a worker `embeds`, vectors are paid for, and sent to it."""

    depot: Any
    knowledge: str
    embedder: str | None
    embeds: bool


class Unembedded(Exception):
    """Its arguments are the texts whose vectors a job needs."""


class Depot:
    """Hands out the cache of the machine where the job began."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def files(self, entry: str) -> dict[str, int]:
        folder = self._root / entry
        found = (path for path in folder.rglob("*") if path.is_file())
        return {path.relative_to(folder).as_posix(): path.stat().st_size for path in found}

    def read(self, entry: str, name: str, start: int) -> bytes:
        with (self._root / entry / name).open("rb") as file:
            file.seek(start)
            return file.read(_PIECE)


def work(
    plan: Plan,
    function: Callable[[KnowledgeBase, Any, Any], Any],
    shared: Any,
    job: Any,
    vectors: dict[str, Array],
) -> Any:
    _given.clear()
    _given.update(vectors)
    try:
        with cache.supplied_by(partial(_fetch, plan.depot)):
            return function(_opened(*plan[1:]), shared, job)
    except (Unembedded, AvatarError) as error:
        return error


@lru_cache(maxsize=2)
def _opened(knowledge: str, embedder: str | None, embeds: bool) -> KnowledgeBase:
    kb = cache.cached("knowledge", knowledge, _absent, saved.read)
    if embedder is None:
        return kb
    model: Embedder = _Sent(embedder)
    if embeds:
        model = OnnxEmbedder(str(cache.cached("embedders", embedder, _absent, Path)), threads=1)
    return kb.embedded_by(model)


class _Sent:
    paid = False

    def __init__(self, key: str) -> None:
        self.key = key

    def embed(self, texts: Sequence[str]) -> Array:
        if missing := [text for text in texts if text not in _given]:
            raise Unembedded(*missing)
        return np.stack([_given[text] for text in texts])


def _fetch(depot: Any, entry: str, folder: Path) -> bool:
    import ray

    files = ray.get(depot.files.remote(entry))
    for name, size in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("wb") as file:
            for start in range(0, size, _PIECE):
                file.write(ray.get(depot.read.remote(entry, name, start)))
    return bool(files)


def _absent(folder: Path) -> None:
    raise AvatarError("the cache folder was emptied or damaged during the run. Resume it.")
