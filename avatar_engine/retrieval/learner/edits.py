"""Finding, among all recipes under all conditions, the few edits that are worth a trial.

The loss's slope says for each query which nodes should rise and which should fall. Misses pull
towards a recipe that favours their answer over the wrong winner; positives resist one that would
upset them. An edit is promising when its pull is large against its spread across queries.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Final

import numpy as np
from bm25s.stopwords import STOPWORDS_EN_PLUS
from scipy import sparse

from avatar_engine.core.data import Array
from avatar_engine.retrieval import signals as s
from avatar_engine.retrieval.learner.evidence import Evidence
from avatar_engine.retrieval.learner.fitting import TYPICAL_CUE, ScoredProgram
from avatar_engine.retrieval.program.query import all_conditions
from avatar_engine.retrieval.program.routes import is_cue, is_placement

_LEAST_QUERIES = 3
_PLACES: Final = ("first", "last", "any")
_PRICE = 0.5
_FUNCTION_WORDS = frozenset(STOPWORDS_EN_PLUS)


@dataclass(frozen=True)
class CandidateEdit:
    """An edit, with the sign that the contrast calls for.

    `price` is the loss that it must save. The best of n useless edits saves about log n by chance;
    asking for half of that lets small real gains through, and the gate is there for the rest.
    """

    signal: s.Signal
    price: float

    def merit(self, gain: float) -> float:
        recipe, when = self.signal.recipe, self.signal.when
        phrase = recipe.word if isinstance(recipe, s.Cue) else when.value if when else ""
        return gain * _telling(phrase) - self.price


class EditFinder:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        conditions, holds = all_conditions(evidence.readings)
        counts = holds.sum(axis=0)
        usable = (counts >= _LEAST_QUERIES) & (counts <= len(evidence.readings) - _LEAST_QUERIES)
        self.conditions = [conditions[n] for n in np.flatnonzero(usable)]
        self._holds = holds[:, usable].T.tocsr()
        self._route_recipes, self._route_values = self._route_table()

    def leads(
        self, draft: ScoredProgram, wanted: Callable[[s.Signal], bool]
    ) -> list[CandidateEdit]:
        evidence, cells = self._evidence, self._evidence.cells
        _, slope = cells.contrast(draft.scores)
        chance = np.exp(
            draft.scores - np.repeat(np.maximum.reduceat(draft.scores, cells.starts), cells.counts)
        )
        chance /= np.repeat(np.add.reduceat(chance, cells.starts), cells.counts)

        recipes = [r for r in evidence.menu.nodes if wanted(s.Signal(recipe=r))]
        pulls, spreads = np.zeros((2, len(cells.starts), len(recipes)))
        for column, recipe in enumerate(recipes):
            values = evidence.values[recipe]
            pulls[:, column] = -np.add.reduceat(slope * values, cells.starts)
            mean = np.add.reduceat(chance * values, cells.starts)
            spreads[:, column] = np.add.reduceat(chance * values**2, cells.starts) - mean**2
        leads = [*self._best(recipes, sparse.csr_array(pulls), sparse.csr_array(spreads), wanted)]

        price = _price(len(evidence.menu.openers))
        leads += [CandidateEdit(s.Signal(recipe=recipe), price) for recipe in evidence.menu.openers]
        if draft.is_open.any():
            route_slope, route_chance = (self._to_routes(draft, x) for x in (slope, chance))
            values = self._route_values
            pulls = self._by_query(-route_slope) @ values
            mean = self._by_query(route_chance) @ values
            spreads = self._by_query(route_chance) @ values.power(2) - mean.power(2)
            leads += self._best(self._route_recipes, pulls, spreads, wanted)
            for trait in evidence.menu.traits:
                sign = -1 if trait.of in ("size", "inverse") or is_placement(trait) else 1
                price = _price(len(evidence.menu.traits))
                leads.append(CandidateEdit(s.Signal(recipe=trait, weight=sign), price))
            leads += self._cues(draft, route_slope, route_chance, wanted)
        return list({x.signal.id: x for x in leads if wanted(x.signal)}.values())

    def _best(
        self,
        recipes: Sequence[s.Recipe],
        pulls: sparse.csr_array,
        spreads: sparse.csr_array,
        wanted: Callable[[s.Signal], bool],
    ) -> Iterator[CandidateEdit]:
        """The best recipes as they are, then the best under a condition."""
        noise = pulls.power(2) + abs(spreads)
        always = sparse.csr_array(np.ones((1, pulls.shape[0])))
        groups: list[tuple[Sequence[s.Condition | None], sparse.csr_array]]
        groups = [([None], always), (self.conditions, self._holds)]
        for conditions, holds in groups:
            pull, total = (holds @ pulls).tocoo(), (holds @ noise).tocsr()
            if not pull.nnz:
                continue
            total.sort_indices()
            telling = np.array([_telling(when.value) if when else 1 for when in conditions])
            promise = telling[pull.row] * pull.data**2 / (total[pull.row, pull.col] + 0.1)
            signals = (
                s.Signal(
                    recipe=recipes[pull.col[n]],
                    when=conditions[pull.row[n]],
                    weight=np.sign(pull.data[n]),
                )
                for n in np.argsort(-promise, kind="stable")[:500]
            )
            yield from _varied(filter(wanted, signals), _price(pull.nnz), 10)

    def _cues(
        self, draft: ScoredProgram, slope: Array, chance: Array, wanted: Callable[[s.Signal], bool]
    ) -> Iterator[CandidateEdit]:
        """Words that could stand for a hop without upsetting the order of the other cues."""
        evidence, lexicon = self._evidence, self._evidence.route_signals.lexicon
        rows = np.flatnonzero(np.abs(slope) + chance > 0.003)
        routes, hops = evidence.routes[rows], evidence.kb.graph.hops
        aligned = lexicon.align(draft.rewards, routes.mention, routes.labels)
        stems = np.zeros(len(lexicon.words), int)
        for same in lexicon.by_stem.values():
            stems[same] = same[0]
        words, place = stems[lexicon.around[routes.mention]], np.arange(lexicon.around.shape[1])
        parts = []
        for hop in range(s.MAX_HOPS):
            later = np.where(aligned.places < 0, len(place), aligned.places)[:, hop + 1 :]
            free = place > aligned.places[:, :hop].max(axis=1, initial=-1)[:, None]
            free &= place < later.min(axis=1, initial=len(place))[:, None]
            route, at = np.nonzero(free & (words > 0) & (routes.labels[:, [hop]] >= 0))
            room = np.maximum(1 - aligned.gains[route, hop] / TYPICAL_CUE, 0)
            room[at == aligned.places[route, hop]] = 1
            parts.append(
                (room, rows[route], words[route, at] * len(hops) + routes.labels[route, hop])
            )
        room, route, key = map(np.concatenate, zip(*parts, strict=True))
        keys, column = np.unique(key, return_inverse=True)
        values = sparse.csr_array((room, (route, column)), (len(slope), len(keys)))
        pulls, mean = self._by_query(-slope) @ values, self._by_query(chance) @ values
        spread = self._by_query(chance) @ values.power(2) - mean.power(2)
        pull = np.maximum(pulls.sum(axis=0), 0) * ((pulls > 0).sum(axis=0) >= _LEAST_QUERIES)
        promise = pull**2 / ((pulls.power(2) + abs(spread)).sum(axis=0) + 0.1)
        best = (divmod(keys[n], len(hops)) for n in np.argsort(-promise)[:200] if pull[n] > 0)
        cues = (s.Signal(recipe=s.Cue(word=lexicon.words[w], hop=hops[x])) for w, x in best)
        yield from _varied(filter(wanted, cues), _price(len(keys)), 24)

    def _to_routes(self, draft: ScoredProgram, per_cell: Array) -> Array:
        """Share out something that cells have among the routes that lift them."""
        per_arrival = per_cell[self._evidence.arrival_cells] / (1 + draft.arrival_mass)
        return draft.route_mass * (per_arrival @ self._evidence.arrivals)

    def _by_query(self, per_route: Array) -> sparse.csr_array:
        rows = np.flatnonzero(np.abs(per_route) > 1e-6)
        shape = (len(self._evidence.readings), len(per_route))
        return sparse.csr_array((per_route[rows], (self._evidence.routes.query[rows], rows)), shape)

    def _route_table(self) -> tuple[list[s.Recipe], sparse.csr_array]:
        evidence, routes = self._evidence, self._evidence.routes
        menu, hops = evidence.menu, evidence.kb.graph.hops
        listed = [recipe for recipe in (*menu.openers, *menu.traits) if not is_cue(recipe)]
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


def _telling(phrase: str) -> float:
    """Where "which" and "department" do about as well, the second is likelier to carry over."""
    return 0.9 if _FUNCTION_WORDS.intersection(phrase.split()) else 1.0


def _price(choices: int) -> float:
    return _PRICE * (1 + float(np.log(max(choices, 1))))


def _varied(signals: Iterator[s.Signal], price: float, count: int) -> Iterator[CandidateEdit]:
    """The first few, with no recipe or condition more than twice."""
    seen: list[object] = []
    for signal in signals:
        marks = [signal.recipe, *([signal.when] if signal.when else [])]
        if all(seen.count(mark) < 2 for mark in marks):
            seen += marks
            yield CandidateEdit(signal, price)
            if not (count := count - 1):
                return
