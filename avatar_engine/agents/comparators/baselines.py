"""The agents that `bench` sets beside a run. Those that learn see only training and validation."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from avatar_engine.agents.comparators.editor import Editor
from avatar_engine.agents.comparators.rules import UncontrastedComparator
from avatar_engine.config import SearchSettings
from avatar_engine.core.example import Example
from avatar_engine.core.playbook import Rule
from avatar_engine.core.policy import Policy
from avatar_engine.core.tokens import shorten
from avatar_engine.core.trajectory import Trajectory, success_bar
from avatar_engine.data.task import Task
from avatar_engine.models.budget import Budget
from avatar_engine.models.chat import ContextError, Request
from avatar_engine.models.model import Model
from avatar_engine.models.prompts import render
from avatar_engine.optimizer.advisor import Advisor
from avatar_engine.optimizer.gate import Run
from avatar_engine.optimizer.search import Search

_ROUNDS = 3
_TRAIN, _VAL = 20, 50
_REFLECTIONS_PER_ROUND = 2


def reflexion(task: Task, run: Run, first: Policy, model: Model) -> Policy:
    """Self-critiques of failed training attempts are kept for all later attempts.

    The original retries each test query until its label says that it is right, which no deployed
    agent can do.
    """
    policy, failing, bar = first, _some(task.train, _TRAIN), 0.0
    for number in range(_ROUNDS):
        cases = list(zip(failing, run(policy, failing), strict=True))
        bar = bar or success_bar(trajectory.score for _, trajectory in cases)
        misses = [c for c in cases if c[1].score is not None and not c[1].succeeded(bar)]
        for example, trajectory in misses[number * _REFLECTIONS_PER_ROUND :][
            :_REFLECTIONS_PER_ROUND
        ]:
            prompt = render(__file__, "reflect", example=example, trajectory=trajectory)
            with suppress(ContextError):
                lesson = Rule.saying(shorten(model(Request.of(prompt, sample=number)).text, 600))
                if lesson.text and lesson not in policy.playbook:
                    policy = policy.but(playbook=(*policy.playbook, lesson))
        if not (failing := [example for example, _ in misses]):
            break
    return policy


def without_contrast(task: Task, run: Run, first: Policy, model: Model, editor: Editor) -> Policy:
    """AvaTaR-C: the same search, but revisions come from errors alone."""
    small = replace(task, train=_some(task.train, _TRAIN), val=_some(task.val, _VAL), test=())
    known: dict[tuple[Policy, str, str], Trajectory] = {}

    def rollouts(split: str, policy: Policy, examples: Sequence[Example]) -> list[Trajectory]:
        new = [example for example in examples if (policy, split, example.id) not in known]
        for example, trajectory in zip(new, run(policy, new), strict=True):
            known[policy, split, example.id] = trajectory
        return [known[policy, split, example.id] for example in examples]

    comparator = UncontrastedComparator(editor, Advisor(model))
    settings = SearchSettings(epochs=_ROUNDS, patience=_ROUNDS)
    return Search(small, rollouts, [comparator], settings, Budget()).best([first]).incumbent


def _some(examples: Sequence[Example], count: int) -> list[Example]:
    return [examples[n] for n in np.random.default_rng(0).permutation(len(examples))[:count]]
