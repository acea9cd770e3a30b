"""Queries: the one definition of "the same query", independent units, and the longest allowed."""

import re
import unicodedata
from collections.abc import Sequence
from sys import getsizeof

import numpy as np

from avatar_engine.core import text
from avatar_engine.core.data import Array
from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.core.memo import MB, memoized

QUERY_CHARACTERS = 1_000_000


_NUMBER_OR_WORD = re.compile(rf"(?:(?<![\w.])\.)?\d+(?:[.,:]\d+)*|{text.WORD.pattern}|!=|\S")
_JOINING = re.compile(r"(?<=[^\W\d]{2})[-‐–]|[-‐–](?=[^\W\d]{2})")
_PUNCTUATION = frozenset(".,;:?!¿¡。、،؟।\"'`‘’“”«»—\u200b\ufeff")


def same_query(query: str) -> str:
    """Equal for texts that differ only in case, accents, spacing or a sentence's punctuation.

    Symbols count, so 2 + 3 and 2 - 3 are different queries.
    """
    plain = _JOINING.sub(" ", unicodedata.normalize("NFKC", query))
    kept = (part for part in _NUMBER_OR_WORD.findall(plain) if part not in _PUNCTUATION)
    return " ".join(map(text.fold, kept)) or query.strip()


_remembered = memoized(same_query, 16 * MB, getsizeof)


def query_key(example: Example) -> str:
    """Two examples with the same key ask the same thing."""
    return _remembered(example.text) + example.scenario + example.image_key


def as_typed(example: Example) -> str:
    """Its text without case or spacing. Hashes of this order a task's rows, and are in old runs."""
    return " ".join(example.text.casefold().split()) + example.image_key


def units(examples: Sequence[Example]) -> Array:
    """A number from 0 for each example. Repeats of a query share one, as do rows of a group."""
    leaders = list(range(len(examples)))

    def leader(n: int) -> int:
        while leaders[n] != n:
            leaders[n] = leaders[leaders[n]]
            n = leaders[n]
        return n

    first: dict[tuple[str, str], int] = {}
    for n, example in enumerate(examples):
        links = [("query", query_key(example))]
        if example.group is not None:
            links.append(("group", example.group))
        for link in links:
            earlier, later = sorted((leader(first.setdefault(link, n)), leader(n)))
            leaders[later] = earlier
    return np.unique([leader(n) for n in range(len(examples))], return_inverse=True)[1]


def check_length(example: Example, where: str = "") -> None:
    if (size := len(example.text)) > QUERY_CHARACTERS:
        raise InputError(
            f"{where}this query has {size:,} characters, and the most is {QUERY_CHARACTERS:,}. "
            "Shorten it, or put long documents among the nodes."
        )
