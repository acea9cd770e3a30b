"""The files that go into a bundle beside tools.py: those that it imports or that the user names."""

import ast
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from avatar_engine.core.errors import InputError
from avatar_engine.data import own_code
from avatar_engine.models import keys

_PICKLES = (".pkl", ".pickle", ".joblib", ".dill", ".pt", ".pth")
_SECRET = re.compile(r"\bsk-[\w-]{20,}|\bhf_[A-Za-z0-9]{30,}|-----BEGIN [A-Z ]*PRIVATE KEY-----")
_CONFIGURATION = (".cfg", ".conf", ".env", ".ini", ".json", ".toml", ".yaml", ".yml")
_LARGEST_CONFIGURATION = 64_000
_CHUNK, _OVERLAP = 4_000_000, 20_000


def imported_by(script: Path, home: Path) -> dict[str, Path]:
    """The modules in `home` that it imports, and so on. A package's other files are not imports."""
    found, waiting = dict[str, Path](), [(script, list[str]())]
    while waiting:
        for module in _imports(*waiting.pop()):
            if not own_code.is_beside(module[0], home):
                continue
            for size in range(1, len(module) + 1):
                stem = home.joinpath(*module[:size])
                package = stem / "__init__.py"
                file = package if package.is_file() else stem.with_name(f"{stem.name}.py")
                place = file.relative_to(home)
                if file.is_file() and place.as_posix() not in (*found, script.name):
                    found[place.as_posix()] = file
                    waiting.append((file, list(place.parent.parts)))
    return found


def declared_by(script: Path) -> list[str]:
    """The paths in its `__include__`."""
    for node in _parsed(script).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__include__":
            with suppress(ValueError):
                names = ast.literal_eval(node.value)
                if isinstance(names, list | tuple) and all(isinstance(n, str) for n in names):
                    return list(names)
            raise InputError('__include__ in tools.py must be a list such as ["orders.csv"].')
    return []


def named(given: str | Path, home: Path) -> dict[str, Path]:
    """A file, or a folder's files, by their places beside tools.py."""
    path = Path(os.path.normpath(Path(given).expanduser().absolute()))
    if not path.is_relative_to(home):
        path = path.parent.resolve() / path.name
    root = home if path.is_relative_to(home) else path.parent
    if path == home:
        raise InputError(f"{given} is the task's own folder. Name the files that the tools need.")
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    files = [file for file in files if file.is_file() and "__pycache__" not in file.parts]
    if not files:
        raise InputError(f"there is no file to include in {given}.")
    return {file.relative_to(root).as_posix(): file for file in files}


def mentioned_by(scripts: Iterable[Path], home: Path, taken: Collection[str]) -> list[str]:
    """What lies in `home`, is not `taken`, and seems to be a path in the code, to tell the user."""
    texts = {text for script in scripts for text in _path_texts(_parsed(script))}
    names = {Path(text.strip("/")) for text in texts if 0 < len(text) < 200 and text.isprintable()}
    names = {name for name in names if name.parts and ".." not in name.parts}
    folders = [home, *(home / name for name in names if os.access(home / name, os.F_OK))]
    found = set[str]()
    for folder in filter(Path.is_dir, folders):
        for name in names:
            with suppress(OSError, ValueError):
                paths = folder.glob(str(name)) if "*." in name.name else [folder / name]
                found.update(path.relative_to(home).as_posix() for path in paths if path.exists())
    held = {place.as_posix() for name in taken for place in (Path(name), *Path(name).parents)}
    lacking = found - held
    return sorted(x for x in lacking if lacking.isdisjoint(map(Path.as_posix, Path(x).parents)))


def unfit(name: str) -> str | None:
    """Why a file of this name must stay out of a bundle, or None if it may go in."""
    if any(part.startswith(".") for part in Path(name).parts):
        return "a hidden file"
    return "a pickle" if name.lower().endswith(_PICKLES) else None


def check_no_keys(files: Iterable[Path]) -> None:
    """Refuse files that seem to hold a key or a password."""
    for file in files:
        small = file.stat().st_size <= _LARGEST_CONFIGURATION
        is_code = file.suffix == ".py" or (file.suffix in _CONFIGURATION and small)
        for text in _chunks(file):
            known = keys.scrub(text) != text or _SECRET.search(text)
            if known or (is_code and keys.spells_out_a_secret(text)):
                raise InputError(
                    f"{file} seems to hold a key or a password, and a bundle holds none. Read it "
                    "from the environment instead, then export again."
                )


def _chunks(file: Path) -> Iterator[str]:
    with file.open(encoding="utf-8", errors="replace") as opened:
        text = ""
        while more := opened.read(_CHUNK):
            yield (text := text[-_OVERLAP:] + more)


def _parsed(script: Path) -> ast.Module:
    try:
        return ast.parse(script.read_bytes())
    except (SyntaxError, ValueError):  # running it will say what is wrong
        return ast.Module([], [])


def _imports(script: Path, package: list[str]) -> Iterator[list[str]]:
    """The parts of each dotted name. What is imported from a package may be a module too."""
    for node in ast.walk(_parsed(script)):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(package):
            base = package[: len(package) - node.level + 1] if node.level else []
            base = [*base, *filter(None, (node.module or "").split("."))]
            yield from ([*base, alias.name] for alias in node.names)


def _path_texts(tree: ast.Module) -> Iterator[str]:
    """The strings that look like a file's name, or are joined to a path or passed as one."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and re.search(r"\.\w|\w/", str(node.value)):
            parts: list[ast.expr] = [node]
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):
            parts = [node.right]
        elif isinstance(node, ast.Call) and re.search(
            r"(Path|join|joinpath|with_name|open|dir|walk|glob)$", ast.unparse(node.func)
        ):
            parts = node.args
        else:
            continue
        for part in parts:
            if isinstance(part, ast.Constant) and isinstance(part.value, str):
                yield part.value
