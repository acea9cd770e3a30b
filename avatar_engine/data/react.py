"""Logs in ReAct's plain text, as Reflexion and LangChain print them."""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from avatar_engine.core.answers import answer_metric
from avatar_engine.core.data import digest
from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.core.messages import Fault
from avatar_engine.core.trajectory import Step, Trajectory, transcript
from avatar_engine.data.logged import Logged
from avatar_engine.data.logged_parts import failed
from avatar_engine.models import keys

log = logging.getLogger(__name__)

_MARK = re.compile(
    r"^[ \t]*(?:(Question|Thought|Action Input|Action|Observation|Final Answer|Correct answer)"
    r"(?: \d+)?:|-+ BEGIN (CORRECT|INCORRECT|HALTED) AGENTS -+|BEGIN TRIAL|Trial summary:"
    r"|> (?:Finished|Entering new) .*chain)",
    re.M | re.I,
)
_RULE = re.compile(r"^[-=*#_]{5,}[ \t]*$", re.M)
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_CALL = re.compile(r"([\w-]+)\[(.*)\]", re.S)
_VERDICT = re.compile(r"Answer is (IN)?CORRECT", re.I)
_REFLECTIONS = "You have attempted to answer"  # Reflexion adds its notes to the question

Line = tuple[str, str]
"""Its kind, such as "thought", and its text."""


def read_react(path: Path, content: str) -> Iterator[Logged]:
    """A log of Questions, each followed by lines of Thought, Action and Observation.

    The score is that of the section, of the last observation, or of the correct answer.
    """
    content = _COLOUR.sub("", content).replace("\xa0", " ")
    marks, section, runs = list(_MARK.finditer(content)), "", list[tuple[str, list[Line]]]()
    for mark, end in zip(marks, [*(m.start() for m in marks[1:]), None], strict=False):
        kind, section = (mark[1] or "").lower(), (mark[2] or section).lower()
        if kind == "question":
            runs.append((section, []))
        if kind and runs:
            text = _RULE.sub("", content[mark.end() : end]).strip()
            runs[-1][1].append((kind, keys.scrub(text)))
    if content.strip() and not runs:
        raise InputError(
            f"{path}: this is neither JSON nor a ReAct log, as no line starts with 'Question:'."
        )
    acted = [run for run in runs if any(k in ("action", "final answer") for k, _ in run[1])]
    if len(acted) < len(runs):
        message = "%s: %d of %d questions have no action or answer, and are left out."
        log.warning(message, path, len(runs) - len(acted), len(runs))
    yield from (_react_run(*run) for run in acted)


def _react_run(section: str, lines: Sequence[Line]) -> Logged:
    query = lines[0][1].partition(_REFLECTIONS)[0].strip()
    steps, thought, answer, expected, score = list[Step](), "", None, None, None
    for kind, text in lines[1:]:
        call = _CALL.fullmatch(text) if kind == "action" else None
        if kind == "thought":
            thought = text
        elif kind == "correct answer":
            expected = text
        elif kind == "final answer" or (call and call[1].lower() == "finish"):
            answer = call[2] if call else text
        elif kind == "action":
            steps.append(_step(thought, text, call))
            thought = ""
        elif answer is not None and (verdict := _VERDICT.match(text)):
            score = float(not verdict[1])
        elif answer is None and steps and kind == "action input":
            steps[-1] = replace(steps[-1], arguments=_arguments(text))
        elif answer is None and steps:
            steps[-1] = replace(steps[-1], observation=text, error=_fault(steps[-1], text))
    example = Example(digest([query])[:12], query, answer=expected or None)
    if section:
        score = float(section == "correct")
    elif score is None and expected:
        score = answer_metric("exact_match")(example, answer or "")
    reply = None if answer is None else f"{thought}\n{answer}".strip()
    trajectory = Trajectory(
        query, (), answer or "", transcript(query, steps, reply), score=score, reply=reply
    )
    if answer is None:
        trajectory = replace(trajectory, status="step_limit", error="it gave no answer")
    return Logged(example, trajectory)


def _step(thought: str, action: str, call: re.Match[str] | None) -> Step:
    if call:
        return Step(thought, call[1], {"input": call[2]}, "")
    if re.fullmatch(r"[\w-]+( [\w-]+){0,3}", action):
        return Step(thought, action, {}, "")
    return Step(thought, "", {}, "", error="malformed", raw=action)


def _fault(step: Step, observation: str) -> Fault | None:
    if observation.startswith("Invalid Action"):
        return "malformed"
    return step.error or ("exception" if failed(observation) else None)


def _arguments(given: str) -> dict[str, object]:
    try:
        parsed = json.loads(given)
        json.dumps(parsed, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        parsed = None
    return parsed if isinstance(parsed, dict) else {"input": given}
