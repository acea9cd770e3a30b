"""Finding a user's own agent: given as a function, named by its file, or in the task's folder."""

import ast
import inspect
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from avatar_engine.agents.own.function import AgentFunction, Texts, read_texts
from avatar_engine.core.errors import InputError
from avatar_engine.core.policy import Source
from avatar_engine.data.own_code import run_module
from avatar_engine.runs.user_code import absolute, file_of, load, member, reference_to

log = logging.getLogger(__name__)

AgentArgument = AgentFunction | str | Path
"""A function, or its file, or FILE.py:NAME."""

_FILE, _FUNCTION, _TEXTS = "agent.py", "agent", "TEXTS"


class GivenAgent(NamedTuple):
    """The arguments `agent` and `texts`. Texts alone are for a command, or the task's agent.py."""

    agent: AgentArgument | None
    texts: Texts | None = None


def find(given: GivenAgent, saved: Sequence[Source]) -> tuple[AgentFunction, str, Sequence[Source]]:
    """The function, its reference, and its texts: those given, or `saved`, or else its TEXTS."""
    agent = given.agent
    if isinstance(agent, str | Path):
        named = f"{agent}:{_FUNCTION}" if str(agent).endswith(".py") else str(agent)
        file = file_of(reference := absolute(named))
        module = run_module(file) if file and file.is_file() else None
        function = member(module, reference) if module else load(reference)
    else:
        function, reference, module = agent, reference_to(agent), None
    if not callable(function):
        raise InputError(f"{agent!r} is not an agent. Give a function agent(example, texts, llm).")
    if saved and given.texts is None:
        return function, reference, saved
    beside = vars(module) if module else getattr(inspect.unwrap(function), "__globals__", {})
    if (texts := beside.get(_TEXTS) if given.texts is None else given.texts) is None:
        raise InputError(
            'the agent has no texts to optimize. Give texts={"system": ...}, or define TEXTS '
            "beside the function."
        )
    return function, reference, read_texts(texts)


def current_texts(function: AgentFunction, saved: Sequence[Source]) -> Sequence[Source]:
    """The TEXTS beside a run's function, which the user may have edited since, if it had those."""
    texts = getattr(inspect.unwrap(function), "__globals__", {}).get(_TEXTS)
    is_theirs = isinstance(texts, Mapping) and any(source.name in texts for source in saved)
    return read_texts(texts) if texts and is_theirs else saved


def in_folder(task_source: str | None, has_texts: bool) -> Path | None:
    """A task's agent.py. It is not run to find out: a script of that name may do anything."""
    file = Path(task_source or "", _FILE)
    if not (file.is_absolute() and file.is_file()):
        return None
    with suppress(SyntaxError, ValueError):  # running it will say what is wrong
        names = _defined(ast.parse(file.read_bytes()))
        if lacking := [n for n in (_FUNCTION, _TEXTS)[: 1 if has_texts else 2] if n not in names]:
            log.warning("%s is not used as the agent, since it defines no %s.", file, lacking[0])
            return None
    return file


def _defined(module: ast.Module) -> set[str]:
    names = set[str]()
    for node in module.body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.ImportFrom):
            names.update(alias.asname or alias.name for alias in node.names)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            names.update(each.id for each in targets if isinstance(each, ast.Name))
    return names
