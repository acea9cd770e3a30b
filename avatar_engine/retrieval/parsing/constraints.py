"""Marking a query's limits, superlatives and negations among its names."""

from collections.abc import Sequence
from itertools import islice, pairwise

import numpy as np

from avatar_engine.retrieval.knowledge.linking import MAX_NAMESAKES, Mention
from avatar_engine.retrieval.parsing import english, limits
from avatar_engine.retrieval.parsing.draft import Draft, Span, blank
from avatar_engine.retrieval.parsing.superlatives import Superlative, find_superlatives
from avatar_engine.retrieval.signals import Sense

_MAX_NEGATIONS = 8
_NO_THINGS = english.FUNCTION_WORDS | english.NEGATIONS


def mark_limits(draft: Draft, senses: Sequence[Sense]) -> None:
    schema = draft.schema
    has_fields = bool(schema.measures.fields)
    for bound in limits.find_bounds(draft.text) if has_fields or draft.kb.edge_count else ():
        could_count = bound.floor is not None or len(bound.numbers) == 2
        if not ((has_fields or could_count) and all(draft.free[slice(*_words_of(draft, bound))])):
            continue
        if limit := limits.resolve(schema, senses, bound, draft.words):
            _add_limit(draft, limit, bound)
        else:
            draft.bounds.append(bound)
    for mention in draft.mentions if "than" in draft.words else ():
        compared = limits.compared_with(draft.text, *draft.characters(mention.start, mention.end))
        if compared and (limit := limits.by_entity(schema, compared, mention.nodes, draft.words)):
            _add_limit(draft, limit, compared)


def _add_limit(draft: Draft, limit: limits.Limit, bound: limits.Bound) -> None:
    start, end = _words_of(draft, bound)
    draft.limits.append(limit)
    draft.cuts.append((bound.start, bound.end))
    blank(draft.free, start, end)
    blank(draft.in_runs, start, end)
    draft.mentions = [mention for mention in draft.mentions if not start <= mention.start < end]


def _words_of(draft: Draft, bound: limits.Bound) -> Span:
    inside = [n for n, (a, b) in enumerate(draft.places) if a < bound.end and b > bound.start]
    return inside[0], inside[-1] + 1


def mark_superlatives(draft: Draft, senses: Sequence[Sense]) -> None:
    """One that follows what is asked for names an entity: the capital of [the largest state]."""
    schema, beside_names = draft.schema, {mention.end for mention in draft.mentions}
    draft.superlatives = find_superlatives(schema, senses, draft.free, beside_names)
    for phrase in (each for each in draft.superlatives if each.orders):
        for place in range(phrase.start, phrase.end):
            if english.superlative(draft.in_runs[place]):
                draft.in_runs[place] = ""
        earlier = draft.free[: phrase.start]
        is_inner = any(map(schema.is_word, earlier)) and not schema.is_word(earlier[-1])
        has_name = any(phrase.start <= mention.start < phrase.end for mention in draft.mentions)
        if is_inner and not has_name and (nodes := _first_of_all(draft, phrase)):
            draft.mentions.append(Mention(phrase.start, phrase.end, nodes, 1.0))
            blank(draft.free, phrase.start, phrase.end)


def _first_of_all(draft: Draft, phrase: Superlative) -> tuple[int, ...]:
    measure, high, _ = phrase.orders[0]
    values = draft.schema.measures.values(measure) * (1 if high else -1)
    values = np.where(draft.kb.nodes.of_type(phrase.type or ""), values, np.nan)
    return tuple(np.flatnonzero(values == np.fmax.reduce(values))[:MAX_NAMESAKES].tolist())


def mark_negations(draft: Draft) -> None:
    """A negation takes in the name or the run that follows, and any joined to that by "or".

    Before a type or a relation, as in "with no rivers", it limits a count to 0.
    """
    words = draft.words
    negations = (place for place in range(1, len(words)) if _negates(draft, place))
    if not (places := list(islice(negations, _MAX_NEGATIONS))):
        return
    named = [(mention.start, mention.end) for mention in draft.mentions]
    things = named + [
        (start, end)
        for start, end in draft.find_runs(["" if w in _NO_THINGS else w for w in draft.in_runs])
        if draft.kb.nodes.has_images or draft.kb.index().count(words[start])
        if draft.word(end) != "by"
        if not any(start <= first < end for first, _ in named)
    ]
    for place in places:
        later = range(place + 1, len(words))
        end = next((n for n in later if words[n] in english.CLAUSE_STARTS), len(words))
        scope = sorted(span for span in things if place < span[0] < end)
        follows_a_thing = any(start < place for start, _ in things)
        if not scope and (count := draft.schema.count(words[place + 1 : end], words)):
            draft.limits.append(limits.Limit(count, high=0))
        elif scope and _excludes(draft, place, scope[0] in named, follows_a_thing):
            draft.negated.append(scope[0])
            draft.in_runs[place] = ""
            for (_, last), following in pairwise(scope):
                if {"or", "nor"}.isdisjoint(words[last : following[0]]):
                    break
                draft.negated.append(following)


def _negates(draft: Draft, place: int) -> bool:
    earlier, word = draft.free[place - 1 : place + 1]
    if word == "t":
        return draft.text[draft.places[place][0] - 1] in "'’" and earlier != "can"
    return word in english.NEGATIONS or (earlier, word) == ("other", "than")


def _excludes(draft: Draft, place: int, is_of_a_name: bool, follows_a_thing: bool) -> bool:
    """Whether a negation rules something out. In "no sense of smell" it describes something."""
    word, earlier = draft.words[place], draft.words[:place]
    follows_a_type = word != "no" and any(map(draft.schema.is_word, earlier))
    is_firm = word not in ("no", "not", "t", "never") or earlier[-1] in ("but", "and", "with")
    is_meant = is_firm or is_of_a_name or not draft.kb.edge_count
    return (follows_a_thing or follows_a_type) and is_meant
