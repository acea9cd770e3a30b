"""A program's loss on the evidence: trying one more signal, fitting all weights, and pruning."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import optimize, sparse

from avatar_engine.core.data import Array
from avatar_engine.core.playbook import Tally
from avatar_engine.retrieval import signals as s
from avatar_engine.retrieval.learner.evidence import Evidence
from avatar_engine.retrieval.learner.probes import DESCRIBED
from avatar_engine.retrieval.parsing.query import conditions
from avatar_engine.retrieval.program.cues import CueWeights, is_cue, is_placement
from avatar_engine.retrieval.program.routes import (
    BASE_SCORE,
    mass,
    opens_routes,
)

TYPICAL_CUE = 4.0

_MIN_WEIGHT = 1e-3
_MIN_GAIN_TO_KEEP = 0.5
_PASS, _VECTOR_PASS, _MANY_NODES = 0.008, 0.04, 30_000  # nats a query, from this many nodes on


def penalty(signal: s.Signal) -> float:
    """The L2 strength. A weight that few queries bear on is held closer to zero."""
    if signal.is_built_in:
        return 0.0
    if isinstance(signal.recipe, s.Cue):
        return 0.1
    if is_cue(signal.recipe):
        return 0.3  # a guess from a relation's name should give way to a cue that was learned
    return 0.2 if signal.when is not None or isinstance(signal.recipe, s.Via) else 0.02


def price(evidence: Evidence, signal: s.Signal, others: Iterable[s.Signal]) -> float:
    """The loss that a signal must save to pay for the passes over many nodes that it adds.

    A large knowledge base is searched by indexes, and makes no such passes.
    """
    if evidence.kb.nodes.is_large:
        return 0.0
    paid = (_passes(other.recipe) for other in others if other.when in (None, signal.when))
    added = _passes(signal.recipe).difference(*paid)
    nats = sum(_VECTOR_PASS if _reads_vectors(each) else _PASS for each in added)
    applying = conditions((signal,), evidence.parsed_queries[: evidence.training]).sum()
    return nats * float(applying) * min(1, len(evidence.kb.nodes) / _MANY_NODES) ** 2


def _passes(recipe: s.Recipe) -> set[s.Recipe]:
    if isinstance(recipe, s.Spread):
        return {recipe, recipe.source}
    return {recipe} if isinstance(recipe, s.Match) or s.uses_answers(recipe) else set()


def _reads_vectors(recipe: s.Recipe) -> bool:
    return s.needs_vectors(recipe) and not isinstance(recipe, s.Spread)


def tally(before: Array, after: Array, training: int, is_for_probes: bool = False) -> Tally:
    """How many of the first `training` queries rise and fall. The misses are all that could rise.

    The rest are probes, which count only for a rule that would not be kept without them.
    """

    def count(end: int) -> Tally:
        old, new = before[:end], after[:end]
        misses, fixes, breaks = (int(np.sum(each)) for each in (old < 1, new > old, new < old))
        return Tally(misses=misses, fixes=fixes, breaks=breaks, probes=end - training or None)

    own = count(training)
    return count(len(after)) if is_for_probes and own.net < 0 else own


@dataclass(frozen=True)
class Effect:
    """What a signal adds per unit of weight: to some pairs, or to some routes."""

    on_routes: bool
    where: Array
    values: Array


@dataclass(frozen=True)
class Trial:
    """A signal at its best weight, and the loss that it saves."""

    signal: s.Signal
    gain: float
    effect: Effect


@dataclass(frozen=True)
class ScoredProgram:
    """A program with its scores on the evidence.

    `node_scores` has the node signals' sum for each pair, `route_scores` the route signals' sum for
    each route, and `is_open` marks the routes that the program follows.
    """

    evidence: Evidence
    program: s.Program
    node_scores: Array
    route_scores: Array
    is_open: Array

    @classmethod
    def of(cls, evidence: Evidence, program: s.Program) -> "ScoredProgram":
        features, is_open = evidence.route_signals.features(evidence.routes, program)
        weights = s.weights(program)
        node_scores = node_features(evidence, program) @ weights
        return cls(evidence, program, node_scores, BASE_SCORE + features @ weights, is_open)

    @cached_property
    def route_mass(self) -> Array:
        return mass(self.route_scores) * self.is_open

    @cached_property
    def arrival_mass(self) -> Array:
        return self.evidence.arrivals @ self.route_mass

    @cached_property
    def scores(self) -> Array:
        pairs, lifts = self.evidence.arrival_pairs, np.log1p(self.arrival_mass)
        return self.node_scores + np.bincount(pairs, lifts, len(self.node_scores))

    @cached_property
    def loss(self) -> float:
        return self.evidence.pairs.loss(self.scores)

    @cached_property
    def metric_values(self) -> Array:
        return self.evidence.pairs.metric_values(self.scores)

    def tally(self, signal: s.Signal) -> Tally:
        """What one of its signals fixes and breaks."""
        before, is_for_probes = self.without(signal).metric_values, signal.id == DESCRIBED.id
        return tally(before, self.metric_values, self.evidence.training, is_for_probes)

    def trial(self, signal: s.Signal, effect: Effect | None = None) -> Trial:
        """A line search for the weight, of the signal's own sign, that saves the most loss."""
        effect = effect or self._effect(signal)
        if not len(effect.where):
            return Trial(signal, 0.0, effect)
        saved = self.loss_saved(effect, opens_routes(signal))
        gains: dict[float, float] = {}

        def gain(weight: float) -> float:
            if weight not in gains:
                gains[weight] = saved(weight) - penalty(signal) * weight**2 / 2
            return gains[weight]

        weight = np.sign(signal.weight) * (8.0 if opens_routes(signal) else 2.0)
        factor = 2.0 if gain(2 * weight) > gain(weight) else 0.5
        while 0.1 < abs(weight) < 64 and gain(factor * weight) > gain(weight):
            weight *= factor
        return Trial(signal.weighted(weight), gain(weight), effect)

    def adding(self, trial: Trial) -> "ScoredProgram":
        effect, program = trial.effect, (*self.program, trial.signal)
        scores = (self.route_scores if effect.on_routes else self.node_scores).copy()
        scores[effect.where] += trial.signal.weight * effect.values
        if not effect.on_routes:
            return replace(self, program=program, node_scores=scores)
        is_open = self.is_open.copy()
        is_open[effect.where] |= opens_routes(trial.signal)
        return replace(self, program=program, route_scores=scores, is_open=is_open)

    def without(self, signal: s.Signal) -> "ScoredProgram":
        """The other cues keep their alignment."""
        column = self.program.index(signal)
        program, effect = self.program[:column] + self.program[column + 1 :], self.effect_of(column)
        scores = (self.route_scores if effect.on_routes else self.node_scores).copy()
        scores[effect.where] -= signal.weight * effect.values
        if not effect.on_routes:
            return replace(self, program=program, node_scores=scores)
        is_open = self.is_open.copy()
        is_open[effect.where] = self._openers[effect.where] > opens_routes(signal)
        return replace(self, program=program, route_scores=scores, is_open=is_open)

    def effect_of(self, column: int) -> Effect:
        """That of one of its own signals."""
        if not isinstance(self.program[column].recipe, s.RouteRecipe):
            return _node_effect(self.evidence, self.program[column])
        own = slice(*self._route_features.indptr[column : column + 2])
        return Effect(True, self._route_features.indices[own], self._route_features.data[own])

    @cached_property
    def _route_features(self) -> sparse.csc_array:
        return self.evidence.route_signals.features(self.evidence.routes, self.program)[0]

    @cached_property
    def _openers(self) -> Array:
        """How many signals open each route."""
        return (self._route_features != 0) @ np.array([*map(opens_routes, self.program)], float)

    def loss_saved(self, effect: Effect, opening: bool = False) -> Callable[[float], float]:
        """The loss saved as a function of the weight, worked out on the queries it touches."""
        evidence = self.evidence
        if effect.on_routes:
            where, values = effect.where, effect.values
            if not opening:
                where, values = where[self.is_open[where]], values[self.is_open[where]]
            columns = evidence.arrivals[:, where]
            touched, rows = _compact(columns.indices, columns.shape[0])
            reach = sparse.csc_array(
                (columns.data, rows, columns.indptr), (len(touched), len(where))
            )
            changed, before = evidence.arrival_pairs[touched], self.arrival_mass[touched]
            others = np.maximum(before - reach @ self.route_mass[where], 0)
            lift, base = np.log1p(before), self.route_scores[where]

            def change(weight: float) -> Array:
                return np.log1p(others + reach @ mass(base + weight * values)) - lift
        else:
            changed = effect.where

            def change(weight: float) -> Array:
                return weight * effect.values

        if not len(changed):
            return lambda weight: 0.0
        queries = np.zeros(len(evidence.parsed_queries), bool)
        queries[evidence.pairs.query[changed]] = True
        own = np.flatnonzero(np.repeat(queries, evidence.pairs.counts))
        pairs, scores = evidence.pairs[own], self.scores[own]
        numbers = np.empty(len(evidence.pairs), int)
        numbers[own] = np.arange(len(own))
        place, loss = numbers[changed], pairs.loss(scores)
        return lambda weight: (
            loss - pairs.loss(scores + np.bincount(place, change(weight), len(own)))
        )

    def _effect(self, signal: s.Signal) -> Effect:
        evidence, recipe = self.evidence, signal.recipe
        if isinstance(recipe, s.NodeRecipe):
            return _node_effect(evidence, signal)
        if not is_cue(recipe):
            features, _ = evidence.route_signals.features(evidence.routes, (signal,))
            return Effect(True, features.indices, features.data)
        # A cue competes with the others for words and hops, so its effect is not linear:
        # take the average slope up to a typical weight.
        matcher, routes = evidence.route_signals.matcher, evidence.routes
        typical = TYPICAL_CUE * np.sign(signal.weight)
        now, extra = self.cue_weights, matcher.cue_weights((signal.weighted(typical),))
        table = now.words if is_placement(recipe) else extra.words
        says = table.max(axis=1)[matcher.around].max(axis=1) > 0
        where = np.flatnonzero(self.is_open & says[routes.mention])
        where = where[table.max(axis=0)[routes.labels[where]].max(axis=1) > 0]
        then = CueWeights(now.words + extra.words, now.places + extra.places)
        after = matcher.align(then, routes.mention[where], routes.labels[where]).gains.sum(axis=1)
        change = (after - self._cue_gains[where]) / typical
        return Effect(True, where[np.abs(change) > 1e-3], change[np.abs(change) > 1e-3])

    @cached_property
    def cue_weights(self) -> CueWeights:
        return self.evidence.route_signals.matcher.cue_weights(self.program)

    @cached_property
    def _cue_gains(self) -> Array:
        matcher, routes = self.evidence.route_signals.matcher, self.evidence.routes[self.is_open]
        gains = np.zeros(len(self.is_open))
        alignment = matcher.align(self.cue_weights, routes.mention, routes.labels)
        gains[self.is_open] = alignment.gains.sum(axis=1)
        return gains


def node_features(evidence: Evidence, program: s.Program) -> sparse.csc_array:
    """Each signal's value per pair; a route signal's column is empty."""
    effects = [_node_effect(evidence, signal) for signal in program]
    parts = (
        np.concatenate([np.empty(0), *(effect.values for effect in effects)]),
        np.concatenate([np.empty(0, int), *(effect.where for effect in effects)]),
        np.cumsum([0, *(len(effect.where) for effect in effects)]),
    )
    return sparse.csc_array(parts, (len(evidence.pairs), len(program)))


def _node_effect(evidence: Evidence, signal: s.Signal) -> Effect:
    if not isinstance(signal.recipe, s.NodeRecipe):
        return Effect(False, np.empty(0, int), np.empty(0))
    values = evidence.values[signal.recipe]
    holds = conditions((signal,), evidence.parsed_queries)[:, 0] > 0
    where = np.flatnonzero(np.repeat(holds, evidence.pairs.counts) & (values != 0))
    return Effect(False, where, values[where].astype(float))


def _compact(indices: Array, size: int) -> tuple[Array, Array]:
    """The distinct indices, and each index's place among them."""
    present = np.zeros(size, bool)
    present[indices] = True
    distinct, place = np.flatnonzero(present), np.empty(size, np.int32)
    place[distinct] = np.arange(len(distinct))
    return distinct, place[indices]


def fit(evidence: Evidence, program: s.Program, steps: int = 40) -> ScoredProgram:
    """Minimize the L2-regularized ranking loss over the weights, by L-BFGS-B.

    Each weight keeps its sign, so that a rule's words stay true. Cues keep their alignment.
    """
    nodes = node_features(evidence, program)
    routes, is_open = evidence.route_signals.features(evidence.routes, program)
    routes, arrivals = routes.tocsr()[is_open], evidence.arrivals[:, is_open].tocsr()
    reached = np.diff(arrivals.indptr) > 0
    arrivals, arrival_pairs = arrivals[reached], evidence.arrival_pairs[reached]
    penalties = np.array([penalty(signal) for signal in program])

    def objective(weights: Array) -> tuple[float, Array]:
        route_mass = mass(BASE_SCORE + routes @ weights)
        arrival_mass = arrivals @ route_mass
        scores = nodes @ weights + np.bincount(
            arrival_pairs, np.log1p(arrival_mass), nodes.shape[0]
        )
        loss, pair_gradient = evidence.pairs.loss_and_gradient(scores)
        route_gradient = route_mass * (
            (pair_gradient[arrival_pairs] / (1 + arrival_mass)) @ arrivals
        )
        gradient = pair_gradient @ nodes + route_gradient @ routes + penalties * weights
        return loss + penalties @ weights**2 / 2, gradient

    # Signals differ a thousandfold in how many queries they touch; even that out for the solver.
    touched = np.diff(nodes.indptr) + np.bincount(routes.indices, minlength=len(program))
    scale = (1 + touched * len(evidence.parsed_queries) / max(touched.max(), 1)) ** -0.25

    def scaled(point: Array) -> tuple[float, Array]:
        loss, gradient = objective(point * scale)
        return loss, gradient * scale

    result = optimize.minimize(
        scaled,
        s.weights(program) / scale,
        jac=True,
        method="L-BFGS-B",
        bounds=[*map(_bounds, program, scale, touched > 0)],
        options={"maxiter": steps, "maxcor": 20, "ftol": 1e-5},
    )
    weights = np.round(result.x * scale, 3)
    return ScoredProgram.of(
        evidence, tuple(x.weighted(w) for x, w in zip(program, weights, strict=True))
    )


def fit_and_prune(evidence: Evidence, program: s.Program) -> tuple[ScoredProgram, dict[str, Tally]]:
    """Without the signals that are needless or break more than they fix, and with the counts."""
    scored = fit(evidence, program)
    if (pruned := _needed(scored)) != scored.program:
        scored = fit(evidence, pruned)
    while True:
        tallies = {signal.id: scored.tally(signal) for signal in scored.program}
        if not (worst := most_harmful(tallies)):
            return scored, tallies
        scored = fit(evidence, tuple(x for x in scored.program if x.id not in worst), steps=15)


def most_harmful(tallies: Mapping[str, Tally]) -> list[str]:
    """The worse half of the rules that break more than they fix. The one for probes goes last."""
    harmful = [name for name, counts in tallies.items() if counts.net < 0 and len(tallies) > 1]
    harmful.sort(key=lambda name: (name == DESCRIBED.id, tallies[name].net))
    return harmful[: max(1, len(harmful) // 2)]


def _needed(scored: ScoredProgram) -> s.Program:
    """The program without the signals that others have made needless."""
    kept: list[s.Signal] = []
    for column, signal in enumerate(scored.program):
        effect = scored.effect_of(column)
        if (
            isinstance(signal.recipe, s.Walk)
            or signal.is_built_in
            or signal.id == DESCRIBED.id
            or not len(effect.where)
        ):
            kept.append(signal)  # with no effect here, this epoch's queries say nothing about it
            continue
        gain = -scored.loss_saved(effect)(-signal.weight)
        if gain <= _MIN_GAIN_TO_KEEP and opens_routes(signal):  # its routes may close with it
            gain = scored.without(signal).loss - scored.loss
        others = (*kept, *scored.program[column + 1 :])
        if gain > _MIN_GAIN_TO_KEEP + price(scored.evidence, signal, others):
            kept.append(signal)
    return tuple(kept) or scored.program


def _bounds(signal: s.Signal, scale: float, is_used: bool) -> tuple[float | None, float | None]:
    """A search by image keeps its weight where no training query was one."""
    smallest, is_idle = _MIN_WEIGHT / scale, s.needs_images(signal.recipe) and not is_used
    if is_idle or signal.is_built_in or isinstance(signal.recipe, s.Superlative):
        return signal.weight / scale, signal.weight / scale
    if signal.always_explores:
        return None, None
    return (smallest, None) if signal.weight > 0 else (None, -smallest)
