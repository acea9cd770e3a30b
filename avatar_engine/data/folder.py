"""Finding a task by its path or name, and reading it from its folder or a file of examples.

A folder has our own layout, Hugging Face's or BEIR's. Ready tasks ship with the engine.
"""

import json
import logging
import re
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from avatar_engine.core.answers import ENVIRONMENT, TOOL_CALLS, WITHOUT_ANSWERS, is_answer_metric
from avatar_engine.core.data import digest
from avatar_engine.core.errors import InputError, suggest
from avatar_engine.core.tool_calls import EXPECTED
from avatar_engine.data import environment, flickr30k, judgements, workbooks
from avatar_engine.data.config import read_config, read_schema
from avatar_engine.data.example_files import ExampleFile, Split, read_splits, single
from avatar_engine.data.image_files import read_image_folder, with_whole_paths
from avatar_engine.data.knowledge_files import has_knowledge, knowledge_tables, read_knowledge
from avatar_engine.data.own_code import OwnCode, read_tools, run_module
from avatar_engine.data.rows import References
from avatar_engine.data.table import SUFFIXES, find_file, find_table, name_unread
from avatar_engine.data.task import (
    Task,
    asks_for_answers,
    check_examples,
    implied_metric,
    split_off,
    with_scenarios,
)
from avatar_engine.data.text_files import kind_of, unpacked_name
from avatar_engine.models import checksums
from avatar_engine.models.cache import cached
from avatar_engine.retrieval.knowledge.base import KnowledgeBase

log = logging.getLogger(__name__)


_PACKAGE = Path(__file__).parent.parent
_HOME = _PACKAGE / "_tasks" if (_PACKAGE / "_tasks").is_dir() else _PACKAGE.parent / "tasks"


_ABOUT = {"description", "instructions", "synthetic", "embedding_model", "image_model"}
_ABOUT |= {"metric_timeout"}
_ABOUT |= {"rubric", "ordered_calls", "free_tools", "token_price", "time_price"}

_NAMES = {"train": ["train"], "val": ["val", "validation", "valid", "dev"], "test": ["test"]}
_SHARD = re.compile(r"(.+?)-(\d{5})-of-(\d{5})(?:-\w+)?")
_TASK_WORD = re.compile(
    r"(?<![a-z])(train(ing)?|val(id|idation)?|dev|test(ing)?|eval|nodes|edges|queries)(set)?(?![a-z])"
)
_NOT_DATA = (".py", ".pyc", ".md", ".toml", ".ipynb", ".sh")
_ABOUT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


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


def read_task(path: Path, name: str, metric_name: str | None = None) -> Task:
    """A single file is split three ways, and uses the knowledge base beside it.

    The folder's code is run only if `path` is the folder.
    """
    folder = path if path.is_dir() else path.parent
    config = read_config(folder)
    about: dict[str, Any] = {"name": name, **config.model_dump(include=_ABOUT)}
    if path.is_dir() and judgements.is_beir(path):
        corpus = read_knowledge(path, config, "corpus")
        judged: dict[str, Any] = judgements.read_beir(path, corpus.nodes)
        return Task(kb=corpus, metric=metric_name or config.metric, **judged, **about)
    if path.is_dir() and flickr30k.is_flickr30k(path):
        parts = flickr30k.read_flickr30k(path, config)
        return Task(metric=metric_name or config.metric, **parts, **about)
    code = find_file(folder, "tools.py")
    runs_code = path.is_dir() and code.is_file()
    if code.is_file() and not runs_code:
        log.warning(
            "%s was not run, as you named a file and not its folder. To use its tools and metric, "
            "put examples = %s in %s, and name the folder instead: %s",
            *(code, json.dumps(path.name, ensure_ascii=False), folder / "task.toml", folder),
        )
    place = folder / config.examples if path.is_dir() and config.examples else path
    if not place.exists():
        raise InputError(f"{folder / 'task.toml'}: examples names {place}, which does not exist.")
    home = place if workbooks.is_workbook(place) and has_knowledge(place) else folder
    paths, is_one_table = _find_splits(place)
    kb = read_knowledge(home, config) if has_knowledge(home) else None
    tables = [file for split in paths.values() for file in split.files]
    if tables != [place]:
        _name_others(place, [*tables, *knowledge_tables(home)], runs_code)
    tools, own, world = read_tools(code) if runs_code else OwnCode()
    about["json_schema"] = read_schema(config, folder)
    chosen = metric_name or own or config.metric
    if environment.defines(world, "score"):
        metric_name = ENVIRONMENT
    named = metric_name or config.metric or implied_metric(config.rubric, about["json_schema"])
    config = config.model_copy(update={"metric": named})
    needs_answers = not (own or config.metric in WITHOUT_ANSWERS)
    found = read_splits(paths, folder, config, References(kb.nodes) if kb else None, needs_answers)
    files = found.splits
    if kb is None and any(file.ranks_nodes for file in files.values()):
        kb = _images_as_nodes(folder, files) or read_knowledge(folder, config)  # it says what lacks
    has_images = any(example.image for file in files.values() for _, example in file.located)
    if config.images and config.columns.image and not (has_images or (kb and kb.nodes.has_images)):
        raise InputError(
            f"{folder / 'task.toml'}: no table has an image in a column {config.columns.image!r}."
        )
    if kb is None and found.passages:
        kb = KnowledgeBase(found.passages.values())
    about["instructions"] = "\n\n".join(filter(None, [found.instructions, config.instructions]))
    first = next(iter(files))
    metric = metric_name or own or config.metric or files[first].metric

    examples = [example for file in files.values() for _, example in file.located]
    ranks = files[first].ranks_nodes
    is_labelled = ranks or any(e.answer or e.answer_ids for _, e in files[first].located)
    if not (metric or is_labelled) and any(EXPECTED in example.meta for example in examples):
        metric = TOOL_CALLS
    elif needs_answers and not is_labelled:
        message = (
            f"{tables[0]}: there is no 'answer' or 'answer_ids' column. Give each query its "
            "answer, or the ids of the nodes that answer it, or name that column under [columns] "
            "in task.toml."
        )
        if world:
            message += " Or give the Environment a method score."
        elif kb is None:
            message += " The table to search must be called nodes."
        raise InputError(message)
    held_out = [e for split, file in files.items() if split != "train" for _, e in file.located]
    on_answers = False if ranks else asks_for_answers(kb, examples, held_out)
    if isinstance(metric, str):
        on_answers = is_answer_metric(metric)
    check_examples(
        {s: f.located for s, f in files.items()}, kb.nodes if kb else None, metric, on_answers
    )

    for file in files.values():
        if ranks and not file.has_ids:
            file.located = judgements.merged(file.located)
    splits = {split: [e for _, e in file.located] for split, file in files.items()}
    if is_one_table:
        splits["test"], splits["train"] = split_off(with_scenarios(splits["train"], world), 0.2)
    own_names = {tool.__name__ for tool in tools}
    implied = [name for name in found.tools if name not in own_names]
    return Task(
        kb=kb,
        train=splits.get("train", ()),
        val=splits.get("val", ()),
        test=splits.get("test", ()),
        metric=chosen if metric == ENVIRONMENT else metric,  # so that it is warned of
        tools=(*(config.tools or implied), *tools),
        environment=world,
        on_answers=on_answers,
        **about,
    )


def _images_as_nodes(folder: Path, files: Mapping[str, ExampleFile]) -> KnowledgeBase | None:
    """Those in the folder that are no query's. The examples' answers become their ids."""
    asked = (example.image for file in files.values() for _, example in file.located)
    if kb := read_image_folder(folder, asked):
        for file in files.values():
            places, examples = zip(*file.located, strict=True)
            file.located = list(zip(places, with_whole_paths(examples, kb), strict=True))
    return kb


def _find_splits(path: Path) -> tuple[dict[str, Split], bool]:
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


def _name_others(place: Path, read: Collection[Path], has_tools: bool) -> None:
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


def ready_tasks() -> list[str]:
    return sorted(path.parent.name for path in _HOME.glob("*/task.toml"))


def copy_ready(target: Path, name: str = "starter") -> list[str]:
    if name not in (names := ready_tasks()):
        raise InputError(f"there is no example {name!r} to copy. Use {', '.join(names)}.")
    ignored = shutil.ignore_patterns("__pycache__", checksums.FILE)
    with new_folder(target):
        source = _prepared(_HOME / name)
        shutil.copytree(source, target, False, ignored, shutil.copyfile, dirs_exist_ok=True)
    return sorted(path.name for path in target.iterdir())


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
    generator = [
        *sorted(Path(__file__).with_name("synth").glob("*.py")),
        folder / "task.toml",
        script,
    ]
    key = digest(path.read_bytes() for path in [*generator, *module.sources()])
    return cached("tasks", key, module.prepare, lambda entry: entry)
