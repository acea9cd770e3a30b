"""Planning a budget: what a run will ask of its models, and what to keep back for the test."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from avatar_engine.config import SearchSettings, Settings
from avatar_engine.core import tokens
from avatar_engine.core.data import Array
from avatar_engine.core.policy import Policy
from avatar_engine.core.record import QueryCost
from avatar_engine.core.trajectory import Trajectory
from avatar_engine.core.usage import Usage
from avatar_engine.data.task import Task
from avatar_engine.optimizer.actor import Actor
from avatar_engine.optimizer.gate import Gate
from avatar_engine.optimizer.recorder import RunRecorder

log = logging.getLogger(__name__)

_SHORT_REPLY = 5  # tokens
_USUAL_TURNS = 3.5
_LEAST_TESTED = 50
_LEAST_SAMPLED = 32
_TO_PROPOSE = 40  # episodes, for mending and trials
_TEST_HEADROOM = 2.4  # the first and the last policy are tested, and queries vary
_GATE_HEADROOM = 1.25
_GUESSED_SHARE = 0.45  # of the time that is left after a verdict


class BudgetPlanner:
    """`seconds` has what a query took under each policy, by its id. The test has `queries`."""

    def __init__(
        self,
        actor: Actor,
        recorder: RunRecorder,
        settings: SearchSettings,
        queries: int,
        is_trained: Callable[[Policy], bool] | None,
    ) -> None:
        """`is_trained` is the trainer's, in a run that has one."""
        self._budget, self._prompt_tokens = actor.context.models.budget, actor.prompt_tokens
        self._recorder, self._settings = recorder, settings
        self._queries, self._is_trained = queries, is_trained
        self.seconds = dict(recorder.checkpoint.pace if recorder.checkpoint else {})
        self._timed = defaultdict[str, Array](lambda: np.zeros(2))

    def timed(self, policy: Policy, run: Callable[[], list[Trajectory]]) -> list[Trajectory]:
        started, calls = time.monotonic(), self._budget.total.calls
        trajectories = run()
        paid = self._budget.total.calls - calls
        if 2 * paid > (made := sum(each.usage.calls for each in trajectories)) > 0:
            timed = self._timed[policy.id]  # replayed calls took no time, and do not count
            timed += (time.monotonic() - started, len(trajectories) * min(1, paid / made))
            self.seconds[policy.id] = float(timed[0] / timed[1])
        return trajectories

    def cost_of(self, policy: Policy, trajectories: Sequence[Trajectory]) -> QueryCost:
        usage, count = _usage(trajectories), len(trajectories)
        seconds = self.seconds.get(policy.id)
        return QueryCost(tokens=usage.tokens / count, dollars=usage.cost / count, seconds=seconds)

    def of_verdict(self, gate: Gate) -> tuple[Usage, float]:
        """What the gate will spend on a proposal, and its seconds."""
        val = gate.trajectories
        return _usage(val).times(_GATE_HEADROOM), self._per_query(gate) * len(val)

    def sample_size(self, gate: Gate) -> int | None:
        """Of an epoch's training queries: so few that the budget pays for a verdict after them.

        It goes by the limits, not by what is left, so that a resumed epoch has the same queries.
        """
        val, limits = gate.trajectories, self._budget.limits
        paid = zip(limits, _usage(val), strict=False)
        episodes = min((limit / used * len(val) for limit, used in paid if used), default=math.inf)
        if episodes == math.inf:
            return self._settings.sample
        test = _TEST_HEADROOM * self._queries
        episodes -= (test if test <= episodes / 2 else 0) + (1 + _GATE_HEADROOM) * len(val)
        size = max(int(episodes) - _TO_PROPOSE, _LEAST_SAMPLED)
        return min(size, self._settings.sample or size)

    def hold_for_test(self, gate: Gate, last: Policy) -> None:
        """Keep back the test's time, and its cost if the search ended on this policy.

        It may take half of what is left; or all, once there is a gain to report. If the run has
        been tested before, it comes before any further search. Until a student has been trained,
        the time is a guess that can be far too high, so it is cut to fit rather than given up.
        """
        assert self._recorder.checkpoint is not None
        first, val = self._recorder.checkpoint.best[-1], gate.trajectories
        if not (usage := _usage(val)).calls:
            return
        added = (self._prompt_tokens(last) or 0) - (self._prompt_tokens(gate.incumbent) or 0)
        longer = max(0, added) * usage.calls / max(usage.tokens, 1)
        usage = usage.times(1 + longer)._replace(calls=usage.calls)
        if judge := self._budget.spent.get("judge"):
            usage = usage.plus(judge.times(len(val) / judge.calls))
        seconds = self.seconds.get(first.id, 0) * len(self.tested(first))
        seconds += self._per_query(gate) * self._queries
        seconds *= _TEST_HEADROOM / 2
        if self.is_untrained(first) and not self._recorder.record.stages:
            left = self._budget.limits.seconds - self._budget.seconds - self.of_verdict(gate)[1]
            seconds = min(seconds, _GUESSED_SHARE * max(left, 0))
        most = math.inf if self._recorder.was_tested else 0.5 if gate.incumbent == first else 1
        share = _TEST_HEADROOM * self._queries / len(val)
        self._budget.hold(usage.times(share), seconds, most)

    def tested(self, first: Policy) -> list[int]:
        """An untrained student is slow, so under a time limit its test is only a sample."""
        sample = self._settings.val_sample
        if not (self.is_untrained(first) and self._budget.limits.seconds < math.inf and sample):
            return list(range(self._queries))
        order = np.random.default_rng(self._settings.seed).permutation(self._queries)
        return sorted(order[: max(sample // 2, _LEAST_TESTED)].tolist())

    def is_untrained(self, policy: Policy) -> bool:
        return self._is_trained is not None and not self._is_trained(policy)

    def _per_query(self, gate: Gate) -> float:
        """An untrained student's count of turns says little of what a trained one's will take."""
        seconds = self.seconds.get(gate.incumbent.id, 0)
        if not self.is_untrained(gate.incumbent):
            return seconds
        turns = float(np.mean([1 + each.tool_calls for each in gate.trajectories]))
        return seconds * min(_USUAL_TURNS / turns, 1.5)


def _usage(trajectories: Sequence[Trajectory]) -> Usage:
    return reduce(Usage.plus, (each.usage for each in trajectories))


def warn_if_too_small(task: Task, actor: Actor, first: Policy, settings: Settings) -> None:
    """Before anything is spent. The run still starts, since it can be resumed with more."""
    models, size = actor.context.models, actor.prompt_tokens(first)
    if not settings.epochs or size is None or "actor" not in models:
        return
    val, train = len(task.val[: settings.val_sample]), len(task.train[: settings.sample])
    episodes = 2 * val + train + 2 * len(task.test)
    calls = episodes * (2 if actor.tools else 1)
    read = calls * (size + min(tokens.estimate(e.prompt) for e in task.val))
    wrote = calls * _SHORT_REPLY
    calls += "comparator" in models
    cost = models.endpoints["actor"].cost(read, wrote)
    for option, limit, least, shown in (
        ("--max-calls", settings.max_calls, calls, str(calls)),
        ("--max-tokens", settings.max_tokens, read + wrote, str(read + wrote)),
        ("--max-cost", settings.max_cost, cost, f"{cost:.2g}"),
    ):
        if limit is not None and limit < least:
            log.warning(
                "The smallest useful budget is %s %s: one epoch with one proposal, and any test, "
                "take at least that much. With %g, the run will stop short, and can be resumed.",
                *(option, shown, limit),
            )
