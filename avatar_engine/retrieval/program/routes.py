"""Routes from the entities that queries name: finding the good ones, and scoring them.

A route is a start node and up to three hops. Its score is the weighted sum of the route signals,
and it lifts every node at its end. `RouteSignals` finds routes by beam search.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from itertools import compress

import numpy as np
from scipy import sparse

from avatar_engine.core.data import Array
from avatar_engine.core.memo import by_identity
from avatar_engine.retrieval import signals as s
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.knowledge.sparse import stacked
from avatar_engine.retrieval.parsing.query import ParsedQuery, conditions
from avatar_engine.retrieval.program.cues import CueMatcher, is_cue, is_placement

BASE_SCORE = -4.0
"""Where a route's score starts: so low that one with nothing for it adds next to nothing."""
_BEAM = 32
_WALK_EDGES = 1_000
_PATH_EDGES = 200_000
_GUESS_EDGES, _GUESS_HOPS = 3_000, 2  # a guess has several starts, and is often wrong
NEGLIGIBLE_SCORE = -5.3  # it would add 0.005


@dataclass(frozen=True)
class Routes:
    """A row per route. `labels` is padded with -1, and `size` counts the nodes at its end.

    A route is `narrow` if none of its steps is too wide for a walk. `link` is how surely the query
    names its start.
    """

    query: Array
    mention: Array
    start: Array
    link: Array
    labels: Array
    size: Array
    narrow: Array

    def __len__(self) -> int:
        return len(self.query)

    def __getitem__(self, rows: Array | slice) -> "Routes":
        return Routes(*(getattr(self, field.name)[rows] for field in fields(self)))

    @classmethod
    def join(cls, parts: Sequence["Routes"]) -> "Routes":
        return cls(*(np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(cls)))

    @cached_property
    def length(self) -> Array:
        return (self.labels >= 0).sum(axis=1)

    @cached_property
    def last(self) -> Array:
        return self.labels[np.arange(len(self)), self.length - 1]


def opens_routes(signal: s.Signal) -> bool:
    """Routes are followed only where a signal that opens them covers them."""
    is_opener = isinstance(signal.recipe, s.Path | s.Walk)
    return signal.always_explores or (is_opener and signal.weight > 0)


def mass(scores: Array) -> Array:
    """A node gets log(1 + the mass of the routes to it) from each named entity.

    That is about the best route's score: routes from one entity compete, and entities add up.
    """
    return np.exp(np.minimum(scores, 500.0))


class _Plan:
    """A program's route signals as arrays, so that all of a kind are worked out at once."""

    def __init__(self, kb: KnowledgeBase, program: s.Program) -> None:
        self.weights, self.opens = s.weights(program), np.array([*map(opens_routes, program)], bool)
        self.cues = {c: signal.recipe for c, signal in enumerate(program) if is_cue(signal.recipe)}
        paths = {c: x.recipe for c, x in enumerate(program) if isinstance(x.recipe, s.Path)}
        self.path_columns, self.paths = list(paths), _Paths(kb, list(paths.values()))
        self.others: dict[s.Recipe, list[int]] = {}
        for column, signal in enumerate(program):
            if isinstance(signal.recipe, s.RouteRecipe) and column not in self.cues | paths:
                self.others.setdefault(signal.recipe, []).append(column)
        self.is_size = np.array([signal.recipe == s.Trait(of="size") for signal in program], bool)
        self.avoids_negated = any(isinstance(signal.recipe, s.Negated) for signal in program)

    def totals(self, row: Array, column: Array, parts: Array, count: int) -> Array:
        """The scores of `count` routes, from the part that each signal adds to each."""
        scores = BASE_SCORE + np.bincount(row, parts, count)
        scores[np.bincount(row, self.opens[column], count) == 0] = -np.inf
        return scores


class _Paths:
    """Some path recipes: their `labels`, padded with -1, and the types that they start from."""

    def __init__(self, kb: KnowledgeBase, paths: Sequence[s.Path]) -> None:
        self._types, names = kb.nodes.types, kb.nodes.type_names
        self.labels = np.full((len(paths), s.MAX_HOPS), -1)
        self._starts = np.zeros((len(names), len(paths)), bool)
        for number, path in enumerate(paths):
            self.labels[number, : len(path.hops)] = [kb.graph.labels.get(x, -2) for x in path.hops]
            self._starts[:, number] = [path.start in (None, name) for name in names]
        self._digits = (len(kb.graph.hops) + 3) ** np.arange(s.MAX_HOPS)

    def matching(self, routes: Routes, hops: int = s.MAX_HOPS) -> Array:
        """For each route and path, whether they agree in their start and their first `hops`."""
        own, theirs = (
            each[:, :hops] @ self._digits[:hops] for each in (routes.labels, self.labels)
        )
        return (own[:, None] == theirs) & self._starts[self._types[routes.start]]


_plan = by_identity(_Plan, 8)


class RouteSignals:
    """Finds and scores the routes of a batch of queries."""

    def __init__(self, kb: KnowledgeBase, parsed_queries: list[ParsedQuery]) -> None:
        self._kb, self._parsed_queries = kb, parsed_queries
        self.matcher = CueMatcher(kb, parsed_queries)
        self._conditions = by_identity(partial(conditions, parsed_queries=parsed_queries))
        self._cue_weights = by_identity(self.matcher.cue_weights)
        mentions = [(q, m) for q, parsed in enumerate(parsed_queries) for m in parsed.mentions]
        self._is_negated = np.array([mention.is_negated for _, mention in mentions], bool)
        self._is_guess = np.array([bool(mention.closeness) for _, mention in mentions], bool)
        self._stands_apart = np.array([mention.stands_apart for _, mention in mentions], bool)
        link = np.array([strength for _, m in mentions for strength in m.strengths])
        rows = [(q, n, node) for n, (q, m) in enumerate(mentions) for node in m.nodes]
        query, mention, start = np.array(rows, dtype=int).reshape(-1, 3).T
        labels = np.full((len(rows), s.MAX_HOPS), -1)
        ones = np.ones(len(rows), int)
        self._starts = Routes(query, mention, start, link, labels, size=ones, narrow=ones > 0)

    def values(self, routes: Routes, recipe: s.Recipe) -> Array:
        """A recipe's value for each route. For paths and cues, see `features`."""
        match recipe:
            case s.Walk():
                return (routes.length == recipe.length) & routes.narrow
            case s.Via():
                label = self._kb.graph.labels.get(recipe.hop, -2)
                if recipe.at == "any":
                    return (routes.labels == label).sum(axis=1)
                return (routes.last if recipe.at == "last" else routes.labels[:, 0]) == label
            case s.Trait(of="size"):
                return np.log(routes.size) / 2
            case s.Trait(of="link"):
                return routes.link - 1
            case s.Trait(of="fragment"):
                return ~(self._stands_apart | self._is_guess)[routes.mention]
            case s.Trait(of="guess"):
                return self._is_guess[routes.mention]
            case s.Trait(of="inverse"):
                return self.matcher.inverse[routes.labels].sum(axis=1)
            case s.Trait(of="name_words"):
                return self.matcher.name_matches[routes.mention[:, None], routes.labels].sum(axis=1)
        raise ValueError(f"{recipe} has no value of its own for a route")

    def features(self, routes: Routes, program: s.Program) -> tuple[sparse.csc_array, Array]:
        """Each signal's value for each route, and a mask of the routes that the program opens."""
        row, column, value = self.entries(routes, program)
        is_open = np.zeros(len(routes), bool)
        is_open[row[_plan(self._kb, program).opens[column]]] = True
        return sparse.csc_array((value, (row, column)), (len(routes), len(program))), is_open

    def entries(self, routes: Routes, program: s.Program) -> tuple[Array, Array, Array]:
        """The route, the signal and the value wherever that is not 0."""
        plan, holds = _plan(self._kb, program), self._conditions(program)
        columns = [*plan.path_columns, *(c for own in plan.others.values() for c in own)]
        values, filled = np.empty((len(columns), len(routes)), np.float32), len(plan.path_columns)
        values[:filled] = plan.paths.matching(routes).T
        for recipe, own in plan.others.items():
            values[filled : (filled := filled + len(own))] = self.values(routes, recipe)
        place, row = np.nonzero(values)
        column = np.array(columns, int)[place]
        applies = holds[routes.query[row], column] > 0
        parts = [(row[applies], column[applies], values[place, row][applies].astype(float))]
        parts += self._cue_entries(routes, program, plan.cues) if plan.cues else ()
        row, column, value = map(np.concatenate, zip(*parts, strict=True))
        return row, column, value

    def scores(self, routes: Routes, program: s.Program) -> tuple[Array, Array, Array]:
        """Each route's score, which is minus infinity if it is not opened; and where each signal
        bears on it, as routes and signals."""
        plan, (row, column, value) = _plan(self._kb, program), self.entries(routes, program)
        return plan.totals(row, column, value * plan.weights[column], len(routes)), row, column

    def walk(
        self, program: s.Program, also: Sequence[s.Path | s.Walk] = ()
    ) -> tuple[Routes, sparse.csr_array]:
        """The routes that the program opens, or `also` would, and the nodes at their ends.

        Paths are always followed. Walks keep the best few routes from each entity at each step,
        and do not fan out through hubs. Without `also`, a last step that would add next to nothing
        is not taken.
        """
        graph, plan = self._kb.graph, _plan(self._kb, program)
        wanted = [*(signal.recipe for signal in compress(program, plan.opens)), *also]
        paths = _Paths(self._kb, [recipe for recipe in wanted if isinstance(recipe, s.Path)])
        free = max((recipe.length for recipe in wanted if isinstance(recipe, s.Walk)), default=0)
        depth = max(free, int((paths.labels != -1).sum(axis=1).max(initial=0)))
        routes = self._starts
        if plan.avoids_negated:
            routes = routes[~self._is_negated[routes.mention]]
        ends = graph.sets(routes.start)
        found = [(routes[:0], ends[:0])]
        for step in range(depth):
            parent, label, edges = graph.exits(ends)
            is_narrow = routes.narrow[parent] & (edges <= _WALK_EDGES)
            longer = replace(routes[parent], size=edges, narrow=is_narrow)
            longer.labels[:, step] = label
            is_guess = self._is_guess[longer.mention]
            on_paths = paths.matching(longer, step + 1)
            keep = on_paths.any(axis=1) & (edges <= np.where(is_guess, _GUESS_EDGES, _PATH_EDGES))
            goes_on = on_paths[:, (paths.labels[:, step + 1 :] != -1).any(axis=1)].any(axis=1)
            if step < free:
                narrow = np.flatnonzero(is_narrow & ~(is_guess & (step >= _GUESS_HOPS)))
                keep[narrow[self._beam(longer[narrow], program)]] = True
                goes_on |= is_narrow & (step + 1 < free)
            if step and not also and len(last := np.flatnonzero(keep & ~goes_on)):
                keep[last] = self._may_count(longer[last], program)
            if not keep.any():
                break
            ends = graph.follow(ends[parent[keep]], label[keep])
            ends.data[:] = 1
            routes = replace(longer[keep], size=np.diff(ends.indptr))
            found.append((routes, ends))
        return Routes.join([r for r, _ in found]), stacked([e for _, e in found])

    def _beam(self, routes: Routes, program: s.Program) -> Array:
        if np.bincount(routes.mention).max(initial=0) <= _BEAM:
            return np.arange(len(routes))
        row, column, value = self.entries(routes, program)
        scores = np.bincount(row, value * _plan(self._kb, program).weights[column], len(routes))
        order = np.lexsort((routes.size, -scores, routes.mention))
        mention = routes.mention[order]
        return order[np.arange(len(order)) - np.searchsorted(mention, mention) < _BEAM]

    def _may_count(self, routes: Routes, program: s.Program) -> Array:
        """A route's size is not known yet, so each is judged at its best: 1, or its edges."""
        plan, (row, column, value) = _plan(self._kb, program), self.entries(routes, program)
        parts = value * plan.weights[column]
        parts[plan.is_size[column] & (parts < 0)] = 0
        return plan.totals(row, column, parts, len(routes)) > NEGLIGIBLE_SCORE

    def _cue_entries(
        self, routes: Routes, program: s.Program, cues: Mapping[int, s.Recipe]
    ) -> Iterator[tuple[Array, Array, Array]]:
        matcher, cue_weights = self.matcher, self._cue_weights(program)
        places = matcher.align(cue_weights, routes.mention, routes.labels).places
        route, hop = np.nonzero(places >= 0)
        spots = routes.mention[route], places[route, hop]
        pairs = matcher.around[spots], routes.labels[route, hop]
        owner = cue_weights.owners[pairs]
        yield route[owner >= 0], owner[owner >= 0], np.ones(np.count_nonzero(owner >= 0))
        for column, recipe in cues.items():
            if not isinstance(recipe, s.Trait):
                continue
            if is_placement(recipe):
                value = matcher.placements[recipe.of][spots] * np.minimum(
                    cue_weights.words[pairs], 1
                )
            else:
                value = matcher.trait(recipe)[pairs]
            where = np.flatnonzero(value)
            yield route[where], np.full(len(where), column), value[where]
