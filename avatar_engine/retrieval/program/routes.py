"""Routes from the entities that queries name: finding the good ones, and scoring them.

A route is a start node and up to three hops. Its score is the weighted sum of the route signals,
and it lifts every node at its end. `RouteSignals` finds routes by beam search. `CueMatcher` aligns
the words around an entity with a route's hops, so that a word can stand for a relation.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from avatar_engine.core import text
from avatar_engine.core.data import Array
from avatar_engine.retrieval import signals as s
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.parsing.query import ParsedQuery, conditions
from avatar_engine.retrieval.tools.kb_tools import RetrievalTools

BASE_SCORE = -4.0
"""Where a route's score starts: so low that one with nothing for it adds next to nothing."""
_BEAM = 32
_WALK_EDGES = 1_000
_PATH_EDGES = 200_000

_SHORTEST_PART = 4
_UNRELATED = 0.3  # the cosine below which two words are taken to have nothing in common

_PLACEMENTS = ("foreign_cue", "later_cue", "distant_cue")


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


class RouteSignals:
    """Finds and scores the routes of a batch of queries."""

    def __init__(self, kb: KnowledgeBase, parsed_queries: list[ParsedQuery]) -> None:
        self._kb, self._parsed_queries = kb, parsed_queries
        self.matcher = CueMatcher(kb, parsed_queries)
        mentions = [(q, m) for q, parsed in enumerate(parsed_queries) for m in parsed.mentions]
        self._is_negated = np.array([mention.is_negated for _, mention in mentions], bool)
        self._is_guess = np.array([bool(mention.closeness) for _, mention in mentions], bool)
        link = np.array([strength for _, m in mentions for strength in m.strengths])
        rows = [(q, n, node) for n, (q, m) in enumerate(mentions) for node in m.nodes]
        query, mention, start = np.array(rows, dtype=int).reshape(-1, 3).T
        labels = np.full((len(rows), s.MAX_HOPS), -1)
        ones = np.ones(len(rows), int)
        self._starts = Routes(query, mention, start, link, labels, size=ones, narrow=ones > 0)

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
                return routes.link - 1
            case s.Trait(of="guess"):
                return self._is_guess[routes.mention]
            case s.Trait(of="inverse"):
                return self.matcher.inverse[routes.labels].sum(axis=1)
            case s.Trait(of="name_words"):
                return self.matcher.name_matches[routes.mention[:, None], routes.labels].sum(axis=1)
        raise ValueError(f"{recipe} has no value of its own for a route")

    def features(self, routes: Routes, program: s.Program) -> tuple[sparse.csc_array, Array]:
        """Each signal's value for each route, and a mask of the routes that the program opens."""
        holds = conditions(program, self._parsed_queries)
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
                is_open[where] |= opens_routes(signal)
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
        wanted = [*(signal.recipe for signal in program if opens_routes(signal)), *also]
        paths = [recipe for recipe in wanted if isinstance(recipe, s.Path)]
        free = max((recipe.length for recipe in wanted if isinstance(recipe, s.Walk)), default=0)
        routes = self._starts
        if any(isinstance(signal.recipe, s.Negated) for signal in program):
            routes = routes[~self._is_negated[routes.mention]]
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
        matcher = self.matcher
        cue_weights = matcher.cue_weights(program)
        places = matcher.align(cue_weights, routes.mention, routes.labels).places
        route, hop = np.nonzero(places >= 0)
        spots = routes.mention[route], places[route, hop]
        pairs = matcher.around[spots], routes.labels[route, hop]
        owners = np.full(cue_weights.words.shape, -1, np.int32)
        for column, recipe in cues.items():
            if isinstance(recipe, s.Cue):
                owners[matcher.cell(recipe)] = column
        owner, values = owners[pairs], {}
        for column, recipe in cues.items():
            if not isinstance(recipe, s.Trait):
                value = owner == column
            elif is_placement(recipe):
                value = matcher.placements[recipe.of][spots] * np.minimum(
                    cue_weights.words[pairs], 1
                )
            else:
                value = matcher.trait(recipe)[pairs]
            where = np.flatnonzero(value)
            values[column] = route[where], value[where]
        return values


def is_cue(recipe: s.Recipe) -> bool:
    """Whether the recipe's value depends on how words are matched to hops."""
    return isinstance(recipe, s.Cue) or (isinstance(recipe, s.Trait) and recipe.of.endswith("_cue"))


def is_placement(recipe: s.Recipe) -> bool:
    return isinstance(recipe, s.Trait) and recipe.of in _PLACEMENTS


@dataclass(frozen=True)
class CueWeights:
    """What a word earns for standing for a hop (`words`), and for where it stands (`places`)."""

    words: Array
    places: Array


@dataclass(frozen=True)
class Alignment:
    """Per route and hop: the place of its word among the mention's (or -1), and what it earns."""

    places: Array
    gains: Array


class CueMatcher:
    """Matches the words of a batch of queries to the graph's hops.

    Its tables have a row per word and a column per label. Row 0 is for no word and the last column
    for no hop, so that padded routes index them directly. `around` has, for each mention, the rows
    of the words around it in reading order.
    """

    def __init__(self, kb: KnowledgeBase, parsed_queries: list[ParsedQuery]) -> None:
        self._kb = kb
        sequences = [words for parsed in parsed_queries for words in parsed.cues]
        self.words = ["", *dict.fromkeys(word.text for words in sequences for word in words)]
        rows = {word: row for row, word in enumerate(self.words)}
        self.around = np.zeros((len(sequences), max([1, *map(len, sequences)])), np.int32)
        placements = np.zeros((*self.around.shape, len(_PLACEMENTS)), np.float32)
        for mention, words in enumerate(sequences):
            self.around[mention, : len(words)] = [rows[word.text] for word in words]
            if words:
                placements[mention, : len(words)] = [word[1:] for word in words]
        self.placements = dict(zip(_PLACEMENTS, np.moveaxis(placements, 2, 0), strict=True))
        self.by_stem: dict[str, list[int]] = {}
        for row, word in enumerate(self.words[1:], 1):
            self.by_stem.setdefault(text.key(word), []).append(row)
        self.inverse = np.array([*(hop.inverse for hop in kb.graph.hops), False])
        self._shape = (len(self.words), len(kb.graph.hops) + 1)

    def cue_weights(self, program: s.Program) -> CueWeights:
        """The sum of the program's cues and cue traits, each times its weight."""
        words, places = np.zeros(self._shape, np.float32), np.zeros(self.around.shape, np.float32)
        for signal in program:
            match signal.recipe:
                case s.Cue() as cue:
                    words[self.cell(cue)] += signal.weight
                case s.Trait() as trait if is_placement(trait):
                    places += signal.weight * self.placements[trait.of]
                case s.Trait() as trait if is_cue(trait):
                    words += signal.weight * self.trait(trait)
        return CueWeights(words, places)

    def cell(self, cue: s.Cue) -> tuple[list[int], int]:
        """The rows and the column of a cue in the tables."""
        label = self._kb.graph.labels.get(cue.hop, -1)
        return self.by_stem.get(text.key(cue.word), []) if label >= 0 else [], label

    def trait(self, trait: s.Trait) -> Array:
        """A table of how well each word fits each hop's name, by the trait's measure."""
        if trait.of == "meaning_cue":
            table = self._meanings
        else:
            table = self._endings if trait.of == "ending_cue" else self._names
        return table * (self.inverse == trait.backwards)

    def align(self, cue_weights: CueWeights, mentions: Array, labels: Array) -> Alignment:
        """The best monotonic alignment of words with each route's hops, by dynamic programming.

        Each hop gets at most one word and each word at most one hop.
        """
        places, gains = np.full(labels.shape, -1), np.zeros(labels.shape, np.float32)
        table = cue_weights.words
        useful = table.max(axis=1)[self.around] > 0
        width = int(useful.sum(axis=1).max(initial=0))
        if not width or not len(labels):
            return Alignment(places, gains)
        kept = np.argsort(~useful, axis=1, kind="stable")[:, :width]
        words = np.take_along_axis(self.around, kept, axis=1).T[:, mentions] * table.shape[1]
        depth, route = int((labels >= 0).any(axis=0).sum()), np.arange(len(labels))

        # best[h][j]: the most that the first h hops can earn from the first j words
        best = [np.zeros((width + 1, len(labels)), np.float32)]
        weights_by_hop = [
            table.take(words + labels[:, hop] % table.shape[1]) for hop in range(depth)
        ]
        if cue_weights.places.any():
            bonus = np.take_along_axis(cue_weights.places, kept, axis=1).T[:, mentions]
            weights_by_hop = [each + bonus * np.minimum(each, 1) for each in weights_by_hop]
        for hop in range(depth):
            step = best[-1].copy()
            for j in range(width):
                np.maximum(step[j + 1], step[j], out=step[j + 1])
                np.maximum(step[j + 1], best[-1][j] + weights_by_hop[hop][j], out=step[j + 1])
            best.append(step)
        limit = np.full(len(labels), width)
        for hop in reversed(range(depth)):
            total = best[hop + 1][limit, route]
            used = np.flatnonzero(total > best[hop][limit, route])
            limit[used] = (best[hop + 1] < total).sum(axis=0)[used] - 1
            places[used, hop] = kept[mentions[used], limit[used]]
            gains[used, hop] = weights_by_hop[hop][limit[used], used]
        return Alignment(places, gains)

    @cached_property
    def name_matches(self) -> Array:
        """Per mention and label, how fully the query holds a many-word name, in any order."""
        total = np.zeros((len(self.around), self._shape[1]), np.float32)
        for words in self.around.T:
            total += self._names[words] ** 2
        return np.minimum(total, 1) * [*(len(name) > 1 for name in self._name_stems), False]

    @cached_property
    def _name_stems(self) -> list[set[str]]:
        return [set(text.terms(text.spoken(hop.relation))) for hop in self._kb.graph.hops]

    @cached_property
    def _names(self) -> Array:
        """The cosine between each word's stems and those of each relation's name."""
        labels: dict[str, list[int]] = {}
        names = self._name_stems
        for label, name in enumerate(names):
            for stem in name:
                labels.setdefault(stem, []).append(label)
        table = np.zeros(self._shape, np.float32)
        for row, word in enumerate(self.words):
            stems = dict.fromkeys(text.terms(word))
            for stem in stems:
                part = next((part for part in _parts(stem) if part in labels), None)
                if part is not None:
                    table[row, labels[part]] += (len(part) / len(stem) / len(stems)) ** 0.5
        return table / np.sqrt([*(max(1, len(name)) for name in names), 1], dtype=np.float32)

    @cached_property
    def _endings(self) -> Array:
        """In a long name such as `/film/director/award`, the end says most about the relation."""
        rows = {word: row for row, word in enumerate(self.words)}
        table = np.zeros(self._shape, np.float32)
        for label, hop in enumerate(self._kb.graph.hops):
            name = text.spoken(hop.relation).split()
            for start in range(len(name)):
                if row := rows.get(" ".join(name[start:])):
                    table[row, label] = (len(name) - start) ** 0.5
        return table

    @cached_property
    def _meanings(self) -> Array:
        table = np.zeros(self._shape, np.float32)
        hops = self._kb.graph.hops
        if hops and len(self.words) > 1:
            embed = RetrievalTools(self._kb).get_text_embedding
            cosine = embed(self.words[1:]) @ embed([text.spoken(h.relation) for h in hops]).T
            table[1:, :-1] = np.maximum(cosine - _UNRELATED, 0) / (1 - _UNRELATED)
        return table


def _parts(stem: str) -> Iterator[str]:
    """The stem, then its ends from longest to shortest: "birthplace" speaks of birth and place."""
    yield stem
    for length in range(min(len(stem) - _SHORTEST_PART + 1, 30), _SHORTEST_PART - 1, -1):
        yield from (stem[-length:], stem[:length])
