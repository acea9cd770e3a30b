"""The one use of the test split, and keeping back the budget for it."""

import math
from collections.abc import Sequence
from functools import reduce

from avatar_engine.actors.agent.prompt import size
from avatar_engine.core.errors import AvatarError
from avatar_engine.core.policy import Policy
from avatar_engine.core.record import Outcome
from avatar_engine.core.usage import Usage
from avatar_engine.models.roster import Roster
from avatar_engine.optimizer.bench import difference, means
from avatar_engine.optimizer.gate import Gate, Run
from avatar_engine.task.task import Task

_HEADROOM = 2.4  # the first and the last policy are tested, and queries vary


def hold_for_test(
    task: Task, roster: Roster, gate: Gate, last: Policy, pace: float, promised: bool
) -> None:
    """Keep back what the test would cost if the search ended on this policy.

    `pace` is the seconds of a query under the first policy and the last together. The test
    may take half of what is left; or all, once there is a gain to report. If it is `promised`,
    it comes before any further search.
    """
    val = gate.trajectories
    usage = reduce(Usage.plus, (t.usage for t in val))
    if not usage.calls:
        return
    longer = max(0, size(last) - size(gate.incumbent))
    usage = usage.times(1 + longer * usage.calls / max(usage.tokens, 1))._replace(calls=usage.calls)
    if judge := roster.budget.spent.get("judge"):
        usage = usage.plus(judge.times(len(val) / judge.calls))
    share = _HEADROOM * len(task.test) / len(val)
    most = math.inf if promised else 1 if gate.incumbent.parent else 0.5
    roster.budget.hold(usage.times(share), pace * len(task.test) * _HEADROOM / 2, most)


def final_test(task: Task, run: Run, best: Sequence[Policy], prompted: bool) -> Outcome:
    """`best` runs from the last policy down to the first. A program with no reader is also
    tested without its priors."""
    first, last = best[-1], best[0]
    plain = next(p for p in best if prompted or all(x.recipe.tool != "prior" for x in p.program))
    done = {policy: run(policy, task.test) for policy in dict.fromkeys([first, plain, last])}
    kept = [n for n in range(len(task.test)) if all(d[n].score is not None for d in done.values())]
    if not kept:
        raise AvatarError(f"no test query could be scored: {done[last][0].error}")
    examples = [task.test[n] for n in kept]
    done = {policy: [each[n] for n in kept] for policy, each in done.items()}
    values = {policy: task.values(examples, each) for policy, each in done.items()}
    return Outcome(
        before=means(task, examples, done[first]),
        after=means(task, examples, done[last]),
        gain=difference(values[last], values[first]),
        without_priors=None if plain is last else float(values[plain].mean()),
        unscored=len(task.test) - len(kept),
    )
