"""Fitting a policy's linear models out of fold: its type classifier and its learned encoders."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
from scipy import optimize, sparse
from scipy.special import log_softmax

from avatar_engine.core.data import Array
from avatar_engine.core.example import Example
from avatar_engine.core.progress import progress
from avatar_engine.core.queries import units
from avatar_engine.retrieval.components import Fold, Matrix, TypeClassifier
from avatar_engine.retrieval.knowledge.vectors import NodeVectors
from avatar_engine.retrieval.learner.fitting import ScoredProgram
from avatar_engine.retrieval.parsing.folds import CrossFitted
from avatar_engine.retrieval.parsing.parser import Parser

_FOLDS = 4
_MAX_FEATURES, _MAX_TYPES, _TYPE_PENALTY = 2000, 32, 0.3
_MAP_SCALE, _MAP_PENALTY, _MAP_STEPS, _MAP_RANK = 20.0, 10.0, 12, 96
_NEGATIVES = 48
_PAIRS_AT_ONCE = 2048


def fit_type_classifier(parser: Parser, examples: Sequence[Example]) -> TypeClassifier | None:
    """Multinomial logistic regression from a query's wording to its answer's type."""
    nodes = parser.kb.nodes
    asked = [nodes.type_names[nodes.types[nodes.position(e.answer_ids[0])]] for e in examples]
    types = [name for name, _ in Counter(asked).most_common(_MAX_TYPES)]
    if len(types) < 2:
        return None
    wordings = [parsed.wording for parsed in parser([example.text for example in examples])]
    counts = Counter(feature for wording in wordings for feature in wording)
    columns = {f: n for n, (f, count) in enumerate(counts.most_common(_MAX_FEATURES)) if count > 1}
    rows = [[columns[feature] for feature in wording if feature in columns] for wording in wordings]
    starts = np.cumsum([0, *map(len, rows)])
    parts = (np.ones(starts[-1]), [column for row in rows for column in row], starts)
    features = sparse.csr_array(parts, (len(rows), len(columns)))
    labels = np.array([[name == kind for name in types] for kind in asked])

    def fit(seen: Array) -> list[Array]:
        inputs, wanted = features[seen], labels[seen]

        def objective(weights: Array) -> tuple[float, Array]:
            logs = log_softmax(inputs @ weights, axis=1)
            return -logs[wanted].sum(), inputs.T @ (
                np.exp(logs) * wanted.sum(axis=1, keepdims=True) - wanted
            )

        return [_minimize(objective, (len(columns), len(types)), _TYPE_PENALTY, 60)]

    folds = _cross_fit(examples, fit, None)
    return TypeClassifier(features=tuple(columns), types=tuple(types), folds=folds)


def fit_query_map(
    scored: ScoredProgram, queries: Array, node_vectors: NodeVectors
) -> tuple[tuple[Fold, ...], Array]:
    """A map W for which (query W) . node makes up what the program lacks, and that for each pair.

    It is trained on the evidence's answers and hard negatives, with the program's own loss.
    """
    evidence = scored.evidence
    distinct, node = np.unique(evidence.nodes, return_inverse=True)
    nodes, pairs = node_vectors.of(distinct), evidence.pairs
    threat = np.where(pairs.gold, np.inf, scored.scores + np.log(pairs.sample_weight))
    place = np.argsort(np.lexsort((-threat, pairs.query))) - np.repeat(pairs.starts, pairs.counts)
    is_hard = place < _NEGATIVES + np.bincount(pairs.query, pairs.gold)[pairs.query]

    def values(mapped: Array, among: Array) -> Array:
        parts = np.array_split(among, len(among) // _PAIRS_AT_ONCE + 1)
        return np.concatenate([np.vecdot(mapped[pairs.query[p]], nodes[node[p]]) for p in parts])

    def fit(seen: Array) -> list[Array]:
        own = np.flatnonzero(is_hard & seen[pairs.query])
        some, given = pairs[own], scored.scores[own]

        def objective(weights: Array) -> tuple[float, Array]:
            added = _MAP_SCALE * values(queries @ weights.astype(np.float32), own)
            loss, gradient = some.loss_and_gradient(given + added)
            parts = (_MAP_SCALE * gradient.astype(np.float32), (some.query, node[own]))
            return loss, queries.T @ (sparse.csr_array(parts, (len(queries), len(nodes))) @ nodes)

        shape = (queries.shape[1], nodes.shape[1])
        left, sizes, right = np.linalg.svd(_minimize(objective, shape, _MAP_PENALTY, _MAP_STEPS))
        roots = np.sqrt(sizes[:_MAP_RANK])
        return [left[:, : len(roots)] * roots, roots[:, None] * right[: len(roots)]]

    folds = _cross_fit(evidence.examples, fit, "Training the encoder")
    maps = map(
        CrossFitted(folds).for_query, (parsed.identity for parsed in evidence.parsed_queries)
    )
    mapped = np.stack([query @ own for query, own in zip(queries, maps, strict=True)])
    return folds, values(mapped, np.arange(len(pairs)))


def _cross_fit(
    examples: Sequence[Example], fit: Callable[[Array], list[Array]], label: str | None
) -> tuple[Fold, ...]:
    """`fit` gets a mask of the examples to learn from. A group of examples stays in one fold."""
    fold_of, folds = units(examples) % _FOLDS, []
    with progress(label, _FOLDS) as advance:
        for number in range(_FOLDS):
            held_out = (examples[n] for n in np.flatnonzero(fold_of == number).tolist())
            marks = {Fold.mark(each) for e in held_out for each in (e.text, e.text + e.image_key)}
            factors = tuple(map(Matrix.of, fit(fold_of != number)))
            folds.append(Fold(factors=factors, held_out=" ".join(sorted(marks))))
            advance(1)
    return tuple(folds)


def _minimize(
    objective: Callable[[Array], tuple[float, Array]],
    shape: tuple[int, int],
    penalty: float,
    steps: int,
) -> Array:
    """The matrix with the least loss under an L2 penalty, by L-BFGS."""

    def penalized(point: Array) -> tuple[float, Array]:
        loss, gradient = objective(point.reshape(shape))
        return loss + penalty * float(point @ point) / 2, gradient.ravel() + penalty * point

    options = {"maxiter": steps, "maxcor": 5}
    start = np.zeros(shape).ravel()
    return optimize.minimize(
        penalized, start, jac=True, method="L-BFGS-B", options=options
    ).x.reshape(shape)
