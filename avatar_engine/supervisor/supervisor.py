"""The supervisor: it decides what to do about a step, by rules or by a model, and does it."""

import json
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from avatar_engine.core import tokens
from avatar_engine.core.errors import AvatarError
from avatar_engine.core.messages import Action, Intervention, Message, Part, ToolResult, Trigger
from avatar_engine.core.patterns import unlabelled
from avatar_engine.core.trajectory import Step
from avatar_engine.models import keys
from avatar_engine.models.budget import BudgetError
from avatar_engine.models.chat import Request
from avatar_engine.models.model import Model, metered
from avatar_engine.models.parsing import first_object
from avatar_engine.models.prompts import render
from avatar_engine.supervisor import purify
from avatar_engine.supervisor.triggers import (
    ALLOWED,
    SUMMARY,
    StepContext,
    Thresholds,
    run_length,
    triggers,
)

log = logging.getLogger(__name__)

Verifier = Callable[[str], str]

MOST_READ = 100_000
"""The characters of an observation that the supervisor reads."""

_LABELS = {"provide_guidance": "[Supervisor's guidance]", "run_verification": "[Verification]"}
_CORRECTED = "[Corrected by the supervisor]"
_LEAST_SAVING = 0.05
_warned: set[type] = set()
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


class Incident(NamedTuple):
    """A step that set off a trigger. `observation` is the step's, without its label.

    Its tool is `read_only` if it is known to have no effects.
    """

    trigger: Trigger
    allowed: Sequence[Action]
    thresholds: Thresholds
    context: StepContext
    step: Step
    observation: str
    read_only: bool


@dataclass(frozen=True)
class StepSupervisor:
    """Looks at one step, and gives it back with any intervention. It keeps no state.

    `max_chars` is the most that the agent would be shown anyway. Savings count from there.
    Only the tools named in `read_only` are known to have no effects, and so are safe to call twice.
    """

    thresholds: Thresholds
    model: Model | None = None
    verifier: Verifier | None = None
    max_chars: int = MOST_READ
    read_only: frozenset[str] = frozenset()

    def __call__(self, context: StepContext, step: Step) -> Step:
        """The first trigger decides. Only if it lets the step pass does the next get its turn.

        A long result is shortened whether or not a hint then follows it.
        """
        for trigger in triggers(self.thresholds, context, step):
            if trigger == "report" and purify.asked_again(context, step):
                continue
            step = self._intervene(trigger, context, step)
            if any(x.action != "approve" and x.trigger != "long" for x in step.interventions):
                break
        return step

    def _intervene(self, trigger: Trigger, context: StepContext, step: Step) -> Step:
        observation, thresholds = unlabelled(step.observation), self.thresholds
        if thresholds.keep > self.max_chars:
            thresholds = thresholds.model_copy(update={"keep": self.max_chars})
        allowed, read = [*self._allowed(trigger, context)], tokens.shorten(observation, MOST_READ)
        incident = Incident(
            trigger, allowed, thresholds, context, step, read, step.tool in self.read_only
        )
        with metered() as meter:
            decision, text = self._decided(incident, observation)
        before, after = (
            tokens.estimate(tokens.shorten(x, self.max_chars)) for x in (observation, text)
        )
        slight = text == read or (
            len(observation) <= self.max_chars and after > (1 - _LEAST_SAVING) * before
        )
        tidied = decision and decision.action == "correct_observation" and not meter.usage.calls
        if decision is None or (tidied and slight):
            return step
        intervention = Intervention(
            trigger, decision.action, keys.scrub(decision.note), meter.usage, before - after
        )
        step = replace(step, interventions=(*step.interventions, intervention))
        if decision.action in (None, "approve"):
            return step
        label = step.observation.removesuffix(observation)
        return replace(step, observation=label + text, original=step.given)

    def _decided(self, incident: Incident, observation: str) -> tuple[Decision | None, str]:
        """The decision, and the text that it leads to."""
        try:
            decision = by_model(self.model, incident) if self.model else by_rules(incident)
            if decision is None:
                return None, observation
            return decision, keys.scrub(self._applied(decision, incident.trigger, observation))
        except BudgetError:
            raise
        except AvatarError as error:
            if type(error) not in _warned:
                _warned.add(type(error))
                log.warning("The supervisor failed, and changed nothing: %s", error)
            return Decision(None, note=str(error)), observation

    def _allowed(self, trigger: Trigger, context: StepContext) -> Iterator[Action]:
        hints = self.thresholds.hints
        if trigger != "loop":
            hints -= context.interventions(action="provide_guidance")
        lacking = {"provide_guidance": hints <= 0, "run_verification": self.verifier is None}
        return (action for action in ALLOWED[trigger] if not lacking.get(action))

    def _applied(self, decision: Decision, trigger: Trigger, observation: str) -> str:
        added = decision.text
        if decision.action == "correct_observation":
            rewritten = self.model is not None and trigger != "long"
            return f"{_CORRECTED}\n{added}" if rewritten else added
        if decision.action == "run_verification":
            assert self.verifier is not None
            added = self.verifier(added)
        if decision.action in _LABELS:
            return f"{observation}\n\n{_LABELS[decision.action]} {added}"
        return observation


def with_reads(messages: Sequence[Message]) -> list[Message]:
    """A finished transcript in which each intervention says how often the model read its result."""
    counted, reads = list[Message](), 1
    for message in reversed(messages):
        if counted and message.role == "assistant":
            reads += 1
        if any(result.interventions for result in message.results):
            message = replace(message, content=tuple(_read(x, reads) for x in message.content))
        counted.append(message)
    return counted[::-1]


def _read(part: Part, reads: int) -> Part:
    if not isinstance(part, ToolResult):
        return part
    return replace(part, interventions=tuple(replace(x, reads=reads) for x in part.interventions))


def by_rules(incident: Incident) -> Decision | None:
    """None if there is nothing to be done."""
    trigger, allowed, thresholds, context, step, observation, read_only = incident
    if trigger == "report" and SUMMARY in observation:
        brief = thresholds.model_copy(update={"keep": -(-thresholds.keep // 4)})
        shorter = _WORK.sub(
            lambda work: purify.purified(brief, context, step, work[1].strip(), read_only),
            observation,
        )
        return _corrected(shorter)
    if trigger in ("report", "long") or (step.error and 0 < thresholds.keep < len(observation)):
        if trigger == "error":  # a traceback ends with its cause
            return _corrected(
                f"{observation[: thresholds.keep // 5]} … {observation[-thresholds.keep // 2 :]}"
            )
        return _corrected(purify.purified(thresholds, context, step, observation, read_only))
    results = [unlabelled(each.given) for each in (*context.steps, step)]
    stale = [
        bool(each.error) or results[n] in results[:n]
        for n, each in enumerate((*context.steps, step))
    ]
    if trigger == "loop" and not stale[-1]:
        return None  # the results change, as when it polls or pages
    if trigger == "interval" and sum(stale[-thresholds.interval :]) < _STALE * thresholds.interval:
        return None
    if "provide_guidance" not in allowed:
        return None
    facts = {"step": step, "again": results[-1] in results[:-1], "times": run_length(context, step)}
    hint = render(__file__, "guidance", trigger=trigger, read_only=read_only, **facts)
    return Decision("provide_guidance", hint)


def by_model(model: Model, incident: Incident) -> Decision | None:
    if incident.trigger == "long":
        return _compressed(model, incident)
    if not set(incident.allowed) - {"approve"}:
        return None
    max_chars = _max_chars(model)
    if incident.trigger != "report":
        max_chars = min(_SHOWN, max_chars // 2)
    prompt = render(
        __file__,
        "review",
        **incident._asdict(),
        recent=_RECENT,
        max_chars=max_chars,
        as_json=lambda value: json.dumps(value, ensure_ascii=False),
    )
    reply = model(Request.of(prompt, sample=0, schema=_schema(incident.allowed)))
    verdict = first_object(reply.text) or {}
    action, given = verdict.get("action"), verdict.get("parameters")
    if action not in incident.allowed:
        wrong = f"{action!r:.60} is not allowed for this trigger" if action else None
        return Decision(None, note=wrong or f"the reply was not understood: {reply.text!r:.200}")
    name = _PARAMETERS.get(str(action))
    text = (given if isinstance(given, dict) else verdict).get(name or "")
    if name and not (isinstance(text, str) and text.strip()):
        return Decision(None, note=f"{action} came without its {name}")
    note = str(verdict.get("analysis") or "")
    return Decision(action, text.strip() if name and text else "", note)


def _compressed(model: Model, incident: Incident) -> Decision | None:
    """What costs nothing comes first. The compressor does not know the task."""
    shorter, _ = purify.tidied(incident.context, incident.observation)
    keep = incident.thresholds.keep
    if not 0 < keep < len(shorter) or purify.asked_again(incident.context, incident.step):
        return by_rules(incident)
    shown = tokens.shorten(shorter, _max_chars(model))
    prompt = render(__file__, "compress", text=shown, most=keep)
    reply = model(Request.of(prompt, sample=0))
    if reply.cut or not 0 < len(reply.text.strip()) < len(shorter):
        return Decision(None, note="the compressed text was empty, cut short or no shorter")
    return _corrected(purify.marked_as_cut(reply.text.strip(), incident.read_only))


def _corrected(text: str) -> Decision:
    return Decision("correct_observation", text)


def _max_chars(model: Model) -> int:
    return min(MOST_READ, 2 * (model.window or MOST_READ))


def _schema(allowed: Sequence[Action]) -> dict[str, object]:
    texts = {_PARAMETERS[action]: {"type": "string"} for action in allowed if action != "approve"}
    properties = {
        "analysis": {"type": "string"},
        "action": {"type": "string", "enum": list(allowed)},
        "parameters": {"type": "object", "properties": texts},
    }
    return {"type": "object", "properties": properties, "required": list(properties)}
