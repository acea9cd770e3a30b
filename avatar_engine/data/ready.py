"""The tasks that ship with the engine, and finding a task by path or name."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from avatar_engine.core.data import digest
from avatar_engine.core.errors import InputError, suggest
from avatar_engine.data.own_code import run_module
from avatar_engine.data.table import find_file
from avatar_engine.data.text_files import unpacked_name
from avatar_engine.models.cache import cached

_PACKAGE = Path(__file__).parent.parent
_HOME = _PACKAGE / "_tasks" if (_PACKAGE / "_tasks").is_dir() else _PACKAGE.parent / "tasks"


def ready_tasks() -> list[str]:
    return sorted(path.parent.name for path in _HOME.glob("*/task.toml"))


def locate(source: str | Path) -> tuple[Path, str]:
    """Where a task's files are, and its name. A path on disk wins over a ready task's name."""
    path = Path(source).expanduser()
    if path.exists():
        name = path.resolve().name if path.is_dir() else unpacked_name(path).stem
        twin = _HOME / name / "prepare.py"
        own = path / "prepare.py"
        if not (twin.is_file() and own.is_file() and own.read_bytes() == twin.read_bytes()):
            return path, name
        source = name  # the ready task's own folder
    names = ready_tasks()
    if str(source) not in names:
        raise InputError(
            f"{source} is not a folder, a file or a ready task ({', '.join(names)})."
            f"{suggest(str(source), names)}"
        )
    return _prepared(_HOME / source), str(source)


def recorded(source: str) -> str:
    """A run's task is a whole path or a ready task's name. That is never a folder nearby."""
    return str(_HOME / source) if source in ready_tasks() else source


def tools_file(source: str | None) -> Path | None:
    try:
        path = locate(recorded(source))[0] if source else None
    except InputError:
        return None
    file = path and find_file(path if path.is_dir() else path.parent, "tools.py")
    return file if file and file.is_file() else None


def copy_ready(target: Path, name: str = "starter") -> list[str]:
    names = [each for each in ready_tasks() if not (_HOME / each / "prepare.py").exists()]
    if name not in names:
        raise InputError(f"there is no example {name!r} to copy. Use {', '.join(names)}.")
    files = sorted(path for path in (_HOME / name).iterdir() if path.is_file())
    with new_folder(target):
        for path in files:
            shutil.copyfile(path, target / path.name)
    return [path.name for path in files]


@contextmanager
def new_folder(path: Path) -> Iterator[None]:
    """Make a folder to fill. If that fails before anything is written, it is taken away again."""
    existed = path.exists()
    if existed and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} already exists. Choose a new or empty folder.")
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot create {path}: {error.strerror}.") from None
    try:
        yield
    finally:
        if not existed and not any(path.iterdir()):
            path.rmdir()


def _prepared(folder: Path) -> Path:
    """A ready task with a `prepare.py` makes its files on first use.

    That module has `sources()`, the files that it reads, and `prepare(folder)`.
    """
    script = folder / "prepare.py"
    if not script.is_file():
        return folder
    module = run_module(script)
    generator = [*sorted(Path(__file__).parent.glob("synth*.py")), folder / "task.toml", script]
    key = digest(path.read_bytes() for path in [*generator, *module.sources()])
    return cached("tasks", key, module.prepare, lambda entry: entry)
