"""Putting a synthesized query's conditions into varied English."""

import random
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
_SHORT_FRAMES = ("Which {noun} {first}?", "Find {a_noun} that {first}.", "What {first}?")
_MENTIONS = (
    "has to do with {}",
    "involves {}",
    "is described in terms of {}",
    "mentions {}",
)
_CALLED = ("is also known as {}", "gets called {}", "goes by {} in plain words", "means {}")
_PREPOSITIONS = ("with", "to", "of", "in", "by", "on", "for", "at", "from")


class Writer:
    def __init__(self, wording: Wording, rng: random.Random) -> None:
        self._wording, self._rng = wording, rng

    def query(self, kind: str, conditions: Sequence[str]) -> str:
        first, *second = self._rng.sample(conditions, len(conditions))
        noun = self._noun(kind)
        frame = self._rng.choice(_FRAMES if second else _SHORT_FRAMES)
        return frame.format(noun=noun, a_noun=_a(noun), first=first, second="".join(second))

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
