"""A program as Python to read, edit and run."""

from typing import Any

from avatar_engine.core.policy import Policy
from avatar_engine.models.prompts import render
from avatar_engine.retrieval.components import PROGRAM
from avatar_engine.retrieval.signals import Signal

_WIDTH = 96


def as_python(policy: Policy) -> str:
    rules = {rule.id: str(rule) for rule in policy.playbook}
    entries = [(_comment(rules.get(s.id, "")), _call(s)) for s in policy[PROGRAM]]
    return render(__file__, "program", entries=entries) + "\n"


def _comment(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _call(signal: Signal) -> str:
    given = signal.recipe.model_dump(mode="json", exclude_defaults=True, exclude={"tool"})
    given |= {"when": (signal.when.test, signal.when.value)} if signal.when else {}
    parts = [repr(signal.weight), repr(signal.recipe.tool)]
    parts += [f"{name}={_literal(value)}" for name, value in given.items()]
    if len(line := f"signal({', '.join(parts)})") < _WIDTH and "\n" not in line:
        return line
    return "signal(\n" + "".join(f"        {part},\n" for part in parts) + "    )"


def _literal(value: Any) -> str:
    if isinstance(value, str) and "\n" in value:
        lines = "".join(f"            {line!r}\n" for line in value.splitlines(keepends=True))
        return f"(\n{lines}        )"
    return repr(value)
