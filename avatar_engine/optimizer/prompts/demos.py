"""Proposing the best stored training trajectories as a pool of demos."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from avatar_engine.actors.agent.prompt import DEMO_CHARACTERS, same_query, size
from avatar_engine.core.policy import Demo, Move, Proposal, Rule
from avatar_engine.core.tokens import estimate, shorten
from avatar_engine.optimizer.epoch import Epoch
from avatar_engine.optimizer.prompts.editing import Editor
from avatar_engine.store.recall import Recalled
from avatar_engine.task.task import Task

RULE = "demos"
_POOL = 64
_GROWTH = 1.5
_STEP_CHARACTERS = 160
_SHARED = 0.25


def usable(rows: Sequence[Recalled], task: Task) -> list[Recalled]:
    """The stored rows that this task may learn from: never one that asks a held-out query.

    A row must ask one of its training queries and expect the same answer. Or else it must come
    from a run of the same task: one read from the same path, or with queries of this one.
    """
    held_out, train = _held_out(task), {same_query(e.prompt): e for e in task.train}
    bare = {same_query(e.query) for e in (*task.val, *task.test) if e.query}
    keys = [same_query(row.query) for row in rows]
    shared = Counter(
        r.run_id for r, k in zip(rows, keys, strict=True) if k in train or k in held_out
    )
    totals = Counter(row.run_id for row in rows)
    kept: dict[str, Recalled] = {}
    for row, key in zip(rows, keys, strict=True):
        if example := train.get(key):
            fits = (row.expected, row.answer_ids) == (example.answer, example.answer_ids)
        else:
            related = row.same_source or shared[row.run_id] > _SHARED * totals[row.run_id]
            # The other run may have had other inputs after the query.
            fits = related and same_query(row.query.partition("\n\n")[0]) not in bare
        if fits and key not in held_out:
            kept.setdefault(key, row)
    return list(kept.values())


class DemoComparator:
    """`recall` gives the store's best rows up to an epoch; `drew_on` hears which are proposed."""

    def __init__(
        self,
        task: Task,
        editor: Editor,
        shots: int,
        recall: Callable[[int], Sequence[Recalled]],
        drew_on: Callable[[Iterable[int]], None],
    ) -> None:
        self._task, self._editor, self._shots = task, editor, shots
        self._recall, self._drew_on = recall, drew_on

    def __call__(self, epoch: Epoch) -> Iterator[Proposal]:
        if not self._shots or RULE in epoch.memory.failed():
            return
        # A demo that is too long is left out, so that it does not crowd out the others.
        room = (self._editor.limit - size(epoch.policy.but(demos=()))) / (self._shots + 1)
        pool = {
            d: row for d, row in self._pool(epoch).items() if estimate(d.model_dump_json()) < room
        }
        demos = tuple(pool)[:_POOL]
        policy = epoch.policy.but(demos=demos, shots=self._shots, parent=epoch.policy.id)
        if len(demos) > _GROWTH * len(epoch.policy.demos) and size(policy) <= self._editor.limit:
            self._drew_on(row for demo in demos if (row := pool[demo]) is not None)
            said = (
                f"Show the {min(self._shots, len(demos))} nearest of {len(demos)} solved examples"
            )
            yield Proposal(policy, f"{said}.", (Rule(id=RULE, text=said),), origin="memory")

    def _pool(self, epoch: Epoch) -> dict[Demo, int | None]:
        """Each demo with its stored row, in a seeded order. Without tools, a missed example and
        its given answer make a demo too."""
        tools, pool = self._editor.tools, dict[Demo, int | None]()
        for row in usable(self._recall(epoch.number), self._task):
            steps = [step for step in row.steps if not epoch.policy.program]
            if all(step.tool in tools for step in steps):
                moves = tuple(map(_brief, steps))
                query = shorten(row.query, DEMO_CHARACTERS)
                lenient = self._task.metric in ("choice", "numeric")  # it may have been a sentence
                answer = (row.expected if lenient else None) or row.answer
                pool[Demo(query=query, steps=moves, answer=answer)] = row.trajectory_id
        taken = {same_query(demo.query) for demo in pool} | _held_out(self._task)
        for example, _ in () if tools else epoch.negatives:
            query = shorten(example.prompt, DEMO_CHARACTERS)
            if example.answer and taken.isdisjoint(map(same_query, (query, example.prompt))):
                pool[Demo(query=query, answer=example.answer)] = None
        demos = sorted(pool, key=lambda demo: demo.query)
        return {demos[n]: pool[demos[n]] for n in epoch.rng.permutation(len(demos))}


def _brief(step: Move) -> Move:
    seen = shorten(" ".join(step.observation.split()), _STEP_CHARACTERS)
    return step.model_copy(update={"observation": seen})


def _held_out(task: Task) -> set[str]:
    return {same_query(form) for e in (*task.val, *task.test) for form in (e.prompt, e.text)}
