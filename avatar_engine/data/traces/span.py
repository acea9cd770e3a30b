"""The one form into which each tracing tool's export is read."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

from avatar_engine.core.errors import InputError
from avatar_engine.data.logged import Tokens

Kind = Literal["model", "tool", "agent", "other"]
"""An "agent" is any step of an application that uses models. An "other" may have none at all."""


@dataclass(frozen=True, kw_only=True)
class Span:
    """`input`, `output`, `system` and `tools` are as they were logged. Times are in seconds.

    `call_id` is that of the call which a tool answered. Traces of one `session` are one task, as
    are those of one example of a data set. `expected` is the right answer.
    """

    trace: str
    id: str
    parent: str = ""
    kind: Kind = "agent"
    name: str = ""
    start: float = 0.0
    end: float = 0.0
    input: Any = None
    output: Any = None
    system: Any = None
    tools: Any = None
    call_id: str = ""
    tokens: Tokens = field(default=Tokens())
    cost: float = 0.0
    error: str = ""
    session: str = ""
    expected: Any = None

    @property
    def seconds(self) -> float:
        return round(max(0.0, self.end - self.start), 6) if self.start else 0.0


@dataclass(frozen=True)
class Score:
    """A judgement of a trace, or of one `span` in it: a number, a verdict or only a `comment`."""

    trace: str
    name: str
    value: Any
    comment: str = ""
    span: str = ""


def folded(row: Mapping[str, Any]) -> dict[str, Any]:
    """With traceId and trace_id both as "traceid", and without the empty fields."""
    filled = ((name, x) for name, x in row.items() if not (x is None or (type(x) is str and not x)))
    return {name.lower().replace("_", ""): value for name, value in filled}


def seconds_of(moment: Any) -> float:
    """Since 1970, from a date with its time, or from a count of seconds or parts of one."""
    if moment in (None, ""):
        return 0.0
    if re.fullmatch(r"\d{1,20}(\.\d+)?", str(moment)):
        seconds = float(moment)
        while seconds > 1e11:
            seconds /= 1000
        return seconds
    try:
        parsed = datetime.fromisoformat(str(moment))
    except ValueError:
        raise InputError(
            f"the time {str(moment)[:40]!r} is not written like 2025-01-31T09:30:00. Import the "
            "file as it was exported."
        ) from None
    return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()


def dollars(value: Any) -> float:
    return float(value) if re.fullmatch(r"\d{1,9}(\.\d*)?(e-\d+)?", str(value), re.I) else 0.0
