"""A program's scores for a batch of queries, and the parts that each is made of.

1. Add up the node signals whose conditions hold, each times its weight (node_signals.py). Costly
   ones see only a shortlist (shortlist.py).
2. Follow routes from the entities, and add to the nodes at their ends (routes.py).
3. In a large knowledge base, score the pool of the best nodes again, exactly.
4. Sort the best nodes by the query's superlative (constraints.py).
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from scipy import sparse

from avatar_engine.core.data import Array
from avatar_engine.core.memo import by_identity
from avatar_engine.core.metrics import leading, top
from avatar_engine.core.trajectory import ScorePart
from avatar_engine.retrieval import signals as s
from avatar_engine.retrieval import wording
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.knowledge.sparse import product, row_indices
from avatar_engine.retrieval.parsing.query import ParsedQuery, conditions
from avatar_engine.retrieval.program.constraints import Sorting, sorting
from avatar_engine.retrieval.program.node_signals import NodeSignals
from avatar_engine.retrieval.program.routes import (
    NEGLIGIBLE_SCORE,
    Routes,
    RouteSignals,
    mass,
    opens_routes,
)

_NEGLIGIBLE = 0.005


class BatchScores:
    """A program's `scores`, with a row per query and a column per node, and their explanations.

    Only candidates' scores are finite. Where matches are approximate, the nodes that they and the
    other signals put first form the query's *pool* and are scored exactly. The others keep their
    approximate scores, and stay behind the pool.

    `ruled_out` has, by row, the nodes that may not be ranked, as positions or as a mask.
    """

    def __init__(
        self,
        kb: KnowledgeBase,
        program: s.Program,
        parsed_queries: list[ParsedQuery],
        values: NodeSignals,
        ruled_out: Mapping[int, Array] | None = None,
    ) -> None:
        self.parsed_queries, self._ruled_out = parsed_queries, ruled_out
        self._kb, self._program, self._values = kb, program, values
        self._described = _described(program)
        self.scores = np.tile(kb.nodes.blank_scores, (len(parsed_queries), 1))
        for row, nodes in (ruled_out or {}).items():
            self.scores[row, nodes] = -np.inf
        self._applied = conditions(program, parsed_queries) * s.weights(program).astype(np.float32)
        self._recipes: dict[s.NodeRecipe, list[int]] = {}
        for column, signal in enumerate(program):
            if isinstance(signal.recipe, s.NodeRecipe) and self._applied[:, column].any():
                self._recipes.setdefault(signal.recipe, []).append(column)
        values.prefetch(self._recipes)
        approximate: dict[s.Match, Array] = {}
        for recipe, columns in self._recipes.items():
            weights = self._applied[:, columns].sum(axis=1)
            if values.is_approximate(recipe):
                approximate[recipe] = weights
            else:
                matrix = values(recipe)
                for row in np.flatnonzero(weights).tolist():
                    _add(self.scores[row], weights[row], matrix, row)
        self.usage, self.unscored = values.usage, values.unscored
        self._routes: Routes | None = None
        if any(map(opens_routes, program)):
            self._add_routes(RouteSignals(kb, parsed_queries))
        self._pools: dict[int, tuple[Array, dict[s.Match, Array]]] = {}
        for row in range(len(parsed_queries)):
            if applying := {match: each[row] for match, each in approximate.items() if each[row]}:
                self._add_matches(row, applying)
        self._sortings: dict[int, tuple[int, Sorting]] = {}
        for column, signal in enumerate(program):
            if isinstance(signal.recipe, s.Superlative):
                self._sort(column)

    def without(self, signal: s.Signal) -> "BatchScores":
        """The same queries under the rest of the program, with the values that are at hand."""
        program = tuple(other for other in self._program if other != signal)
        return BatchScores(self._kb, program, self.parsed_queries, self._values, self._ruled_out)

    def best(self, row: int, k: int) -> list[int]:
        """The positions of a query's top `k` candidates, best first."""
        scores = self.scores[row]
        is_pooled = row in self._pools and row not in self._sortings
        if is_pooled and k <= len(pool := self._pools[row][0]):
            return pool[top(scores[pool], k)].tolist()
        best = top(scores, k)
        return best[np.isfinite(scores[best])].tolist()

    def unlimited(self, row: int) -> Array:
        """A query's scores as they would be without its limits."""
        scores = self.scores[row].copy()
        if columns := self._recipes.get(limits := s.Limits()):
            _add(scores, -self._applied[row, columns].sum(), self._values(limits), row)
        return scores

    def why(self, row: int, node: int) -> tuple[ScorePart, ...]:
        """The parts of a node's score, largest first."""
        steps = self._route_steps(row, node)
        for recipe, columns in self._recipes.items():
            value = self._value(recipe, row, node) if self._applied[row, columns].any() else 0
            for column in columns:
                if abs(part := float(self._applied[row, column] * value)) > _NEGLIGIBLE:
                    text, tool, arguments, rule = self._described[column]
                    seen = f"{value:.3f} for {self._kb.nodes.ids[node]}"
                    steps.append(ScorePart(text, tool, arguments, seen, part, (rule,)))
        steps += self._sorting_steps(row, node)
        return tuple(sorted(steps, key=lambda step: -abs(step.contribution)))

    def _sorting_steps(self, row: int, node: int) -> list[ScorePart]:
        if row not in self._sortings:
            return []
        column, (order, nodes, lifts) = self._sortings[row]
        _, tool, arguments, rule = self._described[column]
        first = f"{'highest' if order.high else 'lowest'} {wording.measure(order.measure)}"
        reason = f"Of the {len(nodes):,} best matches, put the {first} first"
        value = f"{self._kb.measures.values(order.measure)[node]:g}"
        own = lifts[nodes == node].tolist()
        return [ScorePart(reason, tool, arguments, value, lift, (rule,)) for lift in own]

    def _sort(self, column: int) -> None:
        for row, parsed in enumerate(self.parsed_queries):
            within, scores = float(self._applied[row, column]), self.scores[row]
            if within > 0 and (found := sorting(self._kb, parsed, scores, within)):
                scores[found.nodes] += found.lifts
                self._sortings[row] = column, found

    def _value(self, recipe: s.NodeRecipe, row: int, node: int) -> float:
        if self._values.is_approximate(recipe):
            pool, exact = self._pools.get(row, (np.empty(0), {}))
            if recipe in exact and node in pool:
                return float(exact[recipe][pool.searchsorted(node)])
            return float(self._values.exact(recipe, row, np.array([node]))[0])
        matrix = self._values(recipe)
        if isinstance(matrix, np.ndarray):
            return float(matrix[row, node])
        own = slice(matrix.indptr[row], matrix.indptr[row + 1])
        return float(matrix.data[own][matrix.indices[own] == node].sum())

    def _add_matches(self, row: int, weights: dict[s.Match, Any]) -> None:
        """Choose a query's pool by its approximate matches, and give the pool exact scores."""
        assert self._values.first_stage is not None
        scores = self.scores[row]
        approximate = {match: self._values(match) for match in weights}
        touched = np.concatenate([_entries(matrix, row) for matrix in approximate.values()])
        before = scores[touched]
        for match, weight in weights.items():
            _add(scores, weight, approximate[match], row)
        pool = leading(scores, self._values.first_stage.pool).astype(np.int32)
        if not len(pool := pool[np.isfinite(scores[pool])]):
            return
        lowest, after = scores[pool].min(), scores[touched]
        exact = {match: self._values.exact(match, row, pool) for match in weights}
        scores[touched] = before  # for a moment: it is much quicker than a copy of all the scores
        final = sum((weights[match] * values for match, values in exact.items()), scores[pool])
        scores[touched] = after
        if (overlap := lowest - final.min()) > 0:
            scores -= overlap + _NEGLIGIBLE
        scores[pool] = final
        self._pools[row] = pool, exact

    def _add_routes(self, signals: RouteSignals) -> None:
        routes, ends = signals.walk(self._program)
        scores, *self._bearing = signals.scores(routes, self._program)
        kept = np.flatnonzero(scores > NEGLIGIBLE_SCORE)
        self._kept = kept = kept[np.argsort(routes.query[kept], kind="stable")]
        self._routes, self._ends, self._mass = routes[kept], ends[kept], mass(scores[kept])
        mentions, first, group = np.unique(
            self._routes.mention, return_index=True, return_inverse=True
        )
        shape = (len(mentions), len(group))
        masses = sparse.csr_array((self._mass, (group, np.arange(len(group)))), shape)
        reached = product(masses, self._ends)
        rows = self._routes.query[first][row_indices(reached)]
        cells = rows * self.scores.shape[1] + reached.indices
        np.add.at(self.scores.reshape(-1), cells, np.log1p(reached.data).astype(np.float32))

    def _route_steps(self, row: int, node: int) -> list[ScorePart]:
        """For each named entity, the best of its routes to the node."""
        if (routes := self._routes) is None:
            return []
        nodes = self._kb.nodes
        first, last = self._ends.indptr[routes.query.searchsorted([row, row + 1])]
        entries = first + np.flatnonzero(self._ends.indices[first:last] == node)
        arriving = self._ends.indptr.searchsorted(entries, "right") - 1
        steps = []
        for mention in dict.fromkeys(routes.mention[arriving].tolist()):
            own = arriving[routes.mention[arriving] == mention]
            if (part := float(np.log1p(self._mass[own].sum()))) <= _NEGLIGIBLE:
                continue
            best = own[self._mass[own].argmax()]
            hops = [self._kb.graph.hops[label] for label in routes.labels[best] if label >= 0]
            columns = np.unique(self._bearing[1][self._bearing[0] == self._kept[best]])
            start, others = int(routes.start[best]), routes.size[best] - 1
            steps.append(
                ScorePart(
                    reason=f"From {nodes.label(start)}, follow {wording.route(hops)}",
                    tool="follow_path",
                    arguments={"start": nodes.ids[start], "hops": [vars(hop) for hop in hops]},
                    value=f"{nodes.ids[node]} and {others} more",
                    contribution=part,
                    rules=tuple(self._described[c][3] for c in columns),
                )
            )
        return steps


def _add(scores: Array, weight: Any, matrix: Array | sparse.csr_array, row: int) -> None:
    if isinstance(matrix, np.ndarray):
        scores += weight * matrix[row]
    else:
        own = slice(matrix.indptr[row], matrix.indptr[row + 1])
        scores[matrix.indices[own]] += weight * matrix.data[own]


def _entries(matrix: sparse.csr_array, line: int) -> Array:
    return matrix.indices[matrix.indptr[line] : matrix.indptr[line + 1]]


@by_identity
def _described(program: s.Program) -> list[tuple[str, str, dict[str, Any], str]]:
    return [*map(_describe, program)]


@lru_cache(maxsize=4096)
def _describe(signal: s.Signal) -> tuple[str, str, dict[str, Any], str]:
    arguments = signal.recipe.model_dump(
        mode="json", exclude={"tool", "source"} if isinstance(signal.recipe, s.Code) else {"tool"}
    )
    return wording.rule(signal), signal.recipe.tool, arguments, signal.id
