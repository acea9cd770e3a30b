"""Adaptive sampling: spending RL's rollouts, and its gradients, where rewards differ.

A trained student gets most questions always right or always wrong, and neither kind teaches it
anything. Its misses are also its longest rollouts, and mostly go wrong at one call.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import quantiles

import numpy as np

from avatar_engine.agents.hook import Hook
from avatar_engine.agents.loop import Episode
from avatar_engine.core.data import Array
from avatar_engine.core.example import Example
from avatar_engine.core.messages import ToolCall, ToolResult
from avatar_engine.core.queries import query_key
from avatar_engine.core.trajectory import Step, Trajectory
from avatar_engine.models.chat import Sampled
from avatar_engine.tools.tool import Result
from avatar_engine.train.luck import is_unshown
from avatar_engine.train.pool import Pool

FIRST_LOOK = 8
"""The rollouts after which a question that is always right gets no more."""
GIVEN_UP = "it was given up, as no result held the answer"
LEAST_SPREAD = 0.04
"""Of the built-in reward: about what one more call costs."""

_UNSOLVED, _SOLVED = 1.0, 0.3
_AFTER_DIFFERING, _AFTER_EQUAL = 1.0, 0.1
_MOST_DISTINCT = 3  # on each side of a group's mean
_MOST_FAILED = 2
_ENOUGH = 20  # successes, to tell what is usual
_LEAST_CAP = 64


def first_chances(examples: Sequence[Example], pool: Pool) -> list[float]:
    """How much each question is worth drawing. Fine-tuning has taught those with a success."""
    solved = {query_key(example) for example, _ in pool.successes()}
    return [_SOLVED if query_key(example) in solved else _UNSOLVED for example in examples]


def next_chance(chance: float, rewards_differed: bool) -> float:
    return _AFTER_DIFFERING if rewards_differed else max(chance * _AFTER_EQUAL, 1e-6)


def drawn(chances: Sequence[float], count: int, rng: np.random.Generator) -> list[int]:
    shares = np.array(chances) / sum(chances)
    return rng.choice(len(shares), min(count, len(shares)), replace=False, p=shares).tolist()


def usual_calls(pool: Pool) -> int | None:
    """The most calls that nearly any success makes, if their results hold their answers."""
    counts = [len(row.steps) for example, row in pool.successes() if example.answer]
    return _usual(counts) if pool.luck.expects_answers_shown else None


def longest_turn(pool: Pool) -> int | None:
    """Twice the tokens of nearly any success. One rambling rollout holds up its whole batch."""
    usual = _usual([row.output_tokens for _, row in pool.successes()])
    return usual and max(2 * usual, _LEAST_CAP)


def _usual(amounts: Sequence[int]) -> int | None:
    return max(1, round(quantiles(amounts, n=20)[-1])) if len(amounts) >= _ENOUGH else None


@dataclass
class GivingUp(Hook):
    """Ends a rollout that could now be right only by luck, or that keeps failing."""

    calls: int

    def after_call(
        self, episode: Episode, call: ToolCall, output: Result, result: ToolResult
    ) -> ToolResult:
        steps = [
            *episode.steps,
            Step("", call.name, call.arguments, output.text, error=result.error),
        ]
        failed = sum(step.error is not None for step in steps)
        is_spent = len(steps) - failed >= self.calls or failed >= _MOST_FAILED
        if is_spent and is_unshown(episode.example, steps):
            episode.end("step_limit", GIVEN_UP)
        return result


def to_blame(turns: Sequence[Sampled], miss: Trajectory) -> list[Sampled]:
    """A miss up to its first failed call. What it does after that is not why it missed."""
    replies = 0
    for message in miss.messages:
        replies += message.role == "assistant"
        if any(result.error for result in message.results):
            return list(turns[:replies])
    return list(turns)


def thinned(rollouts: Sequence[list[Sampled]], gains: Array) -> list[tuple[list[Sampled], float]]:
    """The distinct rollouts that weigh most on each side, with that side's whole advantage."""
    alike = defaultdict[tuple[object, ...], list[int]](list)
    for number, turns in enumerate(rollouts):
        alike[(gains[number] > 0, *(tuple(turn.tokens) for turn in turns))].append(number)
    merged = [(rollouts[own[0]], float(gains[own].sum())) for own in alike.values()]
    kept = []
    for sign in (1, -1):
        side = sorted((x for x in merged if sign * x[1] > 0), key=lambda x: -abs(x[1]))
        whole, part = (sum(gain for _, gain in some) for some in (side, side[:_MOST_DISTINCT]))
        kept += [(turns, gain * whole / part) for turns, gain in side[:_MOST_DISTINCT]]
    return kept
