"""The logged cases that a search learns from before it runs any training query."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

from avatar_engine.agents.comparators import diagnosis
from avatar_engine.core.data import digest
from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.core.queries import query_key, units
from avatar_engine.core.record import WATCHING
from avatar_engine.core.trajectory import Case, success_bar
from avatar_engine.data.held_out import touches_held_out
from avatar_engine.data.logged import user_turns
from avatar_engine.data.task import Task
from avatar_engine.optimizer.actor import Actor
from avatar_engine.runs.logs import run_ids
from avatar_engine.runs.store import open_store

log = logging.getLogger(__name__)

LogNames = str | PathLike[str] | Sequence[str | PathLike[str]]
"""The names of imported logs, or stored runs' ids or folders."""

_MOST_CASES = 1000
_EXPECTED = "Expected: "


def logged_cases(logs: LogNames | None, store: Path, task: Task, actor: Actor) -> list[Case]:
    """A sample of their scored trajectories, with nothing of the validation and test splits."""
    if not logs:
        return []
    if actor.needs_answers and not task.on_answers:
        raise InputError(f"a {actor.name} learns from right nodes, which logs lack. Remove --logs.")
    if not store.is_file():
        raise InputError(f"there are no logs in {store}. Run `avatar import`, or give --store.")
    opened = open_store(store)
    ids = run_ids(opened, [logs] if isinstance(logs, str | PathLike) else logs, WATCHING)
    rows = diagnosis.stored_rows(opened, ids)
    cases = [
        (replace(example, id=f"log:{id}", group=example.group or attempted), trajectory)
        for id, attempted, (example, trajectory) in rows
    ]
    hidden = touches_held_out(cases, task.train, [*task.val, *task.test])
    kept = [case for case, is_hidden in zip(cases, hidden, strict=True) if not is_hidden]
    if not kept:
        why = "each is of a validation or test query" if cases else "none has a reward"
        raise InputError(f"no trajectory of {', '.join(ids)} can be learned from: {why}.")
    if len(kept) < len(cases):
        message = "%d of %d logged trajectories are left out, to keep validation and test unseen."
        log.warning(message, len(cases) - len(kept), len(cases))
    train = {query_key(replace(e, query=e.prompt, inputs={})): e for e in task.train}
    kept.sort(key=lambda case: digest([case[0].id]))
    return [_with_example(case, train.get(query_key(case[0]))) for case in kept[:_MOST_CASES]]


def _with_example(case: Case, own: Example | None) -> Case:
    """Only the task's own rows have answers, as any example with one may become a demo."""
    example, trajectory = case
    if own:  # its `meta` is for the metric alone, and need not be JSON
        return replace(own, meta={}), trajectory
    remarks = filter(None, [trajectory.feedback, example.answer and _EXPECTED + example.answer])
    bare = replace(example, answer=None, answer_ids=())
    return bare, replace(trajectory, feedback="\n".join(remarks) or None)


def guarded_examples(cases: Sequence[Case]) -> list[Example]:
    """What no proposal may copy: all that users said, and the right or successful answers.

    Attempts at one query or task are one example, as the guard lets common wording pass.
    """
    bar, attempts = success_bar(t.score for _, t in cases), defaultdict[int, list[Case]](list)
    for unit, case in zip(units([example for example, _ in cases]).tolist(), cases, strict=True):
        attempts[unit].append(case)
    examples = []
    for own in attempts.values():
        said = [turn for e, t in own for turn in (e.text, *user_turns(t.messages))]
        answers = [t.answer for _, t in own if t.succeeded(bar)]
        answers += [(t.feedback or "").partition(_EXPECTED)[2] for _, t in own]
        answer, *aliases = [*dict.fromkeys(filter(None, answers))] or [""]
        text = "\n".join(dict.fromkeys(said))
        examples.append(Example(own[0][0].id, text, answer=answer or None, aliases=(*aliases,)))
    return examples
