"""The components of a policy that a model reads, besides its instructions and playbook."""

from pydantic import TypeAdapter

from avatar_engine.core.data import Data
from avatar_engine.core.policy import Component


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
