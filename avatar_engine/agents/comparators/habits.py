"""What an agent did, in terms that a rule could ask for or forbid.

A *habit* is a choice that one trajectory made, such as calling a tool, and may be good or bad. A
*fault*, such as a failed call, is wrong on its face.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import permutations
from typing import Any, NamedTuple

from avatar_engine.agents.comparators.mistakes import is_wordy
from avatar_engine.core import text
from avatar_engine.core.example import Example
from avatar_engine.core.tokens import shorten
from avatar_engine.core.trajectory import Case, Step, Trajectory

_FEW_WORDS = 4
_LONGEST_VALUE = 30
_FORMS: dict[str, Callable[[str], object]] = {
    "in upper case": str.isupper,
    "in lower case": str.islower,
    "as digits alone": str.isdigit,
    "as a date like YYYY-MM-DD": lambda value: re.fullmatch(r"\d{4}-\d\d-\d\d", value),
    f"in at most {_FEW_WORDS} words": lambda value: len(value.split()) <= _FEW_WORDS,
}

BE_BRIEF = "give only the answer itself, with no sentence, unit or reason"
_MIN_CASES = 2
_MIN_TERMS = 3


class Habit(NamedTuple):
    """The wording for and against it, where that makes sense.

    It is a choice only among the trajectories that have the habit `within`, if that is given.
    """

    do: str | None
    avoid: str | None
    within: "Habit | None" = None


ANY_TOOL = Habit("use the tools before you answer", "answer without calling a tool")


def using(tool: str) -> Habit:
    return Habit(f"call `{tool}`", f"do not call `{tool}`")


def habits(trajectory: Trajectory, tools: Sequence[str]) -> set[Habit]:
    """A trajectory's habits: which tools it called, in what order, and with what arguments."""
    steps = [step for step in trajectory.steps if step.tool in tools]
    if not steps:
        return set()
    order = [step.tool for step in steps]
    found = {ANY_TOOL, Habit(f"start with `{order[0]}`", None, ANY_TOOL), *map(using, order)}
    for first, then in permutations(set(order), 2):
        if order.index(first) < order.index(then):
            found.add(Habit(f"call `{first}` before `{then}`", None, using(then)))
        if then in order[order.index(first) :]:
            found.add(Habit(f"after `{first}`, call `{then}`", None, using(first)))
    for tool in set(order):
        found.update(
            _call_habits(tool, [step for step in steps if step.tool == tool], trajectory.query)
        )
    return found


def _call_habits(tool: str, steps: Sequence[Step], query: str) -> Iterator[Habit]:
    used = using(tool)
    distinct = {json.dumps(step.arguments, sort_keys=True) for step in steps}
    if len(distinct) < len(steps):
        yield Habit(None, f"do not repeat a call of `{tool}` with the same arguments", used)
    if len(distinct) > 1:
        again = f"call `{tool}` again with other arguments if its first result is not enough"
        yield Habit(again, f"call `{tool}` only once", used)
    if failed := [n for n, step in enumerate(steps) if step.error]:
        yield (failing := Habit(None, None, used))
        if any(not step.error for step in steps[failed[0] :]):
            yield Habit(f"when `{tool}` gives an error, mend the call and retry", None, failing)
    for step in steps:
        if step.error != "bad_arguments":
            yield from _argument_habits(tool, step.arguments, query)


def _argument_habits(tool: str, arguments: Mapping[str, Any], query: str) -> Iterator[Habit]:
    for name, value in arguments.items():
        of = f"`{name}` of `{tool}`"
        yield (given := Habit(f"always give {of}", f"leave out {of}", using(tool)))
        if len(shown := json.dumps(value, ensure_ascii=False)) <= _LONGEST_VALUE:
            yield Habit(f"set {of} to {shown}", f"do not set {of} to {shown}", using(tool))
        if isinstance(value, str):
            for form, holds in _FORMS.items():
                if holds(value):
                    yield Habit(f"write {of} {form}", f"do not write {of} {form}", given)
            if value.strip().casefold() == query.strip().casefold():
                yield Habit(
                    f"pass the whole query as {of}", f"do not pass the whole query as {of}", given
                )


class _Fault(NamedTuple):
    """`advice` may have a {} for the `message`. Messages of one `kind` are merged."""

    advice: str
    message: str = ""
    kind: str = ""


class RecurringFault(NamedTuple):
    """Advice against a fault, and the positions of all the cases that have it, missed or not."""

    advice: str
    cases: list[int]


def recurring_faults(
    cases: Sequence[Case], tools: Sequence[str], bar: float
) -> Iterator[RecurringFault]:
    """The faults that several misses share. A miss is a case that scores below `bar`."""
    groups: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    for n, (example, trajectory) in enumerate(cases):
        for fault in _faults(example, trajectory, tools, bar):
            groups[fault.advice, fault.kind][n] = fault.message
    for (advice, _), seen in groups.items():
        in_misses = [message for n, message in seen.items() if not cases[n][1].succeeded(bar)]
        if len(in_misses) < _MIN_CASES:
            continue
        shared = _common_wording(in_misses)
        if "{}" not in advice or len(text.terms(shared)) >= _MIN_TERMS:
            yield RecurringFault(advice.replace("{}", f'"{shorten(shared, 200)}"'), list(seen))


def _faults(
    example: Example, trajectory: Trajectory, tools: Sequence[str], bar: float
) -> Iterator[_Fault]:
    for step in trajectory.steps:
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
    if feedback := trajectory.feedback:
        yield _Fault("earlier answers got the feedback {}; avoid that", feedback, feedback[:8])
    if trajectory.status == "step_limit":
        yield _Fault("answer as soon as you can, as the number of tool calls is limited")
    if not trajectory.succeeded(bar) and is_wordy(example, trajectory.answer):
        yield _Fault(BE_BRIEF)


def _common_wording(messages: Sequence[str]) -> str:
    """The first message, with "…" for the words that not all of them have."""
    common = reduce(set.intersection, (set(message.split()) for message in messages))
    words = [word if word in common else "…" for word in messages[0].split()]
    return " ".join(w for n, w in enumerate(words) if w != "…" or words[n - 1 : n] != ["…"])
