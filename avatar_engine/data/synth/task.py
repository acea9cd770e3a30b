"""Writing a whole task of generated queries."""

import logging
import re
from dataclasses import replace
from pathlib import Path

from avatar_engine.core.errors import InputError
from avatar_engine.core.progress import progress
from avatar_engine.data.config import TaskConfig, write_config
from avatar_engine.data.knowledge_files import write_knowledge, write_rows
from avatar_engine.data.rows import column_key
from avatar_engine.data.synth.clauses import SHARES
from avatar_engine.data.synth.generator import Generator
from avatar_engine.data.synth.snapshots import snapshot_rows
from avatar_engine.retrieval.knowledge.base import KnowledgeBase

log = logging.getLogger(__name__)


def synthesize(
    kb: KnowledgeBase,
    folder: Path,
    config: TaskConfig,
    *,
    queries: int,
    seed: int,
    synonyms: str | None = None,
) -> dict[str, int]:
    """Write a whole task into `folder`, and return how many queries each split got.

    `synonyms` is a field of other names. Queries use them, and the task's nodes leave them out,
    so that they have to be understood rather than looked up.
    """
    withheld: dict[int, list[str]] = {}
    if synonyms is not None:
        synonyms = column_key(synonyms)
        for node, names in enumerate(kb.nodes.column(synonyms)):
            withheld[node] = [name.strip() for name in re.split("[;|]", names) if name.strip()]
        kb = _without(kb, synonyms)

    if kb.nodes.has_images and not (kb.edge_count or kb.nodes.names.filled):
        splits = snapshot_rows(kb.nodes, folder, SHARES, queries, seed)
    else:
        generator, splits = Generator(kb, withheld, config.synth, seed), {}
        with progress("Making queries", queries) as advance:
            for split, share in SHARES.items():
                splits[split] = generator.rows(split, max(1, round(share * queries)))
                advance(len(splits[split]))
    counts = {split: len(rows) for split, rows in splits.items()}
    if not all(counts.values()):
        raise InputError(
            "this knowledge base is too small or too sparse for queries in three splits. "
            "Add nodes, edges or node texts."
        )
    if sum(counts.values()) < queries - 2:
        log.warning("Only %d different queries could be made.", sum(counts.values()))
    for split, rows in splits.items():
        write_rows(folder / f"{split}.jsonl", rows)
    write_knowledge(folder, kb)
    write_config(
        folder,
        synthetic=True,
        **config.model_dump(
            include={"description", "embedding_model", "image_model", "candidates"}
        ),
    )
    return counts


def _without(kb: KnowledgeBase, field: str) -> KnowledgeBase:
    nodes = (kb.nodes[position] for position in range(len(kb.nodes)))
    kept = [replace(n, fields={k: v for k, v in n.fields.items() if k != field}) for n in nodes]
    return KnowledgeBase(kept, kb.edges(), kb.vectors_by_id(), candidates=kb.nodes.candidate_types)
