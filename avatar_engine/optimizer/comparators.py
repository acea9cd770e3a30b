"""Comparators turn an epoch's positives and negatives into proposals."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from avatar_engine.actors.program.actor import ProgramActor
from avatar_engine.core import signals as s
from avatar_engine.core.example import Example
from avatar_engine.core.policy import Demo, Policy, Proposal, Rule
from avatar_engine.core.progress import progress
from avatar_engine.core.trajectory import Trajectory
from avatar_engine.optimizer.evidence.draft import Draft
from avatar_engine.optimizer.evidence.menu import menu, mine_paths, mine_spreads
from avatar_engine.optimizer.evidence.screen import Screen
from avatar_engine.optimizer.evidence.survey import survey
from avatar_engine.optimizer.fit import fit, prune
from avatar_engine.optimizer.memory import Memory
from avatar_engine.task.task import Task

ROUNDS = 4
EDITS_PER_ROUND = 5
_STILL_USEFUL = 0.6
_WORTH_REFITTING = 2.0
_MOST_DEMOS = 5000

Case = tuple[Example, Trajectory]


@dataclass(frozen=True)
class Epoch:
    """What a comparator is given. All of it comes from the training split."""

    policy: Policy
    positives: Sequence[Case]
    negatives: Sequence[Case]
    memory: Memory
    rng: np.random.Generator


class Comparator(Protocol):
    def __call__(self, epoch: Epoch) -> Iterator[Proposal]:
        """Proposals, most promising first. The loop stops asking once one is accepted."""


class ProgramComparator:
    """What comparators of programs share: surveying an epoch, and fitting edits into a proposal."""

    def __init__(self, actor: ProgramActor, task: Task, priors: bool) -> None:
        self._actor, self._metric = actor, task.rank_metric_name
        train = task.train[:_MOST_DEMOS] if priors else ()
        self._demos = tuple(Demo(query=e.text, answer_ids=e.answer_ids) for e in train)

    def _survey(
        self, epoch: Epoch, paths: Sequence[s.Path], spreads: Sequence[tuple[s.Hop, ...]]
    ) -> Draft:
        examples = [example for example, _ in (*epoch.negatives, *epoch.positives)]
        offer = menu(self._actor.kb, examples, paths, spreads, priors=bool(self._demos))
        policy = epoch.policy.model_copy(update={"demos": self._demos})
        evidence = survey(self._actor, policy, examples, offer, self._metric, epoch.rng)
        return Draft.of(evidence, epoch.policy.program)

    def _proposal(self, epoch: Epoch, before: Draft, program: s.Program) -> Proposal:
        after = fit(before.evidence, program)
        if (pruned := prune(after)) != after.program:
            after = fit(before.evidence, pruned)
        old = {rule.id: rule for rule in epoch.policy.playbook}
        playbook = tuple(
            old.get(signal.id) or Rule.of(signal, after.without(signal).tally(after))
            for signal in after.program
        )
        demos = self._demos if any(s.uses_demos(x.recipe) for x in after.program) else ()
        return Proposal(
            policy=Policy(
                playbook=playbook, program=after.program, demos=demos, parent=epoch.policy.id
            ),
            diagnosis=_diagnosis(epoch),
            added=tuple(rule for rule in playbook if rule.id not in old),
            removed=tuple(rule for rule in epoch.policy.playbook if rule not in playbook),
            evidence=before.tally(after),
        )


class EvidenceComparator(ProgramComparator):
    """Proposes the edits that counting shows would lift answers over the wrong winners."""

    def __call__(self, epoch: Epoch) -> Iterator[Proposal]:
        misses = [example for example, _ in epoch.negatives]
        paths, spreads = mine_paths(self._actor, misses), mine_spreads(self._actor.kb, misses)
        before = self._survey(epoch, paths, spreads)
        screen, start = Screen(before.evidence), fit(before.evidence, before.program)
        failed = epoch.memory.failed()
        # Priors come last: they can paper over misses that a real rule would have explained.
        for priors in (False, True) if self._demos else (False,):
            programs = _fallbacks(_search(screen, start, failed, priors))
            if not priors and start.loss < before.loss - _WORTH_REFITTING:
                programs.append(start.program)  # new weights for the same rules
            for program in programs:
                proposal = self._proposal(epoch, before, program)
                if proposal.evidence and proposal.evidence.fixes > proposal.evidence.breaks:
                    yield proposal


def _search(screen: Screen, draft: Draft, failed: set[str], priors: bool) -> list[s.Program]:
    """Add edits one at a time, each judged on what the earlier ones left unfixed.

    Returns the program as it stood after each.
    """
    stages: list[s.Program] = []
    taken = failed | {signal.id for signal in draft.program}

    def wanted(signal: s.Signal) -> bool:
        if s.uses_demos(signal.recipe) and signal.weight < 0:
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


def _diagnosis(epoch: Epoch) -> str:
    ranks = np.array([trajectory.ranks[0] for _, trajectory in epoch.negatives])
    return (
        f"{len(ranks)} of {len(ranks) + len(epoch.positives)} training queries missed; "
        f"{np.sum(ranks <= 5)} of them had an answer in the top 5, and {np.sum(ranks > 20)} "
        "had none in the top 20."
    )
