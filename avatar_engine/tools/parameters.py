"""A tool's parameters: the schema that a model reads, and the check of what it sends."""

import copy
import dis
import inspect
import typing
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, Field, ValidationError, create_model
from pydantic.fields import FieldInfo

from avatar_engine.core.errors import InputError
from avatar_engine.models import keys

_CONTEXTS = {"Context", "RunContext", "RunContextWrapper", "ToolContext", "ToolRuntime"}
_FRAMEWORKS = {"agents", "fastmcp", "langchain", "langgraph", "mcp", "pydantic_ai", "workflows"}
_SCALARS: dict[str, Any] = {"string": str, "integer": int, "number": int | float, "boolean": bool}


class Parameters(NamedTuple):
    """With no `form`, the tool checks its own arguments.

    `filled` names those whose default is in a `Field`, and `contexts` those that get None in place
    of a framework's run context.
    """

    schema: dict[str, Any]
    form: type[BaseModel] | None = None
    filled: frozenset[str] = frozenset()
    contexts: tuple[str, ...] = ()

    def bind(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The keyword arguments to call it with. Raises `ValidationError`."""
        if self.form is None:
            return dict(arguments)
        try:
            checked = self.form.model_validate(arguments)
        except ValidationError as error:  # models write null for what they mean to leave out
            refused = {name for each in error.errors() for name in each["loc"][:1]}
            given = {k: v for k, v in arguments.items() if v is not None or k not in refused}
            checked = self.form.model_validate(given)
        return dict.fromkeys(self.contexts) | {
            str(field.alias): getattr(checked, name)
            for name, field in self.form.model_fields.items()
            if name in checked.model_fields_set or field.alias in self.filled
        }


def of_function(function: Callable[..., Any]) -> Parameters:
    named = function.func if isinstance(function, partial) else function
    bound = function.keywords if isinstance(function, partial) else {}
    hints, contexts = typing.get_type_hints(named, include_extras=True), unused_contexts(function)
    fields, filled = dict[str, tuple[Any, Any]](), set[str]()
    for name, given in inspect.signature(function).parameters.items():
        if given.kind is given.POSITIONAL_ONLY:
            raise TypeError(f"{name} is positional-only")
        if given.kind in (given.VAR_POSITIONAL, given.VAR_KEYWORD) or name in (*bound, *contexts):
            continue
        hint = hints.get(name, Any)
        if isinstance(given.default, FieldInfo):
            fields[name] = (Annotated[hint, given.default], given.empty)
        else:
            fields[name] = (hint, given.default)
        if fields[name][1] is given.empty:
            filled.add(name)
    form = _form(fields)
    return Parameters(_tidied(form.model_json_schema()), form, frozenset(filled), contexts)


def of_schema(schema: Mapping[str, Any], check: bool) -> Parameters:
    """The `check` covers names, and the types of plain values: a model may send "3" for 3."""
    shown = _tidied({"type": "object", "properties": {}, **copy.deepcopy(dict(schema))})
    if not check or schema.get("additionalProperties"):
        return Parameters(shown)
    fields = dict[str, tuple[Any, Any]]()
    for name, part in shown["properties"].items():
        hint = _SCALARS.get(str(part.get("type")), Any)
        optional = "default" in part or {"type": "null"} in part.get("anyOf", ())
        required = name in shown.get("required", ()) and not optional
        fields[name] = (hint, inspect.Parameter.empty) if required else (hint | None, None)
    return Parameters(shown, _form(fields))


def unused_contexts(function: Callable[..., Any]) -> tuple[str, ...]:
    """The parameters that a framework would fill from its own run. There is none here to read."""
    named = function.func if isinstance(function, partial) else function
    bound = function.keywords if isinstance(function, partial) else {}
    hints, code = typing.get_type_hints(named), getattr(inspect.unwrap(named), "__code__", None)
    names = tuple(
        name
        for name, given in inspect.signature(function).parameters.items()
        if name not in bound and (_is_context(hints.get(name)) or _is_dependency(given.default))
    )
    for instruction in dis.get_instructions(code) if code and names else ():
        for name in names if instruction.opcode in (*dis.haslocal, *dis.hasfree) else ():
            if name == instruction.argval or (
                isinstance(instruction.argval, tuple) and name in instruction.argval
            ):
                raise needs_framework(named.__name__, name)
    return names


def needs_framework(tool: str, parameter: str) -> InputError:
    return InputError(
        f"the tool {tool} uses {parameter}, which only its own framework can give it. Wrap what "
        "it does in a plain function that has only the parameters for the model to fill in."
    )


def _is_context(hint: Any) -> bool:
    kinds = (typing.get_origin(each) or each for each in (hint, *typing.get_args(hint)))
    return any(
        isinstance(kind, type) and kind.__name__ in _CONTEXTS and _package(kind) in _FRAMEWORKS
        for kind in kinds
    )


def _is_dependency(default: Any) -> bool:
    """FastMCP's `Depends(...)` and the like."""
    return any(kind.__name__ == "Dependency" for kind in type(default).__mro__)


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _form(fields: Mapping[str, tuple[Any, Any]]) -> type[BaseModel]:
    """Fields go by aliases, since a parameter may be called `schema`, `json` or `_id`."""
    aliased: dict[str, Any] = {}
    for number, (name, (hint, default)) in enumerate(fields.items()):
        given = {} if default is inspect.Parameter.empty else {"default": default}
        aliased[f"field{number}"] = (hint, Field(alias=name, **given))
    config: Any = {"extra": "forbid", "coerce_numbers_to_str": True}
    return create_model("Arguments", __config__=config, **aliased)


def _tidied(schema: dict[str, Any]) -> dict[str, Any]:
    """Titles only repeat the names, at a cost in tokens. A default may be a key."""
    named = schema["properties"].items()  # a schema can be a bare true or false
    schema["properties"] = {name: part if isinstance(part, dict) else {} for name, part in named}
    for part in (schema, *schema["properties"].values()):
        part.pop("title", None)
        if keys.scrub(default := str(part.get("default"))) != default:
            del part["default"]
    schema.pop("additionalProperties", None)
    return schema
