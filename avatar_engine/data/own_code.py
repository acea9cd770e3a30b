"""A user's own Python: running a file, reading tools.py, and calling a task's metric.

It is trusted like any script that the user runs. It can import the modules beside it, and does not
see another task's of the same name.
"""

import inspect
import logging
import math
import signal
import sys
import threading
import traceback
import types
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from importlib import invalidate_caches
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, NamedTuple

from avatar_engine.core.data import digest
from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.core.tokens import shorten
from avatar_engine.core.trajectory import Trajectory
from avatar_engine.models import keys
from avatar_engine.models.chat import OutageError
from avatar_engine.tools.tool import is_outage, resolve_async, tools_in

log = logging.getLogger(__name__)

UserMetric = Callable[..., Any]
"""Of an example and the answer, and perhaps of the trajectory too."""

METRIC_SECONDS = 120.0

_ROUNDING = 1e-6  # a sum in float32 can miss 0 or 1 by several times 1e-7
_NOISE = 1e-15  # a larger score may be a small probability

_added: set[str] = set()
"""The entries of `sys.path` that are there for tasks."""


def run_module(path: Path, home: Path | None = None) -> Any:
    """Run a user's file and return its module. Any failure is an `InputError` with its line.

    It runs as if it lay in the folder `home`, and can import and open what is there.
    """
    home = (home or path.parent).resolve()
    module = types.ModuleType(f"_avatar_{path.stem}_{digest([str(path.resolve())])[:8]}")
    module.__file__ = str(home / path.name)
    sys.modules[module.__name__] = module  # dataclasses and type hints look it up
    source = str(path.resolve())
    try:
        with _importing_from(home):
            exec(compile(path.read_bytes(), source, "exec", dont_inherit=True), module.__dict__)
    except (Exception, SystemExit) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == source]
        line = frames[-1].lineno if frames else getattr(error, "lineno", 1)
        message = keys.scrub(f"{type(error).__name__}: {error}")
        raise InputError(f"{path}, line {line}: {message}") from error
    return module


class OwnCode(NamedTuple):
    """What tools.py defines or exports. Each of the `tools` is a function."""

    tools: Sequence[Callable[..., Any]] = ()
    metric: UserMetric | None = None
    environment: type | None = None


def read_tools(path: Path, home: Path | None = None) -> OwnCode:
    module = run_module(path, home)
    try:
        tools = [tool.function for tool in tools_in(module, path)]
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    code = OwnCode(tools, getattr(module, "metric", None), _environment_in(module))
    if not any(code):
        log.warning("%s gives no tools. To use imported functions, name them in __all__.", path)
    return code


def _environment_in(module: Any) -> type | None:
    """Libraries have classes of this name too, so one from elsewhere must be in `__all__`."""
    kind = getattr(module, "Environment", None)
    if not inspect.isclass(kind) or issubclass(kind, Enum):
        return None
    source = kind.__module__
    is_own = source == module.__name__ or is_beside(
        source.partition(".")[0], Path(module.__file__).parent
    )
    return kind if is_own or "Environment" in getattr(module, "__all__", ()) else None


@contextmanager
def _importing_from(home: Path) -> Iterator[None]:
    """The folder stays on the path, after the installed packages and before earlier tasks."""
    invalidate_caches()
    if str(home) not in sys.path or str(home) in _added:
        _added.add(str(home))
        earlier = [entry for entry in sys.path if entry in _added and entry != str(home)]
        sys.path[:] = [*(entry for entry in sys.path if entry not in _added), str(home), *earlier]
        for name in _loaded_from(earlier):
            if PathFinder.find_spec(name.partition(".")[0], [str(home)]):
                del sys.modules[name]
    before = set(sys.path)
    try:
        yield
    finally:
        _added.update(entry for entry in set(sys.path) - before if _is_in(entry, home))


@contextmanager
def without_tasks(home: Path, draft: Path) -> Iterator[None]:
    """As on a machine that has the folder `draft`, but not `home` or any task."""
    path, writes = list(sys.path), sys.dont_write_bytecode
    gone = {*_added, str(home), *(entry for entry in path if Path(entry).resolve() == home)}
    hidden = {name: sys.modules.pop(name) for name in _loaded_from(gone)}
    sys.path[:], sys.dont_write_bytecode = [entry for entry in path if entry not in gone], True
    try:
        yield
    finally:
        for name in _loaded_from([entry for entry in sys.path if _is_in(entry, draft)]):
            del sys.modules[name]
        sys.path[:], sys.dont_write_bytecode = path, writes
        sys.modules.update(hidden)


def is_beside(name: str, home: Path) -> bool:
    """Whether importing this top-level name from a task's code leads into its folder."""
    if name in sys.stdlib_module_names or name == __name__.partition(".")[0]:
        return False
    spec = PathFinder.find_spec(name, [*(x for x in sys.path if x not in _added), str(home)])
    places = [*(spec.submodule_search_locations or [spec.origin or ""])] if spec else []
    return any(Path(place).parent.resolve() == home for place in places)


def _is_in(entry: str, folder: Path) -> bool:
    return Path(entry).resolve().is_relative_to(folder)


def _loaded_from(entries: Collection[str]) -> list[str]:
    """The names of the modules that were found through these entries of the path."""
    folders, tops = {Path(entry).resolve() for entry in entries}, set[str]()
    for name, module in list(sys.modules.items()) if folders else ():
        spec = None if "." in name else getattr(module, "__dict__", {}).get("__spec__")
        places = [*(spec.submodule_search_locations or [spec.origin or ""])] if spec else []
        if any(Path(place).parent in folders for place in places):
            tops.add(name)
    tops -= {"__main__", __name__.partition(".")[0]}
    return [name for name in list(sys.modules) if name.partition(".")[0] in tops]


class _Overdue(BaseException):
    """Not an Exception, which the user's code might catch."""


def with_timeout(seconds: float, what: str, call: Callable[[], Any]) -> Any:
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
    metric: UserMetric, example: Example, answer: Any, trajectory: Trajectory, seconds: float
) -> tuple[float, str | None]:
    """Its score and feedback. Raises `OutageError` if a service behind it is down."""
    third = _trajectory_parameter(metric)
    by_name = third is not None and third.kind is not third.POSITIONAL_ONLY
    more = [trajectory] if third and not by_name else []
    named = {third.name: trajectory} if third and by_name else {}

    def call() -> Any:
        try:
            return resolve_async(metric(example, answer, *more, **named))
        except (Exception, SystemExit) as error:
            raised = f"your metric raised {type(error).__name__} on example {example.id!r}"
            message = keys.scrub(f"{raised}: {error}")
            if is_outage(error):
                raise OutageError(message) from error
            frames = traceback.extract_tb(error.__traceback__)
            frame = frames[min(1, len(frames) - 1)]
            raise InputError(
                f"{frame.filename}, line {frame.lineno}: {message}. It was called as "
                f"metric(example, {shorten(keys.scrub(repr(answer)), 200)}"
                f"{', trajectory' if third else ''})."
            ) from error

    result = with_timeout(seconds, f"on example {example.id!r}, your metric", call)
    return score_and_feedback(result, "your metric", example)


def _trajectory_parameter(metric: UserMetric) -> inspect.Parameter | None:
    """A further parameter that has no default, or that is called `trajectory`."""
    try:
        further = list(inspect.signature(metric).parameters.values())[2:]
    except (TypeError, ValueError):
        return None
    single = (each for each in further if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
    return next((p for p in single if p.default is p.empty or p.name == "trajectory"), None)


def score_and_feedback(result: Any, source: str, example: Example) -> tuple[float, str | None]:
    """From what the user's code returned: a score, that and feedback, or a dict of the two."""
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
            f"{source} returned {keys.scrub(repr(result))} on example {example.id!r}. "
            "Return a number from 0 to 1, or that and a feedback text."
        )
    return score, keys.scrub(str(feedback)) if feedback else None


def _number(value: Any) -> float:
    """Also of an array or a tensor with one value. One that rounding moved off 0 or 1 goes back."""
    score = float(value.item() if hasattr(value, "item") else value)
    if abs(score - 1) <= _ROUNDING:
        return 1.0
    return 0.0 if -_ROUNDING <= score <= _NOISE else score
