"""Routes from the entities that queries name: scoring them, and finding the good ones."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from avatar_engine.core.data import Array
from avatar_engine.retrieval import signals as s
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.program.cues import Lexicon, is_cue, is_placement
from avatar_engine.retrieval.program.reading import Reading, conditions

BASE_SCORE = -4.0
"""Where a route's score starts: so low that one with nothing for it adds next to nothing."""
_BEAM = 32
_WALK_EDGES = 1_000
_PATH_EDGES = 200_000


@dataclass(frozen=True)
class Routes:
    """A row per route. `labels` is padded with -1, and `size` counts the nodes at its end.

    A route is `narrow` if none of its steps is too wide for a walk.
    """

    query: Array
    mention: Array
    start: Array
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


def opens(signal: s.Signal) -> bool:
    """Routes are followed only where a signal that opens them covers them."""
    is_opener = isinstance(signal.recipe, s.Path | s.Walk)
    return signal.always_explores or (is_opener and signal.weight > 0)


def mass(scores: Array) -> Array:
    """A node gets log(1 + the mass of the routes to it) from each named entity.

    That is about the best route's score: routes from one entity compete, and entities add up.
    """
    return np.exp(np.minimum(scores, 500.0))


class RouteSignals:
    def __init__(self, kb: KnowledgeBase, readings: list[Reading]) -> None:
        self._kb, self._readings = kb, readings
        self.lexicon = Lexicon(kb, readings)
        mentions = [(q, m) for q, reading in enumerate(readings) for m in reading.mentions]
        self._strength = np.array([mention.strength for _, mention in mentions])
        rows = [(q, n, node) for n, (q, m) in enumerate(mentions) for node in m.nodes]
        query, mention, start = np.array(rows, dtype=int).reshape(-1, 3).T
        labels = np.full((len(rows), s.MAX_HOPS), -1)
        ones = np.ones(len(rows), int)
        self._starts = Routes(query, mention, start, labels, size=ones, narrow=ones > 0)

    def values(self, routes: Routes, recipe: s.Recipe) -> Array:
        """A recipe's value for each route. Cues depend on each other: see `features`."""
        match recipe:
            case s.Walk():
                return (routes.length == recipe.length) & routes.narrow
            case s.Path():
                return self._begins(routes, recipe) & (routes.length == len(recipe.hops))
            case s.Via():
                label = self._kb.graph.labels.get(recipe.hop, -2)
                if recipe.at == "any":
                    return (routes.labels == label).sum(axis=1)
                return (routes.last if recipe.at == "last" else routes.labels[:, 0]) == label
            case s.Trait(of="size"):
                return np.log(routes.size) / 2
            case s.Trait(of="link"):
                return self._strength[routes.mention] - 1
            case s.Trait(of="inverse"):
                return self.lexicon.inverse[routes.labels].sum(axis=1)
            case s.Trait(of="name_words"):
                return self.lexicon.name_matches[routes.mention[:, None], routes.labels].sum(axis=1)
        raise ValueError(f"{recipe} has no value of its own for a route")

    def features(self, routes: Routes, program: s.Program) -> tuple[sparse.csc_array, Array]:
        """Each signal's value for each route, and a mask of the routes that the program opens."""
        holds = conditions(program, self._readings)
        is_open = np.zeros(len(routes), bool)
        cues = self._cue_values(routes, program)
        rows, values = [np.empty(0, int)], [np.empty(0)]
        for column, signal in enumerate(program):
            if column in cues:
                where, value = cues[column]
            elif not isinstance(signal.recipe, s.RouteRecipe):
                where, value = rows[0], values[0]
            else:
                where = np.flatnonzero((holds[:, column] > 0)[routes.query])
                value = self.values(routes[where] if signal.when else routes, signal.recipe)
                where, value = where[value != 0], value[value != 0]
                is_open[where] |= opens(signal)
            rows.append(where)
            values.append(value)
        parts = (np.concatenate(values), np.concatenate(rows), np.cumsum([*map(len, rows)]))
        features = sparse.csc_array(parts, (len(routes), len(program)))
        features.sum_duplicates()
        return features, is_open

    def walk(
        self, program: s.Program, also: Sequence[s.Path | s.Walk] = ()
    ) -> tuple[Routes, sparse.csr_array]:
        """The routes that the program opens, or `also` would, and the nodes at their ends.

        Paths are always followed. Walks keep the best few routes from each entity at each step,
        and do not fan out through hubs.
        """
        graph = self._kb.graph
        wanted = [*(signal.recipe for signal in program if opens(signal)), *also]
        paths = [recipe for recipe in wanted if isinstance(recipe, s.Path)]
        free = max((recipe.length for recipe in wanted if isinstance(recipe, s.Walk)), default=0)
        routes = self._starts
        ends = graph.sets(routes.start)
        found = [(routes[:0], ends[:0])]
        for step in range(max([free, *(len(path.hops) for path in paths)])):
            parent, label, edges = graph.exits(ends)
            is_narrow = routes.narrow[parent] & (edges <= _WALK_EDGES)
            longer = replace(routes[parent], size=edges, narrow=is_narrow)
            longer.labels[:, step] = label
            keep = np.zeros(len(longer), bool)
            for path in paths:
                if step < len(path.hops):
                    keep |= self._begins(longer, path, step + 1) & (edges <= _PATH_EDGES)
            if step < free:
                narrow = np.flatnonzero(is_narrow)
                keep[narrow[self._beam(longer[narrow], program)]] = True
            ends = graph.follow(ends[parent[keep]], label[keep])
            ends.data[:] = 1
            routes = replace(longer[keep], size=np.diff(ends.indptr))
            found.append((routes, ends))
        return Routes.join([r for r, _ in found]), sparse.vstack([e for _, e in found], "csr")

    def _beam(self, routes: Routes, program: s.Program) -> Array:
        if np.bincount(routes.mention).max(initial=0) <= _BEAM:
            return np.arange(len(routes))
        scores = self.features(routes, program)[0] @ s.weights(program)
        order = np.lexsort((routes.size, -scores, routes.mention))
        mention = routes.mention[order]
        return order[np.arange(len(order)) - np.searchsorted(mention, mention) < _BEAM]

    def _begins(self, routes: Routes, path: s.Path, hops: int = s.MAX_HOPS) -> Array:
        matches = np.ones(len(routes), bool)
        for step, hop in enumerate(path.hops[:hops]):
            matches &= routes.labels[:, step] == self._kb.graph.labels.get(hop, -2)
        if path.start is not None:
            matches &= self._kb.nodes.of_type(path.start)[routes.start]
        return matches

    def _cue_values(self, routes: Routes, program: s.Program) -> dict[int, tuple[Array, Array]]:
        cues = {c: signal.recipe for c, signal in enumerate(program) if is_cue(signal.recipe)}
        if not cues:
            return {}
        lexicon = self.lexicon
        rewards = lexicon.rewards(program)
        places = lexicon.align(rewards, routes.mention, routes.labels).places
        route, hop = np.nonzero(places >= 0)
        spots = routes.mention[route], places[route, hop]
        pairs = lexicon.around[spots], routes.labels[route, hop]
        owners = np.full(rewards.words.shape, -1, np.int32)
        for column, recipe in cues.items():
            if isinstance(recipe, s.Cue):
                owners[lexicon.cell(recipe)] = column
        owner, values = owners[pairs], {}
        for column, recipe in cues.items():
            if not isinstance(recipe, s.Trait):
                value = owner == column
            elif is_placement(recipe):
                value = lexicon.placements[recipe.of][spots] * np.minimum(rewards.words[pairs], 1)
            else:
                value = lexicon.trait(recipe)[pairs]
            where = np.flatnonzero(value)
            values[column] = route[where], value[where]
        return values
