"""Long jobs announce their progress here; whoever runs them decides whether to show it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Protocol


class Advance(Protocol):
    def __call__(self, amount: int, note: str = "", /) -> None:
        """So much more work is done. `note` says how it is going."""


Display = Callable[[str, int], AbstractContextManager[Advance]]

_display: ContextVar[Display | None] = ContextVar("display", default=None)


@contextmanager
def shown_on(display: Display) -> Iterator[None]:
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)


@contextmanager
def progress(label: str | None, total: int) -> Iterator[Advance]:
    """Yield a function to call with each amount of work done. No label, no display."""
    display = _display.get()
    if display is None or label is None:
        yield lambda amount, note="": None
    else:
        with display(label, total) as advance:
            yield advance
