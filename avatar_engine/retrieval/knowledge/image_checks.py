"""Checking many images before any work begins, once for as long as their files stay the same."""

from collections.abc import Sequence

import numpy as np

from avatar_engine.core import images, workers
from avatar_engine.core.data import Array, digest
from avatar_engine.core.progress import progress
from avatar_engine.models.cache import cached_array, unnoted

_WORTH_KEEPING = 20


def checked_keys(sources: Sequence[str]) -> list[str]:
    """Each one's content hash. Raises `ImageError` for the first that cannot be decoded."""

    def check_all() -> Array:
        keys = []
        with progress("Checking images (once)" if is_many else None, len(sources)) as advance:
            for key in workers.each(_checked_key, sources, workers.cores()):
                keys.append(key)
                advance(1)
        return np.array(keys, "S32")

    if not (is_many := len(sources) >= _WORTH_KEEPING):
        return check_all().astype(str).tolist()
    states = (s if images.is_inline(s) else f"{s} {images.state_of(s)}" for s in sources)
    with unnoted():
        return cached_array("images", digest(states), check_all).astype(str).tolist()


def _checked_key(source: str) -> str:
    images.decode(source, side=1)
    return images.key_of(source)
