"""What the back ends in this process share: batches of tokens in, replies out."""

import math
import threading
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Generic, NamedTuple, TypeVar

from avatar_engine.models.chat import (
    Backend,
    ContextError,
    Lora,
    Reply,
    Request,
    Sampled,
    TransientError,
)
from avatar_engine.models.local.template import Template, Tokens, following

T = TypeVar("T")

_GATHER_SECONDS = 0.04

ENTROPY_PLACES, ENTROPY_TOKENS = 20, 10
"""ARPO's entropy is over the likeliest tokens at the first places of a reply."""


class Job(NamedTuple):
    """A request as tokens. With `options`, the reply is one of them, whatever the cap."""

    prompt: list[int]
    cap: int
    options: Sequence[Tokens]
    request: Request
    openers: Sequence[Tokens] = ()


class Generation(NamedTuple):
    """The tokens written for a job. `cut` means that the cap came before the end of the turn."""

    tokens: Sequence[int]
    cut: bool
    logprobs: Sequence[float] | None = None
    entropy: float | None = None
    confidence: float | None = None


def entropy(logprobs: Iterable[float], vocabulary: int) -> float:
    return -sum(math.exp(x) * x for x in logprobs if x > -math.inf) / math.log(vocabulary)


class Batcher(Generic[T]):
    """Gathers the requests of many threads into batches.

    Whichever caller finds the model free runs the batch, for all who are waiting.
    """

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


class _WithTemplate(NamedTuple):
    """A back end for a role that has its own variables for the chat template."""

    batcher: Batcher[tuple[Request, Template]]
    template: Template
    window: int | None

    def send(self, request: Request, seconds: float) -> Reply:
        return self.batcher((request, self.template), seconds)


class LocalBackend(ABC):
    """A model in this process. If `separate`, the output does not take from the window."""

    def __init__(self, name: str, template: Template, window: int | None, separate: bool) -> None:
        self.name, self.template, self.window, self.separate = name, template, window, separate
        self._batcher = Batcher(self._generate)

    def send(self, request: Request, seconds: float) -> Reply:
        return self._batcher((request, self.template), seconds)

    def with_variables(self, variables: Mapping[str, Any]) -> Backend:
        """The same weights and batches, under these variables of the chat template."""
        if variables == self.template.variables:
            return self
        template = Template(self.template.tokenizer, variables)
        return _WithTemplate(self._batcher, template, self.window)

    @abstractmethod
    def write(
        self, jobs: Sequence[Job], adapter: Lora | None, deadline: float
    ) -> Sequence[Generation | None]:
        """None for a job that the deadline cut short."""

    def _generate(
        self, requests: Sequence[tuple[Request, Template]], seconds: float
    ) -> list[Reply | Exception]:
        deadline = time.monotonic() + seconds
        results: dict[int, Reply | Exception] = {}
        groups: dict[Lora | None, dict[int, Job]] = defaultdict(dict)
        for number, (request, template) in enumerate(requests):
            prompt, cap = template.prompt(request.messages, request.tools), request.max_tokens or 1
            if request.choices or request.openers or not template.thinks:
                prompt += template.lead_in(prompt)
            options = [*map(self.template.reply, request.choices)]
            free_tokens = self.window - len(prompt) if self.window else math.inf
            if free_tokens < max(map(len, options), default=1):
                problem = f"{len(prompt):,} tokens do not fit a window of {self.window:,}."
                results[number] = ContextError(problem)
                continue
            if options:
                cap = max(map(len, options))
            elif not self.separate:
                cap = int(min(cap, free_tokens))
            openers = [self.template.reply(opener)[:-1] for opener in request.openers]
            groups[request.adapter][number] = Job(prompt, cap, options, request, openers)
        late = TransientError(f"{self.name} ran out of time", wait=0)
        for adapter, jobs in groups.items():
            generations = self.write([*jobs.values()], adapter, deadline)
            for (number, job), generation in zip(jobs.items(), generations, strict=True):
                results[number] = self._reply(job, generation) if generation else late
        return [results[number] for number in range(len(requests))]

    def _reply(self, job: Job, generation: Generation) -> Reply:
        tokens, allowed = tuple(generation.tokens), None
        text = self.template.text(tokens, job.prompt)
        if tokens in job.options:
            text = job.request.choices[job.options.index(tokens)]
            allowed = [following(job.options, tokens[:n]) for n in range(len(tokens))]
        elif generation.confidence is not None:
            allowed = [following(job.openers, tokens[:n]) for n in range(len(tokens))]
        return Reply(
            text,
            cut=generation.cut,
            prompt_tokens=len(job.prompt),
            output_tokens=len(tokens),
            confidence=generation.confidence,
            sampled=Sampled(job.prompt, tokens, allowed, generation.logprobs, generation.entropy),
        )
