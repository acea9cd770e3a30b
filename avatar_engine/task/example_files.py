"""Files of examples and of queries, in our own form and in the forms of common QA data sets."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from avatar_engine.core.answers import JUDGE
from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.knowledge.nodes import Node
from avatar_engine.task import choices, smart_files
from avatar_engine.task.choices import OPTIONS
from avatar_engine.task.config import TaskConfig, read_config
from avatar_engine.task.references import References
from avatar_engine.task.rows import INPUT, Row, as_text, column_key, literal_list
from avatar_engine.task.splits import Located
from avatar_engine.task.table import holds_lists, read_table

log = logging.getLogger(__name__)

_MOST_BLANK, _NEARLY_ALL = 0.03, 0.8
_BETWEEN_IDS = "|;,\n，；、"
_QUERY_COLUMNS = {
    "id": ["id", "query_id", "qid", "_id"],
    "query": ["query", "question", "problem", "prompt", "input", "text"],
    OPTIONS: ["options", "choices"],
}
_EXAMPLE_COLUMNS = {
    **_QUERY_COLUMNS,
    "answer_ids": ["answer_ids", "answer_id"],
    "supporting_ids": ["supporting_ids"],
    "answers": ["answers"],
    "answer": ["answer", "label", "output", "target", "expected"],
}
_WORKED = re.compile(r"(?:^|\n)#### ([^\n]+)\Z")


@dataclass
class ExampleFile:
    """`metric` is the one that the file's form implies. `passages` came with its rows.

    `tools` are the built-in ones that they ask for.
    """

    located: list[Located]
    has_ids: bool
    ranks_nodes: bool
    metric: str | None = None
    passages: dict[str, Node] = field(default_factory=dict)
    tools: tuple[str, ...] = ()


def read_examples(
    path: Path, config: TaskConfig, nodes: References | None, in_words: bool = False
) -> ExampleFile:
    """Unless the answers are known to be `in_words`, a column of node ids is taken for them."""
    columns = dict(config.columns.over(_EXAMPLE_COLUMNS))
    columns |= {"answers": []} if config.columns.answer else {}
    rows = _rows(path, columns, config.inputs, config)
    if not rows:
        raise InputError(f"{path} has no rows. Add queries or remove the file.")
    if any(map(smart_files.is_smart, rows)):
        return _smart(path, rows, nodes is not None)
    if nodes and not (in_words or config.columns.answer):
        rows = _with_answer_ids(path, rows, nodes)
    rows = [_with_alternatives(row, holds_lists(path)) for row in rows]
    present = {role for row in rows for role in row.values}
    target = "answer_ids" if "answer_ids" in present else "supporting_ids"
    file = ExampleFile([], any(row.text("id") for row in rows), target == "answer_ids")
    blank = []
    for number, row in enumerate(rows, 1):
        query, inputs = _asked(row, config.inputs)
        answer, *aliases = _answers(row) or [""]
        ids = row.items(target, _BETWEEN_IDS, nodes or ())
        ids = tuple(nodes(row.where, node) for node in ids) if nodes else ids
        if "answer" in row.values and not (answer or ids or file.ranks_nodes):
            blank.append(row.where)
        if worked := _WORKED.search(answer):  # GSM8K: the working, then the number
            answer, file.metric = worked[1].strip().replace(",", ""), "numeric"
        if OPTIONS in inputs and not file.ranks_nodes:
            answer, file.metric = choices.letter_of(row, answer), "choice"
        if nodes is None and not ids:
            ids = _supports(row, file.passages)
        lettered = choices.letter_columns(row) if OPTIONS not in row.values else []
        used = {*lettered, *(("context", "supporting_facts") if file.passages else ())}
        meta = {name: value for name, value in row.extra.items() if name not in used}
        example_id = row.text("id") or f"{path.stem}-{number}"
        example = Example(example_id, query, ids, answer or None, inputs, tuple(aliases), meta)
        file.located.append((row.where, example))
    if 0 < len(blank) <= _MOST_BLANK * len(rows):  # any more, and the check of the task says so
        log.warning("%s: a row with no answer is left out (%d in this file).", blank[0], len(blank))
        file.located = [(where, e) for where, e in file.located if where not in blank]
    if OPTIONS in present and any(row.extra.get("image") for row in rows):
        log.warning("%s: the images are not read. The model sees only the text.", path)
    return file


def _with_answer_ids(path: Path, rows: list[Row], nodes: References) -> list[Row]:
    """Answers that are nearly all ids; or with no answers, the one other column that is."""
    present = {role for row in rows for role in row.values}
    if present & {"answer_ids", "supporting_ids", OPTIONS}:
        return rows
    said = present & {"answer", "answers"}
    cells = [Row(row.where, row.values if said else row.extra, {}) for row in rows]

    def holds_ids(name: str) -> bool:
        try:
            lists = [row.items(name, _BETWEEN_IDS, nodes) for row in cells]
        except InputError:
            return False
        known = sum(bool(items) and all(item in nodes for item in items) for items in lists)
        return known >= _NEARLY_ALL * len(rows)

    found = [name for name in said or rows[0].extra if holds_ids(name)]
    if len(found) != 1:
        return rows
    log.warning(
        "%s: %s read as the ids of the right nodes. If that is wrong, name the column of "
        "answer_ids or of the answer under [columns] in task.toml.",
        *(path, "the answers are" if said else f"the column {found[0]} is"),
    )

    def rest(given: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in given.items() if name != found[0]}

    return [
        Row(row.where, rest(row.values) | {"answer_ids": own.values.get(found[0])}, rest(row.extra))
        for row, own in zip(rows, cells, strict=True)
    ]


def _with_alternatives(row: Row, has_lists: bool) -> Row:
    """Where a cell cannot be a list, one may be written out; under `answers`, with `|` or `;`."""
    if not row.values.keys() & {"answer", "answers"}:
        return row
    value = row.values.get("answer", row.values.get("answers"))
    if isinstance(value, str) and not has_lists:
        if "answer" not in row.values:
            value = list(row.items("answers", "|;\n"))
        elif re.match(r"""\[\s*['"]""", value):
            value = literal_list(value) or value
    return Row(row.where, {**row.values, "answer": value}, row.extra)


def _smart(path: Path, rows: Sequence[Row], has_nodes: bool) -> ExampleFile:
    tools = dict.fromkeys(t for row in rows for t in smart_files.tools(row, has_nodes))
    file = ExampleFile([], False, False, JUDGE, tools=tuple(tools))
    for number, row in enumerate(rows, 1):
        query, answer, meta = smart_files.unpacked(row)
        if answer:
            example = Example(f"{path.stem}-{number}", query, answer=answer, meta=meta)
            file.located.append((row.where, example))
    if not file.located:
        raise InputError(f'{path}: no output has a "### Final Response".')
    return file


def read_queries(path: Path, inputs: Sequence[str]) -> list[Example]:
    """Queries to answer. One with no id gets its row's number. A task.toml nearby names columns."""
    own = read_config(path.parent).columns.over(_QUERY_COLUMNS)
    columns = {role: [*own[role], *names] for role, names in _QUERY_COLUMNS.items()}
    examples = []
    for number, row in enumerate(_rows(path, columns, inputs, TaskConfig()), 1):
        query, given = _asked(row, inputs)
        examples.append(Example(row.text("id") or str(number), query, inputs=given))
    return examples


def _rows(
    path: Path, columns: Mapping[str, Sequence[str]], inputs: Sequence[str], config: TaskConfig
) -> list[Row]:
    """With further inputs, a row needs no query of its own."""
    named = {INPUT + name: [name] for name in inputs if column_key(name) not in columns[OPTIONS]}
    required = [*(named or ["query"]), *config.columns.chosen(columns)]
    return read_table(path, {**named, **columns}, required)


def _asked(row: Row, names: Sequence[str]) -> tuple[str, dict[str, str]]:
    inputs = {name: row.text(INPUT + name) for name in names if INPUT + name in row.values}
    if options := choices.options_of(row):
        inputs[OPTIONS] = choices.lettered_text(options)
    has_more = any(value for name, value in inputs.items() if name != OPTIONS)
    return row.text("query") if has_more else row.need("query"), inputs


def _answers(row: Row) -> list[str]:
    """A list holds alternatives, any of which is right."""
    value = row.values.get("answer")
    if isinstance(value, dict) and value.keys() == {"text", "answer_start"}:  # as in SQuAD
        value = value["text"]
    values = value if isinstance(value, list) else [value]
    written = (
        json.dumps(v, ensure_ascii=False, default=str) if isinstance(v, dict) else v for v in values
    )
    return list(filter(None, map(as_text, written)))


def _supports(row: Row, passages: dict[str, Node]) -> tuple[str, ...]:
    """HotpotQA's rows carry their passages, which are pooled by title. Returns the gold ones."""
    context, facts = row.extra.get("context"), row.extra.get("supporting_facts")
    if not isinstance(context, list | dict) or facts is None:
        return ()
    try:
        for title, sentences in _pairs(context, "title", "sentences"):
            content = " ".join(map(as_text, sentences))
            passages.setdefault(name := as_text(title), Node(name, name=name, text=content))
        titles = [as_text(title) for title, _ in _pairs(facts, "title", "sent_id")]
    except (TypeError, ValueError, KeyError):
        raise row.error(
            "context must be a list of [title, sentences], and supporting_facts one of "
            "[title, sentence number]."
        ) from None
    return tuple(title for title in titles if title in passages)


def _pairs(value: Any, first: str, second: str) -> Any:
    return zip(value[first], value[second], strict=True) if isinstance(value, dict) else value
