"""What a model is told about a program, its knowledge base and the queries that it misses."""

import inspect
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import numpy as np

from avatar_engine.core import text
from avatar_engine.core.example import Example
from avatar_engine.core.policy import Policy
from avatar_engine.core.trajectory import Case
from avatar_engine.data.task import Task
from avatar_engine.models.prompts import render
from avatar_engine.optimizer.comparator import Epoch
from avatar_engine.retrieval import signals as s
from avatar_engine.retrieval import wording
from avatar_engine.retrieval.components import PROGRAM, SHORTLIST_SIZE
from avatar_engine.retrieval.program.ranker import Ranker
from avatar_engine.retrieval.program.scores import BatchScores
from avatar_engine.retrieval.program.shortlist import MODEL_CALLS
from avatar_engine.retrieval.signals import WHOLE
from avatar_engine.tools import sandbox

_LAYOUTS = ((14, 260), (10, 260), (8, 160), (6, 100), (3, 60), (1, 40))
"""Misses shown and the characters of a node's text, from most to least."""
_COUNTED_MISSES = 300
_MAX_HOPS = 120
_PATHS = 3
_REASONS = 4
_SOURCES = 4  # older code is described by its rule alone, to leave room for the cases
_WORDS = 8
_PHRASES = 16


class PromptBuilder:
    """Builds the prompts of the comparator's model and of the model that writes code.

    `policy` has the counted edits already, and `cases` are the epoch's training queries under it.
    """

    def __init__(
        self, ranker: Ranker, task: Task, epoch: Epoch, policy: Policy, cases: Sequence[Case]
    ) -> None:
        self._ranker, self._kb, self._policy = ranker, ranker.kb, policy
        epoch_now = replace(epoch, cases=cases)
        misses = epoch_now.negatives
        self.misses = epoch.some(misses, _COUNTED_MISSES)
        hits = epoch.some(epoch_now.positives, _LAYOUTS[0][0] // 3)
        # Two of every three are near misses: far ones often lack what any signal would need.
        near = [case for case in self.misses if case[1].ranks[0] <= policy[SHORTLIST_SIZE]]
        far = [case for case in self.misses if case[1].ranks[0] > policy[SHORTLIST_SIZE]]
        mixed = [c for trio in zip_longest(near[::2], near[1::2], far) for c in trio if c]
        self._shown = (
            [self._case(miss, succeeded=False) for miss in mixed[: _LAYOUTS[0][0]]],
            [self._case(hit, succeeded=True) for hit in hits],
        )
        nodes = self._kb.nodes
        written = [(x.id, x.recipe) for x in policy[PROGRAM] if isinstance(x.recipe, s.Code)]
        self._context = {
            "task": task,
            "policy": policy,
            "weights": {signal.id: signal.weight for signal in policy[PROGRAM]},
            "code": {name: recipe.source for name, recipe in written[-_SOURCES:]},
            "new": {rule.id for rule in policy.playbook} - {r.id for r in epoch.policy.playbook},
            "types": dict(zip(nodes.type_names, np.bincount(nodes.types).tolist(), strict=True)),
            "fields": list(nodes.fields),
            "hops": self._hops(),
            "vectors": self._kb.vectors is not None,
            "counts": [*self._counts(len(misses), len(cases)), *_phrases(cases, misses)],
            "functions": self._functions(),
            "limits": {"seconds": sandbox.SECONDS, "calls": MODEL_CALLS},
            "history": epoch.memory.comparisons,
        }

    def prompts(self, template: str, **more: Any) -> list[str]:
        """The same prompt ever more briefly."""
        misses, hits = self._shown
        return [
            render(
                __file__,
                template,
                misses=misses[:n],
                hits=hits[: n // 3],
                max_chars=max_chars,
                **self._context,
                **more,
            )
            for n, max_chars in _LAYOUTS
        ]

    def _case(self, case: Case, succeeded: bool) -> dict[str, Any]:
        """A query, its right node and, for a miss, the best wrong one."""
        example, trajectory = case
        nodes, scored = self._kb.nodes, self._ranker.score(self._policy, [example.text])
        golds = sorted(map(nodes.position, example.answer_ids), key=lambda p: -scored.scores[0, p])
        missed = next((p for p in golds if nodes.ids[p] not in trajectory.ids[:1]), golds[0])
        gold = golds[0] if succeeded or trajectory.ranks[0] > 1 else missed
        wrong = next(
            (nodes.position(i) for i in trajectory.ids if i not in example.answer_ids), None
        )
        shown = {"gold": gold, "wrong": None if succeeded else wrong}
        return {
            "query": example.text,
            "named": list(map(self._label, self._named(example))),
            "answers": len(golds),
            "gaps": _score_gaps(scored, gold, shown["wrong"]),
            **{key: p is not None and self._node(p, example, scored) for key, p in shown.items()},
        }

    def _node(self, position: int, example: Example, scored: BatchScores) -> dict[str, Any]:
        nodes, graph, index = self._kb.nodes, self._kb.graph, self._kb.index()
        content, scores = nodes.column(WHOLE)[position], scored.scores[0]
        asked = {text.stem(w): w for w in text.words(example.text) if w not in text.STOP_WORDS}
        rarity = {term: index.rarity(word) for term, word in asked.items()}
        shared = sorted(rarity.keys() & text.terms(content), key=lambda t: (-rarity[t], t))
        passages = text.chunks(" ".join(content.split()))
        paths = [(a, p) for a in self._named(example) for p in sorted(graph.paths(a, [position]))]
        fewest = min((len(labels) for _, labels in paths), default=0)
        related = defaultdict(list)
        for label, other in zip(*graph.around(position), strict=True):
            related[wording.route([graph.hops[label]])].append(nodes.label(int(other)))
        return {
            "label": self._label(position),
            "rank": int(np.sum(scores > scores[position])) + 1,
            "score": float(scores[position]),
            "words": [asked[term] for term in shared[:_WORDS]],
            "text": max(
                passages, key=lambda p: sum(rarity[t] for t in shared if t in text.terms(p))
            ),
            "edges": [
                f"{hop} {x[0] if len(x) == 1 else f'×{len(x)}'}" for hop, x in related.items()
            ],
            "paths": [
                f"{nodes.label(start)}: {wording.route(graph.hops[x] for x in labels)}"
                for start, labels in paths
                if len(labels) == fewest
            ][:_PATHS],
        }

    def _counts(self, misses: int, total: int) -> list[str]:
        """Sentences that count the kinds of misses."""
        nodes, kinds, wanted = self._kb.nodes, Counter[str](), Counter[str]()
        for example, trajectory in self.misses:
            golds, named = [nodes.position(i) for i in example.answer_ids], self._named(example)
            near = (p for n in named for p in self._kb.graph.paths(n, golds[:3]) if len(p) <= 2)
            wanted[nodes.type_names[nodes.types[golds[0]]]] += 1
            kinds["have an answer in the top 5"] += trajectory.ranks[0] <= 5
            kinds[f"have none in the top {self._policy[SHORTLIST_SIZE]}"] += (
                trajectory.ranks[0] > self._policy[SHORTLIST_SIZE]
            )
            kinds["name no entity"] += not named
            kinds["have an answer within two hops of a named entity"] += any(near)
            kinds["were won by a node of the wrong type"] += any(
                nodes.types[nodes.position(first)] not in nodes.types[golds]
                for first in trajectory.ids[:1]
            )
        lines = [f"It misses {misses} of {total} training queries."]
        if len(self.misses) < misses:
            lines[0] += f" Of {len(self.misses)} of them:"
        elif misses:
            lines[0] += " Of those:"
        lines += [f"- {count} {what}" for what, count in kinds.items() if count]
        if len(wanted) > 1:
            lines.append(
                f"- they ask for: {', '.join(f'{t} {n}' for t, n in wanted.most_common(8))}"
            )
        return lines

    def _hops(self) -> dict[str, list[str]]:
        """By the type that they start from, commonest first."""
        graph, nodes = self._kb.graph, self._kb.nodes
        leaving = sorted(range(len(graph.hops)), key=lambda label: -len(graph.leaving(label)))
        found = defaultdict(list)
        for label in leaving[:_MAX_HOPS]:
            for kind in np.unique(nodes.types[graph.leaving(label)]):
                found[nodes.type_names[kind]].append(wording.route([graph.hops[label]]))
        return dict(found)

    def _functions(self) -> list[str]:
        lines = (
            f"{name}{inspect.signature(function)}: {function.__doc__}"
            for name, function in self._ranker.shortlisted.functions.items()
        )
        return [" ".join(x.replace("collections.abc.Sequence", "list").split()) for x in lines]

    def _named(self, example: Example) -> list[int]:
        [parsed] = self._ranker.parser(self._policy)([example.text])
        exact = (mention for mention in parsed.mentions if not mention.closeness)
        return list(dict.fromkeys(node for mention in exact for node in mention.nodes[:2]))

    def _label(self, position: int) -> str:
        nodes = self._kb.nodes
        if len(nodes.type_names) == 1:
            return nodes.label(position)
        return f"{nodes.label(position)} ({nodes.type_names[nodes.types[position]]})"


def _score_gaps(scored: BatchScores, gold: int, wrong: int | None) -> list[tuple[str, float]]:
    """The parts of the score that most set the right node apart from the wrong one."""
    gaps: dict[str, float] = defaultdict(float)
    for node, sign in ((gold, 1), (wrong, -1)):
        for step in () if node is None else scored.why(0, node):
            name = step.reason if step.tool == "follow_path" else f"[{step.rules[0]}]"
            gaps[name] += sign * (step.contribution or 0)
    return sorted(gaps.items(), key=lambda gap: -abs(gap[1]))[:_REASONS]


def _phrases(cases: Sequence[Case], misses: Sequence[Case]) -> list[str]:
    """The word pairs that mark the most misses, each covering ones that the others do not."""
    holders = defaultdict(set)
    for n, (example, _) in enumerate(cases):
        for pair in text.pairs([w for w in text.words(example.text) if w not in text.STOP_WORDS]):
            holders[pair].add(n)
    missed_ids = {example.id for example, _ in misses}
    missed = {n for n, (example, _) in enumerate(cases) if example.id in missed_ids}
    left, found = set(missed), list[str]()
    common = {pair: own for pair, own in holders.items() if len(own & missed) > 2}
    while common and len(found) < _PHRASES:
        pair = max(common, key=lambda p: len(common[p] & left) ** 2 / len(common[p]))
        if len((own := common.pop(pair)) & left) > 2:
            found.append(f'"{pair}" {len(own & missed)} of {len(own)}')
        left -= own
    return [f"Misses by wording: {', '.join(found)}"] if found else []
