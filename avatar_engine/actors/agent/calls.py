"""Making the tool calls of one turn."""

import json
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from avatar_engine.actors.agent.episode import Episode
from avatar_engine.core.data import digest
from avatar_engine.core.tokens import shorten
from avatar_engine.models.logbook import Replay
from avatar_engine.supervisor.decision import MOST_READ
from avatar_engine.supervisor.scene import Scene
from avatar_engine.supervisor.supervisor import Supervisor
from avatar_engine.tools.ask_user import Asker, asker
from avatar_engine.tools.tool import Result, Tool

caller: ContextVar[tuple[str | None, Scene | None, Supervisor | None]] = ContextVar(
    "caller", default=(None, None, None)
)
"""While a tool that is an agent runs: its name, and its caller's scene and supervisor."""


class Calls:
    """The user's tools may cost money or change things, so their results are replayed, under
    the `key` of the reply that asked for them."""

    def __init__(
        self, tools: Mapping[str, Tool], episode: Episode, key: str, replay: Replay, timeout: float
    ) -> None:
        self._tools, self._episode, self._key = tools, episode, key
        self._replay, self._timeout, self._made = replay, timeout, list[str]()

    def __call__(self, name: str, arguments: Mapping[str, Any]) -> Result:
        tool, episode = self._tools[name], self._episode
        if name == "follow" and not tool.own and isinstance(arguments.get("nodes"), str | list):
            given = arguments["nodes"]
            names = map(str, [given] if isinstance(given, str) else given)
            arguments = {**arguments, "nodes": [n for x in names for n in episode.sets.get(x, [x])]}
        if name == "ask_user":
            asker.set(Asker(episode.query, episode.persona, episode.steps))
        if tool.delegates:
            token = caller.set((name, episode.scene, episode.supervisor))
            try:
                return tool(arguments, self._timeout)
            finally:
                caller.reset(token)
        self._made.append(json.dumps([name, arguments]))
        return self._once(tool, arguments) if tool.own else tool(arguments, self._timeout)

    def _once(self, tool: Tool, arguments: Mapping[str, Any]) -> Result:
        whole = self._episode.supervisor is not None
        key = digest([self._key, tool.version, *self._made, *["whole"] * whole])
        if (known := self._replay.get(key)) is None:
            result = tool(arguments, self._timeout)
            known = shorten(result.text, MOST_READ if whole else self._episode.room), result.error
            self._replay.put(key, known)
        return Result(*known)
