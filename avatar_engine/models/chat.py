"""What every back end takes and gives, and the ways in which a call can fail."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from avatar_engine.core.errors import AvatarError
from avatar_engine.core.messages import image_part
from avatar_engine.core.usage import Usage

ChatMessage = Mapping[str, Any]
"""A message as it is sent, in the form of OpenAI's chat completions."""

Content = str | Sequence[Mapping[str, Any]]
"""A message's: a text, or parts if it has an image."""

Tools = Sequence[Mapping[str, Any]]
"""Tools as they are sent, in that form too."""

Parameters = Mapping[str, Mapping[str, Any]]
"""For each tool, the schema of each parameter."""


def parameters(tools: Tools) -> Parameters:
    functions = [tool["function"] for tool in tools]
    return {f["name"]: (f.get("parameters") or {}).get("properties", {}) for f in functions}


def text_of(message: ChatMessage) -> str:
    """Its content may be a text, a list of parts, or absent."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content if part.get("text"))


def parts_of(content: Content) -> list[Mapping[str, Any]]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if content else []
    return list(content)


def images_of(message: ChatMessage) -> list[Mapping[str, Any]]:
    return [part for part in parts_of(message.get("content") or "") if part["type"] == "image_url"]


def joined(first: Content, between: str, second: Content) -> Content:
    if isinstance(first, str) and isinstance(second, str):
        return first + between + second
    return [*parts_of(first), *parts_of(second)]


class Lora(NamedTuple):
    """An adapter's folder, and the hash of what it holds."""

    folder: str
    version: str


@dataclass(frozen=True, slots=True)
class Request:
    """What is asked of a model.

    `sample` tells apart several samples of one prompt. `schema` describes a JSON reply.

    A model in this process replies with one of the `choices`, if there are any. `Model` fills in
    its role's temperature and adapter, and lowers `max_tokens` to its role's cap.

    An `hf:` model starts its reply with one of the `openers`, and gives the first one's chance as
    its `confidence`. Unless it samples, it takes that one only if the chance is at least `sure`.

    `options` are further fields of a chat completion, such as `stop`, `tool_choice` and
    `response_format`, as a user's own agent sent them. Only a server is given them.

    With an `answer_prefix`, even an empty one, the reply's text after that is an actor's answer,
    and may be streamed. `Model` then fills in `on_text`, which a server's back end calls with the
    text so far whenever something arrives.
    """

    messages: Sequence[ChatMessage]
    tools: Tools = ()
    max_tokens: int | None = None
    sample: int | None = None
    schema: Mapping[str, Any] | None = None
    temperature: float = 0.0
    choices: tuple[str, ...] = ()
    adapter: Lora | None = None
    openers: tuple[str, ...] = ()
    sure: float = 0.5
    options: Mapping[str, Any] = field(default_factory=dict)
    answer_prefix: str | None = None
    on_text: Callable[[str], None] | None = field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, prompt: str, images: Sequence[str] = (), **options: Any) -> "Request":
        """`images` are `data:` URLs."""
        content = joined([*map(image_part, images)], "", prompt) if images else prompt
        return cls([{"role": "user", "content": content}], **options)


class Call(NamedTuple):
    """A tool call. `arguments` is the text as the model wrote it, which need not be JSON."""

    name: str
    arguments: str


class Sampled(NamedTuple):
    """A reply as tokens, for training.

    Under choices, `allowed` has the tokens that could have stood at each place, or none where any
    could, and `logprobs` are among those. `entropy` is ARPO's. A back end may lack the last two.
    """

    prompt: Sequence[int]
    tokens: Sequence[int]
    allowed: Sequence[Sequence[int]] | None = None
    logprobs: Sequence[float] | None = None
    entropy: float | None = None


@dataclass(frozen=True, slots=True)
class Reply:
    """What a model gave back.

    `cut` means that the output cap ended it. A count that the server left out is None.

    `cached_tokens` and `cache_write_tokens` are the parts of the prompt that the provider read from
    its cache, and wrote to it.
    """

    text: str
    calls: tuple[Call, ...] = ()
    reasoning: str = ""
    cut: bool = False
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cost: float = 0.0
    confidence: float | None = None
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    sampled: Sampled | None = field(default=None, compare=False, repr=False)

    @property
    def usage(self) -> Usage:
        return Usage(1, (self.prompt_tokens or 0) + (self.output_tokens or 0), self.cost)


class Backend(Protocol):
    """One attempt at one request. `Model` adds the budget, the cache and retries."""

    @property
    def window(self) -> int | None:
        """The most tokens of prompt and output together, if known."""

    def send(self, request: Request, seconds: float) -> Reply: ...


class ModelError(AvatarError):
    """No call to this model can succeed until something is changed."""


class OutageError(AvatarError):
    """This request got no answer, through no fault of the policy.

    `wait` is the pause that the server asked for. If `billed`, it may still be paid for.
    """

    def __init__(self, message: str, wait: float | None = None, billed: bool = False) -> None:
        super().__init__(message)
        self.wait, self.billed = wait, billed


class TransientError(OutageError):
    """Worth another attempt."""


class RateLimitError(TransientError):
    """Too many requests or tokens for now."""


class RefusedError(OutageError):
    """The server turned this request down, and would again. Others may succeed."""


class OptionError(RefusedError):
    """The server objects to these fields of the request."""

    def __init__(self, message: str, options: Sequence[str]) -> None:
        super().__init__(message)
        self.options = options


class NoSystemError(RefusedError):
    """The server takes no system message for this model."""


class BadReplyError(AvatarError):
    """The server reported the model's own failure as an error. `Model` returns it as `reply`."""

    def __init__(self, message: str, reply: Reply) -> None:
        super().__init__(message)
        self.reply = reply


class AdaptedError(OutageError):
    """The server refused an option, and the next attempt will do without it."""


class NoToolsError(ModelError):
    """The server takes no native tool calls for this model."""


class ToolSchemaError(NoToolsError):
    """The server objects to one of this request's tools. Other requests' may be taken."""


class NeedsResponsesError(NoToolsError):
    """The server takes tool calls for this model, or any request, only by the Responses API."""


class NotFoundError(ModelError):
    """The server has no such model or route, or none for this key."""


class ContextError(AvatarError):
    """The prompt does not fit the model's window, whose size the server may have told."""

    def __init__(self, message: str, window: int | None = None) -> None:
        super().__init__(message)
        self.window = window


class TruncatedError(ContextError):
    """The server answered, but had dropped part of the prompt."""
