"""OpenAI's Responses API: a chat completion's request in its form, and its response as a reply.

Nothing is stored at the server. A model's reasoning comes encrypted instead, and is sent back with
the later requests of its conversation.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from avatar_engine.core.data import digest
from avatar_engine.core.memo import MB, ByteCache
from avatar_engine.core.messages import parse_call
from avatar_engine.models import completions
from avatar_engine.models.chat import Call, ChatMessage, Reply, Request, text_of
from avatar_engine.models.server_errors import Meaning, finish_meaning

Item = Mapping[str, Any]
"""One entry of a request's `input`, or of a response's `output`."""

_LEAST_OUTPUT = 16  # OpenAI refuses a lower cap
_CHAT_ONLY = {"frequency_penalty", "presence_penalty", "logit_bias", "logprobs", "seed"}
_CHAT_ONLY |= {"prediction", "modalities", "audio", "web_search_options"}
_TRANSLATED = {"messages", "max_tokens", "max_completion_tokens", "response_format", "verbosity"}
_TRANSLATED |= {"reasoning_effort", "stop", "n", "stream_options"}
_USAGE_NAMES = {
    "input_tokens": "prompt_tokens",
    "input_tokens_details": "prompt_tokens_details",
    "output_tokens": "completion_tokens",
}


def chat_only(fields: Mapping[str, Any]) -> set[str]:
    """Those of a chat completion's fields that are set, and that this API has nothing for."""
    return {name for name in _CHAT_ONLY if fields.get(name)}


def request_body(chat: Mapping[str, Any], outputs: "EarlierOutputs | None") -> dict[str, Any]:
    """A field that is not known here is passed on. Without `outputs`, no reasoning is carried."""
    given = {name: value for name, value in chat.items() if value is not None}
    body: dict[str, Any] = {"store": False}
    if outputs:
        body["include"] = ["reasoning.encrypted_content"]
    body |= {k: v for k, v in given.items() if k not in _TRANSLATED and k not in _CHAT_ONLY}
    body["input"] = list(_input(chat["messages"], outputs))
    if cap := given.get("max_completion_tokens") or given.get("max_tokens"):
        body["max_output_tokens"] = max(cap, _LEAST_OUTPUT)
    if "tools" in given:  # unless it is told, this API tries to make a schema strict
        body["tools"] = [{"strict": False, **_unnested(tool)} for tool in given["tools"]]
    if isinstance(choice := given.get("tool_choice"), Mapping):
        body["tool_choice"] = _tool_choice(choice)
    if "response_format" in given:
        body["text"] = {"format": _unnested(given["response_format"]), **body.get("text", {})}
    if "verbosity" in given:
        body["text"] = {"verbosity": given["verbosity"], **body.get("text", {})}
    if "reasoning_effort" in given:
        body["reasoning"] = {"effort": given["reasoning_effort"], **body.get("reasoning", {})}
    return body


def _unnested(typed: Mapping[str, Any]) -> dict[str, Any]:
    """`{"type": T, T: {...}}` as `{"type": T, ...}`."""
    kind = typed.get("type", "function")
    fields = {"type": kind, **typed, **typed.get(kind, {})}
    return {name: value for name, value in fields.items() if name != kind and value is not None}


def _tool_choice(choice: Mapping[str, Any]) -> dict[str, Any]:
    flat = _unnested(choice)
    return flat | {"tools": [*map(_unnested, flat["tools"])]} if "tools" in flat else flat


def _input(messages: Sequence[ChatMessage], outputs: "EarlierOutputs | None") -> Iterator[Item]:
    """A turn that is sent back as the server wrote it has the server's own ids for its calls."""
    kept, server_ids = outputs.of(messages) if outputs else {}, dict[str, str]()
    for place, message in enumerate(messages):
        calls = message.get("tool_calls") or ()
        if message["role"] == "tool":
            answered = server_ids.get(message["tool_call_id"], message["tool_call_id"])
            yield {"type": "function_call_output", "call_id": answered, "output": text_of(message)}
        elif output := kept.get(place):
            written = [item["call_id"] for item in _of_type("function_call", output.items)]
            server_ids.update(zip([call["id"] for call in calls], written, strict=True))
            yield from output.items
        else:
            if message.get("content") or not calls:
                yield {"type": "message", "role": message["role"], "content": _content(message)}
            for call in calls:
                server_ids.pop(call["id"], None)
                name, arguments = completions.read_call(call["function"], cut=False)
                named = {"call_id": call["id"], "name": name, "arguments": arguments}
                yield {"type": "function_call", **named}


def _content(message: ChatMessage) -> str | list[Item]:
    if message["role"] == "user" and isinstance(message.get("content"), list):
        return [*map(_part, message["content"])]
    return text_of(message)


def _part(part: Mapping[str, Any]) -> Item:
    match part["type"]:
        case "text":
            return {"type": "input_text", "text": part["text"]}
        case "image_url":
            url, detail = part["image_url"]["url"], part["image_url"].get("detail") or "auto"
            return {"type": "input_image", "image_url": url, "detail": detail}
        case "file":
            return {"type": "input_file", **part["file"]}
    return part


def read_response(name: str, content: Mapping[str, Any], request: Request) -> Reply:
    """Beside a final answer, what the model marked as commentary counts as thinking."""
    items, details = content["output"], content.get("incomplete_details") or {}
    reasons = [reason for reason in (content.get("status"), details.get("reason")) if reason]
    usage = {_USAGE_NAMES.get(k, k): count for k, count in (content.get("usage") or {}).items()}
    written = completions.token_count(usage, "completion_tokens") or 0
    if request.max_tokens and written == max(request.max_tokens, _LEAST_OUTPUT):
        reasons.append("length")  # Ollama calls such a response completed
    cut = finish_meaning(*reasons) is Meaning.CUT
    calls = tuple(completions.read_call(item, cut) for item in _of_type("function_call", items))
    said, thoughts = _of_type("message", items), _of_type("reasoning", items)
    if final := [item for item in said if item.get("phase") != "commentary"]:
        thoughts += [item for item in said if item not in final]
    text = "".join(map(_text, final or said))
    reply = Reply(text, calls, "\n".join(filter(None, map(_text, thoughts))))
    return completions.finished(name, completions.with_usage(reply, usage), *reasons)


def gathered(
    events: Iterable[Mapping[str, Any]], on_text: Callable[[str], None]
) -> dict[str, Any] | None:
    """The response that a stream ends with, or None if that broke off."""
    text, commentary, whole = "", set[str](), None
    for event in events:
        match event.get("type"):
            case "response.output_item.added" if event["item"].get("phase") == "commentary":
                commentary.add(event["item"]["id"])
            case "response.output_text.delta" | "response.refusal.delta":
                text += "" if event.get("item_id") in commentary else event["delta"]
            case "response.completed" | "response.incomplete" | "response.failed":
                whole = event["response"]
            case "error":
                whole = {"error": event}
        on_text(text)
    return whole


def stopped(reply: Reply, stop: str | Sequence[str] | None) -> Reply:
    """This API has no stop sequences, so the text is cut here. The model has written past them."""
    sequences = filter(None, [stop] if isinstance(stop, str) else stop or ())
    if found := [reply.text.index(each) for each in sequences if each in reply.text]:
        return replace(reply, text=reply.text[: min(found)], calls=(), cut=False)
    return reply


def _of_type(kind: str, items: Sequence[Item]) -> list[Item]:
    return [item for item in items if item["type"] == kind]


def _text(item: Item) -> str:
    parts = item.get("content") or item.get("summary") or ()
    return "".join(part.get("text") or part.get("refusal") or "" for part in parts)


class _Output(NamedTuple):
    items: Sequence[Item]
    tokens: int


class EarlierOutputs:
    """Recent responses that hold more than a chat message can: reasoning, or a message's phase.

    Each is known by the whole conversation that led to it, so no other conversation is sent it. A
    turn that is not here, as after a restart, is sent as its text and calls alone.
    """

    def __init__(self) -> None:
        self._kept = ByteCache[str, _Output](64 * MB, lambda output: len(json.dumps(output.items)))

    def keep(self, messages: Sequence[ChatMessage], reply: Reply, items: Sequence[Item]) -> None:
        reasoning = _of_type("reasoning", items)
        holds_more = reasoning or any(item.get("phase") for item in items)
        whole = not reply.cut and all(item.get("encrypted_content") for item in reasoning)
        if holds_more and whole:
            key = _key(["", *_keys(messages)][-1], "assistant", reply.text, reply.calls)
            self._kept.put(key, _Output(items, reply.output_tokens or 0))

    def of(self, messages: Sequence[ChatMessage]) -> dict[int, _Output]:
        """By the place of the assistant's message that each became."""
        found = enumerate(map(self._kept.get, _keys(messages)))
        return {place: output for place, output in found if output}

    def tokens(self, messages: Sequence[ChatMessage]) -> int:
        return sum(output.tokens for output in self.of(messages).values())


def _keys(messages: Sequence[ChatMessage]) -> Iterator[str]:
    """For each message, a hash of the conversation up to it."""
    key = ""
    for message in messages:
        functions = (call["function"] for call in message.get("tool_calls") or ())
        calls = [completions.read_call(function, cut=False) for function in functions]
        content = _content(message)
        text = content if isinstance(content, str) else json.dumps(content)
        yield (key := _key(key, message["role"], text, calls))


def _key(before: str, role: str, text: str, calls: Sequence[Call]) -> str:
    """A loop gives calls its own ids, and writes their arguments again with its own spacing."""
    written = [[call.name, parse_call(*call).arguments] for call in calls]
    return digest([before, role, text.strip(), json.dumps(written, sort_keys=True)])
