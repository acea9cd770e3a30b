"""The default comparator of programs, and what all comparators of programs share."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from avatar_engine.config import Settings
from avatar_engine.core.policy import Policy, Proposal
from avatar_engine.core.progress import progress
from avatar_engine.data.task import Task
from avatar_engine.optimizer.epoch import Epoch
from avatar_engine.retrieval import signals as s
from avatar_engine.retrieval.components import (
    PROGRAM,
    SHORTLIST,
    SHORTLIST_SIZE,
    Answered,
    advice_in,
    rule_for,
)
from avatar_engine.retrieval.learner.edits import EditFinder
from avatar_engine.retrieval.learner.evidence import survey
from avatar_engine.retrieval.learner.features import (
    PATHS,
    SPREADS,
    FeatureSet,
    menu,
    mine_paths,
    mine_spreads,
    path,
)
from avatar_engine.retrieval.learner.fitting import ScoredProgram, fit, prune
from avatar_engine.retrieval.program.ranker import Ranker

ROUNDS = 4
EDITS_PER_ROUND = 5
_STILL_USEFUL = 0.6
_WORTH_REFITTING = 2.0
_MOST_ANSWERED = 5000

T = TypeVar("T")


class ProgramComparator:
    """Surveying an epoch, and fitting edits into a proposal."""

    def __init__(self, actor: Ranker, task: Task, settings: Settings) -> None:
        self._actor, self._task, self._settings = actor, task, settings
        train = task.train[:_MOST_ANSWERED] if settings.priors else ()
        self._answered = tuple(Answered(query=e.text, answer_ids=e.answer_ids) for e in train)

    def _menu(
        self, epoch: Epoch, paths: Sequence[s.Path], spreads: Sequence[tuple[s.Hop, ...]]
    ) -> FeatureSet:
        examples = [example for example, _ in (*epoch.negatives, *epoch.positives)]
        return menu(self._actor.kb, examples, paths, spreads, priors=bool(self._answered))

    def _survey(
        self, epoch: Epoch, offer: FeatureSet, guide: Policy | None = None
    ) -> ScoredProgram:
        """The incumbent on the evidence. `guide` is a draft whose wrong winners count instead."""
        examples = [example for example, _ in (*epoch.negatives, *epoch.positives)]
        policy, metric = (
            (guide or epoch.policy).but(answered=self._answered),
            self._task.rank_metric_name,
        )
        evidence = survey(self._actor, policy, examples, offer, metric, epoch.rng)
        return ScoredProgram.of(evidence, epoch.policy[PROGRAM])

    def _listing(self, policy: Policy, program: s.Program) -> Policy:
        """The policy with this program, and with a shortlist for costly signals to see."""
        policy = policy.but(program=program, answered=self._answered)
        if policy[SHORTLIST]:
            return policy
        # A prior would put the answers of similar queries on the shortlist.
        cheap = tuple(x for x in program if not isinstance(x.recipe, s.Costly | s.Prior))
        return policy.but(shortlist=cheap, shortlist_size=self._settings.shortlist)

    def _proposal(
        self, epoch: Epoch, before: ScoredProgram, program: s.Program, listing: Policy | None = None
    ) -> Proposal:
        after = fit(before.evidence, program)
        if (pruned := prune(after)) != after.program:
            after = fit(before.evidence, pruned)
        old = {rule.id: rule for rule in epoch.policy.playbook}
        rules = (
            old.get(signal.id) or rule_for(signal, after.without(signal).tally(after))
            for signal in after.program
        )
        playbook = (*rules, *advice_in(epoch.policy))
        costly = any(isinstance(x.recipe, s.Costly) for x in after.program)
        listing = (listing or epoch.policy) if costly else Policy()
        remembers = any(s.uses_answers(x.recipe) for x in after.program)
        return Proposal(
            policy=epoch.policy.but(
                playbook=playbook,
                program=after.program,
                answered=self._answered if remembers else None,
                shortlist=listing[SHORTLIST] or None,
                shortlist_size=listing[SHORTLIST_SIZE] or None,
            ).child_of(epoch.policy),
            diagnosis=diagnosis(epoch),
            added=tuple(rule for rule in playbook if rule.id not in old),
            removed=tuple(rule for rule in epoch.policy.playbook if rule not in playbook),
            evidence=before.tally(after),
        )


class EvidenceComparator(ProgramComparator):
    """Proposes the edits that counting shows would lift answers over the wrong winners."""

    def __call__(self, epoch: Epoch) -> Iterator[Proposal]:
        misses = [example for example, _ in epoch.negatives]
        paths, spreads = mine_paths(self._actor, misses), mine_spreads(self._actor.kb, misses)
        before = self._survey(epoch, self._menu(epoch, paths, spreads))
        screen, start = EditFinder(before.evidence), fit(before.evidence, before.program)
        programs = _fallbacks(_search(screen, start, epoch.memory.failed(), priors=False))
        if start.loss < before.loss - _WORTH_REFITTING:
            programs.append(start.program)  # new weights for the same rules
        yield from self._before_counted(epoch, before, programs[0] if programs else before.program)
        yield from _helpful(self._proposal(epoch, before, program) for program in programs)
        # The reranker waits for a good shortlist. Priors come last: they can paper over misses
        # that a real rule would have explained.
        yield from _helpful(self._reranked(epoch, before))
        if self._answered:
            programs = _fallbacks(_search(screen, start, epoch.memory.failed(), priors=True))
            yield from _helpful(self._proposal(epoch, before, program) for program in programs)

    def _before_counted(
        self, epoch: Epoch, before: ScoredProgram, draft: s.Program
    ) -> Iterator[Proposal]:
        """For a comparator that can improve on the counted draft."""
        return iter(())

    def _reranked(self, epoch: Epoch, before: ScoredProgram) -> Iterator[Proposal]:
        if self._settings.reranker is None:
            return
        signal = s.Signal(recipe=s.Rerank(model=self._settings.reranker))
        if signal.id not in epoch.memory.failed() | {x.id for x in before.program}:
            listing = self._listing(epoch.policy, before.program)
            offer = replace(before.evidence.menu, nodes=(signal.recipe,))  # type: ignore[arg-type]
            before = self._survey(epoch, offer, listing)
            yield self._proposal(epoch, before, (*before.program, signal), listing)


def _helpful(proposals: Iterator[Proposal]) -> Iterator[Proposal]:
    return (p for p in proposals if p.evidence and p.evidence.net > 0)


def _search(
    screen: EditFinder, draft: ScoredProgram, failed: set[str], priors: bool
) -> list[s.Program]:
    """Add edits one at a time, each judged on what the earlier ones left unfixed.

    Returns the program as it stood after each.
    """
    stages: list[s.Program] = []
    taken = failed | {signal.id for signal in draft.program}

    def wanted(signal: s.Signal) -> bool:
        if s.uses_answers(signal.recipe) and signal.weight < 0:
            return False  # avoiding past answers would only learn how the splits were made
        return isinstance(signal.recipe, s.Prior) == priors and signal.id not in taken

    with progress("Trying edits", ROUNDS) as advance:
        for _ in range(ROUNDS):
            count = len(stages)
            trials = [(draft.trial(x.signal), x) for x in screen.leads(draft, wanted)]
            for first, lead in sorted(trials, key=lambda pair: -pair[1].merit(pair[0].gain)):
                if lead.merit(first.gain) < 0 or len(stages) - count == EDITS_PER_ROUND:
                    break
                again = draft.trial(first.signal)  # an edit just made may cover the same misses
                if again.gain >= max(lead.price, _STILL_USEFUL * first.gain):
                    draft = draft.adding(again)
                    taken.add(again.signal.id)
                    stages.append(draft.program)
            if len(stages) == count:
                break
            draft = fit(draft.evidence, draft.program, steps=15)
            stages[-1] = draft.program
            advance(1)
    return stages


def _fallbacks(stages: Sequence[s.Program]) -> list[s.Program]:
    """All the edits; failing that the first half of them; failing that the first alone."""
    counts = dict.fromkeys([len(stages), (len(stages) + 1) // 2, 1]) if stages else {}
    return [stages[count - 1] for count in counts]


def diagnosis(epoch: Epoch) -> str:
    ranks = np.array([trajectory.ranks[0] for _, trajectory in epoch.negatives])
    return (
        f"{len(ranks)} of {len(ranks) + len(epoch.positives)} training queries missed; "
        f"{np.sum(ranks <= 5)} of them had an answer in the top 5, and {np.sum(ranks > 20)} "
        "had none in the top 20."
    )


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

        draft, conditions = (
            fit(before.evidence, before.program),
            EditFinder(before.evidence).conditions,
        )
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


def _draw(
    rng: np.random.Generator, draft: ScoredProgram, conditions: Sequence[s.Condition]
) -> s.Signal:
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
