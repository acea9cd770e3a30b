"""A program's scores for a batch of queries, and the steps that say why a node got its own."""

from functools import lru_cache
from typing import Any

import numpy as np
from scipy import sparse

from avatar_engine.core.data import Array
from avatar_engine.core.metrics import leading, top
from avatar_engine.core.trajectory import Step
from avatar_engine.retrieval import signals as s
from avatar_engine.retrieval import wording
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.knowledge.sparse import product, rows_of
from avatar_engine.retrieval.program.node_signals import NodeSignals
from avatar_engine.retrieval.program.reading import Reading, conditions
from avatar_engine.retrieval.program.routes import BASE_SCORE, Routes, RouteSignals, mass, opens

_NEGLIGIBLE = 0.005


class Scored:
    """`scores` has a row per query and a column per node. Only candidates' are finite.

    Where matches are rough, the nodes that they and the other signals put first form the query's
    *pool* and are scored exactly. The others keep their rough scores, and stay behind the pool.
    """

    def __init__(
        self, kb: KnowledgeBase, program: s.Program, readings: list[Reading], values: NodeSignals
    ) -> None:
        self._kb, self._program, self._values = kb, program, values
        self._described = [_describe(signal) for signal in program]
        self.scores = np.tile(kb.nodes.blank_scores, (len(readings), 1))
        self._applied = conditions(program, readings) * s.weights(program).astype(np.float32)
        self._recipes: dict[s.NodeRecipe, list[int]] = {}
        for column, signal in enumerate(program):
            if isinstance(signal.recipe, s.NodeRecipe) and self._applied[:, column].any():
                self._recipes.setdefault(signal.recipe, []).append(column)
        values.expect(self._recipes)
        rough: dict[s.Match, Array] = {}
        for recipe, columns in self._recipes.items():
            weights = self._applied[:, columns].sum(axis=1)
            if values.is_rough(recipe):
                rough[recipe] = weights
            else:
                matrix = values(recipe)
                for row in np.flatnonzero(weights).tolist():
                    _add(self.scores[row], weights[row], matrix, row)
        self.usage, self.unscored = values.usage, values.unscored
        self._routes: Routes | None = None
        if any(map(opens, program)):
            self._add_routes(RouteSignals(kb, readings))
        self._pools: dict[int, tuple[Array, dict[s.Match, Array]]] = {}
        for row in range(len(readings)):
            if applying := {match: each[row] for match, each in rough.items() if each[row]}:
                self._add_matches(row, applying)

    def best(self, row: int, k: int) -> list[int]:
        scores = self.scores[row]
        if row in self._pools and k <= len(pool := self._pools[row][0]):
            return pool[top(scores[pool], k)].tolist()
        best = top(scores, k)
        return best[np.isfinite(scores[best])].tolist()

    def why(self, row: int, node: int) -> tuple[Step, ...]:
        """The parts of a node's score, largest first."""
        steps = self._route_steps(row, node)
        for recipe, columns in self._recipes.items():
            value = self._value(recipe, row, node) if self._applied[row, columns].any() else 0
            for column in columns:
                if abs(part := float(self._applied[row, column] * value)) > _NEGLIGIBLE:
                    text, tool, arguments, rule = self._described[column]
                    seen = f"{value:.3f} for {self._kb.nodes.ids[node]}"
                    steps.append(Step(text, tool, arguments, seen, part, (rule,)))
        return tuple(sorted(steps, key=lambda step: -abs(step.contribution or 0)))

    def _value(self, recipe: s.NodeRecipe, row: int, node: int) -> float:
        if self._values.is_rough(recipe):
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
        assert self._values.leaders is not None
        scores = self.scores[row]
        rough = {match: self._values(match) for match in weights}
        touched = np.concatenate([_entries(matrix, row) for matrix in rough.values()])
        before = scores[touched]
        for match, weight in weights.items():
            _add(scores, weight, rough[match], row)
        pool = leading(scores, self._values.leaders.pool).astype(np.int32)
        pool = pool[np.isfinite(scores[pool])]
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
        features, is_open = signals.features(routes, self._program)
        kept = np.flatnonzero(is_open)
        kept = kept[np.argsort(routes.query[kept], kind="stable")]
        self._routes, self._ends, self._features = routes[kept], ends[kept], features.tocsr()[kept]
        self._mass = mass(BASE_SCORE + self._features @ s.weights(self._program))
        mentions, first, group = np.unique(
            self._routes.mention, return_index=True, return_inverse=True
        )
        shape = (len(mentions), len(group))
        masses = sparse.csr_array((self._mass, (group, np.arange(len(group)))), shape)
        reached = product(masses, self._ends)
        rows = self._routes.query[first][rows_of(reached)]
        cells = rows * self.scores.shape[1] + reached.indices
        np.add.at(self.scores.reshape(-1), cells, np.log1p(reached.data).astype(np.float32))

    def _route_steps(self, row: int, node: int) -> list[Step]:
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
            start, others = int(routes.start[best]), routes.size[best] - 1
            steps.append(
                Step(
                    thought=f"From {nodes.label(start)}, follow {wording.route(hops)}",
                    tool="follow_path",
                    arguments={"start": nodes.ids[start], "hops": [vars(hop) for hop in hops]},
                    observation=f"{nodes.ids[node]} and {others} more",
                    contribution=part,
                    rules=tuple(self._described[c][3] for c in _entries(self._features, best)),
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


@lru_cache(maxsize=4096)
def _describe(signal: s.Signal) -> tuple[str, str, dict[str, Any], str]:
    arguments = signal.recipe.model_dump(
        mode="json", exclude={"tool", "source"} if isinstance(signal.recipe, s.Code) else {"tool"}
    )
    return wording.rule(signal), signal.recipe.tool, arguments, signal.id
