"""Finding and reading the files of other agents' logs."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from avatar_engine.core.errors import InputError
from avatar_engine.data import conversations, react_logs
from avatar_engine.data.conversations import Logged
from avatar_engine.data.rows import NoColumnError
from avatar_engine.data.table import name_unread
from avatar_engine.data.text_files import read_text, unpacked_name

_JSON = (".json", ".jsonl", ".ndjson")
_TEXT = (".txt", ".log")
_TABLES = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx")
_ROTATION = re.compile(r"(?<=[a-z])[-._]\d[-\d._t:]*$")  # as in a.log.1 and a.log-20240131

# Stores know a log by a hash of these fields, so the lists must never change.
_EXAMPLE = "id query answer_ids answer inputs aliases meta"
_TRAJECTORY = (
    "query ids answer steps status seconds score feedback reply error usage output_tokens pattern "
    "confidence parts"
)
_STEP = (
    "thought tool arguments observation contribution rules tokens seconds error raw pattern "
    "original interventions agent inner confidence"
)


def read_logs(paths: Sequence[Path], rewards: tuple[float, float]) -> dict[Path, list[Logged]]:
    """The trajectories of each file that has any. Every other file is named."""
    read: dict[Path, list[Logged]] = {}
    others = []
    for path in paths:
        if not path.is_dir():
            read[path] = read_log(path, rewards)
            continue
        for file in _within(path):
            if file.name.startswith(".") or not file.is_file():
                others.append(file)
            elif _kind(file) in (*_JSON, *_TEXT):
                read[file] = read_log(file, rewards)
            elif _kind(file) in _TABLES:
                try:
                    read[file] = read_log(file, rewards)
                except NoColumnError:
                    read[file] = []
            else:
                others.append(file)
    name_unread(others, "To import one of these, name it in the command.")
    name_unread([file for file in read if not read[file]], "No trajectory was found there.")
    return {file: logs for file, logs in read.items() if logs}


def read_log(file: Path, rewards: tuple[float, float]) -> list[Logged]:
    if _kind(file) in _TABLES:
        return list(conversations.read_rows(file, rewards))
    try:
        text = read_text(file, may_be_torn=True)
    except OSError as error:
        raise InputError(f"{file}: {error.strerror or error}.") from None
    if _kind(file) in _JSON or re.match(r"\s*(\[\s*)?\{", text):
        return list(conversations.read(file, text, rewards))
    return list(react_logs.read(file, text))


def content(logged: Logged) -> str:
    """The text by whose hash a store tells that it has this trajectory already."""
    steps = ", ".join(_written("Step", step, _STEP) for step in logged.done.steps)
    if len(logged.done.steps) == 1:
        steps += ","
    example = _written("Example", logged.example, _EXAMPLE)
    done = _written("Trajectory", logged.done, _TRAJECTORY, steps=f"({steps})")
    return f"Logged(example={example}, done={done}, instructions={logged.instructions!r})"


def _written(kind: str, value: object, names: str, **given: str) -> str:
    fields = (f"{name}={given.get(name) or repr(getattr(value, name))}" for name in names.split())
    return f"{kind}({', '.join(fields)})"


def _within(folder: Path) -> Iterator[Path]:
    """The files, and the folders that are not entered: hidden ones and links."""
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}.") from None
    for path in paths:
        if path.is_dir() and not (path.name.startswith(".") or path.is_symlink()):
            yield from _within(path)
        else:
            yield path


def _kind(file: Path) -> str:
    return Path(_ROTATION.sub("", unpacked_name(file).name.lower())).suffix
