"""A run as one HTML page that needs nothing else: its charts, its policy, and a sample of its
trajectories."""

import base64
import hashlib
import json
import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import jinja2

from avatar_engine.agents import texts
from avatar_engine.agents.components import DEMOS, SHOTS, TOOL_NOTES
from avatar_engine.core.data import encodable
from avatar_engine.core.playbook import strongest
from avatar_engine.core.policy import ADAPTER, SOURCES, TEXTS, Component, Policy
from avatar_engine.core.record import RunRecord
from avatar_engine.core.tokens import shorten
from avatar_engine.core.trajectory import success_bar
from avatar_engine.report import standings, views
from avatar_engine.report.suggestions import untested_suggestions
from avatar_engine.report.terminal import change, percent
from avatar_engine.report.thumbnails import Thumbnails
from avatar_engine.retrieval.components import PROGRAM
from avatar_engine.retrieval.knowledge.nodes import Nodes
from avatar_engine.store import trajectories
from avatar_engine.store.reader import Store
from avatar_engine.store.trajectories import StoredTrajectory
from avatar_engine.supervisor.triggers import SUPERVISOR

log = logging.getLogger(__name__)

_TEMPLATES = Path(__file__).with_name("templates")
_CASES, _STEPS, _CHARACTERS = 400, 16, 500
_SHOWN: list[Component[Any]] = [PROGRAM, TOOL_NOTES, DEMOS, SHOTS, ADAPTER, SUPERVISOR]
_CURVES = {"loss": "Loss", "reward": "Reward", "calls": "Calls per query"}
_STAGES = {"distill": "fine-tuning", "rl": "RL"}


# Where things go in the line charts. The template draws them as SVG.
WIDTH, HEIGHT = 480, 250
LEFT, RIGHT, TOP, BOTTOM = 44, 466, 12, 212
_FRAME = {"WIDTH": WIDTH, "HEIGHT": HEIGHT, "LEFT": LEFT, "RIGHT": RIGHT, "BOTTOM": BOTTOM}
_LABEL_HEIGHT = 14
_MOST_POINTS = 200


class Point(NamedTuple):
    """One of the kind "kept" or "plain" is on the line. `note` shows on hovering."""

    x: float
    y: float
    kind: str = "plain"
    note: str = ""


class Tick(NamedTuple):
    at: float
    label: str


@dataclass(frozen=True)
class Chart:
    """In the picture's coordinates. `levels` are horizontal lines, and `labels` name them."""

    title: str
    across: str
    points: list[Point]
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    levels: list[float]
    labels: list[Tick]

    @property
    def line(self) -> str:
        return " ".join(f"{p.x},{p.y}" for p in self.points if p.kind != "refused")


def chart(
    title: str, across: str, points: Sequence[Point], levels: Mapping[str, float] | None = None
) -> Chart:
    levels = dict(sorted((levels or {}).items(), key=lambda level: level[1]))
    xs = _ticks([point.x for point in points], least_step=1)
    ys = _ticks([0, *(point.y for point in points), *levels.values()])

    def x(value: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (value - xs[0]) / (xs[-1] - xs[0]), 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - ys[0]) / (ys[-1] - ys[0]), 1)

    return Chart(
        title,
        across,
        [point._replace(x=x(point.x), y=y(point.y)) for point in points],
        [Tick(x(value), f"{value:g}") for value in xs],
        [Tick(y(value), f"{value:g}") for value in ys],
        [y(value) for value in levels.values()],
        _spread([Tick(y(value), f"{name} {value:.1f}") for name, value in levels.items()]),
    )


def smoothed(values: Sequence[float]) -> list[Point]:
    """Means over runs of steps, so that a long training does not make a heavy page."""
    size = math.ceil(len(values) / _MOST_POINTS)
    return [Point(n + 1, fmean(values[n : n + size])) for n in range(0, len(values), size)]


def _ticks(values: Sequence[float], least_step: float = 0) -> list[float]:
    low, span = min(values), (max(values) - min(values)) or 1
    unit = 10.0 ** math.floor(math.log10(span / 5))
    step = max(least_step, next(unit * m for m in (1, 2, 5, 10) if unit * m * 5 >= span - 1e-9))
    ends = math.floor(low / step + 1e-9), math.ceil((low + span) / step - 1e-9)
    return [round(n * step, 9) for n in range(ends[0], ends[1] + 1)]


def _spread(labels: Sequence[Tick]) -> list[Tick]:
    """From the lowest up. Labels that would overlap share a line."""
    placed: list[Tick] = []
    for at, label in labels:
        if placed and placed[-1].at - at < _LABEL_HEIGHT:
            label = f"{placed.pop().label}, {label}"
        placed.append(Tick(at, label))
    return placed


def render(
    record: RunRecord,
    policy: Policy,
    store: Store | None,
    log: Iterable[Mapping[str, Any]],
    nodes: Nodes | None,
) -> str:
    """Without the `store`, it has no trajectories. `log` has the steps of training, and `nodes`
    the images of answers."""
    script = (_TEMPLATES / "page.js").read_text(encoding="utf-8")
    added = {rule.id: c.epoch for c in record.comparisons if c.verdict.accepted for rule in c.added}
    built_in, others = views.split_components(policy)
    page = _template().render(
        run=record,
        policy=policy,
        components={component.name: built_in[component] for component in _SHOWN},
        other_components=others,
        texts=policy[TEXTS] if policy[SOURCES] else {},
        diff=[*texts.diff(texts.originals_of(policy), policy[TEXTS])] if policy[SOURCES] else [],
        rules=strongest(policy.playbook, len(policy.playbook)),
        weights={signal.id: signal.weight for signal in built_in[PROGRAM]},
        added=added,
        curve=_learning(record),
        training=list(_training(log)),
        costs=store.query("cost", [record.id]) if store else [],
        browser=_browser(store, record, Thumbnails(nodes)) if store else None,
        suggestions=untested_suggestions(record, store),
        frame=_FRAME,
        style=(_TEMPLATES / "page.css").read_text(encoding="utf-8"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return encodable(page)


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": percent, "shorten": shorten, "change": change}
    environment.filters |= {"number": "{:,.0f}".format, "signed": lambda x: f"{100 * x:+.1f}"}
    environment.globals |= {"strongest": strongest, "views": views, "standings": standings}
    return environment.get_template("page.html")


def _learning(record: RunRecord) -> Chart | None:
    """A proposal that was dropped early has no score on the whole split, and so no point."""
    if record.baseline is None:
        return None
    points = [Point(0, 100 * record.baselines[record.baseline], "kept", record.baseline)]
    whole = max((c.verdict.examples for c in record.comparisons), default=0)
    for number, c in enumerate(record.comparisons, 1):
        if c.verdict.examples == whole > 0:
            note = f"Epoch {c.epoch}: {change(c)}, {percent(c.verdict.after)} ({c.verdict.reason})"
            kind = "kept" if c.verdict.accepted else "refused"
            points.append(Point(number, 100 * c.verdict.after, kind, note))
    points.append(Point(len(record.comparisons), 100 * (record.val or 0)))
    levels = {name: 100 * score for name, score in record.baselines.items()}
    return chart(f"Validation {record.task.metric}", "proposals", points, levels)


def _training(log: Iterable[Mapping[str, Any]]) -> Iterator[Chart]:
    """A resumed stage repeats its last few steps, and the later ones count."""
    stages = defaultdict[str, list[Mapping[str, Any]]](list)
    for step in {(s["epoch"], s["stage"], s["step"]): s for s in log}.values():
        stages[step["stage"]].append(step)
    for stage, steps in stages.items():
        for name in ("loss",) if stage == "distill" else ("reward", "calls"):
            if values := [step[name] for step in steps if name in step]:
                title = f"{_CURVES[name]} in {_STAGES[stage]}"
                yield chart(title, "steps", smoothed(values))


# Each split and outcome gets an equal share of the sample, so that rare ones are all there.
_SAMPLE = """
WITH own AS (
    SELECT *, coalesce(policy_id = $2::VARCHAR, false) AS is_first,
           trajectory_id + if(policy_id = $3, 2e15, if(is_first, 1e15, 0))::BIGINT AS standing
    FROM trajectories WHERE run_id = $1 AND operation IS NULL
), cases AS (
    SELECT split, example_id, arg_max(trajectory_id, standing) AS last,
           arg_max(trajectory_id, standing) FILTER (score >= $5) AS positive,
           arg_max(trajectory_id, standing) FILTER (score < $5) AS negative,
           max(score) FILTER (is_first) AS before, arg_max(score, standing) AS after,
           CASE WHEN after IS NULL THEN 'unscored' WHEN after > before THEN 'fixed'
                WHEN after < before THEN 'broken'
                WHEN $2 IS NULL AND positive IS NOT NULL AND negative IS NOT NULL THEN 'mixed'
                WHEN after >= $5 THEN 'right' ELSE 'missed' END AS outcome
    FROM own GROUP BY split, example_id
)
SELECT split, outcome, last, positive, negative,
       count(*) OVER (PARTITION BY split, outcome) AS alike
FROM cases
ORDER BY row_number() OVER (PARTITION BY split, outcome ORDER BY hash(example_id)), split, outcome
LIMIT $4
"""
_FIRST = "SELECT policy_id FROM policies WHERE run_id = ? AND origin = ?"
_RANGE = "SELECT min(score), max(score) FROM trajectories WHERE run_id = ? AND operation IS NULL"


def _browser(store: Store, record: RunRecord, thumbnails: Thumbnails) -> dict[str, Any] | None:
    """A sample of the run's queries, each with a trajectory that succeeded and one that failed."""
    baselines = store.query(_FIRST, [record.id, record.baseline])
    first = baselines[0]["policy_id"] if baselines else None
    bar = success_bar(store.query(_RANGE, [record.id])[0].values())
    cases = store.query(_SAMPLE, [record.id, first, record.policy_id, _CASES, bar])
    ids = {case[side] for case in cases for side in ("last", "positive", "negative")} - {None}
    found = trajectories.read(store.path, sorted(ids), 4 * _CHARACTERS)
    names = {first: record.baseline, record.policy_id: "the final policy" if first else ""}
    sizes = {(case["split"], case["outcome"]): case.pop("alike") for case in cases}
    ranked = [] if record.task.on_answers else [each.trajectory for each in found]
    nodes = {each.ids[0]: each.answer for each in ranked if each.ids}  # the only names stored
    shown = {each.id: _trajectory(each, names, nodes) | thumbnails.of(*each.case) for each in found}
    counts = [[*key, size] for key, size in sizes.items()]
    if thumbnails.problem:
        log.warning("The report lacks some thumbnails: %s", thumbnails.problem)
    data = {"cases": cases, "trajectories": shown, "counts": counts, "images": thumbnails.urls}
    return data if cases else None


def _trajectory(
    stored: StoredTrajectory, names: Mapping[str | None, str | None], nodes: Mapping[str, str]
) -> dict[str, Any]:
    example, trajectory = stored.case
    steps = [
        {
            "thought": shorten(words, _CHARACTERS),
            "tool": step.tool,
            "arguments": shorten(step.raw or json.dumps(step.arguments, ensure_ascii=False), 200),
            "observation": shorten(step.observation, _CHARACTERS),
            "failed": bool(step.error),
        }
        if step.contribution is None
        else {"thought": shorten(step.thought, _CHARACTERS), "part": round(step.contribution, 2)}
        for step, words in zip(trajectory.steps[:_STEPS], trajectory.dialogue, strict=False)
    ]
    ranked = f" (ranked {stored.rank:,})" if stored.rank else ""
    right = example.answer or ", ".join(nodes.get(n, n) for n in example.answer_ids[:5]) + ranked
    named = names.get(stored.policy_id, f"a policy of epoch {stored.epoch}")
    return {
        "id": stored.id,
        "by": named or "",
        "query": shorten(example.prompt, 2 * _CHARACTERS),
        "answer": shorten(trajectory.answer, _CHARACTERS),
        "right": shorten(right, _CHARACTERS),
        "score": trajectory.score,
        "note": shorten(trajectory.error or trajectory.feedback or "", _CHARACTERS),
        "steps": steps,
        "more": max(0, len(trajectory.steps) - _STEPS),
    }
