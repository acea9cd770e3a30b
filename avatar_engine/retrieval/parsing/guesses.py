"""Entities that a query names in part or in other words, with several candidates for each."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from avatar_engine.core import text
from avatar_engine.core.data import Array
from avatar_engine.core.metrics import top
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.knowledge.linking import Mention, singular
from avatar_engine.retrieval.parsing import english

_LONGEST_RUN = 12
_MOST_BEARERS, _NEAREST, _CHECKED, _CANDIDATES = 500, 200, 24, 6
_LEAST_COVERED, WELL_COVERED = 0.2, 0.75
_UNRELATED, _AS_CLOSE = 0.5, 0.12  # the least closeness, and how far below the best
_SHARED_WORDS = 0.2
_COMMONNESS = 0.2  # people more often mean an entity that has many edges

Span = tuple[int, int]
Candidates = dict[int, float]
"""Nodes, each with its closeness to a phrase."""


def runs(words: Sequence[str], is_frame: Callable[[str], bool]) -> Iterator[Span]:
    """The stretches of words that could name or describe one thing. A blank word is in none."""
    start = 0
    for end, word in enumerate([*words, ""]):
        if (
            not word
            or word in english.JOINS
            or (word not in english.FUNCTION_WORDS and is_frame(word))
        ):
            kept = [n for n in range(start, end) if words[n] not in english.FILLERS]
            if any(words[n] not in english.FUNCTION_WORDS for n in kept):
                yield kept[0], kept[-1] + 1
            start = end + 1


def could_name(span: Span) -> bool:
    return span[1] - span[0] <= _LONGEST_RUN


def by_words(kb: KnowledgeBase, phrase: str) -> Candidates:
    """The nodes with a name that holds all its words, as "Marfan syndrome" does for "Marfan"."""
    index = kb.names_index
    if not 0 < len(names := index.holding(phrase)) <= _MOST_BEARERS:
        return {}
    covered = index.document_share([phrase], names)[0]
    (texts, owners), wanted = (
        kb.nodes.all_names,
        set(map(singular, set(text.words(phrase)) - text.STOP_WORDS)),
    )
    best = [n for n in top(covered, _CHECKED).tolist() if covered[n] >= _LEAST_COVERED]
    best = [n for n in best if wanted <= set(map(singular, text.words(texts[int(names[n])])))]
    return _closest(kb, owners[names[best]], 0.5 + 0.4 * covered[best])


def by_meaning(kb: KnowledgeBase, phrases: Sequence[str]) -> Iterator[Candidates]:
    assert kb.vectors is not None
    found = kb.vectors.nearest_named(kb.vectors.of_texts(phrases), _NEAREST)
    for phrase, nodes, cosines in zip(phrases, *found, strict=True):
        shared = kb.index().whole_share([phrase], nodes)[0]
        yield _closest(kb, nodes, cosines + _SHARED_WORDS * (shared - 0.5))


def guess(span: Span, candidates: Candidates, is_by_meaning: bool) -> Mention | None:
    least = max(_UNRELATED, max(candidates.values(), default=0) - _AS_CLOSE)
    best = sorted((n for n in candidates if candidates[n] >= least), key=lambda n: -candidates[n])
    nodes = tuple(best[:_CANDIDATES])
    closeness = tuple(min(1.0, candidates[node]) for node in nodes)
    return Mention(*span, nodes, 1.0, closeness, is_by_meaning=is_by_meaning) if nodes else None


def _closest(kb: KnowledgeBase, nodes: Array, closeness: Array) -> Candidates:
    closeness = np.round(closeness + _COMMONNESS * kb.graph.prominence[nodes].astype(float), 3)
    best = top(closeness, _CHECKED)[::-1]  # of a node's names, the closest comes last and stays
    return dict(
        reversed(dict(zip(nodes[best].tolist(), closeness[best].tolist(), strict=True)).items())
    )
