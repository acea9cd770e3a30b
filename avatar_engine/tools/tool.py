"""A typed Python function as a tool, and calling it so that any failure becomes an observation."""

import asyncio
import dataclasses
import inspect
import json
import logging
import re
import threading
import typing
from collections.abc import Awaitable, Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, Field, PydanticUserError, ValidationError, create_model

from avatar_engine.core import failures, workers
from avatar_engine.core.data import digest
from avatar_engine.core.errors import AvatarError, InputError
from avatar_engine.core.trajectory import Fault, Step
from avatar_engine.models import keys
from avatar_engine.tools.sandbox import CodeError

log = logging.getLogger(__name__)

WITHIN = "_avatar_within"
"""The attribute by which a function is known to be an actor."""
SCHEMA = "_avatar_schema"
"""The attribute that holds the parameters of a function that checks its own arguments."""

_lock = threading.Lock()


class Result(NamedTuple):
    """`ids` are the nodes that a knowledge base's tool found, and `inner` an agent's steps."""

    text: str
    error: Fault | None = None
    ids: tuple[str, ...] = ()
    inner: tuple[Step, ...] = ()


class Tool:
    """A user's tool is `own`. It runs under a time limit, and `version` follows its source.

    One that `delegates` to an actor runs like a built-in one: its models have their own limits.
    """

    def __init__(
        self, function: Callable[..., Any], own: bool = False, delegates: bool = False
    ) -> None:
        named = function.func if isinstance(function, partial) else function
        self.name: str = getattr(named, "__name__", "")
        self.description = inspect.getdoc(named) or ""
        self.own, self._function, self._warned = own, function, False
        self.delegates = delegates
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", self.name) or not self.description:
            raise InputError(
                f"{self.name or function!r} cannot be a tool. Give a function that has a name in "
                "ASCII letters, type hints and a docstring."
            )
        try:
            self._form = None if hasattr(function, SCHEMA) else _form(function, named)
            given = self._form.model_json_schema() if self._form else getattr(function, SCHEMA)
            self.parameters = _untitled(given)
        except (PydanticUserError, NameError, TypeError, ValueError) as error:
            raise InputError(
                f"the tool {self.name} has a parameter that a model cannot fill in: "
                f"{str(error).splitlines()[0].split('. ')[0]}. Use str, int, float, bool, list, "
                "dict, Literal, an enum or a pydantic model."
            ) from None
        source = Path(getattr(getattr(named, "__code__", None), "co_filename", ""))
        self.version = digest([source.read_bytes()]) if own and source.is_file() else ""

    def schema(self, description: str | None = None) -> dict[str, Any]:
        about = {"name": self.name, "description": description or self.description}
        return {"type": "function", "function": about | {"parameters": self.parameters}}

    def __call__(self, arguments: Mapping[str, Any], seconds: float) -> Result:
        try:
            given = _checked(self._form, arguments) if self._form else arguments
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()[:5])
            takes = ", ".join(self.parameters["properties"]) or "no arguments"
            return Result(f"Error: {'; '.join(problems)}. It takes {takes}.", "bad_arguments")
        if self.own and not self.delegates:
            return self._timed(given, seconds)
        try:
            return _result(self._function(**given))
        except (InputError, CodeError) as error:
            return Result(f"Error: {error}", "exception")

    def _timed(self, given: Mapping[str, Any], seconds: float) -> Result:
        """A thread cannot be killed: a plain function that overruns is left to finish unheard."""
        running = workers.started(lambda: _result(settled(self._function(**given), seconds)))
        try:
            if (error := running.exception(seconds)) is None:
                return running.result()
        except TimeoutError as late:
            error = late
        if isinstance(error, TimeoutError) and not str(error):
            result = Result(f"Error: no result within {seconds:g} s; it timed out.", "timeout")
        else:
            said = keys.scrub(f"Error: {type(error).__name__}: {error}")
            if failures.is_outage(error):
                return Result(said, "outage")
            result = Result(said, "exception")
        with _lock:
            if not self._warned:
                self._warned = True
                log.warning(
                    "%s failed, and the model was told. %s%s",
                    self.name,
                    result.text[:300],
                    _hint(error),
                )
        return result


def _checked(form: type[BaseModel], arguments: Mapping[str, Any]) -> dict[str, Any]:
    checked = form.model_validate(arguments)
    return {
        str(field.alias): getattr(checked, name)
        for name, field in form.model_fields.items()
        if name in checked.model_fields_set
    }


def described(
    function: Callable[..., Any], name: str, description: str | None, schema: Mapping[str, Any]
) -> Callable[..., Any]:
    """Make a function of keyword arguments stand for a tool from elsewhere."""
    function.__name__ = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64]
    function.__doc__ = (description or "").strip() or name
    setattr(function, SCHEMA, {"type": "object", "properties": {}, **schema})
    return function


def _hint(error: BaseException) -> str:
    if isinstance(error, FileNotFoundError):
        return "\nFor a file beside tools.py, use Path(__file__).with_name(...)."
    if "same thread" in str(error):
        return "\nTools run on other threads. Open the connection inside the tool."
    return ""


def settled(value: Any, seconds: float | None = None) -> Any:
    """The value, awaited if need be. All coroutines share one event loop, and so can clients."""
    if not inspect.isawaitable(value):
        return value
    with _lock:
        loop = _event_loop()
    result, error = asyncio.run_coroutine_threadsafe(_awaited(value, seconds), loop).result()
    if error:
        raise error
    return result


async def _awaited(value: Awaitable[Any], seconds: float | None) -> tuple[Any, Exception | None]:
    try:
        async with asyncio.timeout(seconds):
            return await value, None
    except (SystemExit, KeyboardInterrupt) as error:  # either would end the shared loop
        return None, AvatarError(f"it raised {error!r}")


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    workers.started(loop.run_forever)
    return loop


def _form(function: Callable[..., Any], named: Any) -> type[BaseModel]:
    """Fields go by aliases, since a parameter may be called `schema`, `json` or `_id`."""
    hints = typing.get_type_hints(named, include_extras=True)
    bound = function.keywords if isinstance(function, partial) else {}
    fields: dict[str, Any] = {}
    for number, (name, given) in enumerate(inspect.signature(function).parameters.items()):
        if given.kind is given.POSITIONAL_ONLY:
            raise TypeError(f"{name} is positional-only")
        if given.kind not in (given.VAR_POSITIONAL, given.VAR_KEYWORD) and name not in bound:
            default = ... if given.default is given.empty else given.default
            fields[f"field{number}"] = (hints.get(name, Any), Field(default, alias=name))
    config: Any = {"extra": "forbid", "coerce_numbers_to_str": True}
    return create_model("Arguments", __config__=config, **fields)


def _untitled(schema: dict[str, Any]) -> dict[str, Any]:
    """Titles only repeat the names, at a cost in tokens."""
    named = schema["properties"].items()  # a schema can be a bare true or false
    schema["properties"] = {name: part if isinstance(part, dict) else {} for name, part in named}
    for part in (schema, *schema["properties"].values()):
        part.pop("title", None)
    schema.pop("additionalProperties", None)
    return schema


def _result(value: Any) -> Result:
    if isinstance(value, Result):
        return value
    if inspect.isgenerator(value):
        value = list(value)
    if not isinstance(value, str):
        try:
            value = json.dumps(value, ensure_ascii=False, default=_plain)
        except (TypeError, ValueError):
            value = str(value)
    return Result(keys.scrub(value) or "(empty)")


def _plain(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    return value.tolist() if hasattr(value, "tolist") else str(value)
