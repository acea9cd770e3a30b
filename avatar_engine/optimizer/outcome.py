"""The one use of the test split, and keeping back the budget for it."""

import math
from collections.abc import Sequence
from functools import reduce

from avatar_engine.actors.agent.prompt import size
from avatar_engine.core.errors import AvatarError
from avatar_engine.core.example import Example
from avatar_engine.core.policy import Policy
from avatar_engine.core.record import Outcome
from avatar_engine.core.trajectory import Trajectory
from avatar_engine.core.usage import Usage
from avatar_engine.models.roster import Roster
from avatar_engine.optimizer.bench import difference, means
from avatar_engine.optimizer.gate import Gate, Run
from avatar_engine.task.task import Task

_HEADROOM = 2.4  # the first and the last policy are tested, and queries vary


def hold_for_test(
    task: Task, roster: Roster, gate: Gate, last: Policy, seconds: float, promised: bool
) -> None:
    """Keep back the test's `seconds`, and its cost if the search ended on this policy.

    It may take half of what is left; or all, once there is a gain to report. If it is `promised`,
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
    roster.budget.hold(usage.times(share), seconds * _HEADROOM / 2, most)


def final_test(
    task: Task, run: Run, best: Sequence[Policy], prompted: bool, some: Sequence[int]
) -> Outcome:
    """`best` runs from the last policy down to the first, which gets `some` of the queries.

    A program with no reader is also tested without its priors.
    """
    first, last = best[-1], best[0]
    unaided = (p for p in best if prompted or all(x.recipe.tool != "prior" for x in p.program))
    plain = next(unaided, last)  # a run that began from another may have had priors throughout
    done: dict[Policy, dict[int, Trajectory]] = {}
    for policy in dict.fromkeys([first, plain, last]):
        numbers = range(len(task.test)) if policy in (plain, last) else some
        done[policy] = dict(zip(numbers, run(policy, [task.test[n] for n in numbers]), strict=True))
    lost = {n for each in done.values() for n in each if each[n].score is None}
    kept, both = ([n for n in done[policy] if n not in lost] for policy in (last, first))
    if not both:
        cause = next(t.error for each in done.values() for t in each.values() if t.score is None)
        raise AvatarError(f"no test query could be scored: {cause}")

    def on(policy: Policy, numbers: Sequence[int]) -> tuple[list[Example], list[Trajectory]]:
        return [task.test[n] for n in numbers], [done[policy][n] for n in numbers]

    return Outcome(
        before=means(task, *on(first, both)),
        after=means(task, *on(last, kept)),
        gain=difference(task.values(*on(last, both)), task.values(*on(first, both))),
        without_priors=None if plain is last else float(task.values(*on(plain, kept)).mean()),
        unscored=len(lost),
        compared=len(both) if both != kept else None,
    )
