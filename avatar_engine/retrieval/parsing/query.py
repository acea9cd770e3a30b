"""A parsed query, the words around the entities that it names, and its conditions."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, pairwise
from math import log1p
from typing import NamedTuple

import numpy as np
from scipy import sparse

from avatar_engine.core import text
from avatar_engine.core.data import Array
from avatar_engine.core.memo import text_bytes
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.knowledge.linking import Mention
from avatar_engine.retrieval.parsing.limits import Limit
from avatar_engine.retrieval.parsing.superlatives import Order
from avatar_engine.retrieval.signals import Condition, Program

_EARLY_WORDS = 4
MAX_PARSED_CHARS = 20_000  # characters in which names and conditions are looked for
_CUE_WINDOW = 20
_PART_BYTES = 100

Fact = tuple[str, str]


class ContextWord(NamedTuple):
    """A word or phrase near a mention, with the features of its place.

    `foreign` is the strength of any other mention that is nearer to it, `later` is 1 if it follows
    the mention, and `distant` is the log of its distance.
    """

    text: str
    foreign: float
    later: float
    distant: float


@dataclass(frozen=True, slots=True)
class ParsedQuery:
    """What a program knows of a query before it scores any node.

    `query` is what was `typed`, with its `corrections` and without its `limits`. `rest` also lacks
    the names of its `mentions`, and `cues` has the words around each mention. `facts` maps each
    condition that holds to its value as the query spelled it.

    The query is nothing but a name of the nodes in `alone`, or else a description of one of the
    `closest`. `orders` are the ways to sort that it may ask for, and `negated` the phrases that it
    rules out. From its `wording`, a classifier gives the chances of the `answer_types`. It
    `is_foreign` if neither the nodes nor the training queries have any of its words. `image` is the
    source of the one that came with it. If it has negations, `affirmed` is the rest of it.
    """

    typed: str
    query: str
    affirmed: str | None
    rest: str
    mentions: tuple[Mention, ...]
    cues: tuple[tuple[ContextWord, ...], ...]
    facts: dict[Fact, str]
    corrections: tuple[tuple[str, str], ...]
    alone: tuple[int, ...]
    closest: dict[int, float]
    limits: tuple[Limit, ...]
    orders: tuple[Order, ...]
    negated: tuple[str, ...]
    wording: tuple[str, ...]
    is_foreign: bool
    answer_types: dict[str, float]
    image: str | None = None
    image_key: str = ""

    @property
    def identity(self) -> str:
        """By this a training query is known again."""
        return self.typed + self.image_key

    def size(self) -> int:
        """About how many bytes it holds."""
        texts = [
            self.typed,
            self.query,
            self.affirmed or "",
            self.rest,
            *self.negated,
            *self.wording,
        ]
        texts += [*self.facts.values(), *(stem for _, stem in self.facts)]
        parts = len(self.facts) + 2 * len(self.mentions) + 2 * sum(map(len, self.cues))
        parts += len(self.answer_types) + 2 * len(self.corrections)
        return text_bytes(texts) + _PART_BYTES * parts


def conditions(program: Program, parsed_queries: list[ParsedQuery]) -> Array:
    """For each query and signal, 1 where the signal applies."""
    holds = np.ones((len(parsed_queries), len(program)), np.float32)
    if needed := {n: signal.when.fact for n, signal in enumerate(program) if signal.when}:
        rows = [[fact in parsed.facts for fact in needed.values()] for parsed in parsed_queries]
        holds[:, list(needed)] = np.reshape(rows, (len(rows), len(needed)))
    return holds


def condition_matrix(parsed_queries: list[ParsedQuery]) -> tuple[list[Condition], sparse.csr_array]:
    """Every condition that holds for some query, and a matrix of which holds for which."""
    spelled: dict[Fact, str] = {}
    for parsed in parsed_queries:
        for key, value in parsed.facts.items():
            spelled.setdefault(key, value)
    columns = {key: column for column, key in enumerate(spelled)}
    indices = [columns[key] for parsed in parsed_queries for key in parsed.facts]
    starts = np.cumsum([0, *(len(parsed.facts) for parsed in parsed_queries)])
    matrix = sparse.csr_array(
        (np.ones(len(indices)), indices, starts), (len(parsed_queries), len(columns))
    )
    found = [Condition.model_construct(test=test, value=v) for (test, _), v in spelled.items()]
    return found, matrix


def context_words(
    kb: KnowledgeBase, words: list[str], mention: Mention, mentions: list[Mention]
) -> tuple[ContextWord, ...]:
    """The words after a name, then those before it, nearest first.

    That is the order in which relations apply: "the job of the son of Ada's friend" reads
    friend, son, job.
    """
    after = islice(_phrase_spans(kb, words, mention.end, len(words)), _CUE_WINDOW)
    before = list(_phrase_spans(kb, words, 0, mention.start))[::-1]
    others = [
        (m.start, m.end, m.strength) for m in mentions if m is not mention and not m.closeness
    ]
    found = []
    for start, end in (*after, *before[:_CUE_WINDOW]):
        own, foreign = max(mention.start - end, start - mention.end), 0.0
        for first, last, strength in others:
            if strength > foreign and 0 <= max(first - end, start - last) < own:
                foreign = strength
        found.append(
            ContextWord(" ".join(words[start:end]), foreign, start > mention.start, log1p(own))
        )
    return tuple(found)


def _phrase_spans(
    kb: KnowledgeBase, words: list[str], start: int, stop: int
) -> Iterator[tuple[int, int]]:
    """Spans of single words, except that a run from a relation's name stays together."""
    while start < stop:
        end = start + 1
        if words[start] and words[start] not in text.STOP_WORDS:
            run, phrases = end, kb.graph.phrases
            while run < stop and tuple(map(text.stem, words[start : run + 1])) in phrases:
                run += 1
                end = end if words[run - 1] in text.STOP_WORDS else run
            yield start, end
        start = end


def facts_of(kb: KnowledgeBase, words: list[str], mentions: list[Mention]) -> dict[Fact, str]:
    facts: dict[Fact, str] = {}
    content = [word for word in words if word and word not in text.STOP_WORDS]
    for word in content:
        facts["says", text.stem(word)] = word
    for first, second in pairwise(words):
        if first and second and not {first, second} <= text.STOP_WORDS:
            facts["says", f"{text.stem(first)} {text.stem(second)}"] = f"{first} {second}"
    for word in content[:_EARLY_WORDS]:
        facts["opens", text.stem(word)] = word
    for mention in mentions:
        for node in mention.nodes[: 1 if mention.closeness else None]:
            kind = kb.nodes.type_names[kb.nodes.types[node]]
            facts["names", kind] = kind
    return facts
