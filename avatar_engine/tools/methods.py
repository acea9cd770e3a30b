"""An object's methods as tools."""

import inspect
from collections.abc import Collection, Mapping
from functools import wraps
from typing import Any

from avatar_engine.core.errors import InputError
from avatar_engine.tools import frameworks
from avatar_engine.tools.tool import Tool


def documented(kind: type, reserved: Collection[str]) -> dict[str, Tool]:
    """The public methods with docstrings, their own or inherited. They describe, and do nothing."""
    members = {name: member for base in kind.__mro__[-2::-1] for name, member in vars(base).items()}
    found = {}
    for name, member in members.items():
        if name.startswith("_") or name in reserved or not _is_method(member):
            continue
        overridden = (vars(base).get(name) for base in kind.__mro__)
        if about := next((m.__doc__ for m in overridden if _is_method(m) and m.__doc__), None):
            method = member.__get__(object(), kind)
            described = wraps(method)(lambda **arguments: None)
            described.__name__, described.__doc__ = name, about
            found[name] = Tool(described, own=True)
    return found


def as_tool(
    given: Any, instance: object, declared: Mapping[str, Tool], reserved: Collection[str]
) -> Tool:
    """From a method or its name, any other function or tool, a schema that has a method's name,
    or a schema and a function.

    `declared` are the class's `documented` methods, whose schemas need not be worked out again.
    """
    if isinstance(given, tuple) and len(given) == 2 and isinstance(given[0], Mapping):
        return _of_schema(*given)
    if isinstance(given, Mapping):
        return _of_schema(given, _method(instance, _described(given)["name"], reserved))
    if isinstance(given, str):
        name, given = given, _method(instance, given, reserved)
    else:
        name = getattr(given, "__name__", "")
    if name in declared and given == getattr(instance, name):
        return declared[name].calling(given)
    return Tool(given, own=True)


def _is_method(member: object) -> bool:
    return inspect.isfunction(member) or isinstance(member, staticmethod | classmethod)


def _method(instance: object, name: str, reserved: Collection[str]) -> Any:
    if name in reserved or not callable(method := getattr(instance, name, None)):
        raise InputError(
            f"there is no method for the tool {name!r}. Add one, or give (schema, function)."
        )
    return method


def _described(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    """OpenAI's chat completions have the name one level down."""
    about = schema.get("function", schema)
    if not (isinstance(about, Mapping) and isinstance(about.get("name"), str)):
        raise InputError("a tool's schema needs a name, a description and parameters.")
    return about


def _of_schema(schema: Mapping[str, Any], function: Any) -> Tool:
    about = _described(schema)
    parameters = about.get("parameters") or about.get("input_schema") or {}
    if not (callable(function) and isinstance(parameters, Mapping)):
        raise InputError(f"the tool {about['name']} needs a function, and a JSON schema.")
    name, description = about["name"], about.get("description")
    return Tool(frameworks.described(function, name, description, parameters, check=True), own=True)
