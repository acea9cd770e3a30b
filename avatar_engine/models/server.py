"""`openai:` models: chat and embeddings from OpenAI, vLLM, llama.cpp, Ollama and their like."""

import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from avatar_engine.core import tokens
from avatar_engine.core.data import Array, digest
from avatar_engine.core.usage import Usage
from avatar_engine.models import adapters, completions, responses_api
from avatar_engine.models.budget import Budget, attempt
from avatar_engine.models.chat import (
    AdaptedError,
    ChatMessage,
    ContextError,
    ModelError,
    NeedsResponsesError,
    NotFoundError,
    OptionError,
    RefusedError,
    Reply,
    Request,
    TransientError,
    joined,
)
from avatar_engine.models.client import Client
from avatar_engine.models.embedding import unit
from avatar_engine.models.endpoint import Endpoint

log = logging.getLogger(__name__)

Schema = Mapping[str, Any]
Reader = Callable[[str, Mapping[str, Any], Request], Reply]

_BATCH_TEXTS, _BATCH_TOKENS, _EMBEDDED_CHARACTERS = 256, 100_000, 2000
_WITH_TOOLS = ("tool_choice", "parallel_tool_calls")


class ServerChat:
    """A chat model on a server, by Chat Completions or the Responses API.

    An option or an API that the server has refused is no longer used.
    """

    window = None

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self._client = endpoint, Client(endpoint)
        self._refused: set[str] = set()
        self._left_out: set[str] = set()
        self._needs_responses = self._lacks_responses = False
        self._outputs = responses_api.EarlierOutputs()
        self._adapter = adapters.found(endpoint)
        if self._adapter:
            adapters.load_on_server(self._client, endpoint, self._adapter)

    def send(self, request: Request, seconds: float) -> Reply:
        try:
            return self._send(request, seconds)
        except ModelError as error:
            if not self._adapter or adapters.served_name(self._adapter) not in str(error):
                raise
        adapters.load_on_server(self._client, self._endpoint, self._adapter)  # after a restart
        raise TransientError(f"{self._client.name} had lost the adapter", wait=0)

    @property
    def api(self) -> str:
        return "responses" if self._uses_responses({}) else "chat"

    def carried_tokens(self, request: Request) -> int:
        """The most hidden reasoning that is sent back with this request."""
        return self._outputs.tokens(request.messages) if self.api == "responses" else 0

    def _uses_responses(self, options: Mapping[str, Any]) -> bool:
        """OpenAI has both APIs, so there a request that only Chat Completions can take gets it."""
        endpoint = self._endpoint
        if endpoint.api != "auto":
            return endpoint.api == "responses"
        if self._lacks_responses:
            return False
        return self._needs_responses or (
            endpoint.at_openai and not responses_api.chat_only({**options, **endpoint.extra})
        )

    def _send(self, request: Request, seconds: float) -> Reply:
        body, by_responses = self._body(request), self._uses_responses(request.options)
        try:
            reply = (self._response if by_responses else self._completion)(body, request, seconds)
        except (NeedsResponsesError, NotFoundError) as error:
            self._change_api(by_responses, error)
            raise
        if request.schema and "response_format" in body:
            return replace(reply, text=_from_strict(reply.text, request.schema))
        return reply

    def _completion(self, body: Mapping[str, Any], request: Request, seconds: float) -> Reply:
        with self._adapting(body):
            content = self._post("/chat/completions", completions.gathered, body, request, seconds)
            return self._read(completions.read_completion, content, request)

    def _response(self, chat: Mapping[str, Any], request: Request, seconds: float) -> Reply:
        """`chat` is the body that Chat Completions would get."""
        asked = {**request.options, **self._endpoint.extra}
        for option in responses_api.chat_only(asked) - self._left_out:
            self._left_out.add(option)
            message = "%s is called by the Responses API, which has no %s, so it is left out."
            log.warning(message, self._endpoint.model, option)
        outputs = None if "include" in self._refused else self._outputs
        body = responses_api.request_body(chat, outputs)
        with self._adapting({**chat, **body}):
            content = self._post("/responses", responses_api.gathered, body, request, seconds)
            reply = self._read(responses_api.read_response, content, request)
        if outputs:
            outputs.keep(request.messages, reply, content["output"])
        return responses_api.stopped(reply, chat.get("stop"))

    def _post(
        self,
        path: str,
        gathered: Callable[..., dict[str, Any] | None],
        body: Mapping[str, Any],
        request: Request,
        seconds: float,
    ) -> dict[str, Any]:
        if not (request.on_text and body.get("stream")):
            return self._client.post(path, body, seconds, request)
        gather = partial(gathered, on_text=request.on_text)
        return self._client.stream(path, body, seconds, request, gather)

    def _read(self, read: Reader, content: Mapping[str, Any], request: Request) -> Reply:
        try:
            return read(self._client.name, content, request)
        except completions.UNKNOWN_FORM:
            raise self._client.garbled(content) from None

    def _change_api(self, by_responses: bool, error: ModelError) -> None:
        """Try the other API, unless the user chose this one or the other has failed already."""
        if self._endpoint.api != "auto":
            return
        if by_responses:
            self._lacks_responses = True
        elif isinstance(error, NeedsResponsesError) and not self._lacks_responses:
            self._needs_responses = True
        else:
            return
        raise AdaptedError(str(error))

    def close(self) -> None:
        self._client.close()

    def _body(self, request: Request) -> dict[str, Any]:
        endpoint = self._endpoint
        messages = [_on_the_wire(message) for message in request.messages]
        body: dict[str, Any] = {"model": endpoint.name, "messages": messages}
        cap = "max_completion_tokens" if "max_tokens" in self._refused else "max_tokens"
        body |= {cap: request.max_tokens, "temperature": request.temperature}
        if request.temperature and request.sample is not None:
            body["seed"] = request.sample % 2**31
        if self._adapter:  # so the server is vLLM
            body["model"] = adapters.served_name(self._adapter)
        if self._adapter and request.choices:
            body["structured_outputs"] = {"choice": request.choices}
        if endpoint.chat_template_kwargs:
            body["chat_template_kwargs"] = endpoint.chat_template_kwargs
        if request.tools:
            body["tools"] = request.tools
        elif request.schema and endpoint.json_schema and "response_format" not in self._refused:
            strict = _strict(request.schema)
            schema = {"name": "reply", "strict": True, "schema": strict}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
            hinted = joined(messages[-1]["content"], "", _schema_hint(request.schema))
            messages[-1] = {**messages[-1], "content": hinted}
        if request.on_text and "stream" not in self._refused:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        body |= {k: v for k, v in request.options.items() if request.tools or k not in _WITH_TOOLS}
        return {k: v for k, v in body.items() if k not in self._refused} | endpoint.extra

    @contextmanager
    def _adapting(self, body: Mapping[str, Any]) -> Iterator[None]:
        try:
            yield
        except OptionError as error:
            extra = self._endpoint.extra
            option = next((o for o in error.options if o in body and o not in extra), None)
            if option is None:
                raise
            if option not in self._refused and option != "max_tokens":
                log.warning("%s refuses %s, so it is left out.", self._endpoint.model, option)
            self._refused.add(option)
            raise AdaptedError(str(error)) from None


class ServerEmbedder:
    """An embedding model on a server. Each batch is a call in the budget."""

    paid = True

    def __init__(self, endpoint: Endpoint, budget: Budget) -> None:
        self._endpoint, self._budget, self._client = endpoint, budget, Client(endpoint)
        self.key = digest([self._client.name, json.dumps(endpoint.extra)])
        self._width: int | None = None
        self._batch_texts = _BATCH_TEXTS

    def embed(self, texts: Sequence[str]) -> Array:
        cut = [text[:_EMBEDDED_CHARACTERS].strip() or "-" for text in texts]  # "" is refused
        return unit(np.concatenate([self._batch(batch) for batch in self._batches(cut)]))

    def _batches(self, texts: Sequence[str]) -> Iterator[list[str]]:
        batch: list[str] = []
        size = 0
        for text in texts:
            size += (own := tokens.at_most(text))
            if batch and (len(batch) >= self._batch_texts or size > _BATCH_TOKENS):
                yield batch
                batch, size = [], own
            batch.append(text)
        yield batch

    def _batch(self, texts: list[str]) -> Array:
        """A refused batch is halved. Only a text that is too long by itself is cut."""
        most = sum(tokens.at_most(text) + 2 for text in texts)
        usage = Usage(1, most, self._endpoint.cost(most, 0))
        try:
            return attempt(
                partial(self._once, texts), usage, "embedding", self._endpoint, self._budget
            )
        except (ContextError, RefusedError) as error:
            if half := len(texts) // 2:
                if "batch" in str(error):
                    self._batch_texts = min(half, self._batch_texts)
                return np.concatenate([self._batch(texts[:half]), self._batch(texts[half:])])
            if isinstance(error, RefusedError) or len(texts[0]) < 100:
                raise
            return self._batch([texts[0][: len(texts[0]) // 2]])

    def _once(self, texts: list[str], seconds: float) -> tuple[Array, Usage]:
        body = {"model": self._endpoint.name, "input": texts, **self._endpoint.extra}
        content = self._client.post("/embeddings", body, seconds)
        try:
            rows = sorted(content["data"], key=lambda row: row.get("index") or 0)
            vectors = np.array([row["embedding"] for row in rows], np.float32)
            count, width = vectors.shape
        except (LookupError, TypeError, AttributeError, ValueError):
            raise self._client.garbled(content) from None
        self._width = self._width or width
        if (count, width) != (len(texts), self._width) or not np.isfinite(vectors).all():
            raise ModelError(
                f"{self._client.name} gave {count} vectors of {width} numbers for "
                f"{len(texts)} texts; {len(texts)} of {self._width} finite numbers were expected."
            )
        read = completions.token_count(content.get("usage"), "prompt_tokens")
        read = read or sum(map(tokens.estimate, texts))
        return vectors, Usage(1, read, self._endpoint.cost(read, 0))


def _on_the_wire(message: ChatMessage) -> ChatMessage:
    """Some servers refuse an empty text beside tool calls."""
    if message.get("tool_calls") and not message.get("content"):
        return {**message, "content": None}
    return message


# Under `strict`, servers enforce only schemas with no optional property and no object with free
# keys. So an optional property may be null, and an object with free keys is a string of JSON.


def _strict(schema: Schema) -> Schema:
    if _has_free_keys(schema):
        return {"type": "string", "description": "A JSON object, written as a string."}
    if "items" in schema:
        return {**schema, "items": _strict(schema["items"])}
    if "properties" not in schema:
        return schema
    properties = {name: _strict(inner) for name, inner in schema["properties"].items()}
    for name in properties.keys() - set(schema.get("required", ())):
        properties[name] = {"anyOf": [properties[name], {"type": "null"}]}
    closed = {"properties": properties, "required": [*properties], "additionalProperties": False}
    return {**schema, **closed}


def _schema_hint(schema: Schema) -> str:
    """What to add to the prompt, since most servers do not show the schema to the model."""
    properties = schema.get("properties", {}).items()
    names = [name for name, inner in properties if _has_free_keys(inner.get("items", inner))]
    if not names:
        return ""
    return f"\n\nUnder {' and '.join(names)}, write each JSON object as a string of JSON."


def _from_strict(text: str, schema: Schema) -> str:
    """A reply to the strict form of a schema, as a reply to the schema itself."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    plain = _restored(value, schema)
    return text if plain == value else json.dumps(plain, ensure_ascii=False)


def _restored(value: Any, schema: Schema) -> Any:
    if isinstance(value, str) and _has_free_keys(schema):
        with suppress(ValueError, RecursionError):
            return json.loads(value or "{}", strict=False)
    if isinstance(value, list):
        return [_restored(item, schema["items"]) for item in value] if "items" in schema else value
    if isinstance(value, dict) and "properties" in schema:
        return {
            name: _restored(item, schema["properties"].get(name, {}))
            for name, item in value.items()
            if item is not None
        }
    return value


def _has_free_keys(schema: Schema) -> bool:
    return schema.get("type") == "object" and "properties" not in schema
