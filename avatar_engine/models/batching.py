"""Gathering the requests of many threads into batches for a model in this process."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Generic, TypeVar

from avatar_engine.models.chat import Reply

T = TypeVar("T")

_GATHER_SECONDS = 0.04


class Batcher(Generic[T]):
    """Whichever caller finds the model free runs the batch, for all who are waiting."""

    def __init__(
        self, generate: Callable[[Sequence[T], float], Sequence[Reply | Exception]]
    ) -> None:
        self._generate, self._busy, self._freed = generate, False, threading.Condition()
        self._waiting: list[tuple[T, float, Future[Reply]]] = []

    def __call__(self, request: T, seconds: float) -> Reply:
        future: Future[Reply] = Future()
        self._waiting.append((request, seconds, future))
        with self._freed:
            self._freed.wait_for(lambda: future.done() or not self._busy)
            if future.done():
                return future.result()
            self._busy = True
        try:
            self._run()
        finally:
            with self._freed:
                self._busy = False
                self._freed.notify_all()
        return future.result()

    def _run(self) -> None:
        count = 0
        while count < (count := len(self._waiting)):
            time.sleep(_GATHER_SECONDS)
        requests, seconds, futures = zip(*self._waiting[:count], strict=True)
        del self._waiting[:count]
        try:
            results = self._generate(requests, min(seconds))
        except Exception as error:  # noqa: BLE001 - every caller gets it
            results = [error] * count
        for future, result in zip(futures, results, strict=True):
            if isinstance(result, Exception):
                future.set_exception(result)
            else:
                future.set_result(result)
