"""Splitting text into words, the same way for nodes, names and queries."""

import re
import threading
import unicodedata
from collections.abc import Sequence
from itertools import pairwise

import Stemmer

from avatar_engine.core.memo import per_word

# Scripts written without spaces give a word per character; the phrase index pairs them up. So does
# Korean, whose particles are joined to its words.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff"
_UNSPACED += "\uac00-\ud7a3\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003134f"
_MARKS = "\u0300-\u036f\u0591-\u05bd\u064b-\u065f\u0900-\u0963\u0966-\u0dff"
WORD = re.compile(f"[{_UNSPACED}]|(?:[^\\W_{_UNSPACED}]+|[{_MARKS}]+)+")
_ACCENTS = re.compile("[\u0300-\u036f]")
_STROKES = str.maketrans(dict(zip("łøđħıæœ", [*"lodhi", "ae", "oe"], strict=True)))

# Lucene's English stop words, and what is left of a possessive.
STOP_WORDS = frozenset(
    WORD.findall(
        "a an and are as at be but by for if in into is it no not of on or such that the their "
        "then there these they this to was will with s"
    )
)

_stemmer = Stemmer.Stemmer("english", 0)  # without its own cache
_stemmer_lock = threading.Lock()


@per_word
def fold(word: str) -> str:
    """Drop case and accents."""
    if word.isascii():
        return word.lower()
    bare = _ACCENTS.sub("", unicodedata.normalize("NFKD", word))
    return unicodedata.normalize("NFC", bare).casefold().translate(_STROKES)


@per_word
def stem(word: str) -> str:
    with _stemmer_lock:
        return str(_stemmer.stemWord(fold(word)))


def words(text: str) -> list[str]:
    return [fold(word) for word in WORD.findall(text)]


def spaced(text: str) -> str:
    """With spaces around each character that counts as a word."""
    return text if text.isascii() else re.sub(f"[{_UNSPACED}]", r" \g<0> ", text)


def stems(text: str) -> list[str]:
    return [stem(word) for word in WORD.findall(text)]


def key(text: str) -> str:
    """Equal for phrases that differ only in case, accents, punctuation and inflection."""
    return " ".join(stems(text))


def terms(text: str) -> list[str]:
    """The stems that are worth indexing."""
    return [stem(word) for word in WORD.findall(text) if fold(word) not in STOP_WORDS]


def pairs(tokens: Sequence[str]) -> list[str]:
    return [f"{first} {second}" for first, second in pairwise(tokens)]


def spoken(identifier: str) -> str:
    """`place_of_birth`, `placeOfBirth` and `/place/of/birth` all read "place of birth"."""
    return " ".join(words(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", identifier)))


def chunks(text: str, size: int = 256, overlap: int = 51) -> list[str]:
    """Overlapping pieces of at most `size` characters, cut at spaces where there are any."""
    pieces, start = [], 0
    while len(text) - start > size:
        space = text.rfind(" ", start + size // 2, start + size + 1)
        end = space if space >= 0 else start + size
        pieces.append(text[start:end])
        start = text.find(" ", end - overlap, end) + 1 or end - overlap
    return [*pieces, text[start:]]
