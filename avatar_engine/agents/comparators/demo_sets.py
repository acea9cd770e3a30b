"""Choosing a few trajectories as demos that every query is shown, as earlier turns."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from avatar_engine.agents.comparators import content
from avatar_engine.agents.comparators.demos import Recall, usable
from avatar_engine.agents.comparators.editor import Editor
from avatar_engine.agents.components import DEMOS, Demo, Move
from avatar_engine.agents.prompt import DEMO_CHARACTERS
from avatar_engine.core import text
from avatar_engine.core.data import Array, digest
from avatar_engine.core.playbook import Rule
from avatar_engine.core.policy import Policy, Proposal
from avatar_engine.core.tokens import shorten
from avatar_engine.core.trajectory import Step, Trajectory
from avatar_engine.data.task import Task
from avatar_engine.models.embedding import unit
from avatar_engine.optimizer.comparator import Epoch
from avatar_engine.store.trajectories import StoredTrajectory

_RESULT_CHARACTERS = 400
_MOST_CANDIDATES = 300
_FAILURE_WEIGHT = 2
_DOUBTFUL = 0.3


class DemoSets:
    """`recall` gives the store's best rows up to an epoch; `drew_on` hears which are proposed."""

    def __init__(
        self,
        task: Task,
        editor: Editor,
        size: int,
        recall: Recall,
        drew_on: Callable[[Iterable[int]], None],
    ) -> None:
        self._task, self._editor, self._size = task, editor, size
        self._recall, self._drew_on = recall, drew_on

    def __call__(self, epoch: Epoch) -> Iterator[Proposal]:
        proposal = self.added_to(epoch, Proposal(epoch.policy, origin="memory"))
        if proposal.added and proposal.added[0].id not in epoch.memory.failed():
            yield replace(proposal, diagnosis=f"{proposal.added[0].text}.")

    def added_to(self, epoch: Epoch, proposal: Proposal) -> Proposal:
        """With the best set in place of the incumbent's, if it has any demo that is new."""
        chosen = self._chosen(epoch, proposal.policy)
        if set(chosen) <= set(epoch.policy[DEMOS]):
            return proposal
        self._drew_on(row.id for row in chosen.values())
        policy, mended = _showing(proposal.policy, chosen), sum(map(_is_mended, chosen.values()))
        words = f"Show {len(chosen)} solved examples as earlier turns"
        rule = Rule(
            id=digest([policy.but(playbook=None).to_json(), *(r.text for r in proposal.added)])[:8],
            text=f"{words}, {mended} of them mended failures" if mended else words,
        )
        # A demo's own query says little about what the set teaches.
        shown = {row.example.query for row in chosen.values()}
        own = {example.id for example, _ in epoch.cases if example.prompt in shown}
        targets = tuple(tuple(id for id in group if id not in own) for group in proposal.targets)
        return replace(proposal, policy=policy, added=(*proposal.added, rule), targets=targets)

    def _chosen(self, epoch: Epoch, policy: Policy) -> dict[Demo, StoredTrajectory]:
        """Each in turn is the one that is like the most queries which no earlier one is like.

        Failures count double. The first chosen comes last, next to the query.
        """
        rows = usable(self._recall(epoch), self._task)[:_MOST_CANDIDATES]
        rows = [row for row in rows if all(s.tool in self._editor.tools for s in _kept(row))]
        rows = sorted((row for row in rows if not _is_luck(row)), key=lambda row: row.example.query)
        cases = [*epoch.negatives, *epoch.positives]
        if not (rows and self._size):
            return {}
        likeness = _likeness([row.trajectory for row in rows], [case[1] for case in cases])
        likeness *= np.array([[_worth(row)] for row in rows])
        likeness[:, : len(epoch.negatives)] *= _FAILURE_WEIGHT
        chosen, covered = dict[Demo, StoredTrajectory](), np.zeros(len(cases))
        while rows and len(chosen) < self._size:
            best = int(np.maximum(likeness, covered).sum(axis=1).round(6).argmax())
            row = rows.pop(best)
            larger = {_demo(row): row, **chosen}
            if self._editor.guard.oversize(_showing(policy, larger)) is None:
                chosen, covered = larger, np.maximum(covered, likeness[best])
            likeness = np.delete(likeness, best, axis=0)
        return chosen


def _showing(policy: Policy, demos: Iterable[Demo]) -> Policy:
    demos = tuple(demos)
    return policy.but(demos=demos, shots=len(demos), demos_as_turns=True)


def _is_mended(row: StoredTrajectory) -> bool:
    return row.operation is not None


def _kept(row: StoredTrajectory) -> list[Step]:
    """Without the calls that failed, or that found nothing and were made again."""
    steps = row.trajectory.steps
    return [
        step
        for place, step in enumerate(steps, 1)
        if not step.error
        and not (content.is_empty(step) and any(s.tool == step.tool for s in steps[place:]))
    ]


def _demo(row: StoredTrajectory) -> Demo:
    return demo_of(row.example.query, _kept(row), row.trajectory.answer)


def demo_of(query: str, steps: Sequence[Step], answer: str) -> Demo:
    moves = (
        Move(
            tool=step.tool,
            arguments=json.dumps(step.arguments, ensure_ascii=False),
            observation=_excerpt(step.observation, steps[place:]),
        )
        for place, step in enumerate(steps, 1)
    )
    return Demo(query=shorten(query, DEMO_CHARACTERS), steps=tuple(moves), answer=answer)


def _excerpt(result: str, later: Sequence[Step]) -> str:
    """It keeps the values that later calls took from it. Else the demo would teach to guess."""
    given = (str(value) for step in later for value in step.arguments.values())
    if not (ends := [result.index(value) + len(value) for value in given if value in result]):
        return shorten(result, _RESULT_CHARACTERS)
    return result[: max(ends)] + shorten(result[max(ends) :], _RESULT_CHARACTERS // 2)


def _is_luck(row: StoredTrajectory) -> bool:
    """With no answer to give, doing nothing may be right, and then failed calls score too."""
    steps = row.trajectory.steps
    return row.example.answer is None and bool(steps) and all(map(content.is_fruitless, steps))


def _worth(row: StoredTrajectory) -> float:
    """A success that no result bears out may be luck, and would teach the model to guess."""
    steps = _kept(row)
    if all(map(content.is_empty, steps)):
        return _DOUBTFUL**2
    if row.example.answer is None:
        return _DOUBTFUL if any(step.error for step in row.trajectory.steps) else 1
    share = max(content.answer_share(row.example, step) for step in steps)
    return _DOUBTFUL + (1 - _DOUBTFUL) * share


def _likeness(firsts: Sequence[Trajectory], seconds: Sequence[Trajectory]) -> Array:
    """The cosine of their queries' and calls' rarer words. It is 0 on the same query."""
    words = [
        set(text.terms(f"{each.query} {[(s.tool, *s.arguments.values()) for s in each.steps]}"))
        for each in (*firsts, *seconds)
    ]
    vocabulary = sorted(set().union(*words))
    has = np.array([[word in own for word in vocabulary] for own in words], np.float32)
    vectors = unit(has * np.log1p(len(words) / has.sum(axis=0)))
    differs = np.array([[a.query != b.query for b in seconds] for a in firsts])
    return np.asarray(vectors[: len(firsts)] @ vectors[len(firsts) :].T * differs)
