"""The training examples that a policy holds: its demos, and a program's remembered queries."""

from collections.abc import Sequence

from avatar_engine.actors.agent.prompt import DEMO_CHARACTERS
from avatar_engine.core.example import Example
from avatar_engine.core.policy import Answered, Demo, Policy
from avatar_engine.core.tokens import shorten
from avatar_engine.core.trajectory import GOOD, Trajectory
from avatar_engine.task.splits import query_key
from avatar_engine.task.task import Task


def held_by(policy: Policy) -> list[str]:
    """Their queries."""
    return [demo.query for demo in policy.demos] + [each.query for each in policy.answered]


def limited_to(policy: Policy, task: Task, feedback: Sequence[Example]) -> Policy:
    """Without those that are in neither the task's training split nor the feedback.

    One whose answer the task no longer accepts goes too.
    """
    rows: dict[str, list[Example]] = {}
    for example in task.train:
        for key in _keys(example):
            rows.setdefault(key, []).append(example)
    served = {key for example in feedback for key in _keys(example)}

    def stays(held: Demo | Answered) -> bool:
        key = query_key(Example("", held.query))
        fitting = (_accepts(task, row, held) for row in rows.get(key, ()))
        return key in served or any(fitting)

    demos, answered = tuple(filter(stays, policy.demos)), tuple(filter(stays, policy.answered))
    if (demos, answered) == (policy.demos, policy.answered):
        return policy
    return policy.but(demos=demos, answered=answered, shots=policy.shots if demos else 0)


def _keys(example: Example) -> set[str]:
    """Of its query as a demo has it, and as a program remembers it."""
    forms = (shorten(example.prompt, DEMO_CHARACTERS), example.text)
    return {query_key(Example("", form)) for form in forms}


def _accepts(task: Task, row: Example, held: Demo | Answered) -> bool:
    """A judge or the user's metric may cost money or read a tool's state, and is not asked."""
    if isinstance(held, Answered):
        return not row.answer_ids or set(held.answer_ids) <= set(row.answer_ids)
    if not row.answer or task.on_answers is False or held.answer in row.answers:
        return True
    if not isinstance(task.metric, str) or task.metric == "judge":
        return True
    return (task.judge(row, Trajectory(held.query, (), held.answer)).score or 0) >= GOOD
