"""Running a program: scores for every node, and the steps that say why the winner won."""

import time
from collections.abc import Generator, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
from scipy import sparse

from avatar_engine.actors.program.node_signals import NodeSignals, Priors
from avatar_engine.actors.program.reading import Reading, conditions, read
from avatar_engine.actors.program.routes import BASE_SCORE, Routes, RouteSignals, mass, opens
from avatar_engine.actors.program.shortlisted import Job, Shortlisted
from avatar_engine.core import signals as s
from avatar_engine.core import wording
from avatar_engine.core.data import Array
from avatar_engine.core.example import Example
from avatar_engine.core.metrics import ranks_of, top
from avatar_engine.core.policy import Policy
from avatar_engine.core.trajectory import RANKED, Step, Trajectory
from avatar_engine.core.usage import Usage
from avatar_engine.knowledge.base import KnowledgeBase
from avatar_engine.knowledge.graph import rows_of
from avatar_engine.models.roster import Roster

_CELLS_PER_BATCH = 3_000_000
_QUERIES_PER_BATCH = 64  # their routes can end in thousands of nodes each
_NEGLIGIBLE = 0.005
_REMEMBERED = 20_000


class ProgramActor:
    def __init__(
        self, kb: KnowledgeBase, roster: Roster | None = None, reranker: str | None = None
    ) -> None:
        self.kb, self.shortlisted = kb, Shortlisted(kb, roster or Roster({}), reranker)
        self.read = lru_cache(maxsize=_REMEMBERED)(lambda query: read(kb, query))
        self._priors = Priors(kb, ())
        self._listed_by: tuple[s.Program, int] | None = None
        self._listed: dict[str, tuple[str, ...]] = {}

    def __call__(
        self, policy: Policy, examples: Sequence[Example], k: int = RANKED
    ) -> Generator[Trajectory, None, None]:
        """A trajectory per example. Its answer ids serve only to note their ranks afterwards."""
        nodes = self.kb.nodes
        for batch in self.batches(len(examples)):
            started = time.perf_counter()
            scored = self.score(policy, [examples[n].text for n in batch])
            seconds = (time.perf_counter() - started) / len(batch)
            for row, example in enumerate(examples[n] for n in batch):
                scores = scored.scores[row]
                best = top(scores, k).tolist()
                yield Trajectory(
                    query=example.text,
                    ids=tuple(nodes.ids[position] for position in best),
                    answer=nodes.label(best[0]),
                    steps=scored.why(row, best[0]),
                    seconds=seconds,
                    ranks=ranks_of(scores, [nodes.position(i) for i in example.answer_ids]),
                    usage=scored.usage[row],
                )

    def warm(self, policy: Policy, query: str) -> None:
        """Build or load every index that the policy can need, whatever its conditions."""
        values = self.node_signals(policy, [self.read(query)])
        signals = (*policy.program, *policy.shortlist)
        for recipe in dict.fromkeys(signal.recipe for signal in signals):
            if isinstance(recipe, s.NodeRecipe) and not isinstance(recipe, s.Costly):
                values(recipe)
        free = tuple(x for x in policy.program if not isinstance(x.recipe, s.Costly))
        self.score(policy.but(program=free), [query])

    def score(self, policy: Policy, queries: Sequence[str]) -> "Scored":
        readings = [self.read(query) for query in queries]
        return Scored(self.kb, policy.program, readings, self.node_signals(policy, readings))

    def node_signals(self, policy: Policy, readings: list[Reading]) -> NodeSignals:
        if policy.demos is not self._priors.demos:
            self._priors = Priors(self.kb, policy.demos)
        return NodeSignals(self.kb, self._priors, readings, partial(self._costly, policy, readings))

    def shortlists(self, policy: Policy, queries: Sequence[str]) -> list[Job]:
        by = (policy.shortlist, policy.shortlist_size)
        if by != self._listed_by or len(self._listed) > _REMEMBERED:
            self._listed_by, self._listed = by, {}
        listed, ids = self._listed, self.kb.nodes.ids
        new = [query for query in dict.fromkeys(queries) if query not in listed]
        for part in (new[batch.start : batch.stop] for batch in self.batches(len(new))):
            scores = self.score(policy.but(program=policy.shortlist), part).scores
            for query, row in zip(part, scores, strict=True):
                listed[query] = tuple(ids[position] for position in top(row, policy.shortlist_size))
        return [(query, listed[query]) for query in queries]

    def _costly(
        self, policy: Policy, readings: list[Reading], recipe: s.Costly
    ) -> tuple[Array, list[Usage]]:
        """It is paid for only on the queries where a signal with this recipe applies."""
        own = tuple(signal for signal in policy.program if signal.recipe == recipe)
        applies = conditions(own, readings).any(axis=1) if own else np.ones(len(readings))
        rows = np.flatnonzero(applies).tolist()
        values = np.zeros((len(readings), len(self.kb.nodes)), np.float32)
        usage = [Usage()] * len(readings)
        jobs = self.shortlists(policy, [readings[row].query for row in rows])
        for row, scores in zip(rows, self.shortlisted(recipe, jobs), strict=True):
            values[row, [*map(self.kb.nodes.position, scores.by_id)]] = [*scores.by_id.values()]
            usage[row] = scores.usage
        return values, usage

    def batches(self, count: int) -> list[range]:
        size = int(np.clip(_CELLS_PER_BATCH // len(self.kb.nodes), 1, _QUERIES_PER_BATCH))
        return [range(start, min(start + size, count)) for start in range(0, count, size)]


class Scored:
    """A program's scores for a batch of queries: a row per query and a column per node."""

    def __init__(
        self, kb: KnowledgeBase, program: s.Program, readings: list[Reading], values: NodeSignals
    ) -> None:
        self._kb, self._program = kb, program
        self._described = [_describe(signal) for signal in program]
        self.scores = np.zeros((len(readings), len(kb.nodes)), np.float32)
        self._applied = conditions(program, readings) * s.weights(program).astype(np.float32)
        self._values: dict[int, Array | sparse.csr_array] = {}
        recipes: dict[s.NodeRecipe, list[int]] = {}
        for column, signal in enumerate(program):
            if isinstance(signal.recipe, s.NodeRecipe) and self._applied[:, column].any():
                recipes.setdefault(signal.recipe, []).append(column)
        for recipe, columns in recipes.items():
            matrix, weights = values.compact(recipe), self._applied[:, columns].sum(axis=1)
            self._values.update(dict.fromkeys(columns, matrix))
            if isinstance(matrix, np.ndarray):
                for row in np.flatnonzero(weights):
                    self.scores[row] += weights[row] * matrix[row]
            else:
                rows = rows_of(matrix)
                self.scores[rows, matrix.indices] += weights[rows] * matrix.data
        self.usage = values.usage
        self._routes: Routes | None = None
        if any(map(opens, program)):
            self._add_routes(RouteSignals(kb, readings))

    def why(self, row: int, node: int) -> tuple[Step, ...]:
        """The parts of a node's score, largest first."""
        steps = self._route_steps(row, node)
        for column, values in self._values.items():
            weight = self._applied[row, column]
            value = _at(values, row, node) if weight else 0
            if abs(part := float(weight * value)) > _NEGLIGIBLE:
                text, tool, arguments, rule = self._described[column]
                seen = f"{value:.3f} for {self._kb.nodes.ids[node]}"
                steps.append(Step(text, tool, arguments, seen, part, (rule,)))
        return tuple(sorted(steps, key=lambda step: -abs(step.contribution or 0)))

    def _add_routes(self, signals: RouteSignals) -> None:
        routes, ends = signals.walk(self._program, range(len(self.scores)))
        features, is_open = signals.features(routes, self._program)
        self._routes, self._ends = routes[is_open], ends[is_open]
        self._features = features.tocsr()[is_open]
        self._mass = mass(BASE_SCORE + self._features @ s.weights(self._program))
        mentions, first, group = np.unique(
            self._routes.mention, return_index=True, return_inverse=True
        )
        shape = (len(mentions), len(group))
        reached = sparse.csr_array((self._mass, (group, np.arange(len(group)))), shape) @ self._ends
        rows = self._routes.query[first][rows_of(reached)]
        np.add.at(self.scores, (rows, reached.indices), np.log1p(reached.data).astype(np.float32))
        self._arrivals = self._ends.tocsc()

    def _route_steps(self, row: int, node: int) -> list[Step]:
        """For each named entity, the best of its routes to the node."""
        if (routes := self._routes) is None:
            return []
        nodes = self._kb.nodes
        arriving = _entries(self._arrivals, node)
        arriving = arriving[routes.query[arriving] == row]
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


def _at(matrix: Array | sparse.csr_array, row: int, column: int) -> Any:
    if isinstance(matrix, np.ndarray):
        return matrix[row, column]
    own = slice(matrix.indptr[row], matrix.indptr[row + 1])
    return matrix.data[own][matrix.indices[own] == column].sum()


def _entries(matrix: sparse.csr_array | sparse.csc_array, line: int) -> Array:
    return matrix.indices[matrix.indptr[line] : matrix.indptr[line + 1]]


@lru_cache(maxsize=4096)
def _describe(signal: s.Signal) -> tuple[str, str, dict[str, Any], str]:
    arguments = signal.recipe.model_dump(
        mode="json", exclude={"tool", "source"} if isinstance(signal.recipe, s.Code) else {"tool"}
    )
    return wording.rule(signal), signal.recipe.tool, arguments, signal.id
