"""What holds for English at large. What a word means in one task is learned: see `Lexicon`."""

import re
from typing import NamedTuple

from bm25s.stopwords import STOPWORDS_EN_PLUS

from avatar_engine.core import text


def _words(listed: str) -> frozenset[str]:
    return frozenset(listed.split())


LOOKUP_WORDS = _words(
    "a about an are define definition describe details do does explain find for i info information "
    "is look me mean meaning means of on please s search show tell the up was what whats who"
)
"""These may stand around a name in a query that asks for nothing but that entity."""
FUNCTION_WORDS = frozenset(STOPWORDS_EN_PLUS) | text.STOP_WORDS | LOOKUP_WORDS
JOINS = _words("and but or nor with without except has have had also both")
"""These stand between two things that a query speaks of."""
FILLERS = FUNCTION_WORDS - _words("can down few more no not off out over t too under up very")
"""These are not the first or last word of a description, as "out" is of "passing out"."""
AROUND_PLAIN = LOOKUP_WORDS | _words("am be been being have he her his it m my our she you your")
"""These may stand around a description, in a query that asks for what it describes."""
WORD_FOR = re.compile(
    r"\W*(?:what(?:['’]?s| is) )?(?:(?:an?|the) )?(?:\w+ )?(?:term|word|name) for\b"
    r"|\W*what(?:['’]?s| is| do you call) it (?:called )?when\b",
    re.IGNORECASE,
)
NEGATIONS = _words("no not never neither nor without except excluding t")
CLAUSE_STARTS = _words("and but that which who whose where when while")

_ARTICLES = _words("a an the")
_MAX_PHRASES, _MAX_WORDS_READ = 8, 64

NUMBER_WORDS = {
    word: number
    for number, word in enumerate(
        "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
    )
}
MULTIPLES = {"hundred": 1e2, "thousand": 1e3, "k": 1e3, "million": 1e6, "billion": 1e9, "bn": 1e9}


class Scale(NamedTuple):
    """Adjectives for the two ends of a scale, and the nouns that name it.

    It runs the other way for its `opposites`: the oldest has the most age, but the lowest year.
    """

    high: str
    low: str
    nouns: str = ""
    opposites: str = ""
    unit_kind: str | None = None


AMOUNT = Scale("more great much many maximum max", "less few minimum min")
SIZE = Scale("big large huge", "small tiny little", "size area capacity volume")
HEIGHT = Scale("high tall", "low", "height elevation altitude")
VAGUE = (AMOUNT, SIZE, HEIGHT)
"""These can be said of any number, as in "the highest price"."""
PRICE = Scale(
    "expensive costly pricey dear",
    "cheap affordable inexpensive",
    "price cost fee fare rent",
    "",
    "money",
)
AGE = Scale(
    "old early", "new young recent late", "age", "year date released published founded built"
)
QUALITY = Scale("good top", "bad", "rating score stars", "rank")
SCALES = (
    *VAGUE,
    PRICE,
    AGE,
    QUALITY,
    Scale("long", "short", "length duration runtime time pages distance height"),
    Scale("heavy", "light", "weight mass", "", "mass"),
    Scale("fast quick", "slow", "speed", "time duration latency", "speed"),
    Scale("far distant", "near close", "distance"),
    Scale("wide broad", "narrow", "width"),
    Scale("deep", "shallow", "depth"),
    Scale("thick", "thin slim", "thickness"),
    Scale("dense", "sparse", "density"),
    Scale("hot warm", "cold cool", "temperature"),
    Scale("strong powerful", "weak", "power strength", "", "power"),
    Scale("popular", "obscure", "popularity votes reviews sales downloads views"),
)
NOUNS_OF_UNITS = {
    "money": PRICE.nouns,
    "mass": "weight mass",
    "length": "length distance height elevation width depth size",
    "time": "duration runtime time age",
}


class Adjective(NamedTuple):
    scale: Scale
    high: bool


ADJECTIVES = {
    word: Adjective(scale, high)
    for scale in SCALES
    for high, words in ((True, scale.high), (False, scale.low))
    for word in words.split()
}
_IRREGULAR = {"most": "more", "least": "less", "best": "good", "better": "good", "worst": "bad"}
_IRREGULAR |= {"worse": "bad", "further": "far", "furthest": "far", "farther": "far"}
_IRREGULAR |= {"farthest": "far", "more": "more", "less": "less"}
_SUPERLATIVES = _words("most least best worst furthest farthest maximum minimum top")


def comparative(word: str) -> Adjective | None:
    return _graded(word, "er")


def superlative(word: str) -> Adjective | None:
    if word in _SUPERLATIVES:
        return ADJECTIVES[_IRREGULAR.get(word, word)]
    return _graded(word, "est") if word.endswith("est") else None


def _graded(word: str, ending: str) -> Adjective | None:
    root = word.removesuffix(ending)
    roots = [root, f"{root}e", root[:-1], f"{root[:-1]}y", f"{root[:-1]}ey"] if root != word else []
    return next(filter(None, map(ADJECTIVES.get, [_IRREGULAR.get(word, ""), *roots])), None)


def phrases(sentence: str) -> list[str]:
    """Its runs of content words, each with its article. One with none is its own phrase."""
    runs: list[list[str]] = [[]]
    for word in re.findall(r"\w[\w'-]*|[,;.]", sentence.lower())[:_MAX_WORDS_READ]:
        if word in FUNCTION_WORDS or word in ",;.":
            runs.append([word] if word in _ARTICLES else [])
        else:
            runs[-1].append(word)
    found = dict.fromkeys(" ".join(run) for run in runs if not _ARTICLES.issuperset(run))
    return list(found)[:_MAX_PHRASES] or [sentence]
