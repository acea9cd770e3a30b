"""A model as the metric."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

from avatar_engine.core.answers import final_answer
from avatar_engine.core.example import Example
from avatar_engine.core.tokens import shorten
from avatar_engine.core.trajectory import Trajectory
from avatar_engine.data.chains import MISSING
from avatar_engine.data.task import Task
from avatar_engine.models import keys
from avatar_engine.models.chat import ContextError, OutageError, RefusedError, Request
from avatar_engine.models.model import Model
from avatar_engine.models.parsing import first_object
from avatar_engine.models.prompts import render

Verdict = Mapping[str, Any]
Scores = tuple[float, dict[str, float]]

_VERDICTS = {"true": 1.0, "yes": 1.0, "correct": 1.0, "false": 0.0, "no": 0.0, "incorrect": 0.0}
_COUNT = {"type": "integer"}
_CORRECT = {"correct": {"type": "boolean"}}
_INTENTION = {"asked": {"type": "array", "items": _COUNT}, "stated": _COUNT, "covered": _COUNT}


def judged(model: Model, task: Task, example: Example, trajectory: Trajectory) -> Trajectory:
    """Without a verdict there is no score: the answer is not counted as wrong."""
    if details := _details(example.meta.get(MISSING)):
        prompt = render(
            __file__,
            "intention",
            query=example.prompt,
            details=[description for description, _ in details],
            asked=[step for step in trajectory.steps if step.tool == "ask_user" and not step.error],
            reply=trajectory.reply or trajectory.answer,
        )
        return ask_judge(model, prompt, _INTENTION, partial(_intention, details), trajectory)
    given = final_answer(trajectory.answer)
    but_for_case = given.casefold() in (right.casefold() for right in example.answers)
    if but_for_case and task.answer_metric("exact_match")(example, given):
        return replace(trajectory, score=1.0)
    prompt = render(
        __file__,
        "judge",
        description=task.description,
        query=example.prompt,
        rights=example.answers,
        answer=trajectory.answer,
    )
    return ask_judge(model, prompt, _CORRECT, _correctness, trajectory)


def ask_judge(
    model: Model,
    prompt: str,
    fields: Mapping[str, object],
    read: Callable[[Verdict], Scores | None],
    trajectory: Trajectory,
    images: Sequence[str] = (),
) -> Trajectory:
    """The trajectory with the scores that `read` finds in a reply with these JSON `fields`."""
    properties = {"reason": {"type": "string"}, **fields}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    try:
        for reminder in ("", "\nWrite nothing but that JSON object."):
            text = model(Request.of(prompt + reminder, images, sample=0, schema=schema)).text
            verdict = first_object(text) or {"correct": text.strip(" .*")}
            if scores := read(verdict):
                reason = keys.scrub(str(verdict.get("reason", "")))
                return replace(
                    trajectory, score=scores[0], parts=scores[1], feedback=reason or None
                )
    except (RefusedError, ContextError) as error:
        return replace(trajectory, status="refused", error=f"the judge failed: {error}")
    except OutageError as error:
        return replace(trajectory, status="outage", error=f"the judge failed: {error}")
    problem = f"the judge gave no verdict, but {shorten(text, 100)!r}. Try another --judge-model"
    return replace(trajectory, status="refused", error=problem)


def _details(given: object) -> list[tuple[object, object]]:
    """Each one's description and importance, from a list of objects or texts, or from one text."""
    listed = given if isinstance(given, list | tuple) else str(given or "").split(";")
    return [
        (x.get("description", x), x.get("importance")) if isinstance(x, Mapping) else (x, None)
        for x in listed
        if x
    ]


def yes_or_no(said: object) -> float | None:
    return _VERDICTS.get(str(said).lower())


def _correctness(verdict: Verdict) -> Scores | None:
    score = yes_or_no(verdict.get("correct"))
    return None if score is None else (score, {})


def _intention(details: list[tuple[object, object]], verdict: Verdict) -> Scores | None:
    """The share of the details asked about, times that of the stated preferences followed."""
    asked, stated, covered = (verdict.get(name) for name in _INTENTION)
    if not (isinstance(asked, list) and isinstance(stated, int) and isinstance(covered, int)):
        return None
    levels: dict[str, list[bool]] = {"asked": []}
    for number, (_, importance) in enumerate(details, 1):
        for name in ("asked", f"asked@{importance}")[: 1 + bool(importance)]:
            levels.setdefault(name, []).append(str(number) in map(str, asked))
    parts = {name: fmean(hits) for name, hits in sorted(levels.items())}
    parts |= {"covered": min(1, max(0, covered / stated))} if stated > 0 else {}
    return parts["asked"] * parts.get("covered", 1), parts
