"""The commands and their options. Each imports its work only when it runs, so --help is quick."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from avatar_engine.cli.options import (
    Agent,
    AgentCommand,
    AgentTimeout,
    BaseUrl,
    Cache,
    ComparatorModel,
    Comparators,
    Concurrency,
    Config,
    DryRun,
    EmbeddingModel,
    Epochs,
    FromRun,
    ImageModel,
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
    TextsFile,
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
    logs: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Imported logs, or a run's id, to learn from first."),
    ] = None,
    out: Out = None,
    store: StorePath = None,
    epochs: Epochs = None,
    seed: Seed = None,
    actor: Annotated[
        str | None,
        Option(metavar="NAME", help="program, agent or FILE.py:CLASS. [default: by the task]"),
    ] = None,
    agent: Agent = None,
    agent_command: AgentCommand = None,
    texts: TextsFile = None,
    lock: Annotated[
        list[str] | None,
        Option(metavar="TEXT", help="A text's name, or a passage, to keep as it is; repeat it."),
    ] = None,
    agent_timeout: AgentTimeout = None,
    comparators: Comparators = None,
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
    image_model: ImageModel = None,
    finetune: Annotated[
        str | None, Option(metavar="NAME", help="A Hugging Face encoder to fine-tune, at the end.")
    ] = None,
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
    agent: Agent = None,
    agent_command: AgentCommand = None,
    agent_timeout: AgentTimeout = None,
    comparators: Comparators = None,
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
    image_model: ImageModel = None,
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
    image: Annotated[
        Path | None, Option(metavar="FILE", help="An image, as the query or a part of it.")
    ] = None,
    input: Annotated[
        Path | None, Option(metavar="FILE", help="Rows of id and query; prints a JSON line each.")
    ] = None,
    k: Annotated[
        int | None, Option("--top", "-k", min=1, help="Nodes to give. [default: 5; 20 in JSON]")
    ] = None,
    where: Annotated[
        list[str] | None, Option(metavar="FILTER", help="Only such nodes: type=book, 'price<20'.")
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
        str,
        Option(
            metavar="NAME",
            help="starter (retrieval), crockery (images), trivia (QA), ferries or shop (own "
            "tools), or hotel (an environment).",
        ),
    ] = "starter",
    json: Json = False,
) -> None:
    """Write a small task to edit."""
    dispatch("init", locals())


@app.command()
def synth(
    source: Annotated[
        str, Argument(metavar="FOLDER", help="Holds nodes and edges files, or images.")
    ],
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
    agent: Agent = None,
    agent_command: AgentCommand = None,
    texts: TextsFile = None,
    agent_timeout: AgentTimeout = None,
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
    image_model: ImageModel = None,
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


@app.command()
def export(
    run: RunPath,
    folder: Annotated[Path, Argument(metavar="DIR", help="A new folder.")],
    merge: Merge = False,
    ollama: Annotated[
        str | None, Option(metavar="NAME", help="Also make the student this Ollama model.")
    ] = None,
    include: Annotated[
        list[Path] | None, Option(metavar="PATH", help="A file or folder that the tools read.")
    ] = None,
    json: Json = False,
) -> None:
    """Write a run's actor as a bundle that works by itself."""
    dispatch("export", locals())


@app.command()
def update(
    run: RunPath,
    nodes: Annotated[
        Path, Option(metavar="FILE", help="All nodes, the changed, or a folder of images.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="A new folder, for the bundle.")],
    edges: Annotated[Path | None, Option(metavar="FILE", help="Edges, likewise.")] = None,
    replace: Annotated[
        bool | None,
        Option(
            "--replace/--add", help="Whether the files are all. [default: if most ids are there]"
        ),
    ] = None,
    json: Json = False,
) -> None:
    """Put a run's policy over a changed knowledge base, with no labels."""
    dispatch("update", locals())


@app.command()
def serve(
    run: RunPath,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Any but loopback needs a key in AVATAR_API_KEY.")
    ] = "127.0.0.1",
    port: Annotated[
        int | None,
        Option(min=0, max=65535, metavar="N", help="0 takes a free one. [default: 8000]"),
    ] = None,
    mcp: Annotated[
        bool, Option("--mcp", help="Speak MCP on standard input and output; with --port, at /mcp.")
    ] = False,
    store: StorePath = None,
    max_queue: Annotated[int, Option(min=1, metavar="N", help="Requests that may wait.")] = 256,
    max_bytes: Annotated[int, Option(min=1, metavar="N", help="Of a request.")] = 1_000_000,
    max_rate: Annotated[int, Option(min=1, metavar="N", help="Requests a second.")] = 5000,
    model: Model = None,
    supervise: Supervise = None,
    supervisor_model: SupervisorModel = None,
    user_model: UserModel = None,
    base_url: BaseUrl = None,
    concurrency: Concurrency = None,
    max_calls: MaxCalls = None,
    max_tokens: MaxTokens = None,
    max_cost: MaxCost = None,
    config: Config = None,
) -> None:
    """Serve an actor over OpenAI's API or MCP, and store its traffic and the feedback on it."""
    dispatch("serve", locals())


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
    diff: Annotated[bool, Option("--diff", help="Only how a run changed the texts.")] = False,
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
    score: Annotated[
        str | None, Option(metavar="NAME", help="The traces' score that is the reward.")
    ] = None,
    task: Annotated[
        Path | None, Option(metavar="FOLDER", help="Also write them as a task, to a new folder.")
    ] = None,
    metric: Annotated[
        str | None, Option(metavar="NAME", help="That task's. [default: by its answers]")
    ] = None,
    export: Annotated[
        Path | None, Option(metavar="FILE", help="Also write the successes for fine-tuning.")
    ] = None,
    export_all: Annotated[bool, Option("--export-all", help="Export the others too.")] = False,
    export_format: Annotated[
        str | None, Option(metavar="NAME", help="openai or trl. [default: openai]")
    ] = None,
    store: StorePath = None,
    json: Json = False,
) -> None:
    """Store another agent's traces or conversations, and make a task or training rows."""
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
