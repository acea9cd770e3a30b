"""What `bench` measures: the baselines, and saved runs."""

import logging
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np

from avatar_engine.agents.comparators.baselines import reflexion, without_contrast
from avatar_engine.agents.prompt import first_policy
from avatar_engine.config import Settings
from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.core.policy import ADAPTER, Policy
from avatar_engine.core.record import ActorKind
from avatar_engine.core.trajectory import Trajectory
from avatar_engine.data.task import Task
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.optimizer.bench import NO_TOOLS
from avatar_engine.optimizer.rollouts import Acts, rollout
from avatar_engine.optimizer.run_folder import RunFolder
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.program.baselines import baselines as programs
from avatar_engine.runs.acting import actor_for
from avatar_engine.runs.assembly import editor_for
from avatar_engine.runs.knowledge import for_run, with_vectors
from avatar_engine.runs.options import supervised, usable

log = logging.getLogger(__name__)

System = Callable[[], tuple[Acts, Policy]]


class Baselines:
    def __init__(self, task: Task, settings: Settings, models: ModelRegistry) -> None:
        self._task, self._settings, self._models = task, settings, models

    def offered(self, with_model: bool, agents_first: bool) -> dict[str, System]:
        """For answers in words, the first is the reference: the untuned form of the runs."""
        task, found = self._task, dict[str, System]()
        if task.kb and not task.on_answers:
            actor = self._actor("program", self._kb)
            found = {n: partial(_given, actor, p) for n, p in programs(self._kb).items()}
        if not (with_model or task.on_answers):
            return found
        if task.kb and task.on_answers and not agents_first:
            found["bm25+reader"] = self._reader
        if task.agent_tools:
            found["react"] = self._react
            found |= {"react+supervisor": self._supervised} if self._settings.supervised else {}
        if self._settings.constrained:  # the others need a model that can write freely
            return found
        found[NO_TOOLS] = self._no_tools
        found |= {"reflexion": self._reflexion, "avatar-c": self._blind} if task.train else {}
        return found | ({"bm25+reader": self._reader} if task.kb and task.on_answers else {})

    def best_program(self) -> str:
        task, actor = self._task, self._actor("program", self._kb)
        if not task.val:
            return next(iter(programs(self._kb)))
        done = {n: rollout(actor, p, task, task.val, n) for n, p in programs(self._kb).items()}
        return max(done, key=lambda name: np.nanmean(task.values(task.val, done[name])))

    @cached_property
    def _kb(self) -> KnowledgeBase:
        assert self._task.kb is not None
        return with_vectors(self._task.kb, self._settings.embedding_model, self._models)[0]

    def _actor(self, kind: ActorKind, kb: KnowledgeBase | None, tools: bool = False) -> Acts:
        given = self._task.agent_tools if tools else ()
        return actor_for(kind, kb, given, self._settings, self._models, bool(self._task.on_answers))

    def _reader(self) -> tuple[Acts, Policy]:
        assert self._task.kb is not None
        words = first_policy(self._task, "reader").instructions
        policy = programs(self._task.kb)["bm25"].but(instructions=words)
        return self._actor("reader", self._task.kb), policy

    def _no_tools(self) -> tuple[Acts, Policy]:
        return self._actor("agent", self._task.kb), first_policy(self._task, "plain")

    def _react(self) -> tuple[Acts, Policy]:
        kb = self._kb if self._task.kb else None
        return self._actor("agent", kb, tools=True), first_policy(
            self._task, "agent", self._settings.constrained
        )

    def _supervised(self) -> tuple[Acts, Policy]:
        actor, first = self._react()
        return actor, supervised(first, self._settings)

    def _reflexion(self) -> tuple[Acts, Policy]:
        actor, first = self._react()
        run = partial(self._learn, actor)
        return actor, reflexion(self._task, run, first, self._models["actor"])

    def _blind(self) -> tuple[Acts, Policy]:
        actor, first = self._react()
        editor = editor_for(self._task, actor, first, self._settings)
        run = partial(self._learn, actor)
        return actor, without_contrast(self._task, run, first, self._models["actor"], editor)

    def _learn(self, actor: Acts, policy: Policy, examples: Sequence[Example]) -> list[Trajectory]:
        return rollout(actor, policy, self._task, examples, "Training a baseline", self._models)


def _given(actor: Acts, policy: Policy) -> tuple[Acts, Policy]:
    return actor, policy


def saved_run(folder: RunFolder, task: Task, settings: Settings, models: ModelRegistry) -> System:
    """A program is given a reader if answers are wanted, and a reader loses it if ids are."""
    record, policy = usable(folder), folder.policy()
    size = (len(task.kb.nodes), task.kb.edge_count) if task.kb else (0, 0)
    if record.actor != "agent" and task.kb is None:
        raise InputError(f"{folder.path} searches a knowledge base, and {task.name} has none.")
    if record.actor == "agent" and record.task.on_answers != task.on_answers:
        raise InputError(
            f"{folder.path} does not give the kind of answer that {task.metric_name} needs."
        )
    if (record.task.nodes, record.task.edges) != size:
        log.warning(
            "%s was optimized on another knowledge base (%s); here it runs on this task's.",
            *(folder.path, record.task.name),
        )
    kind: ActorKind = (
        "agent" if record.actor == "agent" else "reader" if task.on_answers else "program"
    )
    if kind == "reader" and record.actor == "program":
        policy = policy.but(instructions=first_policy(task, "reader").instructions)
    policy = supervised(policy, settings) if kind == "agent" else policy
    models.adapters = folder.adapters
    if policy[ADAPTER]:
        models.actor(policy[ADAPTER])
    kb = for_run(task.kb, folder, models, policy) if task.kb else None
    return partial(
        _given,
        actor_for(kind, kb, task.agent_tools, settings, models, bool(task.on_answers)),
        policy,
    )
