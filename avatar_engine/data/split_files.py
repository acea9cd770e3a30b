"""Finding the files of a task's splits, in our own layout and in Hugging Face's."""

import logging
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from avatar_engine.core.errors import InputError
from avatar_engine.data import workbooks
from avatar_engine.data.table import SUFFIXES, find_table, name_unread
from avatar_engine.data.text_files import kind_of, unpacked_name

log = logging.getLogger(__name__)

_NAMES = {"train": ["train"], "val": ["val", "validation", "valid", "dev"], "test": ["test"]}
_SHARD = re.compile(r"(.+?)-(\d{5})-of-(\d{5})(?:-\w+)?")
_TASK_WORD = re.compile(
    r"(?<![a-z])(train(ing)?|val(id|idation)?|dev|test(ing)?|eval|nodes|edges|queries)(set)?(?![a-z])"
)
_NOT_DATA = (".py", ".pyc", ".md", ".toml", ".ipynb", ".sh")
_ABOUT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


class Split(NamedTuple):
    """The `name` starts the id of each row that has none."""

    name: str
    files: list[Path]


def single(path: Path) -> dict[str, Split]:
    return {"train": Split(unpacked_name(path).stem, [path])}


def find_splits(path: Path) -> tuple[dict[str, Split], bool]:
    """Each split's tables, and whether that is one table for all three."""
    if not (path.is_dir() or workbooks.is_workbook(path)):
        return single(path), True
    found = _splits_in(path)
    if not found:
        if one := find_table(path, "queries", "questions", "examples"):
            return single(one), True
        if not path.is_dir():
            return single(path), True
    if "train" not in found and (path / "run.json").exists():
        raise InputError(f"{path} is a run, not a task. Name the task first, then any runs.")
    if not found:
        found = _splits_below(path)
    if "train" not in found and list(found) != ["test"]:
        raise InputError(
            f"{path} has no train file, such as train.jsonl or train.csv. Add one, name a file "
            "of examples instead of the folder, or make queries with `avatar synth`."
        )
    return found, False


def name_others(place: Path, read: Collection[Path], has_tools: bool) -> None:
    """Name the tables that were not read. Tools may have tables of their own."""
    if workbooks.is_workbook(place):
        paths, has_tools = workbooks.sheets(place), True
    else:
        folders = {place, *(path.parent for path in read if path.is_file())}
        paths = sorted(path for folder in folders for path in folder.iterdir())
    used = {*read, *(parent for path in read for parent in path.parents)}
    others = [
        path
        for path in paths
        if path not in used
        and not path.name.startswith((".", "~$"))
        and path.name not in _ABOUT_DATA
        and path.suffix.lower() not in _NOT_DATA
        and (_TASK_WORD.search(path.name.lower()) or (kind_of(path) in SUFFIXES and not has_tools))
    ]
    name_unread(others, "A task's tables are called train, val, test, nodes and edges.")


def _splits_in(place: Path) -> dict[str, Split]:
    found = {}
    for split, names in _NAMES.items():
        table, shards = find_table(place, *names), _shards(place, names)
        if table and shards:
            raise InputError(f"{place} has both {table.name} and {shards[0].name}. Keep one.")
        if table:
            found[split] = single(table)["train"]
        elif shards:
            found[split] = Split(split, shards)
    return found


def _splits_below(folder: Path) -> dict[str, Split]:
    """The Hub keeps them in `data`, or in a folder for each configuration or split."""
    inner = sorted(p for p in folder.iterdir() if p.is_dir() and not p.name.startswith("."))
    found = {}
    for split, names in _NAMES.items():
        own = [path for path in inner if path.name.lower() in names]
        if files := [file for path in own for file in _tables(path)]:
            found[split] = Split(split, files)
    if found:
        return found
    every = [name for names in _NAMES.values() for name in names]
    homes = [path for path in inner if path.name == "data" or _shards_like(path, every)]
    below = {path: splits for path in homes if (splits := _splits_in(path))}
    if len(below) > 1:
        raise InputError(
            f"{folder} holds several data sets: {', '.join(path.name for path in below)}. Name the "
            f"folder of one, such as {next(iter(below))}."
        )
    return next(iter(below.values()), {})


def _tables(folder: Path) -> list[Path]:
    files = (path for path in folder.iterdir() if path.is_file() and kind_of(path) in SUFFIXES)
    own = (path for path in files if not path.name.startswith((".", "cache-")))
    return sorted(path for path in own if path.name not in _ABOUT_DATA)


def _shards_like(place: Path, names: list[str]) -> dict[Path, re.Match[str]]:
    tables = _tables(place) if place.is_dir() else []
    matches = {path: _SHARD.fullmatch(unpacked_name(path).stem.lower()) for path in tables}
    return {path: match for path, match in matches.items() if match and match[1] in names}


def _shards(place: Path, names: list[str]) -> list[Path]:
    if not (shards := _shards_like(place, names)):
        return []
    numbers, totals = ({int(match[n]) for match in shards.values()} for n in (2, 3))
    first = next(iter(shards))
    if len(numbers) < len(shards) or len(totals) > 1:
        raise InputError(f"{place} has two sets of files like {first.name}. Keep one.")
    if len(shards) < max(totals):
        log.warning("%s: only %d of this split's %d files are here.", first, len(shards), *totals)
    return list(shards)
