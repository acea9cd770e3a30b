"""What `avatar import` stored and wrote, and what to do next, laid out for a terminal."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from avatar_engine.core.answers import RUBRIC, TOOL_CALLS
from avatar_engine.core.data import Data
from avatar_engine.data.log_task import TOOLS, UNSOLVED
from avatar_engine.report.terminal import plain
from avatar_engine.report.views import View


class TaskFolder(Data, frozen=True):
    """`examples` are by split. The logs had so many system `prompts`, and called these `tools`."""

    folder: str
    metric: str
    examples: dict[str, int]
    unsolved: int
    prompts: int
    tools: tuple[str, ...]
    has_schemas: bool


class ExportFile(Data, frozen=True):
    file: str
    rows: int
    left_out: dict[str, int]


class Imported(Data, frozen=True):
    """`runs` has a row for each file."""

    runs: list[dict[str, Any]]
    task: TaskFolder | None = None
    export: ExportFile | None = None


def imported(result: Imported, store: Path | None) -> View:
    for row in result.runs:
        yield plain(
            f"{row['file']}: {row['trajectories']:,} trajectories, {row['successes']:,} successes, "
            f"{'stored' if row['new'] else 'already stored'} as {row['run_id']}"
        )
    if export := result.export:
        others = ", ".join(f"{count:,} {reason}" for reason, count in export.left_out.items())
        left_out = f" Left out: {others}." if others else ""
        yield plain(f"\nWrote {export.rows:,} rows for fine-tuning to {export.file}.{left_out}")
    name, run = shlex.quote(result.runs[-1]["task"]), result.runs[-1]["run_id"]
    commands = [f"diagnose {name}", f"query failures {run}", f"report {run}"]
    if task := result.task:
        yield from map(plain, _task_notes(task))
        logs = f" --logs {name}" if any(row["scored"] for row in result.runs) else ""
        commands = [f"optimize {shlex.quote(task.folder)} --model openai:NAME{logs}"]
    where = f" --store {shlex.quote(str(store))}" if store else ""
    yield plain("\n".join(["\nNext:", *(f"  avatar {command}{where}" for command in commands)]))


def _task_notes(task: TaskFolder) -> Iterator[str]:
    folder = Path(task.folder)
    sizes = ", ".join(f"{count:,} {split}" for split, count in task.examples.items())
    yield f"\nWrote a task to {folder}: {sizes} queries, scored by {task.metric}."
    if task.metric == RUBRIC:
        yield f"- Say what makes an answer good: edit the rubric in {folder / 'task.toml'}."
    else:
        what = "expected calls" if task.metric == TOOL_CALLS else "answers"
        yield f"- Check the {what}: unless the logs gave the right ones, they are the agent's own."
    if task.unsolved:
        yield (
            f"- Queries with no success are in {folder / UNSOLVED} ({task.unsolved:,}). They have "
            "the most to teach: complete them and add them to the splits, or import again with "
            f"--metric {RUBRIC}."
        )
    if task.prompts > 1:
        yield f"- The instructions are the commonest of {task.prompts:,} system prompts."
    if task.tools:
        schemas = f" Their schemas are in {folder / TOOLS}." if task.has_schemas else ""
        yield (
            f"- The agent called {', '.join(task.tools)}. Define these in {folder / 'tools.py'}, "
            f"or run your own agent with --agent-command.{schemas}"
        )
