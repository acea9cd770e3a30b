"""The typed messages of a transcript, and their form in OpenAI's chat completions."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, get_args

from pydantic import Discriminator

from avatar_engine.core.errors import InputError
from avatar_engine.core.usage import Usage

Role = Literal["system", "user", "assistant", "tool"]
Fault = Literal[
    "format", "malformed", "unknown_tool", "bad_arguments", "exception", "timeout", "outage"
]
"""Why a tool call failed."""
Pattern = Literal[
    "redundant_call", "aborted_execution", "insufficient_calls", "erroneous_reasoning"
]
"""ET-Agent's kinds of error. `core/patterns.py` finds them."""
Trigger = Literal["report", "error", "loop", "interval", "long"]
"""Why the supervisor looked at a step."""
Action = Literal["approve", "provide_guidance", "correct_observation", "run_verification"]

CUT = "[Supervisor: shortened."
"""It opens the note on an observation that has lost something."""

_ROLES = get_args(Role)
_LONGEST_NAME = 64


@dataclass(frozen=True, slots=True)
class Text:
    text: str
    type: Literal["text"] = field(default="text", repr=False)


@dataclass(frozen=True, slots=True)
class Thinking:
    """Reasoning that a model gave apart from its reply."""

    text: str
    type: Literal["thinking"] = field(default="thinking", repr=False)


@dataclass(frozen=True, slots=True)
class Image:
    """`url` is a `data:` URL or an address. A tool, or an actor in `chat`, may give a path."""

    url: str
    type: Literal["image"] = field(default="image", repr=False)


@dataclass(frozen=True, slots=True)
class ToolCall:
    """If the model wrote arguments that are not a JSON object, `raw` has them as written."""

    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    id: str = ""
    raw: str | None = None
    pattern: Pattern | None = None
    type: Literal["tool_call"] = field(default="tool_call", repr=False)


@dataclass(frozen=True, slots=True)
class Intervention:
    """What the supervisor did to a result. With no `action` it failed, and `note` says why.

    It `removed` this many tokens from the observation, which the agent's model then read `reads`
    times. A hint removes fewer than none.
    """

    trigger: Trigger
    action: Action | None
    note: str = ""
    usage: Usage = field(default=Usage())
    removed: int = 0
    reads: int = 1

    @property
    def saving(self) -> int:
        """In tokens, net of its own cost, had the agent done the same without it."""
        return self.removed * self.reads - self.usage.tokens


@dataclass(frozen=True, slots=True)
class ToolResult:
    """What a model was shown for the call `call_id`, or else for its oldest unanswered call.

    `original` is the text before the supervisor changed it. If the tool is another agent, `inner`
    is that one's transcript.

    A reply that was neither an answer nor a call gets a result too, in a user message, with the
    error "format". As it has no call, such a result carries its own `pattern`.
    """

    text: str
    call_id: str = ""
    error: Fault | None = None
    seconds: float | None = None
    original: str | None = None
    interventions: tuple[Intervention, ...] = ()
    inner: tuple["Message", ...] = ()
    pattern: Pattern | None = None
    type: Literal["tool_result"] = field(default="tool_result", repr=False)


Part = Text | Thinking | Image | ToolCall | ToolResult


@dataclass(frozen=True, slots=True, init=False)
class Message:
    """One turn of a conversation. A string stands for a `Text`.

    On an assistant's message, `tokens` are those of the model call that wrote it, prompt included.
    `confidence` is the chance that a student with indicators gave to going on without a tool.
    `agent` names the author, if that is an agent which another one called as a tool.
    """

    role: Role
    content: tuple[Annotated[Part, Discriminator("type")], ...]
    tokens: int = 0
    confidence: float | None = None
    agent: str | None = None

    def __init__(
        self,
        role: Role,
        content: str | Part | Iterable[str | Part],
        tokens: int = 0,
        confidence: float | None = None,
        agent: str | None = None,
    ) -> None:
        if role not in _ROLES:
            raise InputError(f"a message's role is one of {', '.join(_ROLES)}, not {role!r}.")
        given = [content] if isinstance(content, str | Part) else content
        parts = tuple(Text(part) if isinstance(part, str) else part for part in given)
        if others := [part for part in parts if not isinstance(part, Part)]:
            raise InputError(
                "a message holds strings, Text, Thinking, Image, ToolCall and ToolResult, "
                f"not a {type(others[0]).__name__}."
            )
        object.__setattr__(self, "role", role)
        object.__setattr__(self, "content", parts)
        object.__setattr__(self, "tokens", tokens)
        object.__setattr__(self, "confidence", confidence)
        object.__setattr__(self, "agent", agent)

    @property
    def text(self) -> str:
        """Its texts and results, a paragraph each."""
        return "\n\n".join(p.text for p in self.content if isinstance(p, Text | ToolResult))

    @property
    def thinking(self) -> str:
        return "\n\n".join(part.text for part in self.content if isinstance(part, Thinking))

    @property
    def images(self) -> list[Image]:
        return [part for part in self.content if isinstance(part, Image)]

    def with_image_urls(self, change: Callable[[str], str]) -> "Message":
        parts = (Image(change(p.url)) if isinstance(p, Image) else p for p in self.content)
        return replace(self, content=tuple(parts)) if self.images else self

    @property
    def calls(self) -> list[ToolCall]:
        return [part for part in self.content if isinstance(part, ToolCall)]

    @property
    def results(self) -> list[ToolResult]:
        return [part for part in self.content if isinstance(part, ToolResult)]


def call_id(turn: int, place: int = 0) -> str:
    """An id for a call that has none. Mistral's template wants nine letters or digits."""
    return f"call{turn:03}{place:02}"


def to_openai(messages: Iterable[Message], thinking: bool = False) -> list[dict[str, Any]]:
    """The `messages` of a request. With `thinking`, that is given as `reasoning_content`."""
    chat = []
    for message in messages:
        if message.role == "tool":
            chat += _tool_messages(message)
            continue
        written = {"role": message.role, "content": _openai_content(message)}
        if thinking and message.thinking:
            written["reasoning_content"] = message.thinking
        if calls := message.calls:
            written["tool_calls"] = [_openai_call(call) for call in calls]
        chat.append(written)
    return chat


def _tool_messages(message: Message) -> list[dict[str, Any]]:
    """One for each result, with the text and images that follow it."""
    groups: list[list[Part]] = []
    for part in message.content:
        if isinstance(part, ToolResult) or not groups:
            groups.append([])
        groups[-1].append(part)
    return [
        {
            "role": "tool",
            "tool_call_id": next((result.call_id for result in own.results), ""),
            "content": _openai_content(own),
        }
        for own in (Message("tool", parts) for parts in groups)
    ]


def _openai_content(message: Message) -> Any:
    if not message.images:
        return message.text
    return [
        image_part(part.url) if isinstance(part, Image) else {"type": "text", "text": part.text}
        for part in message.content
        if isinstance(part, Image) or (isinstance(part, Text | ToolResult) and part.text)
    ]


def image_part(url: str) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": url}}


def _openai_call(call: ToolCall) -> dict[str, Any]:
    """Only valid JSON and plain names are written: servers refuse a history with others."""
    plain = call.name.isascii() and call.name.replace("-", "_").isidentifier()
    function = {
        "name": call.name[:_LONGEST_NAME] if plain else "unknown",
        "arguments": json.dumps(call.arguments, ensure_ascii=False),
    }
    return {"id": call.id, "type": "function", "function": function}


def from_openai(chat: Iterable[Mapping[str, Any] | Message]) -> tuple[Message, ...]:
    """Messages from the dicts of chat completions. Any that is a `Message` already is kept."""
    try:
        return tuple(each if isinstance(each, Message) else _message(each) for each in chat)
    except (AttributeError, KeyError, TypeError) as error:
        cause = f"one has no {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"these messages cannot be read ({cause}). Each is a dict with a role and content, and "
            "each tool call has a function with a name."
        ) from None


def _message(given: Mapping[str, Any]) -> Message:
    role: Role = "system" if given["role"] == "developer" else given["role"]
    parts = _parts(given.get("content") or given.get("refusal"))
    if role == "tool":
        result = ToolResult(Message(role, parts).text, str(given.get("tool_call_id") or ""))
        return Message(role, [result, *(part for part in parts if isinstance(part, Image))])
    if reasoning := given.get("reasoning_content") or given.get("reasoning"):
        parts.insert(0, Thinking(str(reasoning)))
    for call in given.get("tool_calls") or ():
        name, arguments = str(call["function"]["name"]), call["function"].get("arguments")
        parts.append(parse_call(name, arguments, str(call.get("id") or "")))
    return Message(role, parts)


def _parts(content: Any) -> list[Part]:
    if not isinstance(content, list):
        return [] if content in (None, "") else [Text(str(content))]
    return [
        Image(block["image_url"]["url"])
        if block["type"] == "image_url"
        else Text(str(block.get("text", f"[{block['type']}]")))
        for block in content
    ]


def parse_call(name: str, arguments: object, id: str = "") -> ToolCall:
    """A call from arguments as a model wrote them: JSON text, a dict, or nothing."""
    written = arguments or "{}"
    if not isinstance(written, str):
        written = json.dumps(written, ensure_ascii=False)
    try:
        parsed = json.loads(written, parse_constant=str)
        json.dumps(parsed, allow_nan=False)
    except (ValueError, RecursionError):
        parsed = None
    if isinstance(parsed, dict):
        return ToolCall(name, parsed, id)
    return ToolCall(name, {}, id, raw=written)
