"""The conditions that generated queries are made of, each with exactly the nodes that meet it."""

import random
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from avatar_engine.core import text
from avatar_engine.core.data import digest
from avatar_engine.data.synth.writer import QueryWriter
from avatar_engine.retrieval.knowledge.base import KnowledgeBase

SHARES = {"train": 0.6, "val": 0.15, "test": 0.25}
_LARGEST_POOL = 2000
_SHORTENED, _MOST_NAMESAKES = 0.15, 30


@dataclass(frozen=True)
class Clause:
    """An *anchor* is the entity that it names. Each anchor belongs to one split."""

    words: str
    matches: frozenset[int]
    anchor: int | None = None


class Clauses:
    """Each method makes a condition that the node `gold` meets, for a split, if it can."""

    def __init__(
        self,
        kb: KnowledgeBase,
        synonyms: Mapping[int, Sequence[str]],
        writer: QueryWriter,
        rng: random.Random,
        seed: int,
    ) -> None:
        self._kb, self._synonyms, self._writer = kb, synonyms, writer
        self._rng, self._seed = rng, seed
        self._bearers: dict[str, set[int]] = defaultdict(set)
        for node, name in enumerate(kb.nodes.names):
            for variant in (name, *kb.nodes.aliases[node], *synonyms.get(node, ())):
                self._bearers[text.key(variant)].add(node)

    def relational(self, gold: int, split: str, hops: int = 1) -> Clause | None:
        if not (walk := self._walk(gold, split, hops)):
            return None
        found, labels = walk
        words = self._writer.related(found.words, [self._kb.graph.hops[x] for x in labels])
        return Clause(words, found.matches, found.anchor)

    def bare(self, gold: int, split: str, hops: int = 1) -> Clause | None:
        """Its words are the anchor's name alone, where no other route could be meant."""
        if not (walk := self._walk(gold, split, hops)):
            return None
        (found, labels), graph, types = walk, self._kb.graph, self._kb.nodes.types
        assert found.anchor is not None
        ways, others = graph.around(found.anchor)
        direct = set(ways[types[others] == types[gold]].tolist())
        is_clear = direct == (set(labels) if hops == 1 else set())
        return found if is_clear and types[found.anchor] != types[gold] else None

    def asked(self, gold: int, split: str) -> Clause | None:
        """Its words are a whole question about one relation."""
        if not (walk := self._walk(gold, split, 1)):
            return None
        found, [label] = walk
        question = self._writer.by_relation(found.words, self._kb.graph.hops[label])
        return Clause(question, found.matches, found.anchor) if question else None

    def in_other_words(self, gold: int, split: str) -> Clause | None:
        if self._split_of(gold) != split or not (names := self._synonyms.get(gold)):
            return None
        name = self._rng.choice(names)
        return Clause(_uncapitalized(name), frozenset(self._bearers[text.key(name)]), gold)

    def named(self, gold: int, split: str) -> Clause | None:
        """One of its names, with every node that the name may mean."""
        if self._split_of(gold) != split or not (named := self._name(gold)):
            return None
        return Clause(named[0], frozenset(named[1]), gold)

    def described(self, gold: int, split: str) -> Clause | None:
        """Most of the words of the first sentence of its text."""
        node = self._kb.nodes[gold]
        sentence = re.split(r"[.;]\s|\n", node.text.removeprefix(node.name).strip(" .:"))[0]
        phrase = " ".join(word for word in sentence.split()[:16] if self._rng.random() < 0.8)
        if self._split_of(gold) != split or len(text.terms(phrase)) < 4:
            return None
        return Clause(
            phrase.rstrip(".,"), frozenset(self._kb.index().holding(phrase).tolist()), gold
        )

    def textual(self, gold: int, split: str) -> Clause | None:
        """A few consecutive words of the answer's text that are not its name."""
        node = self._kb.nodes[gold]
        sentence = self._rng.choice(re.split(r"[.,;:()]\s|[()]", node.text))
        words, length = sentence.strip(" .").split(), self._rng.randint(2, 4)
        start = self._rng.randrange(max(1, len(words) - length + 1))
        chosen = words[start : start + length]
        phrase = " ".join(chosen)
        if len(chosen) < 2 or not (text.terms(chosen[0]) and text.terms(chosen[-1])):
            return None
        if set(text.terms(phrase)) <= set(text.terms(node.name)):
            return None
        index = self._kb.index()
        matches = frozenset(index.holding(phrase).tolist())
        return Clause(self._writer.mentions(phrase), matches) if gold in matches else None

    def synonym(self, gold: int, split: str) -> Clause | None:
        own = text.key(self._kb.nodes.names[gold])
        if not (names := [name for name in self._synonyms.get(gold, ()) if text.key(name) != own]):
            return None
        name = self._rng.choice(names)
        return Clause(
            self._writer.called(_uncapitalized(name)), frozenset(self._bearers[text.key(name)])
        )

    def limited(self, gold: int, split: str) -> Clause | None:
        """Round limits on one of its numbers, that no node's value falls on."""
        if not (field := self.numeric_field(gold)):
            return None
        values, label = self._kb.measures.fields[field]
        known, side = values[np.isfinite(values)], self._rng.choice(("low", "high", "both"))
        drawn = sorted(float(f"{self._rng.choice(known):.2g}") for _ in range(4))
        low = max((x for x in drawn if x < values[gold] and side != "high"), default=-np.inf)
        high = min((x for x in drawn if x > values[gold] and side != "low"), default=np.inf)
        if np.isinf([low, high]).all() or np.isin([low, high], known).any():
            return None
        form = f"{label}{{}}" if label in ("$", "£", "€") else f"{{}} {label}".strip()
        ends = (
            form.format(f"{x:f}".rstrip("0").rstrip(".")) if np.isfinite(x) else None
            for x in (low, high)
        )
        matches = np.flatnonzero((values > low) & (values < high))
        return Clause(self._writer.limited(field, *ends), frozenset(matches.tolist()))

    def numeric_field(self, gold: int) -> str | None:
        fields = self._kb.measures.fields.items()
        own = [
            name for name, each in fields if np.isfinite(each.values[gold]) and not each.are_dates
        ]
        return self._rng.choice(own) if own else None

    def _walk(self, gold: int, split: str, hops: int) -> tuple[Clause, list[int]] | None:
        """Walk back from the answer to an anchor of this split. Gives its name, and the labels."""
        graph, rng = self._kb.graph, self._rng
        if not graph.degree[gold]:
            return None
        anchor, labels = gold, list[int]()
        for _ in range(hops):
            ways, others = graph.around(anchor)
            way = rng.choice(np.unique(ways).tolist())
            arrival, anchor = anchor, rng.choice(others[ways == way].tolist())
            ways, others = graph.around(anchor)
            labels.insert(0, rng.choice(ways[others == arrival].tolist()))
        if anchor == gold or self._split_of(anchor) != split or not (named := self._name(anchor)):
            return None
        pool = graph.sets(named[1])
        for label in labels:
            pool = graph.follow(pool, label)
        if pool.nnz > _LARGEST_POOL:
            return None
        name = self._writer.introduced(named[0], self._kb.nodes[anchor].type)
        return Clause(name, frozenset(pool.indices.tolist()), anchor), labels

    def _name(self, node: int) -> tuple[str, list[int]] | None:
        """A name that no other node has, more often than not a synonym; or now and then its start.

        Also gives the nodes that it may mean.
        """
        nodes, rng = self._kb.nodes, self._rng
        names = [
            nodes.names[node],
            nodes.names[node],
            *rng.sample(nodes.aliases[node], min(2, len(nodes.aliases[node]))),
        ]
        if (synonyms := self._synonyms.get(node)) and rng.random() < 2 / 3:
            names = [_uncapitalized(name) for name in synonyms]
        elif rng.random() < _SHORTENED and (shortened := self._shortened(node)):
            return shortened
        name = rng.choice(names)
        return (
            (name, [node]) if text.key(name) and self._bearers[text.key(name)] == {node} else None
        )

    def _shortened(self, node: int) -> tuple[str, list[int]] | None:
        """Without what follows a comma, or without its common last words."""
        nodes, index = self._kb.nodes, self._kb.index("name")
        words = nodes.names[node].split(",")[0].split()
        while len(words) > 1 and index.count(words[-1]) > 10 * index.count(words[0]):
            words.pop()
        start = " ".join(words)
        meant = [n for n in index.holding(start).tolist() if nodes.types[n] == nodes.types[node]]
        is_sound = node in meant and len(meant) <= _MOST_NAMESAKES
        return (start, meant) if is_sound and text.key(start) not in self._bearers else None

    def _split_of(self, node: int) -> str:
        place = int(digest([str(self._seed), self._kb.nodes.ids[node]])[:8], 16) / 16**8
        return list(SHARES)[int(np.searchsorted(np.cumsum([*SHARES.values()])[:-1], place))]


def _uncapitalized(name: str) -> str:
    return name[0].lower() + name[1:] if name[1:].islower() else name
