"""A model in one role: any back end, behind the budget, the reply cache and the same checks."""

import json
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, fields, replace
from functools import partial

from avatar_engine.core import tokens
from avatar_engine.core.data import digest
from avatar_engine.core.usage import Usage
from avatar_engine.models import adapters, keys, parsing, prompts, streaming
from avatar_engine.models.budget import Budget, attempt
from avatar_engine.models.chat import (
    Backend,
    BadReplyError,
    Call,
    ContextError,
    ModelError,
    NoSystemError,
    NoToolsError,
    RefusedError,
    Reply,
    Request,
    ToolSchemaError,
    TruncatedError,
    images_of,
    text_of,
)
from avatar_engine.models.endpoint import Endpoint
from avatar_engine.models.jsonl import ReplyCache

log = logging.getLogger(__name__)

_CACHED_FIELDS = [field.name for field in fields(Reply) if field.name != "sampled"]
_LEAST_OUTPUT = 16
_PER_MESSAGE = 8
_TEMPLATE = 64  # a chat template may add a system prompt, and a longer one about tools
_USUAL_IMAGE, _LARGEST_IMAGE = 800, 5000  # tokens; each provider counts in its own way
_SMALLEST_WINDOW = 250  # a count below this is a made-up one, not a truncated prompt's


@dataclass
class Meter:
    """The usage of the replies inside a `metered` block."""

    usage: Usage = Usage()  # noqa: RUF009 - it is immutable


_meter: ContextVar[Meter | None] = ContextVar("meter", default=None)


@contextmanager
def metered() -> Iterator[Meter]:
    """Add up the replies that this thread gets. Cached ones count, so replays measure the same.

    They count in any meter around this one too.
    """
    token = _meter.set(meter := Meter())
    try:
        yield meter
    finally:
        _meter.reset(token)
        count(meter.usage)


def count(usage: Usage) -> None:
    """Add to this thread's meter, if it has one."""
    if meter := _meter.get():
        meter.usage = meter.usage.plus(usage)


def as_text(request: Request, endpoint: Endpoint) -> Request:
    """The conversation as a model without native tool calls reads it, served or in training."""
    if endpoint.tool_protocol == "compact":
        return prompts.flatten_compact(request)
    return prompts.flatten(request)


class Model:
    """Call it with a `Request` to get a `Reply`. It is safe to share between threads.

    It adapts to what the server refuses: tool calls are then written as text, and a system message
    opens the query.
    """

    def __init__(
        self,
        role: str,
        endpoint: Endpoint,
        backend: Backend,
        budget: Budget,
        reply_cache: ReplyCache,
    ) -> None:
        self.role, self.endpoint, self.reply_cache = role, endpoint, reply_cache
        self._backend, self._budget = backend, budget
        self._native, self._system = endpoint.native, True
        self._compact = endpoint.tool_protocol == "compact"
        self._adapter = adapters.found(endpoint)
        self._reported_window: int | None = None
        self._overrun, self._largest_image = 0, _LARGEST_IMAGE
        self._truncated_to: set[int] = set()
        self._warned: set[str] = set()
        self._lock, self._answers = threading.Lock(), streaming.AnswerFilter()
        identifying = {"model", "base_url", "temperature", "max_output_tokens", "extra"}
        identifying |= {"tool_protocol", "json_schema"}
        if endpoint.chat_template_kwargs:
            identifying.add("chat_template_kwargs")
        version = self._adapter.version if self._adapter else ""
        self._identity = endpoint.model_dump_json(include=identifying) + version

    @property
    def window(self) -> int | None:
        return self.endpoint.window or self._reported_window or self._backend.window

    @property
    def api(self) -> str | None:
        """The API that its server is called by now, "chat" or "responses", if it has a server."""
        return getattr(self._backend, "api", None)

    def key(self, request: Request) -> str:
        """The request's key in the reply cache."""
        sample = request.sample if self.endpoint.temperature else None
        parts: list[object] = [request.messages, request.tools, request.max_tokens]
        parts += [request.schema, sample]
        if request.options:
            parts.append(dict(sorted(request.options.items())))
        opening = (*request.openers, str(request.sure)) if request.openers else ()
        return digest([self._identity, json.dumps(parts), *request.choices, *opening])

    def __call__(self, request: Request) -> Reply:
        if any(map(images_of, request.messages)):
            request = self._for_its_sight(request)
        if listener := streaming.listener_of(self):
            listener.stream.check()
            if request.answer_prefix is not None:
                request = replace(request, on_text=self._answers.on_text(listener, request))
        reply = self._cached(request)
        count(reply.usage)
        if listener:
            listener.stream.end_turn()
        return reply

    def _for_its_sight(self, request: Request) -> Request:
        if not self.endpoint.vision:
            return prompts.without_images(request)
        if not self.endpoint.remote:
            raise ModelError(
                f"{self.endpoint.model} cannot be shown an image. Serve a model that sees as "
                f"openai:NAME; or to leave images out, set vision = false {self._where}."
            )
        return prompts.with_results_as_text(request)

    def _cached(self, request: Request) -> Reply:
        """Only replies are cached. An outage or a truncated prompt is tried again next time."""
        key = self.key(request) if self.reply_cache.on else ""
        if (known := self.reply_cache.get(key)) is not None:
            return Reply(known[0], tuple(Call(*call) for call in known[1]), *known[2:])
        parse = parsing.parse_compact if self._compact else parsing.parse
        reply = parse(written := self._adapting(request), request.tools)
        self._answers.note(written, reply)
        reply = replace(
            reply,
            text=keys.scrub(reply.text),
            calls=tuple(Call(*map(keys.scrub, call)) for call in reply.calls),
            reasoning=keys.scrub(reply.reasoning),
        )
        self.reply_cache.put(key, [getattr(reply, name) for name in _CACHED_FIELDS])
        return reply

    def _adapting(self, request: Request) -> Reply:
        system, window = self._system, self.window
        sent = request if self._native else as_text(request, self.endpoint)
        try:
            return self._send(sent if system else prompts.without_system(sent))
        except NoSystemError:
            if not system or all(message["role"] != "system" for message in sent.messages):
                raise
            self._system = False
            self._warn("system", "the server takes no system message, so it opens the query.")
        except NoToolsError as error:
            if not sent.tools:
                raise
            if self.endpoint.tool_protocol == "native":
                raise ModelError(f'{error} Set tool_protocol = "text" {self._where}.') from None
            self._warn("tools", "the server refuses our tool calls, so they are written as text.")
            if isinstance(error, ToolSchemaError):
                return self._adapting(as_text(request, self.endpoint))
            self._native = False
        except ContextError as error:
            if window or not error.window:
                raise
            self._reported_window = error.window  # the prompt may fit with a lower output cap
        return self._adapting(request)

    def _send(self, request: Request) -> Reply:
        content = "\n".join(map(text_of, request.messages))
        calls = [message["tool_calls"] for message in request.messages if "tool_calls" in message]
        prompt = content + json.dumps([request.tools, calls]) if request.tools else content
        overhead = _PER_MESSAGE * len(request.messages)
        size = tokens.estimate(prompt) + overhead
        cap = min(filter(None, [request.max_tokens, self.endpoint.max_output_tokens]))
        if (window := self.window) and self.endpoint.remote:  # the others count exactly
            if (free_tokens := window - round(1.1 * size)) < min(cap, _LEAST_OUTPUT):
                raise ContextError(f"about {size:,} tokens do not fit a window of {window:,}.")
            cap = min(cap, free_tokens)
        most = tokens.at_most(prompt) + overhead + _TEMPLATE * (4 if request.tools else 1)
        if carried_tokens := getattr(self._backend, "carried_tokens", None):
            most += carried_tokens(request)
        image_count = sum(len(images_of(message)) for message in request.messages)
        most += image_count * self._largest_image
        output = max(cap, self._overrun)
        temperature = self.endpoint.temperature or 0.0
        request = replace(request, max_tokens=cap, temperature=temperature, adapter=self._adapter)
        usage = Usage(1, most + output, self.endpoint.highest_cost(most, output))
        send = partial(self._once, request, size + image_count * _USUAL_IMAGE)
        try:
            reply = attempt(send, usage, self.role, self.endpoint, self._budget)
        except (RefusedError, ModelError) as error:
            if image_count and type(error) in (RefusedError, ModelError):
                hint = f"If this model cannot see, set vision = false {self._where}"
                error.args = (f"{str(error).rstrip('.')}. {hint}",)
            raise
        if image_count:
            each = ((reply.prompt_tokens or 0) - size) // image_count
            self._largest_image = max(self._largest_image, each + _TEMPLATE)
        if self.endpoint.remote:
            self._check(reply, cap, size, tokens.at_least(content))
        return reply

    def _once(self, request: Request, size: int, seconds: float) -> tuple[Reply, Usage]:
        try:
            reply = self._backend.send(request, seconds)
        except BadReplyError as error:  # it has no usage, and the model may have thought at length
            reply = replace(error.reply, prompt_tokens=size, output_tokens=request.max_tokens)
        read, wrote = reply.prompt_tokens, reply.output_tokens
        if not read or not wrote:
            if read is None or wrote is None:
                self._warn("usage", "the server reports no token counts, so they are estimated.")
            output = "".join([reply.text, reply.reasoning, *map("".join, reply.calls)])
            read, wrote = read or size, wrote or tokens.estimate(output)
        cost = self.endpoint.cost(read, wrote, reply.cached_tokens, reply.cache_write_tokens)
        reply = replace(reply, prompt_tokens=read, output_tokens=wrote, cost=cost)
        return reply, reply.usage

    def _check(self, reply: Reply, cap: int, size: int, least: int) -> None:
        read, wrote = reply.prompt_tokens or 0, reply.output_tokens or 0
        if wrote > cap + 4:
            self._overrun = max(self._overrun, wrote)
            self._warn(
                "cap",
                f"the output cap is not honoured: {wrote:,} tokens came back for a cap of "
                f"{cap:,}. All are charged, but a token or cost limit can be overshot.",
            )
        if _SMALLEST_WINDOW <= read < least - 100 or (read in self._truncated_to and read < size):
            self._truncated_to.add(read)  # a server cuts every long prompt to the same length
            problem = (
                f"the prompt was probably truncated: about {size:,} tokens were sent and the "
                f"server read {read:,}. Raise its context window (OLLAMA_CONTEXT_LENGTH or num_ctx "
                "for Ollama, --ctx-size for llama.cpp, --max-model-len for vLLM)."
            )
            self._warn("truncated", problem)
            raise TruncatedError(problem)

    @property
    def _where(self) -> str:
        table = "actor" if self.role == "teacher" else self.role
        return f"under [roles.{table}] in the --config file"

    def _warn(self, kind: str, message: str) -> None:
        with self._lock:
            if kind not in self._warned:
                self._warned.add(kind)
                log.warning("%s (%s): %s", self.endpoint.model, self.role, message)
