"""Scripts that need no model: a program's routes, a search of the graph, and given answers."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import combinations, islice
from sys import getsizeof
from typing import NamedTuple

from avatar_engine.agents.moves import Moves
from avatar_engine.core import text
from avatar_engine.core.example import Example
from avatar_engine.core.memo import MB, memoized, text_bytes
from avatar_engine.core.policy import Policy
from avatar_engine.retrieval.program.ranker import Ranker
from avatar_engine.retrieval.signals import Hop
from avatar_engine.retrieval.tools.browsing import Browser
from avatar_engine.retrieval.tools.scoring import RetrievalTools
from avatar_engine.tools.tool import Tool
from avatar_engine.train.flywheel.scripts import Script, calling, saying

_SECOND_ROUTE = 0.5  # of the first route's score, for it to count as a second condition
_PRECISE = 0.5
_MOST_WALKS = 24
_MOST_ANSWERS = 8


class Walk(NamedTuple):
    start: str
    relations: tuple[str, ...]
    ends: frozenset[str]


def _walk_bytes(walk: Walk) -> int:
    return getsizeof(walk.ends) + text_bytes(walk.ends)


class Seeds:
    """These know the training answers. Each script is then run and scored like any other."""

    def __init__(self, browser: Browser, moves: Moves, tools: Collection[str]) -> None:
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


def labelled(example: Example, search: Tool | None, has_tools: bool) -> Script | None:
    """The given answer: alone if there are no tools, or after a search that shows it."""
    answer, asked = saying(f"Answer: {example.answer}"), {"query": example.prompt}
    if not example.answer or search is None:
        return [answer] if example.answer and not has_tools else None
    found = f" {text.key(example.answer)} " in f" {text.key(search(asked, 0).text)} "
    return [calling("search", asked), answer] if found else None
