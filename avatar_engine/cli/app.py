"""The commands and their options. Each imports its work only when it runs, so --help is quick."""

import errno
import logging
import os
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

app = typer.Typer(
    help="Make tool-using agents better from their own experience.",
    epilog="Start with: avatar optimize starter",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

TaskName = Annotated[
    str, Argument(metavar="TASK", help="A folder, a file of examples or a ready task's name.")
]
StorePath = Annotated[
    Path | None, Option(metavar="FILE", help="The DuckDB store. [default: stores/avatar.duckdb]")
]
EmbeddingModel = Annotated[
    str | None,
    Option(metavar="NAME", help="A Hugging Face model with ONNX weights, a folder, or 'none'."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON value.")]


def _version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"avatar-engine {version('avatar-engine')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def optimize(
    task: TaskName,
    out: Annotated[
        Path | None, Option(metavar="RUN", help="A new folder. [default: runs/TASK-N]")
    ] = None,
    store: StorePath = None,
    epochs: Annotated[int | None, Option(min=0, help="The most epochs. [default: 12]")] = None,
    seed: Annotated[int | None, Option(min=0, help="[default: 0]")] = None,
    max_time: Annotated[
        float | None, Option(metavar="SECONDS", help="Start no epoch or proposal after this long.")
    ] = None,
    priors: Annotated[
        bool | None, Option("--priors/--no-priors", help="Allow rules on degree and past answers.")
    ] = None,
    embedding_model: EmbeddingModel = None,
    actor: Annotated[str | None, Option(metavar="KIND", help="[default: program]")] = None,
    config: Annotated[Path | None, Option(metavar="FILE", help="Settings, in TOML.")] = None,
    json: Json = False,
) -> None:
    """Learn a retrieval program for a task, and test it."""
    from avatar_engine.cli import commands

    commands.optimize(
        task,
        out,
        store,
        json,
        config=config,
        epochs=epochs,
        seed=seed,
        max_time=max_time,
        priors=priors,
        embedding_model=embedding_model,
        actor=actor,
    )


@app.command()
def bench(
    task: TaskName,
    runs: Annotated[list[Path] | None, Argument(metavar="[RUN]...", help="Run folders.")] = None,
    split: Annotated[str | None, Option(help="train, val or test. [default: test]")] = None,
    embedding_model: EmbeddingModel = None,
    json: Json = False,
) -> None:
    """Measure runs beside the baselines, with paired intervals."""
    from avatar_engine.cli import commands

    commands.bench(task, runs or [], split, embedding_model, json)


@app.command()
def ask(
    run: Annotated[Path, Argument(metavar="RUN", help="A run folder.")],
    query: Annotated[str | None, Argument(metavar="[QUERY]")] = None,
    input: Annotated[
        Path | None, Option(metavar="FILE", help="Rows of id and query; prints a JSON line each.")
    ] = None,
    k: Annotated[
        int | None, Option("--top", "-k", min=1, help="Nodes to give. [default: 5; 20 in JSON]")
    ] = None,
    explain: Annotated[bool, Option("--explain", help="Say why the best node won.")] = False,
    json: Json = False,
) -> None:
    """Answer a query, or a file of them, with a run's actor."""
    from avatar_engine.cli import commands

    commands.ask(run, query, input, k, explain, json)


@app.command()
def query(
    sql: Annotated[str, Argument(metavar="SQL", help="One SELECT statement.")],
    store: StorePath = None,
    json: Json = False,
) -> None:
    """Run a SELECT over the store of runs and trajectories."""
    from avatar_engine.cli import commands

    commands.query(sql, store, json)


@app.command()
def show(
    what: Annotated[
        str | None,
        Argument(metavar="[WHAT]", help="A run folder, or a run's, policy's or trajectory's id."),
    ] = None,
    store: StorePath = None,
    json: Json = False,
) -> None:
    """Print a run, a playbook or a trajectory; or list the runs."""
    from avatar_engine.cli import commands

    commands.show(what, store, json)


@app.command()
def init(
    folder: Annotated[Path, Argument(metavar="[FOLDER]", help="A new folder.")] = Path("my-task"),
    json: Json = False,
) -> None:
    """Write a small starter task to edit."""
    from avatar_engine.cli import commands

    commands.init(folder, json)


@app.command()
def synth(
    source: Annotated[str, Argument(metavar="FOLDER", help="Holds nodes and edges files.")],
    out: Annotated[
        Path | None, Option(metavar="FOLDER", help="A new folder. [default: FOLDER-synth]")
    ] = None,
    queries: Annotated[int, Option(min=3, help="How many, over all three splits.")] = 1000,
    seed: Annotated[int, Option(min=0)] = 0,
    synonyms: Annotated[
        str | None,
        Option(metavar="COLUMN", help="Other names, for queries to use and the task to leave out."),
    ] = None,
    json: Json = False,
) -> None:
    """Make a task with synthetic queries from a knowledge base."""
    from avatar_engine.cli import commands

    commands.synth(source, out, queries, seed, synonyms, json)


def main() -> None:
    """Exit status: 0 done, 1 failure, 2 bad input, 130 interrupted."""
    handler = logging.StreamHandler()
    handler.emit = lambda record: _say(record.getMessage())  # type: ignore[method-assign]
    logging.getLogger("avatar_engine").addHandler(handler)
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="replace")
    try:
        app(prog_name="avatar")
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        from avatar_engine.core.errors import AvatarError, InputError

        if os.environ.get("AVATAR_DEBUG") or not isinstance(error, AvatarError | OSError):
            raise
        full = getattr(error, "errno", None) == errno.ENOSPC
        _say(f"error: {error}{'. Free some disk space and try again.' * full}")
        sys.exit(2 if isinstance(error, InputError) else 1)


def _say(message: str) -> None:
    from avatar_engine.report.terminal import plain

    print(plain(message).plain, file=sys.stderr)
