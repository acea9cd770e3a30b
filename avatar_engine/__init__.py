"""Make tool-using agents better from their own experience.

The names in `__all__` are the public API, and every module below is private. Each name is imported
when it is first used, so that importing the package is quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from avatar_engine.core.errors import AvatarError, InputError
    from avatar_engine.core.example import Example
    from avatar_engine.core.trajectory import Trajectory
    from avatar_engine.data.task import Task
    from avatar_engine.integrations.dspy_module import dspy_module
    from avatar_engine.integrations.dspy_optimizer import DspyOptimizer
    from avatar_engine.integrations.smolagents import supervise
    from avatar_engine.integrations.supervised_loop import Supervisor
    from avatar_engine.retrieval.knowledge.base import KnowledgeBase
    from avatar_engine.retrieval.knowledge.nodes import Node
    from avatar_engine.runs.actor import Actor, load_actor
    from avatar_engine.runs.bench import bench
    from avatar_engine.runs.diagnosing import diagnose
    from avatar_engine.runs.estimate import estimate
    from avatar_engine.runs.exporting import export
    from avatar_engine.runs.importing import import_logs
    from avatar_engine.runs.knowledge import retrieval_tools
    from avatar_engine.runs.reporting import write_report
    from avatar_engine.runs.resuming import resume
    from avatar_engine.runs.serving import serve
    from avatar_engine.runs.start import Run, optimize
    from avatar_engine.runs.store import open_store
    from avatar_engine.runs.tasks import load_task
    from avatar_engine.runs.training import distill, evolve, rl
    from avatar_engine.store.reader import Store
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
    "runs.actor": ("Actor", "load_actor"),
    "runs.bench": ("bench",),
    "runs.knowledge": ("retrieval_tools",),
    "runs.start": ("Run", "optimize"),
    "runs.resuming": ("resume",),
    "runs.estimate": ("estimate",),
    "runs.store": ("open_store",),
    "integrations.supervised_loop": ("Supervisor",),
    "runs.tasks": ("load_task",),
    "runs.training": ("evolve", "distill", "rl"),
    "runs.exporting": ("export",),
    "runs.serving": ("serve",),
    "runs.diagnosing": ("diagnose",),
    "runs.importing": ("import_logs",),
    "runs.reporting": ("write_report",),
    "core.errors": ("AvatarError", "InputError"),
    "core.example": ("Example",),
    "core.trajectory": ("Trajectory",),
    "integrations.dspy_module": ("dspy_module",),
    "integrations.dspy_optimizer": ("DspyOptimizer",),
    "integrations.smolagents": ("supervise",),
    "retrieval.knowledge.base": ("KnowledgeBase",),
    "retrieval.knowledge.nodes": ("Node",),
    "store.reader": ("Store",),
    "data.task": ("Task",),
    "tools.mcp_client": ("mcp_tools",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
