"""What an agent did in one trajectory, as habits that a rule could ask for or forbid."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import permutations
from typing import Any, NamedTuple

from avatar_engine.core.trajectory import Step, Trajectory

_FEW_WORDS = 4
_LONGEST_VALUE = 30
_FORMS: dict[str, Callable[[str], object]] = {
    "in upper case": str.isupper,
    "in lower case": str.islower,
    "as digits alone": str.isdigit,
    "as a date like YYYY-MM-DD": lambda value: re.fullmatch(r"\d{4}-\d\d-\d\d", value),
    f"in at most {_FEW_WORDS} words": lambda value: len(value.split()) <= _FEW_WORDS,
}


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


def habits(done: Trajectory, tools: Sequence[str]) -> set[Habit]:
    steps = [step for step in done.steps if step.tool in tools]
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
        found.update(_of_calls(tool, [step for step in steps if step.tool == tool], done.query))
    return found


def _of_calls(tool: str, steps: Sequence[Step], query: str) -> Iterator[Habit]:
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
            yield from _of_arguments(tool, step.arguments, query)


def _of_arguments(tool: str, arguments: Mapping[str, Any], query: str) -> Iterator[Habit]:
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
