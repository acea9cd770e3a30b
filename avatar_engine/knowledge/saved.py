"""A knowledge base in files that are mapped into memory: in a run, a bundle or the cache."""

import json
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from avatar_engine.core.data import digest
from avatar_engine.core.errors import InputError
from avatar_engine.knowledge.base import KnowledgeBase, assembled
from avatar_engine.knowledge.edges import Edges
from avatar_engine.knowledge.node_vectors import NodeVectors
from avatar_engine.knowledge.nodes import Nodes
from avatar_engine.models.cache import cached, mapped

KNOWLEDGE_FORMAT = 1
_WORTH_LINKING = 1 << 24


def save(kb: KnowledgeBase, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    if kb._home and kb._home.is_dir():
        for file in kb._home.iterdir():
            share(file, folder / file.name)
        return
    table, edges, ready = kb.nodes.table, kb._edges, kb._ready
    with (folder / "nodes.arrow").open("wb") as sink, pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table)
    arrays = {"edges": edges.ends}
    if ready is not None:
        arrays["vectors"] = ready.matrix
        arrays |= {} if ready.owners is None else {"owners": ready.owners}
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)
    about = {
        "format": KNOWLEDGE_FORMAT,
        "relations": edges.relations,
        "bounds": edges.bounds,
        "edges": edges.key,
        "vectors": ready and ready.key,
    }
    (folder / "knowledge.json").write_text(json.dumps(about), encoding="utf-8")


def load(folder: Path) -> KnowledgeBase:
    """Raises OSError or ValueError if the files are damaged."""
    try:
        about = json.loads((folder / "knowledge.json").read_bytes())
        if about["format"] > KNOWLEDGE_FORMAT:
            raise InputError(f"{folder} was written by a newer avatar-engine. Upgrade to open it.")
        nodes = Nodes(pa.ipc.open_file(pa.memory_map(str(folder / "nodes.arrow"))).read_all())
        ends = mapped(folder / "edges.npy")
        edges, ready = Edges(ends, about["relations"], about["bounds"], about["edges"]), None
        if about["vectors"]:
            matrix = mapped(folder / "vectors.npy")
            owners = mapped(folder / "owners.npy") if len(matrix) < len(nodes) else None
            ready = NodeVectors(matrix, about["vectors"], len(nodes), owners)
    except (KeyError, TypeError, EOFError) as error:
        raise ValueError(f"{type(error).__name__}: {error}") from None
    kb = assembled(nodes, edges, ready)
    kb._home = folder.resolve()
    return kb


def once(files: Sequence[Path], how: str, read: Callable[[], KnowledgeBase]) -> KnowledgeBase:
    """What `read` makes of these files, kept in the cache until one of them or `how` changes."""
    stats = [(path.resolve(), path.stat()) for path in files]
    marks = [str((path, s.st_size, s.st_mtime_ns, s.st_ctime_ns)) for path, s in stats]
    key = digest([str(KNOWLEDGE_FORMAT), how, *marks])
    kb = cached("knowledge", key, lambda folder: save(read(), folder), load)
    pa.default_memory_pool().release_unused()
    return kb


def share(source: Path | str, target: Path | str) -> None:
    """Copy a file that is never changed. A large one is linked, where the disk allows."""
    try:
        if Path(source).stat().st_size > _WORTH_LINKING:
            return os.link(source, target)
    except OSError:
        pass
    shutil.copyfile(source, target)
