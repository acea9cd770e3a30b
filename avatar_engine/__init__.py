"""Make tool-using agents better from their own experience.

The names in `__all__` are the public API, and every module below is private. Each name is imported
when it is first used, so that importing the package is quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from avatar_engine.api.actor import Actor, load_actor
    from avatar_engine.api.bench import bench
    from avatar_engine.api.diagnosing import diagnose
    from avatar_engine.api.estimate import estimate
    from avatar_engine.api.exporting import export
    from avatar_engine.api.importing import import_logs
    from avatar_engine.api.knowledge import retrieval_tools
    from avatar_engine.api.reporting import write_report
    from avatar_engine.api.resuming import resume
    from avatar_engine.api.runs import Run, optimize
    from avatar_engine.api.serving import serve
    from avatar_engine.api.store import open_store
    from avatar_engine.api.supervising import Supervisor
    from avatar_engine.api.tasks import load_task
    from avatar_engine.api.training import distill, evolve, rl
    from avatar_engine.core.errors import AvatarError, InputError
    from avatar_engine.core.example import Example
    from avatar_engine.core.trajectory import Trajectory
    from avatar_engine.integrations.dspy_module import dspy_module
    from avatar_engine.integrations.dspy_optimizer import DspyOptimizer
    from avatar_engine.integrations.smolagents import supervise
    from avatar_engine.knowledge.base import KnowledgeBase
    from avatar_engine.knowledge.nodes import Node
    from avatar_engine.store.reader import Store
    from avatar_engine.task.task import Task
    from avatar_engine.tools.mcp_client import mcp_tools

__all__ = [
    "Actor",
    "AvatarError",
    "DspyOptimizer",
    "Example",
    "InputError",
    "KnowledgeBase",
    "Node",
    "Run",
    "Store",
    "Supervisor",
    "Task",
    "Trajectory",
    "bench",
    "diagnose",
    "distill",
    "dspy_module",
    "estimate",
    "evolve",
    "export",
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
    "write_report",
]

_HOMES = {
    "api.actor": ("Actor", "load_actor"),
    "api.bench": ("bench",),
    "api.knowledge": ("retrieval_tools",),
    "api.runs": ("Run", "optimize"),
    "api.resuming": ("resume",),
    "api.estimate": ("estimate",),
    "api.store": ("open_store",),
    "api.supervising": ("Supervisor",),
    "api.tasks": ("load_task",),
    "api.training": ("evolve", "distill", "rl"),
    "api.exporting": ("export",),
    "api.serving": ("serve",),
    "api.diagnosing": ("diagnose",),
    "api.importing": ("import_logs",),
    "api.reporting": ("write_report",),
    "core.errors": ("AvatarError", "InputError"),
    "core.example": ("Example",),
    "core.trajectory": ("Trajectory",),
    "integrations.dspy_module": ("dspy_module",),
    "integrations.dspy_optimizer": ("DspyOptimizer",),
    "integrations.smolagents": ("supervise",),
    "knowledge.base": ("KnowledgeBase",),
    "knowledge.nodes": ("Node",),
    "store.reader": ("Store",),
    "task.task": ("Task",),
    "tools.mcp_client": ("mcp_tools",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
