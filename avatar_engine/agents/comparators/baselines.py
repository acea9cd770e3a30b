"""The agents that `bench` sets beside a run. Those that learn see only training and validation."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from avatar_engine.agents.comparators.editing import Editor
from avatar_engine.agents.comparators.rules import UncontrastedComparator
from avatar_engine.core.example import Example
from avatar_engine.core.playbook import Rule
from avatar_engine.core.policy import Policy
from avatar_engine.core.tokens import shorten
from avatar_engine.data.task import Task
from avatar_engine.models.chat import ContextError, Request
from avatar_engine.models.model import Model
from avatar_engine.models.prompts import render
from avatar_engine.optimizer.advisor import Advisor
from avatar_engine.optimizer.epoch import Epoch
from avatar_engine.optimizer.gate import Gate, Run
from avatar_engine.optimizer.memory import Memory

_ROUNDS = 3
_TRAIN, _VAL = 20, 50
_REFLECTIONS_PER_ROUND = 2


def reflexion(task: Task, run: Run, first: Policy, model: Model) -> Policy:
    """Self-critiques of failed training attempts are kept for all later attempts.

    The original retries each test query until its label says that it is right, which no deployed
    agent can do.
    """
    policy, failing = first, _some(task.train, _TRAIN)
    for number in range(_ROUNDS):
        cases = zip(failing, run(policy, failing), strict=True)
        misses = [case for case in cases if case[1].score not in (1, None)]
        for example, done in misses[number * _REFLECTIONS_PER_ROUND :][:_REFLECTIONS_PER_ROUND]:
            prompt = render(__file__, "reflect", example=example, done=done)
            with suppress(ContextError):
                lesson = Rule.saying(shorten(model(Request.of(prompt, sample=number)).text, 600))
                if lesson.text and lesson not in policy.playbook:
                    policy = policy.but(playbook=(*policy.playbook, lesson))
        if not (failing := [example for example, _ in misses]):
            break
    return policy


def without_contrast(task: Task, run: Run, first: Policy, model: Model, editor: Editor) -> Policy:
    """AvaTaR-C: the same gate, but revisions come from errors alone."""
    train, val = _some(task.train, _TRAIN), _some(task.val, _VAL)
    gate = Gate(run, task.values, val, first, run(first, val), margin=0.5)
    comparator, rng = UncontrastedComparator(editor, Advisor(model)), np.random.default_rng(0)
    done = {}
    for number in range(1, _ROUNDS + 1):
        if gate.incumbent not in done:
            done[gate.incumbent] = run(gate.incumbent, train)
        cases = list(zip(train, done[gate.incumbent], strict=True))
        for proposal in comparator(Epoch(number, cases, Memory([gate.incumbent]), rng)):
            gate(proposal.policy)
    return gate.incumbent


def _some(examples: Sequence[Example], count: int) -> list[Example]:
    return [examples[n] for n in np.random.default_rng(0).permutation(len(examples))[:count]]
