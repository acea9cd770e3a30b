"""Runs, playbooks, benchmarks, answers and query results, laid out for a terminal."""

import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import RenderableType
from rich.table import Column, Table

from avatar_engine.core.policy import Policy, strongest
from avatar_engine.core.record import RunRecord
from avatar_engine.core.stats import Difference
from avatar_engine.core.trajectory import Step
from avatar_engine.optimizer.bench import Bench
from avatar_engine.report.terminal import epoch_line, percent, plain

View = Iterator[RenderableType]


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
        line = f"{row['run_id']}  {row['status']}"
        if row["test_after"] is not None:
            before, after = percent(row["test_before"]), percent(row["test_after"])
            line += f"  test {row['metric']} {before} → {after}" + " (synthetic)" * row["synthetic"]
        yield plain(f"{line}  {row['folder']}")


def playbook(policy: Policy, most: int | None = None) -> View:
    """With `most`, only the rules that fixed the most misses."""
    weights = {signal.id: signal.weight for signal in policy.program}
    rules = list(policy.playbook)
    title = f"Policy {policy.id}: {len(rules)} rule{'s' * (len(rules) != 1)}"
    if most is not None and len(rules) > most:
        rules, title = strongest(rules, most), f"{title}, of which these {most} fixed the most"
    yield plain(title, "bold")
    yield table(
        ["rule", "weight", "evidence on train"],
        ((r.text, f"{weights[r.id]:+.2f}", r.evidence or "from the baseline") for r in rules),
        right=[1],
    )


def run(record: RunRecord, policy: Policy | None) -> View:
    task = record.task
    yield plain(f"Run {record.id} on {task.name}: {record.status}", "bold")
    yield plain(f"Folder {record.folder}\nStore {record.store}\n")
    if record.baselines:
        scores = ", ".join(f"{name} {percent(x)}" for name, x in record.baselines.items())
        yield plain(f"Validation {task.metric} of the baselines: {scores}")
    yield from map(epoch_line, record.comparisons)
    if policy is not None:
        yield ""
        yield from playbook(policy)
    yield from outcome(record)


def outcome(record: RunRecord) -> View:
    task, test = record.task, record.test
    yield ""
    if record.stopped_because:
        epochs = f"{record.epochs} epoch{'s' * (record.epochs != 1)}"
        yield plain(f"Stopped after {epochs}: {record.stopped_because}.")
    if test is None:
        if record.status == "finished":
            yield plain("The task has no test split, so this run claims no gain.", "bold")
        return
    kind = "synthetic queries" if task.synthetic else "queries"
    before, after = percent(test.before[task.metric]), percent(test.after[task.metric])
    yield plain(
        f"Test {task.metric} on {task.examples['test']:,} {kind}: "
        f"{before} ({record.baseline}) → {after}",
        "bold",
    )
    verdict = "significant" if test.gain.significant else "not significant"
    yield plain(f"Change {_interval(test.gain)}, the 95% paired interval: {verdict}.")
    if test.without_priors is not None:
        yield plain(f"The best policy that used no priors: {percent(test.without_priors)}.")


def next_steps(folder: str, task: str, query: str, store: Path | None) -> View:
    sql = "SELECT epoch, accepted, val_after, fixes, breaks FROM comparisons"
    where = f" --store {shlex.quote(str(store))}" if store else ""
    yield plain("\nNext:", "bold")
    yield plain(f"  avatar ask {shlex.quote(folder)} {shlex.quote(query)} --explain")
    yield plain(f"  avatar bench {shlex.quote(task)} {shlex.quote(folder)}")
    yield plain(f"  avatar show {shlex.quote(folder)}")
    yield plain(f'  avatar query "{sql}"{where}')


def bench(result: Bench) -> View:
    kind = "synthetic queries" if result.synthetic else "queries"
    metrics = list(result.systems[0].metrics)
    numbers = range(1, len(metrics) + 1)
    yield plain(f"{result.task}: {result.queries:,} {kind} of the {result.split} split", "bold")
    yield table(
        ["", *metrics],
        ([x.name, *(percent(x.metrics[metric]) for metric in metrics)] for x in result.systems),
        numbers,
    )
    compared = [system for system in result.systems if system.gains]
    runs = [system for system in compared if not system.baseline]
    if compared := runs or compared:
        yield plain(f"\nChange from {result.reference}, the best baseline on validation", "bold")
        for pair in (compared[n : n + 2] for n in range(0, len(compared), 2)):
            yield table(
                ["", *(system.name for system in pair)],
                ([m, *(_interval(x.gains[m], star=True) for x in pair)] for m in metrics),
            )
        yield plain("95% paired intervals; * marks a significant change.", "dim")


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
        f"Query: {row['query']}\nAnswer: {row['answer']}\nRanked: {', '.join(row['ids'][:5])}"
        f"\nRight: {', '.join(row['answer_ids'][:5])} (best rank {row['rank']})\n"
    )
    if row["feedback"]:
        yield plain(f"Feedback: {row['feedback']}\n")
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


def _interval(gain: Difference, star: bool = False) -> str:
    mark = " *" if star and gain.significant else ""
    return f"{100 * gain.mean:+.1f} [{100 * gain.low:+.1f}, {100 * gain.high:+.1f}]{mark}"
