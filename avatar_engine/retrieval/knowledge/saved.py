"""A knowledge base in files that are mapped into memory: in a run, a bundle or the cache."""

import json
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from avatar_engine.core import images
from avatar_engine.core.data import digest
from avatar_engine.core.errors import AvatarError, InputError
from avatar_engine.core.progress import progress
from avatar_engine.models import checksums
from avatar_engine.models.cache import cached, mapped
from avatar_engine.models.cache_space import cache_root
from avatar_engine.retrieval.knowledge.base import KnowledgeBase, from_columns
from avatar_engine.retrieval.knowledge.graph import Edges
from avatar_engine.retrieval.knowledge.nodes import Nodes, key_of
from avatar_engine.retrieval.knowledge.vectors import NodeVectors

KNOWLEDGE_FORMAT = 1
_WORTH_LINKING = 1 << 24


def save(kb: KnowledgeBase, folder: Path, with_images: bool = False) -> None:
    """Write it with checksums, for `load`.

    The user's images are copied only `with_images`, and then lose their metadata. Otherwise each
    gets a hard link, where the disk allows. Any that are in no file of theirs are always copied.
    """
    if kb.nodes.has_images:
        kb = _with_copied_images(kb, folder, with_images)
    write(kb, folder)
    checksums.seal(folder)


def _with_copied_images(kb: KnowledgeBase, folder: Path, copies_all: bool) -> KnowledgeBase:
    """They lie beside the folder, whose files are all checked whenever it is opened."""
    nodes, sources, ours = kb.nodes, [""] * len(kb.nodes), cache_root().resolve()
    with progress("Copying images" if copies_all else None, len(nodes.with_images)) as advance:
        for node in nodes.with_images.tolist():
            path = nodes.image_path(node)
            if copies_all or path is None or Path(path).is_relative_to(ours):
                source, key = nodes.unchanged_image(node), nodes.image_keys[node]
                path = images.write_image(source, folder.parent, key, is_shared=copies_all)
            else:
                with suppress(OSError):
                    (link := folder.parent / nodes.link_name(node)).parent.mkdir(exist_ok=True)
                    link.hardlink_to(path)
            sources[node] = path
            advance(1)
    return from_columns(nodes.with_sources(sources), kb.edge_list, kb.ready_vectors)


def write(kb: KnowledgeBase, folder: Path) -> None:
    """Write it with no checksums. One that was opened from files shares those files."""
    folder.mkdir(exist_ok=True)
    if kb._folder and kb._folder.is_dir():
        try:
            load(kb._folder)
        except (OSError, ValueError) as error:
            raise AvatarError(
                f"{kb._folder} was damaged while in use ({error}). Try again."
            ) from None
        for file in kb._folder.iterdir():
            if file.name != checksums.FILE:
                share(file, folder / file.name)
        return
    table, edges, precomputed = kb.nodes.table, kb._edges, kb._precomputed
    with (folder / "nodes.arrow").open("wb") as sink, pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table)
    arrays = {"edges": edges.ends}
    if precomputed is not None:
        arrays["vectors"] = precomputed.matrix
        arrays |= {} if precomputed.owners is None else {"owners": precomputed.owners}
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)
    metadata = {
        "format": KNOWLEDGE_FORMAT,
        "relations": edges.relations,
        "bounds": edges.bounds,
        "edges": edges.key,
        "vectors": precomputed and precomputed.key,
    }
    (folder / "knowledge.json").write_text(json.dumps(metadata), encoding="utf-8")


def load(folder: Path) -> KnowledgeBase:
    """Raises OSError or ValueError if the files are damaged."""
    _metadata(folder)
    if checksums.is_sealed(folder):
        checksums.verify(folder)
        return read(folder)
    kb = read(folder)
    _check_keys(kb, folder)
    return kb


def read(folder: Path) -> KnowledgeBase:
    """Open files that have been verified."""
    metadata = _metadata(folder)
    try:
        table = pa.ipc.open_file(pa.memory_map(str(folder / "nodes.arrow"))).read_all()
        table.validate()
        nodes = Nodes(table, folder.resolve().parent)
        ends = mapped(folder / "edges.npy")
        edges, precomputed = (
            Edges(ends, metadata["relations"], metadata["bounds"], metadata["edges"]),
            None,
        )
        if metadata["vectors"]:
            matrix = mapped(folder / "vectors.npy")
            owners = mapped(folder / "owners.npy") if len(matrix) < len(nodes) else None
            precomputed = NodeVectors(matrix, metadata["vectors"], len(nodes), owners)
    except (LookupError, TypeError, EOFError, pa.ArrowException) as error:
        raise ValueError(f"{type(error).__name__}: {error}") from None
    kb = from_columns(nodes, edges, precomputed)
    kb._folder = folder.resolve()
    return kb


def _metadata(folder: Path) -> dict[str, Any]:
    metadata = json.loads((folder / "knowledge.json").read_bytes())
    if not (isinstance(metadata, dict) and isinstance(metadata.get("format"), int)):
        raise ValueError("knowledge.json names no format")
    if metadata["format"] > KNOWLEDGE_FORMAT:
        raise InputError(f"{folder} was written by a newer avatar-engine. Upgrade to open it.")
    return metadata


def _check_keys(kb: KnowledgeBase, folder: Path) -> None:
    """A folder with no checksums still has the keys of its parts, which are hashes of them."""
    nodes, edges, precomputed = kb.nodes, kb._edges, kb._precomputed

    def check(name: str, key: str, holds: Callable[[], bool]) -> None:
        if not checksums.check_once(folder / name, key, holds):
            raise ValueError(f"{name} does not match its checksum")

    def columns_match() -> bool:
        nodes.table.validate(full=True)
        return all(key_of(nodes.table[name].chunk(0)) == key for name, key in nodes.keys.items())

    check("nodes.arrow", digest(nodes.keys.values()), columns_match)
    check("edges.npy", edges.key, lambda: Edges.key_of(edges.ends, edges.bounds) == edges.key)
    if precomputed is not None:
        check(
            "vectors.npy",
            precomputed.key,
            lambda: NodeVectors.precomputed(precomputed.matrix, 0).key == precomputed.key,
        )
        if (
            precomputed.owners is not None
            and not (np.diff(precomputed.owners, append=len(nodes)) > 0).all()
        ):
            raise ValueError("owners.npy is out of order")


def build_cached(
    files: Sequence[Path], how: str, build: Callable[[], KnowledgeBase]
) -> KnowledgeBase:
    """What `build` makes of these files, kept in the cache until one of them or `how` changes."""
    stats = [(path.resolve(), path.stat()) for path in files]
    marks = [str((path, s.st_size, s.st_mtime_ns, s.st_ctime_ns)) for path, s in stats]
    key = digest([str(KNOWLEDGE_FORMAT), how, *marks])
    kb = cached("knowledge", key, lambda folder: write(build(), folder), read)
    pa.default_memory_pool().release_unused()
    return kb


def share(source: Path | str, target: Path | str) -> None:
    """Copy a file that is never changed. A large one is linked, where the disk allows."""
    try:
        if Path(source).stat().st_size > _WORTH_LINKING:
            return checksums.link(Path(source), Path(target))
    except OSError:
        pass
    shutil.copyfile(source, target)
