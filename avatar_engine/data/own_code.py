"""A task's own Python: its tools and its metric. It is trusted like any script the user runs."""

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
from avatar_engine.data import imports
from avatar_engine.models import keys
from avatar_engine.models.chat import OutageError
from avatar_engine.tools.discovery import tools_in
from avatar_engine.tools.tool import is_outage, settled

log = logging.getLogger(__name__)

UserMetric = Callable[[Example, Any], Any]

_ROUNDING = 1e-6  # a sum in float32 can miss 0 or 1 by several times 1e-7
_NOISE = 1e-15  # a larger score may be a small probability


def run_module(path: Path, home: Path | None = None) -> Any:
    """It runs as if it lay in the folder `home`, and can import and open what is there."""
    home = (home or path.parent).resolve()
    module = types.ModuleType(f"_avatar_{path.stem}_{digest([str(path.resolve())])[:8]}")
    module.__file__ = str(home / path.name)
    sys.modules[module.__name__] = module  # dataclasses and type hints look it up
    source = str(path.resolve())
    try:
        with imports.from_folder(home):
            exec(compile(path.read_bytes(), source, "exec", dont_inherit=True), module.__dict__)
    except (Exception, SystemExit) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == source]
        line = frames[-1].lineno if frames else getattr(error, "lineno", 1)
        said = keys.scrub(f"{type(error).__name__}: {error}")
        raise InputError(f"{path}, line {line}: {said}") from error
    return module


def read_tools(
    path: Path, home: Path | None = None
) -> tuple[list[Callable[..., Any]], UserMetric | None]:
    """The tools that it defines or exports, each as a function, and its `metric`."""
    module = run_module(path, home)
    try:
        tools = [tool.function for tool in tools_in(module, path)]
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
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
    """Its score and feedback. Raises `OutageError` if a service behind it is down."""

    def call() -> Any:
        try:
            return settled(metric(example, answer))
        except (Exception, SystemExit) as error:
            raised = f"your metric raised {type(error).__name__} on example {example.id!r}"
            said = keys.scrub(f"{raised}: {error}")
            if is_outage(error):
                raise OutageError(said) from error
            frames = traceback.extract_tb(error.__traceback__)
            frame = frames[min(1, len(frames) - 1)]
            raise InputError(
                f"{frame.filename}, line {frame.lineno}: {said}. It was called as "
                f"metric(example, {shorten(keys.scrub(repr(answer)), 200)})."
            ) from error

    result = within(seconds, f"on example {example.id!r}, your metric", call)
    try:
        if isinstance(result, dict):
            value, feedback = result.get("score"), result.get("feedback")
        else:
            value, feedback = result if isinstance(result, tuple) else (result, None)
        score = _number(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        score = math.nan
    if not 0 <= score <= 1:
        raise InputError(
            f"your metric returned {keys.scrub(repr(result))} on example {example.id!r}. "
            "Return a number from 0 to 1, or that and a feedback text."
        )
    return score, keys.scrub(str(feedback)) if feedback else None


def _number(value: Any) -> float:
    """Also of an array or a tensor with one value. One that rounding moved off 0 or 1 goes back."""
    score = float(value.item() if hasattr(value, "item") else value)
    if abs(score - 1) <= _ROUNDING:
        return 1.0
    return 0.0 if -_ROUNDING <= score <= _NOISE else score
