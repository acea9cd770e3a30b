"""Running blocking work on threads, which never keep the process alive."""

import os
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def started(work: Callable[[], R]) -> Future[R]:
    future: Future[R] = Future()
    threading.Thread(target=_fulfil, args=(future, work), daemon=True).start()
    return future


def each(work: Callable[[T], R], items: Sequence[T], workers: int) -> Generator[R, None, None]:
    """Results in order. After a failure no item is started, and those under way are waited for.

    That lets calls that are already paid for reach the cache. Ctrl-C waits for nothing.
    """
    if workers == 1 or len(items) == 1:
        yield from map(work, items)
        return
    futures: list[Future[R]] = [Future() for _ in items]
    waiting, lock, stop = iter(enumerate(items)), threading.Lock(), threading.Event()

    def serve() -> None:
        while True:
            with lock:
                if stop.is_set() or (taken := next(waiting, None)) is None:
                    return
            number, item = taken
            if not _fulfil(futures[number], work, item):
                stop.set()

    threads = [started(serve) for _ in range(min(workers, len(items)))]
    try:
        for future in futures:
            yield future.result()
    except (Exception, GeneratorExit) as error:
        stop.set()
        for thread in () if isinstance(error.__context__, KeyboardInterrupt) else threads:
            thread.result()
        raise
    finally:
        stop.set()


def _fulfil(future: Future[R], work: Callable[..., R], *arguments: object) -> bool:
    try:
        future.set_result(work(*arguments))
    except BaseException as error:  # noqa: BLE001 - whoever waits on the future gets it
        future.set_exception(error)
        return False
    return True
