"""Letting a task's code import the modules beside it, and not another task's of the same name."""

import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib import invalidate_caches
from importlib.machinery import PathFinder
from pathlib import Path

_added: set[str] = set()
"""The entries of `sys.path` that are there for tasks."""


@contextmanager
def from_folder(home: Path) -> Iterator[None]:
    """The folder stays on the path, after the installed packages and before earlier tasks."""
    invalidate_caches()
    if str(home) not in sys.path or str(home) in _added:
        _added.add(str(home))
        earlier = [entry for entry in sys.path if entry in _added and entry != str(home)]
        sys.path[:] = [*(entry for entry in sys.path if entry not in _added), str(home), *earlier]
        for name in _loaded_from(earlier):
            if PathFinder.find_spec(name.partition(".")[0], [str(home)]):
                del sys.modules[name]
    before = set(sys.path)
    try:
        yield
    finally:
        _added.update(entry for entry in set(sys.path) - before if _is_in(entry, home))


@contextmanager
def without_tasks(home: Path, draft: Path) -> Iterator[None]:
    """As on a machine that has the folder `draft`, but not `home` or any task."""
    path, writes = list(sys.path), sys.dont_write_bytecode
    gone = {*_added, str(home), *(entry for entry in path if Path(entry).resolve() == home)}
    hidden = {name: sys.modules.pop(name) for name in _loaded_from(gone)}
    sys.path[:], sys.dont_write_bytecode = [entry for entry in path if entry not in gone], True
    try:
        yield
    finally:
        for name in _loaded_from([entry for entry in sys.path if _is_in(entry, draft)]):
            del sys.modules[name]
        sys.path[:], sys.dont_write_bytecode = path, writes
        sys.modules.update(hidden)


def is_beside(name: str, home: Path) -> bool:
    """Whether importing this top-level name from a task's code leads into its folder."""
    if name in sys.stdlib_module_names or name == __name__.partition(".")[0]:
        return False
    spec = PathFinder.find_spec(name, [*(x for x in sys.path if x not in _added), str(home)])
    places = [*(spec.submodule_search_locations or [spec.origin or ""])] if spec else []
    return any(Path(place).parent.resolve() == home for place in places)


def _is_in(entry: str, folder: Path) -> bool:
    return Path(entry).resolve().is_relative_to(folder)


def _loaded_from(entries: Collection[str]) -> list[str]:
    """The names of the modules that were found through these entries of the path."""
    folders, tops = {Path(entry).resolve() for entry in entries}, set[str]()
    for name, module in list(sys.modules.items()) if folders else ():
        spec = None if "." in name else getattr(module, "__dict__", {}).get("__spec__")
        places = [*(spec.submodule_search_locations or [spec.origin or ""])] if spec else []
        if any(Path(place).parent in folders for place in places):
            tops.add(name)
    tops -= {"__main__", __name__.partition(".")[0]}
    return [name for name in list(sys.modules) if name.partition(".")[0] in tops]
