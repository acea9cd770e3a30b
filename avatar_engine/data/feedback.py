"""Adding served queries to a task, as far as the feedback on them gives their answers."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from avatar_engine.core import images
from avatar_engine.core.data import digest
from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.core.queries import query_key, same_query
from avatar_engine.core.trajectory import Case, Trajectory
from avatar_engine.data.task import Task, check_examples

_WRONG = 0.5
_ONE_IN = 4  # goes to validation, so that the gate can see a gain on new kinds of query


def with_feedback(
    task: Task, served: Sequence[Case], needs_answers: bool
) -> tuple[Task, list[Case], dict[str, int]]:
    """The task, the cases that training may see, and a count of the queries by their fate.

    The task's own examples are never changed, and a query keeps its split from run to run.
    A case with a score but no right answer is left out if the actor `needs_answers`.
    """
    if not served:
        return task, [], {}
    in_task = _in_task(task)
    train, val, usable, fates = list(task.train), list(task.val), list[Case](), Counter[str]()
    for example, trajectory in _latest(task, served):
        held_out = int(digest([query_key(example)]), 16) % _ONE_IN == 0
        if in_task(example):
            fate = "already in the task"
        elif _fits(task, example):
            fate = f"added to {'val' if held_out else 'train'}"
            (val if held_out else train).append(example)
            usable += [] if held_out else [(example, trajectory)]
        elif not needs_answers and trajectory.score is not None and not _has_answer(example):
            fate = "shown to the comparator"
            usable.append((example, trajectory))
        else:
            fate = "left out for want of a usable answer"
        fates[fate] += 1
    return replace(task, train=train, val=val), usable, dict(sorted(fates.items()))


def _in_task(task: Task) -> Callable[[Example], bool]:
    """A held-out query is known by its words alone, with any inputs, unless training shares it."""
    whole = set(map(query_key, task.examples))
    served = (replace(e, image=images.for_model(e.image)) for e in task.examples if e.image)
    whole.update(map(query_key, served))  # a server keeps an image as it would send it
    held_out = {same_query(e.query) for e in (*task.val, *task.test)}
    bare = held_out - {same_query(e.query) for e in task.train} - {""}
    return lambda e: query_key(e) in whole or same_query(e.query) in bare


def _latest(task: Task, served: Sequence[Case]) -> Iterable[Case]:
    """For each query, the last right answer, unless that was then served and found wrong."""
    latest: dict[str, Case] = {}
    for given, trajectory in served:
        example, earlier = _answered(task, given, trajectory), latest.get(key := query_key(given))
        stands = earlier and _has_answer(earlier[0]) and not _refuted(earlier[0], trajectory)
        if _has_answer(example) or not stands:
            latest[key] = example, replace(trajectory, query=example.prompt)
    return latest.values()


def _answered(task: Task, example: Example, trajectory: Trajectory) -> Example:
    """A full score says that the served answer was right.

    A served query has a group if it is part of a conversation, without which no answer holds.
    """
    if _refuted(example, trajectory) or example.group:
        return replace(example, answer=None, answer_ids=())
    if trajectory.score != 1 or _has_answer(example):
        return example
    if task.on_answers:
        return replace(example, answer=trajectory.answer or None)
    return replace(example, answer_ids=trajectory.ids[:1])


def _refuted(example: Example, trajectory: Trajectory) -> bool:
    same = (
        example.answer == trajectory.answer
        if example.answer
        else example.answer_ids == trajectory.ids[:1]
    )
    return same and trajectory.score is not None and trajectory.score < _WRONG


def _fits(task: Task, example: Example) -> bool:
    """A metric that reads further columns cannot score a served query, nor can a world be made."""
    if task.environment:
        return False
    if not _has_answer(example) or (callable(task.metric) and task.train[0].meta):
        return False
    try:
        nodes = task.kb.nodes if task.kb else None
        check_examples({"val": [("", example)]}, nodes, task.metric, task.on_answers)
    except InputError:
        return False
    return bool(example.answer or not task.on_answers)


def _has_answer(example: Example) -> bool:
    return bool(example.answer or example.answer_ids)
