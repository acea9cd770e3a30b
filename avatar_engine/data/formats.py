"""The named formats of known data sets. Each rewrites its rows into the general form."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from string import ascii_uppercase
from typing import Any

from avatar_engine.core.answers import JUDGE
from avatar_engine.data import chains, chats, choices
from avatar_engine.data.choices import OPTIONS, AnswerStyle
from avatar_engine.data.rows import INPUT, Row, as_shown, as_text, nested
from avatar_engine.retrieval.knowledge.nodes import Node

PLAIN = "plain"
"""The name for no format: every column is only what it is called."""

_WORKED = re.compile(r"(?:^|\n)#### ([^\n]+)\Z")

_SMART_INPUT = re.compile(r"\s*### Task\s*\n(.*?)\n\s*### Reasoning Steps(.*)", re.S)


@dataclass
class TaskParts:
    """What rows bring to the whole task: passages to search, and built-in tools."""

    has_nodes: bool
    passages: dict[str, Node] = field(default_factory=dict)
    tools: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Format:
    """`has_signature` tells its rows from any others. `read` gives None for a row to leave out.

    One row is enough to tell the format, unless it `needs_most` because one could fit by chance.
    """

    has_signature: Callable[[Row], bool]
    read: Callable[[Row, TaskParts], Row | None] = lambda row, task_parts: row
    metric: str | None = None
    option_answers: AnswerStyle | None = None
    needs_most: bool = False


def recognised(rows: Sequence[Row]) -> list[str]:
    """The formats whose signature the rows have. Rows with no answer may lack it."""
    rows = [row for row in rows if row.values.get("answer") not in (None, "")] or rows
    return [
        name
        for name, form in FORMATS.items()
        if sum(map(form.has_signature, rows)) > (len(rows) / 2 if form.needs_most else 0)
    ]


def _is_alpaca(row: Row) -> bool:
    has_columns = "instruction" in row.extra and row.names.get("query") == "input"
    return has_columns and not _is_smart(row)


def _alpaca(row: Row, task_parts: TaskParts) -> Row:
    parts = (as_shown(row.extra.get("instruction")), as_shown(row.values.get("query")))
    return row.updated({"query": "\n\n".join(filter(None, parts))}, without=["instruction"])


def _is_arc(row: Row) -> bool:
    has_options = OPTIONS in row.values or _stem(row) is not None
    return has_options and "answerkey" in row.extra


def _stem(row: Row) -> Any:
    question = nested(row.values.get("query"))
    return (
        question if isinstance(question, dict) and {"stem", "choices"} <= question.keys() else None
    )


def _arc(row: Row, task_parts: TaskParts) -> Row:
    if question := _stem(row):
        row = row.updated({"query": question["stem"], OPTIONS: question["choices"]})
    answer = row.extra.get("answerkey", row.values.get("answer"))
    return row.updated({"answer": answer}, without=["answerkey"])


def _is_arxivqa(row: Row) -> bool:
    return OPTIONS in row.values and "image" in row.values and "rationale" in row.extra


def _arxivqa(row: Row, task_parts: TaskParts) -> Row:
    """Its lists of options can go on with stray headings and rationales."""
    options: list[str] = []
    for item in choices.options_of(row).written:
        match = choices.LABELLED.fullmatch(item)
        if match and match[1].upper() == ascii_uppercase[len(options)]:
            options.append(item)
    return row.updated({OPTIONS: options}) if len(options) > 1 else row


def _is_gsm8k(row: Row) -> bool:
    worked = _WORKED.search(row.text("answer"))
    return bool(worked and re.fullmatch(r"-?[\d,.]+", worked[1].strip()))


def _gsm8k(row: Row, task_parts: TaskParts) -> Row:
    worked = _WORKED.search(row.text("answer"))
    return row.updated({"answer": worked[1].replace(",", "")}) if worked else row


def _is_hotpotqa(row: Row) -> bool:
    return "supporting_facts" in row.extra and isinstance(
        nested(row.extra.get("context")), list | dict
    )


def _hotpotqa(row: Row, task_parts: TaskParts) -> Row:
    """Its rows carry their passages, which are pooled by title."""
    if task_parts.has_nodes or row.text("supporting_ids") or not _is_hotpotqa(row):
        return row
    try:
        for title, sentences in _pairs(row.extra["context"], "title", "sentences"):
            name, content = as_text(title), " ".join(map(as_text, sentences))
            task_parts.passages.setdefault(name, Node(name, name=name, text=content))
        facts = _pairs(row.extra["supporting_facts"] or [], "title", "sent_id")
        titles = [as_text(title) for title, _ in facts]
    except (TypeError, ValueError, KeyError):
        raise row.error(
            "context must be a list of [title, sentences], and supporting_facts one of "
            "[title, sentence number]."
        ) from None
    known = [title for title in titles if title in task_parts.passages]
    return row.updated({"supporting_ids": known}, without=["context", "supporting_facts"])


def _pairs(cell: Any, first: str, second: str) -> Any:
    value = nested(cell)
    return zip(value[first], value[second], strict=True) if isinstance(value, dict) else value


def _is_lettered(row: Row) -> bool:
    """Its answer is a column's letter or its words. Numbers under a, b and c may be anything."""
    names, answer = choices.letter_columns(row), as_shown(row.values.get("answer"))
    if len(names) < 3 or OPTIONS in row.values:
        return False
    if answer.strip("()[].").lower() in names:
        return True
    is_words = any(map(str.isalpha, answer))
    return is_words and answer in (as_shown(row.extra[name]) for name in names)


def with_lettered_options(row: Row) -> Row:
    if OPTIONS in row.values or len(names := choices.letter_columns(row)) < 2:
        return row
    return row.updated({OPTIONS: [as_shown(row.extra[name]) for name in names]}, without=names)


def _is_mmlu(row: Row) -> bool:
    columns = {*row.names.values(), *row.extra}
    is_index = row.text("answer") in ("0", "1", "2", "3")
    return is_index and columns == {"question", "subject", "choices", "answer"}


def _is_smart(row: Row) -> bool:
    """SMART's published files have an instruction, an input and an output."""
    return "instruction" in row.extra and _SMART_INPUT.fullmatch(row.text("query")) is not None


def _smart(row: Row, task_parts: TaskParts) -> Row | None:
    task_parts.tools += [
        t for t in _smart_tools(row, task_parts.has_nodes) if t not in task_parts.tools
    ]
    query, answer, meta = _smart_parts(row)
    values = {**row.values, "id": None, "query": query, "answer": answer}
    return Row(row.where, values, meta, row.names) if answer else None


def _smart_parts(row: Row) -> tuple[str, str | None, dict[str, Any]]:
    """The query, the final response and the `meta`. Training files cut a chain at each call, and
    only the last piece has a response."""
    if not (found := _SMART_INPUT.fullmatch(row.text("query"))):
        form = '"### Task", the query, then "### Reasoning Steps"'
        raise row.error(f"unlike the others, its input is not {form}.")
    links, final = chains.parse(chain := f"{found[2]}\n{row.text('answer')}".strip())
    meta = {name: value for name, value in row.extra.items() if name == chains.MISSING}
    return found[1].strip(), final, meta | ({chains.CHAIN: chain} if links else {})


def _smart_tools(row: Row, has_nodes: bool) -> Iterator[str]:
    """Those that its instruction offers. Search is of the knowledge base, if there is one."""
    instruction = as_text(row.extra.get("instruction"))
    for name, own in chains.TOOLS.items():
        if f"{name}(" in instruction:
            yield own[-1 if has_nodes else 0]


def _spans(row: Row) -> list[Any] | None:
    """SQuAD's answers, as a list of objects or as an object of lists."""
    answer = nested(row.values.get("answer"))
    spans = answer if isinstance(answer, list) else [answer]
    if all(isinstance(span, dict) and span.keys() == {"text", "answer_start"} for span in spans):
        texts = [span["text"] for span in spans]
        return [each for text in texts for each in (text if isinstance(text, list) else [text])]
    return None


def _is_squad(row: Row) -> bool:
    return _spans(row) is not None and row.values["answer"] != []


def _squad(row: Row, task_parts: TaskParts) -> Row:
    if "context" in row.extra and not task_parts.has_nodes:
        row = row.updated({INPUT + "context": row.extra["context"]}, without=["context"])
    return row if (spans := _spans(row)) is None else row.updated({"answer": spans})


def _value_and_aliases(row: Row) -> list[Any] | None:
    answer = nested(row.values.get("answer"))
    fields = {str(k).lower(): v for k, v in answer.items()} if isinstance(answer, dict) else {}
    if "value" in fields and isinstance(fields.get("aliases"), list):
        return [fields["value"], *fields["aliases"]]
    return None


def _triviaqa(row: Row, task_parts: TaskParts) -> Row:
    answers = _value_and_aliases(row)
    return row if answers is None else row.updated({"answer": answers})


FORMATS = {
    "alpaca": Format(_is_alpaca, _alpaca, needs_most=True),
    "arc": Format(_is_arc, _arc),
    "arxivqa": Format(_is_arxivqa, _arxivqa),
    "chat": Format(
        lambda row: chats.is_chat(row.values.get("query")), lambda row, _: chats.read_chat(row)
    ),
    "gsm8k": Format(_is_gsm8k, _gsm8k, metric="numeric", needs_most=True),
    "hotpotqa": Format(_is_hotpotqa, _hotpotqa),
    "lettered": Format(_is_lettered, lambda row, _: with_lettered_options(row), needs_most=True),
    "mmlu": Format(_is_mmlu, option_answers="from_0", needs_most=True),
    "smart": Format(_is_smart, _smart, metric=JUDGE),
    "squad": Format(_is_squad, _squad),
    "triviaqa": Format(lambda row: _value_and_aliases(row) is not None, _triviaqa),
}
