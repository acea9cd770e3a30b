"""ET-Agent's error patterns, as far as a trajectory shows them with no model and no reference."""

import re
from collections.abc import Sequence
from dataclasses import replace

from avatar_engine.core import text
from avatar_engine.core.example import Example
from avatar_engine.core.messages import Pattern
from avatar_engine.core.trajectory import GOOD, Step, Trajectory, with_patterns

LABEL = re.compile(r"#\d+")
_ONLY_LABELS = re.compile(r"(#\d+[\s;&,.]*)+")


def label_of(step: Step) -> str | None:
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
            if label_of(step) in used or _feeds(step, asked):
                used.update(LABEL.findall(str(step.arguments)))
                if (original := found.get(number)) is not None:
                    used.add(label_of(steps[original]) or "")
                asked += f" {step.arguments}"
            elif not step.error:
                found.setdefault(number, None)
    return found


def _feeds(step: Step, later: str) -> bool:
    """Whether a later call takes, as an argument, an id that this one showed."""
    return any(repr(node) in later for node in re.findall(r"^\[(.+?)\]", step.observation, re.M))


def labelled(example: Example, done: Trajectory, answer: str, has_tools: bool) -> Trajectory:
    """`answer` is as the model wrote it. The trajectory gets the pattern of its first flaw."""
    flaws: dict[int, Pattern] = dict.fromkeys(redundant(done.steps, answer), "redundant_call")
    flaws |= {n: "aborted_execution" for n, step in enumerate(done.steps) if step.error}
    ending: Pattern | None = None
    if done.score is not None and done.score < GOOD and done.status == "ok":
        wanted = [f" {text.key(each)} " for each in example.answers if text.key(each)]
        shown = [
            number
            for number, step in enumerate(done.steps)
            if any(each in f" {text.key(step.observation)} " for each in wanted)
            or any(f"[{node}]" in step.observation for node in example.answer_ids if not wanted)
        ]
        ending = "erroneous_reasoning" if shown or not has_tools else "insufficient_calls"
        if done.steps:
            flaws.setdefault(shown[0] if shown else len(done.steps) - 1, ending)
    pattern = flaws[min(flaws)] if flaws else ending
    return replace(done, messages=with_patterns(done.messages, flaws), pattern=pattern)
