"""Learning the supervisor's thresholds from what it did, and from replays of what it could."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from avatar_engine.core import text, tokens
from avatar_engine.core.example import Example
from avatar_engine.core.playbook import Rule
from avatar_engine.core.policy import Proposal
from avatar_engine.core.trajectory import Case, Step, Trajectory
from avatar_engine.optimizer.comparator import Epoch
from avatar_engine.supervisor.supervisor import StepSupervisor
from avatar_engine.supervisor.triggers import SUPERVISOR, StepContext, Thresholds, run_length

Edit = tuple[str, int, str]
"""A threshold, its new value and the evidence."""

_LEAST = 2
_LEAST_KEPT = 200
_WORTH_TRYING = 0.1  # of all tokens
_BEARABLE_LOSS = 0.05
_WORDING = {
    "keep": "The supervisor keeps up to {:,} characters of a result.",
    "window": "The supervisor takes {} equal calls for a loop.",
    "interval": "The supervisor reviews progress every {} steps.",
}


def proposals(epoch: Epoch) -> Iterator[Proposal]:
    """One threshold at a time. Those that may mend misses come before those that save."""
    policy, refused = epoch.policy, epoch.memory.failed()
    if (limits := policy[SUPERVISOR]) is None:
        return
    cases = [case for case in epoch.cases if case[1].score is not None]
    for find in (_lost_answers, _late_hints, _wasted_calls, _spare_text):
        for name, value, evidence in find(limits, cases, epoch.bar):
            rule = Rule.saying(_WORDING[name].format(value))
            changed = policy.but(supervisor=limits.model_copy(update={name: value})).child_of(
                policy
            )
            if rule.id not in refused:
                yield Proposal(changed, evidence, (rule,), origin="supervisor", notes=(evidence,))


def _lost_answers(limits: Thresholds, cases: Sequence[Case], bar: float) -> Iterator[Edit]:
    lost = sum(
        not trajectory.succeeded(bar) and _hidden(example, trajectory.steps)
        for example, trajectory in cases
    )
    if lost >= _LEAST and limits.keep:
        yield "keep", 2 * limits.keep, f"In {lost} misses, the answer was in what it cut."


def _late_hints(limits: Thresholds, cases: Sequence[Case], bar: float) -> Iterator[Edit]:
    if limits.window > 2:
        repeating = [
            trajectory for _, trajectory in cases if _longest_run(trajectory) >= limits.window - 1
        ]
        if (missed := sum(not trajectory.succeeded(bar) for trajectory in repeating)) >= max(
            _LEAST, 0.8 * len(repeating)
        ):
            message = f"{missed} of the {len(repeating)} that repeated a call so often missed."
            yield "window", limits.window - 1, message
    stalled = [
        trajectory.tool_calls for _, trajectory in cases if trajectory.status == "step_limit"
    ]
    if len(stalled) >= _LEAST and 4 <= min(stalled) <= limits.interval:
        yield "interval", min(stalled) // 2, f"{len(stalled)} ran out of steps before a review."


def _wasted_calls(limits: Thresholds, cases: Sequence[Case], bar: float) -> Iterator[Edit]:
    paid = [
        each for _, trajectory in cases for each in trajectory.interventions if each.usage.calls
    ]
    reviews = [each.action for each in paid if each.trigger == "interval"]
    if len(reviews) >= _LEAST and "provide_guidance" not in reviews:
        yield "interval", 2 * limits.interval, f"None of {len(reviews)} reviews led to anything."
    if (net := sum(each.saving for each in paid if each.trigger == "long")) < 0:
        yield "keep", 2 * limits.keep, f"Compressing cost {-net:,} tokens more than it saved."


def _spare_text(limits: Thresholds, cases: Sequence[Case], bar: float) -> Iterator[Edit]:
    """The mildest cut that would save enough, unless it would hide the successes' answers."""

    def replayed(keep: int) -> tuple[int, int]:
        hook, saved, hidden = StepSupervisor(limits.model_copy(update={"keep": keep})), 0, 0
        for example, trajectory in cases:
            steps: list[Step] = []
            for step in trajectory.steps:
                fresh = replace(step, observation=step.given, original=None, interventions=())
                steps.append(hook(StepContext(trajectory.query, steps), fresh))
            for n, (was, now) in enumerate(zip(trajectory.steps, steps, strict=True)):
                cut = tokens.estimate(was.observation) - tokens.estimate(now.observation)
                saved += max(0, cut) * (len(steps) - n)
            hidden += trajectory.succeeded(bar) and _hidden(example, steps) > _hidden(
                example, trajectory.steps
            )
        return saved, hidden

    spent, keep = sum(trajectory.usage.tokens for _, trajectory in cases), limits.keep
    right = sum(trajectory.succeeded(bar) for _, trajectory in cases)
    while right and (keep := keep // 2) >= _LEAST_KEPT:
        saved, hidden = replayed(keep)
        if hidden > _BEARABLE_LOSS * right:
            return
        if saved >= _WORTH_TRYING * spent > 0:
            message = (
                f"it saves {saved / spent:.0%} of the tokens, and hides {hidden} of {right} answers"
            )
            yield "keep", keep, f"Replayed, {message}."
            return


def _hidden(example: Example, steps: Sequence[Step]) -> bool:
    """Whether a tool gave the answer, and the agent was not shown it."""
    if all(step.original is None for step in steps):
        return False
    wanted = [
        f" {key} " for each in example.answers or example.answer_ids if (key := text.key(each))
    ]
    given = f" {text.key(' '.join(step.given for step in steps))} "
    shown = f" {text.key(' '.join(step.observation for step in steps))} "
    return any(key in given for key in wanted) and not any(key in shown for key in wanted)


def _longest_run(trajectory: Trajectory) -> int:
    steps = trajectory.steps
    return max(
        (run_length(StepContext("", steps[:n]), step) for n, step in enumerate(steps)), default=0
    )
