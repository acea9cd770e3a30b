"""Ranking a knowledge base's nodes by a program.

For a batch of queries:

1. Parse each query for its entities and conditions (query.py).
2. Add up the node signals whose conditions hold, each times its weight (node_signals.py). Costly
   ones see only a shortlist (shortlist.py).
3. Follow routes from the entities, and add to the nodes at their ends (routes.py).
4. In a large knowledge base, score the pool of the best nodes again, exactly.
"""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain
from typing import Any, TypeVar

import numpy as np
from scipy import sparse

from avatar_engine.core import workers
from avatar_engine.core.data import Array
from avatar_engine.core.example import Example
from avatar_engine.core.memo import MB, ByteCache, memoized, text_bytes
from avatar_engine.core.metrics import leading, ranks_of, top
from avatar_engine.core.policy import Policy
from avatar_engine.core.trajectory import RANKED, ScorePart, Trajectory
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.retrieval import signals as s
from avatar_engine.retrieval import wording
from avatar_engine.retrieval.components import ANSWERED, PROGRAM, SHORTLIST, SHORTLIST_SIZE
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.knowledge.sparse import product, row_indices
from avatar_engine.retrieval.program.node_signals import (
    DEFAULT_POOL,
    FirstStage,
    NodeSignals,
    Priors,
)
from avatar_engine.retrieval.program.query import (
    MAX_PARSED_CHARS,
    ParsedQuery,
    conditions,
    parse_query,
)
from avatar_engine.retrieval.program.routes import (
    BASE_SCORE,
    Routes,
    RouteSignals,
    mass,
    opens_routes,
)
from avatar_engine.retrieval.program.shortlist import Shortlist, ShortlistScorer, ShortlistScores

J = TypeVar("J")
R = TypeVar("R")
Work = Callable[["Ranker", Policy, J], R]

_SCORES_PER_BATCH = 3_000_000
_QUERIES_PER_BATCH = 64  # their routes can end in thousands of nodes each
_DEFAULT_SHORTLIST = 20
_MAX_THREADS = 3  # a third of the work holds the interpreter's lock

_NEGLIGIBLE = 0.005


class BatchScores:
    """A program's `scores`, with a row per query and a column per node, and their explanations.

    Only candidates' scores are finite. Where matches are approximate, the nodes that they and the
    other signals put first form the query's *pool* and are scored exactly. The others keep their
    approximate scores, and stay behind the pool.
    """

    def __init__(
        self,
        kb: KnowledgeBase,
        program: s.Program,
        parsed_queries: list[ParsedQuery],
        values: NodeSignals,
    ) -> None:
        self._kb, self._program, self._values = kb, program, values
        self._described = [_describe(signal) for signal in program]
        self.scores = np.tile(kb.nodes.blank_scores, (len(parsed_queries), 1))
        self._applied = conditions(program, parsed_queries) * s.weights(program).astype(np.float32)
        self._recipes: dict[s.NodeRecipe, list[int]] = {}
        for column, signal in enumerate(program):
            if isinstance(signal.recipe, s.NodeRecipe) and self._applied[:, column].any():
                self._recipes.setdefault(signal.recipe, []).append(column)
        values.prefetch(self._recipes)
        approximate: dict[s.Match, Array] = {}
        for recipe, columns in self._recipes.items():
            weights = self._applied[:, columns].sum(axis=1)
            if values.is_approximate(recipe):
                approximate[recipe] = weights
            else:
                matrix = values(recipe)
                for row in np.flatnonzero(weights).tolist():
                    _add(self.scores[row], weights[row], matrix, row)
        self.usage, self.unscored = values.usage, values.unscored
        self._routes: Routes | None = None
        if any(map(opens_routes, program)):
            self._add_routes(RouteSignals(kb, parsed_queries))
        self._pools: dict[int, tuple[Array, dict[s.Match, Array]]] = {}
        for row in range(len(parsed_queries)):
            if applying := {match: each[row] for match, each in approximate.items() if each[row]}:
                self._add_matches(row, applying)

    def best(self, row: int, k: int) -> list[int]:
        """The positions of a query's top `k` candidates, best first."""
        scores = self.scores[row]
        if row in self._pools and k <= len(pool := self._pools[row][0]):
            return pool[top(scores[pool], k)].tolist()
        best = top(scores, k)
        return best[np.isfinite(scores[best])].tolist()

    def why(self, row: int, node: int) -> tuple[ScorePart, ...]:
        """The parts of a node's score, largest first."""
        steps = self._route_steps(row, node)
        for recipe, columns in self._recipes.items():
            value = self._value(recipe, row, node) if self._applied[row, columns].any() else 0
            for column in columns:
                if abs(part := float(self._applied[row, column] * value)) > _NEGLIGIBLE:
                    text, tool, arguments, rule = self._described[column]
                    seen = f"{value:.3f} for {self._kb.nodes.ids[node]}"
                    steps.append(ScorePart(text, tool, arguments, seen, part, (rule,)))
        return tuple(sorted(steps, key=lambda step: -abs(step.contribution)))

    def _value(self, recipe: s.NodeRecipe, row: int, node: int) -> float:
        if self._values.is_approximate(recipe):
            pool, exact = self._pools.get(row, (np.empty(0), {}))
            if recipe in exact and node in pool:
                return float(exact[recipe][pool.searchsorted(node)])
            return float(self._values.exact(recipe, row, np.array([node]))[0])
        matrix = self._values(recipe)
        if isinstance(matrix, np.ndarray):
            return float(matrix[row, node])
        own = slice(matrix.indptr[row], matrix.indptr[row + 1])
        return float(matrix.data[own][matrix.indices[own] == node].sum())

    def _add_matches(self, row: int, weights: dict[s.Match, Any]) -> None:
        """Choose a query's pool by its approximate matches, and give the pool exact scores."""
        assert self._values.first_stage is not None
        scores = self.scores[row]
        approximate = {match: self._values(match) for match in weights}
        touched = np.concatenate([_entries(matrix, row) for matrix in approximate.values()])
        before = scores[touched]
        for match, weight in weights.items():
            _add(scores, weight, approximate[match], row)
        pool = leading(scores, self._values.first_stage.pool).astype(np.int32)
        pool = pool[np.isfinite(scores[pool])]
        lowest, after = scores[pool].min(), scores[touched]
        exact = {match: self._values.exact(match, row, pool) for match in weights}
        scores[touched] = before  # for a moment: it is much quicker than a copy of all the scores
        final = sum((weights[match] * values for match, values in exact.items()), scores[pool])
        scores[touched] = after
        if (overlap := lowest - final.min()) > 0:
            scores -= overlap + _NEGLIGIBLE
        scores[pool] = final
        self._pools[row] = pool, exact

    def _add_routes(self, signals: RouteSignals) -> None:
        routes, ends = signals.walk(self._program)
        features, is_open = signals.features(routes, self._program)
        kept = np.flatnonzero(is_open)
        kept = kept[np.argsort(routes.query[kept], kind="stable")]
        self._routes, self._ends, self._features = routes[kept], ends[kept], features.tocsr()[kept]
        self._mass = mass(BASE_SCORE + self._features @ s.weights(self._program))
        mentions, first, group = np.unique(
            self._routes.mention, return_index=True, return_inverse=True
        )
        shape = (len(mentions), len(group))
        masses = sparse.csr_array((self._mass, (group, np.arange(len(group)))), shape)
        reached = product(masses, self._ends)
        rows = self._routes.query[first][row_indices(reached)]
        cells = rows * self.scores.shape[1] + reached.indices
        np.add.at(self.scores.reshape(-1), cells, np.log1p(reached.data).astype(np.float32))

    def _route_steps(self, row: int, node: int) -> list[ScorePart]:
        """For each named entity, the best of its routes to the node."""
        if (routes := self._routes) is None:
            return []
        nodes = self._kb.nodes
        first, last = self._ends.indptr[routes.query.searchsorted([row, row + 1])]
        entries = first + np.flatnonzero(self._ends.indices[first:last] == node)
        arriving = self._ends.indptr.searchsorted(entries, "right") - 1
        steps = []
        for mention in dict.fromkeys(routes.mention[arriving].tolist()):
            own = arriving[routes.mention[arriving] == mention]
            if (part := float(np.log1p(self._mass[own].sum()))) <= _NEGLIGIBLE:
                continue
            best = own[self._mass[own].argmax()]
            hops = [self._kb.graph.hops[label] for label in routes.labels[best] if label >= 0]
            start, others = int(routes.start[best]), routes.size[best] - 1
            steps.append(
                ScorePart(
                    reason=f"From {nodes.label(start)}, follow {wording.route(hops)}",
                    tool="follow_path",
                    arguments={"start": nodes.ids[start], "hops": [vars(hop) for hop in hops]},
                    value=f"{nodes.ids[node]} and {others} more",
                    contribution=part,
                    rules=tuple(self._described[c][3] for c in _entries(self._features, best)),
                )
            )
        return steps


def _add(scores: Array, weight: Any, matrix: Array | sparse.csr_array, row: int) -> None:
    if isinstance(matrix, np.ndarray):
        scores += weight * matrix[row]
    else:
        own = slice(matrix.indptr[row], matrix.indptr[row + 1])
        scores[matrix.indices[own]] += weight * matrix.data[own]


def _entries(matrix: sparse.csr_array, line: int) -> Array:
    return matrix.indices[matrix.indptr[line] : matrix.indptr[line + 1]]


@lru_cache(maxsize=4096)
def _describe(signal: s.Signal) -> tuple[str, str, dict[str, Any], str]:
    arguments = signal.recipe.model_dump(
        mode="json", exclude={"tool", "source"} if isinstance(signal.recipe, s.Code) else {"tool"}
    )
    return wording.rule(signal), signal.recipe.tool, arguments, signal.id


class Ranker:
    """Runs the programs of policies over one knowledge base.

    Only a `pool` of promising nodes is scored exactly for each query; or with 0, all nodes.
    """

    def __init__(
        self,
        kb: KnowledgeBase,
        models: ModelRegistry | None = None,
        reranker: str | None = None,
        pool: int | None = None,
    ) -> None:
        if pool is None:
            pool = DEFAULT_POOL if kb.nodes.is_large else 0
        self._pool = pool
        self._first_stage = FirstStage(kb, self._pool) if self._pool else None
        self.kb, self.shortlisted = kb, ShortlistScorer(kb, models or ModelRegistry({}), reranker)
        self._parse = memoized(partial(parse_query, kb), 128 * MB, ParsedQuery.size)
        self._priors = Priors(kb, ())
        self._shortlists: tuple[tuple[s.Program, int], ByteCache[str, tuple[str, ...]]] | None = (
            None
        )

    def __call__(
        self, policy: Policy, examples: Sequence[Example], k: int = RANKED
    ) -> Generator[Trajectory, None, None]:
        """A trajectory per example. Its answer ids serve only to note their ranks afterwards."""
        jobs = [examples[batch.start : batch.stop] for batch in self.batches(len(examples))]
        with closing(self.map(partial(_rank, k=k), policy, jobs)) as batches:
            yield from chain.from_iterable(batches)

    def map(
        self, work: Work[J, R], policy: Policy, jobs: Sequence[J], here: bool = False
    ) -> Generator[R, None, None]:
        """`work(ranker, policy, job)` for each job, in order. A cluster or threads may share them.

        The first is done here, which builds the indexes for the others. So are all that may pay.
        """
        here = here or any(isinstance(signal.recipe, s.Costly) for signal in policy[PROGRAM])
        own = len(jobs) if here or not (self.kb.cluster or self._first_stage) else 1
        yield from (work(self, policy, job) for job in jobs[:own])
        if self.kb.cluster and jobs[own:]:
            shared = (work, policy.to_json(), self._pool)
            yield from self.kb.cluster.map(_on_a_worker, shared, jobs[own:])
        elif jobs[own:]:
            threads = min(workers.cores(), _MAX_THREADS)
            yield from workers.each(partial(work, self, policy), jobs[own:], threads)

    def warm(self, policy: Policy, query: str) -> None:
        """Build or load every index that the policy can need, whatever its conditions."""
        values = self.node_signals(policy, [self.read(query)])
        signals = (*policy[PROGRAM], *policy[SHORTLIST])
        for recipe in dict.fromkeys(signal.recipe for signal in signals):
            if isinstance(recipe, s.Costly):
                self.shortlisted.check(recipe)
            elif isinstance(recipe, s.NodeRecipe):
                values(recipe)
                if values.is_approximate(recipe):
                    values.exact(recipe, 0, np.zeros(1, np.int32))
        self.score(policy.but(program=_without_costly(policy[PROGRAM])), [query])

    def read(self, query: str) -> ParsedQuery:
        """The parsed query. A very long one is not cached, where it would push out hundreds."""
        return self._parse(query) if len(query) <= MAX_PARSED_CHARS else parse_query(self.kb, query)

    def score(self, policy: Policy, queries: Sequence[str]) -> BatchScores:
        parsed_queries = [self.read(query) for query in queries]
        return BatchScores(
            self.kb, policy[PROGRAM], parsed_queries, self.node_signals(policy, parsed_queries)
        )

    def node_signals(self, policy: Policy, parsed_queries: list[ParsedQuery]) -> NodeSignals:
        if policy[ANSWERED] is not self._priors.answered:
            self._priors = Priors(self.kb, policy[ANSWERED])
        costly = partial(self._costly, policy, parsed_queries)
        return NodeSignals(self.kb, self._priors, parsed_queries, costly, self._first_stage)

    def shortlists(self, policy: Policy, queries: Sequence[str]) -> list[Shortlist]:
        """Each query with the ids that its costly signals see."""
        program, size = policy[SHORTLIST], policy[SHORTLIST_SIZE]
        if not size:  # a costly signal was put into the program by hand
            program, size = _without_costly(policy[PROGRAM]), _DEFAULT_SHORTLIST

        def find(new: list[str]) -> Iterator[tuple[str, ...]]:
            for batch in self.batches(len(new)):
                part = new[batch.start : batch.stop]
                scored = self.score(policy.but(program=program), part)
                for row in range(len(part)):
                    yield tuple(self.kb.nodes.ids[node] for node in scored.best(row, size))

        if (cache := self._shortlists) is None or cache[0] != (program, size):
            cache = self._shortlists = (program, size), ByteCache(48 * MB, text_bytes)
        return list(zip(queries, cache[1].many(queries, find), strict=True))

    def _costly(
        self, policy: Policy, parsed_queries: list[ParsedQuery], recipe: s.Costly
    ) -> tuple[Array, dict[int, ShortlistScores]]:
        """A costly recipe's values. It is paid for only where a signal with this recipe applies."""
        own = tuple(signal for signal in policy[PROGRAM] if signal.recipe == recipe)
        applies = (
            conditions(own, parsed_queries).any(axis=1) if own else np.ones(len(parsed_queries))
        )
        rows = np.flatnonzero(applies).tolist()
        values = np.zeros((len(parsed_queries), len(self.kb.nodes)), np.float32)
        jobs = self.shortlists(policy, [parsed_queries[row].query for row in rows])
        by_row = dict(zip(rows, self.shortlisted(recipe, jobs), strict=True))
        for row, scores in by_row.items():
            values[row, [*map(self.kb.nodes.position, scores.by_id)]] = [*scores.by_id.values()]
        return values, by_row

    def batches(self, count: int) -> list[range]:
        """Ranges of `count` queries, each small enough for a dense matrix of scores."""
        size = int(np.clip(_SCORES_PER_BATCH // len(self.kb.nodes), 1, _QUERIES_PER_BATCH))
        return [range(start, min(start + size, count)) for start in range(0, count, size)]


def _without_costly(program: s.Program) -> s.Program:
    return tuple(signal for signal in program if not isinstance(signal.recipe, s.Costly))


def _rank(ranker: Ranker, policy: Policy, examples: Sequence[Example], k: int) -> list[Trajectory]:
    nodes, started, trajectories = ranker.kb.nodes, time.perf_counter(), []
    scored = ranker.score(policy, [example.text for example in examples])
    seconds = (time.perf_counter() - started) / len(examples)
    for row, example in enumerate(examples):
        excluded = [nodes.position(node) for node in example.excluded_ids if node in nodes]
        scored.scores[row, excluded] = -np.inf
        best = scored.best(row, k)
        ranks, grades = example.graded(
            ranks_of(scored.scores[row], [*map(nodes.position, example.answer_ids)])
        )
        trajectory = Trajectory(
            query=example.text,
            ids=tuple(nodes.ids[position] for position in best),
            answer=nodes.label(best[0]),
            explanation=scored.why(row, best[0]),
            seconds=seconds,
            ranks=ranks,
            grades=grades,
            usage=scored.usage[row],
        )
        if failed := scored.unscored.get(row):
            trajectory = replace(trajectory, status=failed.status, error=failed.error)
        trajectories.append(trajectory)
    return trajectories


_worker_ranker = lru_cache(maxsize=2)(Ranker)


_worker_policy = lru_cache(maxsize=4)(Policy.from_json)


def _on_a_worker(kb: KnowledgeBase, shared: tuple[Work[J, R], str, int], job: J) -> R:
    work, policy, pool = shared
    return work(_worker_ranker(kb, pool=pool), _worker_policy(policy), job)
