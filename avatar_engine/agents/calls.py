"""Making an episode's tool calls."""

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from avatar_engine.agents.episode import Episode
from avatar_engine.core.tokens import shorten
from avatar_engine.supervisor.supervisor import MOST_READ, StepSupervisor
from avatar_engine.supervisor.triggers import StepContext
from avatar_engine.tools.builtin import Asker, asker
from avatar_engine.tools.tool import Result, Tool

caller: ContextVar[tuple[str | None, StepContext | None, StepSupervisor | None]] = ContextVar(
    "caller", default=(None, None, None)
)
"""While a tool that is an agent runs: its name, and its caller's scene and supervisor."""


def call_tool(
    tools: Mapping[str, Tool],
    episode: Episode,
    timeout: float,
    name: str,
    arguments: Mapping[str, Any],
) -> Result:
    """The call is always really made, as it may have effects."""
    tool = tools[name]
    if name == "follow" and not tool.own and isinstance(arguments.get("nodes"), str | list):
        given = arguments["nodes"]
        names = map(str, [given] if isinstance(given, str) else given)
        arguments = {**arguments, "nodes": [n for x in names for n in episode.sets.get(x, [x])]}
    if name == "ask_user":
        asker.set(Asker(episode.query, episode.persona, episode.steps))
    if tool.delegates:
        token = caller.set((name, episode.scene, episode.supervisor))
        try:
            return tool(arguments, timeout)
        finally:
            caller.reset(token)
    result = tool(arguments, timeout)
    if tool.own:
        return result._replace(
            text=shorten(result.text, MOST_READ if episode.supervisor else episode.room)
        )
    return result
