"""Running model-written Python in Monty: a separate interpreter with no files or network."""

import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pydantic_monty as monty

from avatar_engine.core.errors import AvatarError, InputError
from avatar_engine.core.tokens import shorten

SECONDS = 5.0
MEGABYTES = 256
_WORKERS = 8
_STUCK_SECONDS = 15.0  # after which a worker that has not stopped its code is killed
_MAX_PRINTED_CHARS = 20_000

_pool: monty.Monty | None = None
_lock = threading.Lock()


class CodeError(Exception):
    """The code failed or passed a limit. The message is for the model that wrote it."""


class Outcome(NamedTuple):
    value: Any
    printed: str


def run(
    code: str,
    inputs: Mapping[str, Any] | None = None,
    functions: Mapping[str, Callable[..., Any]] | None = None,
) -> Outcome:
    """`value` is that of the last expression. Time spent in `functions` does not count."""
    printed: list[str] = []
    chars_left = _MAX_PRINTED_CHARS
    fatal: list[BaseException] = []

    def collect(stream: str, text: str) -> None:
        nonlocal chars_left
        if chars_left > 0:
            printed.append(text[:chars_left])
            if len(text) >= chars_left:
                printed.append(" [... the rest is cut ...]")
            chars_left -= len(text)

    def hosted(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **named: Any) -> Any:
            if fatal:
                raise fatal[0]
            try:
                value = function(*arguments, **named)
            except (AvatarError, KeyboardInterrupt) as error:
                if not isinstance(error, InputError):
                    fatal.append(error)  # an outage or a limit is not for the code to catch
                raise
            return value.tolist() if isinstance(value, np.ndarray) else value

        return call

    limits = monty.ResourceLimits(
        max_feed_duration_secs=SECONDS,
        max_memory=MEGABYTES * 2**20,
        max_recursion_depth=200,
        max_total_sleep_secs=0,
    )
    try:
        with _workers().checkout(limits=limits, os_policy={"random_start": {"seed": 0}}) as session:
            value = session.feed_run(
                code,
                inputs=dict(inputs or {}),
                external_lookup={name: hosted(f) for name, f in (functions or {}).items()},
                print_callback=collect,
            )
    except (monty.MontyError, ValueError, RecursionError) as error:
        if not fatal:
            message = shorten(error.display() if hasattr(error, "display") else str(error), 1200)
            if printed:
                message += f"\nPrinted before that: {shorten(''.join(printed), 1024)}"
            raise CodeError(message) from None
    if fatal:
        raise fatal[0]
    return Outcome(value, "".join(printed))


def python(code: str) -> str:
    """Run Python and return what it prints and its last expression. Nothing is kept between calls.
    It can import math, re, json, datetime, collections, itertools and statistics.
    It has no files, network or third-party packages."""
    value, printed = run(code)
    try:
        shown = "" if value is None else repr(value)
    except (ValueError, RecursionError):
        raise CodeError("the result is too large to show. Print a part of it.") from None
    return (printed + shown).strip() or "Nothing was printed."


def _workers() -> monty.Monty:
    """The pool is never closed, which would wait for running code. Its workers end with us."""
    global _pool
    with _lock:
        if _pool is None:
            try:
                pool = monty.Monty(max_processes=_WORKERS, request_timeout=_STUCK_SECONDS)
                _pool = pool.__enter__()
            except (OSError, monty.MontyError) as error:
                raise AvatarError(f"the sandbox cannot start: {error}") from None
        return _pool
