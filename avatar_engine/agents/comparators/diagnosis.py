"""What separates success from failure in any trajectories.

The comparator's findings are made on half of the tasks, and checked on the other half.
"""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from avatar_engine.agents.comparators.findings import Finding, Findings
from avatar_engine.agents.comparators.habits import ANY_TOOL, Habit, habits, recurring_faults
from avatar_engine.core import stats
from avatar_engine.core.data import Array, Data, digest
from avatar_engine.core.playbook import Contrast
from avatar_engine.core.queries import same_query
from avatar_engine.core.trajectory import Case, Trajectory, success_bar
from avatar_engine.models.prompts import render
from avatar_engine.optimizer.advisor import Advisor
from avatar_engine.store import trajectories
from avatar_engine.store.reader import Store

Untested = Literal["untested suggestion"]
"""The status of a rule that no agent has been run with."""

_LEAST_TASKS = 6
_MAX_FINDINGS = 5
_MIN_TASKS = 3
_MAX_CORRELATION = 0.7  # a correlation
_MAX_FAULTS = 5
_LAYOUTS = ((6, 400), (4, 200), (2, 100), (1, 60))
"""Trajectories on each side, and the characters of each of their parts."""


class Row(NamedTuple):
    """A scored trajectory, its id in the store, and the task that it was an attempt at."""

    id: int
    task: str
    case: Case


class Checked(Data, frozen=True):
    """A finding, with its evidence: `found` on the first half, `checked` and `gap` on the second.

    `same_task` is the gap between attempts at one task, over the `same_tasks` of both halves that
    have both sides. `positive` and `negative` are trajectories to look at.
    """

    text: str
    status: Untested = "untested suggestion"
    found: Contrast
    checked: Contrast | None = None
    gap: stats.Difference | None = None
    same_task: stats.Difference | None = None
    same_tasks: int = 0
    positive: int
    negative: int


class Fault(Data, frozen=True):
    """It is wrong on its face, and was seen in so many `misses`, such as the `example`."""

    text: str
    status: Untested = "untested suggestion"
    misses: int
    example: int


class Diagnosis(Data, frozen=True):
    """`findings` held on the second half, and the `unconfirmed` ones did not.

    `opinion` and `suggestions` are a model's, if one was asked. They are not checked. All of it
    is read from the trajectories, and none of it was tried on the agent, as `status` says.
    """

    status: Untested = "untested suggestion"
    runs: tuple[str, ...] = ()
    trajectories: int
    tasks: int
    successes: int
    findings: tuple[Checked, ...]
    unconfirmed: tuple[Checked, ...]
    faults: tuple[Fault, ...]
    opinion: str | None = None
    suggestions: tuple[str, ...] = ()


class _Half:
    """The rows of half of the tasks, and their findings."""

    def __init__(self, rows: Sequence[Row], tools: Sequence[str], bar: float) -> None:
        self.rows, cases = rows, [row.case for row in rows]
        self.scores = np.array([trajectory.score for _, trajectory in cases], dtype=float)
        self.groups = np.unique([row.task for row in rows], return_inverse=True)[1]
        self.findings = Findings(cases, dict.fromkeys(tools, ""), habits_of=_habits, bar=bar)

    def sides(self, finding: Finding) -> tuple[Array, Array]:
        assert finding.claim is not None
        return self.findings.sides(finding.claim)

    def usable_sides(self, finding: Finding) -> tuple[Array, Array] | None:
        """The sides, unless either has too few tasks to say anything."""
        sides = self.sides(finding)
        return sides if all(len(set(self.groups[s])) >= _MIN_TASKS for s in sides) else None


def stored_rows(store: Store, run_ids: Sequence[str], where: str | None = None) -> list[Row]:
    """A log can repeat a run word for word, which is no further evidence and is left out."""
    imports = {row["run_id"] for row in store.query("SELECT run_id FROM runs WHERE job = 'import'")}
    found, distinct = trajectories.scored(store, run_ids, where), {}
    sizes = Counter(stored.example.group for stored in found)
    for stored in found:
        example, trajectory = stored.case
        task = example.group or same_query(example.query)
        if stored.run_id in imports and example.group is None:
            task = example.id
        elif stored.run_id in imports and sizes[example.group] == 1:
            task = same_query(example.query)  # some frameworks give every request a session
        calls = [(s.tool, s.arguments, s.raw, s.observation, s.error) for s in trajectory.steps]
        words = trajectory.query, trajectory.dialogue, trajectory.reply
        key = repr((task, words, calls, trajectory.ids, trajectory.score))
        distinct[key] = Row(stored.id, task, stored.case)
    return list(distinct.values())


def why_impossible(rows: Sequence[Row], source: str) -> str | None:
    """Why these rows allow no diagnosis, if so."""
    if (tasks := len({row.task for row in rows})) < _LEAST_TASKS:
        return (
            f"a diagnosis needs scored trajectories of at least {_LEAST_TASKS} tasks, and there "
            f"are {tasks} in {source}. Test queries and those with no reward do not count."
        )
    if len(scores := {row.case[1].score for row in rows}) == 1:
        return f"every score is {scores.pop():g}, so there is nothing to contrast."
    return None


def diagnose(rows: Sequence[Row], advisor: Advisor | None = None, seed: int = 0) -> Diagnosis:
    """What separates the successes among these rows from the failures."""
    tasks = sorted({row.task for row in rows}, key=lambda task: digest([str(seed), task]))
    early = set(tasks[::2])
    bar = success_bar(row.case[1].score for row in rows)
    tools = sorted({step.tool for row in rows for step in row.case[1].steps} - {""})
    first, second = (
        _Half([row for row in rows if (row.task in early) == side], tools, bar)
        for side in (True, False)
    )
    checked = _validate(_strongest(first), first, second)
    missed = [row for row in rows if not row.case[1].succeeded(bar)]
    faults = sorted(
        recurring_faults([row.case for row in missed], tools, bar), key=lambda f: -len(f.cases)
    )
    result = Diagnosis(
        trajectories=len(rows),
        tasks=len(tasks),
        successes=len(rows) - len(missed),
        findings=tuple(each for each in checked if each.gap and each.gap.significant),
        unconfirmed=tuple(each for each in checked if not (each.gap and each.gap.significant)),
        faults=tuple(
            Fault(
                text=f"{advice[0].upper()}{advice[1:]}.",
                misses=len(seen),
                example=missed[seen[0]].id,
            )
            for advice, seen in faults[:_MAX_FAULTS]
        ),
    )
    if advisor is None:
        return result
    advice = advisor(0, _prompts(rows, result, bar, seed))
    opinion = {"opinion": advice.problem or advice.diagnosis, "suggestions": tuple(advice.add)}
    return result.model_copy(update=opinion)


def _habits(trajectory: Trajectory, tools: Sequence[str]) -> set[Habit]:
    """Also what a rule could hardly ask for, but a reader would want to know."""
    found = habits(trajectory, tools)
    for most in (n for n in (2, 4, 8, 16, 32) if 0 < len(trajectory.steps) <= n):
        found.add(Habit(f"need at most {most} calls", f"make more than {most} calls", ANY_TOOL))
    if any(step.error for step in trajectory.steps):
        found.add(Habit(None, "avoid calls that fail", ANY_TOOL))
    return found


def _strongest(half: _Half) -> list[Finding]:
    """Those that the most tasks speak for, and no two that divide the trajectories alike."""
    ranked = []
    for finding in half.findings.claims():
        if sides := half.usable_sides(finding):
            pulls = stats.group_contrasts(half.scores, *sides, half.groups)
            z = pulls.sum() / np.linalg.norm(pulls)
            narrow = bool(finding.claim and finding.claim.word)
            ranked.append((narrow, -round(z, 6), -finding.strength, finding.rule.text, finding))
    chosen: list[tuple[Finding, Array]] = []
    for *_, finding in sorted(ranked, key=lambda entry: entry[:4]):
        kept, broken = half.sides(finding)
        split = kept.astype(float) - broken
        if all(abs(np.corrcoef(split, other)[0, 1]) < _MAX_CORRELATION for _, other in chosen):
            chosen.append((finding, split))
        if len(chosen) == _MAX_FINDINGS:
            break
    return [finding for finding, _ in chosen]


def _validate(findings: Sequence[Finding], first: _Half, second: _Half) -> list[Checked]:
    """Test the first half's findings on the second, with Holm's correction."""
    later = [second.usable_sides(finding) for finding in findings]
    gaps = iter(stats.holm([stats.grouped(second.scores, *s, second.groups) for s in later if s]))
    checked = []
    for finding, sides in zip(findings, later, strict=True):
        kept, broken = first.sides(finding)
        pairs = [pair for half in (first, second) for pair in _within_tasks(half, finding)]
        checked.append(
            Checked(
                text=finding.rule.text,
                found=first.findings.contrast(kept, broken),
                checked=second.findings.contrast(*sides) if sides else None,
                gap=next(gaps) if sides else None,
                same_task=stats.paired([a for a, _ in pairs], [b for _, b in pairs])
                if len(pairs) >= _MIN_TASKS
                else None,
                same_tasks=len(pairs),
                positive=first.rows[int(np.argmax(np.where(kept, first.scores, -1)))].id,
                negative=first.rows[int(np.argmin(np.where(broken, first.scores, 2)))].id,
            )
        )
    return checked


def _within_tasks(half: _Half, finding: Finding) -> Iterator[tuple[float, float]]:
    kept, broken = half.sides(finding)
    for group in sorted(set(half.groups[kept]) & set(half.groups[broken])):
        own = half.groups == group
        yield half.scores[own & kept].mean(), half.scores[own & broken].mean()


def _prompts(rows: Sequence[Row], result: Diagnosis, bar: float, seed: int) -> Iterator[str]:
    """Tasks with both a success and a failure come first, as they show the most."""
    ends = Counter(task for task, _ in {(row.task, row.case[1].succeeded(bar)) for row in rows})
    rows = sorted(rows, key=lambda row: (-ends[row.task], digest([str(seed), row.task])))
    good, bad = (
        [*{row.task: row.case for row in rows if row.case[1].succeeded(bar) == side}.values()]
        for side in (True, False)
    )
    for count, max_chars in _LAYOUTS:
        yield render(
            __file__,
            "diagnose",
            result=result,
            sides={"Successes": good[:count], "Failures": bad[:count]},
            as_json=lambda value: json.dumps(value, ensure_ascii=False),
            max_chars=max_chars,
        )
