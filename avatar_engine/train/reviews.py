"""The teacher's reviews of a trajectory. One verdict counts; an unreadable one changes nothing."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, get_args

from avatar_engine.core.messages import Pattern
from avatar_engine.models.chat import ContextError, OutageError, Request
from avatar_engine.models.model import Model
from avatar_engine.models.parsing import first_object
from avatar_engine.models.prompts import render
from avatar_engine.train import scripts
from avatar_engine.train.pool import Stored

_WORTH_SHORTENING = 200  # characters


class Flaw(NamedTuple):
    """`step` counts from 1; the one after the last call is the answer."""

    step: int
    pattern: Pattern
    thought: str


def find_flaw(tools: Mapping[str, str], teacher: Model, row: Stored) -> Flaw | None:
    """`tools` has their descriptions, without which it cannot tell what a call should have been."""
    found = _ask(teacher, "flaw", row, tools=tools)
    step, pattern = _step(found, len(row.steps) + 1), found.get("pattern")
    if step is None or not isinstance(thought := found.get("thought"), str):
        return None
    known = pattern in get_args(Pattern)
    return Flaw(step, found["pattern"] if known else "erroneous_reasoning", thought.strip())


def find_redundant(teacher: Model, row: Stored) -> int | None:
    """The first call that was not needed, from 1."""
    return _step(_ask(teacher, "redundant", row), len(row.steps)) if len(row.steps) > 1 else None


def shortened(teacher: Model, row: Stored) -> scripts.Script | None:
    size = len(row.reply) + sum(len(step.thought) for step in row.steps)
    texts = _ask(teacher, "shorten", row).get("texts") if size > _WORTH_SHORTENING else None
    if not isinstance(texts, list) or [*map(type, texts)] != [str] * (len(row.steps) + 1):
        return None
    steps = [replace(step, thought=text) for step, text in zip(row.steps, texts, strict=False)]
    return scripts.of(steps, texts[-1]) if texts[-1] and sum(map(len, texts)) < size else None


def _ask(teacher: Model, template: str, row: Stored, **more: object) -> dict[str, Any]:
    try:
        return (
            first_object(teacher(Request.of(render(__file__, template, row=row, **more))).text)
            or {}
        )
    except (ContextError, OutageError):
        return {}


def _step(found: dict[str, Any], last: int) -> int | None:
    step = found.get("step")
    return step if isinstance(step, int) and 1 <= step <= last else None
