"""Which steps call for a look, and what may be done about each. No model is asked."""

from collections.abc import Iterator, Mapping

from avatar_engine.core.supervision import Action, Thresholds, Trigger
from avatar_engine.core.trajectory import Step
from avatar_engine.supervisor.scene import Scene

SUMMARY = "<summary_of_work>"
"""How smolagents marks the part of a managed agent's report that retells its steps."""

ALLOWED: Mapping[Trigger, tuple[Action, ...]] = {
    "report": ("correct_observation",),
    "error": ("correct_observation", "provide_guidance", "run_verification"),
    "loop": ("approve", "provide_guidance"),
    "interval": ("approve", "provide_guidance"),
    "long": ("correct_observation",),
}


def triggers(limits: Thresholds, scene: Scene, step: Step) -> Iterator[Trigger]:
    """In order of priority. A loop is pointed out once in a sub-task."""
    if step.error == "outage":  # nothing that the agent does can mend it
        return
    if SUMMARY in step.observation or (step.inner and 0 < limits.keep < len(step.observation)):
        yield "report"
    if step.error:
        yield "error"
    if limits.window > 1 and run_length(scene, step) >= limits.window:
        if not scene.interventions(trigger="loop"):
            yield "loop"
    elif limits.interval and (len(scene.steps) + 1) % limits.interval == 0:
        yield "interval"
    if any(0 < limit < len(step.observation) for limit in (limits.long, limits.keep)):
        yield "long"


def run_length(scene: Scene, step: Step) -> int:
    """How many times in a row this call has now been made."""
    others = (n for n, past in enumerate(reversed(scene.steps)) if not same_call(past, step))
    return 1 + next(others, len(scene.steps))


def same_call(first: Step, second: Step) -> bool:
    return (first.tool, first.arguments, first.raw) == (second.tool, second.arguments, second.raw)
