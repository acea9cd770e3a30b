"""Fitting a program's weights: a regularised ranking loss, gold against the wrong nodes."""

import numpy as np
from scipy import optimize

from avatar_engine.core.data import Array
from avatar_engine.retrieval import signals as s
from avatar_engine.retrieval.learner.draft import Draft, Effect, node_features, penalty
from avatar_engine.retrieval.learner.survey import Evidence
from avatar_engine.retrieval.program.routes import BASE_SCORE, mass, opens

_SMALLEST = 1e-3
_WORTH_KEEPING = 0.5


def fit(evidence: Evidence, program: s.Program, steps: int = 40) -> Draft:
    """Each weight keeps its sign, so that a rule's words stay true. Cues keep their alignment."""
    nodes = node_features(evidence, program)
    routes, is_open = evidence.route_signals.features(evidence.routes, program)
    routes, arrivals = routes.tocsr()[is_open], evidence.arrivals[:, is_open].tocsr()
    reached = np.diff(arrivals.indptr) > 0
    arrivals, arrival_cells = arrivals[reached], evidence.arrival_cells[reached]
    penalties = np.array([penalty(signal) for signal in program])

    def objective(weights: Array) -> tuple[float, Array]:
        route_mass = mass(BASE_SCORE + routes @ weights)
        arrival_mass = arrivals @ route_mass
        scores = nodes @ weights + np.bincount(
            arrival_cells, np.log1p(arrival_mass), nodes.shape[0]
        )
        loss, slope = evidence.cells.contrast(scores)
        route_slope = route_mass * ((slope[arrival_cells] / (1 + arrival_mass)) @ arrivals)
        gradient = slope @ nodes + route_slope @ routes + penalties * weights
        return loss + penalties @ weights**2 / 2, gradient

    # Signals differ a thousandfold in how many queries they touch; even that out for the solver.
    touched = np.diff(nodes.indptr) + np.bincount(routes.indices, minlength=len(program))
    scale = (1 + touched * len(evidence.readings) / max(touched.max(), 1)) ** -0.25

    def scaled(point: Array) -> tuple[float, Array]:
        loss, gradient = objective(point * scale)
        return loss, gradient * scale

    result = optimize.minimize(
        scaled,
        s.weights(program) / scale,
        jac=True,
        method="L-BFGS-B",
        bounds=[_bounds(signal, _SMALLEST / x) for signal, x in zip(program, scale, strict=True)],
        options={"maxiter": steps, "maxcor": 20, "ftol": 1e-5},
    )
    weights = np.round(result.x * scale, 3)
    return Draft.of(evidence, tuple(x.weighted(w) for x, w in zip(program, weights, strict=True)))


def prune(draft: Draft) -> s.Program:
    """The program without the signals that others have made needless."""
    evidence = draft.evidence
    nodes = node_features(evidence, draft.program)
    routes, _ = evidence.route_signals.features(evidence.routes, draft.program)
    kept = []
    for column, signal in enumerate(draft.program):
        on_routes = isinstance(signal.recipe, s.RouteRecipe)
        matrix = routes if on_routes else nodes
        own = slice(*matrix.indptr[column : column + 2])
        effect = Effect(on_routes, matrix.indices[own], matrix.data[own])
        if isinstance(signal.recipe, s.Walk) or not len(effect.where):
            kept.append(signal)  # with no effect here, this epoch's queries say nothing about it
            continue
        worth = -draft.saving(effect)(-signal.weight)
        if worth <= _WORTH_KEEPING and opens(signal):  # its routes may close with it
            worth = draft.without(signal).loss - draft.loss
        if worth > _WORTH_KEEPING:
            kept.append(signal)
    return tuple(kept) or draft.program


def _bounds(signal: s.Signal, smallest: float) -> tuple[float | None, float | None]:
    if signal.always_explores:
        return None, None
    return (smallest, None) if signal.weight > 0 else (None, -smallest)
