"""A query while it is being parsed."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from avatar_engine.core import text
from avatar_engine.retrieval.knowledge.linking import Mention
from avatar_engine.retrieval.parsing import english
from avatar_engine.retrieval.parsing.limits import Bound, Limit
from avatar_engine.retrieval.parsing.schema import Schema
from avatar_engine.retrieval.parsing.spelling import is_everyday
from avatar_engine.retrieval.parsing.superlatives import Superlative

CERTAIN_MENTION = 0.7
NAMED = "_"
"""Stands for a word of a name."""
_MAX_MENTIONS = 6
_LONGEST_WORD = 100
_PUNCTUATION = re.compile(r"[,;:.?!]\s|[()]")

Span = tuple[int, int]


class Draft:
    """Its `words`, and what has been found among them. Spans count words, but for the `cuts`.

    In `free`, the words of names and limits are blank: a rule about one entity would not carry
    over. A *run* is a stretch of words that could name or describe one thing, and `in_runs` has a
    blank for each word that cannot be in one. `bounds` are the numbers that limit nothing known.

    With `is_careful`, "son" in a sentence is not taken for the gene SON.
    """

    def __init__(self, schema: Schema, written: str, is_careful: bool) -> None:
        self.schema, self.kb, self.text = schema, schema.kb, written
        self.words = [word[:_LONGEST_WORD] for word in text.words(written)]
        self.places = [match.span() for match in text.WORD.finditer(written)]
        linked = (m for m in self.kb.linker.link(written) if not (is_careful and self._is_word(m)))
        self.mentions = sorted(linked, key=lambda mention: -mention.strength)[:_MAX_MENTIONS]
        self.free = list(self.words)
        for mention in self.mentions:
            if mention.end - mention.start > 1 and mention.strength >= CERTAIN_MENTION:
                blank(self.free, mention.start, mention.end)

        opening = english.WORD_FOR.match(written)
        self._opening = len(text.words(opening[0])) if opening else 0
        self.in_runs = [""] * self._opening + self.words[self._opening :]
        starts = [start for start, _ in self.places]
        marks = {bisect_left(starts, match.start()) for match in _PUNCTUATION.finditer(written)}
        self._after_punctuation = sorted(marks - {0, len(starts)})

        self.alone: tuple[int, ...] = ()
        self.limits, self.bounds, self.cuts = list[Limit](), list[Bound](), list[Span]()
        self.superlatives, self.negated = list[Superlative](), list[Span]()
        self.runs, self.guesses = list[Span](), list[Mention]()

    @property
    def unnamed(self) -> list[str]:
        """The words outside all names and limits."""
        named = covered((mention.start, mention.end) for mention in self.mentions)
        return [word for n, word in enumerate(self.free) if word and n not in named]

    @property
    def lone_words(self) -> list[str]:
        """Those that have only names and function words beside them, and are not negated."""
        taken = covered([*((m.start, m.end) for m in self.mentions), *self.negated])
        left = {n for n, word in enumerate(self.free) if word and n not in taken}
        content = {n for n in left if self.free[n] not in english.FUNCTION_WORDS}
        return [self.free[n] for n in sorted(content) if content.isdisjoint((n - 1, n + 1))]

    @property
    def is_plain(self) -> bool:
        """Whether it has one thing to go by, and no word that asks for something else."""
        certain = sum(mention.strength >= CERTAIN_MENTION for mention in self.mentions)
        is_one = len(self.runs) == 1 and certain < 2
        return is_one and self.has_only(english.AROUND_PLAIN, *self.runs[0])

    def has_only(self, allowed: frozenset[str], start: int, end: int) -> bool:
        """Whether these are all the words around a span, after any opening such as "word for"."""
        return allowed.issuperset([*self.words[self._opening : start], *self.words[end:]])

    def word(self, place: int) -> str:
        """Blank past the end."""
        return self.words[place] if place < len(self.words) else ""

    def characters(self, start: int, end: int) -> Span:
        return self.places[start][0], self.places[end - 1][1]

    def written(self, start: int, end: int) -> str:
        return self.text[slice(*self.characters(start, end))]

    def without(self, cuts: Iterable[Span]) -> str:
        kept, done = [], 0
        for start, end in sorted(cuts):
            kept.append(self.text[done:start])
            done = max(done, end)
        return "".join([*kept, self.text[done:]])

    def find_runs(self, words: Sequence[str]) -> list[Span]:
        """Punctuation ends a run, but a name of several words is never split."""
        pairs = zip(words, self.free, strict=True)
        words = [NAMED if word and not free else word for word, free in pairs]
        breaks = [n for n in self._after_punctuation if {*words[n - 1 : n + 1]} != {NAMED}]
        return [
            (first + start, first + end)
            for first, last in pairwise([0, *breaks, len(words)])
            for start, end in self._runs(words[first:last])
        ]

    def _runs(self, words: Sequence[str]) -> Iterator[Span]:
        start = 0
        for end, word in enumerate([*words, ""]):
            is_link = word in english.FUNCTION_WORDS
            if not word or word in english.JOINS or (not is_link and self.schema.is_frame(word)):
                kept = [n for n in range(start, end) if words[n] not in english.FILLERS]
                if any(words[n] not in english.FUNCTION_WORDS for n in kept):
                    yield kept[0], kept[-1] + 1
                start = end + 1

    def _is_word(self, mention: Mention) -> bool:
        if mention.end - mention.start > 1 or len(self.words) == 1:
            return False
        typed, name = (
            self.written(mention.start, mention.end),
            self.kb.nodes.names[mention.nodes[0]],
        )
        return name.isupper() and not typed.isupper() and is_everyday(self.words[mention.start])


def blank(words: list[str], start: int, end: int) -> None:
    words[start:end] = [""] * (end - start)


def covered(spans: Iterable[Span]) -> set[int]:
    return {place for span in spans for place in range(*span)}
