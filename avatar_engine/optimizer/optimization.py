"""The search as a run makes it: recorded, resumable, with any training, and tested at the end."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol, get_args

import numpy as np

from avatar_engine.config import SearchSettings
from avatar_engine.core.example import Example
from avatar_engine.core.policy import Policy, Proposal
from avatar_engine.core.record import Outcome, StageName, TrainingStep, Verdict
from avatar_engine.core.trajectory import Case, Trajectory
from avatar_engine.models.budget import BudgetError
from avatar_engine.models.endpoint import MANUAL
from avatar_engine.optimizer.actor import Actor
from avatar_engine.optimizer.bench import final_test
from avatar_engine.optimizer.comparator import Comparator, Epoch, Memory, SearchContext, Trials
from avatar_engine.optimizer.gate import Gate
from avatar_engine.optimizer.planner import BudgetPlanner
from avatar_engine.optimizer.rollouts import SavedEpisodes, check_set_up, rollout
from avatar_engine.optimizer.run_folder import CHECKPOINT_FORMAT, Checkpoint
from avatar_engine.optimizer.search import Search, why_over

_UNTESTED = "Untested suggestion: the actor was never run with it."


class Trainer(Protocol):
    """What changes the weights, between epochs."""

    def due(self, epoch: int) -> tuple[TrainingStep, ...]:
        """The steps that follow this epoch. Epoch 0 is the measuring of the baseline."""

    def is_trained(self, policy: Policy) -> bool:
        """Whether the policy has weights from training."""

    def __call__(
        self, name: TrainingStep, epoch: int, gate: Gate, gate_seconds: float
    ) -> Proposal | None:
        """Take a step from the incumbent, leaving time for its verdict and for later ones."""


class Optimization(Search):
    """A stopped run goes on from its checkpoint. The `saved` episodes and the reply cache carry
    it through the epoch that was under way without paying again.

    `feedback` has served trajectories. Those that became training examples get up to half of each
    sample. Those that have only a score join the first live epoch's cases.

    With `logs`, the first epoch is made of those cases, and runs no training query.
    """

    def __init__(
        self,
        actor: Actor,
        comparators: Sequence[Comparator],
        settings: SearchSettings,
        search: SearchContext,
        saved: SavedEpisodes,
        feedback: Sequence[Case] = (),
        trainer: Trainer | None = None,
        logs: Sequence[Case] = (),
    ) -> None:
        self._recorder, self._models = search.recorder, actor.context.models
        self._whole_task, task = search.task, search.task.answerable()
        budget = self._models.budget
        super().__init__(task, self._run, comparators, settings, budget, search.guard)
        self._actor, self._saved, self._feedback, self._trainer = actor, saved, feedback, trainer
        self._logs, self._first_live = logs, 2 if logs else 1
        self._val = self._shuffled(task.val)[: settings.val_sample]
        self._comparisons = list(self._recorder.comparisons)
        is_trained = trainer.is_trained if trainer else None
        self._planner = BudgetPlanner(actor, self._recorder, settings, len(task.test), is_trained)

    def run(self, baselines: Callable[[], Mapping[str, Policy]], seen: int = 0) -> None:
        """`seen` counts the test queries that were left out of the task, for the record."""
        try:
            why = self._search(baselines)
        except BudgetError as error:
            why = str(error)
        self._budget.release()
        test = None
        try:
            if state := self._recorder.checkpoint:
                line = self._finish(state)
                if self._task.test:
                    test = self._test(state, line).model_copy(update={"seen": seen})
        except BudgetError as error:
            why = why if why == str(error) else f"{why}; then {error} during the test"
        self._recorder.finish(why, test)

    def _search(self, baselines: Callable[[], Mapping[str, Policy]]) -> str:
        state = self._recorder.checkpoint
        if state is None:
            return self._improve(*self._begin(baselines()))
        if state.format == 1:
            state = self._from_format_1(state)
        return why_over(state, self._settings) or self._improve(state, self._resume(state))

    def _begin(self, baselines: Mapping[str, Policy]) -> tuple[Checkpoint, Gate]:
        """The first incumbent is the baseline that does best on validation."""
        gates = {name: self._gate(policy) for name, policy in baselines.items()}
        for gate in gates.values():
            check_set_up(gate.trajectories, self._planner.is_untrained(gate.start))
        best = max(gates, key=lambda name: gates[name].net_score)
        self._recorder.start(best, baselines, {name: gate.score for name, gate in gates.items()})
        self._note_cost(gates[best])
        changes = {"pending": self._due(0), "pace": dict(self._planner.seconds)}
        state = self._first_checkpoint(gates[best]).model_copy(update=changes)
        self._recorder.save_checkpoint(state)
        self._recorder.announce("start")
        return state, gates[best]

    def _resume(self, state: Checkpoint) -> Gate:
        gate = self._gate(state.start)
        if not state.released:
            self._recorder.remeasured(gate.score)
        gate.restore(state.best[0], state.tries)
        self._recorder.select(gate)
        self._rng.bit_generator.state = state.rng
        return gate

    def _from_format_1(self, state: Checkpoint) -> Checkpoint:
        """What was learned stands, unless only the old rules of scoring made it a gain."""
        first, last, best = state.best[-1], state.best[0], state.best
        gates = {policy: self._gate(policy) for policy in dict.fromkeys([first, last])}
        if self._recorder.record.continues:
            best = best if gates[last].score >= gates[first].score else (first,)
            self._recorder.carried_over({p: gates[p].score for p in (first, best[0])}, first)
        self._recorder.select(gates[best[0]])
        changes = {"best": best, "released": len(best) - 1, "val": gates[best[0]].score}
        state = state.model_copy(update=changes | {"format": CHECKPOINT_FORMAT})
        self._recorder.save_checkpoint(state)
        return state

    def _advance(self, state: Checkpoint, gate: Gate) -> Checkpoint:
        """One epoch or one stage of training, and its checkpoint."""
        self._planner.hold_for_test(gate, gate.incumbent)
        changes: dict[str, object] = {}
        if is_stage := bool(state.pending):
            state = self._train(state, gate)
        else:
            self._recorder.epoch = state.epoch + 1
            advance = (
                self._learn_from_logs if self._is_logged(state.epoch + 1) else super()._advance
            )
            state = advance(state, gate)
            changes = {"pending": self._due(state.epoch), "ended": None} if self._trainer else {}
        changes |= {"tries": tuple(gate.tries), "selection": self._recorder.record.selection}
        state = state.model_copy(update=changes | {"pace": dict(self._planner.seconds)})
        self._recorder.save_checkpoint(state)
        if not is_stage:
            self._recorder.announce("epoch")
        return state

    def _is_logged(self, epoch: int) -> bool:
        return 0 < epoch < self._first_live

    def _learn_from_logs(self, state: Checkpoint, gate: Gate) -> Checkpoint:
        """Whatever comes of it, the search goes on: live episodes may show what the logs do not."""
        self._budget.check_time()
        epoch = replace(self._epoch(state, list(self._logs)), trials=Trials())
        self._try_proposals(epoch, gate)
        best = state.best if gate.incumbent is epoch.policy else (gate.incumbent, *state.best)
        changes = {"epoch": epoch.number, "best": best, "val": gate.score}
        return state.model_copy(update=changes | {"rng": dict(self._rng.bit_generator.state)})

    def _train(self, state: Checkpoint, gate: Gate) -> Checkpoint:
        """Weights that have been paid for get their verdict, even out of the test's time."""
        assert self._trainer is not None
        name, (usage, seconds) = state.pending[0], self._planner.of_verdict(gate)
        changes: dict[str, object] = {"pending": state.pending[1:]}
        with self._budget.keeping(usage):
            proposal = self._trainer(name, state.epoch, gate, seconds)
        if proposal:
            if name in get_args(StageName):
                self._budget.release()
            epoch = Epoch(state.epoch, (), Memory(state.best), self._rng)
            if self._compare(f"{state.epoch}.{name}", epoch, proposal, gate).accepted:
                changes |= {"best": (gate.incumbent, *state.best), "val": gate.score, "idle": 0}
        return state.model_copy(update=changes)

    def _compare(self, name: str, epoch: Epoch, proposal: Proposal, gate: Gate) -> Verdict:
        if epoch.cases:  # a stage of training has none
            self._planner.hold_for_test(gate, proposal.policy)
        verdict = super()._compare(name, epoch, proposal, gate)
        if self._is_logged(epoch.number) and epoch.cases:
            notes = [f"Proposed from {len(epoch.cases):,} logged trajectories.", *proposal.notes]
            if not (verdict.examples or proposal.policy.same_as(epoch.policy)):
                notes.insert(1, _UNTESTED)
            self._comparisons[-1] = self._comparisons[-1].model_copy(update={"notes": (*notes,)})
        self._note_cost(gate)
        self._recorder.compared(proposal.policy, self._comparisons[-1], gate)
        return verdict

    def _note_cost(self, gate: Gate) -> None:
        cost = self._planner.cost_of(gate.incumbent, gate.trajectories)
        if cost.tokens:
            self._recorder.costs(gate.incumbent, cost)

    def _epoch(self, state: Checkpoint, cases: list[Case]) -> Epoch:
        if state.epoch + 1 == self._first_live:
            cases += [case for case in self._feedback if not (case[0].answer or case[0].answer_ids)]
        endpoint = self._models.endpoints.get("comparator")
        return replace(
            super()._epoch(state, cases),
            comments=[case for case in self._feedback if case[1].feedback],
            model=self._models["comparator"] if endpoint and endpoint.model != MANUAL else None,
            first_live=self._first_live,
            count_evidence=partial(self._actor.evidence, self._task),
        )

    def _finish(self, state: Checkpoint) -> Sequence[Policy]:
        """From the policy to ship, as the actor finishes it, down to the baseline."""
        best = self._recorder.policy
        line = state.best[state.best.index(best) :]
        if (final := self._actor.finish(self._whole_task, best)).same_as(best):
            return line
        final = final.child_of(best)
        values = self._task.values(self._val, self._run("val", final, self._val))
        self._recorder.finished(final, float(np.nanmean(values)))
        return (final, *line)

    def _probe(self, policy: Policy) -> Mapping[str, float]:
        return self._actor.probe(self._task, policy)

    def _test(self, state: Checkpoint, shipped: Sequence[Policy]) -> Outcome:
        plain = (policy for policy in shipped if not self._actor.uses_priors(policy))
        # A run that began from another may have had priors throughout.
        policies = (shipped[-1], next(plain, shipped[0]), shipped[0])
        sample = self._planner.tested(state.best[-1])
        return final_test(self._task, partial(self._run, "test"), *policies, sample)

    def _run(self, split: str, policy: Policy, examples: Sequence[Example]) -> list[Trajectory]:
        is_costly = not self._actor.is_deterministic(policy)
        run = partial(
            rollout,
            partial(self._actor.run_many, policy, scored=True),
            self._task,
            examples,
            label=f"Answering {split} queries",
            models=self._models,
            keep=self._recorder.keeper(policy, split),
            among=len(self._val) if split == "val" else 0,
            saved=self._saved.of(policy) if is_costly else None,
        )
        trajectories = self._planner.timed(policy, run) if split == "val" else run()
        if is_costly and (split == "train" or self._recorder.is_stale):
            self._recorder.save()  # comparators read the training trajectories from the store
        return trajectories

    def _due(self, epoch: int) -> tuple[TrainingStep, ...]:
        return self._trainer.due(epoch) if self._trainer else ()

    def _sample(self, gate: Gate) -> list[Example]:
        examples, size = self._shuffled(self._task.train), self._planner.sample_size(gate)
        served = {example.id for example, _ in self._feedback}
        first = set([e.id for e in examples if e.id in served][: (size or 0) // 2])
        return sorted(examples, key=lambda example: example.id not in first)[:size]
