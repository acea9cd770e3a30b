"""The sentences of a long text that bear on a task, in their order."""

import re
from collections import Counter
from math import log
from typing import NamedTuple

from avatar_engine.core import text

GAP = "…"

_SENTENCE_END = re.compile(r"(?<=[^\sA-Z][.!?])\s+(?=[^\sa-z])|(?<=[。！？])")
_LONGEST = 400
_LINE_SHARE = 0.3  # a sentence often says "she" or "it" of what its paragraph names


class _Unit(NamedTuple):
    """`needs` is the unit without which it cannot be read: its line's first, or a table's head.

    One that `goes_on` is a later piece of a long sentence.
    """

    line: int
    text: str
    needs: int | None
    goes_on: bool


def selected(whole: str, about: str, characters: int) -> str:
    """Sentences count by the rare words that they share with `about`, and then by coming early."""
    units = _units(whole, min(_LONGEST, max(20, 2 * characters // 3)))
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


def _units(whole: str, longest: int) -> list[_Unit]:
    units: list[_Unit] = []
    head: int | None = None
    for number, line in enumerate(whole.splitlines()):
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
            parts += ["\n" if opens else " ", unit.text if number in kept else GAP]
    return "".join(parts[1:])
