"""The optimization loop: act, contrast, propose, gate, remember."""

import time
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from avatar_engine.actors.rollouts import Acts, rollout, scores
from avatar_engine.core.comparison import Comparison, Verdict
from avatar_engine.core.example import Example
from avatar_engine.core.policy import Policy, Proposal
from avatar_engine.core.record import Outcome
from avatar_engine.core.stats import paired
from avatar_engine.core.trajectory import Trajectory
from avatar_engine.optimizer.bench import means
from avatar_engine.optimizer.comparators import Comparator, Epoch
from avatar_engine.optimizer.gate import Gate
from avatar_engine.optimizer.journal import Journal
from avatar_engine.optimizer.memory import Memory
from avatar_engine.runs.settings import Settings
from avatar_engine.task.task import Task


class Loop:
    def __init__(
        self,
        task: Task,
        actor: Acts,
        comparator: Comparator,
        settings: Settings,
        journal: Journal,
        started: float,
    ) -> None:
        self._task, self._actor, self._comparator = task, actor, comparator
        self._settings, self._journal = settings, journal
        self._rng = np.random.default_rng(settings.seed)
        self._deadline = started + (settings.max_time or np.inf)

    def run(self, baselines: Mapping[str, Policy]) -> None:
        gate = self._start(baselines)
        memory = Memory(gate.incumbent)
        why = self._epochs(gate, memory)
        self._journal.finish(why, self._test(memory) if self._task.test else None)

    def _start(self, baselines: Mapping[str, Policy]) -> Gate:
        """The first incumbent is the baseline that does best on validation."""
        val = self._shuffled(self._task.val)
        results = {name: self._run("val", policy, val) for name, policy in baselines.items()}
        mean = {name: float(np.mean(scores(done))) for name, done in results.items()}
        best = max(mean, key=lambda name: mean[name])
        self._journal.start(best, baselines, mean)
        run = partial(self._run, "val")
        return Gate(run, val, baselines[best], results[best], self._settings.margin)

    def _epochs(self, gate: Gate, memory: Memory) -> str:
        """Returns why the search stopped."""
        idle = 0
        for number in range(1, self._settings.epochs + 1):
            if time.monotonic() > self._deadline:
                return "the time limit was reached"
            self._journal.epoch = number
            examples = self._shuffled(self._task.train)[: self._settings.sample]
            cases = list(zip(examples, self._run("train", gate.incumbent, examples), strict=True))
            epoch = Epoch(
                policy=gate.incumbent,
                positives=[case for case in cases if case[1].score == 1],
                negatives=[case for case in cases if case[1].score not in (1, None)],
                memory=memory,
                rng=self._rng,
            )
            tried = self._compare(epoch, gate) if epoch.negatives else 0
            self._journal.end_epoch()
            idle = idle + 1 if gate.incumbent is epoch.policy else 0
            if not epoch.negatives:
                return "no training query was missed, so there is nothing to contrast"
            if not tried and len(examples) == len(self._task.train):
                return "the evidence supports no further edit"
            if idle >= self._settings.patience:
                return f"nothing helped for {idle} epoch{'s' * (idle > 1)}"
        return "the last epoch was reached"

    def _compare(self, epoch: Epoch, gate: Gate) -> int:
        """Put proposals to the gate until one passes. Returns how many were tried."""
        tried = 0
        for tried, proposal in enumerate(self._comparator(epoch), 1):
            name = f"{self._journal.epoch}.{tried}"
            proposal = proposal.from_comparison(name)
            verdict = gate(proposal.policy)
            epoch.memory.note(proposal, verdict)
            self._journal.compared(
                proposal.policy, self._comparison(name, epoch, proposal, verdict)
            )
            if verdict.accepted or time.monotonic() > self._deadline:
                break
        return tried

    def _comparison(
        self, name: str, epoch: Epoch, proposal: Proposal, verdict: Verdict
    ) -> Comparison:
        return Comparison(
            id=name,
            epoch=self._journal.epoch,
            incumbent=epoch.policy.id,
            candidate=proposal.policy.id,
            positives=len(epoch.positives),
            negatives=len(epoch.negatives),
            diagnosis=proposal.diagnosis,
            added=proposal.added,
            removed=proposal.removed,
            evidence=proposal.evidence,
            verdict=verdict,
        )

    def _test(self, memory: Memory) -> Outcome:
        """The only use of the test split, once every choice has been made."""
        first, last = memory.best[-1], memory.best[0]
        plain = next(p for p in memory.best if all(x.recipe.tool != "prior" for x in p.program))
        done = {
            policy: self._run("test", policy, self._task.test)
            for policy in dict.fromkeys([first, plain, last])
        }
        return Outcome(
            before=means(self._task, done[first]),
            after=means(self._task, done[last]),
            gain=paired(scores(done[last]), scores(done[first])),
            without_priors=None if plain is last else float(np.mean(scores(done[plain]))),
        )

    def _run(self, split: str, policy: Policy, examples: Sequence[Example]) -> list[Trajectory]:
        done = rollout(self._actor, policy, self._task, examples, f"Answering {split} queries")
        self._journal.trajectories(policy, split, examples, done)
        return done

    def _shuffled(self, examples: Sequence[Example]) -> list[Example]:
        return [examples[n] for n in self._rng.permutation(len(examples))]
