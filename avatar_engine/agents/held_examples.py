"""The training rows that a policy holds, kept to those that the task has now."""

from collections import defaultdict
from collections.abc import Sequence

from avatar_engine.agents.components import DEMOS, Demo, without_demos
from avatar_engine.agents.prompt import DEMO_CHARACTERS
from avatar_engine.core.answers import compares_words
from avatar_engine.core.example import Example
from avatar_engine.core.policy import Policy
from avatar_engine.core.queries import query_key, same_query
from avatar_engine.core.tokens import shorten
from avatar_engine.core.trajectory import GOOD
from avatar_engine.data.task import Task
from avatar_engine.retrieval.components import ANSWERED, Answered


def held_by(policy: Policy) -> list[str]:
    """The queries of its demos, and those that a program remembers."""
    return [held.query for held in policy[DEMOS]] + [held.query for held in policy[ANSWERED]]


def with_current_rows(policy: Policy, task: Task, served: Sequence[Example] = ()) -> Policy:
    """Without the rows that were since deleted, corrected or held out. `served` ones stay."""
    if not held_by(policy):
        return policy
    rows = defaultdict[str, list[Example]](list)
    for example in task.train:
        for key in _keys(example):
            rows[key].append(example)
    served_keys = {key for example in served for key in _keys(example)}

    def stays(held: Demo | Answered) -> bool:
        key = same_query(held.query)
        return key in served_keys or any(_agrees(task, row, held) for row in rows[key])

    demos, answered = tuple(filter(stays, policy[DEMOS])), tuple(filter(stays, policy[ANSWERED]))
    policy = policy.but(demos=demos or None, answered=answered or None)
    return policy if demos else without_demos(policy)


def is_right(task: Task, example: Example, answer: str) -> bool:
    """Whether an answer that once scored well still does, as far as a built-in metric can tell.

    A judge or the user's metric may cost money or read a tool's state, and is not asked.
    """
    if not (example.answer and compares_words(task.metric)):
        return True
    return task.answer_metric(task.metric_name)(example, answer) >= GOOD


def _keys(example: Example) -> set[str]:
    """Of its query as a demo has it, and as a program remembers it."""
    return {same_query(shorten(example.prompt, DEMO_CHARACTERS)), query_key(example)}


def _agrees(task: Task, row: Example, held: Demo | Answered) -> bool:
    if isinstance(held, Answered):
        return not row.answer_ids or set(held.answer_ids) <= set(row.answer_ids)
    return is_right(task, row, held.answer)
