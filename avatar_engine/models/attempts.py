"""Retrying a call within the budget."""

import logging
import random
from collections.abc import Callable
from typing import TypeVar

from avatar_engine.core.usage import Usage
from avatar_engine.models.budget import Budget
from avatar_engine.models.chat import (
    AdaptedError,
    ContextError,
    ModelError,
    OutageError,
    RateLimitError,
    TransientError,
)
from avatar_engine.models.endpoint import Endpoint

log = logging.getLogger(__name__)

T = TypeVar("T")

_FIRST_WAIT = 0.5
_LONGEST_WAIT = 120.0
_RATE_LIMIT_SPAN = 130  # in first waits: just over the minute that most rate limits count in


def attempt(
    send: Callable[[float], tuple[T, Usage]],
    most: Usage,
    role: str,
    endpoint: Endpoint,
    budget: Budget,
) -> T:
    """`send` takes the seconds that it may use. Every attempt counts as a call."""
    failures, rate_limited = 0, 0.0
    while True:
        try:
            with budget.call(role, most) as ticket:
                try:
                    result, ticket.used = send(max(0.01, min(ticket.seconds, endpoint.timeout)))
                except (OutageError, ModelError, ContextError) as error:
                    if not getattr(error, "billed", False):
                        ticket.used = Usage(1)
                    raise
            return result
        except AdaptedError:
            continue
        except TransientError as error:
            budget.check_time()  # if the time limit cut this attempt short, it was no outage
            failures += 1
            wait = min(_FIRST_WAIT * 2 ** (failures - 1), 30) * random.uniform(0.6, 1)
            if error.wait is not None:
                wait = error.wait + random.uniform(0, 0.25)
            elif isinstance(error, RateLimitError):
                wait = max(wait, _outlasting(rate_limited, endpoint.retries - failures + 1))
                rate_limited += wait
            if wait > _LONGEST_WAIT:
                raise OutageError(f"{error} (it asks for a wait of {wait:.0f} s)") from None
            if failures > endpoint.retries:
                raise OutageError(f"{error} (tried {failures} times)") from None
            if budget.first_retry(role):
                log.warning("Retrying, here and whenever it recurs: %s.", error)
            budget.pause(wait)


def _outlasting(waited: float, retries: int) -> float:
    """The first of as many doubling waits as there are retries left, which outlast a rate limit."""
    left = _RATE_LIMIT_SPAN * _FIRST_WAIT - waited
    return left / max(1, 2**retries - 1) * random.uniform(1, 1.2)
