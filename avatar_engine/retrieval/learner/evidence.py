"""The nodes that matter for each query, and the ranking loss over them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import expit

from avatar_engine.core.data import Array
from avatar_engine.core.example import Example
from avatar_engine.core.metrics import rank_metric, top
from avatar_engine.core.policy import Policy
from avatar_engine.core.progress import progress
from avatar_engine.retrieval import signals as s
from avatar_engine.retrieval.components import PROGRAM
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.knowledge.sparse import cells_of
from avatar_engine.retrieval.learner.features import FeatureSet
from avatar_engine.retrieval.program.node_signals import NodeSignals
from avatar_engine.retrieval.program.query import ParsedQuery
from avatar_engine.retrieval.program.ranker import BatchScores, Ranker
from avatar_engine.retrieval.program.routes import Routes, RouteSignals

_WINNERS = 24
_SAMPLED = 24
_MOST_GOLD = 32
# Among hundreds of relations, a program that knows no cues yet would never come upon the right
# routes. These steer the survey towards relations that the query names; they add to no score.
_HUNCHES = (
    s.Signal(recipe=s.Trait(of="name_cue"), weight=2),
    s.Signal(recipe=s.Trait(of="name_cue", backwards=True), weight=1),
)


@dataclass(frozen=True)
class CandidatePairs:
    """A cell is a query and a node; cells are ordered by query, then node.

    A query's cells are its answers (a sample, if there are many), its wrong winners, and a sample
    of the other nodes. A sampled cell `stands_for` several. Every query has an answer among them.
    """

    query: Array
    gold: Array
    stands_for: Array
    metric: str

    def __len__(self) -> int:
        return len(self.query)

    def __getitem__(self, cells: Array) -> "CandidatePairs":
        """Take all the cells of some queries."""
        return CandidatePairs(
            self.query[cells], self.gold[cells], self.stands_for[cells], self.metric
        )

    @cached_property
    def starts(self) -> Array:
        return np.flatnonzero(np.diff(self.query, prepend=-1))

    @cached_property
    def counts(self) -> Array:
        return np.diff(self.starts, append=len(self))

    @cached_property
    def _golds(self) -> tuple[Array, Array, Array]:
        """The gold cells, the place of each one's query, and where each query's begin."""
        cells = np.flatnonzero(self.gold)
        owner = np.searchsorted(self.starts, cells, "right") - 1
        return cells, owner, np.flatnonzero(np.diff(owner, prepend=-1))

    def loss(self, scores: Array) -> float:
        return self.contrast(scores, slopes=False)[0]

    def contrast(self, scores: Array, slopes: bool = True) -> tuple[float, Array]:
        """The loss, and its slope in each cell's score.

        A query's loss is the mean, over its answers, of -log P(that answer beats all wrong nodes).
        """
        golds, owner, first = self._golds
        wrong = scores.copy()
        wrong[golds] = -1e4
        peak = np.maximum.reduceat(wrong, self.starts)
        wrong -= np.repeat(peak, self.counts)
        wrong = np.exp(np.maximum(wrong, -60, out=wrong), out=wrong) * self.stands_for
        total = np.add.reduceat(wrong, self.starts)
        lead = scores[golds] - (peak + np.log(total))[owner]
        share = self.stands_for[golds] / np.bincount(owner, self.stands_for[golds])[owner]
        loss, pull = share @ np.logaddexp(0, -lead), share * expit(-lead)
        if slopes:
            wrong *= np.repeat(np.add.reduceat(pull, first) / total, self.counts)
            wrong[golds] = -pull
        return float(loss), wrong

    def results(self, scores: Array) -> Array:
        """The metric that these scores would earn on each query."""
        golds, owner, first = self._golds
        sizes = self.counts[owner]
        ends = np.cumsum(sizes)
        rival = np.arange(ends[-1]) + np.repeat(self.starts[owner] - (ends - sizes), sizes)
        gold = np.repeat(golds, sizes)
        ahead = np.where(rival < gold, scores[rival] >= scores[gold], scores[rival] > scores[gold])
        ranks = (1 + np.add.reduceat(ahead * self.stands_for[rival], ends - sizes)).round()
        found: list[list[int]] = [[] for _ in first]
        columns = (owner, ranks.astype(int), self.stands_for[golds].round().astype(int))
        for query, rank, copies in zip(*(column.tolist() for column in columns), strict=True):
            found[query] += range(rank, rank + copies)
        metric = rank_metric(self.metric)
        return np.array([metric(sorted(each)) for each in found])


@dataclass(frozen=True)
class Evidence:
    """`values` has each node recipe's value per cell.

    An *arrival* is a named entity and a cell that its routes reach: `arrivals` marks those
    routes, with a row per arrival, and `arrival_cells` gives the cell.
    """

    kb: KnowledgeBase
    menu: FeatureSet
    readings: list[ParsedQuery]
    cells: CandidatePairs
    values: dict[s.NodeRecipe, Array]
    route_signals: RouteSignals
    routes: Routes
    arrivals: sparse.csc_array
    arrival_cells: Array


def survey(
    actor: Ranker,
    policy: Policy,
    examples: Sequence[Example],
    menu: FeatureSet,
    metric: str,
    rng: np.random.Generator,
) -> Evidence:
    readings = [actor.read(example.text) for example in examples]
    in_use = (x.recipe for x in policy[PROGRAM] if isinstance(x.recipe, s.NodeRecipe))
    recipes = tuple(dict.fromkeys([*menu.nodes, *in_use]))
    batches = actor.batches(len(examples))
    seeds = rng.integers(2**63, size=len(batches)).tolist()
    jobs = [(examples[b.start : b.stop], seed) for b, seed in zip(batches, seeds, strict=True)]
    look = partial(_look, recipes=recipes, openers=menu.openers)
    costly = any(isinstance(recipe, s.Costly) for recipe in recipes)
    mentions = np.cumsum([0, *(len(reading.mentions) for reading in readings)])
    cells, values, routes, links, cell_count, route_count = [], [], [], [], 0, 0
    with progress("Contrasting answers with wrong winners", len(examples)) as advance:
        for batch, part in zip(batches, actor.map(look, policy, jobs, costly), strict=True):
            first, found = batch.start, part.routes
            cells.append((part.query + first, part.gold, part.stands_for))
            values.append(part.values)
            links.append(part.links + np.array([[route_count], [cell_count]]))
            routes.append(
                replace(found, query=found.query + first, mention=found.mention + mentions[first])
            )
            cell_count, route_count = cell_count + len(part.query), route_count + len(found)
            advance(len(batch))

    all_routes, (route, cell) = Routes.join(routes), np.concatenate(links, axis=1)
    keys, arrival = np.unique(all_routes.mention[route] * cell_count + cell, return_inverse=True)
    query, is_gold, stands_for = map(np.concatenate, zip(*cells, strict=True))
    return Evidence(
        kb=actor.kb,
        menu=menu,
        readings=readings,
        cells=CandidatePairs(query, is_gold, stands_for.astype(float), metric),
        values=dict(zip(recipes, np.concatenate(values, axis=1), strict=True)),
        route_signals=RouteSignals(actor.kb, readings),
        routes=all_routes,
        arrivals=sparse.csc_array((np.ones(len(cell)), (arrival, route)), (len(keys), route_count)),
        arrival_cells=keys % cell_count,
    )


class _Part(NamedTuple):
    """One batch's cells, with a row of `values` per recipe. `links` pairs routes with cells."""

    query: Array
    gold: Array
    stands_for: Array
    values: Array
    routes: Routes
    links: Array


def _look(
    actor: Ranker,
    policy: Policy,
    job: tuple[Sequence[Example], int],
    recipes: Sequence[s.NodeRecipe],
    openers: Sequence[s.Path | s.Walk],
) -> _Part:
    kb, (examples, seed) = actor.kb, job
    readings = [actor.read(example.text) for example in examples]
    signals = actor.node_signals(policy, readings)
    scores = BatchScores(kb, policy[PROGRAM], readings, signals).scores
    found, ends = RouteSignals(kb, readings).walk((*policy[PROGRAM], *_HUNCHES), openers)

    sizes = np.diff(ends.indptr)
    reached = np.repeat(found.query * len(kb.nodes), sizes) + ends.indices
    chance = _chances(scores, reached, sizes)
    standing = scores / _spread(scores, kb.nodes.candidates)
    for recipe in recipes:
        chance[_champions(standing, signals(recipe))] = 1
    if kb.nodes.candidates is not None:
        chance *= kb.nodes.candidates
    gold = _mark_gold(kb, examples, scores, chance)
    drawn = np.flatnonzero(np.random.default_rng(seed).random(chance.shape, np.float32) < chance)
    row, node = np.divmod(drawn, len(kb.nodes))

    numbers = np.full(chance.shape, -1, np.int32)
    numbers[row, node] = np.arange(len(row))
    values = np.array([_at_cells(signals, recipe, row, node, numbers) for recipe in recipes])
    cell = numbers.take(reached)
    kept = np.flatnonzero(cell >= 0)
    links = np.array([ends.indptr.searchsorted(kept, "right") - 1, cell[kept]])
    return _Part(row, gold[row, node], 1 / chance[row, node], values, found, links)


def _at_cells(
    signals: NodeSignals, recipe: s.NodeRecipe, row: Array, node: Array, numbers: Array
) -> Array:
    if signals.is_rough(recipe):
        each = np.split(node, row.searchsorted(np.arange(1, len(numbers))))
        return np.concatenate([signals.exact(recipe, n, nodes) for n, nodes in enumerate(each)])
    matrix = signals(recipe)
    if isinstance(matrix, np.ndarray):
        return matrix[row, node].astype(np.float32)
    values, cell = np.zeros(len(row), np.float32), numbers.take(cells_of(matrix))
    kept = np.flatnonzero(cell >= 0)
    values[cell[kept]] = matrix.data[kept]
    return values


def _spread(scores: Array, candidates: Array | None) -> Array:
    mean = scores.mean(axis=1, where=True if candidates is None else candidates)
    return (scores.max(axis=1) - mean + 1e-6)[:, None]


def _chances(scores: Array, reached: Array, sizes: Array) -> Array:
    """Each node's chance of becoming a cell: sure for winners and the ends of narrow routes."""
    size = scores.shape[1]
    chance = np.exp(np.maximum(scores - scores.max(axis=1, keepdims=True), -30))
    chance *= _SAMPLED / 2 / chance.sum(axis=1, keepdims=True)
    chance += 1 if size <= 4 * _WINNERS else _SAMPLED / 2 / size
    shares = (1.5 / np.maximum(sizes, 1)).astype(np.float32)
    np.maximum.at(chance.reshape(-1), reached, np.repeat(shares, sizes))
    for row, row_scores in enumerate(scores):
        chance[row, top(row_scores, _WINNERS)] = 1
    return np.minimum(chance, 1, out=chance)


def _champions(standing: Array, values: Array | sparse.csr_array) -> tuple[Array, Array]:
    """The query and node of whoever would win if a recipe were given a large weight."""
    if isinstance(values, np.ndarray):
        best = [(own + added).argmax() for own, added in zip(standing, values, strict=True)]
        return np.arange(len(standing)), np.array(best)
    total, bounds = standing.take(cells_of(values)) + values.data, values.indptr.tolist()
    rows = np.flatnonzero(np.diff(values.indptr))
    best = [bounds[row] + total[bounds[row] : bounds[row + 1]].argmax() for row in rows]
    return rows, values.indices[best]


def _mark_gold(
    kb: KnowledgeBase, examples: Sequence[Example], scores: Array, chance: Array
) -> Array:
    gold = np.zeros(scores.shape, bool)
    for row, example in enumerate(examples):
        answers = np.unique([kb.nodes.position(node) for node in example.answer_ids])
        gold[row, answers] = True
        sampled = min(1, _MOST_GOLD / len(answers))
        chance[row, answers] = np.maximum(chance[row, answers], sampled)
        chance[row, answers[scores[row, answers].argmax()]] = 1
    return gold
