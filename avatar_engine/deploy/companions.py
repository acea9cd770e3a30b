"""The files that a task's tools.py needs beside it."""

import ast
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from avatar_engine.core.errors import InputError
from avatar_engine.models import keys

_PICKLES = (".pkl", ".pickle", ".joblib", ".dill", ".pt", ".pth")
_SECRET = re.compile(r"\bsk-[\w-]{20,}|\bhf_[A-Za-z0-9]{30,}|-----BEGIN [A-Z ]*PRIVATE KEY-----")
_READ_FOR_KEYS = 20_000_000


def named_by(script: Path, home: Path) -> dict[str, Path]:
    """The modules in `home` that it imports and the files there that it names, and so on."""
    found, waiting = dict[str, Path](), [script]
    while waiting:
        for name in _names(waiting.pop()):
            for file in within(home, name):
                if (place := file.relative_to(home).as_posix()) not in (*found, script.name):
                    found[place] = file
                    waiting += [file] * (file.suffix == ".py")
    return found


def within(home: Path, name: str) -> list[Path]:
    """A file, or a folder's files, unless that lies outside `home`."""
    parts = Path(name).parts
    with suppress(OSError, ValueError):  # any string in the code is tried as a name
        if parts and not Path(name).is_absolute() and ".." not in parts:
            path = home / name
            files = sorted(path.rglob("*")) if path.is_dir() else [path]
            return [file for file in files if file.is_file() and "__pycache__" not in file.parts]
    return []


def unfit(name: str) -> str | None:
    if any(part.startswith(".") for part in Path(name).parts):
        return "a hidden file"
    return "a pickle" if name.lower().endswith(_PICKLES) else None


def check_no_keys(files: Iterable[Path]) -> None:
    for file in files:
        with file.open("rb") as opened:
            content = opened.read(_READ_FOR_KEYS).decode("latin-1")
        if keys.scrub(content) != content or _SECRET.search(content):
            raise InputError(
                f"{file} seems to hold a key, and a bundle holds none. Read the key from the "
                "environment instead, then export again."
            )


def _names(script: Path) -> Iterator[str]:
    try:
        tree = ast.parse(script.read_bytes())
    except (SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        modules += [node.module] if isinstance(node, ast.ImportFrom) and node.module else []
        for top in (module.partition(".")[0] for module in modules):
            yield from (top, f"{top}.py")
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
