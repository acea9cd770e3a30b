"""Which steps call for the supervisor, and what it may do about each. No model is asked."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from pydantic import Field, TypeAdapter

from avatar_engine.core.data import Data
from avatar_engine.core.messages import Action, Trigger
from avatar_engine.core.policy import Component
from avatar_engine.core.trajectory import Step

SUMMARY = "<summary_of_work>"
"""How smolagents marks the part of a managed agent's report that retells its steps."""

ALLOWED: Mapping[Trigger, tuple[Action, ...]] = {
    "report": ("correct_observation",),
    "error": ("correct_observation", "provide_guidance", "run_verification"),
    "loop": ("approve", "provide_guidance"),
    "interval": ("approve", "provide_guidance"),
    "long": ("correct_observation",),
}


class Thresholds(Data, frozen=True):
    """An observation of over `long` characters is tidied, and then cut down to `keep`.

    A loop is `window` equal calls in a row. Progress is reviewed every `interval` steps, and a
    sub-task gets up to `hints` pieces of guidance. 0 turns each off.
    """

    long: int = Field(default=200, ge=0)
    keep: int = Field(default=3000, ge=0)
    window: int = Field(default=3, ge=0)
    interval: int = Field(default=8, ge=0)
    hints: int = Field(default=2, ge=0)


SUPERVISOR = Component[Thresholds | None]("supervisor", TypeAdapter(Thresholds | None), None)


class StepContext(NamedTuple):
    """Where a step is taken: for which task, after which `steps`, and by which sub-agent, if any.

    `outer` is the context of the agent that called this one.
    """

    task: str
    steps: Sequence[Step]
    agent: str | None = None
    outer: "StepContext | None" = None

    @property
    def callers(self) -> list["StepContext"]:
        """From the outermost agent down to this one."""
        return [*(self.outer.callers if self.outer else ()), self]

    def interventions(self, *, trigger: str | None = None, action: str | None = None) -> int:
        """How many there have been."""
        past = (each for step in self.steps for each in step.interventions)
        return sum(trigger in (None, x.trigger) and action in (None, x.action) for x in past)


def triggers(thresholds: Thresholds, context: StepContext, step: Step) -> Iterator[Trigger]:
    """In order of priority. A loop is pointed out once in a sub-task."""
    if step.error == "outage":  # nothing that the agent does can mend it
        return
    if SUMMARY in step.observation or (step.inner and 0 < thresholds.keep < len(step.observation)):
        yield "report"
    if step.error:
        yield "error"
    if any(0 < limit < len(step.observation) for limit in (thresholds.long, thresholds.keep)):
        yield "long"
    if thresholds.window > 1 and run_length(context, step) >= thresholds.window:
        if not context.interventions(trigger="loop"):
            yield "loop"
    elif thresholds.interval and (len(context.steps) + 1) % thresholds.interval == 0:
        yield "interval"


def run_length(context: StepContext, step: Step) -> int:
    """How many times in a row this call has now been made."""
    others = (n for n, past in enumerate(reversed(context.steps)) if not same_call(past, step))
    return 1 + next(others, len(context.steps))


def same_call(first: Step, second: Step) -> bool:
    return (first.tool, first.arguments, first.raw) == (second.tool, second.arguments, second.raw)
