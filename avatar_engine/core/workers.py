"""Running blocking work on threads, which never keep the process alive.

Python waits for a `ThreadPoolExecutor`'s threads as it exits, so with one, Ctrl-C would wait for
every call in flight, and a tool that hangs would hold the process for ever.
"""

import os
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import closing
from queue import SimpleQueue
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def started(work: Callable[[], R]) -> Future[R]:
    """Start the work on a thread of its own."""
    future: Future[R] = Future()
    threading.Thread(target=_fulfil, args=(future, work), daemon=True).start()
    return future


def each(work: Callable[[T], R], items: Sequence[T], workers: int) -> Generator[R, None, None]:
    """The results of `as_completed`, in order."""
    ready: dict[int, R] = {}
    with closing(as_completed(work, items, workers)) as finished:
        for number in range(len(items)):
            while number not in ready:
                ready.update([next(finished)])
            yield ready.pop(number)


def as_completed(
    work: Callable[[T], R], items: Sequence[T], workers: int
) -> Generator[tuple[int, R], None, None]:
    """Each result with its item's position, as soon as it is ready.

    After a failure no item is started, and those under way are given before it is raised. That
    lets work that is already paid for be kept. Ctrl-C waits for nothing.
    """
    if workers == 1 or len(items) == 1:
        yield from enumerate(map(work, items))
        return
    finished = SimpleQueue[tuple[int, Future[R]] | None]()
    waiting, lock, stop = iter(enumerate(items)), threading.Lock(), threading.Event()

    def serve() -> None:
        while True:
            with lock:
                if stop.is_set() or (taken := next(waiting, None)) is None:
                    return finished.put(None)
            number, item = taken
            if not _fulfil(future := Future[R](), work, item):
                stop.set()
            finished.put((number, future))

    threads = [started(serve) for _ in range(min(workers, len(items)))]
    errors: dict[int, BaseException] = {}
    try:
        for _ in threads:  # each one ends with a None
            for number, future in iter(finished.get, None):
                if error := future.exception():
                    errors[number] = error
                else:
                    yield number, future.result()
    except GeneratorExit as closed:
        stop.set()
        for thread in () if _interrupted(closed) else threads:
            thread.result()
        raise
    finally:
        stop.set()
    if errors:
        raise errors[min(errors)]


def _interrupted(error: BaseException | None) -> bool:
    while isinstance(error, GeneratorExit):
        error = error.__context__
    return isinstance(error, KeyboardInterrupt)


def _fulfil(future: Future[R], work: Callable[..., R], *arguments: object) -> bool:
    try:
        future.set_result(work(*arguments))
    except BaseException as error:  # noqa: BLE001 - whoever waits on the future gets it
        future.set_exception(error)
        return False
    return True
