"""Finding a user's actor or comparator again, and telling whether its code has changed.

A run notes where each is defined, as a reference: `FILE.py:NAME`, `MODULE:NAME`, or `:NAME` if it
cannot be found again and must be given in Python each time.
"""

import ast
import inspect
import sys
import traceback
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from types import FunctionType
from typing import Any

from avatar_engine.core.data import digest
from avatar_engine.core.errors import InputError, suggest
from avatar_engine.data.own_code import run_module
from avatar_engine.optimizer.actor import Actor
from avatar_engine.serving.tool_files import imported_by, mentioned_by
from avatar_engine.tools.tool import methods_of, source_version


def reference_to(thing: Any) -> str:
    name = getattr(thing, "__name__", type(thing).__name__)
    module = sys.modules.get(getattr(thing, "__module__", ""))
    file = getattr(module, "__file__", None) or ""
    if module is None or getattr(module, name, None) is not thing or not file.endswith(".py"):
        return f":{name}"
    if module.__name__ == "__main__" and not _is_under_main_guard(file):
        return f":{name}"
    if module.__package__ and module.__name__ != "__main__":
        return f"{module.__name__}:{name}"
    return f"{Path(file).resolve()}:{name}"


def file_of(reference: str | None) -> Path | None:
    place = (reference or "").rpartition(":")[0]
    return Path(place) if place.endswith(".py") else None


def load(reference: str) -> Any:
    if file := file_of(reference):
        if not file.is_file():
            raise InputError(f"there is no file {file}.")
        return member(run_module(file), reference)
    try:
        return member(import_module(reference.rpartition(":")[0]), reference)
    except (ImportError, ValueError, TypeError) as error:
        raise InputError(f"cannot import {reference!r}: {error}. Write FILE.py:NAME.") from None


def member(module: Any, reference: str) -> Any:
    place, _, name = reference.rpartition(":")
    if not hasattr(module, name):
        raise InputError(f"{place} defines no {name!r}.{suggest(name, vars(module))}")
    return getattr(module, name)


def absolute(reference: str) -> str:
    file = file_of(reference)
    return f"{file.expanduser().resolve()}:{reference.rpartition(':')[2]}" if file else reference


def _is_under_main_guard(script: str) -> bool:
    """Only a script that does its work under `if __name__ == ...` is safe to run again."""
    frames = (frame for frame in traceback.extract_stack() if frame.filename == script)
    line = next((frame.lineno or 0 for frame in frames if frame.name == "<module>"), 0)
    return any(
        isinstance(node, ast.If)
        and "__name__" in ast.unparse(node.test)
        and node.lineno <= line <= (node.end_lineno or 0)
        for node in ast.parse(Path(script).read_bytes()).body
    )


def code_version(actor: Actor) -> str:
    """A hash of the user's classes behind an actor, and of the modules that they import."""
    code = _own_code(actor)
    own = (digest([c.read_bytes()]) if isinstance(c, Path) else source_version(c) for c in code)
    return digest([*own, *helper_versions(code)])


def helper_versions(functions: Iterable[object]) -> list[str]:
    """A hash of each module that the files of these functions import from beside them."""
    modules = {file for script, home in _scripts(functions) for file in _imports(script, home)}
    return sorted(digest([file.read_bytes()]) for file in modules)


def data_versions(actor: Actor) -> list[str]:
    """The size and time of each file beside an actor that its code names, and so may read."""
    return _data_versions(_own_code(actor))


def environment_versions(kind: type) -> list[str]:
    """Of its code, of the modules that this imports, and of the files that it names."""
    methods = methods_of(kind)
    return [*map(source_version, methods), *helper_versions(methods), *_data_versions(methods)]


def _data_versions(functions: Iterable[object]) -> list[str]:
    files = set[Path]()
    for script, home in _scripts(functions):
        names = mentioned_by([script, *_imports(script, home)], home, ())
        files.update(filter(Path.is_file, (home / name for name in names)))
    return [f"{f.name} {f.stat().st_size} {f.stat().st_mtime_ns}" for f in sorted(files)]


def _own_code(actor: Actor) -> list[object]:
    methods = [
        member
        for kind in type(actor).__mro__
        if kind.__module__.partition(".")[0] != "avatar_engine"
        for member in vars(kind).values()
        if isinstance(member, FunctionType)
    ]
    return [*methods, *actor.code()]


def _scripts(functions: Iterable[object]) -> set[tuple[Path, Path]]:
    """The file of each, which may be a run's copy, and the folder that it imports from."""
    functions = list(functions)
    found = {(f, f.parent) for f in functions if isinstance(f, Path) and f.suffix == ".py"}
    for function in (inspect.unwrap(each) for each in functions if callable(each)):
        if not isinstance(function, FunctionType) or function.__globals__.get("__package__"):
            continue
        if (script := Path(function.__code__.co_filename)).is_file() and script.suffix == ".py":
            found.add((script, Path(function.__globals__.get("__file__", script)).parent))
    return found


def _imports(script: Path, home: Path) -> list[Path]:
    return list(imported_by(script, home).values())
