"""Putting a query's conditions into varied English, with the slips that people make."""

import random
import re
from collections.abc import Sequence
from itertools import pairwise

from avatar_engine.core import text
from avatar_engine.data.config import Wording
from avatar_engine.retrieval.knowledge.nodes import DEFAULT_TYPE
from avatar_engine.retrieval.signals import Hop

_FRAMES = (
    "Which {noun} {first} and {second}?",
    "What {noun} {first}, and also {second}?",
    "Find {a_noun} that {first} and that {second}.",
    "I am looking for {a_noun} that {first}. It also {second}.",
    "Is there {a_noun} that {first} and {second}?",
    "Name {a_noun} which {first}; I know that it {second}.",
    "Can you tell me the {noun} that both {first} and {second}?",
)
_SHORT_FRAMES = (
    "Which {noun} {first}?",
    "Find {a_noun} that {first}.",
    "What {first}?",
    "{noun} that {first}",
)
_TERSE_FRAMES = (
    "{first} {noun}",
    "{first} {nouns}",
    "{first}'s {nouns}",
    "What is {first}'s {noun}?",
    "{nouns} of {first}",
    "What are the {nouns} of {first}?",
    "{noun} for {first}",
    "What is the {noun} behind {first}?",
    "{nouns} with {first}",
    "Which {nouns} have {first}?",
    "{nouns} related to {first}",
    "List {nouns} associated with {first}",
    "What {nouns} are linked to {first}?",
)
_TERSE_PAIRS = (
    "{noun} with {first} and {second}",
    "Which {nouns} have both {first} and {second}?",
    "{first} {noun} with {second}",
    "{noun} related to {first} that has {second}",
    "{first} and {second}",
    "{first}, {second}",
    "What has {first} along with {second}?",
    "someone I know has {first} and {second}",
    "{first} with {second}",
)
_BY_NOUN = (
    "{nouns} of {first}",
    "{first} {nouns}",
    "What {nouns} of {first} are there?",
    "What are the {nouns} of {first}?",
)
_BY_VERB = (
    "What does {first} {verb}?",
    "What can {first} {verb}?",
    "I have {first}, what can it {verb}?",
)
_EXCLUSIONS = (
    "{noun} with {first} but no {second}",
    "{nouns} with {first} without {second}",
    "Which {noun} has {first} but not {second}?",
)
_LOOKUPS = (
    *["{first}"] * 6,
    "What is {first}?",
    "Tell me about {first}",
    "What does {first} mean?",
)
_WORD_FOR = (
    "What is the term for {first}?",
    "word for {first}",
    "proper name for {first}",
    "I have {first}",
)
_ASIDES = ("Quick question: {}", "Please help, {}", "I was wondering: {}", "{} Thanks!")
_TYPO, _ASIDE, _CARELESS = 0.1, 0.05, 0.35
_MENTIONS = (
    "has to do with {}",
    "involves {}",
    "is described in terms of {}",
    "mentions {}",
)
_CALLED = ("is also known as {}", "gets called {}", "goes by {} in plain words", "means {}")
_PREPOSITIONS = ("with", "to", "of", "in", "by", "on", "for", "at", "from")


class QueryWriter:
    """Puts a query's conditions into varied English."""

    def __init__(self, wording: Wording, rng: random.Random) -> None:
        self._wording, self._rng = wording, rng

    def query(self, kind: str, conditions: Sequence[str]) -> str:
        shuffled = self._rng.sample(conditions, len(conditions))
        return self._framed(_FRAMES if conditions[1:] else _SHORT_FRAMES, kind, shuffled)

    def terse(self, kind: str, names: Sequence[str]) -> str:
        """It names no relation, since the types leave only one."""
        return self._framed(_TERSE_PAIRS if names[1:] else _TERSE_FRAMES, kind, names)

    def by_relation(self, anchor: str, hop: Hop) -> str | None:
        """A question from the relation's own words: "types of X", or "What does X cause?"."""
        if noun := re.fullmatch(r"is (?:an?|the) ([\w ]+) of \{\}", self._relation(hop)):
            return self._rng.choice(_BY_NOUN).format(first=anchor, nouns=_plural(noun[1]))
        back = self._relation(hop.model_copy(update={"inverse": not hop.inverse}))
        if (verb := re.fullmatch(r"(\w{3,}[^s])s((?: \w+)*) \{\}", back)) and verb[1] != "doe":
            return self._rng.choice(_BY_VERB).format(first=anchor, verb=verb[1] + verb[2])
        return None

    def introduced(self, name: str, kind: str) -> str:
        """Now and then a one-word name comes with a word for its type, or a name gets an 's."""
        words, luck = name.split(), self._rng.random()
        if len(words) == 1 and name.isupper() and luck < 0.4:
            return self._rng.choice(("the {} {}", "{} {}", "a {} {}")).format(
                name, self._noun(kind)
            )
        is_eponym = (
            len(words) == 2 and words[0].istitle() and words[1] in self._wording.types.get(kind, ())
        )
        return "'s ".join(words) if is_eponym and luck < 0.3 else name

    def excluding(self, kind: str, wanted: str, unwanted: str) -> str:
        return self._framed(_EXCLUSIONS, kind, [wanted, unwanted])

    def lookup(self, kind: str, words: str, is_name: bool) -> str:
        return self._framed(_LOOKUPS if is_name else _LOOKUPS + _WORD_FOR, kind, [words])

    def as_typed(self, query: str) -> str:
        rng = self._rng
        query = with_typo(query, rng) if rng.random() < _TYPO else query
        query = rng.choice(_ASIDES).format(query) if rng.random() < _ASIDE else query
        return query.lower().rstrip("?.") if rng.random() < _CARELESS else query

    def limited(self, field: str, low: str | None, high: str | None) -> str:
        if low and high:
            side = f"between {low} and {high}"
        else:
            words = ("over", "above", "of more than") if low else ("under", "below", "of less than")
            side = f"{self._rng.choice(words)} {low or high}"
        return f"has {_a(text.spoken(field))} {side}"

    def extreme(self, field: str, high: bool) -> str:
        end = self._rng.choice(("highest", "greatest") if high else ("lowest", "smallest"))
        return f"has the {end} {text.spoken(field)}"

    def _framed(self, frames: Sequence[str], kind: str, parts: Sequence[str]) -> str:
        noun, (first, *second) = self._noun(kind), parts
        nouns = {"noun": noun, "a_noun": _a(noun), "nouns": _plural(noun)}
        return self._rng.choice(frames).format(first=first, second="".join(second), **nouns)

    def related(self, anchor: str, hops: Sequence[Hop]) -> str:
        """What is true of a node that these hops lead to from the anchor."""
        phrase = self._relation(hops[0]).replace("{}", anchor)
        for passed, hop in pairwise(hops):
            between = f"{_a(self._noun(passed.to or DEFAULT_TYPE))} that {phrase}"
            phrase = self._relation(hop).replace("{}", between)
        return phrase

    def mentions(self, phrase: str) -> str:
        return self._rng.choice(_MENTIONS).format(phrase)

    def called(self, synonym: str) -> str:
        return self._rng.choice(_CALLED).format(synonym)

    def _noun(self, kind: str) -> str:
        plain = "entry" if kind == DEFAULT_TYPE else text.spoken(kind)
        return self._rng.choice(self._wording.types.get(kind) or [plain])

    def _relation(self, hop: Hop) -> str:
        # An inverse hop arrives at the edge's source, which is what the relation is said of.
        given = self._wording.relations if hop.inverse else self._wording.inverses
        name = text.spoken(hop.relation) or hop.relation
        first, last = name.split()[0], name.split()[-1]
        if first in ("has", "is") or first.endswith("ed") or last in _PREPOSITIONS:
            # "belongs to" and "acted in", but "is made by" and "is part of"
            active = first.endswith("s") or (first.endswith("ed") and last != "by")
            verb = name if active else f"is {name}"
            usual = [f"{verb} {{}}"] if hop.inverse else [f"is something that {{}} {verb}"]
        elif hop.inverse:
            usual = [f"has {{}} as its {name}", f"has the {name} {{}}"]
        else:
            usual = [f"is the {name} of {{}}", f"is listed as {{}}'s {name}"]
        return self._rng.choice(given.get(hop.relation) or usual)


def _a(noun: str) -> str:
    return f"{'an' if noun[:1] in 'aeiou' else 'a'} {noun}"


def _plural(noun: str) -> str:
    if re.search("[^aeiou]y$", noun):
        return f"{noun[:-1]}ies"
    return f"{noun}es" if noun.endswith(("s", "x", "ch", "sh")) else f"{noun}s"


def with_typo(query: str, rng: random.Random) -> str:
    """One letter of a word of four or more is dropped, doubled, replaced or swapped."""
    if not (words := list(re.finditer(r"[A-Za-z]{4,}", query))):
        return query
    word = rng.choices(words, [len(each[0]) for each in words])[0]
    at = rng.randrange(word.start() + 1, word.end() - 1)
    letter, following = query[at], query[at + 1]
    other = rng.choice("abcdefghijklmnopqrstuvwxyz".replace(letter.lower(), ""))
    slips = (following, letter + letter + following, other + following, following + letter)
    return query[:at] + rng.choice(slips) + query[at + 2 :]
