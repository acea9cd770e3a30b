"""ET-Agent's data flywheel: rounds that make new trajectories and refine the stored ones.

Every product is really run, scored and stored, right or wrong.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from statistics import fmean

from avatar_engine.core.example import Example
from avatar_engine.core.policy import ADAPTER, Policy
from avatar_engine.core.progress import progress
from avatar_engine.core.trajectory import Operation, Trajectory
from avatar_engine.models.budget import BudgetError
from avatar_engine.models.model import Model
from avatar_engine.train.context import TrainingContext
from avatar_engine.train.operations import TEACHERS_BATCH, Operations
from avatar_engine.train.players import Draft
from avatar_engine.train.pool import Pool

log = logging.getLogger(__name__)

_FREE: tuple[Operation, ...] = ("label", "repair", "prune", "simplify")
_ORDER: tuple[Operation, ...] = ("replay", "follow", "teach", "route", "explore", *_FREE)
_ORDER += ("hint", "correct", "sample", *_FREE, "shorten")
"""Of a round. What needs no model comes before a teacher's second tries, and again after them."""
_SECOND_TRIES = ("hint", "correct", "sample")
_BATCH = 64
_LEAST_YIELD = 0.08
_LEAST_CAP = 192


class Flywheel:
    """The teacher writes whatever needs a model, under its own policy. With none, the student
    does, by sampling. After `seconds`, each operation that needs no model does one batch."""

    def __init__(
        self, context: TrainingContext, policy: Policy, guide: Policy | None, seconds: float
    ) -> None:
        self._context, self._policy, self._settings = context, policy, context.settings.flywheel
        self._operations = Operations(context, policy, guide, seconds)
        self._scores = defaultdict[str, list[float | None]](list)
        self._mended = defaultdict[str, list[bool]](list)

    def run(self) -> None:
        operations, pool = self._operations.by_name(), self._context.pool()
        wanted = operations.keys() & self._settings.operations
        for number in range(self._settings.rounds):
            self._operations.round, before = number, self._made
            for name in (name for name in _ORDER if name in wanted):
                made = self._made
                try:
                    self._play(name, operations[name](pool), pool)
                except BudgetError as error:
                    if self._teacher is None:
                        return
                    log.warning("The flywheel goes on without the teacher: %s.", error)
                    self._operations.teacher = None
                pool = self._context.pool() if self._made > made else pool
            if self._made == before:
                break

    def summary(self, bar: float) -> str:
        """How many of each operation's trajectories reached this score."""
        counts = []
        for name, scores in self._scores.items():
            successes = sum(score is not None and score >= bar for score in scores)
            counts.append(f"{name} {successes:,} of {len(scores):,}")
        return ", ".join(counts)

    @property
    def _teacher(self) -> Model | None:
        return self._operations.teacher

    @property
    def _made(self) -> int:
        return sum(map(len, self._scores.values()))

    def _play(self, name: Operation, drafts: Iterable[Draft], pool: Pool) -> None:
        context, operations, waiting = self._context, self._operations, iter(drafts)

        def keep(batch: Iterator[Draft], example: Example, trajectory: Trajectory) -> None:
            draft = next(batch)
            parent = draft.parent.id if draft.parent else None
            context.recorder.made(self._policy, example, trajectory, name, parent)
            self._scores[name].append(trajectory.score)
            if self._teacher and draft.needs_model and name in _SECOND_TRIES:
                self._mended[name].append(trajectory.succeeded(pool.bar))

        size = self._batch_size(name)
        with progress(f"Flywheel: {name}", len(pool.examples)) as advance:
            while not self._is_futile(name) and (batch := list(islice(waiting, size))):
                rng = context.rng(name, context.recorder.epoch, operations.round)
                seed = int(rng.integers(2**31))
                batch = [draft._replace(seed=seed) for draft in batch]
                policy = operations.teachers_policy if self._teacher else self._policy
                context.play(policy, batch, self._writer(name, pool), partial(keep, iter(batch)))
                advance(len(batch))
                if operations.late:
                    break

    def _batch_size(self, operation: Operation) -> int:
        """A server idles while a batch waits for its slowest rollout, so it gets several waves."""
        at_once = self._context.models.concurrency
        if self._teacher and operation in _SECOND_TRIES:
            return max(TEACHERS_BATCH, 2 * at_once)
        return max(_BATCH, 4 * at_once) if operation == "teach" else _BATCH

    def _is_futile(self, operation: Operation) -> bool:
        """Whether the teacher's latest second tries of this kind have nearly all failed."""
        latest = self._mended[operation][-TEACHERS_BATCH:]
        return len(latest) == TEACHERS_BATCH and fmean(latest) < _LEAST_YIELD

    def _writer(self, operation: Operation, pool: Pool) -> Model:
        """A teacher that missed once may ramble, so later it gets twice what its successes took."""
        models = self._context.models
        if self._teacher and operation not in _SECOND_TRIES:
            return self._teacher
        if self._teacher:
            own, usual = self._teacher.endpoint, pool.usual_length("teach")
            cap = min(
                filter(None, [own.max_output_tokens, usual and max(round(2 * usual), _LEAST_CAP)])
            )
            temperature = 1.0 if operation == "sample" else own.temperature
            return models.variant("teacher", temperature=temperature, max_output_tokens=cap)
        adapter = models.actor(self._policy[ADAPTER]).endpoint.adapter
        return models.variant("actor", temperature=1.0, adapter=adapter)
