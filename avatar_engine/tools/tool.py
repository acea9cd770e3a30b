"""A typed Python function as a tool, and finding the tools in a user's module.

Any failure of a call becomes an observation for the model.
"""

import ast
import asyncio
import copy
import inspect
import logging
import re
import threading
from collections.abc import AsyncIterable, Awaitable, Callable, Iterator, Mapping
from concurrent.futures import Future
from functools import cache, partial
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from pydantic import PydanticUserError, ValidationError

from avatar_engine.core import failures, workers
from avatar_engine.core.data import digest
from avatar_engine.core.errors import AvatarError, InputError
from avatar_engine.core.messages import Fault, Message
from avatar_engine.models import keys
from avatar_engine.models.chat import OutageError, RefusedError
from avatar_engine.tools import frameworks, parameters, results
from avatar_engine.tools.sandbox import CodeError

log = logging.getLogger(__name__)

WITHIN = "_avatar_within"
"""The attribute by which a function is known to be an actor."""

Start = Callable[[Callable[[], Any]], Future[Any]]
"""Starts work on some other thread."""

_lock = threading.Lock()


class Result(NamedTuple):
    """`ids` are the nodes that a knowledge base's tool found, and `inner` an agent's messages.

    `images` are the URLs of those that the model is shown after the text.
    """

    text: str
    error: Fault | None = None
    ids: tuple[str, ...] = ()
    inner: tuple[Message, ...] = ()
    images: tuple[str, ...] = ()


class _OverdueError(TimeoutError):
    """The engine's own limit has passed. A time-out that a tool raises is its service's."""


class Tool:
    """A function, or another framework's tool.

    A user's tool is `own`. It runs under a time limit, and `version` follows its source. One that
    `delegates` to an actor runs like a built-in one: its models have their own limits. One that
    `has_state` belongs to an environment: the same call again may do or give something else.
    """

    def __init__(self, function: Any, own: bool = False, delegates: bool = False) -> None:
        self.own, self.delegates, self.has_state = own, delegates, False
        self._start: Start = workers.started
        self._warned: set[str] = set()
        try:
            self.function: Callable[..., Any] = frameworks.as_function(function)
            named = self.function.func if isinstance(self.function, partial) else self.function
            self.name: str = getattr(named, "__name__", "")
            self.description = keys.scrub(inspect.getdoc(named) or "")
            _check_named(self.name, self.description, function)
            given = getattr(self.function, frameworks.PARAMETERS, None)
            self._parameters: parameters.Parameters = given or parameters.of_function(self.function)
        except InputError:
            raise
        except (PydanticUserError, AttributeError, NameError, TypeError, ValueError) as error:
            name = getattr(self, "name", None) or getattr(function, "name", type(function).__name__)
            raise InputError(
                f"the tool {name} has a parameter that a model cannot fill in: "
                f"{str(error).splitlines()[0].split('. ')[0]}. Use str, int, float, bool, list, "
                "dict, Literal, an enum or a pydantic model."
            ) from None
        self.parameters = self._parameters.schema
        self.original = getattr(named, frameworks.ORIGINAL, named)
        self.version = source_version(self.original) if own else ""

    def calling(self, function: Callable[..., Any]) -> "Tool":
        """The same tool on another function with the same parameters, such as a bound method."""
        tool = copy.copy(self)
        tool.function = tool.original = function
        return tool

    def run_by(self, start: Start, warned: set[str]) -> "Tool":
        """As an environment's. `warned` names the tools whose failure has been logged."""
        tool = copy.copy(self)
        tool.has_state, tool._start, tool._warned = True, start, warned
        return tool

    def schema(self, description: str | None = None) -> dict[str, Any]:
        about = {"name": self.name, "description": description or self.description}
        return {"type": "function", "function": about | {"parameters": self.parameters}}

    def __call__(self, arguments: Mapping[str, Any], seconds: float) -> Result:
        try:
            given = self._parameters.bind(arguments)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()[:5])
            takes = ", ".join(self.parameters["properties"]) or "no arguments"
            return Result(f"Error: {'; '.join(problems)}. It takes {takes}.", "bad_arguments")
        if self.own and not self.delegates:
            return self._timed(given, seconds)
        try:
            return _result(self.function(**given))
        except (InputError, CodeError) as error:
            return Result(keys.scrub(f"Error: {error}"), "exception")

    def _timed(self, given: Mapping[str, Any], seconds: float) -> Result:
        """A thread cannot be killed: a plain function that overruns is left to finish unheard."""
        running = self._start(lambda: _result(resolve_async(self.function(**given), seconds)))
        try:
            if (error := running.exception(seconds)) is None:
                return running.result()
        except TimeoutError:
            error = _OverdueError()
        if isinstance(error, _OverdueError):
            result = Result(f"Error: no result within {seconds:g} s; it timed out.", "timeout")
        else:
            message = keys.scrub(f"Error: {type(error).__name__}: {error}")
            if is_outage(error):
                return Result(message, "outage")
            result = Result(message, "exception")
        with _lock:
            if self.name not in self._warned:
                self._warned.add(self.name)
                log.warning(
                    "%s failed, and the model was told. %s%s",
                    self.name,
                    result.text[:300],
                    _hint(error),
                )
        return result


def is_outage(error: BaseException) -> bool:
    """Of the user's code, which may call a service or another actor."""
    if isinstance(error, OutageError):
        return not isinstance(error, RefusedError)
    return failures.is_outage(error)


def source_version(function: Any) -> str:
    """A hash of the file that defines it; or of its own code, if it was typed into a notebook."""
    function = inspect.unwrap(function.func if isinstance(function, partial) else function)
    if (code := getattr(function, "__code__", None)) is None:
        return ""
    if (source := Path(code.co_filename)).is_file():
        return digest([source.read_bytes()])
    constants = [each for each in code.co_consts if isinstance(each, str | int | float)]
    return digest([code.co_code, *code.co_names, repr(constants)])


def methods_of(kind: type) -> list[FunctionType]:
    """The functions that a user's class is made of, its bases' included."""
    members = (member for base in kind.__mro__ for member in vars(base).values())
    functions = (getattr(member, "__func__", getattr(member, "fget", member)) for member in members)
    return [function for function in functions if isinstance(function, FunctionType)]


def _check_named(name: str, description: str, given: Any) -> None:
    if inspect.isclass(given) and frameworks.is_tool_class(given):
        raise InputError(f"{name} is a class of tools. Give one of them: {name}().")
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) or not description:
        raise InputError(
            f"{name or type(given).__name__!r} cannot be a tool. Give a function that has a name "
            "in ASCII letters, type hints and a docstring, or one tool of another framework that "
            "runs on this machine."
        )


def _hint(error: BaseException) -> str:
    if isinstance(error, FileNotFoundError):
        return "\nFor a file beside tools.py, use Path(__file__).with_name(...)."
    if "same thread" in str(error):
        return "\nTools run on other threads. Open the connection inside the tool."
    return ""


def resolve_async(value: Any, seconds: float | None = None) -> Any:
    """The value, awaited if need be. All coroutines share one event loop, and so can clients."""
    if not (inspect.isawaitable(value) or inspect.isasyncgen(value)):
        return value
    with _lock:
        loop = _event_loop()
    result, error = asyncio.run_coroutine_threadsafe(_awaited(value, seconds), loop).result()
    if error:
        raise error
    return result


async def _awaited(
    value: Awaitable[Any] | AsyncIterable[Any], seconds: float | None
) -> tuple[Any, Exception | None]:
    limit = asyncio.timeout(seconds)
    try:
        async with limit:
            result = await value if inspect.isawaitable(value) else value
            return [item async for item in result] if inspect.isasyncgen(result) else result, None
    except TimeoutError as error:
        return None, _OverdueError() if limit.expired() else error
    except (SystemExit, KeyboardInterrupt) as error:  # either would end the shared loop
        return None, AvatarError(f"it raised {error!r}")


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    workers.started(loop.run_forever)
    return loop


def _result(value: Any) -> Result:
    if not isinstance(value, Result):
        rest, images = results.split_images(value)
        value = Result(results.as_text(rest) or "(empty)", images=images)
    return value._replace(text=keys.scrub(value.text))


def tools_in(module: ModuleType, path: Path) -> list[Tool]:
    """Its public typed functions with docstrings, and its public tools of other frameworks."""
    tree = ast.parse(path.read_bytes())
    defined = {n.name for n in tree.body if isinstance(n, ast.FunctionDef | ast.AsyncFunctionDef)}
    public = {k: v for k, v in vars(module).items() if not k.startswith("_") and k != "metric"}
    for name in _unused_classes(tree):
        if inspect.isclass(public.get(name)) and frameworks.is_tool_class(public[name]):
            public[name] = _instance(public[name])
    objects = {id(each): each for value in public.values() for each in _tool_objects(value)}
    foreign = [Tool(each) for each in objects.values()]
    registered = {id(tool.original): tool for tool in map(Tool, _registered(module, public))}

    functions: dict[int, Tool] = {}
    for name, value in public.items():
        if id(value) in objects or any(tool.original is value for tool in foreign):
            continue
        if id(value) in registered:
            functions[id(value)] = registered[id(value)]
        elif _is_own_function(name, value, module):
            if frameworks.is_tool(value) or _is_documented(value):
                functions[id(value)] = Tool(value)
            else:
                _left_out(path, name, "it lacks a docstring or type hints. Add them")
        elif name in defined:
            _left_out(path, name, "its decorator hides the function. Use functools.wraps in it")
        elif frameworks.is_named_like_a_tool(type(value)) or type(value) is partial:
            _left_out(path, name, "it cannot be called as one. Give functions, or single tools")
    taken = {tool.name for tool in functions.values()}
    for tool in foreign:
        if tool.name in taken:
            log.warning("%s: two tools are called %s, and the function is used.", path, tool.name)
    return [*functions.values(), *(tool for tool in foreign if tool.name not in taken)]


def _unused_classes(tree: ast.Module) -> list[str]:
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    return [n.name for n in tree.body if isinstance(n, ast.ClassDef) and n.name not in used]


def _instance(kind: type) -> Any:
    try:
        return kind()
    except Exception as error:  # noqa: BLE001 - it is the user's code
        message = keys.scrub(f"{type(error).__name__}: {error}").splitlines()[0]
        raise InputError(
            f"{kind.__name__}() raised {message}. Make the tool in this file, or start the name of "
            "its class with _."
        ) from None


def _tool_objects(value: Any) -> list[Any]:
    """The value or its items, as far as they are tools of a framework or of an MCP server."""
    items = value if type(value) in (list, tuple) else [value]
    return [
        each
        for each in (value.values() if type(value) is dict else items)
        if frameworks.is_adapted(each) or (frameworks.is_tool(each) and not inspect.isroutine(each))
    ]


def _registered(module: ModuleType, public: Mapping[str, Any]) -> Iterator[Any]:
    """What an agent or a server in the module knows of its public functions."""
    for owner in list(vars(module).values()):
        for tool in frameworks.registered_with(owner):
            function = getattr(tool, "function", None) or getattr(tool, "fn", None)
            if function and any(function is value for value in public.values()):
                yield tool


def _is_own_function(name: str, value: Any, module: ModuleType) -> bool:
    wraps = callable(value) and inspect.getattr_static(value, "__wrapped__", None) is not None
    if inspect.isclass(value) or not (wraps or inspect.isroutine(value)):
        return False
    listed = name in getattr(module, "__all__", ()) or hasattr(value, WITHIN)
    return listed or getattr(value, "__module__", None) == module.__name__


def _is_documented(function: Any) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return bool(inspect.getdoc(function)) and all(p.annotation is not p.empty for p in parameters)


def _left_out(path: Path, name: str, why: str) -> None:
    log.warning("%s: %s is not a tool, as %s, or start its name with _.", path, name, why)
