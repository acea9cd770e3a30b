"""Round trips in a walk, such as to a spouse and back, that can be left out."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations

from avatar_engine.core.example import Example
from avatar_engine.store.experience import Stored
from avatar_engine.train.flywheel.scripts import Script
from avatar_engine.train.flywheel.seeds import Seeds

Route = tuple[str, ...]
Case = tuple[Example, Stored]

_LEAST_STARTS = 5
_BEARABLE = 0.02


def shortcuts(seeds: Seeds, cases: Sequence[Case]) -> Iterator[tuple[Example, Stored, Script]]:
    """A student cannot tell beforehand whether a trip will come back to where it began. So a
    shorter route is taken only if it nearly always answers the queries that took the longer one."""
    by_route: dict[Route, list[tuple[str, Example, Stored]]] = defaultdict(list)
    for example, row in cases:
        if route := _route(row):
            by_route[route].append((row.steps[0].arguments["nodes"], example, row))
    for route, rows in by_route.items():
        if len(starts := {start for start, _, _ in rows}) < _LEAST_STARTS:
            continue
        found = {shorter for start in starts for shorter in _without_trips(seeds, start, route)}
        for shorter in sorted(found, key=lambda each: (len(each), each)):
            walks = [(seeds.walk(start, shorter), example, row) for start, example, row in rows]
            walks = [each for each in walks if each[0].ends]  # the rest are not offered it
            kept = [
                (walk, example, row)
                for walk, example, row in walks
                if walk.ends <= set(example.answer_ids)
                or walk.ends == seeds.walk(walk.start, route).ends
            ]
            enough = len({walk.start for walk, _, _ in kept}) >= _LEAST_STARTS
            if enough and len(kept) >= (1 - _BEARABLE) * len(walks):
                yield from ((e, row, seeds.script(e, [walk])) for walk, e, row in kept)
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


def _without_trips(seeds: Seeds, start: str, route: Route) -> Iterator[Route]:
    places = [seeds.walk(start, route[:hops]).ends for hops in range(len(route) + 1)]
    for out, back in combinations(range(len(places)), 2):
        if places[out] == places[back] and back - out < len(route):
            yield route[:out] + route[back:]
