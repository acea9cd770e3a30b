"""Where each failure first went wrong, and the groups of those that went wrong alike."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

from avatar_engine.agents.comparators import content
from avatar_engine.core import matching
from avatar_engine.core.example import Example
from avatar_engine.core.trajectory import Case, Trajectory

Kind = Literal["empty", "error", "malformed", "misread", "no call", "wrong call", "wordy", "wrong"]

_WORDING: dict[Kind, str] = {
    "empty": "`{}` found nothing",
    "error": "`{}` gave an error",
    "malformed": "a call was malformed",
    "misread": "`{}` gave the answer, but the reply was not just that",
    "no call": "no tool was called",
    "wrong call": "`{}` ran, but not as the query needed",
    "wordy": "the right answer came among other words",
    "wrong": "the answer was wrong",
}


class Mistake(NamedTuple):
    """A failure with its first wrong `step`, from 0. The answer is the step after the last."""

    example: Example
    trajectory: Trajectory
    kind: Kind
    step: int
    tool: str = ""


class Twin(NamedTuple):
    """A failure, mended: a success on the same query, with the same steps up to the wrong one."""

    mistake: Mistake
    trajectory: Trajectory


class Group(NamedTuple):
    kind: Kind
    tool: str
    mistakes: list[Mistake]

    @property
    def ids(self) -> tuple[str, ...]:
        return tuple(mistake.example.id for mistake in self.mistakes)

    def __str__(self) -> str:
        count = len(self.mistakes)
        return f"In {count} failure{'' if count == 1 else 's'}, {self.cause}."

    @property
    def cause(self) -> str:
        return _WORDING[self.kind].format(self.tool)


def groups(failures: Sequence[Case], tools: Collection[str]) -> list[Group]:
    """The largest first."""
    alike = defaultdict[tuple[Kind, str], list[Mistake]](list)
    for case in failures:
        mistake = first_mistake(*case, tools)
        alike[mistake.kind, mistake.tool].append(mistake)
    found = (Group(kind, tool, mistakes) for (kind, tool), mistakes in sorted(alike.items()))
    return sorted(found, key=lambda group: -len(group.mistakes))


def first_mistake(example: Example, trajectory: Trajectory, tools: Collection[str]) -> Mistake:
    """A step that the agent got over, by finding the answer later, is no mistake."""
    steps = trajectory.steps if tools else ()
    for number, step in enumerate(steps):
        if content.answer_share(example, step):
            return Mistake(example, trajectory, "misread", number + 1, step.tool)
    for number, step in enumerate(steps):
        if step.tool in tools and step.error != "malformed" and content.is_fruitless(step):
            kind: Kind = "error" if step.error else "empty"
            return Mistake(example, trajectory, kind, number, step.tool)
    if malformed := [number for number, step in enumerate(steps) if step.error]:
        return Mistake(example, trajectory, "malformed", malformed[0])
    if is_wordy(example, trajectory.answer):
        return Mistake(example, trajectory, "wordy", len(steps))
    if steps:
        return Mistake(example, trajectory, "wrong call", len(steps) - 1, steps[-1].tool)
    return Mistake(example, trajectory, "no call" if tools else "wrong", 0)


def is_wordy(example: Example, answer: str) -> bool:
    """The right answer is in there, among other words. A letter would be there by chance."""
    return any(
        matching.contains(answer, right) and not matching.same(answer, right)
        for right in example.answers
        if right.isdigit() or len(right) > 1
    )
