"""Sorting a local model's `extra` into variables of its template and arguments of its engine."""

from typing import Any

from avatar_engine.core.errors import InputError
from avatar_engine.models.endpoint import Endpoint
from avatar_engine.models.template import SWITCHES

_TABLE = "chat_template_kwargs"
_VARIABLES = (*SWITCHES, "reasoning_effort")


def template_variables(endpoint: Endpoint) -> dict[str, Any]:
    """Its `chat_template_kwargs`, and what `extra` has in the places where servers take them."""
    table = endpoint.extra.get(_TABLE, {})
    if not isinstance(table, dict):
        raise InputError(f"write {_TABLE} as a table, such as {{enable_thinking = false}}.")
    loose = {name: endpoint.extra[name] for name in _VARIABLES if name in endpoint.extra}
    variables = endpoint.chat_template_kwargs | table | loose
    for name in SWITCHES:
        if not isinstance(variables.get(name, False), bool):
            raise InputError(f"{name} is {variables[name]!r}. Write true or false, with no quotes.")
    return variables


def arguments(endpoint: Endpoint) -> dict[str, Any]:
    """The rest of its `extra`."""
    return {k: v for k, v in endpoint.extra.items() if k != _TABLE and k not in _VARIABLES}


def not_for_generate(endpoint: Endpoint) -> list[str]:
    """The names of those arguments that transformers' `generate` does not take."""
    if not (given := arguments(endpoint)):
        return []
    from transformers import GenerationConfig

    return sorted(given.keys() - GenerationConfig().to_dict().keys())
