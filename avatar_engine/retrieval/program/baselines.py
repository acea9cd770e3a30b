"""The untuned programs that an optimized one starts from and is measured against."""

from avatar_engine.core.policy import Policy
from avatar_engine.retrieval.components import policy_for
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.signals import Match, Signal


def baselines(kb: KnowledgeBase) -> dict[str, Policy]:
    bm25, vector, chunks = (Signal(recipe=Match(method=m)) for m in ("bm25", "vector", "chunks"))
    programs = {"bm25": [bm25]}
    if kb.vectors is not None and kb.nodes.is_large:  # passages would have to be embedded
        programs |= {"vector": [vector], "fusion": [bm25, vector]}
    elif kb.vectors is not None:
        programs |= {"vector": [vector], "multi-vector": [chunks], "fusion": [bm25, vector, chunks]}
    return {name: policy_for(program) for name, program in programs.items()}
