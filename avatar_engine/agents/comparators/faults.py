"""Faults that recur among an agent's misses, each with advice against it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from avatar_engine.core import matching, text
from avatar_engine.core.example import Example
from avatar_engine.core.tokens import shorten
from avatar_engine.core.trajectory import Case, Trajectory

BE_BRIEF = "give only the answer itself, with no sentence, unit or reason"
_LEAST = 2
_LEAST_TERMS = 3


class _Fault(NamedTuple):
    """`advice` may have a {} for the `message`. Messages of one `kind` are merged."""

    advice: str
    message: str = ""
    kind: str = ""


class Recurring(NamedTuple):
    """Advice against a fault, and the positions of all the cases that have it, missed or not."""

    advice: str
    cases: list[int]


def recurring(cases: Sequence[Case], tools: Sequence[str]) -> Iterator[Recurring]:
    groups: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    for n, (example, done) in enumerate(cases):
        for fault in _faults(example, done, tools):
            groups[fault.advice, fault.kind][n] = fault.message
    for (advice, _), seen in groups.items():
        in_misses = [message for n, message in seen.items() if cases[n][1].score != 1]
        if len(in_misses) < _LEAST:
            continue
        shared = _shared(in_misses)
        if "{}" not in advice or len(text.terms(shared)) >= _LEAST_TERMS:
            yield Recurring(advice.replace("{}", f'"{shorten(shared, 200)}"'), list(seen))


def _faults(example: Example, done: Trajectory, tools: Sequence[str]) -> Iterator[_Fault]:
    for step in done.steps:
        if step.error in ("exception", "bad_arguments", "timeout") and step.tool in tools:
            advice = f"calls of `{step.tool}` have failed with {{}}; avoid the cause"
            yield _Fault(advice, step.observation, step.observation[:20])
        elif step.error in ("malformed", "unknown_tool") and tools:
            names = ", ".join(f"`{name}`" for name in tools)
            yield _Fault(f"call only {names}, with arguments in valid JSON")
        elif step.error:
            yield _Fault("think briefly, and always end with an answer in plain text")
        for each in step.interventions if step.tool in tools else ():
            if each.trigger == "loop" and each.action != "approve":
                yield _Fault(f"if `{step.tool}` gives nothing new, change the call or answer")
            elif each.trigger == "long" and step.cut:
                yield _Fault(f"ask `{step.tool}` for just what you need, as long results are cut")
    if feedback := done.feedback:
        yield _Fault("earlier answers got the feedback {}; avoid that", feedback, feedback[:8])
    if done.status == "step_limit":
        yield _Fault("answer as soon as you can, as the number of tool calls is limited")
    if done.score != 1 and _wordy(example, done.answer):
        yield _Fault(BE_BRIEF)


def _shared(messages: Sequence[str]) -> str:
    """The first message, with "…" for the words that not all of them have."""
    common = reduce(set.intersection, (set(message.split()) for message in messages))
    words = [word if word in common else "…" for word in messages[0].split()]
    return " ".join(w for n, w in enumerate(words) if w != "…" or words[n - 1 : n] != ["…"])


def _wordy(example: Example, answer: str) -> bool:
    """The right answer is in there, among other words. A letter would be there by chance."""
    return any(
        matching.contains(answer, right) and not matching.same(answer, right)
        for right in example.answers
        if right.isdigit() or len(right) > 1
    )
