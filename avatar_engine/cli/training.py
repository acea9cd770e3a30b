"""The commands that train a student, and their options."""

from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from avatar_engine.cli.options import (
    BaseUrl,
    Cache,
    ComparatorModel,
    Concurrency,
    Config,
    DryRun,
    EmbeddingModel,
    FromRun,
    Indicators,
    Json,
    JudgeModel,
    LogWith,
    MaxCalls,
    MaxCost,
    MaxTime,
    MaxTokens,
    Metric,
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

app = Typer()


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
    log_with: LogWith = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Train a run's student further by curriculum RL, as a new run."""
    dispatch("rl", locals())
