"""The commands and their options. Each imports its work only when it runs, so --help is quick."""

import errno
import logging
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from avatar_engine.cli import deploying, exploring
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
    Indicators,
    Json,
    JudgeModel,
    LogWith,
    MaxCalls,
    MaxCost,
    MaxTime,
    MaxTokens,
    Merge,
    Metric,
    Model,
    MovedStore,
    MovedTask,
    Out,
    Ray,
    Reward,
    RunPath,
    Seed,
    Smart,
    StorePath,
    Student,
    Supervise,
    SupervisorModel,
    TaskName,
    Teacher,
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
        Option(metavar="KIND", help="program or agent. [default: program if there are nodes]"),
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
def evolve(
    task: TaskName,
    student: Student = None,
    from_run: FromRun = None,
    out: Out = None,
    store: StorePath = None,
    epochs: Annotated[int | None, Option(min=0, help="[default: enough for 3 cycles]")] = None,
    every: Annotated[
        int | None, Option(min=1, metavar="N", help="Epochs between trainings. [default: 1 or 2]")
    ] = None,
    seed: Seed = None,
    actor: Annotated[str | None, Option(metavar="KIND", help="A student is an agent.")] = None,
    metric: Metric = None,
    model: Teacher = None,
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
    embedding_model: EmbeddingModel = None,
    reward: Reward = None,
    smart: Smart = False,
    indicators: Indicators = False,
    merge: Merge = False,
    log_with: LogWith = None,
    ray: Ray = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Train a student on a task: epochs, with distillation and RL at intervals."""
    dispatch("evolve", locals())


@app.command()
def distill(
    run: RunPath,
    student: Student = None,
    out: Out = None,
    task: MovedTask = None,
    store: MovedStore = None,
    seed: Seed = None,
    model: Teacher = None,
    user_model: UserModel = None,
    base_url: BaseUrl = None,
    concurrency: Concurrency = None,
    max_calls: MaxCalls = None,
    max_tokens: MaxTokens = None,
    max_cost: MaxCost = None,
    max_time: MaxTime = None,
    export: Annotated[
        Path | None,
        Option(metavar="FOLDER", help="Only write the run's chat JSONL and preference pairs."),
    ] = None,
    smart: Smart = False,
    indicators: Indicators = False,
    merge: Merge = False,
    log_with: LogWith = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Fine-tune a student on what a run has learned, as a new run."""
    dispatch("distill", locals())


@app.command()
def rl(
    run: RunPath,
    student: Student = None,
    out: Out = None,
    task: MovedTask = None,
    store: MovedStore = None,
    seed: Seed = None,
    concurrency: Concurrency = None,
    max_calls: MaxCalls = None,
    max_tokens: MaxTokens = None,
    max_cost: MaxCost = None,
    max_time: MaxTime = None,
    reward: Reward = None,
    merge: Merge = False,
    log_with: LogWith = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Train a run's student further by curriculum RL, as a new run."""
    dispatch("rl", locals())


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


app.add_typer(deploying.app)
app.add_typer(exploring.app)


def main() -> None:
    """Exit status: 0 done, 1 failure, 2 bad input, 130 interrupted."""
    handler = logging.StreamHandler()
    handler.emit = lambda record: _say(record.getMessage())  # type: ignore[method-assign]
    logging.getLogger("avatar_engine").addHandler(handler)
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="replace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="avatar")
    except (KeyboardInterrupt, SystemExit) as ended:
        if getattr(ended, "code", 130) != 130:
            raise
        # All is saved by now. An orderly exit would abort any thread that is still inside torch.
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        os._exit(130)
    except Exception as error:
        from avatar_engine.core.errors import AvatarError, InputError

        expected = isinstance(error, AvatarError | OSError | MemoryError)
        if os.environ.get("AVATAR_DEBUG") or not expected:
            raise
        full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        said = f"{error}{'. Free some disk space and try again.' * full}"
        if isinstance(error, MemoryError):
            said = "out of memory. Free some, or give large tables as Parquet, which is streamed."
        _say(f"error: {said}")
        sys.exit(2 if isinstance(error, InputError) else 1)


def _say(message: str) -> None:
    from avatar_engine.report.terminal import plain

    print(plain(message).plain, file=sys.stderr)
