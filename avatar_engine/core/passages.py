"""Sentences of a prompt: splitting, replacing and adding them, and finding a prompt in a request.

A *placeholder*, such as `{date}`, stands for what an agent fills in before it sends the prompt.
"""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

PLACEHOLDER = re.compile(
    r"""\{\{.*?\}\}|\{%.*?%\}|\$?\{[^{}\s"':]*(?::[^{}"\n]*)?\}|\$[A-Za-z_]\w*|%\(\w+\)s"""
)
"""Those of `str.format`, Jinja, `string.Template` and `%`."""
VARIES = "{varies}"
"""The placeholder for a part of a command's prompt that differs between episodes."""

_BULLET = r"[ \t]*(?:[-*•]|\d{1,2}[.)])[ \t]+"
_LINE = re.compile(rf"^(?:{_BULLET})?(.*)$", re.M)
_SENTENCE_END = re.compile(
    r"""(?<!\b\w\.\w)(?<!\b[A-Z])[.!?]+["'”’)\]*`]*(?=\s+[^\sa-z])|[。！？]"""
)
_CLOSED = re.compile(r"""[.!?:;>|{}\]。！？]["'”’)*`]*$|^\s*(#|```)""")
_WRAPPED, _SURELY_WRAPPED = 30, 70  # characters of a line
_LEAST_FOUND = 0.6


class Span(NamedTuple):
    start: int
    end: int


def sentences(text: str) -> list[str]:
    """A line ends a sentence too, unless it was only wrapped. A bullet is no part of one."""
    return [text[start:end] for start, end in _sentence_spans(text)]


def occurs(passage: str, text: str) -> bool:
    """Whether the text has these words, however they are spaced."""
    return bool(passage.strip() and _pattern(passage).search(text))


def replaced(text: str, old: str, new: str) -> str:
    """With each `old` as `new`. Where `old` is whole sentences, it is left alone inside others.

    A deleted passage leaves no stray space, bullet or empty line.
    """
    spans, places = list(_sentence_spans(text)), list(_pattern(old).finditer(text))
    starts, ends = {span.start for span in spans}, {span.end for span in spans}
    whole = [found for found in places if found.start() in starts and found.end() in ends]
    for found in reversed(whole or places):
        before, after = text[: found.start()], text[found.end() :]
        text = before + new.strip() + after if new.strip() else _closed_up(before, after)
    return text


def appended(text: str, sentence: str) -> str:
    """With one more line at the end, in the list if the text ends in one."""
    body = text.rstrip()
    bullet = re.match(r"[ \t]*[-*•][ \t]+", body.rpartition("\n")[2])
    line = (bullet[0] if bullet else "") + sentence
    return f"{body}\n{line}{text[len(body) :]}" if body else line


class Found(NamedTuple):
    """Where each piece of a text is in a prompt, if it is there, and the share that is."""

    spans: tuple[Span | None, ...]
    share: float


@lru_cache(maxsize=256)
def find(text: str, prompt: str) -> Found | None:
    """The text in a prompt that an agent made of it. Either may lack parts of the other."""
    pieces = [text[start:end] for start, end in _piece_spans(text)]
    if (start := prompt.find(text.strip())) >= 0 and pieces:
        shift = start - (len(text) - len(text.lstrip()))
        return Found(tuple(Span(a + shift, b + shift) for a, b in _piece_spans(text)), 1.0)
    spans: list[Span | None] = []
    cursor = found = total = 0
    for piece in pieces:
        start = -1 if PLACEHOLDER.fullmatch(piece) else prompt.find(piece, cursor)
        may_differ = PLACEHOLDER.fullmatch(piece) or (start < 0 and re.search(r"\d", piece))
        total += 0 if may_differ else len(piece)  # a number may be a date, or a count
        spans.append(Span(start, start + len(piece)) if start >= 0 else None)
        if start >= 0:
            found += len(piece)
            # A word or a full stop may be found by chance, far from its place.
            cursor = start + len(piece) if " " in piece or start - cursor < 3 else cursor
    return Found(tuple(spans), found / total) if found and found >= _LEAST_FOUND * total else None


class Change(NamedTuple):
    """What is to stand in place of a span of a prompt."""

    span: Span
    text: str


def changes(original: str, edited: str, found: Found, prompt: str) -> Iterator[Change]:
    """What makes the same edit in a prompt in which the original was `found`.

    Whatever else the prompt holds is left alone, and so is a sentence that differs there.
    """
    if original.strip() in edited and edited.strip() in prompt:  # the agent has it already
        return
    if (start := prompt.find(original.strip())) >= 0 and not PLACEHOLDER.search(original):
        yield Change(Span(start, start + len(original.strip())), edited.strip())
        return
    spans, old = found.spans, _piece_spans(original)
    for first, last, written in _differences(original, edited):
        places = [span for span in spans[first:last] if span]
        if first == last:
            if occurs(written, original) or not occurs(written, prompt):
                yield _inserted(written, spans, first, len(prompt))
        elif len(places) == last - first:
            gap = original[old[first - 1].end if first else 0 : old[first].start]
            start = places[0].start - (len(gap) if prompt[: places[0].start].endswith(gap) else 0)
            between = prompt[places[0].start : places[-1].end].split()
            if between == original[old[first].start : old[last - 1].end].split():
                yield Change(Span(start, places[-1].end), written)
            else:  # the agent has put something among them
                yield Change(Span(start, places[0].end), written)
                yield from (Change(place, "") for place in places[1:])


def moves_what_varies(original: str, edited: str) -> bool:
    """Such an edit cannot be made in a prompt, where that part has no name to be found by."""
    pieces = _piece_spans(original)
    return any(
        VARIES in written or any(original[a:b] == VARIES for a, b in pieces[first:last])
        for first, last, written in _differences(original, edited)
    )


def with_changes(prompt: str, wanted: list[Change]) -> str:
    parts, cursor = list[str](), 0
    for (start, end), text in sorted(wanted):
        parts += [prompt[cursor:start], text]
        cursor = max(cursor, end)
    return "".join([*parts, prompt[cursor:]])


@lru_cache(maxsize=64)
def _differences(original: str, edited: str) -> list[tuple[int, int, str]]:
    """Ranges of the original's pieces, and what replaces each with the space before it."""
    old, new = _piece_spans(original), _piece_spans(edited)
    pieces = [original[a:b] for a, b in old], [edited[a:b] for a, b in new]
    found = []
    for kind, first, last, begin, end in SequenceMatcher(None, *pieces, False).get_opcodes():
        if kind != "equal":
            written = edited[new[begin - 1].end if begin else 0 : new[end - 1].end if end else 0]
            found.append((first, last, written if end > begin else ""))
    return found


def _inserted(written: str, spans: tuple[Span | None, ...], place: int, size: int) -> Change:
    """Beside the longer of its neighbours, which is the less likely to be found by chance."""
    before = spans[place - 1] if place else None
    after = spans[place] if place < len(spans) else None
    space = written[: len(written) - len(written.lstrip())] or "\n"
    if after and (before is None or after.end - after.start > before.end - before.start):
        return Change(Span(after.start, after.start), written.lstrip() + space)
    is_sure = before and (after or before.end - before.start > 3)
    at = before.end if before and is_sure else size
    return Change(Span(at, at), space + written.lstrip())


def _sentence_spans(text: str) -> Iterator[Span]:
    for start, end in _unwrapped_lines(text):
        ends = [start + found.end() for found in _SENTENCE_END.finditer(text[start:end])]
        yield from _between(text, [start, *ends, end])


def _unwrapped_lines(text: str) -> list[Span]:
    lines, previous = list[Span](), ""
    for line in _LINE.finditer(text):
        if line.start() == line.start(1) and _goes_on(previous, line[1].strip()):
            lines[-1] = Span(lines[-1].start, line.end())
        else:
            lines.append(Span(*line.span(1)))
        previous = line[1].strip()
    return lines


def _goes_on(line: str, following: str) -> bool:
    if not line or _CLOSED.search(line) or not re.match(r"""[\w"'“({$]""", following):
        return False
    if line.endswith(",") or (following[0].islower() and len(line) >= _WRAPPED):
        return True
    return len(line) >= _SURELY_WRAPPED and bool(re.search(r"[.!?](\s|$)", following))


@lru_cache(maxsize=256)
def _piece_spans(text: str) -> list[Span]:
    """Of the sentences, cut at each line's end and around each placeholder."""
    cut = re.compile(rf"{PLACEHOLDER.pattern}|\n")
    return [
        piece
        for start, end in _sentence_spans(text)
        for piece in _between(
            text,
            [start, *(n for found in cut.finditer(text, start, end) for n in found.span()), end],
        )
    ]


def _between(text: str, cuts: list[int]) -> Iterator[Span]:
    """What lies between the cuts, without the space around it."""
    for start, end in pairwise(cuts):
        if stripped := text[start:end].strip():
            start = text.index(stripped, start)
            yield Span(start, start + len(stripped))


def _pattern(passage: str) -> re.Pattern[str]:
    """It matches whole words only."""
    words = r"\s+".join(map(re.escape, passage.split()))
    opening = r"(?<![A-Za-z0-9])" if passage.lstrip()[:1].isalnum() else ""
    closing = r"(?![A-Za-z0-9])" if passage.rstrip()[-1:].isalnum() else ""
    return re.compile(opening + words + closing)


def _closed_up(before: str, after: str) -> str:
    head, newline, opening = before.rpartition("\n")
    ending, next_line, tail = after.partition("\n")
    if ending.strip():
        return before + after.lstrip(" \t")
    if not re.fullmatch(rf"{_BULLET}|\s*", opening):
        return before.rstrip(" \t") + after.lstrip(" \t")
    if not next_line:
        return head.rstrip()
    was_paragraph = (not head or head.endswith(("\n", "\r"))) and re.match(r"\r?\n", tail)
    return head + newline + (tail.partition("\n")[2] if was_paragraph else tail)
