"""Curriculum RL: rounds of sampling and clipped policy updates, with a decaying sigma."""

import math
import shutil
from collections.abc import Sequence

import numpy as np

from avatar_engine.core.data import Array
from avatar_engine.core.progress import Advance, progress
from avatar_engine.models.budget import BudgetError
from avatar_engine.models.model import Model
from avatar_engine.train import adaptive, rewards
from avatar_engine.train.grading import AdaptiveGrader, Grader
from avatar_engine.train.groups import Group, Sampler
from avatar_engine.train.losses import Item, chosen
from avatar_engine.train.pareto import pareto_select
from avatar_engine.train.rewards import GradedGroup
from avatar_engine.train.stage import StageTrainer

_RATE = 1e-4
_PROBING = 0.4  # of a round's time
_KEPT = 0.5  # of the questions probed
_SIZES = {"cuda": (1024, 64)}
_SMALL_SIZES = (128, 16)
"""Questions in a round's pool, and in a batch."""


class CurriculumRL:
    """A round takes its questions adaptively, by Pareto sampling, or else at random."""

    def __init__(self, trainer: StageTrainer, reward: rewards.Reward | None) -> None:
        self._trainer, self._context, self._state = trainer, trainer.context, trainer.state
        self._settings, self._reward = trainer.context.settings.rl, reward
        pool, batch = _SIZES.get(trainer.student.device.type, _SMALL_SIZES)
        self._pool, self._batch = self._settings.pool or pool, self._settings.batch or batch
        self._live = trainer.context.folder.training / "live"
        self._sampler: tuple[int, Model] | None = None
        self._seen: list[Array] = []
        self._is_adaptive = self._settings.adaptive and not self._settings.pareto
        self._grader = Grader(self._context, reward)
        if self._is_adaptive:
            stored, train = self._context.pool(), self._context.task.train
            self._state.chances = self._state.chances or adaptive.first_chances(train, stored)
            self._grader = self._grader if reward else AdaptiveGrader(self._context, stored)

    def run(self) -> list[str]:
        """Returns notes on how it went."""
        state, rounds = self._state, self._settings.rounds
        take_round = self._adaptive_round if self._is_adaptive else self._round
        try:
            with progress("RL", 100) as advance:
                while state.round < rounds and self._trainer.timed < 1:
                    take_round(advance)
                    state.round += 1
                    state.questions, state.position, state.probed = None, 0, {}
        except BudgetError as error:
            if not state.steps:
                raise
            return [f"It ended early: {error}."]
        finally:
            shutil.rmtree(self._live, ignore_errors=True)
        return [] if state.steps else [f"Nothing was learned: {self._why_not()}."]

    def _adaptive_round(self, advance: Advance) -> None:
        """It ends early once half a pool of questions in a row have had nothing to teach."""
        state, settings = self._state, self._settings
        size = min(self._pool, len(state.chances))
        batches, idle = math.ceil(settings.passes * size / self._batch), 0
        while state.position < batches and idle < size / 2 and self._has_time:
            numbers = adaptive.drawn(state.chances, self._batch, self._rng("draw", state.position))
            groups = self._sample(numbers, "batch", state.position)
            for number, group in zip(numbers, groups, strict=True):
                teaches = bool(self._grader.advantages(group).any())
                state.chances[number] = adaptive.next_chance(state.chances[number], teaches)
                idle = 0 if teaches else idle + 1
            values = self._learn(groups)
            state.position += 1
            done = (state.round + state.position / batches) / settings.rounds
            self._trainer.report(advance, done, values)

    def _round(self, advance: Advance) -> None:
        state, settings = self._state, self._settings
        if state.questions is None:
            train = self._context.task.train
            pool = self._rng("pool").permutation(len(train))[: self._pool].tolist()
            state.questions = self._probe(pool, advance) if settings.pareto else pool
        laps = [self._rng("lap", n).permutation(state.questions) for n in range(settings.passes)]
        batches = [
            lap[n : n + self._batch] for lap in laps for n in range(0, len(lap), self._batch)
        ]
        while state.position < len(batches) and self._has_time:
            numbers = batches[state.position].tolist()
            known = [state.probed.pop(n) for n in numbers if n in state.probed]
            values = self._learn(known or self._sample(numbers, "batch", state.position))
            state.position += 1
            within = state.position / len(batches)
            within = _PROBING + (1 - _PROBING) * within if settings.pareto else within
            self._trainer.report(advance, (state.round + within) / settings.rounds, values)

    @property
    def _passed(self) -> float:
        """The share of this round's time that is gone."""
        return self._trainer.timed * self._settings.rounds - self._state.round

    @property
    def _has_time(self) -> bool:
        """For one more batch. A round has at least one."""
        return self._passed < 1 or not self._state.position

    def _probe(self, pool: Sequence[int], advance: Advance) -> list[int]:
        """The rollouts that choose the questions are also the first to be learned from."""
        state, found = self._state, self._state.probed
        while len(found) < len(pool) and (self._passed < _PROBING or not found):
            numbers = pool[len(found) : len(found) + self._batch]
            found |= zip(numbers, self._sample(numbers, "probe", len(found)), strict=True)
            within = _PROBING * len(found) / len(pool)
            self._trainer.report(advance, (state.round + within) / self._settings.rounds, {})
        spreads = np.array([self._spread(group) for group in found.values()])
        kept = pareto_select(spreads, max(self._batch, round(_KEPT * len(found))))
        state.probed = {pool[n]: found[pool[n]] for n in kept}
        self._fill_logprobs([*state.probed.values()])
        return [*state.probed]

    def _spread(self, group: GradedGroup) -> tuple[float, float]:
        """With the user's own reward, that stands for correctness."""
        own = np.array(group.rewards)
        if (known := ~np.isnan(own)).sum() < 2:
            return 0.0, 0.0
        scores = own if self._reward else np.nan_to_num(group.scores)
        calls = np.array(group.calls)[known] if np.ptp(own[known]) else [0]
        return round(float(np.std(scores[known])), 9), round(float(np.std(calls)), 9)

    def _sample(self, numbers: Sequence[int], *purpose: object) -> list[GradedGroup]:
        groups = [Group(self._context.task.train[number]) for number in numbers]
        grader, size, round = self._grader, self._settings.group, self._state.round
        policy, rng = self._trainer.policy, self._rng(*purpose)
        sampler = Sampler(self._context, policy, self._model(), rng, grader.hooks)
        sampler.fill(groups, grader.first_look(size))
        sampler.fill([group for group in groups if not grader.is_mastered(group, round)], size)
        graded = [grader.graded(group, round) for group in groups]
        self._seen += [np.array(group.rewards) for group in graded]
        return graded

    def _model(self) -> Model:
        """The back end gets the adapter anew after each update, under a new name."""
        trainer, steps = self._trainer, self._state.steps
        if self._sampler is None or self._sampler[0] != steps:
            shutil.rmtree(self._live, ignore_errors=True)
            folder = (
                str(trainer.student.save(self._live)) if steps else trainer.student.spec.adapter
            )
            model = self._context.models.variant(
                "actor",
                cached=False,
                adapter=folder,
                temperature=self._settings.temperature,
                max_output_tokens=self._grader.max_output_tokens,
            )
            self._sampler = steps, model
        return self._sampler[1]

    def _learn(self, batch: Sequence[GradedGroup]) -> dict[str, float]:
        settings, trainer = self._settings, self._trainer
        self._fill_logprobs(batch)
        lessons = [items for group in batch if (items := self._items(group))]
        rate, losses = trainer.rate(settings.learning_rate, _RATE), []
        for part in range(min(settings.updates, len(lessons))):
            items = [item for lesson in lessons[part :: settings.updates] for item in lesson]
            warm = min(1, (self._state.steps + 1) / 4)
            losses.append(trainer.step(items, rate * warm, settings.clip, settings.temperature))
        values = {
            "reward": np.concatenate([group.rewards for group in batch]),
            "score": np.concatenate([group.scores for group in batch]),
            "calls": np.concatenate([group.calls for group in batch]),
            "loss": np.array(losses),
        }
        return {k: float(np.nanmean(v)) for k, v in values.items() if not np.isnan(v).all()}

    def _items(self, group: GradedGroup) -> list[Item]:
        """Every chosen token gets its rollout's advantage, so a shared prefix gets their sum."""
        items: list[Item] = []
        gains = self._grader.advantages(group)
        weighted = [*zip(group.turns, gains.tolist(), strict=True)]
        if self._is_adaptive:
            weighted = adaptive.thinned(group.turns, gains)
        for rollout, gain in weighted:
            turns = [Item(turn, gain) for turn in rollout if chosen(turn)]
            if gain and turns and self._trainer.fits(turns):
                items += turns
                self._state.rows += 1
        return sorted(items, key=lambda item: list(item.turn.prompt))

    def _fill_logprobs(self, batch: Sequence[GradedGroup]) -> None:
        """What the back end did not give is computed, before any update moves the weights."""
        limit, student = self._context.settings.train.max_length, self._trainer.student
        places = [
            (turns, number)
            for group in batch
            if self._grader.advantages(group).any()
            for turns in group.turns
            for number, turn in enumerate(turns)
            if turn.logprobs is None and chosen(turn) and len(turn.prompt) < limit
        ]
        found = student.logprobs([turns[n] for turns, n in places], self._settings.temperature)
        for (turns, number), turn in zip(places, found, strict=True):
            turns[number] = turn

    def _why_not(self) -> str:
        known = [each[~np.isnan(each)] for each in self._seen]
        if not known:
            return "there was no time or round for a rollout"
        if self._state.dropped:
            return "the rollouts were too long"
        if not any(len(each) > 1 for each in known):
            return "no question had two rollouts with a reward"
        if any(len(each) and np.ptp(each) for each in known):
            return "no question had both a success and a rollout that was clearly worse"
        return "the rollouts of each question had equal rewards"

    def _rng(self, *purpose: object) -> np.random.Generator:
        return self._context.rng("rl", self._context.recorder.epoch, self._state.round, *purpose)
