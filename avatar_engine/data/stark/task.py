"""A task from STaRK's files, in a local copy or on the Hugging Face hub."""

import logging
import math
import os
import sys
import tomllib
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from avatar_engine.core.data import Array, Data, encodable
from avatar_engine.core.errors import InputError, suggest
from avatar_engine.core.example import Example
from avatar_engine.core.progress import progress
from avatar_engine.data.config import TaskConfig
from avatar_engine.data.example_files import read_examples
from avatar_engine.data.stark import documents, pickles
from avatar_engine.data.stark.pickles import File
from avatar_engine.data.task import Leaderboard, Task, without_overlap
from avatar_engine.data.text_files import read_text
from avatar_engine.retrieval.knowledge import saved
from avatar_engine.retrieval.knowledge.base import KnowledgeBase, from_columns
from avatar_engine.retrieval.knowledge.graph import Edges
from avatar_engine.retrieval.knowledge.nodes import Node, Nodes, build_nodes
from avatar_engine.retrieval.knowledge.vectors import NodeVectors, VectorSpool

log = logging.getLogger(__name__)


PREFIX = "stark:"
EMBEDDING_MODEL = "text-embedding-ada-002"
QUERIES, HUMAN_QUERIES = "stark_qa/stark_qa.csv", "stark_qa/stark_qa_human_generated_eval.csv"
INDEXES = ("train", "val", "test", "test-0.1")


_CACHE_VERSION = "1"  # raise when documents are rendered in another way
_BLOCK = 1 << 22
_REPOSITORY = "snap-stanford/stark"
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Dataset(Data, frozen=True):
    """An entry of sets.toml. `memory` is in GB."""

    description: str
    published: dict[str, float]
    memory: int = 0
    graph: str = ""
    candidates: tuple[str, ...] = ()
    types: tuple[str, ...] = ()
    relations: tuple[str, ...] = ()


@dataclass(frozen=True)
class Source:
    """With no `root`, the files come from the hub."""

    name: str
    root: Path | None
    dataset: Dataset

    @classmethod
    def of(cls, spec: str) -> "Source":
        name, _, folder = spec.removeprefix(PREFIX).partition(":")
        known = tomllib.loads(Path(__file__).with_name("sets.toml").read_text(encoding="utf-8"))
        if name not in known:
            raise InputError(f"STaRK has {', '.join(known)}, not {name!r}.{suggest(name, known)}")
        folder = folder or os.environ.get("AVATAR_STARK", "")
        root = Path(folder).expanduser().resolve() if folder else None
        return cls(name, root, Dataset(**known[name]))

    def __str__(self) -> str:
        return f"{PREFIX}{self.name}" + (f":{self.root}" if self.root else "")

    def check_memory(self) -> None:
        """Refuse to download a knowledge base that this machine could not open."""
        if self.root or (have := _memory_bytes() / 1e9) >= self.dataset.memory:
            return
        from huggingface_hub import try_to_load_from_cache

        file = f"skb/{self.name}/processed.zip"
        if not isinstance(try_to_load_from_cache(_REPOSITORY, file, repo_type="dataset"), str):
            raise InputError(
                f"{self} needs about {self.dataset.memory} GB of memory for its first run, and "
                f"{have:.1f} GB can be used here, so it is not downloaded. Use a larger machine. "
                f"To try anyway, download {_REPOSITORY} yourself and name its folder: "
                f"{self}:FOLDER, or AVATAR_STARK=FOLDER."
            )

    def file(self, part: str, *names: str) -> Path:
        if found := self.optional(part, *names):
            return found
        raise InputError(
            f"{self.root or _REPOSITORY} has no {part}/{self.name}/{names[-1]}. Name the folder "
            f"that holds qa/ and skb/, as in {_REPOSITORY} on Hugging Face."
        )

    def optional(self, part: str, *names: str) -> Path | None:
        """The hub has PART/NAME/. The stark-qa package keeps both parts under NAME/."""
        if self.root is None:
            return _downloaded(f"{part}/{self.name}/{names[-1]}") if part != "emb" else None
        homes = (self.root / part / self.name, self.root / self.name, self.root)
        return next((path for h in homes for name in names if (path := h / name).exists()), None)


def _memory_bytes() -> float:
    """The least of the machine's memory, its container's limit and this process's."""
    if sys.platform == "win32":
        return math.inf
    import resource

    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits.append(resource.getrlimit(resource.RLIMIT_AS)[0])
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # there is no such file, or it says "max"
            limits.append(int(Path(path).read_bytes()))
    return min(limit for limit in limits if limit > 0)


def _downloaded(file: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download

    try:
        try:
            return Path(
                hf_hub_download(_REPOSITORY, file, repo_type="dataset", local_files_only=True)
            )
        except errors.LocalEntryNotFoundError:
            if file.endswith(".zip"):
                log.warning("Downloading %s of %s (once).", file, _REPOSITORY)
            return Path(hf_hub_download(_REPOSITORY, file, repo_type="dataset"))
    except Exception as error:  # noqa: BLE001 - the hub's HTTP client has errors of its own
        if isinstance(error, errors.EntryNotFoundError) and not isinstance(
            error, FileNotFoundError
        ):
            return None
        raise InputError(
            f"cannot download {file} of {_REPOSITORY} ({type(error).__name__}). If you have a "
            "copy, name its folder: stark:NAME:FOLDER, or AVATAR_STARK=FOLDER."
        ) from None


def read_stark(source: Source, metric: str | None) -> Task:
    source.check_memory()
    queries = source.file("qa", QUERIES)
    indexes = {name: source.file("qa", f"split/{name}.index") for name in INDEXES[:3]}
    if tenth := source.optional("qa", f"split/{INDEXES[3]}.index"):
        indexes[INDEXES[3]] = tenth
    kb = _read_knowledge(source)
    by_id = _examples(queries, kb.nodes)
    splits = {name: _split(path, by_id) for name, path in indexes.items()}
    if human := source.optional("qa", HUMAN_QUERIES):
        splits["human_generated_eval"] = list(_examples(human, kb.nodes).values())
    train, val = splits.pop("train"), splits.pop("val")
    val = without_overlap(val, *splits.values())
    return Task(
        kb=kb,
        train=without_overlap(train, val, *splits.values()),
        val=val,
        test=splits["test"],
        metric=metric,
        name=f"stark-{source.name}",
        description=source.dataset.description,
        embedding_model=f"openai:{EMBEDDING_MODEL}" if kb.has_ready_vectors else None,
        leaderboard=Leaderboard(splits, source.dataset.published, "the AvaTaR paper"),
    )


def _examples(path: Path, nodes: Nodes) -> dict[str, Example]:
    """The benchmark ignores answers that are not candidates."""
    found = {}
    for where, example in read_examples(path, TaskConfig(), None).located:
        if unknown := [node for node in example.answer_ids if node not in nodes]:
            raise InputError(f"{where}: the answer {unknown[0]} is not in this knowledge base.")
        kept = [node for node in example.answer_ids if nodes.is_candidate(nodes.position(node))]
        if kept:
            found[example.id] = replace(example, answer_ids=tuple(kept), meta={})
        else:
            raise InputError(f"{where}: none of this query's answers is a candidate.")
    return found


def _split(path: Path, by_id: dict[str, Example]) -> list[Example]:
    lines = [(n, line.strip()) for n, line in enumerate(read_text(path).split("\n"), 1)]
    for number, query in lines:
        if query and query not in by_id:
            raise InputError(f"{path}, line {number}: no query has the id {query[:40]!r}.")
    return [by_id[query] for query in dict.fromkeys(query for _, query in lines if query)]


def _read_knowledge(source: Source) -> KnowledgeBase:
    inner = Path("processed", source.dataset.graph, "node_info.pkl")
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
    return saved.build_cached(
        [*files, *filter(None, [vectors])], f"stark {source.name} {_CACHE_VERSION}", build
    )


def _built(source: Source, folder: File, vectors: Path | None) -> KnowledgeBase:
    dataset = source.dataset
    nodes, _ = build_nodes(_nodes(source, folder), dataset.candidates)
    relations = dataset.relations or _names(folder / "edge_type_dict.pkl")
    edges = Edges.of(_edges(folder, len(nodes), len(relations)), relations, len(nodes))
    return from_columns(nodes, edges, _vectors(vectors, len(nodes)) if vectors else None)


def _nodes(source: Source, folder: File) -> Iterator[Node]:
    types = source.dataset.types or _names(folder / "node_type_dict.pkl")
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
    spool = VectorSpool()
    with pickles.tensors(path) as (found, read), progress("Reading vectors", len(found)) as advance:
        owners = np.array([int(node) for node in found], np.int32)
        if owners.min() < 0 or owners.max() >= nodes:
            raise InputError(f"{path} has vectors for nodes that this knowledge base lacks.")
        for tensor in found.values():
            spool.add(read(tensor).ravel().astype(np.float32))
            advance(1)
        matrix = spool.matrix(np.argsort(owners))
    return NodeVectors.precomputed(matrix, nodes, np.sort(owners) if len(owners) < nodes else None)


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
