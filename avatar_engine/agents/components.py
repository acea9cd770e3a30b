"""The components of a policy that a model reads, besides its instructions and playbook."""

from pydantic import TypeAdapter

from avatar_engine.core.data import Data
from avatar_engine.core.policy import Component, Policy


class Move(Data, frozen=True):
    """A tool call in a demo. `arguments` is JSON."""

    tool: str
    arguments: str
    observation: str


class Demo(Data, frozen=True):
    """A solved training query, to show to a model."""

    query: str
    steps: tuple[Move, ...] = ()
    answer: str


class ToolNote(Data, frozen=True):
    """A description that replaces a tool's own."""

    name: str
    description: str


TOOL_NOTES = Component[tuple[ToolNote, ...]]("tools", TypeAdapter(tuple[ToolNote, ...]), ())
DEMOS = Component[tuple[Demo, ...]]("demos", TypeAdapter(tuple[Demo, ...]), ())
SHOTS = Component("shots", TypeAdapter(int), 0)
"""How many of the demos a query is shown."""
DEMOS_AS_TURNS = Component("demos_as_turns", TypeAdapter(bool), False)
"""Whether the built-in agent sees them as earlier turns, and not in its system prompt."""


def without_demos(policy: Policy) -> Policy:
    return policy.but(demos=None, shots=None, demos_as_turns=None)
