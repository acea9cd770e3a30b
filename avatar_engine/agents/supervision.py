"""Hooks that put the supervisor on the built-in agent, and on the agents that are its tools."""

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import NamedTuple

from avatar_engine.agents.browsing import ResultLabels
from avatar_engine.agents.hook import Hook
from avatar_engine.agents.loop import Episode
from avatar_engine.agents.window import Window
from avatar_engine.config import AgentSettings
from avatar_engine.core.errors import AvatarError
from avatar_engine.core.example import Example
from avatar_engine.core.messages import Message, ToolCall, ToolResult
from avatar_engine.core.tokens import shorten
from avatar_engine.core.trajectory import Trajectory, exchanges
from avatar_engine.models.model import Model
from avatar_engine.models.prompts import render
from avatar_engine.supervisor.supervisor import MOST_READ, StepSupervisor, with_reads
from avatar_engine.supervisor.triggers import StepContext
from avatar_engine.tools.tool import Result, Tool

_VERIFYING_STEPS = 8


class Caller(NamedTuple):
    """The name of the tool that an agent runs as, and its caller's context and supervisor."""

    name: str | None = None
    context: StepContext | None = None
    supervisor: StepSupervisor | None = None

    def context_of(self, episode: Episode) -> StepContext:
        return StepContext(episode.example.prompt, episode.steps, self.name, self.context)


NO_CALLER = Caller()
current_caller = ContextVar("current_caller", default=NO_CALLER)


@dataclass
class SubAgents(Hook):
    """An agent that is another's tool shares that one's supervisor, and signs its messages."""

    caller: Caller
    supervisor: StepSupervisor | None

    def before_call(self, episode: Episode, call: ToolCall) -> ToolCall:
        if episode.tools[call.name].delegates:
            current_caller.set(Caller(call.name, self.caller.context_of(episode), self.supervisor))
        return call

    def finish(self, episode: Episode, trajectory: Trajectory) -> Trajectory:
        if self.caller.name is None:
            return trajectory
        signed = [
            replace(message, agent=self.caller.name) if message.role == "assistant" else message
            for message in trajectory.messages
        ]
        return replace(trajectory, messages=signed)


@dataclass
class Supervision(Hook):
    """Puts each result before the supervisor."""

    caller: Caller
    supervisor: StepSupervisor

    def after_call(
        self, episode: Episode, call: ToolCall, output: Result, result: ToolResult
    ) -> ToolResult:
        tool, supervisor = episode.tools.get(call.name), self.supervisor
        if tool and tool.own and not tool.delegates:
            result = replace(result, text=shorten(result.text, MOST_READ))
        if tool and tool.has_state and not (is_read_only(tool) or result.error):
            # The same call with the same result may well have done something new.
            thresholds = supervisor.thresholds.model_copy(update={"window": 0, "interval": 0})
            supervisor = replace(supervisor, thresholds=thresholds)
        exchange = next(each for each in exchanges(episode.messages) if each.call is call)
        exchange.result = result
        step = supervisor(self.caller.context_of(episode), exchange.as_step())
        return replace(
            result, text=step.observation, original=step.original, interventions=step.interventions
        )

    def finish(self, episode: Episode, trajectory: Trajectory) -> Trajectory:
        return replace(trajectory, messages=with_reads(trajectory.messages))


def is_read_only(tool: Tool) -> bool:
    """Whether it is known to have no effects. A user's tool must say so: `f.read_only = True`."""
    if tool.own:
        return getattr(tool.original, "read_only", False) is True
    return tool.name != "ask_user"


def verify(model: Model, tools: Mapping[str, Tool], settings: AgentSettings, question: str) -> str:
    """The supervisor's model checks a fact with these tools, itself unsupervised."""
    episode = Episode(
        example=Example("", question),
        messages=[Message("system", render(__file__, "verify")), Message("user", question)],
        tools=tools,
        schemas=[tool.schema() for tool in tools.values()],
        settings=settings.model_copy(update={"max_steps": _VERIFYING_STEPS}),
        window=Window(settings.max_observation),
        hooks=[ResultLabels()],
        sample=0,
    )
    episode.run(model)
    if (finding := episode.trajectory().reply) is None:
        raise AvatarError(f"the verification gave no finding: {episode.error}")
    return finding
