"""What to do about a step: by rules and templates, or by asking a model."""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from avatar_engine.core.patterns import unlabelled
from avatar_engine.core.supervision import Action, Thresholds, Trigger
from avatar_engine.core.tokens import shorten
from avatar_engine.core.trajectory import Step
from avatar_engine.models.chat import Request
from avatar_engine.models.model import Model
from avatar_engine.models.parsing import first_object
from avatar_engine.models.prompts import render
from avatar_engine.supervisor import purify
from avatar_engine.supervisor.filter import SUMMARY, run_length
from avatar_engine.supervisor.scene import Scene

MOST_READ = 100_000
"""The characters of an observation that the supervisor reads."""

_PARAMETERS = {
    "provide_guidance": "guidance",
    "correct_observation": "new_observation",
    "run_verification": "task",
}
_WORK = re.compile(rf"{SUMMARY}(.*?)(?:</summary_of_work>|\Z)", re.S)
_RECENT = 8
_SHOWN = 4000
_STALE = 0.5


class Decision(NamedTuple):
    """`text` is the hint, the new observation or what to verify. With no `action`, it failed."""

    action: Action | None
    text: str = ""
    note: str = ""


class Case(NamedTuple):
    """`whole` is the step's observation, without its label.

    Its tool is `read_only` if it is known to have no effects.
    """

    trigger: Trigger
    allowed: Sequence[Action]
    limits: Thresholds
    scene: Scene
    step: Step
    whole: str
    read_only: bool


def by_rules(case: Case) -> Decision | None:
    """None if there is nothing to be done."""
    trigger, allowed, limits, scene, step, whole, read_only = case
    if trigger == "report" and SUMMARY in whole:
        brief = limits.model_copy(update={"keep": -(-limits.keep // 4)})
        shorter = _WORK.sub(
            lambda work: purify.purified(brief, scene, step, work[1].strip(), read_only), whole
        )
        return _corrected(shorter)
    if trigger in ("report", "long") or (step.error and 0 < limits.keep < len(whole)):
        if trigger == "error":  # a traceback ends with its cause
            return _corrected(f"{whole[: limits.keep // 5]} … {whole[-limits.keep // 2 :]}")
        return _corrected(purify.purified(limits, scene, step, whole, read_only))
    results = [unlabelled(each.given) for each in (*scene.steps, step)]
    stale = [
        bool(each.error) or results[n] in results[:n] for n, each in enumerate((*scene.steps, step))
    ]
    if trigger == "loop" and not stale[-1]:
        return None  # the results change, as when it polls or pages
    if trigger == "interval" and sum(stale[-limits.interval :]) < _STALE * limits.interval:
        return None
    if "provide_guidance" not in allowed:
        return None
    facts = {"step": step, "again": whole in results[:-1], "times": run_length(scene, step)}
    hint = render(__file__, "guidance", trigger=trigger, read_only=read_only, **facts)
    return Decision("provide_guidance", hint)


def by_model(model: Model, case: Case) -> Decision | None:
    if case.trigger == "long":
        return _compressed(model, case)
    if not set(case.allowed) - {"approve"}:
        return None
    prompt = render(
        __file__,
        "review",
        **case._asdict(),
        recent=_RECENT,
        room=_room(model) if case.trigger == "report" else min(_SHOWN, _room(model) // 2),
        as_json=lambda value: json.dumps(value, ensure_ascii=False),
    )
    reply = model(Request.of(prompt, sample=0, schema=_schema(case.allowed)))
    said = first_object(reply.text) or {}
    action, given = said.get("action"), said.get("parameters")
    if action not in case.allowed:
        wrong = f"{action!r:.60} is not allowed for this trigger" if action else None
        return Decision(None, note=wrong or f"the reply was not understood: {reply.text!r:.200}")
    name = _PARAMETERS.get(str(action))
    text = (given if isinstance(given, dict) else said).get(name or "")
    if name and not (isinstance(text, str) and text.strip()):
        return Decision(None, note=f"{action} came without its {name}")
    return Decision(action, text.strip() if name and text else "", str(said.get("analysis") or ""))


def _compressed(model: Model, case: Case) -> Decision | None:
    """What costs nothing comes first. The compressor does not know the task."""
    shorter, _ = purify.tidied(case.scene, case.whole)
    if not 0 < case.limits.keep < len(shorter) or purify.asked_again(case.scene, case.step):
        return by_rules(case)
    prompt = render(
        __file__, "compress", text=shorten(shorter, _room(model)), most=case.limits.keep
    )
    reply = model(Request.of(prompt, sample=0))
    if reply.cut or not 0 < len(reply.text.strip()) < len(shorter):
        return Decision(None, note="the compressed text was empty, cut short or no shorter")
    return _corrected(purify.marked_as_cut(reply.text.strip(), case.read_only))


def _corrected(text: str) -> Decision:
    return Decision("correct_observation", text)


def _room(model: Model) -> int:
    return min(MOST_READ, 2 * (model.window or MOST_READ))


def _schema(allowed: Sequence[Action]) -> dict[str, object]:
    texts = {_PARAMETERS[action]: {"type": "string"} for action in allowed if action != "approve"}
    properties = {
        "analysis": {"type": "string"},
        "action": {"type": "string", "enum": list(allowed)},
        "parameters": {"type": "object", "properties": texts},
    }
    return {"type": "object", "properties": properties, "required": list(properties)}
