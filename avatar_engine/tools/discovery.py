"""Finding the tools among the names of a tools.py."""

import ast
import inspect
import logging
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from avatar_engine.core.errors import InputError
from avatar_engine.models import keys
from avatar_engine.tools import frameworks
from avatar_engine.tools.tool import WITHIN, Tool

log = logging.getLogger(__name__)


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
        said = keys.scrub(f"{type(error).__name__}: {error}").splitlines()[0]
        raise InputError(
            f"{kind.__name__}() raised {said}. Make the tool in this file, or start the name of "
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
