"""Finding the entities that a text names."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from avatar_engine.core import text
from avatar_engine.knowledge.nodes import Nodes

_QUALIFIER = re.compile(r"\s+\([^()]*\)$")
_MOST_NAMESAKES = 8


@dataclass(frozen=True, slots=True)
class Mention:
    """Words `start` to `end` of a text name these nodes. `strength` is 0 for a common word."""

    start: int
    end: int
    nodes: tuple[int, ...]
    strength: float


class Linker:
    """Matches names and aliases word by word, ignoring case, accents and inflection."""

    def __init__(self, nodes: Nodes, rarity: Callable[[str], float]) -> None:
        self._nodes, self._rarity = nodes, rarity
        self._names: dict[tuple[str, ...], list[tuple[int, str]]] = defaultdict(list)
        for node, (name, aliases) in enumerate(zip(nodes.names, nodes.aliases, strict=True)):
            for variant in dict.fromkeys([name, _QUALIFIER.sub("", name), *aliases]):
                if key := tuple(text.stems(variant)):
                    self._names[key].append((node, variant))
        lengths = defaultdict(set)
        for key in self._names:
            lengths[key[:2]].add(len(key))
        self._lengths = dict(lengths)

    def link(self, content: str) -> list[Mention]:
        """Mentions in reading order. Where two overlap, the longer one stands."""
        words = text.WORD.findall(content)
        has_case = content != content.lower()
        mentions, taken = [], set[int]()
        for start, end, named in sorted(self._spans(words), key=lambda span: span[0] - span[1]):
            if taken.isdisjoint(range(start, end)) and (
                mention := self._resolve(words, start, end, named, has_case)
            ):
                mentions.append(mention)
                taken.update(range(start, end))
        return sorted(mentions, key=lambda mention: mention.start)

    def _spans(self, words: list[str]) -> Iterator[tuple[int, int, list[tuple[int, str]]]]:
        stems = tuple(map(text.stem, words))
        for start in range(len(stems)):
            for length in {1, *self._lengths.get(stems[start : start + 2], ())}:
                end = start + length
                if end <= len(stems) and (named := self._names.get(stems[start:end])):
                    yield start, end, named

    def _resolve(
        self, words: list[str], start: int, end: int, named: list[tuple[int, str]], has_case: bool
    ) -> Mention | None:
        """Of the nodes whose names have these stems, keep those that are named most exactly."""
        said = words[start:end]
        phrase, folded = " ".join(said), [*map(text.fold, said)]
        if len(said) == 1 and not text.terms(phrase) and (start == 0 or phrase.islower()):
            return None

        def exactness(node: int, name: str) -> tuple[bool, bool, bool]:
            spelled = text.WORD.findall(name)
            whole = name == self._nodes.names[node] or name in self._nodes.aliases[node]
            return [*map(text.fold, spelled)] == folded, whole, has_case and spelled == said

        grades = [exactness(node, name) for node, name in named]
        best = max(grades)
        named = [pair for pair, grade in zip(named, grades, strict=True) if grade == best]
        strength = self._rarity(phrase) if best[0] else self._rarity(phrase) / 2
        if has_case and phrase.islower() and not any(name[:1].islower() for _, name in named):
            strength /= 2  # "set" in a text that uses capitals is less likely to be SET
        nodes = tuple(dict.fromkeys(node for node, _ in named))
        return Mention(start, end, nodes[:_MOST_NAMESAKES], strength)
