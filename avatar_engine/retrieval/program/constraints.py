"""Holding nodes to a query's limits, negations and superlatives."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from avatar_engine.core import text
from avatar_engine.core.data import Array
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.parsing.query import ParsedQuery
from avatar_engine.retrieval.parsing.superlatives import Order
from avatar_engine.retrieval.signals import WHOLE

_MOST_READ = 2000
_DENIAL = re.compile(
    r"\b(?:no|not|non|without|free of)[ -](\w+(?:[ -]\w+){0,2})"
    r"|\b(\w+)(?:[ -]free|: (?:no|false|none))\b",
    re.IGNORECASE,
)


def breaches(kb: KnowledgeBase, parsed_queries: Sequence[ParsedQuery]) -> Array | sparse.csr_array:
    """For each query and node, minus the number of limits that the node breaks."""
    shape = (len(parsed_queries), len(kb.nodes))
    if not any(parsed.limits for parsed in parsed_queries):
        return sparse.csr_array(shape, dtype=np.float32)
    values = np.zeros(shape, np.float32)
    for row, parsed in zip(values, parsed_queries, strict=True):
        for limit in parsed.limits:
            row -= limit.breaches(kb.measures, kb.nodes.types)
    return values


def negated(kb: KnowledgeBase, parsed: ParsedQuery) -> Array:
    """The nodes that a query rules out. Of a guess, only the closest node counts."""
    found, documents = [np.empty(0, int)], kb.nodes.column(WHOLE)
    for mention in (each for each in parsed.mentions if each.is_negated):
        for node in mention.nodes[: 1 if mention.closeness else None]:
            found += [np.array([node]), *([kb.graph.around(node)[1]] if kb.edge_count else [])]
    for phrase in parsed.negated:
        holders, terms = kb.index().holding(phrase), set(text.terms(phrase))
        if len(holders) <= _MOST_READ:  # one that says "no sugar" holds the word, but not the thing
            holders = holders[[not _denies(documents[node], terms) for node in holders.tolist()]]
        found.append(holders)
    return np.concatenate(found)


def _denies(document: str, terms: set[str]) -> bool:
    denied = (text.terms(match[1] or match[2]) for match in _DENIAL.finditer(document))
    return not all(map(terms.isdisjoint, denied))


class Sorting(NamedTuple):
    """What to add to the scores of some `nodes`, to put them first and in the `order`."""

    order: Order
    nodes: Array
    lifts: Array


def sorting(kb: KnowledgeBase, parsed: ParsedQuery, scores: Array, within: float) -> Sorting | None:
    """By the first order that suits a node whose score is `within` reach of the best."""
    if not parsed.orders or not np.isfinite(peak := scores.max()):
        return None
    near, types = np.flatnonzero(scores >= peak - within), kb.nodes.types
    for order in parsed.orders:
        if not len(sortable := near[np.isfinite(signed_values(kb, order, near))]):
            continue
        best = sortable[scores[sortable].argmax()]
        nodes = np.flatnonzero((scores >= scores[best] - within) & (types == types[best]))
        values = signed_values(kb, order, nodes)
        nodes, values = nodes[np.isfinite(values)], values[np.isfinite(values)]
        step = within / (1 + np.unique(-values, return_inverse=True)[1])
        tie_break = (scores[nodes] - peak) * step**2 / (8 * within**2)  # less than the next step
        return Sorting(order, nodes, (peak + step + tie_break - scores[nodes]).astype(np.float32))
    return None


def signed_values(kb: KnowledgeBase, order: Order, nodes: Array) -> Array:
    """Higher for a node that comes earlier, and NaN for one that is not sorted."""
    values = kb.measures.values(order.measure)[nodes] * (1 if order.high else -1)
    return np.where(kb.nodes.of_type(order.type)[nodes], values, np.nan) if order.type else values
