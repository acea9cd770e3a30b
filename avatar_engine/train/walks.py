"""Scripts that walk a knowledge graph to the training answers."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import combinations, islice
from sys import getsizeof
from typing import NamedTuple

from avatar_engine.agents.browsing import ConstrainedMoves
from avatar_engine.core import text
from avatar_engine.core.example import Example
from avatar_engine.core.memo import MB, memoized, text_bytes
from avatar_engine.core.policy import Policy
from avatar_engine.retrieval.program.ranker import Ranker
from avatar_engine.retrieval.signals import Hop
from avatar_engine.retrieval.tools.kb_tools import Browser, RetrievalTools
from avatar_engine.train.pool import Stored
from avatar_engine.train.scripts import Case, Script, calling, saying

Route = tuple[str, ...]

_SECOND_ROUTE = 0.5  # of the first route's score, for it to count as a second condition
_PRECISE = 0.5
_MOST_WALKS = 24
_MOST_ANSWERS = 8
_LEAST_STARTS = 5
_BEARABLE = 0.02


class Walk(NamedTuple):
    start: str
    relations: tuple[str, ...]
    ends: frozenset[str]


def _walk_bytes(walk: Walk) -> int:
    return getsizeof(walk.ends) + text_bytes(walk.ends)


class GraphScripts:
    """Each script is then run and scored as usual."""

    def __init__(self, browser: Browser, moves: ConstrainedMoves, tools: Collection[str]) -> None:
        self._browser, self._kb, self._moves, self._tools = browser, browser.kb, moves, tools
        self._follow = RetrievalTools(browser.kb).follow_path
        self._walks = memoized(self._walk, 128 * MB, _walk_bytes)

    def routes(self, guide: Policy, examples: Sequence[Example]) -> Iterator[Script | None]:
        """The way by which the program reaches the right node that it ranks highest."""
        actor = Ranker(self._kb)
        for batch in actor.batches(len(examples)):
            scored = actor.score(guide, [examples[n].text for n in batch])
            for row, example in enumerate(examples[n] for n in batch):
                answers = map(self._kb.nodes.position, example.answer_ids)
                best = max(answers, key=scored.scores[row].__getitem__)
                steps = [step for step in scored.why(row, best) if step.tool == "follow_path"]
                walks = [
                    self.walk(
                        self._moves.name(step.arguments["start"]),
                        tuple(Hop(**hop).name for hop in step.arguments["hops"]),
                    )
                    for step in steps[:2]
                    if (step.contribution or 0) >= _SECOND_ROUTE * (steps[0].contribution or 0)
                ]
                yield self.script(example, walks) if walks else None

    def explored(self, example: Example) -> Script | None:
        """The valid calls that lead most surely to the answers: a walk, two walks, or a search.

        Of walks that do equally well, it takes the one whose relations the query names.
        """
        right, asked = set(example.answer_ids), Counter(text.terms(example.prompt))

        def unnamed(relations: Sequence[str]) -> tuple[float, ...]:
            words = Counter(text.terms(text.spoken(" ".join(relations))))
            backwards = sum(relation.startswith("inverse ") for relation in relations)
            return -(words & asked).total(), backwards, len(relations)

        def precision(walks: Sequence[Walk]) -> float:
            ends = frozenset.intersection(*(walk.ends for walk in walks))
            return len(ends & right) / max(1, len(ends))

        found = sorted(self._paths(example), key=lambda path: (unnamed(path[1]), path))
        walks = [self.walk(*path) for path in found[:_MOST_WALKS]]
        ways: list[Sequence[Walk]] = [[walk] for walk in walks]
        ways += [(a, b) for a, b in combinations(walks, 2) if a.start != b.start]
        if (best := max(ways, key=precision, default=None)) and precision(best) >= _PRECISE:
            return self.script(example, best)
        if "search" in self._tools:
            return [calling("search", {"query": example.prompt}), saying("Answer: #1")]
        return None

    def _paths(self, example: Example) -> set[tuple[str, tuple[str, ...]]]:
        if "follow" not in self._tools:
            return set()
        graph, at = self._kb.graph, self._kb.nodes.position
        ends = [*map(at, islice(example.answer_ids, _MOST_ANSWERS))]
        return {
            (name, tuple(graph.hops[label].name for label in labels))
            for name in self._moves.named(example.prompt)
            for node in self._browser.resolve(name)
            for labels in graph.paths(at(node), ends)
        }

    def walk(self, start: str, relations: tuple[str, ...]) -> Walk:
        return self._walks((start, relations))

    def _walk(self, path: tuple[str, tuple[str, ...]]) -> Walk:
        start, relations = path
        ends = self._browser.resolve(start)
        if relations:
            ends = self._follow([*self.walk(start, relations[:-1]).ends], relations[-1:])
        return Walk(start, relations, frozenset(ends))

    def script(self, example: Example, walks: Sequence[Walk]) -> Script:
        """Two walks go in the order in which the query names their starts."""
        script, labels = Script(), {}
        asked = text.key(example.prompt)
        for walk in sorted(walks, key=lambda walk: asked.find(text.key(walk.start))):
            source = walk.start
            for relation in walk.relations:
                script.append(calling("follow", {"nodes": source, "relation": relation}))
                source = labels[walk] = f"#{len(script)}"
        least = min(walks, key=lambda walk: len(walk.ends))
        narrower = any(not least.ends <= walk.ends for walk in walks)
        answer = " & ".join(labels.values()) if narrower else labels[least]
        return [*script, saying(f"Answer: {answer}")]


def shortcuts(
    graph: GraphScripts, cases: Sequence[Case]
) -> Iterator[tuple[Example, Stored, Script]]:
    """Scripts without a round trip, such as to a spouse and back.

    A student cannot tell beforehand whether a trip will come back to where it began. So a
    shorter route is taken only if it nearly always answers the queries that took the longer one.
    """
    by_route: dict[Route, list[tuple[str, Example, Stored]]] = defaultdict(list)
    for example, row in cases:
        if route := _route(row):
            by_route[route].append((row.steps[0].arguments["nodes"], example, row))
    for route, rows in by_route.items():
        if len(starts := {start for start, _, _ in rows}) < _LEAST_STARTS:
            continue
        found = {shorter for start in starts for shorter in _without_trips(graph, start, route)}
        for shorter in sorted(found, key=lambda each: (len(each), each)):
            walks = [(graph.walk(start, shorter), example, row) for start, example, row in rows]
            walks = [each for each in walks if each[0].ends]  # the rest are not offered it
            kept = [
                (walk, example, row)
                for walk, example, row in walks
                if walk.ends <= set(example.answer_ids)
                or walk.ends == graph.walk(walk.start, route).ends
            ]
            enough = len({walk.start for walk, _, _ in kept}) >= _LEAST_STARTS
            if enough and len(kept) >= (1 - _BEARABLE) * len(walks):
                yield from ((e, row, graph.script(e, [walk])) for walk, e, row in kept)
                break


def _route(row: Stored) -> Route:
    """Its relations, if it only followed one after another and answered with where they led."""
    sources = [step.arguments.get("nodes") for step in row.steps]
    plain = all(step.tool == "follow" and not (step.error or step.thought) for step in row.steps)
    chained = sources[1:] == [f"#{number}" for number in range(1, len(sources))]
    if (
        plain
        and chained
        and row.reply == f"Answer: #{len(sources)}"
        and isinstance(sources[0], str)
    ):
        return tuple(step.arguments["relation"] for step in row.steps)
    return ()


def _without_trips(graph: GraphScripts, start: str, route: Route) -> Iterator[Route]:
    places = [graph.walk(start, route[:hops]).ends for hops in range(len(route) + 1)]
    for out, back in combinations(range(len(places)), 2):
        if places[out] == places[back] and back - out < len(route):
            yield route[:out] + route[back:]
