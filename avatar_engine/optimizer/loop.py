"""The optimization loop: act, contrast, propose, gate, remember."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from avatar_engine.agents.prompt import size
from avatar_engine.config import Settings
from avatar_engine.core.example import Example
from avatar_engine.core.policy import Policy
from avatar_engine.core.stage import StageName
from avatar_engine.core.trajectory import Case, Trajectory
from avatar_engine.data.task import Task
from avatar_engine.models.budget import BudgetError
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.optimizer.checkpoint import CHECKPOINT_FORMAT, Checkpoint
from avatar_engine.optimizer.epoch import Comparator, Epoch, Trainer
from avatar_engine.optimizer.gate import Gate
from avatar_engine.optimizer.memory import Memory
from avatar_engine.optimizer.outcome import final_test
from avatar_engine.optimizer.planner import BudgetPlanner
from avatar_engine.optimizer.recorder import RunRecorder
from avatar_engine.optimizer.rollouts import Acts, check_set_up, rollout
from avatar_engine.optimizer.saved_episodes import SavedEpisodes

Baselines = Callable[[], Mapping[str, Policy]]


def over(state: Checkpoint, settings: Settings) -> str | None:
    """Why the search has no further epoch, if so."""
    if state.pending:
        return None
    if state.ended is None and state.idle >= (settings.patience or 1):
        return f"nothing helped for {state.idle} epoch{'s' * (state.idle > 1)}"
    if state.ended is None and state.epoch >= settings.epochs:
        return "the last epoch was reached"
    return state.ended


class Loop:
    """A stopped run goes on from its checkpoint. The `saved` episodes and the reply cache carry
    it through the epoch that was under way without paying again.

    `heard` are served trajectories with feedback. Those that became training examples get up to
    half of each sample. Those that have only a score join the first epoch's cases.
    """

    def __init__(
        self,
        task: Task,
        actor: Acts,
        comparator: Comparator,
        settings: Settings,
        recorder: RunRecorder,
        models: ModelRegistry,
        trainer: Trainer | None = None,
        heard: Sequence[Case] = (),
        saved: SavedEpisodes | None = None,
    ) -> None:
        self._heard, self._saved = heard, saved
        self._task, self._actor, self._comparator = task, actor, comparator
        self._settings, self._recorder, self._models = settings, recorder, models
        self._rng = np.random.default_rng(settings.seed)
        self._prompted = recorder.record.actor != "program"
        self._trainer = trainer
        self._planner = BudgetPlanner(
            models.budget, recorder, settings, len(task.test), trainer is not None
        )

    def run(self, baselines: Baselines, seen: int = 0) -> None:
        """`seen` counts the test queries that were left out of the task, for the record."""
        try:
            why = self._search(baselines)
        except BudgetError as error:
            why = str(error)
        self._models.budget.release()
        state, test = self._recorder.checkpoint, None
        try:
            if state and self._task.test:
                run, some = partial(self._run, "test"), self._planner.tested(state.best[-1])
                shipped = state.best[state.best.index(self._recorder.policy) :]
                test = final_test(self._task, run, shipped, self._prompted, some)
                test = test.model_copy(update={"seen": seen})
        except BudgetError as error:
            why = why if why == str(error) else f"{why}; then {error} during the test"
        self._recorder.finish(why, test)

    def _search(self, baselines: Baselines) -> str:
        """Returns why it stopped."""
        val = self._shuffled(self._task.val)[: self._settings.val_sample]
        state = self._recorder.checkpoint
        if state and state.format == 1:
            state = self._carried_over(state, val)
        if state is None:
            state, done = self._start(baselines(), val)
            gate = self._gate(val, state.start, done)
        elif why := over(state, self._settings):
            return why
        else:
            gate = self._resumed(state, val)
        while not (why := over(state, self._settings)):
            self._planner.hold_for_test(gate, gate.incumbent)
            state = self._stage(state, gate) if state.pending else self._epoch(state, gate)
            standing = {"tries": tuple(gate.tries), "selection": self._recorder.record.selection}
            self._recorder.end_epoch(state := state.model_copy(update=standing))
        return why

    def _start(
        self, baselines: Mapping[str, Policy], val: Sequence[Example]
    ) -> tuple[Checkpoint, list[Trajectory]]:
        """The first incumbent is the baseline that does best on validation."""
        results = {name: self._run("val", policy, val) for name, policy in baselines.items()}
        for done in results.values():
            check_set_up(done)
        mean = {n: float(np.nanmean(self._task.values(val, done))) for n, done in results.items()}
        best = max(mean, key=lambda name: mean[name])
        rng = dict(self._rng.bit_generator.state)
        state = Checkpoint(
            epoch=0,
            best=(baselines[best],),
            val=mean[best],
            rng=rng,
            pending=self._due(0),
            pace=self._planner.seconds,
        )
        self._recorder.start(best, baselines, mean)
        self._recorder.end_epoch(state)
        return state, results[best]

    def _resumed(self, state: Checkpoint, val: Sequence[Example]) -> Gate:
        gate = self._gate(val, state.start, self._run("val", state.start, val))
        if not state.released:
            self._recorder.remeasured(gate.score)
        gate.restore(state.best[0], state.tries)
        self._recorder.select(gate)
        self._rng.bit_generator.state = state.rng
        return gate

    def _carried_over(self, state: Checkpoint, val: Sequence[Example]) -> Checkpoint:
        """From format 1. What was learned stands, unless only the old scores made it a gain."""
        first, last = state.best[-1], state.best[0]
        gates = {
            p: self._gate(val, p, self._run("val", p, val)) for p in dict.fromkeys([first, last])
        }
        best = state.best
        if self._recorder.record.continues:
            best = best if gates[last].score >= gates[first].score else (first,)
            self._recorder.carried_over({p: gates[p].score for p in (first, best[0])}, first)
        self._recorder.select(gates[best[0]])
        changes = {"best": best, "released": len(best) - 1, "val": gates[best[0]].score}
        state = state.model_copy(update=changes | {"format": CHECKPOINT_FORMAT})
        self._recorder.end_epoch(state)
        return state

    def _gate(self, val: Sequence[Example], start: Policy, done: Sequence[Trajectory]) -> Gate:
        run = partial(self._run, "val")
        return Gate(run, self._task.values, val, start, done, self._settings.margin)

    def _epoch(self, state: Checkpoint, gate: Gate) -> Checkpoint:
        self._models.budget.check_time()
        self._recorder.epoch = number = state.epoch + 1
        examples = self._sample()
        cases = list(zip(examples, self._run("train", gate.incumbent, examples), strict=True))
        if number == 1:
            cases += [case for case in self._heard if not (case[0].answer or case[0].answer_ids)]
        memory = Memory(state.best, self._recorder.comparisons)
        comments = [case for case in self._heard if case[1].feedback]
        epoch = Epoch(number, cases, memory, self._rng, comments)
        tried, ended = self._compare(epoch, gate), None
        accepted = gate.incumbent is not epoch.policy
        idle = 0 if accepted else state.idle + 1
        if len(examples) < len(self._task.train):
            if not (epoch.negatives or tried):
                idle = state.idle  # the next sample may have misses
        elif not (epoch.negatives or accepted):
            ended = "no training query was missed, so there is nothing to contrast"
        elif not tried:
            ended = "the evidence supports no further edit"
        return Checkpoint(
            epoch=number,
            best=(gate.incumbent, *state.best) if accepted else state.best,
            val=gate.score,
            rng=dict(self._rng.bit_generator.state),
            idle=idle,
            released=state.released,
            ended=None if self._trainer else ended,
            pending=self._due(number),
            pace=self._planner.seconds,
        )

    def _due(self, epoch: int) -> tuple[StageName, ...]:
        return self._trainer.due(epoch) if self._trainer else ()

    def _stage(self, state: Checkpoint, gate: Gate) -> Checkpoint:
        """An adapter that has been paid for gets its verdict, even out of the test's time."""
        assert self._trainer is not None
        name, policy = state.pending[0], gate.incumbent
        usage, seconds = self._planner.of_verdict(gate)
        changes: dict[str, object] = {"pending": state.pending[1:]}
        with self._models.budget.keeping(usage):
            proposal = self._trainer(name, state.epoch, policy, seconds)
        if proposal:
            self._models.budget.release()
            verdict = gate(proposal.policy)
            epoch = Epoch(state.epoch, (), Memory(state.best), self._rng)
            compared = epoch.comparison(f"{state.epoch}.{name}", proposal, verdict)
            self._recorder.compared(proposal.policy, compared, gate)
            if verdict.accepted:
                changes |= {"best": (gate.incumbent, *state.best), "val": gate.score, "idle": 0}
        return state.model_copy(update=changes | {"pace": dict(self._planner.seconds)})

    def _compare(self, epoch: Epoch, gate: Gate) -> int:
        """Put proposals to the gate until one passes. Returns how many were tried."""
        tried = 0
        for tried, proposal in enumerate(self._comparator(epoch), 1):
            name = f"{epoch.number}.{tried}"
            proposal = proposal.from_comparison(name)
            self._planner.hold_for_test(gate, proposal.policy)
            verdict = gate(proposal.policy)
            tokens = size(proposal.policy) if self._prompted else None
            compared = epoch.comparison(name, proposal, verdict, tokens)
            self._recorder.compared(proposal.policy, compared, gate)
            if verdict.accepted:
                break
            self._models.budget.check_time()
        return tried

    def _run(self, split: str, policy: Policy, examples: Sequence[Example]) -> list[Trajectory]:
        keep = self._recorder.keeper(policy, split)
        label = f"Answering {split} queries"
        among = len(self._task.val[: self._settings.val_sample]) if split == "val" else 0
        job = (self._actor, policy, self._task, examples, label, self._models, keep, among)
        run = partial(rollout, *job, saved=self._saved)
        done = self._planner.timed(policy, run) if split == "val" else run()
        if self._prompted and (split == "train" or self._recorder.is_stale):
            self._recorder.save()  # comparators read the training trajectories from the store
        return done

    def _sample(self) -> list[Example]:
        examples, size = self._shuffled(self._task.train), self._settings.sample
        heard = {example.id for example, _ in self._heard}
        first = set([e.id for e in examples if e.id in heard][: (size or 0) // 2])
        return sorted(examples, key=lambda example: example.id not in first)[:size]

    def _shuffled(self, examples: Sequence[Example]) -> list[Example]:
        return [examples[n] for n in self._rng.permutation(len(examples))]
