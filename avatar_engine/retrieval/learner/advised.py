"""A program's comparator with models: one advises, and the actor's writes code from the advice."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace

from avatar_engine.config import Settings
from avatar_engine.core.errors import InputError
from avatar_engine.core.policy import Policy, Proposal
from avatar_engine.core.tokens import shorten
from avatar_engine.data.task import Task
from avatar_engine.models.model import Model
from avatar_engine.optimizer.advisor import Advice, Advisor
from avatar_engine.optimizer.epoch import Epoch
from avatar_engine.optimizer.leaks import LeakGuard
from avatar_engine.optimizer.rollouts import rollout
from avatar_engine.retrieval import signals as s
from avatar_engine.retrieval import wording
from avatar_engine.retrieval.components import PROGRAM
from avatar_engine.retrieval.learner import written
from avatar_engine.retrieval.learner.briefing import Briefing
from avatar_engine.retrieval.learner.comparators import EvidenceComparator, diagnosis
from avatar_engine.retrieval.learner.draft import Draft
from avatar_engine.retrieval.learner.fit import fit
from avatar_engine.retrieval.learner.menu import Menu
from avatar_engine.retrieval.program.ranker import Ranker

_MOST_SIGNALS = 12
_WORTH_ADDING = 1.0


class AdvisedComparator(EvidenceComparator):
    """The models see the counted edits already applied, and the misses that those leave.

    Their edits go to the gate on top of the counted ones; if refused, the counted ones go alone.
    """

    def __init__(
        self,
        actor: Ranker,
        task: Task,
        settings: Settings,
        advisor: Advisor | None,
        writer: Model | None,
    ) -> None:
        super().__init__(actor, task, settings)
        self._advisor, self._writer, self._guard = advisor, writer, LeakGuard(task)

    def _before_counted(self, epoch: Epoch, before: Draft, draft: s.Program) -> Iterator[Proposal]:
        counted = (
            epoch.policy if draft == before.program else self._proposal(epoch, before, draft).policy
        )
        listing = self._listing(counted, counted[PROGRAM])
        examples = [example for example, _ in epoch.cases]
        done = rollout(self._actor, listing, self._task, examples, "Trying the counted edits")
        briefing = Briefing(
            self._actor, self._task, epoch, listing, list(zip(examples, done, strict=True))
        )
        if self._advisor:
            prompts = briefing.prompts("compare", has_writer=self._writer is not None)
            advice = self._advisor(epoch.number, prompts)
        elif briefing.misses:
            advice = Advice(diagnosis=diagnosis(epoch), add=["Tell the answers from the winners."])
        else:
            return

        notes = [f"No edit: {advice.problem}"] if advice.problem else []
        gone = {name.strip("[] ") for name in advice.remove}
        kept = tuple(x for x in counted[PROGRAM] if x.id not in gone) or counted[PROGRAM]
        new = self._signals(epoch, advice, briefing, listing, notes)
        proposal = Proposal(epoch.policy, "", ())
        if new or kept != counted[PROGRAM]:
            before = self._survey(
                epoch, _with(before.evidence.menu, (*before.program, *new)), listing
            )
            program = _adding(fit(before.evidence, kept), new)
            fitted = self._proposal(epoch, before, program, listing)
            notes += _fates(new, fitted.policy)
            if kept != counted[PROGRAM] or any(
                rule.id == x.id for rule in fitted.added for x in new
            ):
                proposal = fitted
        yield replace(proposal, diagnosis=advice.diagnosis, origin="model", notes=tuple(notes))

    def _signals(
        self, epoch: Epoch, advice: Advice, briefing: Briefing, listing: Policy, notes: list[str]
    ) -> list[s.Signal]:
        """The valid new signals. What was wrong with the others is added to `notes`."""
        queries = [example.text for example, _ in (*briefing.misses, *epoch.positives)]
        check, found = written.CodeCheck(self._actor, self._guard, listing, queries), []
        for number, edit in enumerate(advice.signals[:_MOST_SIGNALS], 1):
            name = shorten(json.dumps(edit), 80)
            try:
                signal = written.read_signal(edit, self._actor.kb)
                if isinstance(signal.recipe, s.Code):
                    name = signal.recipe.summary
                    check(signal.recipe)
                found.append(signal)
            except InputError as error:
                notes.append(f"Signal {number} ({name}) failed: {error}")
        if advice.add and self._writer:
            prompts = briefing.prompts("write", advice=advice)
            try:
                found.append(
                    s.Signal(recipe=written.write(self._writer, prompts, epoch.number, check))
                )
            except InputError as error:
                notes.append(f"The actor's code failed: {error}")
        elif advice.add:
            notes.append(
                'The advice in "add" was not used: without --model, no one writes it as code.'
            )
        taken = {signal.id for signal in listing[PROGRAM]} - {x.strip("[] ") for x in advice.remove}
        return list({signal.id: signal for signal in found if signal.id not in taken}.values())


def _with(menu: Menu, signals: Sequence[s.Signal]) -> Menu:
    recipes = [signal.recipe for signal in signals]
    nodes = (recipe for recipe in recipes if isinstance(recipe, s.NodeRecipe))
    openers = (recipe for recipe in recipes if isinstance(recipe, s.Path | s.Walk))
    return Menu(
        tuple(dict.fromkeys(nodes)), tuple(dict.fromkeys((*menu.openers, *openers))), menu.traits
    )


def _adding(draft: Draft, signals: Sequence[s.Signal]) -> s.Program:
    """Each signal keeps the sign that it was given, and is taken if it lowers the loss."""
    for signal in signals:
        if (trial := draft.trial(signal)).gain > _WORTH_ADDING:
            draft = draft.adding(trial)
    return draft.program


def _fates(signals: Sequence[s.Signal], policy: Policy) -> Iterator[str]:
    rules = {rule.id: rule for rule in policy.playbook}
    for signal in signals:
        if rule := rules.get(signal.id):
            yield f"Kept: {rule}"
        else:
            yield f"Dropped, as it did not help on the training queries: {wording.rule(signal)}"
