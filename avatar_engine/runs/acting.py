"""The models and the actor that settings call for. It imports nothing that only learning needs."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from avatar_engine.agents.agent import Agent
from avatar_engine.agents.reader import Reader
from avatar_engine.config import Settings
from avatar_engine.core.record import ActorKind
from avatar_engine.models.budget import Budget
from avatar_engine.models.endpoint import url_from_environment
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.optimizer.rollouts import Acts
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.knowledge.cluster import Cluster
from avatar_engine.retrieval.program.ranker import Ranker
from avatar_engine.retrieval.tools import toolbox


def models_for(
    settings: Settings, budget: Budget, judged: bool = False, saved_url: str | None = None
) -> ModelRegistry:
    endpoints = settings.endpoints(url_from_environment() or saved_url, judged)
    return ModelRegistry(endpoints, budget, settings.concurrency)


def actor_for(
    kind: ActorKind,
    kb: KnowledgeBase | None,
    tools: Sequence[str | Callable[..., Any]],
    settings: Settings,
    models: ModelRegistry,
    on_answers: bool,
) -> Acts:
    if settings.ray and kb:
        kb = copy.copy(kb)
        kb.cluster = Cluster(settings.ray, kb)
    if kind == "agent" or kb is None:
        made = toolbox.for_agent(tools, kb, models, settings.reranker, bool(settings.constrained))
        return Agent(models, made, settings, None if on_answers else kb)
    program = Ranker(kb, models, settings.reranker, settings.pool)
    if kind == "program":
        return program
    return Reader(program, Agent(models, (), settings), settings.passages)
