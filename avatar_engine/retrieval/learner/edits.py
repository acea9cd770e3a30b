"""Feature selection: finding, among all recipes under all conditions, a few edits to try.

This is a score test, which needs no fitting. For each query and recipe, the *descent* is how fast
the loss falls as the recipe's weight rises. It is positive for a miss whose answer the recipe
favours over the wrong winner, and negative for a success that the recipe would upset. An edit's
score is its total descent squared, over its variance. A condition only chooses the queries to sum
over, so all conditions are scored by one matrix product.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Final

import numpy as np
from bm25s.stopwords import STOPWORDS_EN_PLUS
from scipy import sparse

from avatar_engine.core.data import Array
from avatar_engine.retrieval import signals as s
from avatar_engine.retrieval.learner.evidence import Evidence
from avatar_engine.retrieval.learner.fitting import TYPICAL_CUE, ScoredProgram, price
from avatar_engine.retrieval.parsing.query import condition_matrix
from avatar_engine.retrieval.program.cues import is_cue, is_placement

_MIN_QUERIES = 3
_PLACES: Final = ("first", "last", "any")
_GAIN_PER_LOG_CHOICE = 0.5
_FUNCTION_WORDS = frozenset(STOPWORDS_EN_PLUS)


@dataclass(frozen=True)
class CandidateEdit:
    """A signal to try, whose weight has the sign that the gradient calls for.

    `min_gain` is the loss that it must save. The best of n useless edits saves about log n by
    chance; asking for half of that lets small real gains through, and the gate is there for the
    rest.
    """

    signal: s.Signal
    min_gain: float

    def net_gain(self, gain: float) -> float:
        recipe, when = self.signal.recipe, self.signal.when
        phrase = recipe.word if isinstance(recipe, s.Cue) else when.value if when else ""
        return gain * _specificity(phrase) - self.min_gain


class EditFinder:
    """Scores edits on one epoch's evidence. `conditions` are those that split its queries."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        conditions, holds = condition_matrix(evidence.parsed_queries)
        counts = holds.sum(axis=0)
        usable = (counts >= _MIN_QUERIES) & (counts <= len(evidence.parsed_queries) - _MIN_QUERIES)
        self.conditions = [conditions[n] for n in np.flatnonzero(usable)]
        self._condition_matrix = holds[:, usable].T.tocsr()
        self._route_recipes, self._route_values = self._route_table()

    def candidates(
        self, scored: ScoredProgram, wanted: Callable[[s.Signal], bool]
    ) -> list[CandidateEdit]:
        """The `wanted` edits that promise most on top of a program: node, route and cue signals."""
        evidence, pairs = self._evidence, self._evidence.pairs
        _, gradient = pairs.loss_and_gradient(scored.scores)
        probability = pairs.softmax(scored.scores)

        recipes = [r for r in evidence.feature_set.nodes if wanted(s.Signal(recipe=r))]
        descents, variances = np.zeros((2, len(pairs.starts), len(recipes)))
        for column, recipe in enumerate(recipes):
            values = evidence.values[recipe]
            descents[:, column] = -np.add.reduceat(gradient * values, pairs.starts)
            mean = np.add.reduceat(probability * values, pairs.starts)
            variances[:, column] = np.add.reduceat(probability * values**2, pairs.starts) - mean**2
        candidates = [
            *self._best_recipes(
                recipes, sparse.csr_array(descents), sparse.csr_array(variances), wanted
            )
        ]

        min_gain = _min_gain(len(evidence.feature_set.openers))
        candidates += [
            CandidateEdit(s.Signal(recipe=recipe), min_gain)
            for recipe in evidence.feature_set.openers
        ]
        if scored.is_open.any():
            route_gradient, route_probability = (
                self._to_routes(scored, x) for x in (gradient, probability)
            )
            values = self._route_values
            descents = self._by_query(-route_gradient) @ values
            mean = self._by_query(route_probability) @ values
            variances = self._by_query(route_probability) @ values.power(2) - mean.power(2)
            candidates += self._best_recipes(self._route_recipes, descents, variances, wanted)
            for trait in evidence.feature_set.traits:
                sign = (
                    -1
                    if trait.of in ("size", "inverse", "guess", "fragment") or is_placement(trait)
                    else 1
                )
                min_gain = _min_gain(len(evidence.feature_set.traits))
                candidates.append(CandidateEdit(s.Signal(recipe=trait, weight=sign), min_gain))
            candidates += self._best_cues(scored, route_gradient, route_probability, wanted)
        priced = (
            replace(edit, min_gain=edit.min_gain + price(evidence, edit.signal, scored.program))
            for edit in candidates
            if wanted(edit.signal)
        )
        return list({each.signal.id: each for each in priced}.values())

    def _best_recipes(
        self,
        recipes: Sequence[s.Recipe],
        descents: sparse.csr_array,
        variances: sparse.csr_array,
        wanted: Callable[[s.Signal], bool],
    ) -> Iterator[CandidateEdit]:
        """The best recipes as they are, then the best under a condition."""
        noise = descents.power(2) + abs(variances)
        always = sparse.csr_array(np.ones((1, descents.shape[0])))
        groups: list[tuple[Sequence[s.Condition | None], sparse.csr_array]]
        groups = [([None], always), (self.conditions, self._condition_matrix)]
        for conditions, holds in groups:
            descent, total = (holds @ descents).tocoo(), (holds @ noise).tocsr()
            if not descent.nnz:
                continue
            total.sort_indices()
            specificity = np.array([_specificity(when.value) if when else 1 for when in conditions])
            score = (
                specificity[descent.row] * descent.data**2 / (total[descent.row, descent.col] + 0.1)
            )
            signals = (
                s.Signal(
                    recipe=recipes[descent.col[n]],
                    when=conditions[descent.row[n]],
                    weight=np.sign(descent.data[n]),
                )
                for n in np.argsort(-score, kind="stable")[:500]
            )
            yield from _diverse(filter(wanted, signals), _min_gain(descent.nnz), 10)

    def _best_cues(
        self,
        scored: ScoredProgram,
        gradient: Array,
        probability: Array,
        wanted: Callable[[s.Signal], bool],
    ) -> Iterator[CandidateEdit]:
        """Words that could stand for a hop without upsetting the order of the other cues."""
        evidence, matcher = self._evidence, self._evidence.route_signals.matcher
        rows = np.flatnonzero(np.abs(gradient) + probability > 0.003)
        routes, hops = evidence.routes[rows], evidence.kb.graph.hops
        aligned = matcher.align(scored.cue_weights, routes.mention, routes.labels)
        stems = np.zeros(len(matcher.words), int)
        for same in matcher.by_stem.values():
            stems[same] = same[0]
        words, place = stems[matcher.around[routes.mention]], np.arange(matcher.around.shape[1])
        parts = []
        for hop in range(s.MAX_HOPS):
            later = np.where(aligned.places < 0, len(place), aligned.places)[:, hop + 1 :]
            free = place > aligned.places[:, :hop].max(axis=1, initial=-1)[:, None]
            free &= place < later.min(axis=1, initial=len(place))[:, None]
            route, at = np.nonzero(free & (words > 0) & (routes.labels[:, [hop]] >= 0))
            headroom = np.maximum(1 - aligned.gains[route, hop] / TYPICAL_CUE, 0)
            headroom[at == aligned.places[route, hop]] = 1
            parts.append(
                (headroom, rows[route], words[route, at] * len(hops) + routes.labels[route, hop])
            )
        headroom, route, key = map(np.concatenate, zip(*parts, strict=True))
        keys, column = np.unique(key, return_inverse=True)
        values = sparse.csr_array((headroom, (route, column)), (len(gradient), len(keys)))
        descents, mean = self._by_query(-gradient) @ values, self._by_query(probability) @ values
        variance = self._by_query(probability) @ values.power(2) - mean.power(2)
        descent = np.maximum(descents.sum(axis=0), 0) * ((descents > 0).sum(axis=0) >= _MIN_QUERIES)
        score = descent**2 / ((descents.power(2) + abs(variance)).sum(axis=0) + 0.1)
        best = (divmod(keys[n], len(hops)) for n in np.argsort(-score)[:200] if descent[n] > 0)
        cues = (s.Signal(recipe=s.Cue(word=matcher.words[w], hop=hops[x])) for w, x in best)
        yield from _diverse(filter(wanted, cues), _min_gain(len(keys)), 24)

    def _to_routes(self, scored: ScoredProgram, per_pair: Array) -> Array:
        """Share out something that pairs have among the routes that lift them."""
        per_arrival = per_pair[self._evidence.arrival_pairs] / (1 + scored.arrival_mass)
        return scored.route_mass * (per_arrival @ self._evidence.arrivals)

    def _by_query(self, per_route: Array) -> sparse.csr_array:
        rows = np.flatnonzero(np.abs(per_route) > 1e-6)
        shape = (len(self._evidence.parsed_queries), len(per_route))
        return sparse.csr_array((per_route[rows], (self._evidence.routes.query[rows], rows)), shape)

    def _route_table(self) -> tuple[list[s.Recipe], sparse.csr_array]:
        """The route recipes that need no alignment, and a column of values for each."""
        evidence, routes = self._evidence, self._evidence.routes
        feature_set, hops = evidence.feature_set, evidence.kb.graph.hops
        listed = [
            recipe for recipe in (*feature_set.openers, *feature_set.traits) if not is_cue(recipe)
        ]
        values, _ = evidence.route_signals.features(
            routes, tuple(s.Signal(recipe=r) for r in listed)
        )
        every = np.arange(len(routes))
        route, step = np.nonzero(routes.labels >= 0)
        places = [
            (every, routes.labels[:, 0]),
            (every, routes.last),
            (route, routes.labels[route, step]),
        ]
        vias = [
            sparse.csr_array((np.ones(len(at[0])), at), (len(routes), len(hops))) for at in places
        ]
        recipes: list[s.Recipe] = [
            *listed,
            *(s.Via(hop=hop, at=at) for at in _PLACES for hop in hops),
        ]
        return recipes, sparse.hstack([values, *vias], "csr")


def _specificity(phrase: str) -> float:
    """A discount on function words: "department" is likelier to carry over than "which"."""
    return 0.9 if _FUNCTION_WORDS.intersection(phrase.split()) else 1.0


def _min_gain(choices: int) -> float:
    return _GAIN_PER_LOG_CHOICE * (1 + float(np.log(max(choices, 1))))


def _diverse(signals: Iterator[s.Signal], min_gain: float, count: int) -> Iterator[CandidateEdit]:
    """The first few, with no recipe or condition more than twice."""
    seen: list[object] = []
    for signal in signals:
        marks = [signal.recipe, *([signal.when] if signal.when else [])]
        if all(seen.count(mark) < 2 for mark in marks):
            seen += marks
            yield CandidateEdit(signal, min_gain)
            if not (count := count - 1):
                return
