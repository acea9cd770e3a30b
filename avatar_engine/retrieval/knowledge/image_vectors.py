"""The vectors of images, and of texts in the same space, each made once for its content."""

import threading
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from sys import getsizeof

import numpy as np
from numpy.lib.format import open_memmap

from avatar_engine.core import images
from avatar_engine.core.data import Array, digest
from avatar_engine.core.errors import InputError
from avatar_engine.core.memo import MB, ByteCache
from avatar_engine.models.cache import cached, mapped, unnoted
from avatar_engine.models.embedding import fill_cached, unit
from avatar_engine.models.image_encoder import GRID, ImageEncoder
from avatar_engine.retrieval.knowledge.graph import Edges
from avatar_engine.retrieval.knowledge.nodes import Nodes
from avatar_engine.retrieval.knowledge.vectors import NodeVectors, Vectors

_BATCH = 4
_BYTES_PER_NUMBER = 4 + GRID**2  # of a packed row: a float for the image, a byte for each region


class ImageVectors:
    """The encoder is opened when it is first needed.

    An image or a text that the `earlier` version of the knowledge base had keeps its vector.
    """

    def __init__(
        self,
        nodes: Nodes,
        edges: Edges,
        open_encoder: Callable[[], ImageEncoder],
        earlier: "ImageVectors | None" = None,
    ) -> None:
        self._nodes, self._edges, self._open_encoder = nodes, edges, open_encoder
        self._earlier, self._lock = earlier, threading.Lock()
        self._queries = ByteCache[str, Array](32 * MB, getsizeof)

    @cached_property
    def encoder(self) -> ImageEncoder:
        return self._open_encoder()

    @cached_property
    def texts(self) -> Vectors:
        """Those of queries, and of the nodes' own text."""
        vectors = Vectors(self._nodes, self._edges, self.encoder, None)
        vectors.earlier = self._earlier.texts if self._earlier else None
        return vectors

    def of_images(self, sources: Sequence[str]) -> Array:
        by_key = dict(zip(keys := [*map(images.key_of, sources)], sources, strict=True))

        def embed(some: list[str]) -> list[bytes]:
            return [*map(bytes, self.encoder.embed_images([by_key[key] for key in some])[0])]

        def find(new: list[str]) -> list[Array]:
            found: dict[str, bytes] = {}
            if self.encoder.paid:
                fill_cached(
                    f"{self.encoder.key}-queries", new, embed, found.__setitem__, None, _BATCH
                )
            rows = (found.get(key) or embed([key])[0] for key in new)
            return [np.frombuffer(row, np.float32).copy() for row in rows]

        return np.stack(self._queries.many(keys, find))

    def of_nodes(self) -> NodeVectors:
        """A node with no image has the vector 0."""
        with self._lock:
            return self._of_nodes[0]

    def of_regions(self, nodes: Array) -> Array:
        """Of the shape (nodes, regions, numbers), for nodes that have an image."""
        rows = self._nodes.with_images.searchsorted(nodes)
        return unit(self._of_nodes[1][rows].astype(np.float32))

    @cached_property
    def _of_nodes(self) -> tuple[NodeVectors, Array]:
        nodes = self._nodes
        if not len(nodes.with_images):
            raise InputError("this needs nodes with images, and there are none.")
        key = digest([self.encoder.key, nodes.image_keys.key])

        def read(folder: Path) -> list[Array]:
            return [mapped(folder / f"{name}.npy") for name in ("images", "regions")]

        whole, regions = cached("vectors", key, self._write, read)
        owners = nodes.with_images if len(whole) < len(nodes) else None
        return NodeVectors(whole, key, len(nodes), owners), regions

    def _write(self, folder: Path) -> None:
        """Rows go straight to the disk: a large catalogue's regions would not fit in memory."""
        nodes, arrays = self._nodes, list[Array]()
        rows: dict[str, list[int]] = {}
        for row, node in enumerate(nodes.with_images.tolist()):
            rows.setdefault(nodes.image_keys[node], []).append(row)

        def keep(key: str, packed: bytes) -> None:
            width, count = len(packed) // _BYTES_PER_NUMBER, len(nodes.with_images)
            if not arrays:
                arrays.append(open_memmap(folder / "images.npy", "w+", "f4", (count, width)))
                shape = (count, GRID**2, width)
                arrays.append(open_memmap(folder / "regions.npy", "w+", "i1", shape))
            arrays[0][rows[key]] = np.frombuffer(packed, "f4", width)
            arrays[1][rows[key]] = np.frombuffer(packed, "i1", offset=4 * width).reshape(-1, width)

        def embed(keys: list[str]) -> list[bytes]:
            sources = [nodes.unchanged_image(int(nodes.with_images[rows[key][0]])) for key in keys]
            whole, regions = self.encoder.embed_images(sources)
            rounded = np.round(127 * regions / np.abs(regions).max(axis=2, keepdims=True))
            return [*map(_packed, whole, rounded)]

        known = self._keep_earlier(set(rows), keep)
        missing = [key for key in rows if key not in known]
        name = f"{self.encoder.key}-images"
        fill_cached(name, missing, embed, keep, "Embedding images (once)", _BATCH)

    def _keep_earlier(self, wanted: set[str], keep: Callable[[str, bytes], None]) -> set[str]:
        if (old := self._earlier) is None:
            return set()
        rows = {old._nodes.image_keys[n]: row for row, n in enumerate(old._nodes.with_images)}
        for key in (known := wanted & rows.keys()):
            with unnoted():
                whole, regions = old._of_nodes
            keep(key, _packed(whole.matrix[rows[key]], regions[rows[key]]))
        return known


def _packed(whole: Array, regions: Array) -> bytes:
    return whole.tobytes() + regions.astype(np.int8).tobytes()
