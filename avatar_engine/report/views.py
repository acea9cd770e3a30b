"""Runs, playbooks, answers and query results, laid out for a terminal."""

import json
import shlex
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import RenderableType
from rich.table import Column, Table

from avatar_engine.agents.components import DEMOS, SHOTS, TOOL_NOTES
from avatar_engine.core.playbook import strongest
from avatar_engine.core.policy import ADAPTER, Policy
from avatar_engine.core.record import WATCHING, RunRecord
from avatar_engine.core.stats import Difference
from avatar_engine.core.tokens import shorten
from avatar_engine.core.trajectory import Step
from avatar_engine.models.probes import Check
from avatar_engine.report import summary
from avatar_engine.report.terminal import epoch_line, percent, plain, stage_lines
from avatar_engine.retrieval.components import PROGRAM, advice_in
from avatar_engine.retrieval.signals import Code
from avatar_engine.supervisor.triggers import SUPERVISOR

View = Iterator[RenderableType]

_LIMIT_OPTIONS = {"call": "calls", "token": "tokens", "cost": "cost", "time": "time"}


def table(
    headers: Sequence[str], rows: Iterable[Iterable[object]], right: Iterable[int] = ()
) -> Table:
    numeric = set(right)
    columns = (
        Column(plain(name), justify="right" if n in numeric else "left", overflow="fold")
        for n, name in enumerate(headers)
    )
    made = Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
    )
    for row in rows:
        made.add_row(*(plain("" if cell is None else cell) for cell in row))
    return made


def rows(found: Sequence[Mapping[str, Any]]) -> View:
    if found:
        numbers = (n for n, value in enumerate(found[0].values()) if isinstance(value, int | float))
        cells = (
            [round(v, 4) if isinstance(v, float) else v for v in row.values()] for row in found
        )
        yield table(list(found[0]), cells, numbers)
    else:
        yield plain("No rows.")


def runs(found: Sequence[Mapping[str, Any]]) -> View:
    for row in found:
        line = f"{row['run_id']}  {row['job']}  {row['status']}"
        if row["test_after"] is not None:
            before, after = percent(row["test_before"]), percent(row["test_after"])
            line += f"  test {row['metric']} {before} → {after}" + " (synthetic)" * row["synthetic"]
        yield plain(f"{line}  {row['folder']}")


def playbook(policy: Policy, most: int | None = None) -> View:
    """With `most`, only the rules that fixed the most misses."""
    weights = {signal.id: signal.weight for signal in policy[PROGRAM]}
    rules = list(policy.playbook)
    title = f"Policy {policy.id}: {len(rules)} rule{'s' * (len(rules) != 1)}"
    if most is not None and len(rules) > most:
        rules, title = strongest(rules, most), f"{title}, of which these {most} fixed the most"
    if adapter := policy[ADAPTER]:
        title += f", and the adapter {adapter.id} on {adapter.base}"
    yield plain(title, "bold")
    if signals := [rule for rule in rules if rule.id in weights]:
        yield table(
            ["rule", "weight", "evidence on train"],
            ((r.text, f"{weights[r.id]:+.2f}", r.evidence or "from the baseline") for r in signals),
            right=[1],
        )
    if policy.instructions and most is None:
        yield plain(policy.instructions)
    yield from (plain(f"- {rule}") for rule in advice_in(policy))
    yield from (plain(f"Tool {note.name}: {note.description}") for note in policy[TOOL_NOTES])
    if thresholds := policy[SUPERVISOR]:
        yield plain(f"Supervised: {', '.join(f'{k} {v:,}' for k, v in thresholds)}.")
    if policy[DEMOS]:
        yield plain(f"Each query sees the {policy[SHOTS]} nearest of {len(policy[DEMOS])} demos.")
    for signal in policy[PROGRAM] if most is None else ():
        if isinstance(signal.recipe, Code):
            yield plain(f"\n{signal.recipe.source}")


def run(record: RunRecord, policy: Policy | None) -> View:
    task = record.task
    yield plain(f"Run {record.id} on {task.name}: {record.status}", "bold")
    places = {"Folder": record.folder, "Store": record.store, "From the run": record.parent}
    yield plain("".join(f"{name} {place}\n" for name, place in places.items() if place))
    if record.baselines:
        scores = ", ".join(f"{name} {percent(x)}" for name, x in record.baselines.items())
        yield plain(f"Validation {task.metric} of the baselines: {scores}")
    stages = {f"{stage.epoch}.{stage.name}": stage for stage in record.stages}
    for comparison in record.comparisons:
        yield from stage_lines(stages.pop(comparison.id)) if comparison.id in stages else ()
        yield epoch_line(comparison)
        said = [comparison.diagnosis] * (comparison.origin == "model") + [*comparison.notes]
        yield from (plain(f"    {shorten(' '.join(x.split()), 400)}", "dim") for x in said if x)
    yield from (line for stage in stages.values() for line in stage_lines(stage))
    if policy is not None:
        yield ""
        yield from playbook(policy)
    yield from outcome(record)


def outcome(record: RunRecord) -> View:
    task, test = record.task, record.test
    yield ""
    if record.spent:
        roles = ", ".join(f"{role} {used['calls']:,}" for role, used in record.spent.items())
        yield plain(f"Spent {record.total}{f' (calls: {roles})' * (len(record.spent) > 1)}.")
    if record.status == "waiting":
        yield plain(f"Waiting: {record.stopped_because}", "bold")
    elif record.stopped_because and record.job in ("distill", "rl"):
        if not record.stopped_because.startswith("the last epoch"):
            yield plain(f"Stopped: {record.stopped_because}.")
    elif record.stopped_because:
        epochs = f"{record.epochs} epoch{'s' * (record.epochs != 1)}"
        yield plain(f"Stopped after {epochs}: {record.stopped_because}.")
    yield from map(plain, summary.failures(record.failures))
    if said := summary.selection(record):
        yield plain(said, "bold")
    if test is None:
        if record.status == "finished" and record.job not in WATCHING:
            why = (
                "The test was not run"
                if task.examples["test"]
                else "The task has no test split with answers"
            )
            yield plain(f"{why}, so this run claims no gain.", "bold")
        return
    kind = "synthetic queries" if task.synthetic else "queries"
    before, after = percent(test.before[task.metric]), percent(test.after[task.metric])
    yield plain(
        f"Test {task.metric} on {record.tested:,} {kind}: {before} ({record.baseline}) → {after}",
        "bold",
    )
    verdict = "significant" if test.gain.significant else "not significant"
    yield plain(f"Change {interval(test.gain)}, the 95% paired interval: {verdict}.")
    yield from map(plain, summary.test_notes(record))


def next_steps(record: RunRecord, folder: str, task: str, store: Path | None) -> View:
    if (page := Path(folder, "report.html")).is_file():
        yield plain(f"Report: {page}")
    bundle, folder = shlex.quote(f"{Path(folder).name}-bundle"), shlex.quote(folder)
    yield plain("\nNext:", "bold")
    if record.status == "waiting":
        yield plain(f"  avatar resume {folder}")
        return
    for name, option in _LIMIT_OPTIONS.items():
        if f"the {name} limit" in (record.stopped_because or ""):
            yield plain(f"  avatar resume {folder} --max-{option} MORE  # a total for the run")
    sql = "SELECT epoch, accepted, val_after, reason FROM comparisons"
    where = f" --store {shlex.quote(str(store))}" if store else ""
    sample = record.task.sample
    asked = [shlex.quote(sample if len(sample) < 200 else "QUERY")] * bool(sample)
    asked += [f"--field {shlex.quote(f'{name}=TEXT')}" for name in record.task.inputs]
    yield plain(f"  avatar ask {folder} {' '.join(asked)} --explain")
    yield plain(f"  avatar bench {shlex.quote(task)} {folder}")
    if record.job == "distill":
        yield plain(f"  avatar rl {folder}")
    yield plain(f"  avatar show {folder}")
    yield plain(f'  avatar query "{sql}"{where}')
    yield plain(f"  avatar export {folder} {bundle}")


def check(found: Check) -> View:
    colour = {"ok": "green", "warning": "yellow", "failed": "red"}[found.status]
    yield plain(f"  {found.status:8}", colour) + plain(f"{found.name}: {found.found}", "default")
    if found.advice:
        yield plain(f"          {found.advice}")


def calls(steps: Iterable[Mapping[str, Any]], within: str = "") -> View:
    """An agent's steps, as rows of the store or as fields of `Step`."""
    margin = "   " * within.count(".")
    for number, step in enumerate(steps, 1):
        given = step["arguments"]
        given = json.dumps(
            json.loads(given) if isinstance(given, str) else given, ensure_ascii=False
        )
        if step["thought"]:
            yield plain(textwrap.indent(shorten(step["thought"], 600), margin), "dim")
        call = f"{step['tool']} {shorten(step['raw'] or given, 600)}"
        yield plain(f"{margin}{within}{number}. {call}", "bold")
        yield from calls(step["inner"], f"{within}{number}.")
        yield plain(textwrap.indent(shorten(step["observation"], 1200), f"{margin}   "))
        for act in step["interventions"]:
            did = act["action"] or f"failed ({shorten(act['note'], 200)})"
            removed = f", {-act['removed']:+,} tokens" * bool(act["removed"])
            yield plain(f"{margin}   supervisor: {act['trigger']} → {did}{removed}", "dim")


def steps(parts: Sequence[Step], policy: Policy) -> View:
    def because(part: Step) -> str:
        """A route's line is followed by the rules that chose it."""
        texts = (r.text for r in policy.playbook if r.id in part.rules and r.text != part.thought)
        return "\n  · ".join([part.thought, *texts])

    if parts:
        cells = ((f"{part.contribution or 0:+.2f}", because(part)) for part in parts)
        yield table(["score", "because"], cells, right=[0])
    else:
        yield plain("No signal gave this node anything; ties go to the lowest id.")


def trajectory(row: Mapping[str, Any]) -> View:
    yield plain(f"Trajectory {row['trajectory_id']}: {row['status']}, score {row['score']}", "bold")
    yield plain(
        f"Run {row['run_id']}, policy {row['policy_id']}, "
        f"{row['split']} example {row['example_id']}\n\n"
        f"Query: {row['query']}\nAnswer: {row['answer']}"
    )
    if row["ids"]:
        yield plain(f"Ranked: {', '.join(row['ids'][:5])}")
    if row["expected_ids"]:
        yield plain(
            f"Right: {', '.join(row['expected_ids'][:5])} (best rank {row['rank'] or 'none'})"
        )
    for column in ("expected", "feedback", "error", "pattern", "operation", "parent_id"):
        if row[column]:
            yield plain(f"{column.capitalize().replace('_', ' ')}: {row[column]}")
    yield ""
    if all(step["contribution"] is None for step in row["steps"]):
        yield from calls(row["steps"])
        yield plain(row["reply"] or "")
        return
    yield table(
        ["score", "tool", "because", "saw"],
        (
            (
                f"{step['contribution'] or 0:+.2f}",
                step["tool"],
                step["thought"],
                step["observation"],
            )
            for step in row["steps"]
        ),
        right=[0],
    )


def interval(gain: Difference, star: bool = False) -> str:
    mark = " *" if star and gain.significant else ""
    return f"{100 * gain.mean:+.1f} [{100 * gain.low:+.1f}, {100 * gain.high:+.1f}]{mark}"
