"""Ranking a knowledge base's nodes by a policy: parsing queries, scoring, and the reply to each."""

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
from avatar_engine.core.example import UNRANKED, Example
from avatar_engine.core.memo import MB, ByteCache, by_identity, text_bytes
from avatar_engine.core.metrics import ranks_of
from avatar_engine.core.policy import Policy
from avatar_engine.core.trajectory import RANKED, Trajectory
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.retrieval import signals as s
from avatar_engine.retrieval.components import (
    ANSWER_TYPES,
    ANSWERED,
    CALIBRATION,
    IMAGE_MAP,
    LEXICON,
    PROGRAM,
    QUERY_MAP,
    SHORTLIST,
    SHORTLIST_SIZE,
    Lexicon,
    uses_images,
    uses_vectors,
)
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.knowledge.filters import allowed
from avatar_engine.retrieval.parsing.folds import CrossFitted
from avatar_engine.retrieval.parsing.parser import Parser
from avatar_engine.retrieval.parsing.query import ParsedQuery, conditions
from avatar_engine.retrieval.program import confidence
from avatar_engine.retrieval.program.image_signals import ImageSignals
from avatar_engine.retrieval.program.node_signals import DEFAULT_POOL, FirstStage, NodeSignals
from avatar_engine.retrieval.program.priors import Priors
from avatar_engine.retrieval.program.scores import BatchScores
from avatar_engine.retrieval.program.shortlist import Shortlist, ShortlistScorer, ShortlistScores

J = TypeVar("J")
R = TypeVar("R")
Work = Callable[["Ranker", Policy, J], R]

_SCORES_PER_BATCH = 3_000_000
_QUERIES_PER_BATCH = 64  # their routes can end in thousands of nodes each
_DEFAULT_SHORTLIST = 20
_NO_WORDS = Lexicon()
_WORTH_THREADS = 3000  # nodes
_MAX_THREADS = 3  # a third of the work holds the interpreter's lock
_ANOTHER_THING = 7.0  # so far behind what the limits ruled out, a node is not what was asked for
_UNRELATED = 0.3  # the cosine below which two texts are taken to have nothing in common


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
        self._parsers = by_identity(lru_cache(maxsize=3)(partial(Parser, kb)))
        self._maps, self.images = by_identity(CrossFitted, 4), ImageSignals(kb)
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
        here = here or uses_images(policy)  # their encoder is here, and takes every core
        own = (
            len(jobs) if here or not (self.kb.cluster or len(self.kb.nodes) > _WORTH_THREADS) else 1
        )
        yield from (work(self, policy, job) for job in jobs[:own])
        if self.kb.cluster and jobs[own:]:
            shared = (work, policy.to_json(), self._pool)
            yield from self.kb.cluster.map(_on_a_worker, shared, jobs[own:])
        elif jobs[own:]:
            threads = min(workers.cores(), _MAX_THREADS)
            yield from workers.each(partial(work, self, policy), jobs[own:], threads)

    def warm(self, policy: Policy, query: str) -> None:
        """Build or load every index that the policy can need, whatever its conditions."""
        (parser := self.parser(policy)).warm()
        values = self.node_signals(policy, parser([query]))
        signals = (*policy[PROGRAM], *policy[SHORTLIST])
        for recipe in dict.fromkeys(signal.recipe for signal in signals):
            if isinstance(recipe, s.Costly):
                self.shortlisted.check(recipe)
            elif isinstance(recipe, s.NodeRecipe):
                if isinstance(recipe, s.ImageMatch | s.Distinct):
                    self.images.warm(recipe)
                values(recipe)
                if values.is_approximate(recipe):
                    values.exact(recipe, 0, np.zeros(1, np.int32))
        self.score(policy.but(program=_without_costly(policy[PROGRAM])), [query])

    def parser(self, policy: Policy) -> Parser:
        if (lexicon := policy[LEXICON]) is None and any(x.is_built_in for x in policy[PROGRAM]):
            lexicon = _NO_WORDS
        return self._parsers(lexicon, policy[ANSWER_TYPES])

    def score(self, policy: Policy, queries: Sequence[str | Example]) -> BatchScores:
        """An example's filters and excluded ids are kept to."""
        parsed_queries = self.parser(policy)(queries)
        values = self.node_signals(policy, parsed_queries)
        return BatchScores(
            self.kb, policy[PROGRAM], parsed_queries, values, self.ruled_out(queries)
        )

    def ruled_out(self, queries: Sequence[str | Example]) -> dict[int, Array]:
        nodes, found = self.kb.nodes, {}
        for row, example in enumerate(queries):
            if isinstance(example, Example) and (example.where or example.excluded_ids):
                found[row] = mask = ~allowed(self.kb, example.where)
                mask[[nodes.position(node) for node in example.excluded_ids if node in nodes]] = (
                    True
                )
        return found

    def node_signals(self, policy: Policy, parsed_queries: list[ParsedQuery]) -> NodeSignals:
        if policy[ANSWERED] and policy[ANSWERED] is not self._priors.answered:
            self._priors = Priors(self.kb, policy[ANSWERED])
        priors = self._priors if policy[ANSWERED] else Priors(self.kb, ())
        query_map, image_map = (
            self._maps(policy[each]) if policy[each] else None for each in (QUERY_MAP, IMAGE_MAP)
        )
        costly = partial(self._costly, policy, parsed_queries)
        return NodeSignals(
            self.kb,
            priors,
            query_map,
            self.images,
            image_map,
            parsed_queries,
            costly,
            self._first_stage,
        )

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
        """A costly recipe's values. It is paid for only where a signal with this recipe applies,
        and the query has no image, which it could not see."""
        own = tuple(signal for signal in policy[PROGRAM] if signal.recipe == recipe)
        applies = (
            conditions(own, parsed_queries).any(axis=1) if own else np.ones(len(parsed_queries))
        )
        rows = [row for row in np.flatnonzero(applies).tolist() if not parsed_queries[row].image]
        values = np.zeros((len(parsed_queries), len(self.kb.nodes)), np.float32)
        jobs = self.shortlists(policy, [parsed_queries[row].typed for row in rows])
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
    scored, calibration = ranker.score(policy, examples), policy[CALIBRATION]
    seconds = (time.perf_counter() - started) / len(examples)
    for row, example in enumerate(examples):
        best, scores = scored.best(row, max(k, confidence.RIVALS)), scored.scores[row]
        parts, chance = scored.why(row, best[0]) if best else (), None
        has_answer = bool(best) and is_match(ranker, policy, scored, row, best[0])
        if calibration:
            found = confidence.clues(scores[best], parts) if has_answer else None
            chance = confidence.confidence(calibration, found) if found else 0.0
            has_answer &= chance >= calibration.threshold
        answers = [*map(nodes.position, example.answer_ids)]
        unranked = range(UNRANKED, UNRANKED + len(answers))
        ranks, grades = example.graded(ranks_of(scores, answers) if has_answer else unranked)
        best = best[:k] if has_answer else []
        trajectory = Trajectory(
            query=example.text,
            ids=tuple(nodes.ids[position] for position in best),
            scores=tuple(scores[best].astype(float).round(4).tolist()),
            confidence=chance,
            answer=nodes.label(best[0]) if best else "",
            explanation=parts if best else (),
            corrections=scored.parsed_queries[row].corrections,
            seconds=seconds,
            ranks=ranks,
            grades=grades,
            usage=scored.usage[row],
        )
        if failed := scored.unscored.get(row):
            trajectory = replace(trajectory, status=failed.status, error=failed.error)
        trajectories.append(trajectory)
    return trajectories


def is_match(ranker: Ranker, policy: Policy, scored: BatchScores, row: int, best: int) -> bool:
    """Whether anything of the query speaks for the best node, and its limits allow that node.

    Vectors give every node something, so where no word is known, they must find it related.
    """
    parsed, kb, program = scored.parsed_queries[row], ranker.kb, policy[PROGRAM]
    if not np.isfinite(score := scored.scores[row, best]):
        return False
    if parsed.limits and any(isinstance(signal.recipe, s.Limits) for signal in program):
        values = ((limit, kb.measures.values(limit.measure)[best]) for limit in parsed.limits)
        holds = all(limit.holds(value) or np.isnan(value) for limit, value in values)
        return holds and scored.unlimited(row).max() - score < _ANOTHER_THING
    if (parsed.image or kb.nodes.has_images) and uses_images(policy):
        return True
    if parsed.negated or not (score and parsed.is_foreign):
        return bool(parsed.negated or score)
    tools = {part.arguments.get("method", part.tool) for part in scored.why(row, best)}
    if tools & {"code", "codes", "rerank"}:
        return True
    if not tools & {"vector", "chunks", "learned", "letters", "prior"}:
        return "superlative" in tools
    if kb.vectors is None or not uses_vectors(policy):
        return "letters" in tools
    return bool(kb.vectors.similarity([parsed.query], among=np.array([best]))[0, 0] >= _UNRELATED)


_worker_ranker = lru_cache(maxsize=2)(Ranker)


_worker_policy = lru_cache(maxsize=4)(Policy.from_json)


def _on_a_worker(kb: KnowledgeBase, shared: tuple[Work[J, R], str, int], job: J) -> R:
    work, policy, pool = shared
    return work(_worker_ranker(kb, pool=pool), _worker_policy(policy), job)
