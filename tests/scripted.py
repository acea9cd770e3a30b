"""An OpenAI-compatible server on loopback that says what a test tells it to.

It tests plumbing and faults. No figure from it says anything about quality.
"""

import json
import re
import sys
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise

from avatar_engine.models.chat import text_of


@dataclass
class Raw:
    """A whole HTTP response."""

    status: int
    body: object = "no"
    headers: dict = field(default_factory=dict)


def error(status, message="no", headers=None, **more):
    return Raw(status, {"error": {"message": message, **more}}, headers or {})


def call(tool, arguments=None, **named):
    """`arguments` is sent as it is, so it can be broken."""
    function = {"name": tool, "arguments": json.dumps(named) if arguments is None else arguments}
    return {"content": None, "tool_calls": [{"id": "x", "type": "function", "function": function}]}


def advice(*add, **more):
    return json.dumps({"diagnosis": "scripted", "add": add, "remove": [], **more})


class Asked(dict):
    """A request's body."""

    @property
    def text(self):
        return "\n".join(map(text_of, self["messages"]))

    @property
    def system(self):
        return "".join(m["content"] for m in self["messages"] if m["role"] == "system")

    @property
    def demos(self):
        """The turns of solved examples, which come before the query."""
        messages, ends = self["messages"], [0]
        has_calls = any(m.get("tool_call_id", "").startswith("demo") for m in messages)
        for n, (first, second) in enumerate(pairwise(messages), 1):
            is_answer = first["role"] == "assistant" and not first.get("tool_calls")
            is_demo = has_calls or text_of(first).startswith("Answer: ")
            if is_answer and is_demo and second["role"] == "user":
                ends.append(n)
        return [m for m in messages[: ends[-1]] if m["role"] != "system"]

    @property
    def turns(self):
        return [m for m in self["messages"] if m["role"] != "system"][len(self.demos) :]

    @property
    def query(self):
        return next(m["content"] for m in self.turns if m["role"] == "user")

    @property
    def results(self):
        return [m["content"] for m in self.turns if m["role"] == "tool"]

    @property
    def number(self):
        return int(re.search(r"\d+", self.query)[0])


class Server(ThreadingHTTPServer):
    """`script` takes an `Asked` and returns text, a message (with `usage` or `finish`) or `Raw`."""

    request_queue_size = 256

    def __init__(self, script, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.script, self.requests, self.billed = script, [], []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def to(self, model):
        return [asked for asked in self.requests if asked["model"] == model]

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # a client may be killed
            super().handle_error(request, address)

    def respond(self, asked):
        for message in asked.get("messages", ()):
            for made in message.get("tool_calls", ()):
                try:
                    json.loads(made["function"]["arguments"])
                except ValueError:
                    return error(400, "invalid JSON in the history")
        said = self.script(asked)
        if isinstance(said, Raw):
            return said
        message = {"content": said} if isinstance(said, str) else dict(said)
        usage = {"prompt_tokens": len(asked.text) // 4 + 5, "completion_tokens": 5}
        usage, finish = message.pop("usage", usage), message.pop("finish", "stop")
        self.billed.append(sum(n for n in (usage or {}).values() if isinstance(n, int)))
        choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": finish}
        about = {"id": "x", "object": "chat.completion", "created": 0, "model": asked["model"]}
        return Raw(200, {**about, "choices": [choice], "usage": usage})


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        asked = Asked(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        asked.headers, asked.path = self.headers, self.path
        self.server.requests.append(asked)
        raw = self.server.respond(asked)
        body = (raw.body if isinstance(raw.body, str) else json.dumps(raw.body)).encode()
        self.send_response(raw.status)
        for name, value in {"Content-Length": len(body), **raw.headers}.items():
            self.send_header(name, value)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass
