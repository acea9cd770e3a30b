"""Probes: queries made from the knowledge base, which any retriever should get right.

They join the training queries, so that the weights suit them too. The gate checks others.
"""

import random
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import islice

import numpy as np

from avatar_engine.core import text
from avatar_engine.core.example import Example
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.signals import Match, Signal

NAMES, DESCRIPTIONS, PARTS, NEIGHBOURS = "names", "descriptions", "parts of names", "neighbours"
DESCRIBED = Signal(recipe=Match(method="described"), weight=10)
"""The rule that finds a node by its description, and leaves most other queries alone."""
_TRIES_EACH = 5
_MOST_ANSWERS = 10
_FEWEST_WORDS, _MOST_WORDS = 6, 24
_KEPT = 0.8
_FEW_QUERIES = 150  # more show enough wordings by themselves
_OF_A_NEIGHBOUR = (
    "{name}'s {type}s",
    "{type}s of {name}",
    "{type}s by {name}",
    "which {type} has {name}",
    "a {type} from {name}",
)
_SENTENCE_END = re.compile(r"(?<=[.!?;])\s+|\n")

Probe = tuple[str, Iterable[int]]
"""A query and its answers."""


def make_probes(
    kb: KnowledgeBase, train: Sequence[Example], count: int, seed: int
) -> dict[str, list[Example]]:
    """Up to `count` of each kind, but for a kind that the task's own queries contradict."""
    nodes, rng = kb.nodes, random.Random(seed)
    candidates = np.flatnonzero(np.isfinite(nodes.blank_scores))
    makers: dict[str, Callable[[KnowledgeBase, int, random.Random], Probe | None]] = {}
    if not _contradict(kb, train, kb.linker.called):
        makers |= {NAMES: _name, PARTS: _part_of_name} if kb.edge_count else {NAMES: _name}
    if not _contradict(kb, train, lambda query: _describes(kb, query)):
        makers[DESCRIPTIONS] = _description
    if kb.edge_count and len(nodes.type_names) > 1 and len(train) < _FEW_QUERIES:
        makers[NEIGHBOURS] = _by_a_neighbour
    found = {}
    for kind, make in makers.items():
        drawn = rng.sample(range(len(candidates)), min(len(candidates), _TRIES_EACH * count))
        made = filter(None, (make(kb, int(candidates[n]), rng) for n in drawn))
        examples = (
            Example(
                f"{kind} {n}", query, tuple(nodes.ids[a] for a in answers if nodes.is_candidate(a))
            )
            for n, (query, answers) in enumerate(made)
        )
        if kept := [
            *islice((e for e in examples if 0 < len(e.answer_ids) <= _MOST_ANSWERS), count)
        ]:
            found[kind] = kept
    return found


def _contradict(
    kb: KnowledgeBase, train: Sequence[Example], plain: Callable[[str], Sequence[int]]
) -> bool:
    """A task's queries may be titles, say, whose answers are their authors."""
    meant = (({kb.nodes.ids[node] for node in plain(e.text)}, e) for e in train[:500])
    return sum(1 if ids.isdisjoint(e.answer_ids) else -1 for ids, e in meant if ids) > 0


def _describes(kb: KnowledgeBase, query: str) -> Sequence[int]:
    is_long = len(text.terms(query)) >= _FEWEST_WORDS
    return kb.index().holding(query)[: _MOST_ANSWERS + 1].tolist() if is_long else []


def _name(kb: KnowledgeBase, node: int, rng: random.Random) -> Probe | None:
    if not text.terms(name := kb.nodes.names[node]):
        return None
    return rng.choice([name, name.lower()]), kb.linker.called(name)


def _part_of_name(kb: KnowledgeBase, node: int, rng: random.Random) -> Probe | None:
    """Without its commonest word, if that is at one end."""
    words, index = kb.nodes.names[node].split(), kb.index("name")
    if len(words) < 2 or (commonest := max(words, key=index.count)) not in (words[0], words[-1]):
        return None
    part = " ".join(word for word in words if word != commonest)
    return None if kb.linker.called(part) else (part, index.holding(part)[:100].tolist())


def _by_a_neighbour(kb: KnowledgeBase, node: int, rng: random.Random) -> Probe | None:
    """Such as "Voss's books": the nodes of a type that are next to a named one."""
    nodes, kind = kb.nodes, kb.nodes.types[node]
    others = [n for n in kb.graph.around(node)[1][:100].tolist() if nodes.types[n] != kind]
    if not others or not (name := nodes.names[neighbour := rng.choice(others)]):
        return None
    around = np.unique(kb.graph.around(neighbour)[1])
    query = rng.choice(_OF_A_NEIGHBOUR).format(name=name, type=nodes.type_names[kind])
    return query, around[nodes.types[around] == kind][:100].tolist()


def _description(kb: KnowledgeBase, node: int, rng: random.Random) -> Probe | None:
    """The start of its text, less its name and a few words, and with a word of another node."""
    nodes = kb.nodes
    content = nodes.texts[node].removeprefix(nodes.names[node])[:2000]
    sentences = (each.split()[:_MOST_WORDS] for each in _SENTENCE_END.split(content))
    words = next((w for w in sentences if len(text.terms(" ".join(w))) >= _FEWEST_WORDS), None)
    if words is None:
        return None
    words = [word for word in words if rng.random() < _KEPT]
    answers = kb.index().holding(" ".join(words))[:100].tolist()
    if others := nodes.texts[rng.randrange(len(nodes))].split()[:100]:
        words.insert(rng.randrange(len(words) + 1), rng.choice(others))
    return " ".join(words), answers
