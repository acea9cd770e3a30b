"""Making an observation shorter with no model."""

import re
from collections.abc import Sequence
from itertools import groupby, takewhile

from avatar_engine.core.patterns import unlabelled
from avatar_engine.core.supervision import CUT, Thresholds
from avatar_engine.core.trajectory import Step
from avatar_engine.supervisor import markup, passages, records
from avatar_engine.supervisor.filter import same_call
from avatar_engine.supervisor.scene import Scene

_COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_BLOB = re.compile(r";base64,[A-Za-z0-9+/=]{200,}")
_LEAST_REPEAT = 120
_OPENING = 40


def tidied(scene: Scene, whole: str) -> tuple[str, bool]:
    """Without markup and repeats, and whether that may have lost something."""
    for number, past in enumerate(scene.steps, 1):
        if unlabelled(past.given) == whole and not past.cut:
            return f"[Supervisor: the same result as call {number}.]", False
    if compact := records.compacted(whole):
        return compact, False
    plain = _BLOB.sub(";base64,…", markup.text_of(whole) if markup.is_html(whole) else whole)
    lines = (
        (line[:1] in ("{", "[") and records.compacted(line)) or line.rstrip()
        for line in plain.split("\n")
    )
    return "\n".join(_unrepeated([*lines], scene.steps)), plain != whole


def asked_again(scene: Scene, step: Step) -> int:
    """How often in a row this call's result was cut."""
    earlier = (past for past in reversed(scene.steps) if same_call(past, step))
    return len([*takewhile(lambda past: past.cut, earlier)])


def marked_as_cut(text: str, read_only: bool) -> str:
    """A call that may have effects, such as a payment, would have them again if it was repeated."""
    if read_only:
        return f"{text}\n{CUT} Repeat the call for more.]"
    return f"{text}\n{CUT}]"


def purified(limits: Thresholds, scene: Scene, step: Step, whole: str, read_only: bool) -> str:
    """Asked for again, it is only tidied; and after that, left as it is."""
    if (again := asked_again(scene, step)) > 1:
        return whole
    shorter, lossy = tidied(scene, whole)
    if 0 < limits.keep < len(shorter) and not again:
        about = " ".join([scene.task, step.thought, *map(str, step.arguments.values())])
        shorter, lossy = passages.selected(shorter, about, limits.keep), True
    return marked_as_cut(shorter, read_only) if lossy else shorter


def _unrepeated(lines: Sequence[str], steps: Sequence[Step]) -> list[str]:
    """A long line that the agent has seen is known by its opening. A run of lines is counted."""
    seen = {line for step in steps for line in step.observation.split("\n")}
    kept: list[str] = []
    for line, run in groupby(_COLOURS.sub("", line) for line in lines):
        count = len([*run]) if line else 1
        known = len(line) >= _LEAST_REPEAT and line in seen
        shown = f"{line[:_OPENING]}{passages.GAP} [as before]" if known else line
        kept += [f"{shown} [{count} times]"] if count > 2 else [shown] * count
        seen.add(line)
    return kept
