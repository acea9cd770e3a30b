"""The ablation AvaTaR-C: proposals made without contrast."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from avatar_engine.core.policy import Proposal
from avatar_engine.optimizer.epoch import Epoch
from avatar_engine.retrieval import signals as s
from avatar_engine.retrieval.learner.comparators import EDITS_PER_ROUND, ROUNDS, ProgramComparator
from avatar_engine.retrieval.learner.draft import Draft
from avatar_engine.retrieval.learner.fit import fit
from avatar_engine.retrieval.learner.menu import PATHS, SPREADS, path
from avatar_engine.retrieval.learner.screen import Screen

T = TypeVar("T")


class BlindComparator(ProgramComparator):
    """Draws one proposal per epoch at random, with as many edits as the comparator may make.

    The edits are of the same kinds and get the same weight fitting, pruning and gate. Only their
    choice ignores which queries failed and where the answers lie.
    """

    def __call__(self, epoch: Epoch) -> Iterator[Proposal]:
        rng, kb = epoch.rng, self._actor.kb
        readings = (self._actor.read(e.text) for e, _ in (*epoch.positives, *epoch.negatives))
        named = [n for r in readings for m in r.mentions for n in m.nodes if kb.graph.degree[n]]
        starts = named or np.flatnonzero(kb.graph.degree).tolist()
        paths = [self._wander(rng, starts, s.MAX_HOPS) for _ in range(PATHS) if starts]
        spreads = [self._wander(rng, starts, 2).hops for _ in range(SPREADS) if starts]
        offer = self._menu(epoch, [*dict.fromkeys(paths)], [*dict.fromkeys(spreads)])
        before = self._survey(epoch, offer)

        draft, conditions = fit(before.evidence, before.program), Screen(before.evidence).conditions
        taken = epoch.memory.failed() | {signal.id for signal in draft.program}
        for _ in range(ROUNDS * EDITS_PER_ROUND):
            if (signal := _draw(rng, draft, conditions)).id not in taken:
                taken.add(signal.id)
                signs = (1,) if isinstance(signal.recipe, s.Cue) else (1, -1)
                trials = (draft.trial(signal.weighted(sign)) for sign in signs)
                if (best := max(trials, key=lambda trial: trial.gain)).gain > 0:
                    draft = draft.adding(best)
        yield replace(self._proposal(epoch, before, draft.program), origin="blind")

    def _wander(self, rng: np.random.Generator, starts: Sequence[int], most: int) -> s.Path:
        kb, labels = self._actor.kb, []
        node = start = _pick(rng, starts)
        for _ in range(rng.integers(1, most + 1)):
            ways, others = kb.graph.around(node)
            edge = rng.integers(len(ways))
            node = int(others[edge])
            labels.append(int(ways[edge]))
        return path(kb, int(kb.nodes.types[start]), labels)


def _draw(rng: np.random.Generator, draft: Draft, conditions: Sequence[s.Condition]) -> s.Signal:
    """Each kind of recipe is equally likely; half of those that can have a condition get one."""
    menu, hops = draft.evidence.menu, draft.evidence.kb.graph.hops
    words = draft.evidence.route_signals.lexicon.words[1:]
    recipes: list[s.Recipe] = [*menu.nodes, *menu.openers, *menu.traits]
    if hops and words:
        recipes.append(s.Cue(word=_pick(rng, words), hop=_pick(rng, hops)))
        recipes += [s.Via(hop=_pick(rng, hops), at=at) for at in ("first", "last", "any")]
    kind = _pick(rng, sorted({recipe.tool for recipe in recipes}))
    recipe = _pick(rng, [recipe for recipe in recipes if recipe.tool == kind])
    conditional = conditions and kind not in ("cue", "trait", "walk") and rng.random() < 0.5
    return s.Signal(recipe=recipe, when=_pick(rng, conditions) if conditional else None)


def _pick(rng: np.random.Generator, options: Sequence[T]) -> T:
    return options[int(rng.integers(len(options)))]
