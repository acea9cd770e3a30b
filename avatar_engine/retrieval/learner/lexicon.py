"""Learning a task's lexicon from its training queries, by counting."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import log

import numpy as np

from avatar_engine.core import text
from avatar_engine.core.data import Array
from avatar_engine.core.example import Example
from avatar_engine.retrieval.components import Lexicon
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.parsing import english
from avatar_engine.retrieval.parsing.draft import Draft
from avatar_engine.retrieval.parsing.parser import Parser
from avatar_engine.retrieval.parsing.superlatives import Order
from avatar_engine.retrieval.program.constraints import breaches, negated, signed_values
from avatar_engine.retrieval.signals import WHOLE, Measure, Sense

_MAX_WORDS, _MAX_QUERIES, _MAX_SENSES = 3000, 2000, 24
_FRAME_SHARE, _FRAME_RATIO = 0.004, 3
_GUESSES_TRIED, _USEFUL_GUESSES, _WIDEST_GUESS = 300, 0.02, 1000
_MAX_MEASURES = 12
# A sense must be right for this share of its queries, and be unlikely by this many nats otherwise.
_RIGHT_SHARE, _SURPRISE = 0.6, 3.0
_RIGHT_SHARE_OF_ANY_WORD, _SURPRISE_OF_ANY_WORD, _FEWEST_OF_ANY_WORD = 0.85, 8.0, 3


def learn_lexicon(kb: KnowledgeBase, train: Sequence[Example]) -> Lexicon:
    counts = Counter(word for e in train for word in set(text.words(e.text)) if word.isalpha())
    repeated = sorted((w, n) for w, n in counts.items() if n > 1)
    lexicon = Lexicon(words=tuple(sorted(repeated, key=lambda pair: -pair[1])[:_MAX_WORDS]))
    train, parser = train[:_MAX_QUERIES], Parser(kb, lexicon, None)
    drafts = [parser.draft(example.text)[0] for example in train]
    answers = [np.array([*map(kb.nodes.position, e.answer_ids)]) for e in train]
    limits = tuple(_limit_senses(parser, drafts, answers))
    if limits:
        parser = Parser(kb, lexicon.model_copy(update={"senses": limits}), None)
        drafts = [parser.draft(example.text)[0] for example in train]
    senses = (*limits, *_superlative_senses(parser, drafts, answers))
    lexicon = lexicon.model_copy(update={"frames": _frames(kb, drafts, answers), "senses": senses})
    guessing = lexicon.model_copy(update={"by_meaning": True})
    if kb.vectors and kb.edge_count and _guesses_help(Parser(kb, guessing, None), train):
        return guessing
    return lexicon


def _frames(
    kb: KnowledgeBase, drafts: Sequence[Draft], answers: Sequence[Array]
) -> tuple[str, ...]:
    """The stems that are common outside names, and that either are much rarer among the nodes, or
    often stand alone and are not in the answer."""
    spelled = {text.stem(word): word for draft in drafts for word in draft.unnamed}
    counts = Counter(stem for draft in drafts for stem in set(map(text.stem, draft.unnamed)))
    lone = Counter[str]()
    for draft, gold in zip(drafts, answers, strict=True):
        held = set(text.terms(kb.nodes.column(WHOLE)[gold[0]]))
        lone.update({stem: -2 if stem in held else 1 for stem in map(text.stem, draft.lone_words)})
    fewest, size = max(3, _FRAME_SHARE * len(drafts)), len(kb.nodes)
    return tuple(
        stem
        for stem, count in sorted(counts.items())
        if count >= fewest
        if lone[stem] >= fewest
        or count / len(drafts) > _FRAME_RATIO * kb.index().count(spelled[stem]) / size
    )


def _guesses_help(parser: Parser, train: Sequence[Example]) -> bool:
    """Whether entities found by meaning are often next to the answer, or are all that is asked.

    Where one is the answer to a longer query, a match by vectors finds it for less work.
    """
    kb, train, helped = parser.kb, train[:_GUESSES_TRIED], 0
    for example, parsed in zip(train, parser([e.text for e in train]), strict=True):
        guessed = [m.nodes[0] for m in parsed.mentions if m.is_by_meaning]
        narrow = [node for node in guessed if kb.graph.degree[node] <= _WIDEST_GUESS]
        reached = {n for node in narrow for n in kb.graph.around(node)[1].tolist()}
        reached |= parsed.closest.keys() & guessed
        helped += not reached.isdisjoint(map(kb.nodes.position, example.answer_ids))
    return helped >= _USEFUL_GUESSES * len(train)


@dataclass
class _Support:
    """Where a sense would apply; and where it is right, how unlikely that is by chance, in nats."""

    tried: set[object] = field(default_factory=set)
    right: dict[object, float] = field(default_factory=dict)


def _best_senses(support: dict[Sense, _Support], marked: set[str]) -> Iterator[Sense]:
    """Each explains what the earlier ones do not. A word that is not `marked` as a superlative
    could be any word, so it needs more support."""
    explained: set[object] = set()
    for _ in range(_MAX_SENSES):
        worth = {}
        for sense, found in support.items():
            right = {place: nats for place, nats in found.right.items() if place not in explained}
            share, surprise = len(right) / max(1, len(found.tried - explained)), sum(right.values())
            if sense.word in marked:
                is_sound = share >= _RIGHT_SHARE and surprise >= _SURPRISE and len(right) > 1
            else:
                is_sound = share >= _RIGHT_SHARE_OF_ANY_WORD and surprise >= _SURPRISE_OF_ANY_WORD
                is_sound &= len(right) >= _FEWEST_OF_ANY_WORD
            if is_sound:
                worth[sense] = surprise * share
        if not worth:
            return
        yield (best := max(worth, key=worth.__getitem__))
        explained |= support.pop(best).tried


def _limit_senses(
    parser: Parser, drafts: Sequence[Draft], answers: Sequence[Array]
) -> Iterator[Sense]:
    """For the numbers that limit nothing known: the words beside them, where the answers agree."""
    schema, nodes = parser.schema, parser.kb.nodes
    support: dict[Sense, _Support] = defaultdict(_Support)
    measures = [Measure(field=name) for name in schema.measures.fields][:_MAX_MEASURES]
    for number, (draft, gold) in enumerate(zip(drafts, answers, strict=True)):
        for bound, measure in ((bound, m) for bound in draft.bounds for m in measures):
            values = schema.measures.values(measure)
            peers = values[(nodes.types == nodes.types[gold[0]]) & np.isfinite(values)]
            is_sided = bound.floor is not None or len(bound.numbers) == 2
            for high in [None] if is_sided else [True, False]:
                limit = bound.on(schema, measure, bound.floor if high is None else high)
                is_right = limit is not None and limit.holds(values[gold]).all()
                for word in (
                    w for w in dict.fromkeys(bound.words) if w and w not in text.STOP_WORDS
                ):
                    found = support[Sense(role="limit", word=word, measure=measure, high=high)]
                    found.tried.add((number, bound.start))
                    if limit and is_right:
                        found.right[number, bound.start] = -log(limit.holds(peers).mean())
    return _best_senses(support, set())


def _superlative_senses(
    parser: Parser, drafts: Sequence[Draft], answers: Sequence[Array]
) -> Iterator[Sense]:
    """For the words that come where an answer is at one end of a scale, among its like."""
    kb, support, marked = parser.kb, defaultdict[Sense, _Support](_Support), set[str]()
    fields = [Measure(field=name) for name in kb.measures.fields][:_MAX_MEASURES]
    for number, (draft, gold) in enumerate(zip(drafts, answers, strict=True)):
        kind = kb.nodes.type_names[kb.nodes.types[gold[0]]]
        phrases = [each for each in draft.superlatives if each.type in (None, kind)][:1]
        keys = [key for each in phrases for key in each.keys]
        marked.update(word for word, _ in keys)
        counts_things = any(not english.superlative(word) for word, _ in keys)
        measures = [*fields, *(_counts(kb, gold[0]) if counts_things else ())]
        if not draft.superlatives:
            keys = [
                (word, False) for word in dict.fromkeys(draft.unnamed) if _could_sort(parser, word)
            ]
        if not (keys and measures):
            continue
        [parsed] = parser([draft.text])
        barred = breaches(kb, [parsed]).sum(axis=0) < 0
        barred[negated(kb, parsed)] = True
        scopes = [scope[~barred[scope]] for scope in _scopes(kb, draft, gold[0])]
        is_known = any(_surprise(kb, o, gold, scopes) for each in phrases for o in each.orders[:1])
        for order in (Order(measure, high, kind) for measure in measures for high in (True, False)):
            surprise = _surprise(kb, order, gold, scopes)
            for word, is_opposite in keys:
                high, own = (
                    order.high != is_opposite,
                    kind if len(kb.nodes.type_names) > 1 else None,
                )
                sense = Sense(
                    role="superlative", word=word, measure=order.measure, high=high, type=own
                )
                support[sense].tried.add(number)
                if surprise:
                    support[sense].right[number] = 0 if is_known else surprise
    for sense in [each for each in support if _is_implausible(each)]:
        del support[sense]
    return _best_senses(support, marked)


def _could_sort(parser: Parser, word: str) -> bool:
    return word.isalpha() and not parser.schema.is_frame(word)


def _is_implausible(sense: Sense) -> bool:
    """The largest state may happen to have the lowest density, which is not what the word means."""
    adjective = english.superlative(sense.word)
    if adjective is None:
        return False
    is_backwards = adjective.scale in english.VAGUE and adjective.high != sense.high
    return is_backwards or bool(sense.measure.count and adjective.scale is english.HEIGHT)


def _counts(kb: KnowledgeBase, node: int) -> list[Measure]:
    labels = np.unique(kb.graph.around(node)[0]) if kb.edge_count else ()
    return [Measure(count=(kb.graph.hops[label],)) for label in labels][:_MAX_MEASURES]


def _scopes(kb: KnowledgeBase, draft: Draft, gold: int) -> Iterator[Array]:
    """The sets that the query may be choosing from: the answer's type, the neighbours of an entity
    that it names, and the nodes that hold all its words that the answer does."""
    yield np.flatnonzero(kb.nodes.types == kb.nodes.types[gold])
    named = (node for mention in draft.mentions for node in mention.nodes)
    for node in named if kb.edge_count else ():
        labels, others = kb.graph.around(node)
        yield from (others[labels == label] for label in labels[others == gold])
    own = set(text.terms(kb.nodes.column(WHOLE)[gold]))
    yield kb.index().holding(" ".join(word for word in draft.words if text.stem(word) in own))


def _surprise(kb: KnowledgeBase, order: Order, gold: Array, scopes: Sequence[Array]) -> float:
    """How unlikely it is that the answers come first in a scope; or 0 if they do not."""
    own, nats = signed_values(kb, order, gold), 0.0
    if not (own == own[0]).all():
        return nats
    for values in (signed_values(kb, order, scope) for scope in scopes):
        if len(values := values[np.isfinite(values)]) and values.max() == own[0]:
            nats = max(nats, -log(np.mean(values == own[0])))
    return nats
