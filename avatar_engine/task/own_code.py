"""A task's own Python: its tools and its metric. It is trusted like any script the user runs."""

import inspect
import logging
import math
import signal
import sys
import threading
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from avatar_engine.core.data import digest
from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.core.tokens import shorten
from avatar_engine.models import keys
from avatar_engine.tools.tool import SCHEMA, WITHIN, Tool, settled

log = logging.getLogger(__name__)

UserMetric = Callable[[Example, Any], Any]


def run_module(path: Path, home: Path | None = None) -> Any:
    """It runs as if it lay in the folder `home`, and can import and open what is there."""
    home = (home or path.parent).resolve()
    module = types.ModuleType(f"_avatar_{path.stem}_{digest([str(path.resolve())])[:8]}")
    module.__file__ = str(home / path.name)
    sys.modules[module.__name__] = module  # dataclasses and type hints look it up
    if str(home) not in sys.path:
        sys.path.append(str(home))
    source = str(path.resolve())
    try:
        exec(compile(path.read_bytes(), source, "exec", dont_inherit=True), module.__dict__)
    except (Exception, SystemExit) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == source]
        line = frames[-1].lineno if frames else getattr(error, "lineno", 1)
        raise InputError(f"{path}, line {line}: {type(error).__name__}: {error}") from error
    return module


def read_tools(
    path: Path, home: Path | None = None
) -> tuple[list[Callable[..., Any]], UserMetric | None]:
    """The public typed functions with docstrings that it defines or exports, and its `metric`."""
    module = run_module(path, home)
    tools: list[Callable[..., Any]] = []
    for name, value in vars(module).items():
        if isinstance(value, list) and not name.startswith("_"):  # from mcp_tools
            tools += [each for each in value if hasattr(each, SCHEMA) and each not in tools]
        listed = name in getattr(module, "__all__", ())
        listed = listed or (inspect.isfunction(value) and hasattr(value, WITHIN))
        own = listed or getattr(value, "__module__", None) == module.__name__
        if name.startswith("_") or name == "metric" or not (own and inspect.isroutine(value)):
            continue
        parameters = inspect.signature(value).parameters.values()
        if not inspect.getdoc(value) or any(p.annotation is p.empty for p in parameters):
            log.warning(
                "%s: %s is not a tool, as it lacks a docstring or type hints. Add them, or start "
                "its name with _.",
                *(path, name),
            )
        elif value not in tools:
            try:
                Tool(value)
            except InputError as error:
                raise InputError(f"{path}: {error}") from None
            tools.append(value)
    if not tools and not hasattr(module, "metric"):
        log.warning("%s gives no tools. To use imported functions, name them in __all__.", path)
    return tools, getattr(module, "metric", None)


class _Overdue(BaseException):
    """Not an Exception, which the user's code might catch."""


def within(seconds: float, what: str, call: Callable[[], Any]) -> Any:
    """Call it on this thread, where its connections were opened. Only the main one has a limit."""

    def give_up(number: int, frame: types.FrameType | None) -> None:
        raise _Overdue

    main = threading.current_thread() is threading.main_thread()
    if not (main and hasattr(signal, "setitimer")) or signal.getitimer(signal.ITIMER_REAL)[0]:
        return call()
    previous = signal.signal(signal.SIGALRM, give_up)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds, 1)
        return call()
    except _Overdue:
        raise InputError(
            f"{what} gave no result within {seconds:g} s. Mend it, or raise metric_timeout in "
            "task.toml."
        ) from None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def call_metric(
    metric: UserMetric, example: Example, answer: Any, seconds: float
) -> tuple[float, str | None]:
    def call() -> Any:
        try:
            return settled(metric(example, answer))
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            frame = frames[min(1, len(frames) - 1)]
            raise InputError(
                f"{frame.filename}, line {frame.lineno}: your metric raised {type(error).__name__} "
                f"on example {example.id!r}: {keys.scrub(str(error))}. It was called as "
                f"metric(example, {shorten(repr(answer), 200)})."
            ) from error

    result = within(seconds, f"on example {example.id!r}, your metric", call)
    try:
        if isinstance(result, dict):
            value, feedback = result.get("score"), result.get("feedback")
        else:
            value, feedback = result if isinstance(result, tuple) else (result, None)
        score = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        score = math.nan
    if not 0 <= score <= 1:
        raise InputError(
            f"your metric returned {result!r} on example {example.id!r}. "
            "Return a number from 0 to 1, or that and a feedback text."
        )
    return score, keys.scrub(str(feedback)) if feedback else None
