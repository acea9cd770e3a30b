"""Putting together the models, actor and comparator that a task and its settings call for."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from avatar_engine.agents import prompt
from avatar_engine.agents.comparators import rules as prompts
from avatar_engine.agents.comparators import thresholds
from avatar_engine.agents.comparators.demos import DemoComparator
from avatar_engine.agents.comparators.editing import Editor
from avatar_engine.agents.reader import Reader
from avatar_engine.config import Settings
from avatar_engine.core.data import digest
from avatar_engine.core.errors import InputError
from avatar_engine.core.example import GROUP
from avatar_engine.core.policy import ADAPTER, Policy, Proposal
from avatar_engine.core.record import ActorKind
from avatar_engine.data.chains import CHAIN, MISSING, PERSONA
from avatar_engine.data.supports import with_supports
from avatar_engine.data.task import Task
from avatar_engine.models.budget import Budget
from avatar_engine.models.endpoint import MANUAL
from avatar_engine.models.manual import Manual
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.optimizer.advisor import Advisor
from avatar_engine.optimizer.epoch import Comparator, Epoch, in_turn
from avatar_engine.optimizer.leaks import LeakGuard
from avatar_engine.optimizer.recorder import RunRecorder
from avatar_engine.optimizer.rollouts import Acts
from avatar_engine.optimizer.saved_episodes import SavedEpisodes
from avatar_engine.retrieval.components import PROGRAM, SHORTLIST
from avatar_engine.retrieval.learner import advised
from avatar_engine.retrieval.learner.comparators import BlindComparator, EvidenceComparator
from avatar_engine.retrieval.learner.for_reader import RetrievalComparator
from avatar_engine.retrieval.program.baselines import baselines
from avatar_engine.retrieval.program.ranker import Ranker
from avatar_engine.retrieval.signals import needs_vectors
from avatar_engine.runs.acting import actor_for
from avatar_engine.runs.knowledge import with_vectors
from avatar_engine.runs.options import supervised
from avatar_engine.store.recall import best_training_rows
from avatar_engine.tools.tool import Tool, source_version

log = logging.getLogger(__name__)

NEEDS_MODEL = (
    "Give one with --model, such as --model openai:NAME --base-url http://localhost:11434/v1."
)
LEARNED_TOKENS = 1500
_PROMPT_TIME = 0.04


def settled(task: Task, answering: bool) -> Task:
    """A task with both answers and ids is judged on its answers if a model is `answering`."""
    if task.on_answers is None:
        task = replace(task, on_answers=answering)
    if task.kb and not task.on_answers and not all(e.answer_ids for e in task.train):
        return replace(task, train=with_supports(task.kb, task.train))
    return task


def decided(
    task: Task, settings: Settings, foreign: bool = False
) -> tuple[Task, Settings, ActorKind]:
    """Fill in whatever the user left to the task. A `foreign` actor brings its own model."""
    if not task.train:
        raise InputError(
            f"{task.name} has no train file, such as train.jsonl, so it can only be benchmarked. "
            "Add one, or name its test file instead of the folder, to have that split three ways."
        )
    has_model = foreign or settings.actor_model is not None
    advised = bool(settings.comparator_model or settings.roles.comparator.model)
    task = settled(task, has_model)
    actor = settings.actor or (
        "agent" if task.kb is None or (task.tools and has_model) else "program"
    )
    kind: ActorKind = "reader" if actor == "program" and task.on_answers else actor
    if actor == "program" and task.kb is None:
        raise InputError(
            f"{task.name} has no nodes file for a program to search. Use --actor agent."
        )
    if kind != "program" and not has_model:
        who = "answering in words" if task.on_answers else "an agent"
        raise InputError(f"{task.name}: {who} needs a language model. {NEEDS_MODEL}")
    if advised and settings.comparator == "blind":
        raise InputError("the blind comparator takes no model. Remove one of the two settings.")
    if settings.supervised and not (kind == "agent" and task.agent_tools):
        raise InputError(
            f"the supervisor watches an agent's tool calls, and this {kind} makes none. Remove "
            "--supervise, or give the task tools and use --actor agent."
        )
    if settings.ray and task.kb is None:
        log.warning("--ray is not used: it shares out work on a knowledge base, and there is none.")
    if settings.judge_model and task.metric != "judge":
        log.warning("--judge-model is not used, as the metric is not judge.")
    unseen = list(task.train[0].meta) if kind != "program" and not callable(task.metric) else []
    if unseen := [name for name in unseen if name not in (CHAIN, GROUP, MISSING, PERSONA)]:
        log.warning(
            "The model is not shown these columns: %s. See inputs in task.toml.",
            ", ".join(unseen),
        )
    embedding = settings.embedding_model or settings.roles.embedding.model or task.embedding_model
    usual = {
        "actor": actor,
        "embedding_model": embedding,
        "sample": settings.sample or (100 if kind != "program" else 500 if has_model else 2000),
        "patience": settings.patience or (4 if advised else 2),
    }
    return task, settings.model_copy(update=usual), kind


def editor_for(task: Task, actor: Acts, first: Policy, settings: Settings) -> Editor:
    tools: Mapping[str, Tool] = getattr(actor, "tools", {})
    limit = settings.max_prompt_tokens or prompt.size(first) + LEARNED_TOKENS
    if prompt.size(first) > limit:
        raise InputError(
            f"the task's instructions alone have about {prompt.size(first):,} tokens, more than "
            f"max_prompt_tokens ({limit:,}). Raise it, or shorten them."
        )
    public = " ".join(str(tool.schema()) for tool in tools.values())
    return Editor(tools, LeakGuard(task, f"{first.instructions} {public}"), limit)


def _version(metric: object) -> str:
    """Like a tool's version, it changes when the user mends the code."""
    return metric if isinstance(metric, str) else source_version(metric)


def _sparing(comparator: Comparator, budget: Budget) -> Comparator:
    """Under a time limit, an epoch's proposals take little of it: training needs it more."""

    def proposals(epoch: Epoch) -> Iterator[Proposal]:
        floor = (1 - _PROMPT_TIME) * budget.seconds_left
        for proposal in comparator(epoch):
            yield proposal
            if budget.seconds_left < floor:
                break

    return proposals


@dataclass
class Assembly:
    """All that a run needs. Making it checks the models and tools, and calls none of them.

    It starts from the `inherited` policy, if there is one. A `foreign` actor is not the engine's.
    """

    task: Task
    settings: Settings
    kind: ActorKind
    models: ModelRegistry
    inherited: Policy | None = None
    foreign: Acts | None = None

    def __post_init__(self) -> None:
        task, settings, models = self.task, self.settings, self.models
        for role, endpoint in models.endpoints.items():
            if role != "embedding" and endpoint.model != MANUAL:
                models[role]
        if task.metric == "judge" and "judge" not in models:
            raise InputError(f"the metric is a model's judgement. {NEEDS_MODEL}")
        if settings.reranker:
            models.reranker(settings.reranker)
        self.kb, self.embedding_model = None, None
        if task.kb:
            self.kb, self.embedding_model = with_vectors(task.kb, settings.embedding_model, models)
        self.actor = self.foreign or actor_for(
            self.kind, self.kb, task.agent_tools, settings, models, bool(task.on_answers)
        )
        self._words = Policy()
        if self.kind != "program" and not self.foreign:
            self._words = prompt.first_policy(task, self.kind, settings.constrained)
        start = self.inherited or self._words
        if not start[ADAPTER]:  # an adapter was trained on its own
            start = start.but(instructions=self._words.instructions or None)
        self.first = supervised(start, settings)
        if self.kb and self.kind != "agent":
            program = self.inherited or baselines(self.kb)["bm25"]
            self.first = program.but(instructions=self._words.instructions or None)
        signals = (*self.first[PROGRAM], *self.first[SHORTLIST])
        if not self.embedding_model and any(needs_vectors(x.recipe) for x in signals):
            raise InputError("the policy to start from uses vectors. Give it an embedding model.")
        if task.lookalike_labels:
            log.warning(
                "These labels differ only in their spelling, and count as different classes: %s. "
                "If any are the same class, spell them alike.",
                ", ".join(map(repr, task.lookalike_labels)),
            )
        self._editor = editor_for(task, self.actor, self._words, settings)
        self._retrieval = self._retrieval_comparator()

    def baselines(self) -> Mapping[str, Policy]:
        if self.foreign or (self.inherited and not self.settings.student_model):
            return {"given program" if self.foreign else "earlier policy": self.first}
        if self.kind == "agent" or self.kb is None:
            if self.kb:
                self.kb.warm()  # here, where its progress shows
            if self.settings.student_model:
                return {
                    "earlier student" if self.first[ADAPTER] else "untrained student": self.first
                }
            return {"react" if self.task.agent_tools else "no-tools": self.first}
        if self.kind == "program":
            return baselines(self.kb)
        name, start = self._retrieval.start() if self._retrieval else baselines(self.kb).popitem()
        return {f"{name}+reader": start.but(instructions=self._words.instructions or None)}

    def saved_episodes(self) -> SavedEpisodes | None:
        """A program has no tools with effects, and is quicker to run again than to read back."""
        if self.kind == "program":
            return None
        limits = {"max_steps", "max_observation", "tool_timeout", "reranker"}
        sampling = {"model", "base_url", "temperature", "max_output_tokens", "extra"}
        sampling |= {"tool_protocol", "chat_template_kwargs"}
        conditions = [self.settings.model_dump_json(include=limits), _version(self.task.metric)]
        conditions += [tool.version for tool in self._editor.tools.values()]
        for role, endpoint in sorted(self.models.endpoints.items()):
            if role not in ("comparator", "teacher"):
                conditions.append(endpoint.model_dump_json(include=sampling))
        return SavedEpisodes(self.models.reply_cache, digest(conditions))

    def comparator(self, recorder: RunRecorder, manual: Path, store: Path) -> Comparator:
        """The supervisor's thresholds can gain by saving tokens. All else needs misses."""
        edits = self._edits(recorder, manual, store)
        return in_turn(thresholds.proposals, lambda e: edits(e) if e.negatives else iter(()))

    def _edits(self, recorder: RunRecorder, manual: Path, store: Path) -> Comparator:
        task, settings, models, editor = self.task, self.settings, self.models, self._editor
        advisor = None
        if "comparator" in models:
            by_hand = models.endpoints["comparator"].model == MANUAL
            advisor = Advisor(Manual(manual) if by_hand else models["comparator"])
        if isinstance(self.actor, Ranker):
            writer = models.get("actor")
            if settings.comparator == "blind":
                return BlindComparator(self.actor, task, settings)
            if advisor or writer:
                return advised.AdvisedComparator(self.actor, task, settings, advisor, writer)
            return EvidenceComparator(self.actor, task, settings)
        if settings.comparator == "blind":
            return prompts.UncontrastedComparator(editor, Advisor(models["actor"]))
        rules: Comparator = prompts.CountingComparator(task, editor)
        if advisor:
            rules = prompts.AdvisedComparator(task, editor, advisor)
        if settings.student_model:  # demos would only repeat, at a cost, what the weights hold
            return (
                _sparing(rules, models.budget) if advisor or not settings.constrained else in_turn()
            )
        recall = partial(best_training_rows, store, recorder.record)
        demos = DemoComparator(task, editor, settings.demos, recall, recorder.drew_on)
        return in_turn(*filter(None, [self._retrieval]), rules, demos)

    def _retrieval_comparator(self) -> RetrievalComparator | None:
        if not isinstance(self.actor, Reader):
            return None
        kb, settings = self.actor.program.kb, self.settings
        train, val = with_supports(kb, self.task.train), with_supports(kb, self.task.val)
        if not (train and val):
            return None
        retrieval = Task(kb=kb, train=train, val=val, metric=f"recall@{settings.passages}")
        return RetrievalComparator(self.actor.program, retrieval, settings, self.models.budget)
