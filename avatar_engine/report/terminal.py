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
from avatar_engine.core.comparison import Comparison
from avatar_engine.core.policy import strongest
from avatar_engine.core.record import RunRecord

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_LOG_EVERY_SECONDS = 20
_RULES_SHOWN = 3


def plain(value: object, style: str = "") -> Text:
    """Users' text as text: neither markup nor escape codes in it take effect."""
    return Text(_CONTROLS.sub("\ufffd", str(value)), style=style)


def percent(fraction: float) -> str:
    return f"{100 * fraction:.1f}"


def console(stderr: bool = False) -> Console:
    """Output that goes to a file or a pipe is not wrapped at 80 columns."""
    made = Console(stderr=stderr, highlight=False, markup=False, emoji=False)
    if not made.is_terminal and not made.is_jupyter:
        made.width = 10_000
    return made


class Watcher:
    """Shows a job as it goes, if `shown`. Call it with the run's record after each epoch."""

    def __init__(self, shown: bool) -> None:
        self._console, self._shown = console(stderr=True), shown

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
        say, task = self._console.print, record.task
        if record.epochs == 0:
            if task.description:
                say(plain(task.description))
            sizes = ", ".join(f"{count:,} {split}" for split, count in task.examples.items())
            kind = "synthetic queries" if task.synthetic else "queries"
            say(plain(f"{task.name}: {task.nodes:,} nodes, {task.edges:,} edges; {sizes} {kind}"))
            scores = ", ".join(f"{name} {percent(x)}" for name, x in record.baselines.items())
            say(plain(f"Validation {task.metric}: {scores}. Starting from {record.baseline}."))
            return
        comparisons = [c for c in record.comparisons if c.epoch == record.epochs]
        for comparison in comparisons:
            say(epoch_line(comparison))
            shown = strongest(comparison.added, _RULES_SHOWN if comparison.verdict.accepted else 1)
            for rule in shown:
                say(Padding(plain(f"+ {rule}", "dim"), (0, 0, 0, 4), expand=False))
        if not comparisons:
            say(plain(f"epoch {record.epochs}  nothing to propose", "dim"))

    @contextmanager
    def _bar(self, label: str, total: int) -> Iterator[progress.Advance]:
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
        )
        with Progress(
            *columns, TimeRemainingColumn(), console=self._console, transient=True
        ) as bar:
            job = bar.add_task(plain(label).plain, total=total)
            yield lambda amount: bar.advance(job, amount)

    @contextmanager
    def _log(self, label: str, total: int) -> Iterator[progress.Advance]:
        done, last = 0, time.monotonic()

        def advance(amount: int) -> None:
            nonlocal done, last
            done += amount
            if time.monotonic() - last > _LOG_EVERY_SECONDS:
                last = time.monotonic()
                self._console.print(plain(f"{label}: {done:,} of {total:,}"))

        yield advance


def epoch_line(comparison: Comparison) -> Text:
    verdict, added, removed = comparison.verdict, len(comparison.added), len(comparison.removed)
    line = plain(f"epoch {comparison.epoch}  ", "bold")
    line += plain("accepted", "green") if verdict.accepted else plain("refused ", "yellow")
    change = f"+{added} rule{'s' * (added != 1)}" if added else "new weights"
    change += f", {removed} dropped" if removed else ""
    rest = f"  val {percent(verdict.before)} → {percent(verdict.after)}  {change}"
    if comparison.evidence:
        rest += f": {comparison.evidence}"
    return line + plain(
        rest if verdict.reason == "better" else f"{rest} ({verdict.reason})", "not bold"
    )
