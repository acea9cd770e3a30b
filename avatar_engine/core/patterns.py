"""ET-Agent's error patterns, as far as a trajectory shows them with no model and no reference,
and ET-Agent's and SMART's measures of how an agent gets its answers."""

import re
from collections.abc import Sequence
from dataclasses import replace

from avatar_engine.core import text
from avatar_engine.core.example import Example
from avatar_engine.core.messages import Pattern
from avatar_engine.core.trajectory import Step, Trajectory, with_patterns

MEASURES = ("efficiency", "conciseness", "successful_execution", "reasoning_length")
LABEL = re.compile(r"#\d+")
_ONLY_LABELS = re.compile(r"(#\d+[\s;&,.]*)+")


def result_label(step: Step) -> str | None:
    """The name, such as #2, by which later steps can use this one's result."""
    first = step.observation.partition("\n")[0]
    return first if LABEL.fullmatch(first) else None


def unlabelled(observation: str) -> str:
    first, _, rest = observation.partition("\n")
    return rest if rest and LABEL.fullmatch(first) else observation


def redundant(steps: Sequence[Step], answer: str) -> dict[int, int | None]:
    """The calls that added nothing, each with the earlier call that it repeats, if any.

    Where the answer is only results' labels, so did every call that those do not rest on.
    """
    found: dict[int, int | None] = {}
    seen: dict[tuple[str, str, str], int] = {}
    for number, step in enumerate(steps):
        key = step.tool, repr(sorted(step.arguments.items())), unlabelled(step.given)
        if not (step.error or step.cut) and (first := seen.setdefault(key, number)) != number:
            found[number] = first
    if _ONLY_LABELS.fullmatch(answer):
        used, asked = set(LABEL.findall(answer)), ""
        for number, step in reversed(list(enumerate(steps))):
            if result_label(step) in used or _feeds(step, asked):
                used.update(LABEL.findall(str(step.arguments)))
                if (original := found.get(number)) is not None:
                    used.add(result_label(steps[original]) or "")
                asked += f" {step.arguments}"
            elif not step.error:
                found.setdefault(number, None)
    return found


def _feeds(step: Step, later: str) -> bool:
    """Whether a later call takes, as an argument, an id that this one showed."""
    return any(repr(node) in later for node in re.findall(r"^\[(.+?)\]", step.observation, re.M))


def labelled(
    example: Example, trajectory: Trajectory, answer: str, has_tools: bool, has_state: bool = False
) -> Trajectory:
    """`answer` is as the model wrote it. The trajectory gets the pattern of its first flaw.

    In a world that `has_state`, a repeated call may be needed, even if its result is the same.
    """
    repeats = {} if has_state else redundant(trajectory.steps, answer)
    flaws: dict[int, Pattern] = dict.fromkeys(repeats, "redundant_call")
    flaws |= {n: "aborted_execution" for n, step in enumerate(trajectory.steps) if step.error}
    ending: Pattern | None = None
    if trajectory.score is not None and not trajectory.succeeded() and trajectory.status == "ok":
        wanted = [f" {text.key(each)} " for each in example.answers if text.key(each)]
        shown = [
            number
            for number, step in enumerate(trajectory.steps)
            if any(each in f" {text.key(step.observation)} " for each in wanted)
            or any(f"[{node}]" in step.observation for node in example.answer_ids if not wanted)
        ]
        ending = "erroneous_reasoning" if shown or not has_tools else "insufficient_calls"
        if trajectory.steps:
            flaws.setdefault(shown[0] if shown else len(trajectory.steps) - 1, ending)
    pattern = flaws[min(flaws)] if flaws else ending
    return replace(trajectory, messages=with_patterns(trajectory.messages, flaws), pattern=pattern)


def measures(trajectory: Trajectory) -> dict[str, float]:
    """Higher is better in each. The last is the score per 1,000 tokens written."""
    score, failed = trajectory.score or 0, sum(step.error is not None for step in trajectory.steps)
    values = (
        score / max(trajectory.tool_calls, 1),
        float(all(step.pattern != "redundant_call" for step in trajectory.steps)),
        score / max(failed, 1),
        1000 * score / max(trajectory.output_tokens, 1),
    )
    return dict(zip(MEASURES, values, strict=True))


def overuse(trajectories: Sequence[Trajectory], unaided: Sequence[Trajectory]) -> float | None:
    """The share of queries that need no tool, times the share of those on which one is called."""
    needless = [
        alone.succeeded() and aided.tool_calls > 0
        for aided, alone in zip(trajectories, unaided, strict=True)
        if aided.score is not None and alone.score is not None
    ]
    return sum(needless) / len(needless) if needless else None
