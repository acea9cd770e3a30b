"""A run that trains a student: its settings, its trainer, and exporting its training data."""

import logging
import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from avatar_engine.agents.actor import AgentActor
from avatar_engine.config import Settings, Smart
from avatar_engine.core.errors import InputError, missing_extra
from avatar_engine.core.example import Example
from avatar_engine.core.policy import ADAPTER, SOURCES, Policy
from avatar_engine.core.record import Job
from avatar_engine.data.task import Task
from avatar_engine.models.budget import Budget
from avatar_engine.models.endpoint import THINKING_SWITCHES, Endpoint
from avatar_engine.models.local import hf
from avatar_engine.models.local.template import Template, thinks
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.optimizer.actor import Actor, Context
from avatar_engine.optimizer.optimization import Trainer
from avatar_engine.optimizer.recorder import RunRecorder
from avatar_engine.optimizer.run_folder import RunFolder, check_unused
from avatar_engine.retrieval.components import PROGRAM
from avatar_engine.retrieval.encoders import NO_MODEL, Encoders
from avatar_engine.retrieval.tools.toolbox import PRIMITIVES
from avatar_engine.runs.actors import ActorSource, Given
from avatar_engine.runs.saved import SavedRun, choose_actor
from avatar_engine.runs.settings import layered, models_for
from avatar_engine.runs.store import store_of
from avatar_engine.runs.tasks import resolve_metric, task_of
from avatar_engine.store.reader import DEFAULT_STORE
from avatar_engine.train import chats, rewards
from avatar_engine.train.context import TrainingContext, check_trainable
from avatar_engine.train.players import BuiltInPlayer
from avatar_engine.train.pool import Pool, Stored

log = logging.getLogger(__name__)

_CYCLES = 3
_TEACHER_EPOCHS = 2
_CONSTRAINED_STEPS = 6
_VAL_PER_SECOND = 0.2
_LEAST_VAL = 50
_UNTAUGHT_OUTPUT = 256
_ABOUT_THINKING = {*THINKING_SWITCHES, "reasoning_effort"}
_NEEDS_STUDENT = "such as --student hf:HuggingFaceTB/SmolLM2-135M-Instruct"


def begin() -> None:
    """Before any work: is training installed, and is this process only there to help?"""
    try:
        for name in ("torch", "transformers", "accelerate", "peft"):
            import_module(name)
    except ImportError as error:
        raise missing_extra("training", "train", error) from None
    from avatar_engine.train.gradient_workers import help_if_launched

    help_if_launched()


def with_reward(settings: Settings, reward: rewards.Reward | str | None) -> Settings:
    spec = rewards.IN_PYTHON if callable(reward) else str(reward or settings.rl.reward or "")
    spec = rewards.located(spec) if spec not in ("", rewards.IN_PYTHON) else spec
    return settings.model_copy(
        update={"rl": settings.rl.model_copy(update={"reward": spec or None})}
    )


def own_reward(
    settings: Settings, job: Job, given: rewards.Reward | str | None
) -> rewards.Reward | None:
    if callable(given):
        return given
    used = settings.rl.reward and job in ("evolve", "rl")
    return rewards.load(settings.rl.reward or "") if used else None


def choose_agent(
    given: Given, task: Task, place: str | None, settings: Settings, origin: SavedRun | None
) -> ActorSource:
    """The user's own agent, found as `optimize` finds it, or else the built-in one."""
    if settings.actor not in (None, "agent"):
        raise InputError(
            "a student is the built-in agent, or the model of one given as --agent or "
            f"--agent-command. Remove --actor {settings.actor}."
        )
    if origin and given is None and not (origin.policy[SOURCES] or settings.agent_command):
        return ActorSource.of("agent")
    source = choose_actor(given, task, place, settings, origin)
    return source if source.is_own_agent else ActorSource.of("agent")


def for_student(task: Task, settings: Settings, job: Job, source: ActorSource) -> Settings:
    """Fill in whatever the user left to the engine. The run saves the result."""
    check_trainable(task)
    spec = settings.student_model
    if spec is None:
        raise InputError(f"name the model to train, {_NEEDS_STUDENT}.")
    if spec.partition(":")[0] not in ("hf", "vllm"):
        raise InputError(f"a student's weights must be at hand. Give one {_NEEDS_STUDENT}.")
    if source.is_own_agent and (settings.smart.on or settings.constrained):
        raise InputError("--smart and constrained are for the built-in agent.")
    for tracker in settings.train.log_with:
        if find_spec(tracker) is None:
            raise InputError(f"logging to {tracker} needs its package. Run: pip install {tracker}")
    browses = bool(task.kb) and not (task.on_answers or task.is_interactive or source.is_own_agent)
    browses = browses and all(tool in PRIMITIVES for tool in task.agent_tools)
    if settings.smart.on and (task.is_interactive or not (task.on_answers and task.agent_tools)):
        raise InputError(
            "--smart teaches when to do without a tool, so the task needs tools and answers in "
            "words, and no environment or user."
        )
    if settings.constrained and not browses:
        raise InputError("constrained is for retrieval with the tools search, lookup and follow.")
    if settings.constrained and settings.teacher_model:
        raise InputError("a constrained student cannot make a teacher's calls. Remove --model.")
    constrained = settings.constrained
    constrained = browses and not settings.teacher_model if constrained is None else constrained
    own = settings.roles.student
    changes: dict[str, Any] = {}
    if own.tool_protocol == "auto":
        changes["tool_protocol"] = "auto" if source.is_own_agent else "compact"
    elif constrained and own.tool_protocol != "compact":
        raise InputError('a constrained student needs tool_protocol = "compact". Remove either.')
    variables = own.template_variables()
    if not variables.keys() & _ABOUT_THINKING:  # it is trained on replies without thinking
        variables["enable_thinking"] = False
    changes |= {"chat_template_kwargs": variables, "extra": own.engine_arguments()}
    if not (own.max_output_tokens or settings.teacher_model or thinks(variables)):
        changes["max_output_tokens"] = _UNTAUGHT_OUTPUT
    if _takes_vllm(settings):
        spec = f"vllm:{spec.partition(':')[2]}"
    elif spec.startswith("hf:"):
        changes["extra"] = _without_vllms(own)
    every = settings.every or (1 if constrained else 2)
    usual: dict[str, Any] = {
        "actor": source.name,
        "student": spec,
        "smart": _with_indicators(settings.smart, spec),
        "roles": settings.roles.model_copy(update={"student": own.model_copy(update=changes)}),
        "constrained": constrained,
        "every": every,
        "patience": settings.patience or every,
        "epochs": (_CYCLES - 1) * every,
        "max_steps": _CONSTRAINED_STEPS if constrained else settings.max_steps,
    }
    usual |= {
        key: getattr(settings, key) for key in settings.model_fields_set & {"epochs", "max_steps"}
    }
    usual["epochs"] *= job == "evolve"
    wanted = settings.teacher_epochs
    wanted = _TEACHER_EPOCHS * bool(usual["epochs"]) if wanted is None else wanted
    usual["teacher_epochs"] = wanted if job == "evolve" and settings.teacher_model else 0
    if settings.max_time and not settings.val_sample:
        usual["val_sample"] = max(_LEAST_VAL, math.ceil(_VAL_PER_SECOND * settings.max_time))
        usual["sample"] = settings.sample or min(usual["val_sample"], 100)
    return settings.model_copy(update=usual)


def _with_indicators(smart: Smart, spec: str) -> Smart:
    """They give the confidence by which SMART is kept from costing accuracy. vLLM gives none."""
    if not smart.chains or smart.indicators is not None:
        return smart
    return smart.model_copy(update={"indicators": spec.startswith("hf:")})


def with_protocol(settings: Settings) -> Settings:
    """A user's own agent sends its tools as to any server, so its student takes them natively if
    its chat template can."""
    own = settings.roles.student
    if own.tool_protocol != "auto":
        return settings
    tokenizer = hf.load_tokenizer((settings.student_model or "").partition(":")[2])
    protocol = "native" if Template(tokenizer, own.template_variables()).has_tools else "compact"
    student = own.model_copy(update={"tool_protocol": protocol})
    roles = settings.roles.model_copy(update={"student": student})
    return settings.model_copy(update={"roles": roles})


def _takes_vllm(settings: Settings) -> bool:
    """A `device`, or an `extra` that is all for `generate`, asks for transformers."""
    if settings.train.vllm is not None:
        return settings.train.vllm
    own = settings.roles.student
    if own.device or (own.engine_arguments() and not hf.not_for_generate(own)):
        return False
    return find_spec("vllm") is not None and bool(import_module("torch").cuda.is_available())


def _without_vllms(own: Endpoint) -> dict[str, Any]:
    """The `extra` for transformers, so that one config file serves with vLLM and without it."""
    if unused := hf.not_for_generate(own):
        message = "The student runs without vLLM, so this part of its extra is not used: %s."
        log.warning(message, ", ".join(unused))
    return {name: value for name, value in own.engine_arguments().items() if name not in unused}


def check(settings: Settings, models: ModelRegistry) -> None:
    """That the student can be trained, before a run exists."""
    if settings.student_model:
        from avatar_engine.train.student import Spec, Student

        endpoint = models.endpoints["actor"]
        student = Student(Spec.of(endpoint, settings, settings.seed, None), endpoint.device)
        if endpoint.native:
            student.template.check_tools()


def start_name(settings: Settings, first: Policy) -> str:
    """What a run calls a start that is not one of its actor's baselines."""
    if not settings.student_model:
        return "earlier policy"
    return "earlier student" if first[ADAPTER] else "untrained student"


@contextmanager
def training(
    task: Task,
    actor: Actor,
    all_settings: Settings,
    folder: RunFolder,
    recorder: RunRecorder,
    reward: rewards.Reward | None,
) -> Iterator[Trainer]:
    from avatar_engine.train import gradient_workers, schedule

    models, epochs = actor.context.models, all_settings.epochs
    context = TrainingContext(task, actor, all_settings, folder, recorder)
    settings, record, endpoint = all_settings.train, recorder.record, models.endpoints["actor"]
    options = {"log_with": list(settings.log_with) or None, "project_dir": folder.training}
    with gradient_workers.started(settings.processes, endpoint.device, **options) as workers:
        wandb = {"name": record.id, "id": record.id, "resume": "allow", "dir": str(folder.path)}
        workers.accelerator.init_trackers("avatar", init_kwargs={"wandb": wandb})
        yield schedule.TrainingSchedule(context, record.job, epochs, workers, reward)


def export_dataset(
    run: Path, folder: Path, task: Task | str | None, store: Path | None
) -> dict[str, int]:
    """Write an agent's best training trajectories, in the form in which its model is called."""
    check_unused(folder, "--export")
    saved = SavedRun(run)
    record, policy = saved.record, saved.policy
    if policy[PROGRAM] or record.actor_source:
        raise InputError(
            f"{run} has no agent's trajectories. Export the run that distilling it gives."
        )
    settings = layered(None, {"supervise": False}, record.settings).graduated()
    loaded = resolve_metric(task_of(record, task, settings.metric), record.task.on_answers)
    check_trainable(loaded)
    with closing(models_for(settings, Budget(), record.base_url)) as models:
        encoders = Encoders(loaded.kb, models, NO_MODEL) if loaded.kb else None
        on_answers, tools = record.task.on_answers, loaded.agent_tools
        context = Context(loaded.name, settings, models, on_answers, tools, encoders)
        context = replace(context, environment=loaded.environment)
        player = BuiltInPlayer(AgentActor(context).agent, models.endpoints["actor"])

    def written(example: Example, row: Stored) -> chats.Chat:
        return player.chats(policy, example, row)[0]

    store = store or (store_of(saved.folder, record) if record.store else DEFAULT_STORE)
    pool = Pool(Path(store), record, loaded, settings)
    if not pool.lessons():
        raise InputError(f"the store has no successful training trajectory of {run} to export.")
    return chats.export(pool, written, folder)
