"""One episode's calls through the gateway: passed on to the model, counted and recorded."""

import json
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import takewhile
from typing import Any

from avatar_engine.core import tokens
from avatar_engine.core.data import digest
from avatar_engine.core.errors import AvatarError
from avatar_engine.core.policy import Adapter
from avatar_engine.core.usage import Usage
from avatar_engine.gateway.chat_api import Answered, Asked, Json, RequestError
from avatar_engine.gateway.responses_api import Stored
from avatar_engine.gateway.transcript import Transcript
from avatar_engine.models.budget import attempt
from avatar_engine.models.chat import (
    ChatMessage,
    ContextError,
    RefusedError,
    Reply,
    Request,
    TruncatedError,
)
from avatar_engine.models.model import Model
from avatar_engine.models.registry import ModelRegistry

_USUAL_CAP, _HIGHEST_CAP = 4096, 128_000


class TooManyCallsError(AvatarError):
    """An agent is taken to be going round in circles."""


class Upstream:
    """The actor's model, at whatever temperature and output cap an agent asks for.

    `cap` is the one that the user set for that model, if any. A student has an `adapter`. In
    training, `writer` replies in the model's place.
    """

    def __init__(
        self,
        models: ModelRegistry,
        cap: int | None,
        adapter: Adapter | None = None,
        writer: Callable[[Request], Reply] | None = None,
    ) -> None:
        self._models, self._cap, self._lock = models, cap, threading.Lock()
        self._endpoint = models.actor(adapter).endpoint if adapter else models.endpoints["actor"]
        self._server = models.endpoints.get("teacher", self._endpoint)
        self.name, self._writer = self._endpoint.name, writer
        self._model, self._client = cache(self._new_model), cache(self._new_client)

    def chat(self, asked: Asked, sample: int | None) -> Reply:
        with self._lock:
            model = self._writer or self._model(asked.temperature)
        cap = asked.max_tokens or self._cap or _USUAL_CAP
        reply = model(Request(asked.messages, asked.tools, cap, sample, options=asked.options))
        stops = asked.options.get("stop", ())
        for stop in filter(None, [stops] if isinstance(stops, str) else stops):
            reply = replace(reply, text=reply.text.partition(stop)[0])  # not every back end can
        return reply

    def embed(self, body: Json) -> tuple[Json, Usage]:
        """At the model's server, or its teacher's, by the model that the agent names."""
        if (server := self._server).kind != "openai":
            raise RequestError(f"the gateway has no embeddings from {server.model}.", 404)
        written = json.dumps(body, sort_keys=True)
        key = f"embeddings {digest([server.base_url or '', written])}"
        size, most = tokens.estimate(written), tokens.at_most(written)
        used = Usage(1, size, server.cost(size, 0))

        def send(seconds: float) -> tuple[Json, Usage]:
            return self._client().post("/embeddings", body, seconds), used

        if (content := self._models.reply_cache.get(key)) is None:
            reserved = Usage(1, most, server.cost(most, 0))
            content = attempt(send, reserved, "embedding", server, self._models.budget)
            self._models.reply_cache.put(key, content)
        return content, used

    def _new_model(self, temperature: float | None) -> Model:
        temperature = self._endpoint.temperature if temperature is None else temperature
        cap = self._cap or _HIGHEST_CAP
        return self._models.variant(
            "actor", temperature=temperature, max_output_tokens=cap, adapter=self._endpoint.adapter
        )

    def _new_client(self) -> Any:
        from avatar_engine.models.client import Client

        return Client(self._server)


class Session:
    """`seed` makes each call a sample of its own, and the same one when the run is resumed.

    `swap` changes each request on its way, and any `history` is put after its system prompt.
    `requests` are as the agent sent them.

    `failure` ends the episode, whatever the agent makes of it: the budget is spent, or the model's
    server is down. An agent may get over a `refusal`, say with a shorter prompt.
    """

    def __init__(
        self,
        upstream: Upstream,
        seed: str | None,
        max_calls: int,
        swap: Callable[[Asked], Asked] = lambda asked: asked,
    ) -> None:
        self._upstream, self._seed, self._max_calls, self._swap = upstream, seed, max_calls, swap
        self.model_name = upstream.name
        self.transcript, self.usage, self.output_tokens = Transcript(), Usage(), 0
        self.requests: list[Asked] = []
        self.history: Sequence[ChatMessage] = ()
        self.stored = Stored()
        self.failure: Exception | None = None
        self.refusal: Exception | None = None
        self._repeats, self._lock = Counter[str](), threading.Lock()
        self._calls, self._under_way, self._last_call = 0, 0, time.monotonic()

    @property
    def is_busy(self) -> bool:
        return self._under_way > 0

    @property
    def idle_seconds(self) -> float:
        """How long the agent has gone without a call under way."""
        return 0.0 if self.is_busy else time.monotonic() - self._last_call

    def chat(self, given: Asked) -> Answered:
        asked = self._swap(given)
        system = [*takewhile(lambda message: message["role"] == "system", asked.messages)]
        asked = replace(asked, messages=[*system, *self.history, *asked.messages[len(system) :]])
        # Ids and samples do not follow the prompts, so that two policies differ in those alone.
        mark = digest([json.dumps([m for m in given.messages if m["role"] != "system"])])
        with self._calling():
            with self._lock:
                self.requests.append(given)
                self._repeats[mark] += 1
                id = digest([self._seed or "", mark, str(self._repeats[mark])])[:24]
            reply = self._upstream.chat(asked, int(id[:7], 16) if self._seed else None)
            call_ids = tuple(digest([id, str(n)])[:9] for n in range(len(reply.calls)))
            answered = Answered(id, reply, call_ids)
            with self._lock:
                self.transcript.add(asked.messages, answered)
                self.usage = self.usage.plus(reply.usage)
                self.output_tokens += reply.output_tokens or 0
                self.refusal = None
        return answered

    def embed(self, body: Json) -> Json:
        with self._calling():
            content, usage = self._upstream.embed(body)
            with self._lock:
                self.usage = self.usage.plus(usage)
        return content

    @contextmanager
    def noting_refusals(self) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            self.refusal = error.__cause__ if isinstance(error.__cause__, Exception) else error
            raise

    @contextmanager
    def _calling(self) -> Iterator[None]:
        with self._lock:
            self._under_way, self._calls = self._under_way + 1, self._calls + 1
        try:
            if self.failure:
                raise self.failure
            if self._calls > self._max_calls:
                message = f"it made more than {self._max_calls} model calls. See max_agent_calls"
                raise TooManyCallsError(message)
            yield
        except RequestError:
            raise
        except Exception as error:
            if isinstance(error, ContextError) and not isinstance(error, TruncatedError):
                raise RequestError(str(error), 400, "context_length_exceeded") from error
            if not isinstance(error, RefusedError):
                self.failure = error
            raise RequestError(str(error)) from error
        finally:
            with self._lock:
                self._under_way, self._last_call = self._under_way - 1, time.monotonic()
