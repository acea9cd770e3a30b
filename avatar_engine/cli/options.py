"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option


def dispatch(command: str, options: dict[str, Any]) -> None:
    """Every option goes, under its own name, to the function of that name in `commands`."""
    from avatar_engine.cli import commands

    getattr(commands, command)(**options)


TaskName = Annotated[
    str, Argument(metavar="TASK", help="A folder, a file of examples, a ready task or stark:NAME.")
]
StorePath = Annotated[
    Path | None, Option(metavar="FILE", help="The DuckDB store. [default: stores/avatar.duckdb]")
]
EmbeddingModel = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="A Hugging Face model with ONNX weights, a folder, openai:NAME or none.",
    ),
]
ImageModel = Annotated[
    str | None,
    Option(metavar="NAME", help="A CLIP or SigLIP model on Hugging Face, or a folder."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON value.")]
RunPath = Annotated[Path, Argument(metavar="RUN", help="A run's folder, or a bundle.")]
FromRun = Annotated[
    Path | None,
    Option("--from", metavar="RUN", help="Start from its policy, and learn from its feedback."),
]
Config = Annotated[Path | None, Option(metavar="FILE", help="Settings, in TOML.")]
Epochs = Annotated[int | None, Option(min=0, help="The most epochs. [default: 12]")]
Metric = Annotated[
    str | None, Option(metavar="NAME", help="In place of the task's, such as recall@5 or f1.")
]
Model = Annotated[
    str | None,
    Option(metavar="SPEC", help="The actor's model: openai:NAME, hf:NAME, vllm:NAME or dspy:NAME."),
]
ComparatorModel = Annotated[
    str | None, Option(metavar="SPEC", help="A model, or manual. [default: none; it counts]")
]
JudgeModel = Annotated[str | None, Option(metavar="SPEC", help="The model for judge or rubric.")]
BaseUrl = Annotated[
    str | None,
    Option(metavar="URL", help="The server of openai: models, such as http://localhost:11434/v1."),
]
Concurrency = Annotated[
    int | None, Option(metavar="N", help="Queries at a time. [default: 8; more in process]")
]
MaxCalls = Annotated[int | None, Option(metavar="N", help="Of all models, retries included.")]
MaxTokens = Annotated[int | None, Option(metavar="N", help="Read and written, by all models.")]
MaxCost = Annotated[float | None, Option(metavar="USD", help="Needs prices in --config.")]
MaxTime = Annotated[
    float | None, Option(metavar="SECONDS", help="Start no call or proposal after this long.")
]
Cache = Annotated[
    bool | None, Option("--cache/--no-cache", help="Keep model replies in the run, for resuming.")
]
Out = Annotated[Path | None, Option(metavar="RUN", help="A new folder. [default: runs/TASK-N]")]
Seed = Annotated[int | None, Option(min=0, help="[default: 0]")]
MovedTask = Annotated[str | None, Option(metavar="FOLDER", help="The task, if it moved.")]
MovedStore = Annotated[Path | None, Option(metavar="FILE", help="The store, if it moved.")]
Student = Annotated[
    str | None, Option(metavar="SPEC", help="The model to train: hf:NAME or vllm:NAME.")
]
Teacher = Annotated[
    str | None, Option(metavar="SPEC", help="A teacher's model, such as openai:NAME.")
]
Reward = Annotated[
    str | None, Option(metavar="FILE[:NAME]", help="Your own reward(example, trajectory) for RL.")
]
Merge = Annotated[
    bool, Option("--merge", help="Also write the whole model, with the adapter folded in.")
]
LogWith = Annotated[list[str] | None, Option(metavar="NAME", help="tensorboard or wandb.")]
DryRun = Annotated[bool, Option("--dry-run", help="Estimate the cost, and call no model.")]
Supervise = Annotated[
    bool | None,
    Option("--supervise/--no-supervise", help="Shorten an agent's results, and break its loops."),
]
SupervisorModel = Annotated[
    str | None, Option(metavar="SPEC", help="Implies --supervise. [default: none; it uses rules]")
]
UserModel = Annotated[
    str | None, Option(metavar="SPEC", help="Plays the user for ask_user. [default: ask you]")
]
Smart = Annotated[bool, Option("--smart", help="Teach it to call tools only where it must.")]
Indicators = Annotated[
    bool,
    Option("--indicators", help="--smart, with a marker on each step that gives a confidence."),
]
Ray = Annotated[
    str | None,
    Option(metavar="ADDRESS", help="Share the work on a Ray cluster: HOST:PORT, auto or local."),
]
Comparators = Annotated[
    list[str] | None,
    Option("--comparator", metavar="FILE.py:NAME", help="Your own; repeat it, or add default."),
]
Agent = Annotated[
    str | None,
    Option(metavar="FILE.py[:NAME]", help="Your own agent. [default: the task's agent.py]"),
]
AgentCommand = Annotated[
    str | None,
    Option(metavar="COMMAND", help='Your own agent, unchanged, such as "node agent.js".'),
]
TextsFile = Annotated[
    Path | None, Option(metavar="FILE", help="Your agent's texts by name, in JSON.")
]
AgentTimeout = Annotated[
    float | None,
    Option(metavar="SECONDS", help="How long it may go without a model call. [default: 120]"),
]
