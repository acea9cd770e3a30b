"""Entities that a query names in part or in other words, with several candidates for each."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from avatar_engine.core.data import Array
from avatar_engine.core.metrics import top
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.knowledge.linking import MAX_NAMESAKES, Mention
from avatar_engine.retrieval.parsing import english

_LONGEST_RUN = 8
_MOST_BEARERS = 300
_LEAST_COVERED = 0.25
_BY_MEANING = 5
_UNRELATED, _AS_CLOSE = 0.45, 0.15  # cosines: the least, and how far below the best

Span = tuple[int, int]


def runs(words: Sequence[str], is_frame: Callable[[str], bool]) -> Iterator[Span]:
    """The stretches of words that could name something. A blank word is in none."""
    start = end = 0
    for place, word in enumerate([*words, ""]):
        if word and not is_frame(word):
            start, end = start if end > start else place, place + 1
        elif word not in english.LINKS and end > start:
            yield start, end
            start = end


def could_name(span: Span) -> bool:
    return span[1] - span[0] <= _LONGEST_RUN


def by_words(kb: KnowledgeBase, span: Span, phrase: str) -> Mention | None:
    """The nodes whose names hold all its words, as "Marfan syndrome" does for "Marfan"."""
    index = kb.index("name")
    if not 0 < len(bearers := index.holding(phrase)) <= _MOST_BEARERS:
        return None
    covered = index.document_share([phrase], bearers)[0]
    best = top(covered + 0.05 * kb.graph.prominence[bearers], MAX_NAMESAKES)
    if not len(best := best[covered[best] >= _LEAST_COVERED]):
        return None
    return _mention(span, bearers[best], (1 + covered[best]) / 2, kb.index().rarity(phrase))


def by_meaning(
    kb: KnowledgeBase, spans: Sequence[Span], phrases: Sequence[str]
) -> Iterator[Mention | None]:
    """For each phrase, the nodes that are closest to it in meaning."""
    assert kb.vectors is not None
    found = kb.vectors.of_nodes().nearest(kb.vectors.of_texts(phrases), _BY_MEANING)
    for span, nodes, cosines in zip(spans, *found, strict=True):
        close = cosines >= max(_UNRELATED, cosines.max() - _AS_CLOSE)
        mention = _mention(span, nodes[close], cosines[close], 1.0)
        yield replace(mention, is_by_meaning=True) if close.any() else None


def _mention(span: Span, nodes: Array, closeness: Array, strength: float) -> Mention:
    rounded = np.round(closeness.astype(float), 3)
    return Mention(*span, tuple(nodes.tolist()), strength, tuple(rounded.tolist()))
