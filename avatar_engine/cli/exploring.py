"""The commands that read and fill the store, and their options."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from avatar_engine.cli.options import BaseUrl, Config, Json, MovedStore, Seed, StorePath, dispatch

app = Typer()


@app.command()
def query(
    sql: Annotated[
        str | None, Argument(metavar="[SQL]", help="One SELECT statement, or a query's name.")
    ] = None,
    arguments: Annotated[
        list[str] | None,
        Argument(metavar="[ARGUMENT]...", help="The named query's, or for each ?."),
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Write a .csv, .jsonl or .parquet file.")
    ] = None,
    store: StorePath = None,
    json: Json = False,
) -> None:
    """Run a SELECT or a named query over the store; or list the named ones."""
    dispatch("query", locals())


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
    dispatch("show", locals())


@app.command()
def report(
    run: Annotated[str, Argument(metavar="RUN", help="A run's folder or id.")],
    out: Annotated[
        Path | None, Option(metavar="FILE", help="[default: RUN/report.html, or ID.html]")
    ] = None,
    store: MovedStore = None,
    json: Json = False,
) -> None:
    """Write a run as one HTML page to pass on."""
    dispatch("report", locals())


@app.command("import")
def import_logs(
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Files, or folders of them.")],
    name: Annotated[
        str | None, Option(metavar="TEXT", help="Of their task. [default: the first path's]")
    ] = None,
    reward_range: Annotated[
        tuple[float, float] | None, Option(metavar="LOW HIGH", help="[default: 0 1]")
    ] = None,
    store: StorePath = None,
    json: Json = False,
) -> None:
    """Store another agent's logs: conversations with rewards, or ReAct text."""
    dispatch("import_logs", locals())


@app.command()
def diagnose(
    runs: Annotated[
        list[str] | None,
        Argument(metavar="[RUN]...", help="Folders, ids or task names. [default: the newest task]"),
    ] = None,
    where: Annotated[
        str | None, Option(metavar="SQL", help="A condition on the view trajectories.")
    ] = None,
    store: StorePath = None,
    seed: Seed = None,
    comparator_model: Annotated[
        str | None, Option(metavar="SPEC", help="A model to read the evidence as well.")
    ] = None,
    base_url: BaseUrl = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Find what separates success from failure in stored trajectories."""
    dispatch("diagnose", locals())


@app.command()
def prune(
    runs: Annotated[list[str] | None, Argument(metavar="[RUN]...", help="Folders or ids.")] = None,
    older_than: Annotated[
        float | None, Option(min=0, metavar="DAYS", help="Every run that ended before then.")
    ] = None,
    yes: Annotated[bool, Option("--yes", help="Delete them. Without it, only list them.")] = False,
    store: StorePath = None,
    json: Json = False,
) -> None:
    """Delete runs from the store. Their folders stay."""
    dispatch("prune", locals())
