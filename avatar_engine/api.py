"""The public functions. Each imports its work when it is called, and holds no logic itself.

`**settings` are the keys of a `--config` file, which they override. docs/reference.md has them all.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack

if TYPE_CHECKING:
    from avatar_engine.agents.own.function import Texts
    from avatar_engine.data.task import Task
    from avatar_engine.optimizer.bench import Bench
    from avatar_engine.optimizer.comparator import Comparator
    from avatar_engine.optimizer.recorder import Event
    from avatar_engine.report.results import Estimate
    from avatar_engine.retrieval.knowledge.base import KnowledgeBase
    from avatar_engine.retrieval.tools.kb_tools import RetrievalTools
    from avatar_engine.runs.actors import ActorArgument
    from avatar_engine.runs.loaded import LoadedActor
    from avatar_engine.runs.own_agents import AgentArgument
    from avatar_engine.runs.saved import Run
    from avatar_engine.runs.to_ollama import OllamaExport
    from avatar_engine.runs.updating import Update
    from avatar_engine.train.rewards import Reward

Place = str | Path | None
RunPath = str | PathLike[str]
Table = Mapping[str, Any]
Tools = Sequence[Callable[..., Any]]


class _ActingOptions(TypedDict, total=False):
    model: str | None
    base_url: str | None
    comparator_model: str | None
    judge_model: str | None
    supervisor_model: str | None
    user_model: str | None
    roles: Mapping[str, Table] | None
    concurrency: int | None
    cache: bool | None
    max_calls: int | None
    max_tokens: int | None
    max_cost: float | None
    max_time: float | None
    seed: int | None
    embedding_model: str | None
    image_model: str | None
    reranker: str | None
    pool: int | None
    shortlist: int | None
    passages: int | None
    ray: str | None
    max_steps: int | None
    max_user_turns: int | None
    tool_timeout: float | None
    max_observation: int | None
    max_prompt_tokens: int | None
    constrained: bool | None
    supervise: bool | None
    supervisor: Mapping[str, int] | None
    smart: bool | Table | None
    agent_command: str | Sequence[str] | None
    agent_folder: str | None
    agent_timeout: float | None
    max_agent_calls: int | None


class UseOptions(_ActingOptions, total=False):
    """The settings that apply wherever an actor answers. None leaves one as it is."""

    metric: str | None


class LoadOptions(UseOptions, total=False):
    """With the further arguments of `load_actor`, for functions that pass them on."""

    tools: Tools
    config: Place


class SearchOptions(_ActingOptions, total=False):
    """The settings of a search, but for its metric."""

    epochs: int | None
    patience: int | None
    sample: int | None
    val_sample: int | None
    margin: float | None
    comparator: Literal["evidence", "blind"] | None
    demos: int | None
    mend: int | None
    comparator_prompts: Literal["short", "long"] | None
    lock: str | Sequence[str] | None
    priors: bool | None
    learn_encoder: bool | None
    finetune: str | None
    encoders: Sequence[str] | None


class Options(SearchOptions, UseOptions, total=False):
    """The settings of a search."""


class TrainingOptions(Options, total=False):
    """The settings of a search that trains a student."""

    student: str | None
    every: int | None
    teacher_epochs: int | None
    flywheel: Table | None
    lora: Table | None
    distill: Table | None
    rl: Table | None
    train: Table | None


def load_task(source: str | Path) -> Task:
    """Read and check a task: a folder, a single file of examples, a ready task or stark:NAME."""
    from avatar_engine.runs import tasks

    return tasks.load_task(source)


def optimize(
    task: Task | str | Path,
    *,
    actor: ActorArgument | None = None,
    agent: AgentArgument | None = None,
    texts: Texts | None = None,
    comparators: Sequence[Comparator | str] | None = None,
    on_event: Callable[[Event], object] | None = None,
    from_run: RunPath | None = None,
    logs: RunPath | Sequence[RunPath] | None = None,
    out: Place = None,
    store: Place = None,
    config: Place = None,
    progress: bool = True,
    **settings: Unpack[Options],
) -> Run:
    """Improve an actor on a task, and measure it once on the test split.

    `actor` is "program", "agent", or your own subclass of `Actor`; by default the task decides.
    Or give your own `agent`, a function `agent(example, texts, llm)`, and the `texts` to improve.
    `comparators` replace the actor's own, which "default" among them brings back. `on_event` is
    called with each `Event`. With `from_run`, it starts from that run's or bundle's policy and
    settings, and also learns from the feedback on what it served. On Ctrl-C or a failure it saves
    the best policy so far, then re-raises. `logs` names imported logs or stored runs, whose
    trajectories make the first epoch.
    """
    from avatar_engine.runs import actors, jobs, start

    options = start.RunOptions(out, store, progress, comparators, on_event, logs=logs)
    return jobs.optimize(
        task, actors.either(actor, agent, texts), from_run, config, settings, options
    )


def resume(
    run: RunPath,
    *,
    task: Task | str | Path | None = None,
    actor: ActorArgument | None = None,
    agent: AgentArgument | None = None,
    comparators: Sequence[Comparator | str] | None = None,
    on_event: Callable[[Event], object] | None = None,
    reward: Reward | str | None = None,
    store: Place = None,
    config: Place = None,
    clear_cache: bool = False,
    progress: bool = True,
    **settings: Unpack[TrainingOptions],
) -> Run:
    """Go on with a stopped run, repeating no paid call. New limits are totals for the whole run.

    Give the `task`, `actor`, `agent`, `comparators` or `reward` again if the run cannot find them:
    those that were built in Python, or have moved.
    """
    from avatar_engine.runs import actors, jobs, start

    options = start.RunOptions(None, store, progress, comparators, on_event, reward)
    return jobs.resume(
        run, task, actors.either(actor, agent), clear_cache, config, settings, options
    )


def evolve(
    task: Task | str | Path,
    *,
    actor: Literal["agent"] | None = None,
    agent: AgentArgument | None = None,
    texts: Texts | None = None,
    comparators: Sequence[Comparator | str] | None = None,
    on_event: Callable[[Event], object] | None = None,
    reward: Reward | str | None = None,
    from_run: RunPath | None = None,
    out: Place = None,
    store: Place = None,
    config: Place = None,
    progress: bool = True,
    **settings: Unpack[TrainingOptions],
) -> Run:
    """Train the model `student` on a task: epochs, with distillation and RL at intervals.

    The run's actor is the student with its adapter. `model`, if given, is the teacher, whose prompt
    is optimized first. `reward` replaces RL's own: a function of an example and a trajectory, or
    "FILE.py:NAME". The other arguments are as in `optimize`.
    """
    from avatar_engine.runs import actors, jobs, start

    options = start.RunOptions(out, store, progress, comparators, on_event, reward)
    own = actors.either(actor, agent, texts)
    return jobs.train("evolve", task, own, from_run, config, settings, options)


def distill(
    run: RunPath,
    *,
    task: Task | str | Path | None = None,
    on_event: Callable[[Event], object] | None = None,
    out: Place = None,
    store: Place = None,
    config: Place = None,
    progress: bool = True,
    **settings: Unpack[TrainingOptions],
) -> Run:
    """Refine what the store holds and fine-tune a student on it, as a new run.

    From a program's run it learns the program's routes. From an agent's run it learns that
    agent's successes, with its model as the teacher. From a student's run it trains on.
    """
    from avatar_engine.runs import jobs, start

    options = start.RunOptions(out, store, progress, on_event=on_event)
    return jobs.train("distill", task, None, run, config, settings, options)


def rl(
    run: RunPath,
    *,
    task: Task | str | Path | None = None,
    on_event: Callable[[Event], object] | None = None,
    reward: Reward | str | None = None,
    out: Place = None,
    store: Place = None,
    config: Place = None,
    progress: bool = True,
    **settings: Unpack[TrainingOptions],
) -> Run:
    """Go on training a run's student by curriculum RL, as a new run."""
    from avatar_engine.runs import jobs, start

    options = start.RunOptions(out, store, progress, on_event=on_event, reward=reward)
    return jobs.train("rl", task, None, run, config, settings, options)


def estimate(
    task: Task | str | Path,
    *,
    actor: ActorArgument | None = None,
    agent: AgentArgument | None = None,
    texts: Texts | None = None,
    from_run: RunPath | None = None,
    config: Place = None,
    **settings: Unpack[TrainingOptions],
) -> Estimate:
    """The calls, tokens and dollars that `optimize`, or `evolve` if given a `student`, would spend.

    `likely` assumes 4 epochs of 1.5 proposals and short replies; `high` has every epoch, proposal
    and step used, and every reply at its cap. Neither is a limit: set those with `max_cost` etc.
    """
    from avatar_engine.runs import actors, estimate

    return estimate.estimate(task, actors.either(actor, agent, texts), from_run, config, settings)


def bench(
    task: Task | str | Path,
    *runs: RunPath,
    split: str | None = None,
    baselines: Sequence[str] | None = None,
    actor: ActorArgument | None = None,
    agent: AgentArgument | None = None,
    out: Place = None,
    config: Place = None,
    progress: bool = True,
    **settings: Unpack[UseOptions],
) -> Bench:
    """Measure the baselines and any runs on a split of a task; by default on its test split.

    The baselines use the first run's metric and models unless `settings` give others. `baselines`
    picks some by name, and the first is then the reference. Each system's rankings are written to
    the folder `out`; on a task with a leaderboard, by default to the first run's `rankings`.
    `actor` and `agent` are as in `load_actor`.
    """
    from avatar_engine.runs import actors, bench

    return bench.bench(
        task, runs, actors.either(actor, agent), split, baselines, out, config, progress, settings
    )


def load_actor(
    run: RunPath,
    *,
    actor: ActorArgument | None = None,
    agent: AgentArgument | None = None,
    tools: Tools = (),
    program: Sequence[Table] | None = None,
    config: Place = None,
    **settings: Unpack[UseOptions],
) -> LoadedActor:
    """Load the best policy of a run or a bundle. Its folder can be moved.

    Give your own `actor`, `agent` or `tools` again if the run cannot find them, or to replace them.
    `program` replaces the policy's signals, as in a bundle's program.py. `settings`, such as
    `model` and `base_url`, override the run's. A program whose task had answers reads them with a
    model.
    """
    from avatar_engine.runs import actors, loaded, saved

    return loaded.load(
        saved.SavedRun(run, actors.either(actor, agent)), tools, config, settings, program
    )


def export(
    run: RunPath,
    folder: str | Path,
    *,
    merge: bool = False,
    include: Sequence[str | Path] = (),
    actor: ActorArgument | None = None,
    agent: AgentArgument | None = None,
    progress: bool = True,
) -> Path:
    """Write a run's actor to a new folder that works by itself, wherever it is moved.

    `merge` adds the whole model, with the adapter folded in. `include` names the files and
    folders that your tools or your actor read. The bundle's bundle.json lists its `files`, the
    training `examples` that it holds, and what it still `needs`.
    """
    from avatar_engine.runs import actors, exporting, saved

    return exporting.export(
        saved.SavedRun(run, actors.either(actor, agent)), folder, merge, include, progress
    )


def export_to_ollama(
    run: RunPath,
    folder: str | Path,
    name: str,
    *,
    include: Sequence[str | Path] = (),
    progress: bool = True,
) -> OllamaExport:
    """Export a student with merged weights, and make them the Ollama model `name`.

    The trained student and Ollama's then answer some validation queries, with the task's tools.
    The result has the number `checked`, and the `differences`.
    """
    from avatar_engine.runs import saved, to_ollama

    return to_ollama.export(saved.SavedRun(run), folder, name, include, progress)


def update(
    run: RunPath,
    nodes: str | Path,
    edges: str | Path | None = None,
    *,
    out: str | Path,
    replace: bool | None = None,
    progress: bool = True,
) -> Update:
    """Write a bundle with a run's policy over a changed knowledge base. It needs no labels.

    A file of `nodes` that has most of the run's ids is the whole new knowledge base. Any other adds
    and changes nodes. `replace` says which it is. Only new and changed texts are embedded.
    """
    from avatar_engine.runs import saved, updating

    files = Path(nodes).expanduser(), Path(edges).expanduser() if edges else None
    return updating.update(saved.SavedRun(run), *files, Path(out).expanduser(), replace, progress)


def serve(
    run: RunPath,
    *,
    host: str = "127.0.0.1",
    port: int | None = None,
    mcp: bool = False,
    store: Place = None,
    max_queue: int = 256,
    max_bytes: int = 1_000_000,
    max_rate: int = 5000,
    actor: ActorArgument | None = None,
    agent: AgentArgument | None = None,
    tools: Tools = (),
    config: Place = None,
    **settings: Unpack[UseOptions],
) -> None:
    """Answer requests with a run's or a bundle's actor until SIGTERM or Ctrl-C, and store each.

    With `mcp` and no `port`, it speaks MCP on standard input and output; with both, it adds /mcp.
    `actor`, `agent`, `tools`, `config` and `settings` are as in `load_actor`.
    """
    from avatar_engine.runs import actors, loaded, saved

    loaded.serve(
        saved.SavedRun(run, actors.either(actor, agent)),
        tools,
        config,
        settings,
        host=host,
        port=port,
        mcp=mcp,
        store=store,
        max_queue=max_queue,
        max_bytes=max_bytes,
        max_rate=max_rate,
    )


def retrieval_tools(kb: KnowledgeBase, embedding_model: str | None = None) -> RetrievalTools:
    """The tools that programs are made of, to call yourself: search, linking, paths and so on."""
    from avatar_engine.runs import loaded

    return loaded.retrieval_tools(kb, embedding_model)
