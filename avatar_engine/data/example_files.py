"""Files of examples and of queries.

Rows in a named format are first put into the general form, and numbered classes get their names.
"""

import datetime
import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from avatar_engine.core.answers import WITHOUT_ANSWERS, is_answer_metric
from avatar_engine.core.errors import InputError
from avatar_engine.core.example import GROUP, Example
from avatar_engine.core.images import is_inline
from avatar_engine.data import chats, choices, formats, judgements
from avatar_engine.data.choices import OPTIONS
from avatar_engine.data.config import TaskConfig, read_config
from avatar_engine.data.formats import FORMATS, PLAIN, TaskParts
from avatar_engine.data.image_files import IMAGE, ImageCells
from avatar_engine.data.judgements import BETWEEN_IDS, RELEVANCE
from avatar_engine.data.rows import (
    INPUT,
    Columns,
    Formatted,
    NoColumnError,
    References,
    Row,
    as_shown,
    as_text,
    column_key,
    literal_list,
    nested,
    no_column,
)
from avatar_engine.data.table import ARROW_SUFFIXES, arrow_metadata, holds_lists, read_table
from avatar_engine.data.task import Located, check_images
from avatar_engine.data.text_files import unpacked_name
from avatar_engine.data.workbooks import file_of
from avatar_engine.retrieval.knowledge.nodes import Node

log = logging.getLogger(__name__)

_MOST_BLANK = 0.03
_QUERY_COLUMNS = {
    "id": ["id", "query_id", "qid", "_id"],
    "query": ["query", "question", "problem", "prompt", "input", "text"],
    OPTIONS: ["options", "choices"],
    IMAGE: [IMAGE],
}
_EXAMPLE_COLUMNS = {
    RELEVANCE: [],  # first, since it may be given the name of another, such as label
    **_QUERY_COLUMNS,
    "answer_ids": ["answer_ids", "answer_id"],
    "supporting_ids": ["supporting_ids"],
    "answers": ["answers"],
    "answer": ["answer", "label", "output", "target", "expected"],
}
_OTHER_QUERIES = ("instruction", "sentence", "messages", "conversations")
_DEFAULT_ID, _IMAGE_SOURCE = "default id", "image source"

_UNLABELLED = "-1"
"""What Hugging Face's data sets have in place of a class."""
_HAS_CLASSES = "has classes"

_PLACEHOLDERS = (_UNLABELLED, "-1.0", "-100", "<unk>", "?", "-", "hidden", "unknown", "n/a", "null")
_RARE = 0.03
_MALFORMED = (AttributeError, LookupError, TypeError, ValueError, RecursionError)


class Split(NamedTuple):
    """The `name` starts the id of each row that has none."""

    name: str
    files: list[Path]


def single(path: Path) -> dict[str, Split]:
    return {"train": Split(unpacked_name(path).stem, [path])}


@dataclass
class ExampleFile:
    """One split's examples. `metric` is the one that their form implies."""

    located: list[Located]
    has_ids: bool
    ranks_nodes: bool
    metric: str | None = None


@dataclass
class ExampleFiles:
    """The splits, with the passages, built-in tools and system prompt that came with their rows."""

    splits: dict[str, ExampleFile] = field(default_factory=dict)
    passages: Mapping[str, Node] = field(default_factory=dict)
    tools: Sequence[str] = ()
    instructions: str = ""


def read_examples(path: Path, config: TaskConfig, nodes: References | None) -> ExampleFile:
    return read_splits(single(path), path.parent, config, nodes).splits["train"]


def read_splits(
    splits: Mapping[str, Split],
    folder: Path,
    config: TaskConfig,
    nodes: References | None,
    needs_answers: bool = True,
) -> ExampleFiles:
    """The tables are read together, so that what is settled for one split holds for them all."""
    task_parts, tables, used = (
        TaskParts(nodes is not None),
        dict[str, list[Row]](),
        dict[str, list[str]](),
    )
    for name, split in splits.items():
        rows = _split_rows(split, folder, config)
        used[name] = _formats(rows, config)
        tables[name] = _converted(rows, used[name], task_parts)
        if not tables[name]:
            raise InputError(f'{split.files[0]}: no output has a "### Final Response".')
    names = list(dict.fromkeys(each for own in used.values() for each in own))
    if names and not config.format:
        message = (
            '%s is read in the format %s. If that is wrong, put format = "plain" in task.toml.'
        )
        log.warning(message, splits[next(filter(used.get, used))].files[0], " and ".join(names))

    tables = _with_labels(tables, splits, needs_answers)
    if nodes and not (config.columns.answer or (config.metric and is_answer_metric(config.metric))):
        ranks = config.metric is not None
        tables = {name: judgements.with_answer_ids(r, nodes, ranks) for name, r in tables.items()}
    every = [row for rows in tables.values() for row in rows]
    if not any("answer_ids" in row.values for row in every):
        implied = next(filter(None, (FORMATS[name].option_answers for name in names)), None)
        lettered = iter(choices.with_letters(every, config.option_answers or implied))
        tables = {name: [next(lettered) for _ in rows] for name, rows in tables.items()}

    files = ExampleFiles(
        {}, task_parts.passages, task_parts.tools, chats.shared_system_prompt(every)
    )
    for name, rows in tables.items():
        files.splits[name] = file = _examples(rows, config, nodes, files.instructions)
        file.metric = file.metric or next(
            filter(None, (FORMATS[f].metric for f in used[name])), None
        )
    return files


def read_queries(path: Path, inputs: Sequence[str]) -> list[Example]:
    """Queries to answer. One with no id gets its row's number. A task.toml nearby names columns."""
    config = read_config(path.parent)
    own = config.columns.over(_QUERY_COLUMNS)
    columns = {role: [*own[role], *names] for role, names in _QUERY_COLUMNS.items()}
    rows = _rows(path, columns, inputs, [])
    names = [name for name in _formats(rows, config) if name in ("alpaca", "arc", "chat")]
    examples, cells = list[Located](), ImageCells(file_of(path).parent, config)
    for number, row in enumerate(_converted(rows, names, TaskParts(True)), 1):
        row = row.updated({_IMAGE_SOURCE: (image := cells.source(row, path))})
        query, given = _asked(formats.with_lettered_options(row) if OPTIONS in inputs else row, "")
        example = Example(row.text("id") or str(number), query, inputs=given, image=image)
        examples.append((row.where, example))
    check_images(examples)
    return [example for _, example in examples]


def _rows(path: Path, columns: Columns, inputs: Sequence[str], chosen: Sequence[str]) -> list[Row]:
    """With further inputs or an image, a row needs no query of its own."""
    named = {INPUT + name: [name] for name in inputs if column_key(name) not in columns[OPTIONS]}
    if not named and "query" not in chosen:
        columns = {**columns, "query": [*columns["query"], *_OTHER_QUERIES]}
    try:
        return read_table(path, {**named, **columns}, [*(named or ["query"]), *chosen])
    except NoColumnError:
        with suppress(NoColumnError):
            return read_table(path, {**named, **columns}, [*named, IMAGE, *chosen])
        raise


def _split_rows(split: Split, folder: Path, config: TaskConfig) -> list[Row]:
    columns = dict(config.columns.over(_EXAMPLE_COLUMNS))
    columns |= {"answers": []} if config.columns.answer else {}
    chosen = [role for role in config.columns.chosen(columns) if role != IMAGE]  # or the nodes'
    found, cells = list[Row](), ImageCells(folder, config)
    for path in split.files:
        if not (rows := _rows(path, columns, config.inputs, chosen)):
            continue
        group = column_key(config.columns.group or GROUP)
        role = next((role for role, name in rows[0].names.items() if name == group), "")
        if config.columns.group and not (role or any(group in row.extra for row in rows)):
            raise no_column(path, GROUP, group, [*rows[0].names.values(), *rows[0].extra])
        is_input = role.startswith(INPUT) or bool(config.columns.group)
        has_lists = holds_lists(path)
        for row in _with_class_names(rows, path, folder):
            cell = row.values.get(role) if role and is_input else row.extra.get(group)
            about = {GROUP: as_text(cell), _DEFAULT_ID: f"{split.name}-{len(found) + 1}"}
            if image := cells.source(row, path):
                about[_IMAGE_SOURCE] = image
            found.append(_with_alternatives(row, has_lists).updated(about))
    if not found:
        raise InputError(f"{split.files[0]} has no rows. Add queries or remove the file.")
    return found


def _with_alternatives(row: Row, has_lists: bool) -> Row:
    """Where a cell cannot be a list, one may be written out; under `answers`, with `|` or `;`."""
    if not row.values.keys() & {"answer", "answers"}:
        return row
    value = row.values.get("answer", row.values.get("answers"))
    if isinstance(value, str) and not (has_lists or isinstance(value, Formatted)):
        if "answer" not in row.values and nested(value) is value:
            value = list(row.items("answers", "|;\n"))
        elif re.match(r"""\[\s*['"]""", value):
            value = literal_list(value) or value
    return row.updated({"answer": value})


def _formats(rows: Sequence[Row], config: TaskConfig) -> list[str]:
    if config.format:
        return [] if config.format == PLAIN else [config.format]
    return formats.recognised(rows)


def _converted(rows: list[Row], names: Sequence[str], task_parts: TaskParts) -> list[Row]:
    for name in names:
        rows = [read for row in rows if (read := FORMATS[name].read(row, task_parts))]
    return rows


def _with_labels(
    tables: Mapping[str, list[Row]], splits: Mapping[str, Split], needs_answers: bool
) -> dict[str, list[Row]]:
    """Without a split whose labels are hidden: any figure on it would be 0."""
    kept: dict[str, list[Row]] = {}
    for name, rows in tables.items():
        others = [row for earlier in kept.values() for row in earlier]
        why, path = _why_hidden(rows, others, needs_answers), splits[name].files[0]
        if why and others:
            effect = (
                "there will be no test figure" if name == "test" else "train is divided instead"
            )
            log.warning("%s: %s. This split is left out, and %s.", path, why, effect)
        elif not why and (labelled := _labelled(rows)):
            kept[name] = labelled
        else:
            raise InputError(
                f"{path}: {why or 'no row has a class'}. Use a split that has its labels, such as "
                "train or validation."
            )
    return kept


def _examples(
    rows: list[Row], config: TaskConfig, nodes: References | None, instructions: str
) -> ExampleFile:
    ranks = any("answer_ids" in row.values for row in rows)
    if ranks and config.format != PLAIN:
        rows = judgements.with_relevance(rows)
    file, blank = ExampleFile([], any(row.text("id") for row in rows), ranks), []
    for row in rows:
        query, inputs = _asked(row, instructions)
        answer, *aliases = _answers(row, config.metric == "numeric") or [""]
        grades = judgements.graded_ids(row, nodes) if ranks else None
        if grades is None:
            ids = row.items("answer_ids" if ranks else "supporting_ids", BETWEEN_IDS, nodes or ())
            ids = tuple(nodes(row.where, node) for node in ids) if nodes else ids
        else:
            ids = tuple(grades)
        if "answer" in row.values and not (answer or ids or ranks):
            blank.append(row.where)
        is_listed = isinstance(cell := row.values.get("answer_ids"), list | tuple | np.ndarray)
        if (
            ranks
            and grades is None
            and not (ids or answer or is_listed or str(cell).strip() == "[]")
        ):
            raise row.error(
                "answer_ids must list at least one node's id, or be [] if no node answers."
            )
        if OPTIONS in inputs and not ranks:
            file.metric = "choice"
        meta = {k: str(v) if isinstance(v, Formatted) else v for k, v in row.extra.items()}
        if isinstance(named := row.values.get(IMAGE), str) and not is_inline(named):
            meta[row.names[IMAGE]] = str(named)
        example = Example(
            row.text("id") or row.text(_DEFAULT_ID),
            query,
            ids,
            answer or None,
            inputs,
            tuple(aliases),
            meta,
            grades=grades or {},
            group=row.text(GROUP),
            image=row.values.get(_IMAGE_SOURCE),
        )
        file.located.append((row.where, example))
    are_few = 0 < len(blank) <= _MOST_BLANK * len(rows)  # of more, the check of the task speaks
    if are_few and config.metric not in WITHOUT_ANSWERS:
        log.warning("%s: a row with no answer is left out (%d in this file).", blank[0], len(blank))
        file.located = [(where, e) for where, e in file.located if where not in blank]
    if any(example.grades for _, example in file.located):
        file.located = judgements.merged(file.located)
    return file


def _asked(row: Row, instructions: str) -> tuple[str, dict[str, str]]:
    roles = [role for role in row.values if role.startswith(INPUT)]
    inputs = {role.removeprefix(INPUT): as_shown(row.values[role]) for role in roles}
    if options := choices.options_of(row).texts:
        inputs[OPTIONS] = choices.lettered_text(options)
    if not (row.values.get(_IMAGE_SOURCE) or any(v for n, v in inputs.items() if n != OPTIONS)):
        row.need("query")
    parts = ["" if instructions else row.text(chats.SYSTEM), as_shown(row.values.get("query"))]
    return "\n\n".join(filter(None, parts)), inputs


def _answers(row: Row, is_numeric: bool) -> list[str]:
    """A list holds alternatives, any of which is right."""
    value = row.values.get("answer")
    values = value if isinstance(value, list) else [value]
    return [text for each in values for text in _spellings(each, is_numeric) if text]


def _spellings(value: Any, is_numeric: bool) -> list[str]:
    """As its author sees it, and as it is stored."""
    if isinstance(value, dict):
        return [as_text(json.dumps(value, ensure_ascii=False, default=str))]
    if isinstance(value, Formatted):
        return [as_text(value), value.shown] if is_numeric else [value.shown, as_text(value)]
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return [value.date().isoformat(), as_text(value)]
    if isinstance(value, datetime.time) and not (value.second or value.microsecond):
        return [as_text(value), value.isoformat("minutes")]
    return [as_text(value)]


# Labels as published data sets give them: numbers with class names, or hidden


def _with_class_names(rows: Sequence[Row], file: Path, folder: Path) -> list[Row]:
    """The answers and inputs by name, if the file, or a card in `folder`, names their classes."""
    if not (classes := _own_classes(file) or _card_classes(file, folder)):
        return list(rows)
    roles = {role: classes[name] for role, name in rows[0].names.items() if name in classes}
    marks = {_HAS_CLASSES: True} if "answer" in roles else {}
    return [
        row.updated(
            {role: _named(row.values[role], roles[role]) for role in roles.keys() & row.values}
            | marks
        )
        for row in rows
    ]


def _named(cell: Any, names: dict[str, str]) -> Any:
    if isinstance(cell, list):
        return [_named(item, names) for item in cell]
    if isinstance(cell, str) and cell in names.values():
        return cell
    return names.get(as_text(cell), cell)


def _own_classes(file: Path) -> dict[str, dict[str, str]]:
    """The datasets library writes its features into each file's schema, or beside the file."""
    with suppress(*_MALFORMED, OSError):
        if file.suffix.lower() in ARROW_SUFFIXES:
            return _of_features(json.loads(arrow_metadata(file)[b"huggingface"])["info"])
    with suppress(*_MALFORMED, OSError):
        return _of_features(json.loads(file.with_name("dataset_info.json").read_bytes()))
    return {}


def _of_features(info: Any) -> dict[str, dict[str, str]]:
    features = {name: kind for name, kind in info["features"].items() if isinstance(kind, dict)}
    inner = {name: kind.get("feature", kind) for name, kind in features.items()}
    return {
        column_key(name): _numbered(kind["names"])
        for name, kind in inner.items()
        if isinstance(kind, dict) and kind.get("_type") == "ClassLabel"
    }


def _card_classes(file: Path, folder: Path) -> dict[str, dict[str, str]]:
    if not (card := folder / "README.md").is_file():
        return {}
    from huggingface_hub import metadata_load

    try:
        about = metadata_load(card) or {}
    except Exception:  # noqa: BLE001 - a README need not be a card, whatever its parser raises
        return {}
    with suppress(*_MALFORMED):
        return dict(_of_card(about["dataset_info"], file))
    return {}


def _of_card(info: Any, file: Path) -> Iterator[tuple[str, dict[str, str]]]:
    configs = info if isinstance(info, list) else [info]
    if len(configs) > 1:
        configs = [config for config in configs if config["config_name"] in file.parts]
    for feature in configs[0]["features"]:
        kind = feature.get("dtype") or feature.get("sequence") or feature.get("list")
        if isinstance(kind, dict) and "class_label" in kind:
            yield column_key(feature["name"]), _numbered(kind["class_label"]["names"])


def _numbered(names: Any) -> dict[str, str]:
    pairs = names.items() if isinstance(names, dict) else enumerate(names)
    return {str(number): as_text(name) for number, name in pairs}


def _why_hidden(rows: Sequence[Row], others: Sequence[Row], needs_answers: bool) -> str | None:
    """Why these rows' labels cannot be the real ones, judging by the `others`; or None."""
    given, known = set(map(_label, rows)), [label for row in others if (label := _label(row))]
    if len(given) != 1:
        return None
    if not (label := given.pop()):
        return "no row has an answer" if known and needs_answers else None
    if label.lower() not in _PLACEHOLDERS or known.count(label) > _RARE * len(known):
        return None
    are_classes = 0 < 3 * len(set(known)) <= len(known)
    if len(rows) > 1 or are_classes:
        return f"every label is {label}, so the real ones are hidden"
    return None


def _label(row: Row) -> str:
    return row.text("answer") or row.text("answer_ids") or row.text("supporting_ids")


def _labelled(rows: Sequence[Row]) -> list[Row]:
    """Without the rows that a data set with class names marks as having no class."""
    kept, left_out = [], []
    for row in rows:
        if _HAS_CLASSES in row.values and row.text("answer") == _UNLABELLED:
            left_out.append(row.where)
        else:
            kept.append(row)
    if left_out:
        message = "%s: a row whose label is -1 has no class, and is left out (%d in this split)."
        log.warning(message, left_out[0], len(left_out))
    return kept
