"""The models and the actor that settings call for. It imports nothing that only learning needs."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from avatar_engine.actors.agent.actor import Agent
from avatar_engine.actors.program.actor import ProgramActor
from avatar_engine.actors.reader import Reader
from avatar_engine.actors.rollouts import Acts
from avatar_engine.core.record import ActorKind
from avatar_engine.knowledge.base import KnowledgeBase
from avatar_engine.knowledge.cluster import Cluster
from avatar_engine.models.budget import Budget
from avatar_engine.models.endpoint import url_from_environment
from avatar_engine.models.roster import Roster
from avatar_engine.runs.settings import Settings
from avatar_engine.tools import toolbox


def roster_for(
    settings: Settings, budget: Budget, judged: bool = False, saved_url: str | None = None
) -> Roster:
    endpoints = settings.endpoints(url_from_environment() or saved_url, judged)
    return Roster(endpoints, budget, settings.concurrency)


def actor_for(
    kind: ActorKind,
    kb: KnowledgeBase | None,
    tools: Sequence[str | Callable[..., Any]],
    settings: Settings,
    roster: Roster,
    on_answers: bool,
) -> Acts:
    if settings.ray and kb:
        kb = copy.copy(kb)
        kb.cluster = Cluster(settings.ray, kb)
    if kind == "agent" or kb is None:
        made = toolbox.for_agent(tools, kb, roster, settings.reranker, bool(settings.constrained))
        return Agent(roster, made, settings, None if on_answers else kb)
    program = ProgramActor(kb, roster, settings.reranker, settings.pool)
    if kind == "program":
        return program
    return Reader(program, Agent(roster, (), settings), settings.passages)
