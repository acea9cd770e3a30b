"""Signals in plain words."""

from collections.abc import Iterable
from typing import assert_never

from avatar_engine.retrieval import signals as s

_MATCHES = {
    "bm25": "whose {field} shares words with {part} (BM25)",
    "phrase": "whose {field} shares word pairs with {part}",
    "tokens": "whose {field} holds most words of {part}",
    "covered": "whose {field} is mostly made of words of {part}",
    "exact": "whose {field} appears word for word in {part}",
    "described": "whose {field} holds nearly every word of {part}",
    "letters": "whose {field} is spelled like {part}",
    "codes": "whose {field} has a model number or code of {part}",
    "learned": "that the learned encoder links to {part}",
    "vector": "whose {field} is close in meaning to {part}",
    "chunks": "with a passage close in meaning to {part}",
}
_PRIORS = {
    "degree": "nodes with many edges",
    "past_answers": "nodes that answered training queries",
    "similar_words": "the answers of training queries with similar words",
    "similar_meaning": "the answers of training queries with a similar meaning",
    "classifier": "the answer that the training queries point to, by their meaning and spelling",
}
_TRAITS = {
    "size": "routes that end in many nodes",
    "link": "routes from entities that the query surely names",
    "guess": "routes from entities that the query names only in part, or in other words",
    "fragment": "routes from a name that is only a part of a longer phrase",
    "inverse": "routes that follow relations backwards",
    "name_words": "routes whose relations' names appear in the query",
    "name_cue": "following relations in the order that the query names them",
    "ending_cue": "following a relation where the query spells out the end of its name",
    "meaning_cue": "following a relation where the query has a word close to its name",
    "foreign_cue": "taking a relation from words that stand nearer another entity",
    "later_cue": "taking a relation from words that come after the entity",
    "distant_cue": "taking a relation from words far from the entity",
}
_CONDITIONS = {
    "says": 'when the query says "{}", ',
    "opens": 'when "{}" comes early in the query, ',
    "names": "when the query names an entity of type {}, ",
    "asks": "when the query asks for type {}, ",
    "is": "when the query is only a name or a description, ",
    "has": "when the query has an image, ",
}
_QUERY_PARTS = {
    "text": "the query",
    "phrases": "each phrase of the query",
    "image": "the query's image",
}
_NODE_PARTS = {
    "image": "whose image shows {}",
    "regions": "whose image has a region that shows {}",
    "text": "whose text describes the same scene as {}",
}
_BANKS = {"texts": "nodes' texts", "queries": "training queries"}


def route(hops: Iterable[s.Hop]) -> str:
    """Hops as people and models read them, such as `written_by` → inverse `born_in`."""
    return " → ".join(
        ("inverse " if hop.inverse else "")
        + f"`{hop.relation}`"
        + (f" ({hop.to})" if hop.to else "")
        for hop in hops
    )


def rule(signal: s.Signal) -> str:
    """A signal as the sentence that stands for it in the playbook."""
    condition = _CONDITIONS[signal.when.test].format(signal.when.value) if signal.when else ""
    text = condition + _action(signal.recipe, signal.always_explores or signal.weight >= 0)
    return text[0].upper() + text[1:]


def measure(of: s.Measure) -> str:
    return of.field or "number of " + " or ".join(route([hop]) for hop in of.count)


def sense(of: s.Sense) -> str:
    if of.role == "superlative":
        end, nodes = "highest" if of.high else "lowest", of.type or "node"
        return f'Read "{of.word}" as the {nodes} with the {end} {measure(of.measure)}'
    side = {None: "a limit on", True: "the least", False: "the most"}[of.high]
    return f'Read a number beside "{of.word}" as {side} {measure(of.measure)}'


def _matching(match: s.Match) -> str:
    if match.field == s.NEIGHBOURS:
        return "nodes whose neighbours are close in meaning to the query"
    return "nodes " + _MATCHES[match.method].format(
        field="content" if match.field == s.WHOLE else match.field,
        part="the query" if match.part == "query" else "the query without the names in it",
    )


def _showing(match: s.ImageMatch) -> str:
    if match.query == "learned":
        return "nodes that the learned image encoder links to the query"
    wording = _NODE_PARTS[match.node]
    if match.query == "image":
        wording = wording.replace("shows", "looks like").replace(" the same scene as", "")
    return "nodes " + wording.format(_QUERY_PARTS[match.query])


def _action(recipe: s.Recipe, positive: bool) -> str:
    prefer, follow = ("prefer", "follow") if positive else ("avoid", "do not follow")
    match recipe:
        case s.Match():
            return f"{prefer} {_matching(recipe)}"
        case s.ImageMatch():
            return f"{prefer} {_showing(recipe)}"
        case s.Distinct():
            return f"{prefer} images that few other {_BANKS[recipe.among]} would fit"
        case s.Spread():
            return f"{follow} {route(recipe.hops)} from {_matching(recipe.source)}"
        case s.OfType(type=None):
            return f"{prefer} nodes of the type that the query names first"
        case s.OfType():
            return f"{prefer} nodes of type {recipe.type}"
        case s.AnswerType():
            return f"{prefer} nodes of the type that such wording asks for"
        case s.Alone():
            return f"{prefer} a node whose name is all that the query says"
        case s.Closest():
            return f"{prefer} the node with the closest name, if the query is only a description"
        case s.Limits():
            return f'{prefer} nodes within the query\'s limits, such as "under 50"'
        case s.Negated():
            return f'{prefer} what the query rules out with a word such as "not" or "without"'
        case s.Superlative():
            return 'sort the best matches by the query\'s superlative, such as "smallest"'
        case s.Named():
            return f"{prefer} the entities that the query names"
        case s.Amount():
            return f"prefer nodes with a {'high' if positive else 'low'} {recipe.field}"
        case s.Prior():
            return f"{prefer} {_PRIORS[recipe.of]}"
        case s.Code():
            return f"{prefer} what this code scores highly: {recipe.summary}"
        case s.Rerank():
            return f"{prefer} the shortlisted nodes that the cross-encoder finds relevant"
        case s.Path():
            return f"{follow} {route(recipe.hops)} from each named {recipe.start or 'entity'}"
        case s.Walk():
            hops = "hop" if recipe.length == 1 else "hops"
            if not positive:
                return f"avoid routes of {recipe.length} {hops}"
            return f"explore {recipe.length} {hops} out from each named entity"
        case s.Cue():
            return f'when the query says "{recipe.word}", follow {route([recipe.hop])}'
        case s.Via():
            verb = {"first": "start with", "last": "end with", "any": "take"}[recipe.at]
            return f"{prefer} routes that {verb} {route([recipe.hop])}"
        case s.Trait():
            direction = ", backwards" if recipe.backwards else ""
            return f"{prefer} {_TRAITS[recipe.of]}{direction}"
    assert_never(recipe)
