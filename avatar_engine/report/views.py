"""Runs, policies, trajectories and query results, laid out for a terminal, and the notes on a
run's figures that the HTML page shows too."""

import json
import shlex
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import RenderableType
from rich.table import Column, Table

from avatar_engine.agents import texts
from avatar_engine.agents.components import DEMOS, DEMOS_AS_TURNS, SHOTS, TOOL_NOTES
from avatar_engine.core.messages import Message
from avatar_engine.core.playbook import strongest
from avatar_engine.core.policy import (
    ADAPTER,
    INSTRUCTIONS,
    PLAYBOOK,
    SOURCES,
    TEXTS,
    Component,
    Policy,
)
from avatar_engine.core.record import WATCHING, Failures, RunRecord, Trial
from avatar_engine.core.stats import Difference
from avatar_engine.core.tokens import shorten
from avatar_engine.core.trajectory import Step, Trajectory, dialogue_of, exchanges
from avatar_engine.models.probes import Check
from avatar_engine.report import standings
from avatar_engine.report.terminal import counted, epoch_line, percent, plain, stage_lines
from avatar_engine.retrieval.components import (
    ANSWER_TYPES,
    ANSWERED,
    CALIBRATION,
    LEXICON,
    PROGRAM,
    QUERY_MAP,
    SHORTLIST,
    SHORTLIST_SIZE,
    advice_in,
)
from avatar_engine.retrieval.signals import Code
from avatar_engine.supervisor.triggers import SUPERVISOR

if TYPE_CHECKING:  # the command line starts sooner without DuckDB
    from avatar_engine.store.trajectories import StoredTrajectory

View = Iterator[RenderableType]

_BUILT_IN: list[Component[Any]] = [
    PLAYBOOK,
    LEXICON,
    ANSWER_TYPES,
    QUERY_MAP,
    CALIBRATION,
    INSTRUCTIONS,
    ADAPTER,
    SUPERVISOR,
    PROGRAM,
    ANSWERED,
    SHORTLIST,
    SHORTLIST_SIZE,
    TOOL_NOTES,
    DEMOS,
    DEMOS_AS_TURNS,
    SHOTS,
]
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
        cells = ([*map(_cell, row.values())] for row in found)
        yield table(list(found[0]), cells, numbers)
    else:
        yield plain("No rows.")


def _cell(value: Any) -> Any:
    if isinstance(value, bytes):
        return f"({len(value):,} bytes)"
    return round(value, 4) if isinstance(value, float) else value


def runs(found: Sequence[Mapping[str, Any]]) -> View:
    for row in found:
        line = f"{row['run_id']}  {row['job']}  {row['status']}"
        if row["test_after"] is not None:
            before, after = percent(row["test_before"]), percent(row["test_after"])
            line += f"  test {row['metric']} {before} → {after}"
            if row["synthetic"]:
                line += " (synthetic)"
        yield plain(f"{line}  {row['folder']}")


def split_components(policy: Policy) -> tuple[Policy, dict[str, str]]:
    """The part of a policy that is shown in ways of its own, and each other component as text."""
    known = {component.name for component in _BUILT_IN}
    known |= {TEXTS.name, SOURCES.name} if policy[SOURCES] else set()
    others = {name: policy[name] for name in policy if name not in known}
    return policy.but(**dict.fromkeys(others)), {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in others.items()
    }


def playbook(policy: Policy, most: int | None = None) -> View:
    """With `most`, only the rules that fixed the most misses, and the start of long values."""
    if policy[SOURCES]:
        yield from _texts(policy, whole=most is None)
        return
    policy_id, (policy, others) = policy.id, split_components(policy)
    weights = {signal.id: signal.weight for signal in policy[PROGRAM]}
    rules = list(policy.playbook)
    title = f"Policy {policy_id}"
    if rules or not others:
        title += f": {counted(len(rules), 'rule')}"
    if most is not None and len(rules) > most:
        rules, title = strongest(rules, most), f"{title}, of which these {most} fixed the most"
    yield _title(title, policy)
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
    if policy[DEMOS_AS_TURNS] and len(demos := policy[DEMOS]) <= policy[SHOTS]:
        yield plain(f"Each query sees {counted(len(demos), 'demo')} as earlier turns.")
        for demo in demos if most is None else ():
            calls = "".join(f" → {move.tool} {move.arguments}" for move in demo.steps)
            yield plain(f"  {shorten(f'{demo.query}{calls} → {demo.answer}', 400)}", "dim")
    elif policy[DEMOS]:
        yield plain(f"Each query sees the {policy[SHOTS]} nearest of {len(policy[DEMOS])} demos.")
    for name, value in others.items():
        yield plain(f"{name}: {value if most is None else shorten(value, 300)}")
    for signal in policy[PROGRAM] if most is None else ():
        if isinstance(signal.recipe, Code):
            yield plain(f"\n{signal.recipe.source}")


def _title(title: str, policy: Policy) -> RenderableType:
    if adapter := policy[ADAPTER]:
        title += f", and the adapter {adapter.id} on {adapter.base}"
    return plain(title, "bold")


def _texts(policy: Policy, whole: bool) -> View:
    yield _title(f"Policy {policy.id}: {counted(len(policy[TEXTS]), 'text')}", policy)
    if not whole:
        yield from diff(texts.originals_of(policy), policy[TEXTS])
    for name, text in policy[TEXTS].items() if whole else ():
        yield plain(f"\n{name}", "bold")
        yield plain(text)


def diff(before: Mapping[str, str], after: Mapping[str, str]) -> View:
    styles = {"+": "green", "-": "red", "@": "dim"}
    lines = [plain(line, styles.get(line[:1], "")) for line in texts.diff(before, after)]
    yield from lines or [plain("No text has changed.")]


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
        is_explained = comparison.origin in ("model", "contrast", "combined")
        notes = [comparison.diagnosis if is_explained else "", *comparison.notes]
        yield from (plain(f"    {shorten(' '.join(x.split()), 400)}", "dim") for x in notes if x)
        if comparison.verdict.accepted and comparison.trial:
            yield from _before_and_after(comparison.trial)
    yield from (line for stage in stages.values() for line in stage_lines(stage))
    if policy is not None:
        yield ""
        yield from playbook(policy)
    yield from outcome(record)


def _before_and_after(trial: Trial) -> View:
    if trial.query:
        yield plain(f"    For example: {' '.join(trial.query.split())}", "dim")
    for side, lines in (("before", trial.before), ("after", trial.after)):
        for place, line in enumerate(lines):
            yield plain(f"      {'' if place else side:6}  {line}", "dim")


def outcome(record: RunRecord) -> View:
    task, test = record.task, record.test
    yield ""
    if steps := standings.rows(record):
        name, *figures = standings.HEADINGS
        columns = (Column(heading, justify="right") for heading in figures)
        table = Table(name, *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for cells in steps:
            table.add_row(*map(plain, cells))
        yield from (table, "")
    if record.spent:
        roles = ", ".join(f"{role} {used['calls']:,}" for role, used in record.spent.items())
        by_role = f" (calls: {roles})" if len(record.spent) > 1 else ""
        yield plain(f"Spent {record.total}{by_role}.")
    if record.status == "waiting":
        yield plain(f"Waiting: {record.stopped_because}", "bold")
    elif record.stopped_because and record.job in ("distill", "rl"):
        if not record.stopped_because.startswith("the last epoch"):
            yield plain(f"Stopped: {record.stopped_because}.")
    elif record.stopped_because:
        epochs = counted(record.epochs, "epoch")
        yield plain(f"Stopped after {epochs}: {record.stopped_because}.")
    yield from map(plain, failure_notes(record.failures))
    if note := selection_note(record):
        yield plain(note, "bold")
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
    yield from map(plain, test_notes(record))


def next_steps(record: RunRecord, folder: str, task: str, store: Path | None) -> View:
    if (page := Path(folder, "report.html")).is_file():
        yield plain(f"Report: {page}")
    if has_texts := (file := Path(folder, "texts.json")).is_file():
        yield plain(f"Texts: {file}")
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
    asked = [shlex.quote(sample if len(sample) < 200 else "QUERY")] if sample else []
    if not asked and not record.task.inputs:
        asked.append("--image FILE")
    asked += [f"--field {shlex.quote(f'{name}=TEXT')}" for name in record.task.inputs]
    yield plain(f"  avatar ask {folder} {' '.join(asked)} --explain")
    yield plain(f"  avatar bench {shlex.quote(task)} {folder}")
    if record.job == "distill":
        yield plain(f"  avatar rl {folder}")
    yield plain(f"  avatar show {folder}{' --diff' if has_texts else ''}")
    yield plain(f'  avatar query "{sql}"{where}')
    yield plain(f"  avatar export {folder} {bundle}")


def check(found: Check) -> View:
    colour = {"ok": "green", "warning": "yellow", "failed": "red"}[found.status]
    yield plain(f"  {found.status:8}", colour) + plain(f"{found.name}: {found.found}", "default")
    if found.advice:
        yield plain(f"          {found.advice}")


def conversation(trajectory: Trajectory) -> View:
    """What followed the query: the words, the calls and their results, and the last reply."""
    yield from _calls(trajectory.messages)
    yield plain(trajectory.dialogue[-1] or trajectory.reply or "")


def _calls(messages: Sequence[Message], within: str = "") -> View:
    margin, dialogue = "   " * within.count("."), dialogue_of(messages)
    for number, exchange in enumerate(exchanges(messages), 1):
        step = exchange.as_step()
        if words := dialogue[number - 1]:
            yield plain(textwrap.indent(shorten(words, 600), margin), "dim")
        arguments = step.raw or json.dumps(step.arguments, ensure_ascii=False)
        yield plain(f"{margin}{within}{number}. {step.tool} {shorten(arguments, 600)}", "bold")
        if exchange.result:
            yield from _calls(exchange.result.inner, f"{within}{number}.")
        yield plain(textwrap.indent(shorten(step.observation, 1200), f"{margin}   "))
        for each in step.interventions:
            action = each.action or f"failed ({shorten(each.note, 200)})"
            removed = f", {-each.removed:+,} tokens" if each.removed else ""
            yield plain(f"{margin}   supervisor: {each.trigger} → {action}{removed}", "dim")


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


def stored_trajectory(stored: "StoredTrajectory") -> View:
    example, trajectory = stored.case
    yield plain(f"Trajectory {stored.id}: {trajectory.status}, score {trajectory.score}", "bold")
    yield plain(
        f"Run {stored.run_id}, policy {stored.policy_id}, {stored.split} example {example.id}\n\n"
        f"Query: {example.query}\nAnswer: {trajectory.answer}"
    )
    if trajectory.ids:
        yield plain(f"Ranked: {', '.join(trajectory.ids[:5])}")
    if example.answer_ids:
        right = ", ".join(example.answer_ids[:5])
        yield plain(f"Right: {right} (best rank {stored.rank or 'none'})")
    facts = {
        "Expected": example.answer,
        "Feedback": trajectory.feedback,
        "Error": trajectory.error,
        "Pattern": trajectory.pattern,
        "Operation": stored.operation,
        "Parent id": stored.parent_id,
    }
    yield from (plain(f"{name}: {value}") for name, value in facts.items() if value)
    yield ""
    if parts := trajectory.explanation:
        cells = ((f"{p.contribution:+.2f}", p.tool, p.reason, p.value) for p in parts)
        yield table(["score", "tool", "because", "saw"], cells, right=[0])
    for message in trajectory.messages:
        if message.role == "system":
            yield plain(f"System: {shorten(message.text, 600)}\n", "dim")
    if trajectory.messages or not parts:
        yield from conversation(trajectory)


def interval(gain: Difference, star: bool = False) -> str:
    mark = " *" if star and gain.significant else ""
    return f"{100 * gain.mean:+.1f} [{100 * gain.low:+.1f}, {100 * gain.high:+.1f}]{mark}"


def selection_note(record: RunRecord) -> str | None:
    """Why the start is shipped, if the search had found something that scored higher."""
    chosen = record.selection
    if chosen is None or chosen.shipped:
        return None
    tries = "1 try" if chosen.tries == 1 else f"{chosen.tries} tries"
    note = (
        f"The starting policy is kept. The best change took validation from "
        f"{percent(chosen.before)} to {percent(chosen.after)}, which luck can explain in {tries}."
    )
    if chosen.more_examples:
        note += (
            f" If that gain is real, about {chosen.more_examples:,} more validation examples "
            "would settle it."
        )
    return note


def failure_notes(failures: Failures) -> Iterator[str]:
    if failures.own:
        yield (
            f"{counted(failures.own, 'episode')} ended in an error of the actor's own, and "
            f"counted in the score. The first: {_quoted(failures.first_own)}"
        )
    if failures.outages:
        yield (
            f"{counted(failures.outages, 'episode')} met an outage or a refusal, which is not "
            f"scored. The first: {_quoted(failures.first_outage)}"
        )


def test_notes(record: RunRecord) -> Iterator[str]:
    if (test := record.test) is None:
        return
    if test.compared:
        yield f"To save time, the first score and the change are on {test.compared} of the queries."
    if test.unscored:
        yield f"{test.unscored} more got no proper reply from the server, and are left out."
    if test.seen:
        yield f"{test.seen} more are left out, as the earlier run was optimized on them."
    if test.without_priors is not None:
        yield f"The best policy that used no priors: {percent(test.without_priors)}."
    if record.test_uses > 1:
        yield (
            f"This test split has been used {record.test_uses} times. If you chose among those "
            "runs by it, measure again on new examples."
        )


def _quoted(error: str | None) -> str:
    return shorten(" ".join((error or "").split()), 300).rstrip(".") + "."
