"""Cues: aligning the words around an entity with a route's hops, for which they can stand."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np

from avatar_engine.core import text
from avatar_engine.core.data import Array
from avatar_engine.retrieval import signals as s
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.parsing.query import ParsedQuery
from avatar_engine.retrieval.tools.kb_tools import RetrievalTools

_SHORTEST_PART = 4
_UNRELATED = 0.3  # the cosine below which two words are taken to have nothing in common

_PLACEMENTS = ("foreign_cue", "later_cue", "distant_cue")


def is_cue(recipe: s.Recipe) -> bool:
    """Whether the recipe's value depends on how words are matched to hops."""
    return isinstance(recipe, s.Cue) or (isinstance(recipe, s.Trait) and recipe.of.endswith("_cue"))


def is_placement(recipe: s.Recipe) -> bool:
    return isinstance(recipe, s.Trait) and recipe.of in _PLACEMENTS


@dataclass(frozen=True)
class CueWeights:
    """What a word earns for standing for a hop (`words`), and for where it stands (`places`).

    `owners` has the number of the cue signal behind each cell of `words`, or -1.
    """

    words: Array
    places: Array
    owners: Array = field(default_factory=lambda: np.empty(0, np.int32))


@dataclass(frozen=True)
class Alignment:
    """Per route and hop: the place of its word among the mention's (or -1), and what it earns."""

    places: Array
    gains: Array


class CueMatcher:
    """Matches the words of a batch of queries to the graph's hops.

    Its tables have a row per word and a column per label. Row 0 is for no word and the last column
    for no hop, so that padded routes index them directly. `around` has, for each mention, the rows
    of the words around it in reading order.
    """

    def __init__(self, kb: KnowledgeBase, parsed_queries: list[ParsedQuery]) -> None:
        self._kb = kb
        sequences = [words for parsed in parsed_queries for words in parsed.cues]
        self.words = ["", *dict.fromkeys(word.text for words in sequences for word in words)]
        rows = {word: row for row, word in enumerate(self.words)}
        self.around = np.zeros((len(sequences), max([1, *map(len, sequences)])), np.int32)
        placements = np.zeros((*self.around.shape, len(_PLACEMENTS)), np.float32)
        for mention, words in enumerate(sequences):
            self.around[mention, : len(words)] = [rows[word.text] for word in words]
            if words:
                placements[mention, : len(words)] = [word[1:] for word in words]
        self.placements = dict(zip(_PLACEMENTS, np.moveaxis(placements, 2, 0), strict=True))
        self.by_stem: dict[str, list[int]] = {}
        for row, word in enumerate(self.words[1:], 1):
            self.by_stem.setdefault(text.key(word), []).append(row)
        self.inverse = np.array([*(hop.inverse for hop in kb.graph.hops), False])
        self._shape = (len(self.words), len(kb.graph.hops) + 1)

    def cue_weights(self, program: s.Program) -> CueWeights:
        """The sum of the program's cues and cue traits, each times its weight."""
        words, places = np.zeros(self._shape, np.float32), np.zeros(self.around.shape, np.float32)
        owners = np.full(self._shape, -1, np.int32)
        for column, signal in enumerate(program):
            if isinstance(recipe := signal.recipe, s.Cue):
                if recipe.stems in self.by_stem:
                    words[cell := self.cell(recipe)] += signal.weight
                    owners[cell] = column
            elif isinstance(recipe, s.Trait) and is_placement(recipe):
                places += signal.weight * self.placements[recipe.of]
            elif isinstance(recipe, s.Trait) and is_cue(recipe):
                words += signal.weight * self.trait(recipe)
        return CueWeights(words, places, owners)

    def cell(self, cue: s.Cue) -> tuple[list[int], int]:
        """The rows and the column of a cue in the tables."""
        label = self._kb.graph.labels.get(cue.hop, -1)
        return self.by_stem.get(cue.stems, []) if label >= 0 else [], label

    def trait(self, trait: s.Trait) -> Array:
        """A table of how well each word fits each hop's name, by the trait's measure."""
        if trait.of == "meaning_cue":
            table = self._meanings
        else:
            table = self._endings if trait.of == "ending_cue" else self._names
        return table * (self.inverse == trait.backwards)

    def align(self, cue_weights: CueWeights, mentions: Array, labels: Array) -> Alignment:
        """The best monotonic alignment of words with each route's hops, by dynamic programming.

        Each hop gets at most one word and each word at most one hop.
        """
        places, gains = np.full(labels.shape, -1), np.zeros(labels.shape, np.float32)
        table = cue_weights.words
        useful = table.max(axis=1)[self.around] > 0
        width = int(useful.sum(axis=1).max(initial=0))
        if not width or not len(labels):
            return Alignment(places, gains)
        kept = np.argsort(~useful, axis=1, kind="stable")[:, :width]
        words = np.take_along_axis(self.around, kept, axis=1).T[:, mentions] * table.shape[1]
        depth, route = int((labels >= 0).any(axis=0).sum()), np.arange(len(labels))

        # best[h][j]: the most that the first h hops can earn from the first j words
        best = [np.zeros((width + 1, len(labels)), np.float32)]
        weights_by_hop = [
            table.take(words + labels[:, hop] % table.shape[1]) for hop in range(depth)
        ]
        if cue_weights.places.any():
            bonus = np.take_along_axis(cue_weights.places, kept, axis=1).T[:, mentions]
            weights_by_hop = [each + bonus * np.minimum(each, 1) for each in weights_by_hop]
        for hop in range(depth):
            step = best[-1].copy()
            for j in range(width):
                np.maximum(step[j + 1], step[j], out=step[j + 1])
                np.maximum(step[j + 1], best[-1][j] + weights_by_hop[hop][j], out=step[j + 1])
            best.append(step)
        limit = np.full(len(labels), width)
        for hop in reversed(range(depth)):
            total = best[hop + 1][limit, route]
            used = np.flatnonzero(total > best[hop][limit, route])
            limit[used] = (best[hop + 1] < total).sum(axis=0)[used] - 1
            places[used, hop] = kept[mentions[used], limit[used]]
            gains[used, hop] = weights_by_hop[hop][limit[used], used]
        return Alignment(places, gains)

    @cached_property
    def name_matches(self) -> Array:
        """Per mention and label, how fully the query holds a many-word name, in any order."""
        total = np.zeros((len(self.around), self._shape[1]), np.float32)
        for words in self.around.T:
            total += self._names[words] ** 2
        return np.minimum(total, 1) * [*(len(name) > 1 for name in self._name_stems), False]

    @cached_property
    def _name_stems(self) -> list[frozenset[str]]:
        return [_stems_of(hop.relation) for hop in self._kb.graph.hops]

    @cached_property
    def _names(self) -> Array:
        """The cosine between each word's stems and those of each relation's name."""
        labels: dict[str, list[int]] = {}
        names = self._name_stems
        for label, name in enumerate(names):
            for stem in name:
                labels.setdefault(stem, []).append(label)
        table = np.zeros(self._shape, np.float32)
        for row, word in enumerate(self.words):
            stems = dict.fromkeys(text.terms(word))
            for stem in stems:
                part = next((part for part in _parts(stem) if part in labels), None)
                if part is not None:
                    table[row, labels[part]] += (len(part) / len(stem) / len(stems)) ** 0.5
        return table / np.sqrt([*(max(1, len(name)) for name in names), 1], dtype=np.float32)

    @cached_property
    def _endings(self) -> Array:
        """In a long name such as `/film/director/award`, the end says most about the relation."""
        rows = {word: row for row, word in enumerate(self.words)}
        table = np.zeros(self._shape, np.float32)
        for label, hop in enumerate(self._kb.graph.hops):
            name = text.spoken(hop.relation).split()
            for start in range(len(name)):
                if row := rows.get(" ".join(name[start:])):
                    table[row, label] = (len(name) - start) ** 0.5
        return table

    @cached_property
    def _meanings(self) -> Array:
        table = np.zeros(self._shape, np.float32)
        hops = self._kb.graph.hops
        if hops and len(self.words) > 1:
            embed = RetrievalTools(self._kb).get_text_embedding
            cosine = embed(self.words[1:]) @ embed([text.spoken(h.relation) for h in hops]).T
            table[1:, :-1] = np.maximum(cosine - _UNRELATED, 0) / (1 - _UNRELATED)
        return table


@lru_cache(maxsize=4096)
def _stems_of(relation: str) -> frozenset[str]:
    return frozenset(text.terms(text.spoken(relation)))


def _parts(stem: str) -> Iterator[str]:
    """The stem, then its ends from longest to shortest: "birthplace" speaks of birth and place."""
    yield stem
    for length in range(min(len(stem) - _SHORTEST_PART + 1, 30), _SHORTEST_PART - 1, -1):
        yield from (stem[-length:], stem[:length])
