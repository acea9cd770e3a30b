"""Spelling correction by a noisy channel: the likeliest word, given what was typed.

A word's probability comes from the training queries, the nodes and English at large. A word that a
node or the training queries hold is never changed.
"""

import json
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, cached_property, lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rapidfuzz import process
from rapidfuzz.distance import OSA

from avatar_engine.core import text
from avatar_engine.core.data import digest
from avatar_engine.models.cache import cached
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.parsing.english import FUNCTION_WORDS
from avatar_engine.retrieval.signals import WHOLE

_VERSION = "3"  # raise when words are counted in another way
_SHORTEST, _LONGEST, _TWO_EDITS_FROM = 3, 30, 7
_MAX_ABBREVIATED = 100_000
_MAX_PARTS, _MAX_CORRECTED = 3, 32
_SHORTEST_NUMBER = 7  # of a part number; a shorter one with a hyphen is a range
_UNSEEN_WORDS = 2000  # added to each total, so that a word of a small text does not seem common

# The chance of a slip: a letter dropped, doubled or swapped with the next; one vowel for another;
# any other; and what is left of those at the first letter.
_COMMON_SLIP, _VOWEL_SLIP, _OTHER_SLIP, _AT_THE_START = 1e-3, 3e-4, 5e-5, 0.2
_SECOND_SLIP, _CUT_SHORT = 1e-6, 1e-5
_NEW_WORD = 0.01  # the share of words that are right and in no list
_EVERYDAY = 3e-5
_VOWELS = frozenset("aeiouy")
_SOUNDS = str.maketrans("kqsz", "cccc", "aeiouyh")
_DIGITS = re.compile(r"\d")


class Vocabulary(NamedTuple):
    """How often each word comes in names and in all content, and names by their initials."""

    names: dict[str, int]
    content: dict[str, int]
    initials: dict[str, str]


class Speller:
    """`asked` has the counts of the training queries' words."""

    def __init__(self, kb: KnowledgeBase, asked: Mapping[str, int]) -> None:
        self._kb, self._asked = kb, asked
        self._asked_stems = set(map(text.stem, asked))
        self.knows = lru_cache(maxsize=1 << 16)(self._knows)
        self._corrected = lru_cache(maxsize=1 << 14)(self._correct)

    def __call__(self, query: str) -> tuple[str, list[tuple[str, str]]]:
        """The corrected query, and each change as what was typed and what is read."""
        words, pieces, changes, done = list(text.WORD.finditer(query)), [], [], 0
        tries = 0
        is_odd = [
            len(w[0]) <= _LONGEST and not (w[0].isalpha() and self.knows(w[0])) for w in words
        ]
        for place, word in enumerate(words):
            if (
                word.start() < done
                or len(word[0]) > _LONGEST
                or not any(is_odd[place : place + _MAX_PARTS])
            ):
                continue
            end, read = self._joined(query, words[place : place + _MAX_PARTS])
            if read is None and not self.knows(word[0]) and (tries := tries + 1) <= _MAX_CORRECTED:
                read = self._corrected(word[0])
            if read is not None:
                pieces += [query[done : word.start()], read]
                changes.append((query[word.start() : end], read))
                done = end
        return "".join([*pieces, query[done:]]), changes

    def warm(self) -> None:
        _ = _english(), self._sorted, self._by_length, self._likeliest
        self._kb.index("name", "phrases")

    def _knows(self, word: str) -> bool:
        if word.isdecimal() or text.fold(word) in FUNCTION_WORDS:
            return True
        if word.isupper() and text.stem(word) != text.fold(word) and self._vocabulary.content:
            return text.fold(word) in self._words  # initials have no inflection
        return text.stem(word) in self._asked_stems or self._kb.index().count(word) > 0

    def _joined(self, query: str, words: list[re.Match[str]]) -> tuple[int, str | None]:
        """Words that the nodes write as one, such as "XR-500" for "XR500", and where they end."""
        for count in range(len(words), 1, -1):
            written, parts = query[words[0].start() : words[count - 1].end()], words[:count]
            if len(joined := "".join(part[0] for part in parts)) + count - 1 != len(written):
                continue
            is_number = joined.isdecimal() and (" " in written or len(joined) < _SHORTEST_NUMBER)
            is_code = bool(_DIGITS.search(joined)) and not is_number
            if len(joined) > _LONGEST or not written.replace(" ", "").replace("-", "").isalnum():
                continue
            if not is_code and all(self.knows(part[0]) for part in parts):
                continue
            if (
                text.fold(joined) in self._words
                and (" " not in written or FUNCTION_WORDS.isdisjoint(text.words(written)))
                and not self._kb.index("name", "phrases").count(written)
            ):
                return words[count - 1].end(), joined
        return words[0].end(), None

    def _correct(self, typed: str) -> str | None:
        word = text.fold(typed)
        if word.endswith("nt") and word[:-1] in FUNCTION_WORDS and word not in _english():
            return f"{typed[:-1]}'t"
        is_english = word in _english()
        name = self._vocabulary.initials.get(word)
        if name and typed.isupper():
            return name
        if name and typed.islower() and len(word) >= _SHORTEST and not is_english:
            return self._best(word, is_english) or name
        if len(word) < _SHORTEST + typed.isupper() or not (best := self._best(word, is_english)):
            return None
        return best.upper() if typed.isupper() else best.capitalize() if typed.istitle() else best

    def _best(self, word: str, is_english: bool) -> str | None:
        as_typed = self._probability(word) + _NEW_WORD / 26 ** len(word)
        chance, best = max(self._candidates(word, is_english), default=(0, None))
        return best if chance > as_typed else None

    def _candidates(self, word: str, is_english: bool) -> Iterator[tuple[float, str]]:
        """What may have been meant, with the chance of meaning it and typing this."""
        pools = [self._likeliest]
        most = 2 if len(word) >= _TWO_EDITS_FROM and not is_english else 1
        if not is_english:
            pools = [
                self._by_length.get(len(word) + change, []) for change in range(-most, most + 1)
            ]
        near = {
            other: distance
            for pool in pools
            for other, distance, _ in process.extract(
                word, pool, scorer=OSA.distance, score_cutoff=most, limit=None
            )
        }
        if not is_english and word.isalpha():
            near |= dict.fromkeys(_english().known(_english().edit_distance_1(word)), 1)
        for other, distance in near.items():
            is_swap = sorted(other) == sorted(word) and _DIGITS.findall(other) == _DIGITS.findall(
                word
            )
            if distance > 1 and _sound(word) != _sound(other):
                continue
            if is_swap or (word + other).isalpha():  # any other change to a code makes another code
                slip = _slip(word, other) if distance == 1 else _SECOND_SLIP
                yield self._probability(other) * slip, other
        if not is_english:
            yield from self._splits(word)
        if not is_english and word.isalpha() and len(word) > _SHORTEST:
            start = bisect_left(self._sorted, word)
            longer = (other for other in self._sorted[start : start + 50] if other.startswith(word))
            yield from ((self._probability(other) * _CUT_SHORT, other) for other in longer)

    def _splits(self, word: str) -> Iterator[tuple[float, str]]:
        """Two words with no space between. "IL6" is one way to write a name with "IL-6"."""
        for place in range(1, len(word)):
            first, second = word[:place], word[place:]
            if not (self._probability(first) and self._probability(second)):
                continue
            both = f"{first} {second}"
            if self._kb.index("name", "phrases").count(both):
                at_a_digit = first[-1].isdecimal() != second[0].isdecimal()
                yield 1.0 if at_a_digit else self._probability(first) * _COMMON_SLIP / 10, both
            elif word.isalpha() and min(place, len(second)) > 1:
                yield self._probability(first) * self._probability(second) * _COMMON_SLIP, both

    def _probability(self, word: str) -> float:
        english = _english().word_frequency
        own = sum(counts.get(word, 0) * weight for counts, weight in self._sources)
        return own + 0.2 * english.dictionary.get(word, 0) / english.total_words

    @cached_property
    def _sources(self) -> list[tuple[Mapping[str, int], float]]:
        """Each count of words, with what a word of it adds to a probability."""
        names, content, _ = self._vocabulary
        shares = ((self._asked, 0.4), (names, 0.2), (content, 0.2))
        return [
            (counts, share / (sum(counts.values()) + _UNSEEN_WORDS)) for counts, share in shares
        ]

    @cached_property
    def _words(self) -> Mapping[str, int]:
        return self._vocabulary.content or self._vocabulary.names

    @cached_property
    def _sorted(self) -> list[str]:
        return sorted({*self._words, *self._asked})

    @cached_property
    def _by_length(self) -> dict[int, list[str]]:
        found: dict[int, list[str]] = {}
        for word in self._sorted:
            found.setdefault(len(word), []).append(word)
        return found

    @cached_property
    def _likeliest(self) -> list[str]:
        """Only these are likely enough to take the place of a word of English."""
        common = (Counter(counts).most_common(1000) for counts, _ in self._sources)
        return sorted({word for some in common for word, _ in some})

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        kb = self._kb

        def write(folder: Path) -> None:
            (folder / "words.json").write_text(json.dumps(_count_words(kb)), encoding="utf-8")

        def read(folder: Path) -> Vocabulary:
            return Vocabulary(*json.loads((folder / "words.json").read_bytes()))

        key = digest([_VERSION, kb.nodes.column(WHOLE).key, str(kb.edge_count)])
        return cached("words", key, write, read)


@cache
def _english() -> Any:
    from spellchecker import SpellChecker

    return SpellChecker(distance=1)


def is_everyday(word: str) -> bool:
    """Whether it is among the two thousand or so commonest words of English."""
    counts = _english().word_frequency
    return word.isalpha() and counts.dictionary.get(word, 0) > _EVERYDAY * counts.total_words


def _sound(word: str) -> str:
    """Its consonants, roughly as they are said. Two slips are believed only if they keep those."""
    consonants = word.replace("ph", "f").translate(_SOUNDS)
    return "".join(letter for letter, _ in groupby(consonants))


def _slip(typed: str, meant: str) -> float:
    """The chance of a slip of one edit."""
    at = next((n for n, (a, b) in enumerate(zip(typed, meant, strict=False)) if a != b), None)
    at = min(len(typed), len(meant)) if at is None else at
    if len(typed) > len(meant):
        chance = _COMMON_SLIP if typed[at] == typed[at - 1 : at] else _OTHER_SLIP
    elif len(typed) < len(meant) or typed[at + 1 :] != meant[at + 1 :]:
        chance = _COMMON_SLIP
    else:
        chance = _VOWEL_SLIP if {typed[at], meant[at]} <= _VOWELS else _OTHER_SLIP
    return chance * (1 if at else _AT_THE_START)


def _count_words(kb: KnowledgeBase) -> Vocabulary:
    """The texts of a large knowledge base are left out."""
    nodes = kb.nodes
    names = _counts(
        " ".join([name, *more]) for name, more in zip(nodes.names, nodes.aliases, strict=True)
    )
    return Vocabulary(names, {} if nodes.is_large else _counts(nodes.column(WHOLE)), _initials(kb))


def _counts(documents: Iterable[str]) -> dict[str, int]:
    words = Counter[str]()
    for piece, count in Counter(piece for each in documents for piece in each.split()).items():
        for word in text.words(piece):
            if len(word) <= _LONGEST:
                words[word] += count
    return words


def _initials(kb: KnowledgeBase) -> dict[str, str]:
    """Where several names have the same, the one with the most edges gets them."""
    degree = kb.graph.degree + 1 if kb.edge_count else np.ones(len(kb.nodes), int)
    bearers: dict[str, dict[str, int]] = {}
    for node in np.argsort(-degree, kind="stable")[:_MAX_ABBREVIATED].tolist():
        words = text.words(name := kb.nodes.names[node])
        short = [word for word in words if word not in text.STOP_WORDS]
        if 2 <= len(short) <= 6 and "".join(words).isalpha():
            for spelled in (short, [word for word in words if word != "s"]):
                initials = "".join(word[0] for word in spelled)
                bearers.setdefault(initials, {}).setdefault(name.lower(), int(degree[node]))
    found = {}
    for initials, names in bearers.items():
        (name, most), *others = names.items()
        if not others or most > others[0][1]:
            found[initials] = name
    return found
