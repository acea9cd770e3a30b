"""SMART in the agent's loop: the indicators that open a student's turns, and the simulated user."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from avatar_engine.agents.hook import Hook
from avatar_engine.agents.loop import Episode
from avatar_engine.core.answers import final_answer
from avatar_engine.core.messages import ToolCall
from avatar_engine.core.trajectory import Trajectory
from avatar_engine.data.chains import PERSONA, REASONING, indicator, unmarked
from avatar_engine.models.chat import Request
from avatar_engine.tools.builtin import Asker, asker

NEVER_CALLS, EVEN, ALWAYS_CALLS = 0.0, 0.5, 1.0
"""Thresholds of confidence. New weights always call, until the gate has passed a lower one."""


def indicators(tools: Iterable[str]) -> tuple[str, ...]:
    """The one for reasoning, and then those of these tools."""
    return tuple(dict.fromkeys([REASONING, *map(indicator, tools)]))


@dataclass
class Openers(Hook):
    """Each reply starts with one of the `openers`. These and `sure` are as in a `Request`.

    `sure` holds until a tool has been called. After that it would only hold back the answer.
    """

    openers: tuple[str, ...]
    sure: float = EVEN

    def before_model(self, episode: Episode, request: Request) -> Request:
        if episode.last_chance:
            return request
        return replace(request, openers=self.openers, sure=EVEN if episode.steps else self.sure)

    def finish(self, episode: Episode, trajectory: Trajectory) -> Trajectory:
        chances = (each.confidence for each in episode.messages if each.role == "assistant")
        return replace(trajectory, confidence=next(chances, None))


class UnmarkedAnswer(Hook):
    """Reads the answer from a reply that has indicators in it."""

    def finish(self, episode: Episode, trajectory: Trajectory) -> Trajectory:
        return replace(trajectory, answer=final_answer(unmarked(trajectory.reply or "")))


class SimulatedUser(Hook):
    """Tells the tool `ask_user` the query, the persona to play and what was asked before."""

    def before_call(self, episode: Episode, call: ToolCall) -> ToolCall:
        if call.name == "ask_user":
            persona = str(episode.example.meta.get(PERSONA) or "")
            asker.set(Asker(episode.example.prompt, persona, episode.steps))
        return call
