"""The one use of the test split."""

from collections.abc import Sequence

from avatar_engine.core.errors import AvatarError
from avatar_engine.core.example import Example
from avatar_engine.core.policy import Policy
from avatar_engine.core.record import Outcome
from avatar_engine.core.trajectory import Trajectory
from avatar_engine.optimizer.bench import difference, means
from avatar_engine.optimizer.gate import Run
from avatar_engine.task.task import Task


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
