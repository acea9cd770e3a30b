"""Superlatives in a query, such as "cheapest", "the lowest density" or "the most authors"."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from avatar_engine.core import text
from avatar_engine.retrieval.parsing import english
from avatar_engine.retrieval.parsing.schema import COUNT_WORDS, Schema
from avatar_engine.retrieval.signals import Measure, Sense

_MAX_SUPERLATIVES = 4
_REACH = 3


class Order(NamedTuple):
    """Sort the nodes that have the measure, if they are of the `type`, from the top if `high`."""

    measure: Measure
    high: bool
    type: str | None


@dataclass(frozen=True, slots=True)
class Superlative:
    """Words `start` to `end`, which take in the noun that it is said of, if that names a `type`.

    `orders` are the ways to sort that it may ask for, likeliest first. Unless it is `explicit`
    about its measure, one of its `keys` may be learned to stand for one: a word, and whether the
    superlative asks for the opposite of what that word does.
    """

    start: int
    end: int
    type: str | None
    orders: tuple[Order, ...]
    keys: tuple[tuple[str, bool], ...] = ()
    explicit: bool = False


def find_superlatives(
    schema: Schema, senses: Sequence[Sense], words: Sequence[str], beside_names: set[int]
) -> list[Superlative]:
    """Words of names are blank. One `beside_names`, as in "the Nile river", is no subject."""
    senses = [sense for sense in senses if sense.role == "superlative"]
    learned, found = {text.stem(sense.word) for sense in senses}, list[Superlative]()
    done = 0
    for place, word in enumerate(words):
        adjective = english.superlative(word)
        if place < done or not word or len(found) == _MAX_SUPERLATIVES:
            continue
        if words[place - 1 : place] == ["at"] or not (adjective or text.stem(word) in learned):
            continue
        phrase = _Phrase(schema, senses, words, beside_names, place, adjective)
        found.append(phrase.explicit() or phrase.implied())
        done = phrase.end
    return found


class _Phrase:
    """One superlative and the words that follow it."""

    def __init__(
        self,
        schema: Schema,
        senses: Sequence[Sense],
        words: Sequence[str],
        beside_names: set[int],
        place: int,
        adjective: english.Adjective | None,
    ) -> None:
        self._schema, self._senses, self._words = schema, senses, words
        self._beside_names, self._place, self._adjective = beside_names, place, adjective
        self.end = place + 1
        following = english.ADJECTIVES.get(" ".join(words[place + 1 : place + 2]))
        if adjective and adjective.scale is english.AMOUNT and following:  # "least expensive"
            self._adjective = english.Adjective(following.scale, following.high == adjective.high)
            self.end += 1
        self._is_vague = bool(self._adjective and self._adjective.scale in english.VAGUE)
        self._is_amount = bool(self._adjective and self._adjective.scale is english.AMOUNT)
        while self._is_vague and " ".join(words[self.end : self.end + 1]) in COUNT_WORDS:
            self._is_amount |= words[self.end] in ("number", "count")
            self.end += 1
        self._after = [*takewhile(_is_content, words[self.end : self.end + _REACH])]

    def explicit(self) -> Superlative | None:
        """It names a field, as in "the highest price" or "largest by area", or counts edges."""
        schema, words, adjective = self._schema, self._words, self._adjective
        if adjective is None:
            return None
        naming = [*takewhile(schema.fields, self._after)]
        by = [*words[words.index("by", self.end) + 1 :][:2]] if "by" in words[self.end :] else []
        if field := schema.best_field(naming) or schema.best_field(by):
            measure, self.end = Measure(field=field), self.end + len(naming)
            high = dict(reversed(schema.on_scale(adjective))).get(field, adjective.high)
        elif self._is_amount and (count := schema.count(words[self.end :][:_REACH], words)):
            measure, high, self.end = count, adjective.high, self.end + 1
        else:
            return None
        start, end, kind = self._subject(schema.measures.types(measure))
        return Superlative(start, end, kind, (Order(measure, high, kind),), explicit=True)

    def implied(self) -> Superlative:
        """By what its words were learned to mean, and then by what they mean at large."""
        adjective, keys = self._adjective, [(self._words[self._place], False)]
        if adjective and self._is_vague and self._after and not self._schema.types(self._after[0]):
            keys = [(self._after[0], not adjective.high), *([] if self._is_amount else keys)]
        elif adjective and self.end > self._place + 1 and not self._is_vague:
            keys = [(self._words[self._place + 1], self._words[self._place] == "least")]
        start, end, kind = self._subject(self._schema.kb.nodes.type_names)
        orders = [
            Order(sense.measure, bool(sense.high) != is_opposite, sense.type)
            for word, is_opposite in keys
            for sense in self._senses
            if text.stem(sense.word) == text.stem(word)
        ]
        orders += self._usual_orders(adjective, kind) if adjective else ()
        orders = [
            Order(measure, high, kind or own)
            for measure, high, own in orders
            if kind is None
            or (own in (None, kind) and kind in self._schema.measures.types(measure))
        ]
        return Superlative(start, end, kind, tuple(dict.fromkeys(orders)), tuple(keys))

    def _usual_orders(self, adjective: english.Adjective, kind: str | None) -> Iterator[Order]:
        schema = self._schema
        for sense in self._senses:  # "smallest" is on the scale that "largest" was learned to be
            if (other := english.superlative(sense.word)) and other.scale is adjective.scale:
                is_same = other.high == adjective.high
                yield Order(sense.measure, bool(sense.high) == is_same, sense.type)
        yield from (Order(Measure(field=f), high, None) for f, high in schema.on_scale(adjective))
        if self._is_vague and not self._is_amount:
            for each in [kind] if kind else schema.kb.nodes.type_names:
                if len(sizes := schema.sizes_of(each)) == 1:
                    yield Order(Measure(field=sizes[0]), adjective.high, each)

    def _subject(self, types: Sequence[str]) -> tuple[int, int, str | None]:
        """The span with the word for its type, which follows it or else is the last before it."""
        words, reach = self._words, len([*takewhile(_is_content, self._words[self.end :][:2])])
        earlier = (n for n in reversed(range(self._place)) if n not in self._beside_names)
        for place in (*range(self.end, self.end + reach), *earlier):
            for kind in self._schema.types(words[place]):
                if kind in types:
                    return min(place, self._place), max(place + 1, self.end), kind
        return self._place, self.end, None


def _is_content(word: str) -> bool:
    return bool(word) and word not in english.FUNCTION_WORDS
