"""The one use of the test split."""

from collections.abc import Sequence

import numpy as np

from avatar_engine.core import failures
from avatar_engine.core.errors import AvatarError
from avatar_engine.core.policy import Policy
from avatar_engine.core.record import Outcome
from avatar_engine.data.task import Task
from avatar_engine.optimizer.bench import gains, means
from avatar_engine.optimizer.gate import Run
from avatar_engine.retrieval.components import PROGRAM


def final_test(
    task: Task, run: Run, best: Sequence[Policy], prompted: bool, some: Sequence[int]
) -> Outcome:
    """`best` runs from the last policy down to the first, which gets `some` of the queries.

    A program with no reader is also tested without its priors.
    """
    first, last = best[-1], best[0]
    unaided = (p for p in best if prompted or all(x.recipe.tool != "prior" for x in p[PROGRAM]))
    plain = next(unaided, last)  # a run that began from another may have had priors throughout
    some = range(len(task.test)) if first in (plain, last) else some
    sample = [task.test[n] for n in some]
    done = {
        policy: run(policy, task.test if policy in (plain, last) else sample)
        for policy in dict.fromkeys([first, plain, last])
    }
    paired = failures.paired(sample, done[first], [done[last][n] for n in some])
    if not any(
        None not in (t.score, done[last][n].score) for n, t in zip(some, done[first], strict=True)
    ):
        cause = next(t.error for each in done.values() for t in each if t.score is None)
        raise AvatarError(f"no test query could be scored: {cause}")
    beyond = sorted(set(range(len(task.test))) - set(some))
    examples = [*paired.examples, *(task.test[n] for n in beyond)]
    after = [*paired.after, *(done[last][n] for n in beyond)]
    return Outcome(
        before=means(task, paired.examples, paired.before),
        after=means(task, examples, after),
        gain=gains(task, paired)[task.metric_name],
        without_priors=(
            None if plain is last else float(np.nanmean(task.values(task.test, done[plain])))
        ),
        unscored=len(task.test) - sum(t.score is not None for t in after),
        compared=len(paired.examples) if beyond else None,
    )
