"""A scripted server that also speaks the Responses API, and streams.

What it sends is built with the `openai` package's types, and a request to /responses is checked
against them.
"""

import json
import re
from collections.abc import Iterator
from functools import cache
from itertools import count

import pytest
import scripted
from openai.types import responses as types
from openai.types.chat import ChatCompletionChunk
from openai.types.responses import response_create_params, response_input_param
from pydantic import TypeAdapter
from scripted import Asked, Raw

BREAK = object()
"""Among a stream's events: the connection is lost here."""

_ids = count()
_ITEMS = {
    "message": types.EasyInputMessageParam,
    "written": types.ResponseOutputMessageParam,
    "reasoning": types.ResponseReasoningItemParam,
    "function_call": types.ResponseFunctionToolCallParam,
    "function_call_output": response_input_param.FunctionCallOutput,
}
_CHOICES = {
    "function": types.ToolChoiceFunctionParam,
    "allowed_tools": types.ToolChoiceAllowedParam,
}
_USAGE = {
    "input_tokens": 100,
    "input_tokens_details": {"cached_tokens": 60, "cache_write_tokens": 0},
    "output_tokens": 10,
    "output_tokens_details": {"reasoning_tokens": 4},
    "total_tokens": 110,
}


def message(text, kind="output_text", **more):
    part = {"text": text, "annotations": []} if kind == "output_text" else {"refusal": text}
    about = {"id": f"msg_{next(_ids)}", "role": "assistant", "status": "completed"}
    return {"type": "message", "content": [{"type": kind, **part}], **about, **more}


def reasoning(hidden, summary=None):
    parts = [{"type": "summary_text", "text": summary}] if summary else []
    about = {"id": f"rs_{next(_ids)}", "summary": parts}
    return {"type": "reasoning", "encrypted_content": hidden, **about}


def function_call(name, **arguments):
    ids = {"id": f"fc_{next(_ids)}", "call_id": f"call_{next(_ids)}"}
    written = json.dumps(arguments, separators=(",", ":"))
    return {"type": "function_call", "name": name, "arguments": written, **ids}


def response(*output, status="completed", **more):
    about = {"id": "resp_1", "object": "response", "created_at": 0, "model": "actor", "tools": []}
    about |= {"parallel_tool_calls": True, "tool_choice": "auto", "usage": _USAGE}
    body = {**about, "status": status, "output": [*output], "error": None, **more}
    types.Response.model_validate(body)
    return Raw(200, body)


def response_events(whole):
    numbers = count()

    def event(kind, name, **fields):
        fields |= {"type": f"response.{name}", "sequence_number": next(numbers)}
        kind.model_validate(fields)
        return fields

    for place, item in enumerate(whole.body["output"]):
        at = {"output_index": place}
        yield event(types.ResponseOutputItemAddedEvent, "output_item.added", item=item, **at)
        at |= {"item_id": item["id"], "content_index": 0, "logprobs": []}
        for word in words(item["content"][0]["text"]) if item["type"] == "message" else ():
            yield event(types.ResponseTextDeltaEvent, "output_text.delta", delta=word, **at)
    status = whole.body["status"]
    yield event(getattr(types, f"Response{status.title()}Event"), status, response=whole.body)


def words(text):
    return re.findall(r"\s*\S+|\s+", text)


def chunks(pieces, finish="stop"):
    """A chat completion's stream. A piece is text, a whole delta, or `BREAK`."""

    def chunk(choices, **more):
        body = {"id": "x", "object": "chat.completion.chunk", "created": 0, "model": "actor"}
        ChatCompletionChunk.model_validate(body := {**body, "choices": choices, **more})
        return body

    for piece in pieces:
        delta = {"content": piece} if isinstance(piece, str) else piece
        yield piece if piece is BREAK else chunk([{"index": 0, "delta": delta}])
    yield chunk([{"index": 0, "delta": {}, "finish_reason": finish}])
    yield chunk([], usage={"prompt_tokens": 300, "completion_tokens": 7, "total_tokens": 307})
    yield "[DONE]"


def _deltas(said):
    """A whole message in pieces: its words, then each call's name and its arguments in halves."""
    yield from words(said.get("content") or "")
    for index, made in enumerate(said.get("tool_calls", ())):
        name, arguments = made["function"]["name"], made["function"]["arguments"]
        yield {"tool_calls": [{"index": index, **made, "function": {"name": name}}]}
        for half in (arguments[:3], arguments[3:]):
            yield {"tool_calls": [{"index": index, "function": {"arguments": half}}]}


def _check(kind, value):
    _adapter(kind).dump_json(_adapter(kind).validate_python(value, extra="forbid"))  # it is lazy


_adapter = cache(TypeAdapter)


def _check_request(asked):
    assert (
        asked.keys() <= response_create_params.ResponseCreateParamsStreaming.__annotations__.keys()
    )
    assert asked["max_output_tokens"] >= 16
    for item in asked["input"]:
        _check(_ITEMS["written" if item.get("id", "").startswith("msg") else item["type"]], item)
    for tool in asked.get("tools", ()):
        _check(types.FunctionToolParam, tool)
    if isinstance(choice := asked.get("tool_choice"), dict):
        _check(_CHOICES[choice["type"]], choice)
    _check(types.ResponseTextConfigParam, asked.get("text", {}))
    _check(response_create_params.Reasoning, asked.get("reasoning", {}))
    calls, results = (
        sorted(item["call_id"] for item in asked["input"] if item["type"] == kind)
        for kind in ("function_call", "function_call_output")
    )
    assert calls == results


class Server(scripted.Server):
    """A script may also return an iterator of events. Any other reply is streamed if asked.

    `hung_up` counts the streams that their client left.
    """

    def __init__(self, script):
        self.faults, self.hung_up = [], 0
        super().__init__(script)
        self.RequestHandlerClass = _Handler

    def respond(self, asked):
        if by_responses := asked.path.endswith("/responses"):
            try:
                _check_request(asked)
            except (AssertionError, ValueError) as fault:
                self.faults.append(fault)
                return scripted.error(400, str(fault))
        if not (by_responses or asked.get("stream")):
            return super().respond(asked)
        said = self.script(asked)
        if isinstance(said, Raw):
            return response_events(said) if asked.get("stream") and "output" in said.body else said
        if isinstance(said, Iterator):
            return said
        return chunks(_deltas({"content": said} if isinstance(said, str) else said))


class _Handler(scripted._Handler):
    def do_POST(self):
        asked = Asked(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        asked.headers, asked.path = self.headers, self.path
        self.server.requests.append(asked)
        said = self.server.respond(asked)
        self.send_response(said.status if isinstance(said, Raw) else 200)
        if isinstance(said, Raw):
            body = json.dumps(said.body).encode()
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body)
            return
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        try:
            self._stream(said)
        except ConnectionError:
            self.server.hung_up += 1
            raise

    def _stream(self, events):
        for event in events:
            if event is BREAK:
                self.close_connection = True
                return
            line = f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(line), line))
        self.wfile.write(b"0\r\n\r\n")


@pytest.fixture(name="wire")
def wire_fixture():
    """Start such servers. The test fails if one was sent a request that breaks the contract."""
    servers = []

    def start(script):
        servers.append(Server(script))
        return servers[-1]

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()
        assert not server.faults
