"""Entity linking: finding the nodes that a text names.

Every name and alias is indexed by the hash of its stems. Each span of a text is looked up there,
longer spans win over shorter ones, and a match is as strong as its words are rare.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from avatar_engine.core import text
from avatar_engine.core.data import Array, digest
from avatar_engine.core.progress import progress
from avatar_engine.models.cache import cached_arrays
from avatar_engine.retrieval.knowledge.nodes import BATCH, Nodes
from avatar_engine.retrieval.knowledge.sparse import find_sorted
from avatar_engine.retrieval.knowledge.text_index import (
    WordHasher,
    hash_sequences,
    hash_spans,
    hash_words,
)

_VERSION = "3"  # raise when names are indexed in another way
_MAX_COMPARED = 64
_QUALIFIER = re.compile(r"\s+\([^()]*\)$")
_POSSESSIVE = re.compile(r"(?<=\w)['’]s\b", re.IGNORECASE)
MAX_NAMESAKES = 8


@dataclass(frozen=True, slots=True)
class Mention:
    """Words `start` to `end` of a text name these nodes. `strength` is 0 for a common word.

    It `is_exact` if the words are the name's, but for a plural, and it `stands_apart` if the words
    around it only put the question. A guess has each node's `closeness` to the words, from 0 to 1.
    """

    start: int
    end: int
    nodes: tuple[int, ...]
    strength: float
    closeness: tuple[float, ...] = ()
    is_exact: bool = False
    stands_apart: bool = False
    is_by_meaning: bool = False
    is_negated: bool = False

    @property
    def strengths(self) -> list[float]:
        """For each node."""
        return [self.strength * each for each in self.closeness or [1] * len(self.nodes)]


class Linker:
    """Matches names and aliases word by word, ignoring case, accents, inflection and 's."""

    def __init__(self, nodes: Nodes, rarity: Callable[[str], float]) -> None:
        self._nodes, self._rarity = nodes, rarity
        key = digest([_VERSION, nodes.names.key, nodes.aliases.key])
        self._codes, self._owners, self._variants, self._lengths = cached_arrays(
            "names", key, ["codes", "owners", "variants", "lengths"], self._build
        )

    def called(self, name: str) -> list[int]:
        """The nodes that have this as their whole name or as an alias."""
        stems = hash_words(_stems(name))
        code = hash_sequences(stems, np.zeros(len(stems), int))[0]
        named = self._named(code[0]) if len(code) else []
        return list(dict.fromkeys(node for node, surface in named if self._is_whole(node, surface)))

    def link(self, content: str) -> list[Mention]:
        """Mentions in reading order. Where two overlap, the longer one stands."""
        endings = {match.end() for match in _POSSESSIVE.finditer(content)}
        found = [
            (n, m[0]) for n, m in enumerate(text.WORD.finditer(content)) if m.end() not in endings
        ]
        places, words = [n for n, _ in found], [word for _, word in found]
        has_case = not all(word == word.lower() or word == "I" for word in words[1:])
        mentions, taken = [], set[int]()
        for start, end, code in sorted(self._spans(words), key=lambda span: span[0] - span[1]):
            if taken.isdisjoint(range(start, end)) and (
                mention := self._resolve(words, start, end, code, has_case)
            ):
                mentions.append(replace(mention, start=places[start], end=places[end - 1] + 1))
                taken.update(range(start, end))
        return sorted(mentions, key=lambda mention: mention.start)

    def _spans(self, words: list[str]) -> Iterator[tuple[int, int, np.uint64]]:
        lengths = self._lengths[self._lengths <= len(words)]
        start, end, codes = hash_spans(hash_words(map(text.stem, words)), lengths)
        for span in np.flatnonzero(find_sorted(self._codes, codes) >= 0).tolist():
            yield int(start[span]), int(end[span]), codes[span]

    def _named(self, code: np.uint64, most: int | None = None) -> list[tuple[int, str]]:
        found = slice(self._codes.searchsorted(code), self._codes.searchsorted(code, "right"))
        owners, variants = (each[found][:most].tolist() for each in (self._owners, self._variants))
        nodes = self._nodes
        return [
            (node, _variants(nodes.names[node], nodes.aliases[node])[variant])
            for node, variant in zip(owners, variants, strict=True)
        ]

    def _is_whole(self, node: int, name: str) -> bool:
        return name == self._nodes.names[node] or name in self._nodes.aliases[node]

    def _build(self) -> list[Array]:
        nodes, coder, parts = self._nodes, WordHasher(_stems), []
        with progress("Indexing names (once)" if nodes.is_large else None, len(nodes)) as advance:
            for start in range(0, len(nodes), BATCH):
                batch = slice(start, start + BATCH)
                named = [*map(_variants, nodes.names[batch], nodes.aliases[batch])]
                owner = np.repeat(np.arange(len(named), dtype=np.int32), [*map(len, named)])
                variant = np.arange(len(owner)) - np.searchsorted(owner, owner)
                codes, kept, lengths = hash_sequences(*coder([v for n in named for v in n]))
                parts.append((codes, owner[kept] + start, variant[kept].astype(np.int32), lengths))
                advance(len(named))
        codes, owners, variants, lengths = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(codes, kind="stable")
        return [codes[order], owners[order], variants[order], np.unique(lengths)]

    def _resolve(
        self, words: list[str], start: int, end: int, code: np.uint64, has_case: bool
    ) -> Mention | None:
        """Of the nodes whose names have these stems, keep those that are named most exactly."""
        surface = words[start:end]
        phrase, folded = " ".join(surface), [*map(singular, surface)]
        if len(surface) == 1 and not text.terms(phrase) and (start == 0 or phrase.islower()):
            return None

        def exactness(node: int, name: str) -> tuple[bool, bool, bool, bool]:
            spelled = text.WORD.findall(_POSSESSIVE.sub("", name))
            whole, is_same = (
                self._is_whole(node, name),
                text.words(" ".join(spelled)) == text.words(phrase),
            )
            return (
                [*map(singular, spelled)] == folded,
                is_same,
                whole,
                spelled == surface and (has_case or not phrase.islower()),
            )

        named = self._named(code, _MAX_COMPARED)
        grades = [exactness(node, name) for node, name in named]
        best = max(grades)
        named = [pair for pair, grade in zip(named, grades, strict=True) if grade == best]
        strength = self._rarity(phrase) if best[0] else self._rarity(phrase) / 2
        if has_case and phrase.islower() and not any(name[:1].islower() for _, name in named):
            strength /= 2  # "set" in a text that uses capitals is less likely to be SET
        nodes = tuple(dict.fromkeys(node for node, _ in named))
        return Mention(start, end, nodes[:MAX_NAMESAKES], strength, is_exact=best[0])


def singular(word: str) -> str:
    """Near enough to tell a plural from another word with the same stem."""
    return text.fold(word).removesuffix("s").removesuffix("ie").removesuffix("e").removesuffix("y")


def _stems(name: str) -> list[str]:
    return text.stems(_POSSESSIVE.sub("", name))


def _variants(name: str, aliases: Sequence[str]) -> list[str]:
    bare = _QUALIFIER.sub("", name) if name.endswith((")", ")\n")) else name
    return list(dict.fromkeys([name, bare, *aliases]))
