"""The commands and their options. Each imports its work only when it runs, so --help is quick."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from avatar_engine.cli import deploying, exploring, training
from avatar_engine.cli.options import (
    BaseUrl,
    Cache,
    ComparatorModel,
    Concurrency,
    Config,
    DryRun,
    EmbeddingModel,
    Epochs,
    FromRun,
    Json,
    JudgeModel,
    MaxCalls,
    MaxCost,
    MaxTime,
    MaxTokens,
    Metric,
    Model,
    MovedStore,
    MovedTask,
    Out,
    Ray,
    RunPath,
    Seed,
    StorePath,
    Supervise,
    SupervisorModel,
    TaskName,
    UserModel,
    dispatch,
)

app = typer.Typer(
    help="Make tool-using agents better from their own experience.",
    epilog="Start with: avatar optimize starter",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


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
    from_run: FromRun = None,
    out: Out = None,
    store: StorePath = None,
    epochs: Epochs = None,
    seed: Seed = None,
    actor: Annotated[
        str | None,
        Option(metavar="NAME", help="program, agent or FILE.py:CLASS. [default: by the task]"),
    ] = None,
    comparators: Annotated[
        list[str] | None,
        Option("--comparator", metavar="FILE.py:NAME", help="Your own; repeat it, or add default."),
    ] = None,
    metric: Metric = None,
    model: Model = None,
    comparator_model: ComparatorModel = None,
    judge_model: JudgeModel = None,
    supervise: Supervise = None,
    supervisor_model: SupervisorModel = None,
    user_model: UserModel = None,
    base_url: BaseUrl = None,
    concurrency: Concurrency = None,
    max_calls: MaxCalls = None,
    max_tokens: MaxTokens = None,
    max_cost: MaxCost = None,
    max_time: MaxTime = None,
    dry_run: DryRun = False,
    cache: Cache = None,
    priors: Annotated[
        bool | None, Option("--priors/--no-priors", help="Allow rules on degree and past answers.")
    ] = None,
    embedding_model: EmbeddingModel = None,
    reranker: Annotated[
        str | None, Option(metavar="NAME", help="A Hugging Face cross-encoder, for shortlists.")
    ] = None,
    ray: Ray = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Improve a retrieval program, an agent or a prompt on a task, and test it."""
    dispatch("optimize", locals())


@app.command()
def resume(
    run: RunPath,
    task: MovedTask = None,
    store: MovedStore = None,
    epochs: Epochs = None,
    model: Model = None,
    comparator_model: ComparatorModel = None,
    judge_model: JudgeModel = None,
    supervisor_model: SupervisorModel = None,
    user_model: UserModel = None,
    base_url: BaseUrl = None,
    concurrency: Concurrency = None,
    max_calls: MaxCalls = None,
    max_tokens: MaxTokens = None,
    max_cost: MaxCost = None,
    max_time: MaxTime = None,
    cache: Cache = None,
    clear_cache: Annotated[
        bool, Option("--clear-cache", help="First forget the run's saved replies.")
    ] = False,
    ray: Ray = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Go on with a stopped run, repeating no paid call. Limits are totals for the whole run."""
    dispatch("resume", locals())


@app.command()
def bench(
    task: TaskName,
    runs: Annotated[
        list[Path] | None, Argument(metavar="[RUN]...", help="Runs or bundles.")
    ] = None,
    split: Annotated[str | None, Option(help="Such as val. [default: test]")] = None,
    baselines: Annotated[
        str | None,
        Option(
            metavar="NAMES", help="Only these, such as react,no-tools. The first is the reference."
        ),
    ] = None,
    metric: Metric = None,
    model: Model = None,
    judge_model: JudgeModel = None,
    supervise: Supervise = None,
    supervisor_model: SupervisorModel = None,
    user_model: UserModel = None,
    base_url: BaseUrl = None,
    concurrency: Concurrency = None,
    max_calls: MaxCalls = None,
    max_tokens: MaxTokens = None,
    max_cost: MaxCost = None,
    max_time: MaxTime = None,
    embedding_model: EmbeddingModel = None,
    ray: Ray = None,
    out: Annotated[
        Path | None, Option(metavar="FOLDER", help="Write rankings here, as CSV and TREC files.")
    ] = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Measure runs beside the baselines, with paired intervals."""
    dispatch("bench", locals())


@app.command()
def ask(
    run: RunPath,
    query: Annotated[str | None, Argument(metavar="[QUERY]")] = None,
    field: Annotated[
        list[str] | None, Option(metavar="NAME=TEXT", help="A further input of the query.")
    ] = None,
    input: Annotated[
        Path | None, Option(metavar="FILE", help="Rows of id and query; prints a JSON line each.")
    ] = None,
    k: Annotated[
        int | None, Option("--top", "-k", min=1, help="Nodes to give. [default: 5; 20 in JSON]")
    ] = None,
    explain: Annotated[bool, Option("--explain", help="Show how it got there.")] = False,
    model: Model = None,
    supervise: Supervise = None,
    supervisor_model: SupervisorModel = None,
    user_model: UserModel = None,
    base_url: BaseUrl = None,
    concurrency: Concurrency = None,
    max_calls: MaxCalls = None,
    max_tokens: MaxTokens = None,
    max_cost: MaxCost = None,
    max_time: MaxTime = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Answer a query, or a file of them, with a run's actor."""
    dispatch("ask", locals())


@app.command()
def doctor(
    model: Model = None,
    comparator_model: ComparatorModel = None,
    judge_model: JudgeModel = None,
    embedding_model: EmbeddingModel = None,
    supervisor_model: SupervisorModel = None,
    base_url: BaseUrl = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Check the install, and try any models named: tool calls, JSON, window and output cap."""
    dispatch("doctor", locals())


@app.command()
def init(
    folder: Annotated[Path, Argument(metavar="[FOLDER]", help="A new folder.")] = Path("my-task"),
    example: Annotated[
        str, Option(metavar="NAME", help="starter (retrieval), trivia (QA) or shop (own tools).")
    ] = "starter",
    json: Json = False,
) -> None:
    """Write a small task to edit."""
    dispatch("init", locals())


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
    dispatch("synth", locals())


app.add_typer(training.app)
app.add_typer(deploying.app)
app.add_typer(exploring.app)
