"""Entities that a query names in part or in other words, with several candidates for each.

Only routes need them: in a knowledge base without edges, the nodes' text is matched as it is.
"""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from avatar_engine.core import text
from avatar_engine.core.data import Array
from avatar_engine.core.metrics import top
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.knowledge.linking import Mention, singular
from avatar_engine.retrieval.parsing import english
from avatar_engine.retrieval.parsing.draft import (
    CERTAIN_MENTION,
    NAMED,
    Draft,
    Span,
    blank,
    covered,
)
from avatar_engine.retrieval.parsing.spelling import is_everyday

_MAX_GUESSES, _LONGEST_RUN = 3, 12
_MOST_BEARERS, _NEAREST, _CHECKED, _CANDIDATES = 500, 200, 24, 6
_LEAST_COVERED = 0.2  # the share of a name that a phrase must hold

# A node's closeness is about a cosine, plus something for sharing words and for having many edges.
_SHARED_WORDS = _COMMONNESS = 0.2
_UNRELATED, _WORTH_A_ROUTE, _CLOSE_ENOUGH = 0.42, 0.6, 0.75
_AS_CLOSE, _AS_CLOSE_AS_ITS_PARTS = 0.12, 0.03
_STEEPNESS = 4

Candidates = dict[int, float]
"""Nodes, each with its closeness to a phrase."""


def complete_names(draft: Draft) -> None:
    """In "Parkinson's disease", a word that elsewhere puts the question is part of a name."""
    named = {mention.end for mention in draft.mentions if mention.is_exact}
    for start, end in draft.find_runs(draft.in_runs):
        place = end + (draft.word(end) == "s")
        word = draft.word(place)
        is_noun = word and word not in english.FUNCTION_WORDS and draft.schema.is_frame(word)
        if is_noun and end not in named and _by_words(draft.kb, draft.written(start, place + 1)):
            draft.in_runs[place] = NAMED


def add_guesses(kb: KnowledgeBase, drafts: Sequence[Draft], by_meaning: bool) -> None:
    """By words where those are close enough. All the other phrases are embedded together."""
    waiting: list[tuple[Draft, Span, Candidates]] = []
    for draft in drafts:
        spans = list(islice(_unlinked(draft), _MAX_GUESSES))
        for span in spans:
            content = set(draft.words[slice(*span)]) - english.FUNCTION_WORDS
            is_telling = not all(map(is_everyday, content))
            found = _by_words(kb, draft.written(*span)) if is_telling else {}
            is_eponym = bool(found) and draft.word(span[1]) == "s"
            if not by_meaning or is_eponym or max(found.values(), default=0) >= _CLOSE_ENOUGH:
                _add(draft, span, found, is_by_meaning=False)
            elif is_telling or len(content) > 1 or draft.is_plain:
                waiting.append((draft, span, found))
        if by_meaning and (whole := _pair(draft, spans)):
            waiting.append((draft, whole, {}))
    phrases = [draft.written(*span) for draft, span, _ in waiting]
    for (draft, span, found), more in zip(waiting, _by_meaning(kb, phrases), strict=True):
        both = {node: max(close, found.get(node, 0)) for node, close in (found | more).items()}
        _add(draft, span, both, is_by_meaning=not found)


def closest(draft: Draft) -> dict[int, float]:
    """What a plain query may mean, from 1 down: its guess, or else the one name that it has."""
    for guess in draft.guesses[:1]:
        values = (1 - _STEEPNESS * (guess.closeness[0] - each) for each in guess.closeness)
        return dict(zip(guess.nodes, values, strict=True))
    named = (m for m in draft.mentions if m.is_exact and (m.start, m.end) in draft.runs)
    return {node: 1.0 for mention in named for node in mention.nodes}


def _unlinked(draft: Draft) -> Iterator[Span]:
    """The runs with a word that no name covers. A certain name splits all but a plain query."""
    words, exact = list(draft.in_runs), [each for each in draft.mentions if each.is_exact]
    for mention in () if draft.is_plain else exact:
        if mention.strength >= CERTAIN_MENTION:
            blank(words, mention.start, mention.end)
    named = covered((mention.start, mention.end) for mention in exact)
    for start, end in draft.find_runs(words) if draft.runs else ():
        left = {words[n] for n in range(start, end) if n not in named} - english.FUNCTION_WORDS
        if end - start <= _LONGEST_RUN and not all(word.isdecimal() for word in left):
            yield start, end


def _pair(draft: Draft, unlinked: Sequence[Span]) -> Span | None:
    """Two runs that are the whole query may be one thing, as "pins and needles" is."""
    if len(unlinked) != 2 or unlinked != draft.runs:
        return None
    (start, last), (first, end) = unlinked
    is_joined = {"and", "or"}.issuperset(draft.words[last:first])
    return (start, end) if is_joined and draft.has_only(english.AROUND_PLAIN, start, end) else None


def _add(draft: Draft, span: Span, candidates: Candidates, is_by_meaning: bool) -> None:
    best = max(candidates.values(), default=0)
    close = (node for node in candidates if candidates[node] >= max(_UNRELATED, best - _AS_CLOSE))
    if not (nodes := tuple(sorted(close, key=lambda node: -candidates[node])[:_CANDIDATES])):
        return
    closeness = tuple(min(1.0, candidates[node]) for node in nodes)
    guess = Mention(*span, nodes, 1.0, closeness, is_by_meaning=is_by_meaning)
    if len(draft.runs) == 2 and span == (draft.runs[0][0], draft.runs[1][1]):
        parts = [each.closeness[0] for each in draft.guesses]
        if len(parts) < 2 or best >= max(parts) - _AS_CLOSE_AS_ITS_PARTS:
            draft.guesses, draft.runs = [guess], [span]
    elif draft.is_plain or (
        best >= (_WORTH_A_ROUTE if len(draft.runs) > 1 else 0.5)
        and not any(mention.is_exact and nodes[0] in mention.nodes for mention in draft.mentions)
    ):
        draft.guesses.append(guess)


def _by_words(kb: KnowledgeBase, phrase: str) -> Candidates:
    """The nodes with a name that holds all its words, as "Marfan syndrome" does for "Marfan"."""
    index, (texts, owners) = kb.names_index, kb.nodes.all_names
    if not 0 < len(names := index.holding(phrase)) <= _MOST_BEARERS:
        return {}
    shares = index.document_share([phrase], names)[0]
    wanted = set(map(singular, set(text.words(phrase)) - text.STOP_WORDS))
    best = [n for n in top(shares, _CHECKED).tolist() if shares[n] >= _LEAST_COVERED]
    best = [n for n in best if wanted <= set(map(singular, text.words(texts[int(names[n])])))]
    return _candidates(kb, owners[names[best]], 0.5 + 0.4 * shares[best])


def _by_meaning(kb: KnowledgeBase, phrases: Sequence[str]) -> Iterator[Candidates]:
    if not phrases:
        return
    assert kb.vectors is not None
    found = kb.vectors.nearest_named(kb.vectors.of_texts(phrases), _NEAREST)
    for phrase, nodes, cosines in zip(phrases, *found, strict=True):
        shared = kb.index().whole_share([phrase], nodes)[0]
        yield _candidates(kb, nodes, cosines + _SHARED_WORDS * (shared - 0.5))


def _candidates(kb: KnowledgeBase, nodes: Array, closeness: Array) -> Candidates:
    """A node may come once for each of its names."""
    closeness = np.round(closeness + _COMMONNESS * kb.graph.prominence[nodes].astype(float), 3)
    best, found = top(closeness, _CHECKED), Candidates()
    for node, close in zip(nodes[best].tolist(), closeness[best].tolist(), strict=True):
        found.setdefault(node, close)
    return found


def warm(kb: KnowledgeBase, by_meaning: bool) -> None:
    kb.names_index.document_share(["a"])
    list(_by_meaning(kb, ["a"] if by_meaning else []))
