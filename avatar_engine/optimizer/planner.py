"""How long queries take, and keeping back from the budget what the test will need."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from avatar_engine.agents.prompt import size
from avatar_engine.config import Settings
from avatar_engine.core.data import Array
from avatar_engine.core.policy import ADAPTER, Policy
from avatar_engine.core.trajectory import Trajectory
from avatar_engine.core.usage import Usage
from avatar_engine.models.budget import Budget
from avatar_engine.optimizer.gate import Gate
from avatar_engine.optimizer.recorder import RunRecorder

_USUAL_TURNS = 3.5
_LEAST_TESTED = 50
_TEST_HEADROOM = 2.4  # the first and the last policy are tested, and queries vary
_GATE_HEADROOM = 1.25
_GUESSED_SHARE = 0.45  # of the time that is left after a verdict


class BudgetPlanner:
    """`seconds` has what a query took under each policy, by its id. The test has `queries`."""

    def __init__(
        self,
        budget: Budget,
        recorder: RunRecorder,
        settings: Settings,
        queries: int,
        training: bool,
    ) -> None:
        self._budget, self._recorder, self._settings = budget, recorder, settings
        self._queries, self._training = queries, training
        self.seconds = dict(recorder.checkpoint.pace if recorder.checkpoint else {})
        self._timed = defaultdict[str, Array](lambda: np.zeros(2))

    def timed(self, policy: Policy, run: Callable[[], list[Trajectory]]) -> list[Trajectory]:
        started, calls = time.monotonic(), self._budget.total.calls
        done = run()
        paid = self._budget.total.calls - calls
        if 2 * paid > (made := sum(each.usage.calls for each in done)) > 0:
            timed = self._timed[policy.id]  # replayed calls took no time, and do not count
            timed += (time.monotonic() - started, len(done) * min(1, paid / made))
            self.seconds[policy.id] = float(timed[0] / timed[1])
        return done

    def of_verdict(self, gate: Gate) -> tuple[Usage, float]:
        """What the gate will spend on a proposal, and its seconds."""
        val = gate.trajectories
        return _usage(val).times(_GATE_HEADROOM), self._per_query(gate) * len(val)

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
        longer = max(0, size(last) - size(gate.incumbent)) * usage.calls / max(usage.tokens, 1)
        usage = usage.times(1 + longer)._replace(calls=usage.calls)
        if judge := self._budget.spent.get("judge"):
            usage = usage.plus(judge.times(len(val) / judge.calls))
        seconds = self.seconds.get(first.id, 0) * len(self.tested(first))
        seconds += self._per_query(gate) * self._queries
        seconds *= _TEST_HEADROOM / 2
        if self._training and not (self._recorder.record.stages or first[ADAPTER] is not None):
            left = self._budget.limits.seconds - self._budget.seconds - self.of_verdict(gate)[1]
            seconds = min(seconds, _GUESSED_SHARE * max(left, 0))
        most = math.inf if self._recorder.was_tested else 0.5 if gate.incumbent == first else 1
        share = _TEST_HEADROOM * self._queries / len(val)
        self._budget.hold(usage.times(share), seconds, most)

    def tested(self, first: Policy) -> list[int]:
        """An untrained student is slow, so under a time limit its test is only a sample."""
        sample = self._settings.val_sample
        if not (self._training and self._settings.max_time and sample) or first[ADAPTER]:
            return list(range(self._queries))
        order = np.random.default_rng(self._settings.seed).permutation(self._queries)
        return sorted(order[: max(sample // 2, _LEAST_TESTED)].tolist())

    def _per_query(self, gate: Gate) -> float:
        """An untrained student's count of turns says little of what a trained one's will take."""
        seconds = self.seconds.get(gate.incumbent.id, 0)
        if not self._training or gate.incumbent[ADAPTER]:
            return seconds
        turns = float(np.mean([1 + done.tool_calls for done in gate.trajectories]))
        return seconds * min(_USUAL_TURNS / turns, 1.5)


def _usage(trajectories: Sequence[Trajectory]) -> Usage:
    return reduce(Usage.plus, (done.usage for done in trajectories))
