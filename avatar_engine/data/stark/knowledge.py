"""A knowledge base from STaRK's processed files."""

import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from avatar_engine.core.data import Array, encodable
from avatar_engine.core.errors import InputError
from avatar_engine.core.progress import progress
from avatar_engine.data.stark import documents, pickles
from avatar_engine.data.stark.pickles import File
from avatar_engine.data.stark.sources import EMBEDDING_MODEL, Source
from avatar_engine.retrieval.knowledge import node_table, saved
from avatar_engine.retrieval.knowledge.base import KnowledgeBase, assembled
from avatar_engine.retrieval.knowledge.edges import Edges
from avatar_engine.retrieval.knowledge.node_vectors import NodeVectors, Spool
from avatar_engine.retrieval.knowledge.nodes import Node

_VERSION = "1"  # raise when documents are rendered in another way
_BLOCK = 1 << 22


def read(source: Source) -> KnowledgeBase:
    inner = Path("processed", source.about.graph, "node_info.pkl")
    found = source.file("skb", str(inner), "processed.zip")
    vectors = source.optional("emb", f"{EMBEDDING_MODEL}/doc/candidate_emb_dict.pt")

    def build() -> KnowledgeBase:
        with ExitStack() as stack:
            folder: File = found.parent
            if found.suffix == ".zip":
                try:
                    archive = stack.enter_context(zipfile.ZipFile(found))
                except (OSError, zipfile.BadZipFile) as error:
                    raise InputError(f"cannot read {found}: {error}. Download it again.") from None
                folder = zipfile.Path(archive, f"{inner.parent.as_posix()}/")
            return _built(source, folder, vectors)

    files = [found] if found.suffix == ".zip" else sorted(found.parent.glob("*.p[kt]*"))
    return saved.once([*files, *filter(None, [vectors])], f"stark {source.name} {_VERSION}", build)


def _built(source: Source, folder: File, vectors: Path | None) -> KnowledgeBase:
    about = source.about
    nodes, _ = node_table.build(_nodes(source, folder), about.candidates)
    relations = about.relations or _names(folder / "edge_type_dict.pkl")
    edges = Edges.of(_edges(folder, len(nodes), len(relations)), relations, len(nodes))
    return assembled(nodes, edges, _vectors(vectors, len(nodes)) if vectors else None)


def _nodes(source: Source, folder: File) -> Iterator[Node]:
    types = source.about.types or _names(folder / "node_type_dict.pkl")
    codes = _codes(folder / "node_types.pt", len(types)).ravel().tolist()
    render, path = getattr(documents, source.name), folder / "node_info.pkl"

    def rendered(number: int, info: documents.Info) -> tuple[str, bytes] | str:
        """A name and a compressed document, or what is wrong with the node."""
        try:
            name, document = render(types[codes[number]], info)
        except (LookupError, TypeError, AttributeError) as error:
            return f"{type(error).__name__}: {error}"
        if number % 1000 == 999:
            advance(1000)
        return name, zlib.compress(encodable(document).encode(), 1)

    with progress("Reading nodes (once)", len(codes)) as advance:
        found = pickles.read_converted(path, rendered)
    if len(found) != len(codes):
        raise InputError(f"{path} has {len(found):,} nodes, and node_types.pt {len(codes):,}.")
    for number, code in enumerate(codes):
        if isinstance(node := found.pop(number, "it is missing"), str):
            raise InputError(f"{path}: node {number} is not as in STaRK's {source.name} ({node}).")
        yield Node(str(number), types[code], node[0], zlib.decompress(node[1]).decode())


def _edges(folder: File, nodes: int, relations: int) -> Iterator[tuple[Array, Array, Array]]:
    """Each runs both ways, as in the benchmark."""
    ends = _codes(folder / "edge_index.pt", nodes)
    kinds = _codes(folder / "edge_types.pt", relations)
    if kinds.ndim != 1 or ends.shape != (2, len(kinds)):
        raise InputError(f"{folder}: edge_index.pt and edge_types.pt do not match in size.")
    for start in range(0, len(kinds), _BLOCK):
        (source, target), kind = ends[:, start : start + _BLOCK], kinds[start : start + _BLOCK]
        yield from ((source, kind, target), (target, kind, source))


def _vectors(path: Path, nodes: int) -> NodeVectors:
    spool = Spool()
    with pickles.tensors(path) as (found, read), progress("Reading vectors", len(found)) as advance:
        owners = np.array([int(node) for node in found], np.int32)
        if owners.min() < 0 or owners.max() >= nodes:
            raise InputError(f"{path} has vectors for nodes that this knowledge base lacks.")
        for tensor in found.values():
            spool.add(read(tensor).ravel().astype(np.float32))
            advance(1)
        matrix = spool.matrix(np.argsort(owners))
    return NodeVectors.ready(matrix, nodes, np.sort(owners) if len(owners) < nodes else None)


def _names(path: File) -> Sequence[str]:
    names = pickles.read_dict(path)
    if set(names) != set(range(len(names))):
        raise InputError(f"{path}: the types are not numbered from 0. Download it again.")
    return [str(names[number]) for number in range(len(names))]


def _codes(path: File, count: int) -> Array:
    codes = pickles.read_tensor(path)
    if codes.dtype.kind == "f" or (codes.size and not 0 <= codes.min() <= codes.max() < count):
        raise InputError(f"{path} should hold whole numbers below {count:,}. Download it again.")
    return codes.astype(np.int32)
