"""Running a program over queries."""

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
from avatar_engine.retrieval.knowledge.sparse import product, rows_of
from avatar_engine.retrieval.program.node_signals import USUAL_POOL, FirstStage, NodeSignals, Priors
from avatar_engine.retrieval.program.query import LONGEST, ParsedQuery, conditions, parse_query
from avatar_engine.retrieval.program.routes import BASE_SCORE, Routes, RouteSignals, mass, opens
from avatar_engine.retrieval.program.shortlist import Job, ShortlistScorer, ShortlistScores

J = TypeVar("J")
R = TypeVar("R")
Work = Callable[["Ranker", Policy, J], R]

_CELLS_PER_BATCH = 3_000_000
_QUERIES_PER_BATCH = 64  # their routes can end in thousands of nodes each
_USUAL_SHORTLIST = 20
_MOST_THREADS = 3  # a third of the work holds the interpreter's lock
_workers_policy = lru_cache(maxsize=4)(Policy.from_json)

_NEGLIGIBLE = 0.005


class BatchScores:
    """`scores` has a row per query and a column per node. Only candidates' are finite.

    Where matches are rough, the nodes that they and the other signals put first form the query's
    *pool* and are scored exactly. The others keep their rough scores, and stay behind the pool.
    """

    def __init__(
        self,
        kb: KnowledgeBase,
        program: s.Program,
        readings: list[ParsedQuery],
        values: NodeSignals,
    ) -> None:
        self._kb, self._program, self._values = kb, program, values
        self._described = [_describe(signal) for signal in program]
        self.scores = np.tile(kb.nodes.blank_scores, (len(readings), 1))
        self._applied = conditions(program, readings) * s.weights(program).astype(np.float32)
        self._recipes: dict[s.NodeRecipe, list[int]] = {}
        for column, signal in enumerate(program):
            if isinstance(signal.recipe, s.NodeRecipe) and self._applied[:, column].any():
                self._recipes.setdefault(signal.recipe, []).append(column)
        values.expect(self._recipes)
        rough: dict[s.Match, Array] = {}
        for recipe, columns in self._recipes.items():
            weights = self._applied[:, columns].sum(axis=1)
            if values.is_rough(recipe):
                rough[recipe] = weights
            else:
                matrix = values(recipe)
                for row in np.flatnonzero(weights).tolist():
                    _add(self.scores[row], weights[row], matrix, row)
        self.usage, self.unscored = values.usage, values.unscored
        self._routes: Routes | None = None
        if any(map(opens, program)):
            self._add_routes(RouteSignals(kb, readings))
        self._pools: dict[int, tuple[Array, dict[s.Match, Array]]] = {}
        for row in range(len(readings)):
            if applying := {match: each[row] for match, each in rough.items() if each[row]}:
                self._add_matches(row, applying)

    def best(self, row: int, k: int) -> list[int]:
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
        if self._values.is_rough(recipe):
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
        assert self._values.leaders is not None
        scores = self.scores[row]
        rough = {match: self._values(match) for match in weights}
        touched = np.concatenate([_entries(matrix, row) for matrix in rough.values()])
        before = scores[touched]
        for match, weight in weights.items():
            _add(scores, weight, rough[match], row)
        pool = leading(scores, self._values.leaders.pool).astype(np.int32)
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
        rows = self._routes.query[first][rows_of(reached)]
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


class Ranker:
    """Only a `pool` of promising nodes is scored exactly for each query; or with 0, all nodes."""

    def __init__(
        self,
        kb: KnowledgeBase,
        models: ModelRegistry | None = None,
        reranker: str | None = None,
        pool: int | None = None,
    ) -> None:
        self._pool = USUAL_POOL * kb.nodes.is_large if pool is None else pool
        self._first_stage = FirstStage(kb, self._pool) if self._pool else None
        self.kb, self.shortlisted = kb, ShortlistScorer(kb, models or ModelRegistry({}), reranker)
        self._read = memoized(partial(parse_query, kb), 128 * MB, ParsedQuery.size)
        self._priors = Priors(kb, ())
        self._listed: tuple[tuple[s.Program, int], ByteCache[str, tuple[str, ...]]] | None = None

    def __call__(
        self, policy: Policy, examples: Sequence[Example], k: int = RANKED
    ) -> Generator[Trajectory, None, None]:
        """A trajectory per example. Its answer ids serve only to note their ranks afterwards."""
        jobs = [examples[batch.start : batch.stop] for batch in self.batches(len(examples))]
        with closing(self.map(partial(_answered, k=k), policy, jobs)) as batches:
            yield from chain.from_iterable(batches)

    def map(
        self, work: Work[J, R], policy: Policy, jobs: Sequence[J], here: bool = False
    ) -> Generator[R, None, None]:
        """`work(actor, policy, job)` for each job, in order. A cluster or threads may share them.

        The first is done here, which builds the indexes for the others. So are all that may pay.
        """
        here = here or any(isinstance(signal.recipe, s.Costly) for signal in policy[PROGRAM])
        own = len(jobs) if here or not (self.kb.cluster or self._first_stage) else 1
        yield from (work(self, policy, job) for job in jobs[:own])
        if self.kb.cluster and jobs[own:]:
            shared = (work, policy.to_json(), self._pool)
            yield from self.kb.cluster.map(_on_a_worker, shared, jobs[own:])
        elif jobs[own:]:
            threads = min(workers.cores(), _MOST_THREADS)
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
                if values.is_rough(recipe):
                    values.exact(recipe, 0, np.zeros(1, np.int32))
        self.score(policy.but(program=_free(policy[PROGRAM])), [query])

    def read(self, query: str) -> ParsedQuery:
        """A very long query is not kept, where it would push out hundreds of others."""
        return self._read(query) if len(query) <= LONGEST else parse_query(self.kb, query)

    def score(self, policy: Policy, queries: Sequence[str]) -> BatchScores:
        readings = [self.read(query) for query in queries]
        return BatchScores(self.kb, policy[PROGRAM], readings, self.node_signals(policy, readings))

    def node_signals(self, policy: Policy, readings: list[ParsedQuery]) -> NodeSignals:
        if policy[ANSWERED] is not self._priors.answered:
            self._priors = Priors(self.kb, policy[ANSWERED])
        costly = partial(self._costly, policy, readings)
        return NodeSignals(self.kb, self._priors, readings, costly, self._first_stage)

    def shortlists(self, policy: Policy, queries: Sequence[str]) -> list[Job]:
        program, size = policy[SHORTLIST], policy[SHORTLIST_SIZE]
        if not size:  # a costly signal was put into the program by hand
            program, size = _free(policy[PROGRAM]), _USUAL_SHORTLIST

        def find(new: list[str]) -> Iterator[tuple[str, ...]]:
            for batch in self.batches(len(new)):
                part = new[batch.start : batch.stop]
                scored = self.score(policy.but(program=program), part)
                for row in range(len(part)):
                    yield tuple(self.kb.nodes.ids[node] for node in scored.best(row, size))

        if (listed := self._listed) is None or listed[0] != (program, size):
            listed = self._listed = (program, size), ByteCache(48 * MB, text_bytes)
        return list(zip(queries, listed[1].many(queries, find), strict=True))

    def _costly(
        self, policy: Policy, readings: list[ParsedQuery], recipe: s.Costly
    ) -> tuple[Array, dict[int, ShortlistScores]]:
        """It is paid for only on the queries where a signal with this recipe applies."""
        own = tuple(signal for signal in policy[PROGRAM] if signal.recipe == recipe)
        applies = conditions(own, readings).any(axis=1) if own else np.ones(len(readings))
        rows = np.flatnonzero(applies).tolist()
        values = np.zeros((len(readings), len(self.kb.nodes)), np.float32)
        jobs = self.shortlists(policy, [readings[row].query for row in rows])
        by_row = dict(zip(rows, self.shortlisted(recipe, jobs), strict=True))
        for row, scores in by_row.items():
            values[row, [*map(self.kb.nodes.position, scores.by_id)]] = [*scores.by_id.values()]
        return values, by_row

    def batches(self, count: int) -> list[range]:
        size = int(np.clip(_CELLS_PER_BATCH // len(self.kb.nodes), 1, _QUERIES_PER_BATCH))
        return [range(start, min(start + size, count)) for start in range(0, count, size)]


def _free(program: s.Program) -> s.Program:
    return tuple(signal for signal in program if not isinstance(signal.recipe, s.Costly))


def _answered(
    actor: Ranker, policy: Policy, examples: Sequence[Example], k: int
) -> list[Trajectory]:
    nodes, started, done = actor.kb.nodes, time.perf_counter(), []
    scored = actor.score(policy, [example.text for example in examples])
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
        done.append(trajectory)
    return done


_workers_actor = lru_cache(maxsize=2)(Ranker)


def _on_a_worker(kb: KnowledgeBase, shared: tuple[Work[J, R], str, int], job: J) -> R:
    work, policy, pool = shared
    return work(_workers_actor(kb, pool=pool), _workers_policy(policy), job)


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
