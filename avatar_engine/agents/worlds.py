"""Hooks for an episode in an environment, and for a user who talks back."""

from collections.abc import Mapping
from dataclasses import dataclass

from avatar_engine.agents.hook import Hook
from avatar_engine.agents.loop import Episode
from avatar_engine.core.messages import ToolCall, ToolResult
from avatar_engine.data import user
from avatar_engine.data.environment import World
from avatar_engine.models.model import Model
from avatar_engine.tools.tool import Result


def enter(episode: Episode, world: World, descriptions: Mapping[str, str]) -> None:
    """Offer the world's tools too, with any learned descriptions. Others of their names win."""
    taken = {*episode.tools, *episode.example.caller_tool_names}
    new = {name: tool for name, tool in world.tools.items() if name not in taken}
    episode.tools = {**episode.tools, **new}
    episode.schemas = [*episode.schemas, *(new[n].schema(descriptions.get(n)) for n in new)]
    episode.hooks.append(EndAtTimeout())


class EndAtTimeout(Hook):
    """A call that is still running may change the state at any moment, so nothing can follow it."""

    def after_call(
        self, episode: Episode, call: ToolCall, output: Result, result: ToolResult
    ) -> ToolResult:
        if output.error == "timeout" and episode.tools[call.name].has_state:
            episode.end("exception", f"{call.name} timed out, so the state is not known")
        return result


@dataclass
class TalkingUser(Hook):
    world: World | None
    model: Model | None

    def after_answer(self, episode: Episode) -> str | None:
        most = episode.settings.max_user_turns
        return user.next_turn(episode.example, episode.messages, self.world, self.model, most)
