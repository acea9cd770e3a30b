"""An epoch's training data for learning to rank.

Scoring every node for every edit would be too slow. So each query gets a sample of candidate nodes,
and every feature is computed on those (query, node) pairs once. The rest of the learner works on
them alone.
"""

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
from avatar_engine.retrieval.knowledge.sparse import concat_ranges, flat_indices
from avatar_engine.retrieval.learner.features import FeatureSet
from avatar_engine.retrieval.parsing.query import ParsedQuery
from avatar_engine.retrieval.program.constraints import signed_values
from avatar_engine.retrieval.program.node_signals import NodeSignals
from avatar_engine.retrieval.program.ranker import Ranker
from avatar_engine.retrieval.program.routes import Routes, RouteSignals
from avatar_engine.retrieval.program.scores import BatchScores

_HARD_NEGATIVES = 24
_SAMPLED = 24
_MAX_GOLD = 32
_OVERRULED = 10.0
# Among hundreds of relations, a program that knows no cues yet would never come upon the right
# routes. These steer the search towards relations that the query names; they add to no score.
_EXPLORATION = (
    s.Signal(recipe=s.Trait(of="name_cue"), weight=2),
    s.Signal(recipe=s.Trait(of="name_cue", backwards=True), weight=1),
)


@dataclass(frozen=True)
class CandidatePairs:
    """(query, node) pairs, ordered by query and then node, and the ranking loss over them.

    A query's nodes are its answers (a sample, if there are many), its hard negatives, and a sample
    of the other nodes. `sample_weight` is 1 over the probability that a pair was drawn. `gold`
    marks the answers, and every query has one.

    A query on which a built-in rule is wrong `is_fitted` by no weight, or other rules would be bent
    to undo that one.
    """

    query: Array
    gold: Array
    sample_weight: Array
    is_fitted: Array
    metric: str

    def __len__(self) -> int:
        return len(self.query)

    def __getitem__(self, pairs: Array) -> "CandidatePairs":
        """Take all the pairs of some queries."""
        return CandidatePairs(
            self.query[pairs],
            self.gold[pairs],
            self.sample_weight[pairs],
            self.is_fitted[pairs],
            self.metric,
        )

    @cached_property
    def starts(self) -> Array:
        return np.flatnonzero(np.diff(self.query, prepend=-1))

    @cached_property
    def counts(self) -> Array:
        return np.diff(self.starts, append=len(self))

    @cached_property
    def _golds(self) -> tuple[Array, Array, Array]:
        """The gold pairs, the place of each one's query, and where each query's begin."""
        pairs = np.flatnonzero(self.gold)
        owner = np.searchsorted(self.starts, pairs, "right") - 1
        return pairs, owner, np.flatnonzero(np.diff(owner, prepend=-1))

    def softmax(self, scores: Array) -> Array:
        """Each pair's probability among those of its query."""
        exp = np.exp(scores - np.repeat(np.maximum.reduceat(scores, self.starts), self.counts))
        return exp / np.repeat(np.add.reduceat(exp, self.starts), self.counts)

    def loss(self, scores: Array) -> float:
        return self.loss_and_gradient(scores, with_gradient=False)[0]

    def loss_and_gradient(self, scores: Array, with_gradient: bool = True) -> tuple[float, Array]:
        """A sampled softmax loss, and its gradient in each pair's score.

        A query's loss is the mean, over its answers, of -log P(that answer beats all wrong nodes).
        """
        golds, owner, first = self._golds
        wrong = scores.copy()
        wrong[golds] = -1e4
        peak = np.maximum.reduceat(wrong, self.starts)
        wrong -= np.repeat(peak, self.counts)
        wrong = np.exp(np.maximum(wrong, -60, out=wrong), out=wrong) * self.sample_weight
        total = np.add.reduceat(wrong, self.starts)
        margin = scores[golds] - (peak + np.log(total))[owner]
        share = self.sample_weight[golds] / np.bincount(owner, self.sample_weight[golds])[owner]
        share *= self.is_fitted[golds]
        loss, gold_descent = share @ np.logaddexp(0, -margin), share * expit(-margin)
        if with_gradient:
            wrong *= np.repeat(np.add.reduceat(gold_descent, first) / total, self.counts)
            wrong[golds] = -gold_descent
        return float(loss), wrong

    def metric_values(self, scores: Array) -> Array:
        """The metric that these scores would earn on each query."""
        golds, owner, first = self._golds
        if self.metric == "mrr" or self.metric.startswith("hit@"):  # the best answer alone counts
            golds = golds[np.lexsort((-scores[golds], owner))[first]]
            owner = first = np.arange(len(first))
        sizes = self.counts[owner]
        ends = np.cumsum(sizes)
        rival = concat_ranges(self.starts[owner], sizes)
        gold = np.repeat(golds, sizes)
        ahead = np.where(rival < gold, scores[rival] >= scores[gold], scores[rival] > scores[gold])
        ranks = (1 + np.add.reduceat(ahead * self.sample_weight[rival], ends - sizes)).round()
        found: list[list[int]] = [[] for _ in first]
        columns = (owner, ranks.astype(int), self.sample_weight[golds].round().astype(int))
        for query, rank, copies in zip(*(column.tolist() for column in columns), strict=True):
            found[query] += range(rank, rank + copies)
        metric = rank_metric(self.metric)
        return np.array([metric(sorted(each)) for each in found])


@dataclass(frozen=True)
class Evidence:
    """The candidate pairs with their features. `values` has each node recipe's value per pair.

    The first `training` of the `examples` are the task's, and the others are probes.

    An *arrival* is a named entity and a pair whose node its routes reach: `arrivals` marks those
    routes, with a row per arrival, and `arrival_pairs` gives the pair.
    """

    kb: KnowledgeBase
    feature_set: FeatureSet
    examples: Sequence[Example]
    training: int
    parsed_queries: list[ParsedQuery]
    pairs: CandidatePairs
    nodes: Array
    values: dict[s.NodeRecipe, Array]
    route_signals: RouteSignals
    routes: Routes
    arrivals: sparse.csc_array
    arrival_pairs: Array


def collect_evidence(
    ranker: Ranker,
    policy: Policy,
    train: Sequence[Example],
    probes: Sequence[Example],
    feature_set: FeatureSet,
    metric: str,
    rng: np.random.Generator,
) -> Evidence:
    """Run the policy on the examples, sample their pairs, and compute every feature on them."""
    examples = [*train, *probes]
    parsed_queries = ranker.parser(policy)(examples)
    in_use = (x.recipe for x in policy[PROGRAM] if isinstance(x.recipe, s.NodeRecipe))
    recipes = tuple(dict.fromkeys([*feature_set.nodes, *in_use]))
    batches = ranker.batches(len(examples))
    seeds = rng.integers(2**63, size=len(batches)).tolist()
    jobs = [(examples[b.start : b.stop], seed) for b, seed in zip(batches, seeds, strict=True)]
    collect = partial(_collect_batch, recipes=recipes, openers=feature_set.openers)
    here = any(isinstance(recipe, s.Costly) or s.needs_images(recipe) for recipe in recipes)
    mentions = np.cumsum([0, *(len(parsed.mentions) for parsed in parsed_queries)])
    pairs, values, routes, links, pair_count, route_count = [], [], [], [], 0, 0
    with progress("Contrasting answers with wrong winners", len(examples)) as advance:
        for batch, part in zip(batches, ranker.map(collect, policy, jobs, here), strict=True):
            first, found = batch.start, part.routes
            pairs.append(
                (part.query + first, part.node, part.gold, part.sample_weight, part.is_fitted)
            )
            values.append(part.values)
            links.append(part.links + np.array([[route_count], [pair_count]]))
            routes.append(
                replace(found, query=found.query + first, mention=found.mention + mentions[first])
            )
            pair_count, route_count = pair_count + len(part.query), route_count + len(found)
            advance(len(batch))

    all_routes, (route, pair) = Routes.join(routes), np.concatenate(links, axis=1)
    keys, arrival = np.unique(all_routes.mention[route] * pair_count + pair, return_inverse=True)
    query, nodes, is_gold, sample_weight, is_fitted = map(np.concatenate, zip(*pairs, strict=True))
    return Evidence(
        kb=ranker.kb,
        feature_set=feature_set,
        examples=examples,
        training=len(train),
        parsed_queries=parsed_queries,
        nodes=nodes,
        pairs=CandidatePairs(query, is_gold, sample_weight.astype(float), is_fitted, metric),
        values=dict(zip(recipes, np.concatenate(values, axis=1), strict=True)),
        route_signals=RouteSignals(ranker.kb, parsed_queries),
        routes=all_routes,
        arrivals=sparse.csc_array((np.ones(len(pair)), (arrival, route)), (len(keys), route_count)),
        arrival_pairs=keys % pair_count,
    )


class _BatchEvidence(NamedTuple):
    """One batch's pairs, with a row of `values` per recipe. `links` joins routes to pairs."""

    query: Array
    node: Array
    gold: Array
    sample_weight: Array
    is_fitted: Array
    values: Array
    routes: Routes
    links: Array


def _collect_batch(
    ranker: Ranker,
    policy: Policy,
    job: tuple[Sequence[Example], int],
    recipes: Sequence[s.NodeRecipe],
    openers: Sequence[s.Path | s.Walk],
) -> _BatchEvidence:
    kb, (examples, seed) = ranker.kb, job
    parsed_queries = ranker.parser(policy)(examples)
    signals = ranker.node_signals(policy, parsed_queries)
    scores = BatchScores(kb, policy[PROGRAM], parsed_queries, signals).scores
    found, ends = RouteSignals(kb, parsed_queries).walk((*policy[PROGRAM], *_EXPLORATION), openers)

    sizes = np.diff(ends.indptr)
    reached = np.repeat(found.query * len(kb.nodes), sizes) + ends.indices
    probability = _sampling_probabilities(scores, reached, sizes)
    scaled_scores = scores / _peak_over_mean(scores, kb.nodes.candidates)
    for recipe in recipes:
        probability[_would_be_winners(scaled_scores, signals(recipe))] = 1
    if kb.nodes.candidates is not None:
        probability *= kb.nodes.candidates
    gold = _mark_gold(kb, examples, scores, probability)
    drawn = np.flatnonzero(
        np.random.default_rng(seed).random(probability.shape, np.float32) < probability
    )
    row, node = np.divmod(drawn, len(kb.nodes))

    numbers = np.full(probability.shape, -1, np.int32)
    numbers[row, node] = np.arange(len(row))
    values = np.array([_pair_values(signals, recipe, row, node, numbers) for recipe in recipes])
    pair = numbers.take(reached)
    kept = np.flatnonzero(pair >= 0)
    links = np.array([ends.indptr.searchsorted(kept, "right") - 1, pair[kept]])
    is_gold, sample_weight = gold[row, node], 1 / probability[row, node]
    is_fitted = np.ones(len(row), bool)
    for signal in policy[PROGRAM]:
        if signal.is_built_in and isinstance(signal.recipe, s.NodeRecipe):
            added = signal.weight * values[recipes.index(signal.recipe)]
            best, right = np.full((2, len(examples)), -np.inf)
            np.maximum.at(best, row, added)
            np.maximum.at(right, row[is_gold], added[is_gold])
            is_fitted &= (right >= best - _OVERRULED)[row]
        if isinstance(signal.recipe, s.Superlative):
            for number, parsed in enumerate(parsed_queries):
                own = np.flatnonzero(row == number) if parsed.orders else row[:0]
                behind = own[_sorted_behind(kb, parsed, node[own], is_gold[own])]
                sample_weight[behind] *= np.exp(-2 * signal.weight)
    return _BatchEvidence(row, node, is_gold, sample_weight, is_fitted, values, found, links)


def _sorted_behind(kb: KnowledgeBase, parsed: ParsedQuery, nodes: Array, gold: Array) -> Array:
    """The wrong nodes that the query's superlative will put after an answer, if they match as well.

    They are hardly negatives: the other signals need only keep the answer among the best.
    """
    for order in parsed.orders:
        if np.isfinite((values := signed_values(kb, order, nodes))[gold]).any():
            is_alike = np.isin(kb.nodes.types[nodes], kb.nodes.types[nodes[gold]])
            return is_alike & ~gold & (values < np.nanmax(values[gold]))
    return np.zeros(len(nodes), bool)


def _pair_values(
    signals: NodeSignals, recipe: s.NodeRecipe, row: Array, node: Array, numbers: Array
) -> Array:
    if signals.is_approximate(recipe):
        each = np.split(node, row.searchsorted(np.arange(1, len(numbers))))
        return np.concatenate([signals.exact(recipe, n, nodes) for n, nodes in enumerate(each)])
    matrix = signals(recipe)
    if isinstance(matrix, np.ndarray):
        return matrix[row, node].astype(np.float32)
    values, pair = np.zeros(len(row), np.float32), numbers.take(flat_indices(matrix))
    kept = np.flatnonzero(pair >= 0)
    values[pair[kept]] = matrix.data[kept]
    return values


def _peak_over_mean(scores: Array, candidates: Array | None) -> Array:
    mean = scores.mean(axis=1, where=True if candidates is None else candidates)
    return (scores.max(axis=1) - mean + 1e-6)[:, None]


def _sampling_probabilities(scores: Array, reached: Array, sizes: Array) -> Array:
    """Each node's probability of being drawn: 1 for the top nodes and the ends of narrow routes."""
    size = scores.shape[1]
    probability = np.exp(np.maximum(scores - scores.max(axis=1, keepdims=True), -30))
    probability *= _SAMPLED / 2 / probability.sum(axis=1, keepdims=True)
    probability += 1 if size <= 4 * _HARD_NEGATIVES else _SAMPLED / 2 / size
    shares = (1.5 / np.maximum(sizes, 1)).astype(np.float32)
    np.maximum.at(probability.reshape(-1), reached, np.repeat(shares, sizes))
    for row, row_scores in enumerate(scores):
        probability[row, top(row_scores, _HARD_NEGATIVES)] = 1
    return np.minimum(probability, 1, out=probability)


def _would_be_winners(
    scaled_scores: Array, values: Array | sparse.csr_array
) -> tuple[Array, Array]:
    """The query and node of whoever would win if a recipe were given a large weight."""
    if isinstance(values, np.ndarray):
        best = [(own + added).argmax() for own, added in zip(scaled_scores, values, strict=True)]
        return np.arange(len(scaled_scores)), np.array(best)
    total, bounds = scaled_scores.take(flat_indices(values)) + values.data, values.indptr.tolist()
    rows = np.flatnonzero(np.diff(values.indptr))
    best = [bounds[row] + total[bounds[row] : bounds[row + 1]].argmax() for row in rows]
    return rows, values.indices[best]


def _mark_gold(
    kb: KnowledgeBase, examples: Sequence[Example], scores: Array, probability: Array
) -> Array:
    """A mask of the answers. It also raises their `probability`, to 1 for each query's best."""
    gold = np.zeros(scores.shape, bool)
    for row, example in enumerate(examples):
        answers = np.unique([kb.nodes.position(node) for node in example.answer_ids])
        gold[row, answers] = True
        sampled = min(1, _MAX_GOLD / len(answers))
        probability[row, answers] = np.maximum(probability[row, answers], sampled)
        probability[row, answers[scores[row, answers].argmax()]] = 1
    return gold
