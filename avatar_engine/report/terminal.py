"""Progress bars and epoch lines on standard error, and text that is safe to print."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.padding import Padding
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

from avatar_engine.core import progress
from avatar_engine.core.playbook import strongest
from avatar_engine.core.record import Comparison, RunRecord, Stage
from avatar_engine.core.tokens import shorten

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_LOG_EVERY_SECONDS = 20
_CHANGES = {"memory": "demos", "distill": "the distilled adapter", "rl": "the adapter from RL"}
_CHANGES |= {"supervisor": "a threshold", "encoder": "another encoder"}
_CHANGES |= {"prompt": "the distilled adapter, with the learned prompt", "threshold": "a threshold"}
_RULES_SHOWN = 3
_ADVICE_SHOWN = 5
_NOTES_SHOWN = 6


def plain(value: object, style: str = "") -> Text:
    """Users' text as text: neither markup nor escape codes in it take effect."""
    return Text(_CONTROLS.sub("\ufffd", str(value)), style=style)


def percent(fraction: float) -> str:
    return f"{100 * fraction:.1f}"


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def console(stderr: bool = False) -> Console:
    """Output that goes to a file or a pipe is not wrapped at 80 columns."""
    made = Console(stderr=stderr, highlight=False, markup=False, emoji=False)
    if not made.is_terminal and not made.is_jupyter:
        made.width = 10_000
    return made


class Watcher:
    """Shows a job as it goes, if `shown`. Call it with the run's record when there is news."""

    def __init__(self, shown: bool) -> None:
        self._console, self._shown = console(stderr=True), shown
        self._epochs: int | None = None
        self._comparisons = self._stages = 0

    @contextmanager
    def bars(self) -> Iterator[None]:
        if not self._shown:
            yield
            return
        with progress.shown_on(self._bar if self._console.is_terminal else self._log):
            yield

    def __call__(self, record: RunRecord) -> None:
        if not self._shown:
            return
        say = self._console.print
        if self._epochs is None:
            say(plain("\n".join(_opening(record))))
        for stage in record.stages[self._stages :]:
            for line in stage_lines(stage):
                say(line)
        self._stages = len(record.stages)
        for comparison in record.comparisons[self._comparisons :]:
            say(epoch_line(comparison))
            for line in details(comparison):
                say(Padding(line, (0, 0, 0, 4), expand=False))
        if self._epochs is not None and record.epochs > self._epochs:
            if all(comparison.epoch != record.epochs for comparison in record.comparisons):
                said = "nothing to propose" if record.job == "optimize" else "trajectories stored"
                say(plain(f"epoch {record.epochs}  {said}", "dim"))
            if record.spent:
                say(plain(f"    so far: {record.total}", "dim"))
        self._epochs, self._comparisons = record.epochs, len(record.comparisons)

    def heading(self, text: str) -> None:
        if self._shown:
            self._console.print(plain(text, "bold"))

    def resumed(self, record: RunRecord) -> None:
        self._stages = len(record.stages)
        if record.baseline and self._shown:
            self._epochs, self._comparisons = record.epochs, len(record.comparisons)
            self._console.print(plain(f"Going on after epoch {record.epochs}."))

    @contextmanager
    def _bar(self, label: str, total: int) -> Iterator[progress.Advance]:
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
        )
        with Progress(
            *columns,
            TimeRemainingColumn(),
            TextColumn("{task.fields[note]}", markup=False),
            console=self._console,
            transient=True,
        ) as bar:
            job = bar.add_task(plain(label).plain, total=total, note="")
            yield lambda amount, note="": bar.update(job, advance=amount, note=note)

    @contextmanager
    def _log(self, label: str, total: int) -> Iterator[progress.Advance]:
        done, last = 0, time.monotonic()
        started = last

        def advance(amount: int, note: str = "", /) -> None:
            nonlocal done, last
            done += amount
            if time.monotonic() - last > _LOG_EVERY_SECONDS:
                last = time.monotonic()
                left = (last - started) * (total - done) / max(done, 1)
                how = f", {note}, about {left:,.0f} s left" if note and done else ""
                self._console.print(plain(f"{label}: {done:,} of {total:,}{how}"))

        yield advance


def stage_lines(stage: Stage) -> Iterator[Text]:
    yield plain(f"epoch {stage.epoch}  ", "bold") + plain(f"{stage.name:8}  {stage}", "not bold")
    yield from (plain(f"    {note}", "dim") for note in stage.notes)


def change(comparison: Comparison) -> str:
    has_demos = "demos" in comparison.changed  # they are listed as one of the rules
    added, removed = len(comparison.added) - has_demos, len(comparison.removed)
    changes = [f"+{counted(added, 'rule')}"] if added > 0 else []
    if has_demos and comparison.added:
        changes.append("demos")
    if removed:
        changes.append(f"{removed} dropped")
    unchanged = "no edit" if comparison.candidate == comparison.incumbent else "new weights"
    if comparison.changed and "program" not in comparison.changed:
        unchanged = f"changed {', '.join(comparison.changed)}"
    return _CHANGES.get(comparison.origin) or ", ".join(changes) or unchanged


def epoch_line(comparison: Comparison) -> Text:
    verdict, line = comparison.verdict, plain(f"epoch {comparison.epoch}  ", "bold")
    line += plain("accepted", "green") if verdict.accepted else plain("refused ", "yellow")
    by = {"model": " with the model's edits", "blind": " without contrast"}.get(
        comparison.origin, ""
    )
    if not verdict.examples and comparison.trial and comparison.trial.problem:
        return line + plain(f"  {change(comparison)}{by}: {comparison.trial}", "not bold")
    if not verdict.examples:
        return line + plain(f"  {verdict.reason}{by and ' in the reply'}", "not bold")
    rest = f"  val {percent(verdict.before)} → {percent(verdict.after)}  {change(comparison)}{by}"
    if evidence := comparison.trial or comparison.evidence:
        rest += f": {evidence}"
    if comparison.prompt_tokens:
        rest += f", a prompt of {comparison.prompt_tokens:,} tokens"
    return line + plain(
        rest if verdict.reason == "better" else f"{rest} ({verdict.reason})", "not bold"
    )


def details(comparison: Comparison) -> Iterator[Text]:
    shown = _RULES_SHOWN if comparison.verdict.accepted else 1
    for rule in strongest(comparison.added, _ADVICE_SHOWN if comparison.prompt_tokens else shown):
        yield plain(f"+ {shorten(str(rule), 300)}", "dim")
    for rule in comparison.removed[:_RULES_SHOWN] if comparison.prompt_tokens else ():
        yield plain(f"- {shorten(rule.text, 300)}", "dim")
    for note in comparison.notes[:_NOTES_SHOWN]:
        yield plain(shorten(" ".join(note.split()), 300), "dim")


def _opening(record: RunRecord) -> Iterator[str]:
    task = record.task
    if task.description:
        yield task.description
    has = [f"{task.nodes:,} nodes, {task.edges:,} edges"] if task.nodes else []
    if task.tools:
        has.append(f"tools {', '.join(task.tools)}")
    sizes = ", ".join(f"{count:,} {split}" for split, count in task.examples.items())
    kind = "synthetic queries" if task.synthetic else "queries"
    yield f"{task.name}: {'; '.join([*has, f'{sizes} {kind}'])}"
    if record.feedback:
        fates = ", ".join(f"{count:,} {fate}" for fate, count in record.feedback.items())
        yield f"Served queries with feedback: {fates}."
    scores = ", ".join(f"{name} {percent(x)}" for name, x in record.baselines.items())
    start = f" Starting from {record.baseline}." if len(record.baselines) > 1 else ""
    yield f"Validation {task.metric}: {scores}.{start}"
