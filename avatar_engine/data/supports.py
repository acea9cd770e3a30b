"""Finding passages to retrieve for examples that give only an answer in words."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from avatar_engine.core import text
from avatar_engine.core.data import Array
from avatar_engine.core.example import Example
from avatar_engine.core.metrics import top
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.signals import WHOLE

_CHECKED = 50
_LEADERS = 5
_SURE = 0.5


def with_supports(kb: KnowledgeBase, examples: Sequence[Example]) -> list[Example]:
    """The examples that have `answer_ids`, or for which some can be guessed."""
    found = (e if e.answer_ids else replace(e, answer_ids=_guess(kb, e)) for e in examples)
    return [example for example in found if example.answer_ids]


def _guess(kb: KnowledgeBase, example: Example) -> tuple[str, ...]:
    """The likeliest passage that holds the answer, and the node that the query most surely names.

    A passage is likelier if it matches the query, or has an edge to one of the best matches.
    """
    if not example.answer or not text.terms(example.answer):
        return ()
    index, documents = kb.index(), kb.nodes.column(WHOLE)
    scores = index.bm25([example.text])[0]
    scores /= max(scores.max(), 1e-9)
    leaders, lift = top(scores, _LEADERS), np.zeros_like(scores)
    for leader in leaders[::-1]:
        lift[kb.graph.around(int(leader))[1]] = scores[leader] / 2
    holders = index.holding(example.answer)
    sought = f" {text.key(example.answer)} "
    for node in holders[top((scores + lift)[holders], _CHECKED)] if len(holders) else ():
        if sought in f" {text.key(documents[node])} ":
            return tuple(kb.nodes.ids[p] for p in (node, *_named(kb, example, scores)))
    return ()


def _named(kb: KnowledgeBase, example: Example, scores: Array) -> list[int]:
    surest = max(kb.linker.link(example.text), key=lambda m: m.strength, default=None)
    if surest is None or surest.strength < _SURE:
        return []
    return [max(surest.nodes, key=lambda node: scores[node])]
