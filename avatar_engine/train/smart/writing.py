"""Writing a chain: each step is marked as known or as needing a tool, and says why."""

import json
from collections.abc import Collection, Sequence
from typing import NamedTuple

from avatar_engine.core import chains, patterns
from avatar_engine.core.answers import final_answer
from avatar_engine.core.example import Example
from avatar_engine.core.trajectory import GOOD, Step, Trajectory
from avatar_engine.models.chat import ContextError, OutageError, Request
from avatar_engine.models.model import Model
from avatar_engine.models.parsing import first_object
from avatar_engine.models.prompts import render
from avatar_engine.store.experience import Stored
from avatar_engine.train.flywheel.scripts import Script, calling, saying

_SHORT_RESULT = 80
_KNOWN = "I know this, so no tool is needed."
_NEEDED = "I am not sure of this, so I use a tool."


class Subgoal(NamedTuple):
    """What a call found out. `known` and `needed` justify doing without the call, or making it."""

    question: str = ""
    answer: str = ""
    known: str = _KNOWN
    needed: str = _NEEDED


def subgoals(teacher: Model | None, row: Stored) -> list[Subgoal]:
    """One for each step. It has no question if the call cannot be done without."""
    plain = [_own_words(step) if len(row.steps) > 1 else Subgoal() for step in row.steps]
    try:
        said = teacher and teacher(Request.of(render(__file__, "subgoals", row=row))).text
    except (ContextError, OutageError):
        said = None
    found = (first_object(said or "") or {}).get("steps")
    if isinstance(found, list) and [*map(type, found)] == [dict] * len(plain):
        texts = ({k: v for k, v in x.items() if k in Subgoal._fields and v} for x in found)
        plain = [Subgoal(**{k: " ".join(str(v).split()) for k, v in x.items()}) for x in texts]
    return [
        goal._replace(question="") if _indispensable(step) or not goal.answer else goal
        for step, goal in zip(row.steps, plain, strict=True)
    ]


def from_knowledge(example: Example, probe: Trajectory, marked: bool) -> Script:
    """In the student's own words, which are what it will be able to write again."""
    reply = (probe.reply or "").strip()
    if example.answer and ((probe.score or 0) < GOOD or probe.answer == reply):
        reply = f"{reply}\nAnswer: {example.answer}"
    elif probe.answer == reply:
        reply = f"Answer: {reply}"
    return [saying(_marked(chains.REASONING, f"{_KNOWN}\n{reply}", marked))]


def with_tools(
    row: Stored, goals: Sequence[Subgoal], known: Collection[int], marked: bool
) -> Script:
    """A step that the student knows is said in place of its call, ahead of what comes next."""
    script, said = Script(), list[str]()
    for number, (step, goal) in enumerate(zip(row.steps, goals, strict=True)):
        if number in known:
            line = f"{goal.known} {goal.question}: {goal.answer}"
            said.append(_marked(chains.REASONING, line, marked))
            continue
        if thought := _bare(step.thought):
            said.append(_marked(chains.REASONING, thought, marked and bool(said)))
        why = _marked(chains.indicator(step.tool), goal.needed, marked)
        lines = [*said, why] if len(said) > bool(thought) else [why, *said]
        script.append(calling(step.tool, step.arguments, "\n".join(lines)))
        said = []
    ending = _bare(row.reply)
    ending = f"Answer: {ending}" if final_answer(ending) == ending else ending
    return [*script, saying("\n".join([*said, _marked(chains.REASONING, ending, marked)]))]


def _own_words(step: Step) -> Subgoal:
    """With no teacher, a call's one argument is its question and a short result its answer."""
    if len(step.arguments) != 1 or len(step.given) > _SHORT_RESULT:
        return Subgoal()
    [value] = step.arguments.values()
    return Subgoal(value if isinstance(value, str) else json.dumps(value), step.given)


def _indispensable(step: Step) -> bool:
    return step.tool == "ask_user" or patterns.label_of(step) is not None


def _bare(text: str) -> str:
    """A trained student's trajectories have marks and justifications already."""
    return chains.unmarked(text).replace(_NEEDED, "").strip()


def _marked(indicator: str, text: str, marked: bool) -> str:
    return f"{indicator} {text}" if marked else text
