"""The one place where actors are put together, whether built in or the user's own."""

import copy
import inspect
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

from avatar_engine.agents.actor import AgentActor
from avatar_engine.agents.components import DEMOS, DEMOS_AS_TURNS, SHOTS, TOOL_NOTES
from avatar_engine.agents.own.command import CommandAgent
from avatar_engine.agents.own.function import AgentFunction, FunctionAgent, Texts
from avatar_engine.agents.reader import program_or_reader
from avatar_engine.config import Settings
from avatar_engine.core.errors import InputError, suggest
from avatar_engine.core.policy import (
    ADAPTER,
    INSTRUCTIONS,
    PLAYBOOK,
    SOURCES,
    Component,
    Policy,
    Source,
)
from avatar_engine.core.record import RunRecord
from avatar_engine.data.own_code import run_module
from avatar_engine.data.task import Task
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.optimizer.actor import Actor, ActorFactory, Context
from avatar_engine.optimizer.comparator import Comparator
from avatar_engine.optimizer.guards import Guard
from avatar_engine.retrieval.components import ANSWERED, ENCODER, PROGRAM, SHORTLIST, SHORTLIST_SIZE
from avatar_engine.retrieval.encoders import Encoders
from avatar_engine.runs import own_agents
from avatar_engine.runs.own_agents import AgentArgument, GivenAgent
from avatar_engine.runs.user_code import absolute, file_of, load, member, reference_to
from avatar_engine.supervisor.triggers import SUPERVISOR

ActorArgument = str | Actor | ActorFactory
"""The name of a built-in actor, a reference, a class or function that makes an actor, or one."""

Given = ActorArgument | GivenAgent | None

DEFAULT_COMPARATORS = "default"
COMMAND = "command"
"""The reference of an agent that is a command. The settings hold that."""

_BUILT_IN: dict[str, ActorFactory] = {
    "program": program_or_reader,
    "reader": program_or_reader,
    "agent": AgentActor,
}
_SHARED: list[Component[Any]] = [PLAYBOOK, INSTRUCTIONS, TOOL_NOTES, DEMOS, DEMOS_AS_TURNS, SHOTS]
_ENGINES_OWN = {
    component.name
    for component in (PROGRAM, ANSWERED, SHORTLIST, SHORTLIST_SIZE, ENCODER, SUPERVISOR, ADAPTER)
}


@dataclass(frozen=True)
class ActorSource:
    """What makes an actor. A built-in one has a `name`, and the user's own a `reference`.

    `function` is the user's agent, if that is one.
    """

    factory: ActorFactory
    reference: str | None = None
    name: str | None = None
    function: AgentFunction | None = None

    @property
    def is_own_agent(self) -> bool:
        return self.function is not None or self.reference == COMMAND

    @classmethod
    def of_function(
        cls, function: AgentFunction, reference: str | None, sources: Sequence[Source]
    ) -> "ActorSource":
        return cls(partial(FunctionAgent, function, sources), reference, function=function)

    @classmethod
    def of_command(cls, sources: Sequence[Source]) -> "ActorSource":
        return cls(partial(CommandAgent, sources), COMMAND)

    @classmethod
    def again(
        cls, given: ActorArgument | GivenAgent, record: RunRecord, policy: Policy
    ) -> "ActorSource":
        """A run's own actor or agent, given once more."""
        if record.actor == FunctionAgent.name:
            agent = (
                given if isinstance(given, GivenAgent) else GivenAgent(cast(AgentArgument, given))
            )
            return cls.of_function(*own_agents.find(agent, policy[SOURCES]))
        if isinstance(given, GivenAgent) or record.actor_source == COMMAND:
            raise InputError(f"this run's actor is {record.actor}, and cannot change.")
        return cls.of(given)

    @classmethod
    def of(cls, given: ActorArgument) -> "ActorSource":
        if isinstance(given, Actor):
            return cls(partial(_with_context, given), f":{type(given).__name__}")
        if not isinstance(given, str):
            return cls(given, reference_to(given))
        if given in _BUILT_IN:
            return cls(_BUILT_IN[given], name=given)
        if ":" not in given:
            raise InputError(
                f"there is no actor {given!r}.{suggest(given, _BUILT_IN)} Give program, agent, or "
                "your own as FILE.py:NAME."
            )
        reference = absolute(given)
        return cls._found(load(reference), reference)

    @classmethod
    def usual(cls, task: Task, settings: Settings) -> "ActorSource":
        """The one that the settings name, or else the built-in one that suits the task."""
        has_tools = task.tools and settings.actor_model
        needs_agent = task.kb is None or has_tools or task.is_interactive
        return cls.of(settings.actor or ("agent" if needs_agent else "program"))

    @classmethod
    def saved(
        cls, record: RunRecord, policy: Policy, copied: Path, latest: bool = False
    ) -> "ActorSource":
        """A run's, from its copy of the user's file; or from the `latest` version of that file."""
        if (reference := record.actor_source) is None:
            return cls.of(record.settings.get("actor") or record.actor)
        if reference == COMMAND:
            return cls.of_command(policy[SOURCES])
        is_function = record.actor == FunctionAgent.name
        if reference.startswith(":"):
            kind, name = ("agent", reference[1:]) if is_function else ("actor", record.actor)
            raise InputError(
                f"the {kind} {name} was given in Python, and cannot be found again. Give it "
                f"as {kind}=..., or define it in a module of its own before you optimize."
            )
        original = file_of(reference)
        exists = bool(original and original.is_absolute() and original.is_file())
        if original and copied.is_file() and not (latest and exists):
            try:
                module = run_module(copied, original.parent if exists else None)
            except InputError as error:
                gone = f" Its folder is gone: copy what the actor needs into {copied.parent}."
                raise InputError(f"{error}.{'' if exists else gone}") from None
            found = member(module, reference)
        else:
            found = load(reference)
        if is_function:
            return cls.of_function(found, reference, policy[SOURCES])
        return cls._found(found, reference)

    @classmethod
    def _found(cls, found: Any, reference: str) -> "ActorSource":
        return cls(partial(_with_context, found) if isinstance(found, Actor) else found, reference)

    def for_task(
        self,
        task: Task,
        settings: Settings,
        models: ModelRegistry,
        encoders: Encoders | None = None,
        reading: str | None = None,
    ) -> Actor:
        """By default with the encoder that the settings name."""
        if encoders is None and task.kb:
            encoders = Encoders(
                task.kb, models, settings.embedding_model, settings.ray, settings.image_model
            )
        # The built-in agent also gets the usual tools for a knowledge base.
        tools, on_answers = task.tools if self.reference else task.agent_tools, task.on_answers
        usual = task.name, settings, models, bool(on_answers), (*tools,), encoders, reading
        return self.make(Context(*usual, task.environment, task.environment_tools))

    def make(self, context: Context) -> Actor:
        hint = "Give a subclass of avatar_engine.Actor that has a method run(policy, example)."
        is_class = isinstance(self.factory, type)
        if not callable(self.factory) or (is_class and Actor not in self.factory.__mro__):  # type: ignore[attr-defined]
            raise InputError(f"{self.factory!r} is not an actor. {hint}")
        try:
            actor = self.factory(context)
        except TypeError as error:
            if len(traceback.extract_tb(error.__traceback__)) > 1:
                raise
            if not inspect.isabstract(self.factory):
                hint = "Its constructor takes the context alone. For more, write a function of it."
            raise InputError(f"the actor cannot be made from a context: {error}. {hint}") from None
        if not isinstance(actor, Actor):
            raise InputError(f"{self.factory!r} made a {type(actor).__name__}. {hint}")
        actor.context = context  # also if its constructor did not pass it on
        return actor

    def check(self, policy: Policy) -> None:
        """The user's actor must not give a built-in component's name another meaning."""
        if self.reference is None:
            return
        reserved = _ENGINES_OWN - {ADAPTER.name} if self.is_own_agent else _ENGINES_OWN
        if taken := sorted(reserved.intersection(policy)):
            raise InputError(f"the component {taken[0]!r} is the engine's. Choose another name.")
        for component in _SHARED:
            try:
                policy[component]
            except InputError as error:
                raise InputError(
                    f"the component {component.name!r} has a built-in form, and this value is not "
                    f"of it ({error}). Choose another name."
                ) from None

    def guard(self, actor: Actor, task: Task, first: Policy) -> Guard:
        self.check(first)
        return Guard(task, actor, first, actor.context.settings, self.check)

    def baselines(self, actor: Actor, task: Task) -> Mapping[str, Policy]:
        found = actor.baselines(task)
        policies = list(found.values()) if isinstance(found, Mapping) else []
        if not (policies and all(isinstance(policy, Policy) for policy in policies)):
            raise InputError(f"{actor.name}.baselines must return a dict of names and policies.")
        for policy in policies:
            self.check(policy)
        return found

    def can_start_from(self, record: RunRecord, actor: Actor) -> bool:
        """Whether a policy of that run has the components that this actor reads."""
        if self.reference is None and record.actor_source is None:
            return self.factory is _BUILT_IN[record.actor]
        return actor.name == record.actor


def either(
    actor: ActorArgument | None, agent: AgentArgument | None, texts: Texts | None = None
) -> Given:
    """The one that a public function was given."""
    if agent is None and texts is None:
        return actor
    if actor is not None:
        raise InputError("give either an actor, or your own agent with its texts; not both.")
    return GivenAgent(agent, texts)


def comparator_from(given: str | Comparator) -> tuple[Comparator | None, str]:
    """The comparator and its reference. None stands for the actor's own comparators."""
    if given == DEFAULT_COMPARATORS:
        return None, DEFAULT_COMPARATORS
    if isinstance(given, str) and given.startswith(":"):
        raise InputError(
            f"the comparator {given[1:]} was given in Python, and cannot be found again. Give the "
            "run's comparators as comparators=[...]."
        )
    reference = absolute(given) if isinstance(given, str) else reference_to(given)
    found = load(reference) if isinstance(given, str) else given
    if not callable(found):
        raise InputError(f"{given!r} is not a comparator. Give a function of an epoch.")
    return found() if isinstance(found, type) else found, reference


def comparators_from(
    given: Sequence[str | Comparator] | None,
) -> list[tuple[Comparator | None, str]]:
    if not isinstance(given, list | tuple | None):
        raise InputError("comparators must be a list, such as comparators=[mine].")
    return [*map(comparator_from, [DEFAULT_COMPARATORS] if given is None else given)]


def _with_context(actor: Actor, context: Context) -> Actor:
    return copy.copy(actor)
