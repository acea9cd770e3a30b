"""Running a program over queries."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain
from typing import TypeVar

import numpy as np

from avatar_engine.core import workers
from avatar_engine.core.data import Array
from avatar_engine.core.example import Example
from avatar_engine.core.memo import MB, ByteCache, memoized, text_bytes
from avatar_engine.core.metrics import ranks_of
from avatar_engine.core.policy import Policy
from avatar_engine.core.trajectory import RANKED, Trajectory
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.retrieval import signals as s
from avatar_engine.retrieval.components import ANSWERED, PROGRAM, SHORTLIST, SHORTLIST_SIZE
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.program.leaders import USUAL_POOL, Leaders
from avatar_engine.retrieval.program.node_signals import NodeSignals, Priors
from avatar_engine.retrieval.program.reading import LONGEST, Reading, conditions, read
from avatar_engine.retrieval.program.scoring import Scored
from avatar_engine.retrieval.program.shortlisted import Job, Scores, Shortlisted

J = TypeVar("J")
R = TypeVar("R")
Work = Callable[["Ranker", Policy, J], R]

_CELLS_PER_BATCH = 3_000_000
_QUERIES_PER_BATCH = 64  # their routes can end in thousands of nodes each
_USUAL_SHORTLIST = 20
_MOST_THREADS = 3  # a third of the work holds the interpreter's lock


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
        self._leaders = Leaders(kb, self._pool) if self._pool else None
        self.kb, self.shortlisted = kb, Shortlisted(kb, models or ModelRegistry({}), reranker)
        self._read = memoized(partial(read, kb), 128 * MB, Reading.size)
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
        own = len(jobs) if here or not (self.kb.cluster or self._leaders) else 1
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

    def read(self, query: str) -> Reading:
        """A very long query is not kept, where it would push out hundreds of others."""
        return self._read(query) if len(query) <= LONGEST else read(self.kb, query)

    def score(self, policy: Policy, queries: Sequence[str]) -> Scored:
        readings = [self.read(query) for query in queries]
        return Scored(self.kb, policy[PROGRAM], readings, self.node_signals(policy, readings))

    def node_signals(self, policy: Policy, readings: list[Reading]) -> NodeSignals:
        if policy[ANSWERED] is not self._priors.answered:
            self._priors = Priors(self.kb, policy[ANSWERED])
        costly = partial(self._costly, policy, readings)
        return NodeSignals(self.kb, self._priors, readings, costly, self._leaders)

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
        self, policy: Policy, readings: list[Reading], recipe: s.Costly
    ) -> tuple[Array, dict[int, Scores]]:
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
            steps=scored.why(row, best[0]),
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
_workers_policy = lru_cache(maxsize=4)(Policy.from_json)


def _on_a_worker(kb: KnowledgeBase, shared: tuple[Work[J, R], str, int], job: J) -> R:
    work, policy, pool = shared
    return work(_workers_actor(kb, pool=pool), _workers_policy(policy), job)
