"""Drawing queries of several forms, each by starting from its answer.

| form | for example |
|---|---|
| relational | STaRK's kind: one or two hops from an entity, most often with a second condition |
| question | "What did Voss write?", "kinds of novel" |
| terse | "Voss's books", "book with Voss and Dunmere", "book with Voss but no Dunmere" |
| lookup | a name, a synonym or a description, alone |
| numeric | a condition, with a limit on a number or a superlative |
"""

import random
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from avatar_engine.core import text
from avatar_engine.data.config import Wording
from avatar_engine.data.synth.clauses import Clause, Clauses
from avatar_engine.data.synth.writer import QueryWriter
from avatar_engine.retrieval.knowledge.base import KnowledgeBase

_MOST_ANSWERS, _MOST_OF_A_LIST = 10, 200
_PATIENCE, _TRIES = 200, 30
_SINGLE_CONDITION = 0.25


class Query(NamedTuple):
    words: str
    answers: frozenset[int]
    clauses: Sequence[Clause]


Maker = Callable[[int, str], Query | None]
"""Makes a query that a node answers, for a split."""


class Generator:
    def __init__(
        self, kb: KnowledgeBase, synonyms: Mapping[int, Sequence[str]], wording: Wording, seed: int
    ) -> None:
        self._kb, self._rng = kb, random.Random(seed)
        self._writer = QueryWriter(wording, self._rng)
        self._clauses = Clauses(kb, synonyms, self._writer, self._rng, seed)
        self._asked: set[object] = set()
        candidates = np.isfinite(kb.nodes.blank_scores)
        groups = (
            np.flatnonzero(kb.nodes.of_type(kind) & candidates) for kind in kb.nodes.type_names
        )
        self._by_type = [group.tolist() for group in groups if len(group) > _MOST_ANSWERS] or [
            np.flatnonzero(candidates).tolist()
        ]
        has_edges, has_numbers = len(kb.graph) > 0, bool(kb.measures.fields)
        self._forms = {
            "relational": (self._relational, 0.4 * has_edges),
            "question": (self._question, 0.1 * has_edges),
            "terse": (self._terse, 0.32 * has_edges),
            "lookup": (self._lookup, 0.18),
            "numeric": (self._numeric, 0.25 * has_numbers),
        }

    def rows(self, split: str, count: int) -> list[dict[str, object]]:
        rows: list[dict[str, object]] = []
        failures, ids = 0, self._kb.nodes.ids
        while len(rows) < count and failures < _PATIENCE:
            # Stay with one type and template for a while, or the easiest would crowd out the rest.
            [form] = self._rng.choices(
                list(self._forms), [share for _, share in self._forms.values()]
            )
            nodes, make = self._rng.choice(self._by_type), self._forms[form][0]()
            attempts = (make(self._rng.choice(nodes), split) for _ in range(_TRIES))
            query = next(filter(self._is_new, filter(None, attempts)), None)
            failures = 0 if query else failures + 1
            if query:
                rows.append(
                    {
                        "id": f"{split}-{len(rows) + 1}",
                        "query": self._writer.as_typed(query.words),
                        "answer_ids": [ids[node] for node in sorted(query.answers)],
                        "anchors": [ids[node] for node in _anchors(query.clauses)],
                        "form": form,
                    }
                )
        return rows

    def _is_new(self, query: Query) -> bool:
        marks = {(query.answers, *_anchors(query.clauses)), text.key(query.words)}
        if is_new := self._asked.isdisjoint(marks):
            self._asked |= marks
        return is_new and all(map(self._kb.nodes.is_candidate, query.answers))

    def _relational(self) -> Maker:
        clauses, rng = self._clauses, self._rng
        hops, other = (
            rng.choice((1, 1, 1, 2)),
            rng.choice((clauses.relational, clauses.textual, clauses.synonym)),
        )
        count = 1 if rng.random() < _SINGLE_CONDITION else 2

        def make(gold: int, split: str) -> Query | None:
            second = [other(gold, split)] if count == 2 else []
            if None in second:
                return None
            found = [each for each in (clauses.relational(gold, split, hops), *second) if each]
            most = _MOST_OF_A_LIST if count == hops == 1 else _MOST_ANSWERS
            if len(found) < count or not (answers := _answers(found, most)):
                return None
            return Query(
                self._writer.query(self._type(gold), [c.words for c in found]), answers, found
            )

        return make

    def _terse(self) -> Maker:
        hops, count = self._rng.choice((1, 1, 1, 1, 2)), self._rng.choice((1, 2))
        excludes = count == 2 and hops == 1 and self._rng.random() < 0.15

        def make(gold: int, split: str) -> Query | None:
            found: list[Clause] = []
            for length in (hops, 1)[:count]:
                if not (clause := self._clauses.bare(gold, split, length)):
                    return None
                found.append(clause)
            kind, names = self._type(gold), [clause.words for clause in found]
            if not (answers := _answers(found, _MOST_OF_A_LIST)):
                return None
            if not excludes:
                return Query(self._writer.terse(kind, names), answers, found)
            rest = found[0].matches - answers
            is_short = len(rest) <= _MOST_OF_A_LIST
            return Query(self._writer.excluding(kind, *names), rest, found) if is_short else None

        return make

    def _lookup(self) -> Maker:
        clauses = self._clauses
        [maker] = self._rng.choices(
            (clauses.named, clauses.described, clauses.in_other_words), (3, 1, 6)
        )

        def make(gold: int, split: str) -> Query | None:
            clause = maker(self._better_known(gold), split)
            if (
                not clause
                or clause.anchor not in clause.matches
                or len(clause.matches) > _MOST_ANSWERS
            ):
                return None
            is_known = bool(self._kb.linker.called(clause.words))
            if is_known and self._rng.random() < 0.9:  # these teach least
                return None
            return Query(
                self._writer.lookup(self._type(min(clause.matches)), clause.words, is_known),
                clause.matches,
                [clause],
            )

        return make

    def _better_known(self, node: int) -> int:
        """Half of the time a neighbour, since people ask more about what has many edges."""
        others = self._kb.graph.around(node)[1].tolist()
        return self._rng.choice(others) if others and self._rng.random() < 0.5 else node

    def _question(self) -> Maker:
        def make(gold: int, split: str) -> Query | None:
            clause = self._clauses.asked(gold, split)
            answers = clause and _answers([clause], _MOST_OF_A_LIST)
            return Query(clause.words, answers, [clause]) if clause and answers else None

        return make

    def _numeric(self) -> Maker:
        clauses, high = self._clauses, self._rng.choice((True, False, None, None))
        condition = self._rng.choice((clauses.relational, clauses.textual))

        def make(gold: int, split: str) -> Query | None:
            if not ((first := condition(gold, split)) and (field := clauses.numeric_field(gold))):
                return None
            types, values = self._kb.nodes.types, self._kb.measures.fields[field].values
            pool = [n for n in first.matches if types[n] == types[gold] and np.isfinite(values[n])]
            second = clauses.limited(gold, split)
            if high is not None:
                end = (max if high else min)(values[pool])
                best = frozenset(node for node in pool if values[node] == end)
                second = Clause(self._writer.extreme(field, high), best)
            scope = Clause(first.words, frozenset(pool), first.anchor)
            if not second or not (answers := _answers([scope, second], _MOST_OF_A_LIST)):
                return None
            return Query(
                self._writer.query(self._type(gold), [first.words, second.words]), answers, [first]
            )

        return make

    def _type(self, node: int) -> str:
        return self._kb.nodes.type_names[self._kb.nodes.types[node]]


def _anchors(clauses: Sequence[Clause]) -> list[int]:
    return sorted(clause.anchor for clause in clauses if clause.anchor is not None)


def _answers(clauses: Sequence[Clause], most: int) -> frozenset[int] | None:
    """None if there are too many, if one is an anchor, or if a second clause adds nothing."""
    first, *others = clauses
    answers = first.matches
    for second in others:
        answers = first.matches & second.matches
        is_needed = answers < first.matches and (answers < second.matches or second.anchor is None)
        if not is_needed or (second.anchor == first.anchor and first.anchor is not None):
            return None
    return answers if len(answers) <= most and answers.isdisjoint(_anchors(clauses)) else None
