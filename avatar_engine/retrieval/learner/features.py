"""The recipes that the learner may add to a program, with paths mined from the misses."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from heapq import nlargest
from itertools import islice
from statistics import fmean

import numpy as np

from avatar_engine.core.example import Example
from avatar_engine.retrieval import signals as s
from avatar_engine.retrieval.components import Answered
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.parsing.parser import Parser
from avatar_engine.retrieval.program.priors import is_closed_set

MAX_PATHS = 24
MAX_SPREADS = 6
_MINED_MISSES = 200
_SAMPLED_STARTS, _WIDEST_PATH = 5, 1000
_MAX_TYPES = 24
_MAX_FIELDS = 12
_NAMES_WITH_CODES = 0.05


@dataclass(frozen=True)
class FeatureSet:
    """The recipes to choose from: for `nodes`, the `openers` of routes, and routes' `traits`.

    Cues and `Via` recipes are not listed: any word and hop on the routes can make one.
    """

    nodes: tuple[s.NodeRecipe, ...]
    openers: tuple[s.Path | s.Walk, ...]
    traits: tuple[s.Trait, ...]


def build_features(
    kb: KnowledgeBase,
    examples: Sequence[Example],
    paths: Iterable[s.Path],
    spreads: Iterable[tuple[s.Hop, ...]],
    answered: Sequence[Answered],
) -> FeatureSet:
    """Every recipe that suits this knowledge base, with the given paths and spreads."""
    has_edges = len(kb.graph) > 0
    nodes: list[s.NodeRecipe] = [*_matches(kb), s.Named()] if kb.nodes.has_text else []
    nodes += _image_recipes(kb, examples, bool(answered))
    nodes += [s.Amount(field=field) for field in _fullest(kb, kb.measures.fields)]
    if len(kb.nodes.type_names) > 1:
        answers = (kb.nodes.position(i) for example in examples for i in example.answer_ids[:1])
        common = Counter(kb.nodes.type_names[kb.nodes.types[node]] for node in answers)
        nodes += [s.OfType(), s.AnswerType()]
        nodes += [s.OfType(type=name) for name, _ in common.most_common(_MAX_TYPES)]
    nodes += [s.Spread(source=source, hops=hops) for hops in spreads for source in _SOURCES]
    if answered:
        nodes += [s.Prior(of="classifier"), *([s.Prior(of="degree")] if has_edges else ())]
    if answered and not (kb.vectors and is_closed_set(answered)):  # these shut out new nodes
        nodes += [s.Prior(of=of) for of in ("past_answers", "similar_words", "similar_meaning")]
    walks = [s.Walk(length=length) for length in range(1, s.MAX_HOPS + 1)]
    return FeatureSet(
        nodes=tuple(recipe for recipe in nodes if _available(kb, recipe)),
        openers=(*walks, *paths) if has_edges else (),
        traits=tuple(t for t in _TRAITS if has_edges and _available(kb, t)),
    )


def mine_paths(parser: Parser, misses: Sequence[Example]) -> list[s.Path]:
    """The paths that most often lead from a named entity to the answer that was missed."""
    kb, misses = parser.kb, misses[:_MINED_MISSES]
    votes: dict[tuple[int, tuple[int, ...]], float] = defaultdict(float)
    starts: dict[tuple[int, tuple[int, ...]], list[int]] = defaultdict(list)
    for example, parsed in zip(misses, parser([e.text for e in misses]), strict=True):
        for mention in parsed.mentions:
            for start, strength in zip(mention.nodes[:2], mention.strengths, strict=False):
                for labels, vote in _votes(kb, start, example, s.MAX_HOPS):
                    votes[path := (int(kb.nodes.types[start]), labels)] += vote * strength
                    starts[path].append(start)
    best = nlargest(2 * MAX_PATHS, votes, key=votes.__getitem__)
    telling = (path for path in best if not _reaches_most(kb, starts[path], path[1]))
    return [path_recipe(kb, *path) for path in islice(telling, MAX_PATHS)]


def _reaches_most(kb: KnowledgeBase, starts: Sequence[int], labels: Sequence[int]) -> bool:
    """A long path through hubs leads to the answer, and to nearly everything else."""
    ends = kb.graph.sets(starts[:_SAMPLED_STARTS])
    for label in labels:
        ends = kb.graph.follow(ends, label, max_edges=_WIDEST_PATH * 10)
    return len(labels) > 1 and np.median(np.diff(ends.indptr)) > _WIDEST_PATH


def mine_spreads(kb: KnowledgeBase, misses: Sequence[Example]) -> list[tuple[s.Hop, ...]]:
    """The hops that most often lead from a good text match to the answer that was missed."""
    votes = Counter[tuple[int, ...]]()
    for example in misses[: _MINED_MISSES // 2] if len(kb.graph) else ():
        for start in kb.index().top_k(example.text, 3)[0].tolist():
            votes.update(dict(_votes(kb, start, example, 2)))
    return [tuple(kb.graph.hops[x] for x in labels) for labels, _ in votes.most_common(MAX_SPREADS)]


def path_recipe(kb: KnowledgeBase, kind: int, labels: Iterable[int]) -> s.Path:
    types = kb.nodes.type_names
    hops = tuple(kb.graph.hops[label] for label in labels)
    return s.Path(start=types[kind] if len(types) > 1 else None, hops=hops)


def _available(kb: KnowledgeBase, recipe: s.Recipe) -> bool:
    """Whether a recipe has its vectors. A large base's names and passages take hours to embed."""
    if isinstance(recipe, s.Spread):
        return _available(kb, recipe.source)
    if not s.needs_vectors(recipe):
        return True
    costly = isinstance(recipe, s.Match) and (recipe.method, recipe.field) != ("vector", s.WHOLE)
    return kb.vectors is not None and not (costly and kb.nodes.is_large)


def _votes(
    kb: KnowledgeBase, start: int, example: Example, hops: int
) -> list[tuple[tuple[int, ...], float]]:
    """One vote, shared among the paths to the answer; a longer one is likelier to be chance."""
    ends = [kb.nodes.position(node) for node in example.answer_ids[:3]]
    found = sorted(labels for labels in kb.graph.paths(start, ends) if len(labels) <= hops)
    shares = np.array([4.0 ** -len(labels) for labels in found])
    return list(zip(found, (shares / shares.sum()).tolist(), strict=True))


def _fullest(kb: KnowledgeBase, fields: Iterable[str]) -> list[str]:
    """The fields that the most nodes fill in."""
    return nlargest(_MAX_FIELDS, fields, key=lambda name: kb.nodes.fields[name].filled)


def _image_recipes(
    kb: KnowledgeBase, examples: Sequence[Example], has_bank: bool
) -> list[s.NodeRecipe]:
    """A large base's texts take hours to embed, so they are left to the text encoder."""
    nodes, found = kb.nodes, list[s.NodeRecipe]()
    has_text = nodes.has_text and not nodes.is_large
    if nodes.has_images and any(example.text for example in examples):
        found += [s.ImageMatch(query="text"), s.ImageMatch(query="text", node="regions")]
        found += [s.ImageMatch(query="phrases"), s.ImageMatch(query="phrases", node="regions")]
        if has_bank:
            found.append(s.Distinct(among="queries"))
        if has_text:
            found += [s.ImageMatch(query="text", node="text"), s.Distinct(among="texts")]
    if any(example.image for example in examples):
        if nodes.has_images:
            found += [s.ImageMatch(query="image"), s.ImageMatch(query="image", node="regions")]
        if has_text:
            found.append(s.ImageMatch(query="image", node="text"))
    return found


def _matches(kb: KnowledgeBase) -> list[s.Match]:
    matches = [s.Match(method=m) for m in ("bm25", "phrase", "tokens", "vector", "chunks")]
    if any(kb.nodes.names):
        matches += [s.Match(method=m, part="rest") for m in ("bm25", "tokens", "vector", "chunks")]
        matches += [s.Match(method=m, field="name") for m in ("bm25", "covered", "exact", "vector")]
        matches += [s.Match(method=m, field="name", part="rest") for m in ("bm25", "vector")]
    matches.append(s.Match(method="described"))
    if kb.edge_count:
        matches.append(s.Match(method="vector", field=s.NEIGHBOURS))
    sample = kb.nodes.names[:: len(kb.nodes) // 1000 + 1]
    if not kb.nodes.is_large:
        matches.append(s.Match(method="letters", field="name" if any(sample) else s.WHOLE))
        matches.append(s.Match(method="codes"))
    elif fmean(any(map(str.isdecimal, name)) for name in sample) > _NAMES_WITH_CODES:
        matches += [s.Match(method=m, field="name") for m in ("letters", "codes")]
    if any(kb.nodes.texts) and kb.nodes.fields:
        matches.append(s.Match(method="bm25", field="text"))
    for field in _fullest(kb, kb.nodes.fields):
        matches += [s.Match(method=m, field=field) for m in ("bm25", "exact")]
    return matches


_SOURCES = (
    s.Match(method="bm25"),
    s.Match(method="bm25", part="rest"),
    s.Match(method="bm25", field="name"),
    s.Match(method="vector", part="rest"),
    s.Match(method="vector", field="name", part="rest"),
)
_TRAITS = (
    *(s.Trait(of=of) for of in ("size", "link", "guess", "fragment", "inverse", "name_words")),
    *(s.Trait(of=of) for of in ("foreign_cue", "later_cue", "distant_cue")),
    *(
        s.Trait(of=of, backwards=way)
        for of in ("name_cue", "ending_cue", "meaning_cue")
        for way in (False, True)
    ),
)
