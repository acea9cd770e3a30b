"""Whose failure it is.

The actor's own failures are scored: a malformed call, a call that its tool rejects, an empty or cut
reply. An outage of a model's server, or of the service behind a tool, says nothing about the
policy. It is not scored, and the episode is tried again. A query that stays unscored, by an outage
or because the server refuses it, can never make a gain.
"""

import errno
import socket
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from avatar_engine.core.example import UNRANKED, Example
from avatar_engine.core.trajectory import Step, Trajectory

_ATTEMPTS_FOR_A_TOOL = 5
_UNREACHABLE = {errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH}
_TRANSPORT_ERRORS = {
    "ConnectionError",  # Python, requests, redis, botocore
    "TimeoutError",  # Python, urllib3, redis
    "Timeout",  # requests
    "ChunkedEncodingError",  # requests
    "NetworkError",  # httpx
    "TimeoutException",  # httpx
    "RemoteProtocolError",  # httpx
    "ClientConnectionError",  # aiohttp
    "APIConnectionError",  # openai, anthropic
    "ConnectionFailure",  # pymongo
}
"""By name, since a tool may use any client, and none of them can be imported here."""


def is_outage_status(status: int) -> bool:
    """Whether an HTTP status blames the service, and not the request."""
    return status in (408, 429) or status >= 500


def is_outage(error: BaseException | None) -> bool:
    """Whether an exception, or one that it was raised from, says that a service is down."""
    seen: list[BaseException] = []
    while error is not None and error not in seen:
        if (status := _http_status(error)) is not None:
            return is_outage_status(status)
        if isinstance(error, socket.gaierror) or getattr(error, "errno", None) in _UNREACHABLE:
            return True
        if any(kind.__name__ in _TRANSPORT_ERRORS for kind in type(error).__mro__):
            return True
        if isinstance(error, BaseExceptionGroup):
            return any(map(is_outage, error.exceptions))
        seen.append(error)
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return False


def tool_outage(trajectory: Trajectory) -> Step | None:
    return next((step for step in trajectory.all_steps() if step.error == "outage"), None)


def attributed(trajectory: Trajectory) -> Trajectory:
    """An episode in which a tool's service was down is an outage, whatever the model made of it."""
    if step := tool_outage(trajectory):
        message = step.given.removeprefix("Error: ")[:300]
        return replace(
            trajectory, status="outage", error=f"the service behind {step.tool} failed: {message}"
        )
    return trajectory


def attempts_allowed(trajectory: Trajectory) -> int:
    """How many times an episode that ends like this is run.

    A model's client has retried already. A tool that ran out of time may have been down, or have
    been given a hopeless call: only if that happens twice is it the actor's doing.
    """
    if tool_outage(trajectory):
        return _ATTEMPTS_FOR_A_TOOL
    timed_out = any(step.error == "timeout" for step in trajectory.all_steps())
    return 2 if trajectory.status == "outage" or timed_out else 1


class Paired(NamedTuple):
    """Two policies' trajectories, all scored, on the `examples` that were at these `positions`."""

    positions: list[int]
    examples: list[Example]
    before: list[Trajectory]
    after: list[Trajectory]


def paired(
    examples: Sequence[Example], before: Sequence[Trajectory], after: Sequence[Trajectory]
) -> Paired:
    """A query that only one side has a score for counts against the change.

    The new policy is taken to have missed it, or the old one to have got it. Left out are the
    queries that neither has a score for, and those that the server would not take from the old one.
    """
    kept = Paired([], [], [], [])
    for n, (example, old, new) in enumerate(zip(examples, before, after, strict=True)):
        if old.score is None:
            if new.score is None or (old.status != "outage" and old.reply is None):
                continue
            old = _as_right(example, old, new)
        elif new.score is None:
            missed = range(UNRANKED, UNRANKED + len(old.ranks))
            new = replace(new, score=0.0, answer="", ranks=tuple(missed), grades=old.grades)
        kept.positions.append(n)
        kept.examples.append(example)
        kept.before.append(old)
        kept.after.append(new)
    return kept


def _as_right(example: Example, trajectory: Trajectory, other: Trajectory) -> Trajectory:
    ranks, grades = range(1, len(other.ranks) + 1), sorted(other.grades, reverse=True)
    answer = example.answer or trajectory.answer
    return replace(trajectory, score=1.0, answer=answer, ranks=tuple(ranks), grades=tuple(grades))


def _http_status(error: BaseException) -> int | None:
    for holder in (error, getattr(error, "response", None)):
        for name in ("status_code", "status"):
            if isinstance(status := getattr(holder, name, None), int) and 400 <= status < 600:
                return status
    return None
