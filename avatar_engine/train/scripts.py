"""Scripts, which are lists of replies for an episode to take. Making one needs no model.

They come from stored trajectories, given chains and answers, and walks in a knowledge graph.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations, islice, pairwise
from sys import getsizeof
from typing import Any, NamedTuple

from avatar_engine.agents.browsing import ConstrainedMoves
from avatar_engine.agents.comparators import content
from avatar_engine.core import patterns, text, tokens
from avatar_engine.core.answers import asks_for_mark, final_answer
from avatar_engine.core.example import Example
from avatar_engine.core.memo import MB, memoized, text_bytes
from avatar_engine.core.messages import Pattern, ToolCall
from avatar_engine.core.policy import Policy
from avatar_engine.core.trajectory import Step
from avatar_engine.data import chains
from avatar_engine.models.chat import Call, Reply
from avatar_engine.models.endpoint import Endpoint
from avatar_engine.retrieval.program.ranker import Ranker
from avatar_engine.retrieval.signals import Hop
from avatar_engine.retrieval.tools.kb_tools import Browser, RetrievalTools
from avatar_engine.tools.tool import Tool
from avatar_engine.train.pool import Stored, Turn

Script = list[Reply]
Route = tuple[str, ...]
Case = tuple[Example, Stored]

_SENTENCE = re.compile(r"(?<=[.!?])\s+|\n+")
_SECOND_ROUTE = 0.5  # of the first route's score, for it to count as a second condition
_PRECISE = 0.5
_MOST_WALKS = 24
_MOST_ANSWERS = 8
_LEAST_STARTS = 5
_BEARABLE = 0.02


def calling(tool: str, arguments: Mapping[str, Any], thought: str = "") -> Reply:
    return _calling_all([ToolCall(tool, arguments)], thought)


def _calling_all(calls: Iterable[ToolCall], thought: str) -> Reply:
    written = tuple(Call(c.name, json.dumps(c.arguments, ensure_ascii=False)) for c in calls)
    length = tokens.estimate(thought + "".join(call.name + call.arguments for call in written))
    return Reply(thought, written, output_tokens=length)


def saying(text: str) -> Reply:
    return Reply(text, output_tokens=tokens.estimate(text))


def of(steps: Sequence[Step], reply: str = "") -> Script:
    """Calls that were made together become a turn each."""
    calls = [calling(step.tool, step.arguments, step.thought) for step in steps]
    return [*calls, saying(reply)] if reply else calls


def of_turn(turn: Turn) -> Reply:
    calls = [exchange.call for exchange in turn.exchanges if exchange.call]
    return _calling_all(calls, turn.text) if turn.exchanges else saying(turn.text)


def replayed(row: Stored, endpoint: Endpoint) -> Script:
    """A success as it stands, in the turns that this model would take."""
    return [*map(of_turn, row.turns(endpoint))]


def published(chain: str, tools: Mapping[str, Sequence[str]]) -> Script | None:
    """A chain in SMART's form as calls of these tools, given with their parameters' names."""
    links, final = chains.parse(chain)
    script, thoughts = Script(), list[str]()
    for link in links:
        if link.tool is None:
            thoughts.append(link.text)
            continue
        name = next((t for t in chains.TOOLS.get(link.tool, [link.tool]) if tools.get(t)), None)
        if name is None:
            return None
        script.append(calling(name, {tools[name][0]: link.text}, "\n".join(thoughts)))
        thoughts = []
    return [*script, saying("\n".join([*thoughts, f"Answer: {final}"]))] if final else None


def labelled(example: Example, search: Tool | None, has_tools: bool) -> Script | None:
    """The given answer: alone if there are no tools, or after a search that shows it."""
    answer, asked = saying(f"Answer: {example.answer}"), {"query": example.prompt}
    if not example.answer or search is None:
        return [answer] if example.answer and not has_tools else None
    found = f" {text.key(example.answer)} " in f" {text.key(search(asked, 0).text)} "
    return [calling("search", asked), answer] if found else None


def without(row: Stored, dropped: Mapping[int, int | None]) -> tuple[list[Step], str]:
    """The steps and the reply, less some steps. Later ones use the results' new labels, and what
    a dropped step repeated in its place."""
    names: dict[str, str] = {}
    kept, count = [], 0

    def renamed(text: str) -> str:
        return patterns.LABEL.sub(lambda label: names.get(label[0], label[0]), text)

    for number, step in enumerate(row.steps):
        label = patterns.result_label(step)
        if number not in dropped:
            arguments = json.loads(renamed(json.dumps(step.arguments)))
            kept.append(replace(step, arguments=arguments, thought=renamed(step.thought)))
            if label:
                names[label] = f"#{(count := count + 1)}"
        elif label and (first := dropped[number]) is not None:
            names[label] = renamed(patterns.result_label(row.steps[first]) or label)
    return kept, renamed(row.reply)


def pruned(example: Example, row: Stored, endpoint: Endpoint) -> Script | None:
    """Without its failed and redundant calls, if it has any.

    A conversation, or an episode of a user's own agent, loses only those that failed.
    """
    if not row.is_plain:
        return _without_failures(row, endpoint) if any(step.error for step in row.steps) else None
    dropped = patterns.redundant(row.steps, final_answer(row.reply))
    dropped |= {number: None for number, step in enumerate(row.steps) if step.error}
    dropped |= dict.fromkeys(_false_starts(example, row.steps))
    if not dropped:
        return None
    # What it said after a false start is about that, so the call that stays gets no thought.
    steps = [replace(s, thought="") if n - 1 in dropped else s for n, s in enumerate(row.steps)]
    return of(*without(replace(row, steps=tuple(steps)), dropped))


def _false_starts(example: Example, steps: Sequence[Step]) -> Iterator[int]:
    """Calls that the next one, of the same tool, does over: it finds what they did not, and takes
    nothing from their results."""
    for number, (step, then) in enumerate(pairwise(steps)):
        if step.tool != then.tool or patterns.result_label(step):
            continue
        new = content.tokens(step.given) - content.tokens(f"{example.prompt} {step.arguments}")
        was_empty = content.is_empty(step) and not content.is_fruitless(then)
        finds = content.answer_share(example, then) > content.answer_share(example, step)
        if was_empty or (finds and new.isdisjoint(content.tokens(str(then.arguments)))):
            yield number


def read_rightly(example: Example, row: Stored) -> Script | None:
    """The miss up to the call that showed the answer and little else, and then that answer."""
    for number, step in enumerate(row.steps):
        share = content.answer_share(example, step)
        if share == 1 or (share and "\n" not in step.given):
            return answered(example, row, row.steps[: number + 1])
    return None


def answered(example: Example, row: Stored, steps: Sequence[Step]) -> Script:
    """These steps and the given answer, in the form that the row's prompt asked for."""
    mark = "Answer: " if asks_for_mark(row.messages[0].text) else ""
    return of(steps, f"{mark}{example.answer}")


def _without_failures(row: Stored, endpoint: Endpoint) -> Script:
    script = Script()
    for turn in row.turns(endpoint):
        kept = [exchange for exchange in turn.exchanges if not exchange.as_step().error]
        if kept or not turn.exchanges:
            script.append(of_turn(turn._replace(exchanges=kept)))
    return script


def unrepeated(row: Stored) -> Script | None:
    """Without the sentences of its thoughts that the query or an earlier thought has said."""
    seen, steps = set(_SENTENCE.split(row.query)), []
    for step in row.steps:
        sentences = _SENTENCE.split(step.thought)
        new = [sentence for sentence in dict.fromkeys(sentences) if sentence not in seen]
        steps.append(replace(step, thought=" ".join(new)) if new != sentences else step)
        seen.update(filter(None, new))
    return of(steps, row.reply) if tuple(steps) != row.steps else None


def first_flaw(wrong: Stored, right: Stored) -> tuple[int | None, Pattern]:
    """The step, from 1, at which a miss leaves the way of a success, and the kind of error."""
    for number, step in enumerate(wrong.steps):
        if step.error:
            return number + 1, "aborted_execution"
        if number == len(right.steps):
            return number + 1, "redundant_call"
        if _call(step) != _call(right.steps[number]):
            return number + 1, "erroneous_reasoning"
    early = len(wrong.steps) < len(right.steps)
    return len(wrong.steps) or None, "insufficient_calls" if early else "erroneous_reasoning"


def uses_only(row: Stored, tools: Collection[str]) -> bool:
    return all(step.tool in tools or step.error for step in row.steps)


def _call(step: Step) -> tuple[str, Mapping[str, Any]]:
    return step.tool, step.arguments


class Walk(NamedTuple):
    start: str
    relations: tuple[str, ...]
    ends: frozenset[str]


def _walk_bytes(walk: Walk) -> int:
    return getsizeof(walk.ends) + text_bytes(walk.ends)


class GraphScripts:
    """Scripts that walk a graph to the training answers. Each is then run and scored as usual."""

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
