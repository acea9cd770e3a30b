"""The words for a knowledge base's types, relations and numeric fields."""

from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache

import numpy as np

from avatar_engine.core import text
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.knowledge.units import unit_of
from avatar_engine.retrieval.parsing import english
from avatar_engine.retrieval.signals import Measure

COUNT_WORDS = frozenset(["number", "num", "count", "total", "amount", "average", "avg", "n", "of"])
_NOT_COUNTED = english.FUNCTION_WORDS | COUNT_WORDS
_SAME_ROOT = 5


class Schema:
    """Its methods take words in lower case. `frames` are those of a lexicon."""

    def __init__(self, kb: KnowledgeBase, frames: Iterable[str]) -> None:
        self.kb, self.measures = kb, kb.measures
        types = kb.nodes.type_names if len(kb.nodes.type_names) > 1 else ()
        self._types, self._relations = _by_stem(types), _by_stem(kb.relations)
        self._frames = frozenset([*frames, *self._types, *self._relations])
        self.extent = lru_cache(maxsize=1024)(self._extent)
        self.fields = lru_cache(maxsize=4096)(self._fields)

    @cached_property
    def _field_words(self) -> dict[str, list[str]]:
        return {name: _naming_words(name) for name in self.measures.fields}

    def is_frame(self, word: str) -> bool:
        """Whether it helps to put a question, and so names nothing."""
        return word in english.FUNCTION_WORDS or text.stem(word) in self._frames

    def is_word(self, word: str) -> bool:
        """Whether it names a type or a relation."""
        return bool(self.types(word)) or text.stem(word) in self._relations

    def types(self, word: str) -> Sequence[str]:
        return self._types.get(text.stem(word), ())

    def _fields(self, word: str) -> tuple[str, ...]:
        """The numeric fields that it names, those with the shortest names first."""
        found = (f for f, own in self._field_words.items() if any(_alike(word, w) for w in own))
        return tuple(sorted(found, key=lambda field: len(self._field_words[field])))

    def best_field(self, words: Sequence[str]) -> str | None:
        """The one that most of the words name. Of two, the later is the head of the phrase."""
        named = [field for word in reversed(words) for field in self.fields(word)]
        return max(named, key=named.count, default=None)

    def fields_called(self, nouns: str) -> list[str]:
        """By the order of the nouns."""
        stems = {field: set(text.stems(text.spoken(field))) for field in self._field_words}
        return [field for noun in text.stems(nouns) for field in stems if noun in stems[field]]

    def on_scale(self, adjective: english.Adjective) -> list[tuple[str, bool]]:
        """The fields that it can be said of, likeliest first, and whether it means much of each."""
        scale, high = adjective
        found = [(field, high) for field in self.fields_called(scale.nouns)]
        found += [(field, not high) for field in self.fields_called(scale.opposites)]
        for field, numbers in self.measures.fields.items():
            if scale is english.AGE and numbers.are_dates:
                found.append((field, not high))
            elif (unit := self.measures.unit(field)) and unit.kind == scale.unit_kind:
                found.append((field, high))
        return found

    def sizes_of(self, kind: str) -> list[str]:
        """A type's numeric fields, but for prices, ages and ratings, which are not called big."""
        others = {
            field
            for word in ("dear", "old", "good")
            for field, _ in self.on_scale(english.ADJECTIVES[word])
        }
        fields = (field for field in self.measures.fields if field not in others)
        return [field for field in fields if kind in self.measures.types(Measure(field=field))]

    def _extent(self, field: str) -> tuple[float, float]:
        values = self.measures.fields[field].values
        return float(np.nanmin(values)), float(np.nanmax(values))

    def count(self, words: Sequence[str], query: Sequence[str]) -> Measure | None:
        """The edges that a phrase such as "bordering states" counts, if it begins as one does.

        A relation that the rest of the `query` names narrows it down.
        """
        words = [word for word in words if word not in _NOT_COUNTED][:2]
        if not (self.kb.edge_count and words and self.is_word(words[0])):
            return None
        hops = self.kb.graph.hops
        if types := [kind for word in words for kind in self.types(word)]:
            hops = [hop for hop in hops if hop.to == types[0]]
        for place in (words, query):
            named = {name for word in place for name in self._relations.get(text.stem(word), ())}
            if narrowed := [hop for hop in hops if hop.relation in named]:
                hops = narrowed
                break
        is_passive = words[0].endswith("ed") and not any(h.relation.endswith("by") for h in hops)
        turned = {hop.relation for hop in hops if hop.inverse == is_passive}
        hops = [hop for hop in hops if hop.inverse == is_passive or hop.relation not in turned]
        return Measure(count=tuple(hops)) if hops else None


def _by_stem(names: Iterable[str]) -> dict[str, list[str]]:
    """A word that is a whole name stands for that first."""
    found: dict[str, list[str]] = {}
    for name in sorted(names, key=len):
        for word in text.spoken(name).split():
            if word not in english.FUNCTION_WORDS:
                found.setdefault(text.stem(word), []).append(name)
    return found


def _naming_words(field: str) -> list[str]:
    words = [w for w in text.spoken(field).split() if w not in english.FUNCTION_WORDS]
    return [w for w in words if w not in COUNT_WORDS and not unit_of(w)] or words


def _alike(word: str, other: str) -> bool:
    """As "populous" and "population" are, or "weighs" and "weight"."""
    is_long = len(word) >= _SAME_ROOT and word not in english.ADJECTIVES
    is_root = is_long and word[:_SAME_ROOT] == other[:_SAME_ROOT]
    return is_root or text.stem(word) == text.stem(other)
