"""What is in a tool call and in its result: the values that went in, and what came out."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from avatar_engine.core import matching, patterns, text
from avatar_engine.core.example import Example
from avatar_engine.core.trajectory import Step

Arguments = Mapping[str, Any]

CASES: dict[str, Callable[[str], str]] = {
    "in lower case": str.lower,
    "with capital initials": str.title,
    "in upper case": str.upper,
}
NAME = re.compile(r"[^\W\d]\w+")

_QUOTED = re.compile(r"""(?<!\w)(['"])(?P<value>[^'"]+)\1(?!\w)""")
_PLAIN = re.compile(r"[^\s=()*]+(?: [^\s=()*]+){0,3}")
_STRUCTURE = re.compile(r"""(['"])\w+\1:|[][{}()<>"|=;]|\B'|'\B|,(?!\d{3}\b)""")
_DECIMAL = re.compile(r"-?\d+\.\d+")
_NOTHING = frozenset(["no", "not", "none", "null", "nothing", "empty", "0"])
_BARE, _SHORT = 2, 8  # words
_BESIDE_THE_ANSWER = 3  # values of a result for each one of the answer, in a row with others


def is_empty(step: Step) -> bool:
    """Whether the result only says that nothing was found, as [], 0 and "no rows" do."""
    result = patterns.unlabelled(step.given)
    words = text.words(result)
    is_bare = not words or bool(re.fullmatch(r'\W*(\w+"\s*:\s*(\[\]|\{\}|null|0)\W*)+', result))
    has_figure = any(word.isdigit() and word.strip("0") for word in words if word.isascii())
    says_so = not _NOTHING.isdisjoint(words[:1] if "0" in words else words)
    says_so = says_so and not (has_figure and (len(words) <= _BARE or result.startswith("{")))
    is_number = (number := matching.only_number(result)) is not None and bool(number.value)
    return not step.error and (is_bare or (says_so and len(words) <= _SHORT and not is_number))


def is_fruitless(step: Step) -> bool:
    return bool(step.error) or is_empty(step)


def answer_share(example: Example, step: Step) -> float:
    """How much of the result is the right answer: 1 if it is nothing else.

    It is 0 if a part of the answer is missing, or is among so much else that it may be luck.
    """
    given = tokens(patterns.unlabelled(step.given))
    for wanted in () if is_fruitless(step) else map(tokens, example.answers):
        shown = rounded(given, wanted)
        if wanted and wanted <= shown and len(shown) <= _BESIDE_THE_ANSWER * len(wanted) + _SHORT:
            return len(wanted) / len(shown)
    return 0.0


def tokens(written: str) -> set[str]:
    """Its words and numbers, without the marks and keys of JSON, tables and lists. 5.0 is 5."""
    words = matching.words(_STRUCTURE.sub(" ", written))
    return {word.removesuffix(".0") for word in words if re.search(r"\w", word)}


def rounded(shown: set[str], wanted: set[str]) -> set[str]:
    """With each figure that rounds to a wanted decimal in that decimal's place."""
    decimals = [each for each in wanted - shown if _DECIMAL.fullmatch(each)]

    def as_wanted(word: str) -> str:
        places = ((each, len(each.partition(".")[2])) for each in decimals)
        near = (each for each, count in places if f"{float(word):.{count}f}" == each)
        return next(near, word) if _DECIMAL.fullmatch(word) else word

    return set(map(as_wanted, shown)) if decimals else shown


def values(argument: Any) -> list[str]:
    """What it has in quotes, if it is written in some language such as a filter. Else itself,
    if it is a few plain words."""
    if not isinstance(argument, str):
        return []
    quoted = [found["value"] for found in _QUOTED.finditer(argument)]
    return quoted or ([argument] if _PLAIN.fullmatch(argument) else [])


def with_values(argument: str, change: Callable[[str], str]) -> str:
    """With each of its `values` changed."""
    if not _QUOTED.search(argument):
        return change(argument) if _PLAIN.fullmatch(argument) else argument
    return _QUOTED.sub(lambda found: f"{found[1]}{change(found['value'])}{found[1]}", argument)


def names(argument: str) -> Iterator[re.Match[str]]:
    """Its words outside quotes."""
    return NAME.finditer(_QUOTED.sub(lambda found: " " * len(found[0]), argument))


def described_names(argument: str, description: str) -> list[re.Match[str]]:
    described = set(NAME.findall(description))
    return [found for found in names(argument) if found[0] in described]


def named_values(argument: str, description: str) -> Iterator[tuple[str, str]]:
    """Each value in quotes, with the last of the description's names that comes before it."""
    used = described_names(argument, description)
    for quoted in _QUOTED.finditer(argument):
        if before := [found[0] for found in used if found.end() <= quoted.start()]:
            yield before[-1], quoted["value"]


def related_names(argument: str, description: str, without: str = "") -> list[str]:
    """The names in the part of the description that the argument draws on most, if on any."""
    parts = [NAME.findall(part) for part in re.split(r"[;\n]|\.\s|:\s", description)]
    used = {found[0] for found in names(argument)} - {without}
    counts = Counter(name for part in parts for name in used.intersection(part))
    best = max(parts, key=lambda part: sum(1 / counts[name] for name in sorted(used & {*part})))
    return list(dict.fromkeys(best)) if counts and not _QUOTED.fullmatch(argument) else []


def texts_in(arguments: Arguments) -> dict[str, str]:
    return {name: value for name, value in arguments.items() if isinstance(value, str)}
