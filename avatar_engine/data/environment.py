"""The life cycle of a user's `Environment` class: a new instance for each episode.

with environment.opened(kind, example, timeout) as world:
    ...  # act with world.tools or world.instance, and hear world.reply(message)
    trajectory = world.score(trajectory)
"""

import copy
import inspect
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from queue import SimpleQueue
from typing import Any

from avatar_engine.core import failures, workers
from avatar_engine.core.errors import InputError, described
from avatar_engine.core.example import Example
from avatar_engine.core.trajectory import Trajectory
from avatar_engine.data.own_code import score_and_feedback
from avatar_engine.models import keys
from avatar_engine.models.chat import OutageError
from avatar_engine.tools import methods
from avatar_engine.tools.tool import Tool, is_outage, resolve_async

log = logging.getLogger(__name__)

_RESERVED = ("tools", "reply", "score", "close")
_SCORED = ("ok", "step_limit")
_SAMPLE = 32
_SECONDS_TO_CLOSE = 5  # after Ctrl-C

_open: set["World"] = set()
_lock = threading.Lock()


@contextmanager
def opened(kind: type, example: Example, timeout: float | None) -> Iterator["World"]:
    """A new instance, which is closed however the block ends. It gets the whole example.

    With a `timeout`, each of its methods has so many seconds, and all run on one thread of its
    own, so that a connection made in its constructor works in its tools. With None, it is made,
    heard, scored and closed on the calling thread, for an agent that calls the instance there.

    If its code fails, this and the world's methods raise `InputError`; or `OutageError`, if that
    was by a time-out or a service that is down.
    """
    world = World(kind, example, timeout)
    with _lock:
        _open.add(world)
    try:
        world.open()
        yield world
    finally:
        world.close()


def close_all() -> None:
    """After Ctrl-C, which does not wait for the episodes that are under way."""
    with _lock:
        worlds = list(_open)
    wait([workers.started(world.close) for world in worlds], _SECONDS_TO_CLOSE)


def defines(kind: type | None, method: str) -> bool:
    return callable(getattr(kind, method, None))


def check_class(kind: object) -> None:
    if not inspect.isclass(kind):
        raise InputError(
            f"environment must be a class, not a {type(kind).__name__}: each episode makes its own "
            "instance."
        )
    try:
        inspect.signature(kind).bind("example")
    except (TypeError, ValueError):
        raise InputError(
            f"{kind.__name__} needs a constructor that takes the example alone: "
            "def __init__(self, example)."
        ) from None


@lru_cache(maxsize=32)
def declared_tools(kind: type) -> Mapping[str, Tool]:
    """Its public methods with docstrings. They only describe: a `World` has the ones to call."""
    return methods.documented(kind, _RESERVED)


def known_tools(kind: type, examples: Sequence[Example]) -> list[Tool]:
    """What its episodes offer. If it has `tools`, that is asked for a sample of the examples."""
    if not hasattr(kind, "tools"):
        return list(declared_tools(kind).values())
    found: dict[str, Tool] = {}
    for example in examples[:: 1 + len(examples) // (_SAMPLE + 1)]:
        with opened(kind, example, None) as world:
            found |= {name: tool for name, tool in world.tools.items() if name not in found}
    return list(found.values())


class World:
    """One episode's environment: the user's `instance`, and its `tools` by name."""

    instance: Any = None

    def __init__(self, kind: type, example: Example, timeout: float | None) -> None:
        self._kind, self._example, self._timeout = kind, example, timeout
        self._thread = _Thread() if timeout else None
        self.tools: dict[str, Tool] = {}

    @property
    def speaks(self) -> bool:
        """Whether it plays the user."""
        return defines(self._kind, "reply")

    def open(self) -> None:
        def make() -> None:
            self.instance = self._kind(_private_copy(self._example))

        self._call("__init__", make)
        declared = declared_tools(self._kind)
        chosen = self._call("tools", self._listed) if hasattr(self._kind, "tools") else declared
        start = self._thread.start if self._thread else workers.started
        for each in chosen:
            try:
                tool = methods.as_tool(each, self.instance, declared, _RESERVED)
            except InputError as error:
                raise InputError(f"{self._kind.__name__}.tools: {error}") from None
            if tool.name in self.tools:
                raise InputError(f"{self._kind.__name__}.tools gave two called {tool.name}.")
            self.tools[tool.name] = tool.run_by(start, _warned_of(self._kind))

    def reply(self, message: str) -> str | None:
        """The user's next turn after the agent's `message`, or None if the conversation is over."""
        if not self.speaks:
            return None
        said = self._call("reply", partial(self.instance.reply, message))
        if not isinstance(said, str | None):
            raise InputError(
                f"{self._kind.__name__}.reply returned a {type(said).__name__} on example "
                f"{self._example.id!r}. Return the user's next turn as text, or None to end."
            )
        return keys.scrub(said) if said and said.strip() else None

    def score(self, trajectory: Trajectory) -> Trajectory:
        """With the score of the end state, if the environment gives one.

        An episode that ran out of steps has an end state too. One that broke off is left to the
        task's usual rules.
        """
        has_ended = trajectory.status in _SCORED and not failures.tool_outage(trajectory)
        if not (defines(self._kind, "score") and has_ended):
            return trajectory
        result = self._call("score", partial(self.instance.score, trajectory))
        score, feedback = score_and_feedback(result, f"{self._kind.__name__}.score", self._example)
        return replace(trajectory, score=score, feedback=feedback)

    def close(self) -> None:
        """Only the first call counts. A failure is logged, as the episode stands without it."""
        with _lock:
            if self not in _open:
                return
            _open.remove(self)

        def close() -> Any:
            if self.instance is not None and defines(self._kind, "close"):
                return self.instance.close()

        own = self._thread
        if own and own.is_busy and self.instance is not None:  # closing may be what frees it
            self._thread = _Thread()
        try:
            self._call("close", close)
        except (InputError, OutageError) as error:
            log.warning("%s", error)
        finally:
            for thread in filter(None, {own, self._thread}):
                thread.stop()

    def _listed(self) -> Any:
        listed = self.instance.tools
        listed = resolve_async(listed(), self._timeout) if callable(listed) else listed
        if isinstance(listed, str | Mapping | None):
            raise TypeError(f"it must give a list of tools, not {type(listed).__name__}")
        return list(listed)

    def _call(self, method: str, function: Callable[[], Any]) -> Any:
        def work() -> Any:
            return resolve_async(function(), self._timeout)

        what = f"{self._kind.__name__}.{method}"
        running = self._thread.start(work) if self._thread else None
        if running and not wait([running], self._timeout).done:
            raise OutageError(
                f"{what} gave no result within {self._timeout:g} s. Mend it, or raise tool_timeout."
            )
        try:
            return running.result() if running else work()
        except (Exception, SystemExit) as error:
            where = f" on example {self._example.id!r}" if self._example.id else ""
            message = f"{what} failed{where}: {described(error)}"
            raise (OutageError if is_outage(error) else InputError)(keys.scrub(message)) from error


class _Thread:
    """Runs work in order, on one thread that never keeps the process alive."""

    def __init__(self) -> None:
        self._waiting = SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]()
        self._last: Future[Any] | None = None
        workers.started(self._serve)

    @property
    def is_busy(self) -> bool:
        return self._last is not None and not self._last.done()

    def start(self, work: Callable[[], Any]) -> Future[Any]:
        self._last = future = Future[Any]()
        self._waiting.put((future, work))
        return future

    def stop(self) -> None:
        self._waiting.put(None)

    def _serve(self) -> None:
        for future, work in iter(self._waiting.get, None):
            try:
                future.set_result(work())
            except BaseException as error:  # noqa: BLE001 - whoever waits on the future gets it
                future.set_exception(error)


@lru_cache(maxsize=32)
def _warned_of(kind: type) -> set[str]:
    """The tools whose failure has been logged, which is done once and not in every episode."""
    return set()


def _private_copy(example: Example) -> Example:
    """An environment may start from a row's `meta` and change it in place."""
    return replace(example, meta={name: _copied(value) for name, value in example.meta.items()})


def _copied(value: Any) -> Any:
    try:
        return copy.deepcopy(value)
    except (TypeError, copy.Error):  # such as a client or a lock, which is there to be shared
        return value
