"""The hook on an agent's steps: filter, decide, act, and count what that cost and saved."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from avatar_engine.core import tokens
from avatar_engine.core.errors import AvatarError
from avatar_engine.core.patterns import unlabelled
from avatar_engine.core.supervision import Action, Intervention, Thresholds, Trigger
from avatar_engine.core.trajectory import Step
from avatar_engine.models import keys
from avatar_engine.models.budget import BudgetError
from avatar_engine.models.model import Model, metered
from avatar_engine.supervisor import decision, purify
from avatar_engine.supervisor.decision import Case, Decision
from avatar_engine.supervisor.filter import ALLOWED, triggers
from avatar_engine.supervisor.scene import Scene

log = logging.getLogger(__name__)

Verifier = Callable[[str], str]

_LABELS = {"provide_guidance": "[Supervisor's guidance]", "run_verification": "[Verification]"}
_CORRECTED = "[Corrected by the supervisor]"
_LEAST_SAVING = 0.05
_warned: set[type] = set()


@dataclass(frozen=True)
class Supervisor:
    """It keeps no state: all that it knows of a task is in the steps that it is given.

    `room` is the most characters that the agent would be shown anyway. Savings count from there.
    Only the tools named in `read_only` are known to have no effects, and so are safe to call twice.
    """

    limits: Thresholds
    model: Model | None = None
    verifier: Verifier | None = None
    room: int = decision.MOST_READ
    read_only: frozenset[str] = frozenset()

    def __call__(self, scene: Scene, step: Step) -> Step:
        """The first trigger decides. Only if it lets the step pass does the next get its turn."""
        for trigger in triggers(self.limits, scene, step):
            if trigger == "report" and purify.asked_again(scene, step):
                continue
            step = self._intervene(trigger, scene, step)
            if any(each.action != "approve" for each in step.interventions):
                break
        return step

    def _intervene(self, trigger: Trigger, scene: Scene, step: Step) -> Step:
        whole, limits = unlabelled(step.observation), self.limits
        if limits.keep > self.room:
            limits = limits.model_copy(update={"keep": self.room})
        allowed, read = [*self._allowed(trigger, scene)], tokens.shorten(whole, decision.MOST_READ)
        case = Case(trigger, allowed, limits, scene, step, read, step.tool in self.read_only)
        with metered() as meter:
            made, text = self._decided(case, whole)
        before, after = (tokens.estimate(tokens.shorten(x, self.room)) for x in (whole, text))
        slight = text == read or (len(whole) <= self.room and after > (1 - _LEAST_SAVING) * before)
        tidied = made and made.action == "correct_observation" and not meter.usage.calls
        if made is None or (tidied and slight):
            return step
        done = Intervention(
            trigger, made.action, keys.scrub(made.note), meter.usage, before - after
        )
        step = replace(step, interventions=(*step.interventions, done))
        if made.action in (None, "approve"):
            return step
        label = step.observation.removesuffix(whole)
        return replace(step, observation=label + text, original=step.observation)

    def _decided(self, case: Case, whole: str) -> tuple[Decision | None, str]:
        """The decision, and the text that it leads to."""
        try:
            made = decision.by_model(self.model, case) if self.model else decision.by_rules(case)
            return made, keys.scrub(self._applied(made, case.trigger, whole)) if made else whole
        except BudgetError:
            raise
        except AvatarError as error:
            if type(error) not in _warned:
                _warned.add(type(error))
                log.warning("The supervisor failed, and changed nothing: %s", error)
            return Decision(None, note=str(error)), whole

    def _allowed(self, trigger: Trigger, scene: Scene) -> Iterator[Action]:
        hints = self.limits.hints - scene.interventions(action="provide_guidance") * (
            trigger != "loop"
        )
        lacking = {"provide_guidance": hints <= 0, "run_verification": self.verifier is None}
        return (action for action in ALLOWED[trigger] if not lacking.get(action))

    def _applied(self, made: Decision, trigger: Trigger, whole: str) -> str:
        added = made.text
        if made.action == "correct_observation":
            rewritten = self.model is not None and trigger != "long"
            return f"{_CORRECTED}\n{added}" if rewritten else added
        if made.action == "run_verification":
            assert self.verifier is not None
            added = self.verifier(added)
        return f"{whole}\n\n{_LABELS[made.action]} {added}" if made.action in _LABELS else whole


def with_reads(turns: Sequence[Sequence[Step]]) -> tuple[Step, ...]:
    """The steps of a finished sub-task, by turn. Each later turn, and the answer, read them."""
    return tuple(
        replace(step, interventions=tuple(replace(x, reads=reads) for x in step.interventions))
        if step.interventions
        else step
        for reads, turn in zip(range(len(turns), 0, -1), turns, strict=True)
        for step in turn
    )
