"""The metric `tool_calls`: the calls that an agent made, against those that its row expects."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from avatar_engine.core.data import Array
from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.core.matching import same_value
from avatar_engine.core.messages import ToolCall, parse_call
from avatar_engine.core.tokens import shorten
from avatar_engine.core.trajectory import Trajectory, exchanges

EXPECTED = "expected_calls"
"""The column that lists them."""

_MOST_NAMED = 5
_FORM = 'Write [{"name": "a_tool", "arguments": {...}}], or [] for no call.'


def expected_calls(listed: object) -> list[ToolCall]:
    """From a list of names, of objects with a name and perhaps arguments, or of OpenAI's calls."""
    if not isinstance(listed, list | tuple):
        problem = "is empty" if listed in (None, "") else "is not a list"
        raise InputError(f"{EXPECTED} {problem}. {_FORM}")
    return [*map(_call, listed)]


def score(
    example: Example,
    expected: Sequence[ToolCall],
    trajectory: Trajectory,
    ordered: bool = False,
    free_tools: Collection[str] = (),
) -> tuple[float, str | None]:
    """The F1 of the calls made against those expected, and feedback.

    A call matches if it has the name and all the arguments that are given. A call that failed did
    nothing, and is left out. So are the extra calls of `free_tools`.
    """
    made = _made(example, trajectory)
    fits = np.array([[_fits(call, wanted) for call in made] for wanted in expected], dtype=float)
    fits = fits.reshape(len(expected), len(made))
    # Of two matchings of a size, the better one leaves over the calls that cost nothing.
    costly = np.array([call.name not in free_tools for call in made], dtype=float)
    pairs = (_in_order if ordered else _in_any_order)(fits * (1 + costly / (1 + len(made))))
    missed = [n for n in range(len(expected)) if n not in pairs]
    left = [n for n in range(len(made)) if n not in pairs.values()]
    extra = [n for n in left if costly[n]]
    if not (missed or extra):
        return 1.0, None
    misplaced = [n for n in missed if fits[n, left].any()]
    problems = {
        "Missed": [expected[n] for n in missed if n not in misplaced],
        "Out of order": [expected[n] for n in misplaced],
        "Not expected": [made[n] for n in extra if not fits[misplaced, n].any()],
    }
    feedback = " ".join(f"{what}: {_listed(calls)}." for what, calls in problems.items() if calls)
    return 2 * len(pairs) / (2 * len(pairs) + len(missed) + len(extra)), feedback


def _call(given: object) -> ToolCall:
    about: Any = (given.get("function") or given) if isinstance(given, Mapping) else {"name": given}
    if not (isinstance(about, Mapping) and isinstance(about.get("name"), str)):
        raise InputError(f"{EXPECTED} has a call with no name. {_FORM}")
    # Under a misspelt key the arguments would go unchecked.
    if others := [key for key in about if key in ("args", "kwargs", "parameters", "input")]:
        raise InputError(f"{EXPECTED} has a call with the key {others[0]!r}. {_FORM}")
    if isinstance(arguments := about.get("arguments"), Mapping):
        return ToolCall(about["name"], json.loads(json.dumps(dict(arguments), default=str)))
    if (call := parse_call(about["name"], arguments)).raw is not None:
        raise InputError(f"the arguments of {call.name} in {EXPECTED} are not an object. {_FORM}")
    return call


def _made(example: Example, trajectory: Trajectory) -> list[ToolCall]:
    """Without those in the history that it was given. A call handed to the caller counts."""
    earlier = {call.id for message in example.messages for call in message.calls if call.id}
    return [
        each.call
        for each in exchanges(trajectory.messages)
        if each.call and each.call.id not in earlier and not each.as_step().error
    ]


def _fits(call: ToolCall, wanted: ToolCall) -> bool:
    """A null stands for any value: a Parquet file gives each call the keys of all the others."""
    given = {name: value for name, value in wanted.arguments.items() if value is not None}
    return call.name == wanted.name and all(
        same_value(call.arguments.get(name), value) for name, value in given.items()
    )


def _in_any_order(weights: Array) -> dict[int, int]:
    """The heaviest matching of rows to columns."""
    from scipy.optimize import linear_sum_assignment

    rows, columns = linear_sum_assignment(weights, maximize=True)
    return {int(r): int(c) for r, c in zip(rows, columns, strict=True) if weights[r, c]}


def _in_order(weights: Array) -> dict[int, int]:
    """The heaviest matching in which both keep their order: a longest common subsequence."""
    best = np.zeros((weights.shape[0] + 1, weights.shape[1] + 1))
    for (r, c), weight in np.ndenumerate(weights):
        best[r + 1, c + 1] = max(best[r, c] + weight, best[r, c + 1], best[r + 1, c])
    pairs, (r, c) = {}, weights.shape
    while r and c:
        if best[r, c] == best[r - 1, c]:
            r -= 1
        elif best[r, c] == best[r, c - 1]:
            c -= 1
        else:
            r, c = r - 1, c - 1
            pairs[r] = c
    return pairs


def _listed(calls: Sequence[ToolCall]) -> str:
    def written(arguments: Mapping[str, Any]) -> str:
        return shorten(json.dumps(arguments, ensure_ascii=False, default=str), 200)

    named = [f"{c.name} {written(c.arguments)}" if c.arguments else c.name for c in calls]
    more = [f"and {len(named) - _MOST_NAMED} more"] if len(named) > _MOST_NAMED else []
    return "; ".join([*named[:_MOST_NAMED], *more])
