"""How a feature attaches to the built-in agent's loop."""

from typing import TYPE_CHECKING

from avatar_engine.core.messages import ToolCall, ToolResult
from avatar_engine.core.trajectory import Trajectory
from avatar_engine.models.chat import Reply, Request
from avatar_engine.tools.tool import Result

if TYPE_CHECKING:
    from avatar_engine.agents.loop import Episode


class Hook:
    """Override the methods that you need. An episode's hooks run in the order of their list.

    A fork of an episode gets shallow copies of its hooks, so replace a hook's state rather than
    changing it in place.
    """

    def before_model(self, episode: "Episode", request: Request) -> Request:
        """The request to send. The transcript does not keep the change."""
        return request

    def after_model(self, episode: "Episode", reply: Reply) -> Reply:
        """The reply to act on."""
        return reply

    def before_call(self, episode: "Episode", call: ToolCall) -> ToolCall:
        """The call to make. A context variable that is set here lasts for this call alone."""
        return call

    def after_call(
        self, episode: "Episode", call: ToolCall, output: Result, result: ToolResult
    ) -> ToolResult:
        """The result to show to the model. `output` is what the tool gave."""
        return result

    def after_answer(self, episode: "Episode") -> str | None:
        """The user's next turn, if the episode is to go on after a reply with no call."""
        return None

    def finish(self, episode: "Episode", trajectory: Trajectory) -> Trajectory:
        """The trajectory to give back."""
        return trajectory
