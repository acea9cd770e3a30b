"""ET-Agent's reward for a group of rollouts, and their advantages. NaN stands for none."""

import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import expit

from avatar_engine.core.data import Array
from avatar_engine.core.errors import AvatarError, InputError
from avatar_engine.core.example import Example
from avatar_engine.core.trajectory import Trajectory
from avatar_engine.data.own_code import METRIC_SECONDS, run_module, with_timeout
from avatar_engine.models import keys
from avatar_engine.models.chat import Sampled
from avatar_engine.tools.tool import resolve_async

Reward = Callable[[Example, Trajectory], Any]

IN_PYTHON = "(a Python function)"
_BAD_FORM = ("format", "malformed", "unknown_tool")
_TINY = 1e-6


def shaped(group: Sequence[Trajectory], sigma_calls: float, sigma_length: float) -> Array:
    """Correctness, less for more calls or words than the group's mean, and -1 for a bad form."""
    scores = np.array([trajectory.score for trajectory in group], dtype=float)
    if not (scored := ~np.isnan(scores)).any():
        return scores
    calls = np.array([trajectory.tool_calls for trajectory in group], dtype=float)
    length = np.array([trajectory.output_tokens for trajectory in group], dtype=float)
    extra_length = (length - length[scored].mean()) / (length[scored].std() or math.inf)
    lean = (
        4
        * expit(-sigma_calls * (calls - calls[scored].mean()))
        * expit(-sigma_length * extra_length)
    )
    bad = [d.status != "ok" or any(step.error in _BAD_FORM for step in d.steps) for d in group]
    return scores * lean - np.array(bad)


def advantages(rewards: Array, least_deviation: float = 0) -> Array:
    """A missing reward is left out of the baseline, and has no advantage."""
    known = rewards[~np.isnan(rewards)]
    if len(known) < 2 or np.ptp(known) < _TINY:
        return np.zeros(len(rewards))
    return np.nan_to_num((rewards - known.mean()) / max(known.std(ddof=1) + _TINY, least_deviation))


def from_user(
    reward: Reward, example: Example, group: Sequence[Trajectory], seconds: float = METRIC_SECONDS
) -> Array:
    """The user's reward. It is not asked about a rollout that met an outage."""

    def call(trajectory: Trajectory) -> object:
        try:
            return None if trajectory.score is None else resolve_async(reward(example, trajectory))
        except (Exception, SystemExit) as error:
            message = keys.scrub(f"{type(error).__name__}: {error}")
            raise AvatarError(
                f"the reward function failed on example {example.id}: {message}"
            ) from error

    values = []
    for trajectory in group:
        value = with_timeout(seconds, "the reward function", partial(call, trajectory))
        if value is not None and not (
            isinstance(value, numbers.Real | np.bool_) and abs(value) != math.inf
        ):
            raise InputError(
                f"the reward function gave {value!r:.80} for example {example.id}. It must give a "
                "finite number, or None for no reward."
            )
        values.append(value)
    return np.array(values, dtype=float)


def located(spec: str) -> str:
    """`FILE.py` or `FILE.py:NAME`, so that it is found from any folder."""
    file, name = _split(spec)
    return f"{file.resolve()}:{name}"


def load(spec: str) -> Reward:
    if spec == IN_PYTHON:
        raise InputError("this run's reward was given in Python. Pass it again, with reward=.")
    file, name = _split(spec)
    if not file.is_file():
        raise InputError(f"there is no file {file}. Give the reward as FILE.py or FILE.py:NAME.")
    if not callable(function := getattr(run_module(file), name, None)):
        raise InputError(f"{file} has no function {name}(example, trajectory).")
    return function


def _split(spec: str) -> tuple[Path, str]:
    file, _, name = spec.rpartition(":")
    return (
        (Path(file).expanduser(), name)
        if file and name.isidentifier()
        else (Path(spec).expanduser(), "reward")
    )


@dataclass
class GradedGroup:
    """What is learned from a group, rollout by rollout. A score or reward may be NaN."""

    turns: list[list[Sampled]]
    scores: list[float]
    calls: list[int]
    rewards: list[float]
