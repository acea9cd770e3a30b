"""What the metrics read from a task and its rows: expected calls, a rubric and ratings."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress

from avatar_engine.core import tool_calls
from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.core.messages import ToolCall
from avatar_engine.data.rows import as_text, literal_list, nested

Rubric = str | Sequence[str] | Mapping[str, str]
"""One criterion, several, or several by name."""

RATED = "rated_answer"
"""The column of an answer that has been given a `RATING`, to check a rubric's judge by."""
RATING = "rating"

_RATINGS = dict.fromkeys(("true", "yes", "pass", "good"), 1.0)
_RATINGS |= dict.fromkeys(("false", "no", "fail", "bad"), 0.0)


def calls_of(example: Example) -> list[ToolCall]:
    """A table's cell has the list as text."""
    cell = nested(example.meta.get(tool_calls.EXPECTED))
    if isinstance(cell, str) and (names := literal_list(cell.strip())) is not None:
        cell = names
    elif isinstance(cell, str):
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    return tool_calls.expected_calls(cell)


def criteria_of(rubric: Rubric) -> dict[str, str]:
    """Each by its name."""
    listed = [rubric] if isinstance(rubric, str) else rubric
    if isinstance(listed, list | tuple):
        listed = {f"criterion {number}": text for number, text in enumerate(listed, 1)}
    texts = listed.values() if isinstance(listed, Mapping) else ()
    if not (texts and all(isinstance(text, str) and text.strip() for text in texts)):
        raise InputError(
            'the metric rubric needs its criteria as text, such as rubric = ["It is polite."].'
        )
    return dict(listed)  # type: ignore[arg-type]


def rating_of(example: Example) -> float | None:
    """From 0 to 1, or None if the row has none."""
    if not (written := as_text(example.meta.get(RATING)).lower()) or RATED not in example.meta:
        return None
    with suppress(ValueError):
        if 0 <= (rating := _RATINGS[written] if written in _RATINGS else float(written)) <= 1:
            return rating
    raise InputError(f"the {RATING} {written[:30]!r} is not pass, fail or a number from 0 to 1.")
