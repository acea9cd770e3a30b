"""Other frameworks' tools as plain functions.

Each is known by its attributes, since none of the frameworks can be imported here.
"""

import copy
import inspect
import json
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from avatar_engine.core.errors import AvatarError, InputError
from avatar_engine.tools import parameters
from avatar_engine.tools.parameters import Parameters

PARAMETERS = "_avatar_parameters"
"""The attribute that holds the parameters of a function that stands for a tool from elsewhere."""
ORIGINAL = "_avatar_original"
"""The attribute that holds the function that such a tool was made from, or else the tool."""

_GUARDS = ("needs_approval", "requires_approval", "tool_input_guardrails", "max_usage_count")

Function = Callable[..., Any]


class _Adapted(NamedTuple):
    name: str
    description: str | None
    parameters: Parameters
    call: Function
    original: Any


def described(
    function: Function,
    name: str,
    description: str | None,
    schema: Mapping[str, Any],
    check: bool = False,
) -> Function:
    """Make a function of keyword arguments stand for a tool. Without `check`, it checks them."""
    return _function(
        _Adapted(name, description, parameters.of_schema(schema, check), function, function)
    )


def is_tool(value: Any) -> bool:
    """Whether it is a framework's tool that can be called here."""
    return _adapter(value) is not None


def is_adapted(value: Any) -> bool:
    """Whether it is a function that stands for a tool from elsewhere."""
    return inspect.isfunction(value) and hasattr(value, PARAMETERS)


def is_tool_class(kind: type) -> bool:
    """Whether it derives from a framework's class of tools."""
    bases = (base for base in kind.__mro__[1:] if base.__name__.endswith("Tool"))
    return any(_has(base, name) for base in bases for name in ("forward", "_run", "call"))


def as_function(value: Any) -> Any:
    """A framework's tool as a function of keyword arguments. Anything else stays as it is."""
    if (adapter := _adapter(value)) is None:
        return value
    for guard in _GUARDS:
        if getattr(value, guard, None):
            raise InputError(
                f"the tool {value.name} has {guard}, which cannot be honoured: optimizing calls "
                "a tool many times, and asks no one. Give one without it, on a test system."
            )
    return _function(adapter(value))


def is_named_like_a_tool(kind: type) -> bool:
    names = "(Tool|Toolkit|Toolset|ToolSpec|ToolCollection)"
    return any(re.search(rf"{names}(\[.*\])?$", base.__name__) for base in kind.__mro__)


def registered_with(owner: Any) -> list[Any]:
    """The tools of a pydantic-ai agent or toolset, or of a server of the MCP SDK.

    Their decorators leave a function as it is, and keep its name and description with the owner.
    """
    if inspect.isclass(owner):
        return []
    if _has(owner, "toolsets", "tool_plain"):
        return [tool for toolset in owner.toolsets for tool in registered_with(toolset)]
    if _has(owner, "tools", "add_function"):
        return list(owner.tools.values())
    return list(owner._tool_manager.list_tools()) if _has(owner, "_tool_manager", "tool") else []


def _function(tool: _Adapted) -> Function:
    def function(**arguments: Any) -> Any:
        return tool.call(**arguments)

    function.__name__ = re.sub(r"[^A-Za-z0-9_-]", "_", tool.name)[:64]
    function.__doc__ = (tool.description or "").strip() or tool.name
    setattr(function, PARAMETERS, tool.parameters)
    setattr(function, ORIGINAL, tool.original)
    return function


def _adapter(value: Any) -> Callable[[Any], _Adapted] | None:
    if inspect.isclass(value) or inspect.ismodule(value) or is_adapted(value):
        return None
    if inspect.isroutine(value) and getattr(getattr(value, "__fastmcp__", 0), "type", 0) == "tool":
        return _fastmcp_function
    return next((adapter for names, adapter in _ADAPTERS if _has(value, *names)), None)


def _has(value: Any, *names: str) -> bool:
    """Without running any code: a module's other objects may be proxies."""
    return all(inspect.getattr_static(value, name, _has) is not _has for name in names)


def _checked(schema: Any) -> Parameters:
    """Of a JSON schema, or of a pydantic model, whose description repeats the tool's."""
    if not isinstance(schema, Mapping):
        schema = (
            schema.model_json_schema() if _has(schema, "model_json_schema") else schema.schema()
        )
    return parameters.of_schema({k: v for k, v in schema.items() if k != "description"}, True)


def _of_properties(properties: Mapping[str, Mapping[str, Any]]) -> Parameters:
    required = [name for name, part in properties.items() if "default" not in part]
    return _checked({"properties": properties, "required": required})


def _typed(function: Function, name: str, about: str | None, parts: Mapping[str, Any]) -> _Adapted:
    """A typed function, with the framework's descriptions of its parameters."""
    own = parameters.of_function(function)
    for parameter, part in own.schema["properties"].items():
        if description := parts.get(parameter, {}).get("description"):
            part["description"] = description
    return _Adapted(name, about or inspect.getdoc(function), own, function, function)


def _smolagents(tool: Any) -> _Adapted:
    properties = {name: dict(part) for name, part in tool.inputs.items()}
    required = [name for name, part in properties.items() if not part.pop("nullable", False)]
    for part in properties.values():
        if part.get("type") in ("any", "image", "audio"):  # its own, which JSON Schema lacks
            del part["type"]
    schema = {"properties": properties, "required": required}
    call = tool if callable(tool) else tool.forward
    return _Adapted(tool.name, tool.description, _checked(schema), call, tool.forward)


def _langchain(tool: Any) -> _Adapted:
    """CrewAI's structured tools have the same form."""
    full_schema = getattr(tool, "args_schema", None)
    if full_schema is None and (_has(tool, "func") or not _has(tool, "tool_call_schema")):
        own = _of_properties(tool.args)
    else:
        own = _checked(getattr(tool, "tool_call_schema", full_schema))
    for name, field in getattr(full_schema, "model_fields", {}).items():
        if field.is_required() and {name, field.alias}.isdisjoint(own.schema["properties"]):
            raise parameters.needs_framework(tool.name, name)
    function, coroutine = getattr(tool, "func", None), getattr(tool, "coroutine", None)
    awaits = function is None and (coroutine or "_arun" in vars(type(tool)))

    def call(**arguments: Any) -> Any:
        return tool.ainvoke(arguments) if awaits else tool.invoke(arguments)

    return _Adapted(tool.name, tool.description, own, call, function or coroutine or tool)


def _openai_agents(tool: Any) -> _Adapted:
    original, raising = getattr(tool, "__wrapped__", tool), copy.copy(tool)
    if inspect.isroutine(original):
        parameters.unused_contexts(original)
    # By default it turns an exception into a result, which would hide errors and outages.
    raising._use_default_failure_error_function, raising._failure_error_function = False, None
    context: Any = None
    if type(tool).__module__.startswith("agents."):
        context = inspect.getmodule(type(tool)).ToolContext  # type: ignore[union-attr]

    def call(**arguments: Any) -> Any:
        sent = json.dumps(arguments)
        about = {"tool_name": tool.name, "tool_call_id": "call", "tool_arguments": sent}
        return raising.on_invoke_tool(context and context(None, **about), sent)

    return _Adapted(tool.name, tool.description, _checked(tool.params_json_schema), call, original)


def _pydantic_ai(tool: Any) -> _Adapted:
    schema = tool.function_schema
    parameters.unused_contexts(tool.function)

    def call(**arguments: Any) -> Any:
        return schema.call(schema.validator.validate_python(arguments), None)

    return _Adapted(tool.name, tool.description, _checked(schema.json_schema), call, tool.function)


def _dspy(tool: Any) -> _Adapted:
    if inspect.isroutine(tool.func) and not getattr(tool, "has_kwargs", False):
        return _typed(tool.func, tool.name, tool.desc, tool.args)
    call = tool.acall if inspect.iscoroutinefunction(tool.func) else tool
    return _Adapted(tool.name, tool.desc, _of_properties(tool.args), call, tool.func)


def _crewai(tool: Any) -> _Adapted:
    description = tool.description.rpartition("Tool Description: ")[2]  # after its name and schema
    original = getattr(tool, "func", tool)
    return _Adapted(tool.name, description, _checked(tool.args_schema), tool.run, original)


def _llama_index(tool: Any) -> _Adapted:
    about, original = tool.metadata, getattr(tool, "real_fn", tool)
    run = tool
    if inspect.isroutine(original):
        run = partial(tool, **dict.fromkeys(parameters.unused_contexts(original)))

    def call(**arguments: Any) -> Any:
        output = run(**arguments)
        if getattr(output, "is_error", False):
            raise AvatarError(output.content) from getattr(output, "exception", None)
        printed = original is not tool and output.content == str(output.raw_output)
        return output.raw_output if printed else output.content

    return _Adapted(
        about.name, about.description, _checked(about.get_parameters_dict()), call, original
    )


def _fastmcp_function(function: Any) -> _Adapted:
    about = function.__fastmcp__
    return _typed(function, about.name or function.__name__, about.description, {})


def _around(attribute: str, tool: Any) -> _Adapted:
    """FastMCP's tools, the MCP SDK's, and any other that holds a typed function."""
    schema = getattr(tool, "parameters", None)
    parts = schema.get("properties", {}) if isinstance(schema, Mapping) else {}
    return _typed(getattr(tool, attribute), tool.name, tool.description, parts)


_NAMED = ("name", "description")
_ADAPTERS: tuple[tuple[tuple[str, ...], Callable[[Any], _Adapted]], ...] = (
    ((*_NAMED, "inputs", "forward"), _smolagents),
    ((*_NAMED, "invoke", "args_schema"), _langchain),
    ((*_NAMED, "invoke", "args"), _langchain),
    ((*_NAMED, "on_invoke_tool", "params_json_schema"), _openai_agents),
    ((*_NAMED, "function", "function_schema"), _pydantic_ai),
    (("name", "desc", "func", "args"), _dspy),
    ((*_NAMED, "run", "args_schema"), _crewai),
    (("metadata", "to_langchain_tool"), _llama_index),
    *(((*_NAMED, name), partial(_around, name)) for name in ("fn", "func", "function")),
)
