"""STaRK-style queries for any knowledge base, with exact answers and no language model.

Most queries join two conditions. The first is relational: one or two hops from an *anchor* entity.
The second is a phrase from the answer's text, a synonym of the answer, or a second anchor.
"""

import logging
import random
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from avatar_engine.core import text
from avatar_engine.core.data import digest
from avatar_engine.core.errors import InputError
from avatar_engine.core.progress import progress
from avatar_engine.data.config import TaskConfig, Wording, write_config
from avatar_engine.data.knowledge_files import write_knowledge, write_rows
from avatar_engine.data.rows import column_key
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.knowledge.nodes import DEFAULT_TYPE
from avatar_engine.retrieval.signals import Hop

log = logging.getLogger(__name__)

_SHARES = {"train": 0.6, "val": 0.15, "test": 0.25}
_LARGEST_POOL = 300
_MOST_ANSWERS = 10
_PATIENCE = 200
_SINGLE_CONDITION = 0.1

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


@dataclass(frozen=True)
class Clause:
    words: str
    matches: frozenset[int]
    anchor: int | None = None


Maker = Callable[[int, str], Clause | None]
"""Makes a condition that a node meets, for a split."""


def synthesize(
    kb: KnowledgeBase,
    folder: Path,
    config: TaskConfig,
    *,
    queries: int,
    seed: int,
    synonyms: str | None = None,
) -> dict[str, int]:
    """Write a whole task into `folder`, and return how many queries each split got.

    `synonyms` is a field of other names. Queries use them, and the task's nodes leave them out,
    so that they have to be understood rather than looked up.
    """
    withheld: dict[int, list[str]] = {}
    if synonyms is not None:
        synonyms = column_key(synonyms)
        for node, names in enumerate(kb.nodes.column(synonyms)):
            withheld[node] = [name.strip() for name in re.split("[;|]", names) if name.strip()]
        kb = _without(kb, synonyms)
    if not len(kb.graph):
        raise InputError("queries are made from relations, and there are none. Add an edges file.")

    generator = _Generator(kb, withheld, config.synth, seed)
    with progress("Making queries", queries) as advance:
        splits = {}
        for split, share in _SHARES.items():
            splits[split] = generator.rows(split, max(1, round(share * queries)))
            advance(len(splits[split]))
    counts = {split: len(rows) for split, rows in splits.items()}
    if not all(counts.values()):
        raise InputError(
            "this knowledge base is too small or too sparse for queries in three splits. "
            "Add nodes, edges or node texts."
        )
    if sum(counts.values()) < queries - 2:
        log.warning("Only %d different queries could be made.", sum(counts.values()))
    for split, rows in splits.items():
        write_rows(folder / f"{split}.jsonl", rows)
    write_knowledge(folder, kb)
    write_config(
        folder,
        synthetic=True,
        **config.model_dump(include={"description", "embedding_model", "candidates"}),
    )
    return counts


class _Generator:
    """Draws queries by walking back from an answer. Each anchor belongs to one split."""

    def __init__(
        self, kb: KnowledgeBase, synonyms: Mapping[int, Sequence[str]], wording: Wording, seed: int
    ) -> None:
        self._kb, self._synonyms, self._seed = kb, synonyms, seed
        self._rng = random.Random(seed)
        self._writer = _QueryWriter(wording, self._rng)
        self._asked: set[object] = set()
        self._bearers: dict[str, set[int]] = defaultdict(set)
        for node, name in enumerate(kb.nodes.names):
            for variant in (name, *kb.nodes.aliases[node], *synonyms.get(node, ())):
                self._bearers[text.key(variant)].add(node)
        linked = kb.graph.degree > 0
        linked &= True if kb.nodes.candidates is None else kb.nodes.candidates
        groups = (np.flatnonzero(kb.nodes.of_type(kind) & linked) for kind in kb.nodes.type_names)
        self._by_type = [group.tolist() for group in groups if len(group) > _MOST_ANSWERS] or [
            np.flatnonzero(linked).tolist()
        ]

    def rows(self, split: str, count: int) -> list[dict[str, object]]:
        rows: list[dict[str, object]] = []
        failures = 0
        while len(rows) < count and failures < _PATIENCE:
            # Stay with one type and template for a while, or the easiest would crowd out the rest.
            nodes, hops = self._rng.choice(self._by_type), self._rng.choice((1, 1, 1, 2))
            second: Maker | None = self._rng.choice(
                (self._relational, self._textual, self._synonym)
            )
            if self._rng.random() < _SINGLE_CONDITION:
                second = None
            attempts = (self._row(split, self._rng.choice(nodes), hops, second) for _ in range(30))
            row = next(filter(None, attempts), None)
            failures = 0 if row else failures + 1
            if row:
                rows.append({"id": f"{split}-{len(rows) + 1}", **row})
        return rows

    def _row(
        self, split: str, gold: int, hops: int, other: Maker | None
    ) -> dict[str, object] | None:
        nodes = self._kb.nodes
        second = other(gold, split) if other else None
        if (other and not second) or not (first := self._relational(gold, split, hops)):
            return None
        clauses, answers = [first], first.matches
        if second:
            clauses, answers = [first, second], first.matches & second.matches
            needed = answers < first.matches and (answers < second.matches or second.anchor is None)
            if not needed or second.anchor == first.anchor:
                return None
        anchors = sorted(clause.anchor for clause in clauses if clause.anchor is not None)
        if len(answers) > _MOST_ANSWERS or not answers.isdisjoint(anchors):
            return None
        query = self._writer.query(nodes[gold].type, [clause.words for clause in clauses])
        marks = {(answers, *anchors), text.key(query)}
        if not self._asked.isdisjoint(marks):
            return None
        self._asked |= marks
        return {
            "query": query,
            "answer_ids": [nodes.ids[node] for node in sorted(answers)],
            "anchors": [nodes.ids[node] for node in anchors],
        }

    def _relational(self, gold: int, split: str, hops: int = 1) -> Clause | None:
        """Walk back from the answer to an anchor that belongs to this split."""
        graph, rng = self._kb.graph, self._rng
        anchor, labels = gold, list[int]()
        for _ in range(hops):
            ways, others = graph.around(anchor)
            way = rng.choice(np.unique(ways).tolist())
            arrival, anchor = anchor, rng.choice(others[ways == way].tolist())
            ways, others = graph.around(anchor)
            labels.insert(0, rng.choice(ways[others == arrival].tolist()))
        if anchor == gold or self._split_of(anchor) != split or not (name := self._name(anchor)):
            return None
        pool = graph.sets([anchor])
        for label in labels:
            pool = graph.follow(pool, label)
        if pool.nnz > _LARGEST_POOL:
            return None
        words = self._writer.related(name, [graph.hops[label] for label in labels])
        return Clause(words, frozenset(pool.indices.tolist()), anchor)

    def _textual(self, gold: int, split: str) -> Clause | None:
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

    def _synonym(self, gold: int, split: str) -> Clause | None:
        own = text.key(self._kb.nodes.names[gold])
        if not (names := [name for name in self._synonyms.get(gold, ()) if text.key(name) != own]):
            return None
        name = self._rng.choice(names)
        return Clause(
            self._writer.called(_uncapitalized(name)), frozenset(self._bearers[text.key(name)])
        )

    def _name(self, node: int) -> str | None:
        """One of the node's names that no other node has; more often than not a synonym."""
        nodes, rng = self._kb.nodes, self._rng
        names = [nodes.names[node], nodes.names[node], *nodes.aliases[node][:2]]
        if (synonyms := self._synonyms.get(node)) and rng.random() < 2 / 3:
            names = [_uncapitalized(name) for name in synonyms]
        name = rng.choice(names)
        return name if text.key(name) and self._bearers[text.key(name)] == {node} else None

    def _split_of(self, node: int) -> str:
        place = int(digest([str(self._seed), self._kb.nodes.ids[node]])[:8], 16) / 16**8
        return list(_SHARES)[int(np.searchsorted(np.cumsum([*_SHARES.values()])[:-1], place))]


def _uncapitalized(name: str) -> str:
    return name[0].lower() + name[1:] if name[1:].islower() else name


def _without(kb: KnowledgeBase, field: str) -> KnowledgeBase:
    nodes = (kb.nodes[position] for position in range(len(kb.nodes)))
    kept = [replace(n, fields={k: v for k, v in n.fields.items() if k != field}) for n in nodes]
    return KnowledgeBase(kept, kb.edges(), kb.vectors_by_id(), candidates=kb.nodes.candidate_types)


class _QueryWriter:
    """Puts a query's conditions into varied English."""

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
