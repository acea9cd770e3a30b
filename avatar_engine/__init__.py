"""Make tool-using agents better from their own experience.

The names in `__all__` are the public API, and every module below is private. Each name is imported
when it is first used, so that importing the package is quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from avatar_engine.agents.actor import PromptActor
    from avatar_engine.agents.own.function import Rollout
    from avatar_engine.api import (
        bench,
        distill,
        estimate,
        evolve,
        export,
        export_to_ollama,
        load_actor,
        load_task,
        optimize,
        resume,
        retrieval_tools,
        rl,
        serve,
        update,
    )
    from avatar_engine.core.errors import AvatarError, InputError
    from avatar_engine.core.example import Example
    from avatar_engine.core.messages import Image, Message, Text, Thinking, ToolCall, ToolResult
    from avatar_engine.core.playbook import Rule
    from avatar_engine.core.policy import Policy, Proposal
    from avatar_engine.core.trajectory import Trajectory
    from avatar_engine.data.task import Task
    from avatar_engine.gateway.server import LLM
    from avatar_engine.integrations.dspy import DspyOptimizer, dspy_module
    from avatar_engine.integrations.smolagents import supervise
    from avatar_engine.integrations.supervised_loop import Supervisor
    from avatar_engine.optimizer.actor import Actor, Context
    from avatar_engine.optimizer.comparator import Comparator, Epoch, SearchContext
    from avatar_engine.optimizer.recorder import Event
    from avatar_engine.retrieval.knowledge.base import KnowledgeBase
    from avatar_engine.retrieval.knowledge.nodes import Node
    from avatar_engine.runs.loaded import LoadedActor
    from avatar_engine.runs.logs import diagnose, import_logs
    from avatar_engine.runs.saved import Run
    from avatar_engine.runs.store import open_store, write_report
    from avatar_engine.store.reader import Store
    from avatar_engine.tools.mcp_client import mcp_tools

__all__ = [
    "LLM",
    "Actor",
    "AvatarError",
    "Comparator",
    "Context",
    "DspyOptimizer",
    "Epoch",
    "Event",
    "Example",
    "Image",
    "InputError",
    "KnowledgeBase",
    "LoadedActor",
    "Message",
    "Node",
    "Policy",
    "PromptActor",
    "Proposal",
    "Rollout",
    "Rule",
    "Run",
    "SearchContext",
    "Store",
    "Supervisor",
    "Task",
    "Text",
    "Thinking",
    "ToolCall",
    "ToolResult",
    "Trajectory",
    "bench",
    "diagnose",
    "distill",
    "dspy_module",
    "estimate",
    "evolve",
    "export",
    "export_to_ollama",
    "import_logs",
    "load_actor",
    "load_task",
    "mcp_tools",
    "open_store",
    "optimize",
    "resume",
    "retrieval_tools",
    "rl",
    "serve",
    "supervise",
    "update",
    "write_report",
]

_HOMES = {
    "agents.actor": ("PromptActor",),
    "agents.own.function": ("Rollout",),
    "api": (
        "bench",
        "distill",
        "estimate",
        "evolve",
        "export",
        "export_to_ollama",
        "load_actor",
        "load_task",
        "optimize",
        "resume",
        "retrieval_tools",
        "rl",
        "serve",
        "update",
    ),
    "core.errors": ("AvatarError", "InputError"),
    "core.example": ("Example",),
    "core.messages": ("Image", "Message", "Text", "Thinking", "ToolCall", "ToolResult"),
    "core.playbook": ("Rule",),
    "core.policy": ("Policy", "Proposal"),
    "core.trajectory": ("Trajectory",),
    "data.task": ("Task",),
    "gateway.server": ("LLM",),
    "integrations.dspy": ("DspyOptimizer", "dspy_module"),
    "integrations.smolagents": ("supervise",),
    "integrations.supervised_loop": ("Supervisor",),
    "optimizer.actor": ("Actor", "Context"),
    "optimizer.comparator": ("Comparator", "Epoch", "SearchContext"),
    "optimizer.recorder": ("Event",),
    "retrieval.knowledge.base": ("KnowledgeBase",),
    "retrieval.knowledge.nodes": ("Node",),
    "runs.loaded": ("LoadedActor",),
    "runs.logs": ("diagnose", "import_logs"),
    "runs.saved": ("Run",),
    "runs.store": ("open_store", "write_report"),
    "store.reader": ("Store",),
    "tools.mcp_client": ("mcp_tools",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
