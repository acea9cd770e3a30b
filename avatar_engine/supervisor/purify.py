"""Making an observation shorter with no model."""

import ast
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from html.parser import HTMLParser
from itertools import groupby, takewhile
from math import log
from typing import Any, NamedTuple

from avatar_engine.core import text
from avatar_engine.core.messages import CUT
from avatar_engine.core.patterns import unlabelled
from avatar_engine.core.trajectory import Step
from avatar_engine.supervisor.triggers import StepContext, Thresholds, same_call

_COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_BLOB = re.compile(r";base64,[A-Za-z0-9+/=]{200,}")
_LEAST_REPEAT = 120
_OPENING = 40

_UNCLEAR = re.compile(r'[{}\[\]|"\x00-\x1f\x85\u2028\u2029]|[,:](?:\s|$)|^\s|\s$|^$')
_ODD_ESCAPE = re.compile(r"\\[^\\'nrtxuU]")  # Python would warn of it
_LITERAL = re.compile(r"-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?|true|false|null")

_CLOSING = re.compile(r"</(?:p|div|span|a|li|td|h[1-6]|body|html|script|style)\s*>", re.I)
_LEAST_TAGS = 3
_UNSEEN = {"script", "style", "svg", "template", "noscript"}
_BLOCKS = {"p", "div", "br", "hr", "li", "tr", "dt", "dd", "pre", "title", "table", "ul", "ol"}
_BLOCKS |= {"section", "article", "header", "footer", "nav", "blockquote", "option", "caption"}
_BLOCKS |= {f"h{level}" for level in range(1, 7)}
_MARKS = {"td": " | ", "th": " | ", "sup": "^", "button": " ", "label": " "}

_GAP = "…"
_SENTENCE_END = re.compile(r"(?<=[^\sA-Z][.!?])\s+(?=[^\sa-z])|(?<=[。！？])")
_LONGEST = 400
_LINE_SHARE = 0.3  # a sentence often says "she" or "it" of what its paragraph names


def purified(
    thresholds: Thresholds, context: StepContext, step: Step, observation: str, read_only: bool
) -> str:
    """Asked for again, it is only tidied; and after that, left as it is."""
    if (again := asked_again(context, step)) > 1:
        return observation
    shorter, lossy = tidied(context, observation)
    if 0 < thresholds.keep < len(shorter) and not again:
        about = " ".join([context.task, step.thought, *map(str, step.arguments.values())])
        shorter, lossy = relevant_sentences(shorter, about, thresholds.keep), True
    return marked_as_cut(shorter, read_only) if lossy else shorter


def tidied(context: StepContext, observation: str) -> tuple[str, bool]:
    """Without markup and repeats, and whether that may have lost something."""
    for number, past in enumerate(context.steps, 1):
        if unlabelled(past.given) == observation and not past.cut:
            return f"[Supervisor: the same result as call {number}.]", False
    if compact := compact_json(observation):
        return compact, False
    plain = _BLOB.sub(";base64,…", html_text(observation) if is_html(observation) else observation)
    lines = (
        (line[:1] in ("{", "[") and compact_json(line)) or line.rstrip()
        for line in plain.split("\n")
    )
    return "\n".join(_unrepeated([*lines], context.steps)), plain != observation


def asked_again(context: StepContext, step: Step) -> int:
    """How often in a row this call's result was cut."""
    earlier = (past for past in reversed(context.steps) if same_call(past, step))
    return len([*takewhile(lambda past: past.cut, earlier)])


def marked_as_cut(text: str, read_only: bool) -> str:
    """A call that may have effects, such as a payment, would have them again if it was repeated."""
    if read_only:
        return f"{text}\n{CUT} Repeat the call for more.]"
    return f"{text}\n{CUT}]"


def _unrepeated(lines: Sequence[str], steps: Sequence[Step]) -> list[str]:
    """A long line that the agent has seen is known by its opening. A run of lines is counted."""
    seen = {line for step in steps for line in step.observation.split("\n")}
    kept: list[str] = []
    for line, run in groupby(_COLOURS.sub("", line) for line in lines):
        count = len([*run]) if line else 1
        known = len(line) >= _LEAST_REPEAT and line in seen
        shown = f"{line[:_OPENING]}{_GAP} [as before]" if known else line
        kept += [f"{shown} [{count} times]"] if count > 2 else [shown] * count
        seen.add(line)
    return kept


# JSON in fewer tokens, with every key and value kept: no needless quotes, and tables.


class _Number(str):
    """As it was written."""


def compact_json(text: str) -> str | None:
    """None unless the text is an object or a list, in JSON or as Python prints them."""
    if (text := text.strip())[:1] + text[-1:] not in ("{}", "[]"):
        return None
    try:
        return _written(_parsed(text))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


def _parsed(text: str) -> Any:
    numbers: dict[str, Any] = dict.fromkeys(("parse_int", "parse_float", "parse_constant"), _Number)
    try:
        return json.loads(text, object_pairs_hook=_distinct, **numbers)
    except json.JSONDecodeError:
        value = None if _ODD_ESCAPE.search(text) else ast.literal_eval(text)
        if "".join(repr(value).split()) != "".join(text.split()):
            raise  # NumPy prints ['a' 'b'], which Python would read as one string
        return json.loads(json.dumps(value), object_pairs_hook=_distinct, **numbers)


def _distinct(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a key is given twice")
    return found


def _written(value: Any, tables: bool = True) -> str:
    if isinstance(value, dict | list) and tables and (table := _table(value)):
        return table
    if isinstance(value, dict):
        parts = (f"{_written(key)}: {_written(item, tables)}" for key, item in value.items())
        return f"{{{', '.join(parts)}}}"
    if isinstance(value, list):
        return f"[{', '.join(_written(item, tables) for item in value)}]"
    if isinstance(value, _Number):
        return value
    bare = isinstance(value, str) and not (_UNCLEAR.search(value) or _LITERAL.fullmatch(value))
    return value if bare else json.dumps(value, ensure_ascii=False)


def _table(value: Sequence[Any] | Mapping[str, Any]) -> str | None:
    """Records that mostly share their keys. Those of a list of lists are numbered by list."""
    named: list[tuple[str, Any]]
    title, named = "", [("", item) for item in value]
    if isinstance(value, Mapping):
        title, named = "(key)", [(_written(key), item) for key, item in value.items()]
    elif all(isinstance(group, list) and group for group in value):
        title, named = "(list)", [(str(n), x) for n, group in enumerate(value, 1) for x in group]
    if len(named) < 2 or not all(isinstance(item, dict) and item for _, item in named):
        return None
    rows = [dict(_flat(item)) for _, item in named]
    columns = list(dict.fromkeys(column for row in rows for column in row))
    if 3 * sum(map(len, rows)) < 2 * len(rows) * len(columns):
        return None
    lines = [[title, *(".".join(map(_written, column)) for column in columns)]]
    for (name, _), row in zip(named, rows, strict=True):
        lines.append([name, *(_written(row[c], False) if c in row else "" for c in columns)])
    return "\n".join(["[", *("|".join(line[not title :]) for line in lines), "]"])


def _flat(record: Mapping[str, Any]) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in record.items():
        if isinstance(value, dict) and value:
            yield from (((key, *path), item) for path, item in _flat(value))
        else:
            yield (key,), value


# The text of a web page, without what only styles it.


def is_html(text: str) -> bool:
    return "</" in text and len(_CLOSING.findall(text)) >= _LEAST_TAGS


def html_text(html: str) -> str:
    """Links keep their addresses, pictures their descriptions, and tables their rows."""
    page = _PageParser()
    with suppress(AssertionError):  # the parser's answer to some broken declarations
        end = html.rfind(">") + 1  # on tags that never close, the parser takes quadratic time
        page.feed(html[:end])
        page.close()
        page.handle_data(html[end:])
        lines = (line.rstrip().removeprefix(" | ") for line in "".join(page.parts).splitlines())
        return "\n".join(filter(None, lines))
    return html


class _PageParser(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.parts, self._link = ["\n"], ""
        self._unseen = self._verbatim = 0

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._unseen += tag in _UNSEEN
        self._verbatim += tag == "pre"
        given = dict(attrs)
        if self._unseen:
            return
        if mark := "\n" if tag in _BLOCKS else _MARKS.get(tag):
            self.parts.append(mark)
        if tag == "a":
            self._link = given.get("href") or ""
        elif shown := given.get({"img": "alt", "input": "value"}.get(tag, "")):
            self.handle_data(f" {shown} ")

    def handle_endtag(self, tag: str) -> None:
        self._unseen -= tag in _UNSEEN and self._unseen > 0
        self._verbatim -= tag == "pre" and self._verbatim > 0
        if tag in _BLOCKS:
            self.parts.append("\n")
        elif tag == "a":
            link, self._link = self._link, ""
            if link and not link.startswith(("#", "javascript:", "data:")):
                self.handle_data(f" ({link})")

    def handle_data(self, data: str) -> None:
        if not self._verbatim:
            data = re.sub(r"\s+", " ", data)
            data = data.lstrip() if self.parts[-1][-1].isspace() else data
        if data and not self._unseen:
            self.parts.append(data)


# The sentences of a long text that bear on a task, in their order.


class _Unit(NamedTuple):
    """`needs` is the unit without which it cannot be read: its line's first, or a table's head.

    One that `goes_on` is a later piece of a long sentence.
    """

    line: int
    text: str
    needs: int | None
    goes_on: bool


def relevant_sentences(observation: str, about: str, characters: int) -> str:
    """Sentences count by the rare words that they share with `about`, and then by coming early."""
    units = _units(observation, min(_LONGEST, max(20, 2 * characters // 3)))
    asked = set(text.terms(about))
    found = [asked.intersection(text.terms(unit.text)) for unit in units]
    counts = Counter(term for terms in found for term in terms)
    in_line: dict[int, set[str]] = {}
    for unit, terms in zip(units, found, strict=True):
        in_line.setdefault(unit.line, set()).update(terms)

    def worth(terms: set[str]) -> float:
        return sum(log(1 + len(units) / counts[term]) for term in sorted(terms))

    lines = {line: _LINE_SHARE * worth(terms) for line, terms in in_line.items()}
    kept, left = set[int](), characters
    for best in sorted(range(len(units)), key=lambda n: -worth(found[n]) - lines[units[n].line]):
        if units[best].goes_on and not found[best] and best - 1 not in kept:
            continue
        wanted, at = {best}, best
        while (needed := units[at].needs) is not None:
            wanted.add(at := needed)
        wanted -= kept
        if (size := sum(len(units[n].text) + 3 for n in wanted)) <= left:
            kept, left = kept | wanted, left - size
    return _joined(units, kept)


def _units(observation: str, longest: int) -> list[_Unit]:
    units: list[_Unit] = []
    head: int | None = None
    for number, line in enumerate(observation.splitlines()):
        first, is_row = len(units), "|" in line
        for sentence in [line] if is_row else filter(str.strip, _SENTENCE_END.split(line)):
            for place, piece in enumerate(text.chunks(sentence, longest, 0)):
                needs = first if len(units) > first else head if is_row else None
                units.append(_Unit(number, piece.lstrip() if place else piece, needs, place > 0))
        head = None if not is_row else first if head is None else head
    return units


def _joined(units: list[_Unit], kept: set[int]) -> str:
    parts: list[str] = []
    for number, unit in enumerate(units):
        if number in kept or not number or number - 1 in kept:
            opens = not number or unit.line != units[number - 1].line
            parts += ["\n" if opens else " ", unit.text if number in kept else _GAP]
    return "".join(parts[1:])
