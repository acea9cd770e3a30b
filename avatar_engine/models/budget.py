"""One hard budget of calls, tokens, money and time, and retrying a call within it."""

import logging
import math
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import NamedTuple, NoReturn, TypeVar

import tenacity

from avatar_engine.core.errors import AvatarError
from avatar_engine.core.usage import Usage
from avatar_engine.models.chat import (
    AdaptedError,
    ContextError,
    ModelError,
    OutageError,
    RateLimitError,
    TransientError,
)
from avatar_engine.models.endpoint import Endpoint
from avatar_engine.models.jsonl import JsonlLog

log = logging.getLogger(__name__)

T = TypeVar("T")

_LIMITS = ("call", "token", "cost", "time")
_FIRST_WAIT = 0.5
_LONGEST_WAIT = 120.0
_RATE_LIMIT_SPAN = 130  # in first waits: just over the minute that most rate limits count in


class BudgetError(AvatarError):
    """The next call could pass a limit, so it was not sent."""


class Limits(NamedTuple):
    """The most that a job may spend."""

    calls: float = math.inf
    tokens: float = math.inf
    cost: float = math.inf
    seconds: float = math.inf


@dataclass
class Ticket:
    """One call's reservation, with the `seconds` that the budget has left.

    Set `used` to what the call really cost. Until then it counts as the most that it could.
    """

    used: Usage
    seconds: float


class Budget:
    """A job's limits and its spending, which every role and retry draws on.

    A call is charged at its most before it is sent, and corrected when it returns. Both entries go
    to the ledger, so a run that is killed with calls in flight still counts them.

    If it is `part_of` a larger budget, each call must fit that too, and is charged to both. Its
    roles may be `known_as` others there.
    """

    def __init__(self, limits: Limits | None = None, started: float | None = None) -> None:
        self.limits = limits or Limits()
        self._started = time.monotonic() if started is None else started
        self._ledger, self._changed = JsonlLog(None), threading.Condition()
        self._held, self._in_flight, self._closed = Limits(0, 0, 0, 0), 0, threading.Event()
        self._spent: dict[str, Usage] = {}
        self._retried: set[str] = set()
        self.part_of: Budget | None = None
        self.known_as: dict[str, str] = {}

    def keep_in(self, path: Path) -> None:
        """Take over the spending in this ledger, and write to it from now on."""
        self._ledger, earlier, seconds = JsonlLog(path), dict(self._spent), 0.0
        for role, *usage, seconds in self._ledger.read():  # noqa: B007 - the last time counts
            self._count(role, Usage(*usage))
        self._started -= seconds
        for role, own in earlier.items():
            self._ledger.add([role, *own, self.seconds])

    @property
    def spent(self) -> dict[str, Usage]:
        with self._changed:
            return {role: usage for role, usage in self._spent.items() if usage.calls}

    @property
    def total(self) -> Usage:
        with self._changed:
            return reduce(Usage.plus, self._spent.values(), Usage())

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def seconds_left(self) -> float:
        return self.limits.seconds - self._held.seconds - self.seconds

    def call(self, role: str, most: Usage) -> AbstractContextManager[Ticket]:
        return self._shared(self.part_of, role, most) if self.part_of else self._own(role, most)

    @contextmanager
    def _shared(self, whole: "Budget", role: str, most: Usage) -> Iterator[Ticket]:
        with whole.call(self.known_as.get(role, role), most) as outer:
            outer.used = Usage()
            with self._own(role, most) as ticket:
                try:
                    yield ticket
                finally:
                    outer.used = ticket.used

    @contextmanager
    def _own(self, role: str, most: Usage) -> Iterator[Ticket]:
        with self._changed:
            while (limit := self._passed(most)) in ("token", "cost") and self._in_flight:
                self._changed.wait(0.5)  # calls in flight will give back what they did not use
            if limit or self._closed.is_set():
                raise _reached(limit)
            self._charge(role, most)
            self._in_flight += 1
        ticket = Ticket(most, self.seconds_left)
        try:
            yield ticket
        finally:
            with self._changed:
                self._charge(role, ticket.used.plus(most.times(-1)))
                self._in_flight -= 1
                self._changed.notify_all()

    def first_retry(self, role: str) -> bool:
        with self._changed:
            first = role not in self._retried
            self._retried.add(role)
        return first

    def check_time(self, needed: float = 0) -> None:
        if needed >= self.seconds_left:
            raise _reached("time")

    def pause(self, seconds: float) -> None:
        self.check_time(seconds)
        self._closed.wait(seconds)

    def hold(self, usage: Usage, seconds: float, most: float) -> None:
        """Keep this much for later. A first hold can be at `most` this share of what is left."""
        wanted, spent = Limits(*usage, seconds), (*self.total, self.seconds)
        amounts = zip(wanted, spent, self.limits, strict=True)
        if any(self._held) or all(w / most + s <= limit for w, s, limit in amounts):
            self._held = wanted

    @contextmanager
    def keeping(self, usage: Usage) -> Iterator[None]:
        """Keep this much more back for a while."""
        before = self._held
        self._held = Limits(*(a + b for a, b in zip(before, (*usage, 0), strict=True)))
        try:
            yield
        finally:
            self._held = before

    def release(self) -> None:
        self._held = Limits(0, 0, 0, 0)

    def close(self) -> None:
        """Refuse every later call, also from threads that are still at work."""
        self._closed.set()
        self._ledger.add(["", *Usage(), self.seconds])

    def _passed(self, most: Usage) -> str | None:
        after = (*self.total.plus(most), self.seconds)
        amounts = zip(_LIMITS, after, self._held, self.limits, strict=True)
        return next((name for name, used, held, limit in amounts if used + held > limit), None)

    def _charge(self, role: str, usage: Usage) -> None:
        self._ledger.add([role, *usage, round(self.seconds, 3)])
        self._count(role, usage)

    def _count(self, role: str, usage: Usage) -> None:
        self._spent[role] = self._spent.get(role, Usage()).plus(usage)


def _reached(limit: str | None) -> BudgetError:
    return BudgetError(f"the {limit} limit was reached" if limit else "the job has ended")


def attempt(
    send: Callable[[float], tuple[T, Usage]],
    most: Usage,
    role: str,
    endpoint: Endpoint,
    budget: Budget,
) -> T:
    """`send`, retried after a transient error. It takes the seconds that it may use.

    Every attempt counts as a call, and reserves `most`.
    """

    def charged() -> T:
        while True:  # doing without an option that the server refused takes no retry
            with suppress(AdaptedError), budget.call(role, most) as ticket:
                try:
                    result, ticket.used = send(max(0.01, min(ticket.seconds, endpoint.timeout)))
                except (OutageError, ModelError, ContextError) as error:
                    if not getattr(error, "billed", False):
                        ticket.used = Usage(1)
                    raise
                return result

    def warn(state: tenacity.RetryCallState) -> None:
        if budget.first_retry(role):
            log.warning("Retrying, here and whenever it recurs: %s.", _error(state))

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(TransientError),
        after=lambda _: budget.check_time(),  # an attempt that the time limit cut was no outage
        wait=_Backoff(endpoint.retries),
        stop=lambda state: (
            state.attempt_number > endpoint.retries or state.upcoming_sleep > _LONGEST_WAIT
        ),
        before_sleep=warn,
        sleep=budget.pause,
        retry_error_callback=_give_up,
    )
    return retrying(charged)


@dataclass
class _Backoff:
    """The wait that the server asked for, or else a doubling one with jitter.

    Under a rate limit, the waits for the retries that are left add up to outlast it.
    """

    retries: int
    rate_limited_seconds: float = 0.0

    def __call__(self, state: tenacity.RetryCallState) -> float:
        error, retried = _error(state), state.attempt_number - 1
        if error.wait is not None:
            return error.wait + random.uniform(0, 0.25)
        wait = min(_FIRST_WAIT * 2**retried, 30) * random.uniform(0.6, 1)
        if isinstance(error, RateLimitError):
            left = _RATE_LIMIT_SPAN * _FIRST_WAIT - self.rate_limited_seconds
            share = left / max(1, 2 ** (self.retries - retried) - 1)
            wait = max(wait, share * random.uniform(1, 1.2))
            self.rate_limited_seconds += wait
        return wait


def _error(state: tenacity.RetryCallState) -> TransientError:
    error = state.outcome and state.outcome.exception()
    assert isinstance(error, TransientError)
    return error


def _give_up(state: tenacity.RetryCallState) -> NoReturn:
    if state.upcoming_sleep > _LONGEST_WAIT:
        raise OutageError(f"{_error(state)} (it asks for a wait of {state.upcoming_sleep:.0f} s)")
    raise OutageError(f"{_error(state)} (tried {state.attempt_number} times)")
