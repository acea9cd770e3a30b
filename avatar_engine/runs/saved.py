"""A saved run or bundle: opening it to use its actor, or to start a new run from it."""

import logging
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from avatar_engine.agents import texts
from avatar_engine.agents.own.function import read_texts
from avatar_engine.config import LIMITS, Settings, TrainingSettings
from avatar_engine.core.data import digest
from avatar_engine.core.errors import InputError
from avatar_engine.core.policy import ADAPTER, SOURCES, Policy
from avatar_engine.core.record import Outcome, RunRecord, TaskInfo
from avatar_engine.core.trajectory import Case
from avatar_engine.data.environment import declared_tools
from avatar_engine.data.folder import tools_file
from avatar_engine.data.own_code import OwnCode, read_tools
from avatar_engine.data.task import Task
from avatar_engine.models.budget import Budget
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.optimizer.actor import Actor, Context
from avatar_engine.optimizer.comparator import Comparator
from avatar_engine.optimizer.run_folder import RunFolder
from avatar_engine.retrieval.components import ENCODER, PROGRAM
from avatar_engine.retrieval.encoders import TUNED, SavedEncoders
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.runs import own_agents
from avatar_engine.runs.actors import ActorSource, Given
from avatar_engine.runs.own_agents import GivenAgent
from avatar_engine.runs.settings import layered, learned, models_for
from avatar_engine.runs.store import open_store
from avatar_engine.runs.user_code import code_version, file_of
from avatar_engine.store import trajectories
from avatar_engine.tools.tool import Tool

log = logging.getLogger(__name__)

Function = Callable[..., Any]


@dataclass(frozen=True, repr=False)
class Run:
    """A run's folder, its record (the contents of `run.json`) and its best policy.

    It stands for its folder wherever a path is wanted, and brings along the actor and the
    comparators that it was given in Python.
    """

    path: Path
    record: RunRecord
    policy: Policy
    _actor: ActorSource | None = field(default=None, compare=False)
    _comparators: Sequence[str | Comparator] | None = field(default=None, compare=False)

    @property
    def test(self) -> Outcome | None:
        """Before and after on the test split, or None if that was not measured."""
        return self.record.test

    @property
    def status(self) -> str:
        """Either "finished", or "waiting" for a manual comparator's reply."""
        return self.record.status

    @property
    def texts(self) -> dict[str, str]:
        """The optimized texts by name, as in texts.json."""
        return texts.texts_of(self.policy)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        count = len(self.policy[SOURCES])
        size = f"{count} texts" if count else f"{len(self.policy.playbook)} rules"
        return f"<Run {self.path}: {self.record.status}, {size}>"


class SavedRun:
    """`actor` is for a run whose own actor cannot be found again. A built-in one stays as it is."""

    def __init__(self, run: str | PathLike[str], actor: Given = None) -> None:
        self.folder = RunFolder(Path(run))
        self.record, self.policy = self.folder.record(), self.folder.policy()
        if self.record.job == "compile":
            raise InputError(
                f"{self.folder.path} optimized a DSPy program. Use the module that compile "
                "returned, or compile again."
            )
        self._source = run._actor if isinstance(run, Run) else None
        if self._source and self.policy[SOURCES]:  # the policy knows the texts best
            function, reference = self._source.function, self._source.reference
            sources = self.policy[SOURCES]
            self._source = function and ActorSource.of_function(function, reference, sources)
        if actor is not None and self.record.actor_source:
            self._source = ActorSource.again(actor, self.record, self.policy)
        self.comparators = run._comparators if isinstance(run, Run) else None

    @property
    def lacks_actor(self) -> bool:
        return self._source is None and (self.record.actor_source or "").startswith(":")

    @property
    def encoder(self) -> str | None:
        return self.policy[ENCODER] or self.record.embedding_model

    @property
    def teaches_routes(self) -> bool:
        """Whether a student learns from its program's routes, and not from its model."""
        return bool(self.policy[PROGRAM]) and not self.record.task.on_answers

    @property
    def tools_file(self) -> Path | None:
        """The run's copy of tools.py; or the task's own, if that was not copied."""
        if self.folder.tools.is_file():
            return self.folder.tools
        return tools_file(self.record.task.source) if self.record.task.own_tools else None

    def as_run(self) -> Run:
        return Run(self.folder.path, self.record, self.policy, self._source, self.comparators)

    def source(self, latest: bool = False) -> ActorSource:
        return self._source or ActorSource.saved(
            self.record, self.policy, self.folder.actor, latest
        )

    def warn_if_changed(self, actor: Actor) -> None:
        if self.record.actor_version not in (None, code_version(actor)):
            message = "The code of %s has changed since %s was measured with it."
            log.warning(message, actor.name, self.folder.path)

    # Using its actor

    def settings_for_use(self, merged: bool = True) -> dict[str, Any]:
        """With what its policy learned, and without its limits, which were for the run alone.

        With `merged`, a bundle's own weights are its model.
        """
        settings = layered(None, {}, self.record.settings).graduated()
        saved = settings.model_dump(exclude=set(LIMITS)) | learned(self.policy)
        saved |= self._command_folder()
        if merged and self.folder.merged.is_dir():
            saved["model"] = f"{saved['model'].partition(':')[0]}:{self.folder.merged}"
        return saved

    def _command_folder(self) -> dict[str, str]:
        """A bundle's command runs among the bundle's own files."""
        if not (self.folder.is_bundle and self.record.settings.get("agent_command")):
            return {}
        own = self.folder.tools.parent
        return {"agent_folder": str((own if own.is_dir() else Path()).resolve())}

    def context(
        self,
        settings: Settings,
        tools: Sequence[str | Function],
        changed: KnowledgeBase | None = None,
    ) -> Context:
        """Its own task's, for answering with no task at hand, perhaps from `changed` knowledge.

        Its environment is used only if some of the run's tools are not among these.
        """
        task = self.record.task
        models = models_for(settings.deployed(), Budget(settings.limits), self.record.base_url)
        models.adapters = self.folder.adapters
        encoders = None
        if own := self.folder.knowledge() if task.nodes else None:
            encoders = self.encoders(changed or own, models, settings, own if changed else None)
        usual = task.name, settings, models, task.on_answers, (*tools,), encoders, task.reading
        lacking = set(task.own_tools) - {Tool(t).name for t in tools if not isinstance(t, str)}
        if not (lacking and (kind := self._code.environment)):
            return Context(*usual)
        return Context(
            *usual, kind, [t for t in declared_tools(kind).values() if t.name in lacking]
        )

    def encoders(
        self,
        kb: KnowledgeBase,
        models: ModelRegistry,
        settings: Settings,
        earlier: KnowledgeBase | None = None,
    ) -> SavedEncoders:
        image_model, own = self.record.settings.get("image_model"), self.folder.embedding
        return SavedEncoders(kb, models, self.encoder, own, settings.ray, image_model, earlier)

    def tools(self, given: Sequence[Function]) -> list[str | Function]:
        """Those given, and the others from tools.py. Its environment brings its own."""
        task, own = self.record.task, {Tool(tool).name: tool for tool in given}
        if set(task.own_tools) - set(own):
            own = {Tool(tool).name: tool for tool in self._code.tools} | own
        missing = [name for name in task.own_tools if name not in own]
        if missing and not self._code.environment:
            raise InputError(
                f"this run's agent needs tools that were given in Python: {', '.join(missing)}. "
                f"Use load_actor(run, tools=[...]), or put them in {self.folder.tools}."
            )
        return [own.get(name, name) for name in task.tools if name not in missing]

    @cached_property
    def _code(self) -> OwnCode:
        """The run's copy of tools.py runs as if in the task's folder, if that is still there."""
        if not (file := self.tools_file):
            return OwnCode()
        original = tools_file(self.record.task.source)
        try:
            return read_tools(file, original.parent if original else None)
        except InputError as error:
            gone = f" The task's folder is gone: copy what tools.py needs into {file.parent}."
            raise InputError(f"{error}.{'' if original else gone}") from None

    # Starting a new run from it

    def settings_to_inherit(self, training: bool) -> dict[str, Any]:
        """Without those that were fitted to its kind of actor, or to its time."""
        saved: Mapping[str, Any] = self.record.settings
        own = {*LIMITS, "epochs", "teacher_epochs", "patience", "sample"}
        if saved.get("max_time"):
            own.add("val_sample")
        if not training:
            saved = layered(None, {}, saved).graduated().model_dump()
        else:
            own |= {"actor", "max_steps"} if self.policy[PROGRAM] else {"actor"}
        if training and self.record.job == "optimize":  # it saved the defaults of its own version
            own |= {*TrainingSettings.model_fields, "smart"}
        kept = {key: value for key, value in saved.items() if key not in own}
        if training and self.teaches_routes:  # its model wrote code, and is no teacher
            kept |= {"model": None, "roles": kept["roles"] | {"actor": {}}}
        if self.encoder != self.record.embedding_model:  # the gate chose it
            kept["embedding_model"] = self.encoder
        if self.encoder and self.encoder.startswith(TUNED):
            own_copy = self.folder.encoders / self.encoder.removeprefix(TUNED)
            place = self.folder.embedding if self.folder.is_bundle else own_copy
            kept |= {"embedding_model": str(place.resolve()), "finetune": None}
        if self.folder.image_model.is_dir():
            kept["image_model"] = str(self.folder.image_model.resolve())
        return kept | learned(self.policy) | self._command_folder()

    def policy_to_inherit(self) -> Policy:
        """Without what the new run's task and settings decide: its encoder, and instructions that
        were the task's own. An adapter keeps those that it was trained on."""
        policy, first = self.policy.but(encoder=None), self.record.task.instructions
        were_learned = first is not None and first != digest([policy.instructions])
        return policy if were_learned or policy[ADAPTER] else policy.but(instructions=None)

    def runs_command(self, settings: Settings) -> bool:
        return self.record.settings.get("agent_command") == settings.agent_command

    def test_uses(self, task: TaskInfo) -> int:
        """How often its line of runs has used this task's test split."""
        own = self.record.task
        same = own.test_split == task.test_split or own.fingerprint == task.fingerprint
        return max(self.record.test_uses, int(self.record.test is not None)) if same else 0

    def feedback(self, store: Path, task: Task, expected: bool) -> list[Case]:
        """What it began with, and then what the store holds on the answers that it served."""
        earlier = self.record.task.name
        if task.name != earlier and len(self.folder.unseen(task.train)) == len(task.train):
            message = "%s was optimized on another task (%s), so its feedback is not used."
            log.warning(message, self.folder.path, earlier)
            return []
        stored = []
        if store.is_file():
            found = trajectories.with_feedback(open_store(store).path, self.record)
            stored = [each.case for each in found]
        if expected and not stored:
            log.warning("%s has no feedback on this run. Did it serve with another --store?", store)
        return list({case[0].id: case for case in (*self.folder.feedback(), *stored)}.values())

    def hand_down(self, new: RunFolder, training: bool) -> None:
        if adapter := self.policy[ADAPTER]:
            shutil.copytree(self.folder.adapters / adapter.id, new.adapters / adapter.id)
        if guide := self.policy if training and self.teaches_routes else self.folder.guide():
            new.save_guide(guide)


def choose_actor(
    given: Given, task: Task, place: str | None, settings: Settings, origin: SavedRun | None
) -> ActorSource:
    """The one given, or the command, or the agent.py in the task's `place`; or the user's own from
    the run to start from; or the usual one."""
    if not isinstance(given, GivenAgent | None):
        return ActorSource.of(given)
    agent, written = given or GivenAgent(None)
    if agent is None and settings.agent_command and not settings.actor:
        saved = origin.policy[SOURCES] if origin and origin.runs_command(settings) else ()
        return ActorSource.of_command(saved if written is None else read_texts(written))
    if agent is None and not (settings.actor or origin):
        agent = own_agents.in_folder(place, written is not None)
    if agent is not None:
        return ActorSource.of_function(*own_agents.find(GivenAgent(agent, written), ()))
    if written is not None:
        raise InputError("texts are those of your own agent. Give --agent or --agent-command too.")
    if origin and origin.record.actor_source and not settings.actor:
        source, file = origin.source(latest=True), file_of(origin.record.actor_source)
        if source.function:
            sources = own_agents.current_texts(source.function, origin.policy[SOURCES])
            source = ActorSource.of_function(source.function, source.reference, sources)
        if file and not (file.is_absolute() and file.is_file()):  # its copy is now the original
            name = origin.record.actor_source.rpartition(":")[2]
            return replace(source, reference=f"{origin.folder.actor.resolve()}:{name}")
        return source
    return ActorSource.usual(task, settings)


def load_models(actor: Actor, policy: Policy) -> None:
    """Now, so that a missing key or broken weights show before the first query."""
    models = actor.context.models
    if "actor" in models and actor.prompt_tokens(policy) is not None:
        models.actor(policy[ADAPTER])
