"""Proposing the best stored training trajectories as a pool of demos."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from avatar_engine.agents.comparators.editor import Editor
from avatar_engine.agents.components import DEMOS, Demo, Move
from avatar_engine.agents.held_examples import is_right
from avatar_engine.agents.prompt import DEMO_CHARACTERS, size
from avatar_engine.core.answers import labels
from avatar_engine.core.playbook import Rule
from avatar_engine.core.policy import Proposal
from avatar_engine.core.queries import query_key, same_query
from avatar_engine.core.record import RunRecord
from avatar_engine.core.tokens import estimate, shorten
from avatar_engine.data.task import Task
from avatar_engine.optimizer.comparator import Epoch
from avatar_engine.retrieval.components import PROGRAM
from avatar_engine.store import trajectories
from avatar_engine.store.trajectories import StoredRun, StoredTrajectory

Recall = Callable[[Epoch], Sequence[StoredTrajectory]]

RULE = "demos"
_POOL, _LABELLED_POOL = 64, 1000
_GROWTH = 1.5
_STEP_CHARACTERS = 160


def is_constrained(run: StoredRun) -> bool:
    """Whether its model picked among a few choices, so that its successes may be luck."""
    return bool(run.settings.get("constrained"))


def made_chains(run: StoredRun) -> bool:
    """Whether it made SMART's chains, which fit its own student and no other model."""
    smart = run.settings.get("smart") or {}
    return bool(smart.get("chains") or smart.get("indicators"))


def best_training_rows(
    store: Path, run: RunRecord, task: Task, epoch: Epoch
) -> list[StoredTrajectory]:
    """The successes of this run up to an epoch, and those of earlier runs of the same actor.

    So that a resumed epoch sees the same, the trials of its own proposals do not count, and other
    runs only if they ended before this one began.
    """
    run_ids = [
        other.id
        for other in trajectories.runs(store)
        if other.id == run.id or (other.finished_at and other.finished_at < run.started_at)
        if other.actor == run.actor and not (is_constrained(other) or made_chains(other))
    ]
    queries = [example.prompt for example in task.train]
    until = epoch.number, epoch.policy.id
    return trajectories.best_successes(store, run, queries, *until, run_ids, epoch.bar)


def usable(rows: Sequence[StoredTrajectory], task: Task) -> list[StoredTrajectory]:
    """The stored rows that are about a training row of the task as it is now: one for each.

    A query with an image makes no demo, as its words alone do not lead to its answer.
    """
    train, kept = {e.prompt: e for e in task.train if not e.image}, dict[str, StoredTrajectory]()
    for row in rows:
        then = row.example
        if (example := train.get(then.query)) is None:
            continue
        same = (then.answer, then.answer_ids) == (example.answer, example.answer_ids)
        if same and is_right(task, example, row.trajectory.answer):
            kept.setdefault(query_key(example), row)
    return list(kept.values())


class DemoComparator:
    """`recall` gives the store's best rows up to an epoch; `drew_on` hears which are proposed."""

    def __init__(
        self,
        task: Task,
        editor: Editor,
        shots: int,
        recall: Recall,
        drew_on: Callable[[Iterable[int]], None],
        as_turns: bool = False,
    ) -> None:
        self._task, self._editor, self._shots = task, editor, shots
        self._recall, self._drew_on, self._as_turns = recall, drew_on, as_turns
        self._classifies = as_turns and bool(labels(task.train))

    def __call__(self, epoch: Epoch) -> Iterator[Proposal]:
        if not self._shots or RULE in epoch.memory.failed():
            return
        # A demo that is too long is left out, so that it does not crowd out the others.
        max_tokens = (self._editor.guard.limit - size(epoch.policy.but(demos=None))) / (
            self._shots + 1
        )
        pool = {
            d: row
            for d, row in self._pool(epoch).items()
            if estimate(d.model_dump_json()) < max_tokens
        }
        demos = tuple(pool)[: _LABELLED_POOL if self._classifies else _POOL]
        turns = self._as_turns or None
        policy = epoch.policy.but(demos=demos, shots=self._shots, demos_as_turns=turns)
        if (
            len(demos) > _GROWTH * len(epoch.policy[DEMOS])
            and size(policy) <= self._editor.guard.limit
        ):
            self._drew_on(row for demo in demos if (row := pool[demo]) is not None)
            text = (
                f"Show the {min(self._shots, len(demos))} nearest of {len(demos)} solved examples"
            )
            yield Proposal(policy, f"{text}.", (Rule(id=RULE, text=text),), origin="memory")

    def _pool(self, epoch: Epoch) -> dict[Demo, int | None]:
        """Each demo with its stored row, in a seeded order. Without tools, a missed example and
        its given answer make a demo too. If the answers are class labels, every example does."""
        tools, pool = self._editor.tools, dict[Demo, int | None]()
        retrieves = bool(epoch.policy[PROGRAM])
        for row in usable(self._recall(epoch), self._task):
            steps = [
                Move(
                    tool=step.tool,
                    arguments=json.dumps(step.arguments, ensure_ascii=False),
                    observation=step.observation,
                )
                for step in row.trajectory.steps
                if not step.error and not retrieves
            ]
            if all(step.tool in tools for step in steps):
                moves = tuple(map(_brief, steps))
                query = shorten(row.example.query, DEMO_CHARACTERS)
                lenient = self._task.metric in ("choice", "numeric")  # it may have been a sentence
                answer = (row.example.answer if lenient else None) or row.trajectory.answer
                pool[Demo(query=query, steps=moves, answer=answer)] = row.id
        taken = {same_query(demo.query) for demo in pool}
        given = self._task.train if self._classifies else [case[0] for case in epoch.negatives]
        for example in () if tools else given:
            query = shorten(example.prompt, DEMO_CHARACTERS)
            if example.answer and not example.image and same_query(query) not in taken:
                taken.add(same_query(query))
                pool[Demo(query=query, answer=example.answer)] = None
        demos = sorted(pool, key=lambda demo: demo.query)
        return {demos[n]: pool[demos[n]] for n in epoch.rng.permutation(len(demos))}


def _brief(step: Move) -> Move:
    seen = shorten(" ".join(step.observation.split()), _STEP_CHARACTERS)
    return step.model_copy(update={"observation": seen})
