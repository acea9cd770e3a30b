"""The gateway's HTTP server. One serves the whole process, on loopback.

It is the standard library's, so that optimizing an agent needs no extra.
"""

import json
import os
import secrets
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from pydantic import ValidationError

from avatar_engine.core import workers
from avatar_engine.core.errors import invalid
from avatar_engine.gateway import chat_api, responses_api
from avatar_engine.gateway.chat_api import Json, RequestError
from avatar_engine.gateway.session import Session

MAX_BYTES = 32_000_000
_CHUNK = 65_536

_starting = threading.Lock()


@dataclass(frozen=True)
class LLM:
    """Where an agent reaches its model. `api_key` works for one episode, and nowhere else."""

    base_url: str
    api_key: str = field(repr=False)
    model: str


@contextmanager
def opened(session: Session) -> Iterator[LLM]:
    with _starting:
        server = _server(os.getpid())
    token = f"episode-{secrets.token_hex(16)}"
    server.sessions[token] = session
    try:
        yield LLM(f"http://127.0.0.1:{server.server_port}/v1", token, session.model_name)
    finally:
        del server.sessions[token]


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.sessions: dict[str, Session] = {}

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # an agent may be ended at any time
            super().handle_error(request, client_address)


@cache
def _server(process: int) -> _Server:
    """A forked process needs its own."""
    workers.started((server := _Server()).serve_forever)
    return server


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1  # the head and the body leave together
    timeout = 60  # agents leave their connections open
    server: _Server

    def do_GET(self) -> None:
        with self._refusing():
            name = self._session().model_name
            if self._route != "/models":
                raise self._no_route()
            model = {"id": name, "object": "model", "created": 0, "owned_by": "avatar-engine"}
            self._send(200, {"object": "list", "data": [model]})

    def do_POST(self) -> None:
        with self._refusing():
            session = self._session()
            with session.noting_refusals():
                match self._route:
                    case "/chat/completions":
                        self._complete(session, self._body())
                    case "/responses":
                        self._respond(session, self._body())
                    case "/embeddings":
                        self._send(200, session.embed(self._body()))
                    case _:
                        raise self._no_route()

    def handle_expect_100(self) -> bool:
        super().handle_expect_100()
        self.wfile.flush()
        return True

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _complete(self, session: Session, body: Json) -> None:
        with _validating():
            asked = chat_api.read(body)
        whole = chat_api.completion(session.chat(asked), session.model_name)
        if not body.get("stream"):
            return self._send(200, whole)
        chunks = map(json.dumps, chat_api.chunks(whole, body))
        return self._stream(f"data: {data}" for data in (*chunks, "[DONE]"))

    def _respond(self, session: Session, body: Json) -> None:
        with _validating():
            asked = responses_api.read(body, session.stored)
        answered = session.chat(asked)
        whole = responses_api.response(answered, session.model_name, body)
        session.stored.add(whole, asked, body, answered)
        if not body.get("stream"):
            return self._send(200, whole)
        events = responses_api.events(whole)
        return self._stream(f"event: {each['type']}\ndata: {json.dumps(each)}" for each in events)

    @property
    def _route(self) -> str:
        return "/" + self.path.partition("?")[0].removeprefix("/v1").strip("/")

    def _no_route(self) -> RequestError:
        routes = "/v1/chat/completions, /v1/responses and /v1/embeddings"
        return RequestError(f"the gateway has no route {self.path[:80]}. It has {routes}.", 404)

    def _session(self) -> Session:
        token = self.headers.get("Authorization", "").partition(" ")[2].strip()
        if (session := self.server.sessions.get(token)) is None:
            raise RequestError(
                "this key is not that of an episode under way. Make the client anew for each "
                "episode, with its llm.api_key or OPENAI_API_KEY.",
                401,
                "invalid_api_key",
            )
        return session

    def _body(self) -> Json:
        try:
            body = json.loads(self._content())
        except (ValueError, RecursionError):
            body = None
        if not isinstance(body, dict):
            raise RequestError("the body of a request must be a JSON object.")
        return body

    def _content(self) -> bytes:
        if self.headers.get("Transfer-Encoding", "").lower() != "chunked":
            return self._read(int(self.headers.get("Content-Length", 0)), MAX_BYTES)
        content = bytearray()
        while size := int(self.rfile.readline(100).partition(b";")[0], 16):
            content += self._read(size, MAX_BYTES - len(content))
            self.rfile.readline(2)
        self.rfile.readline(2)
        return bytes(content)

    def _read(self, size: int, most: int) -> bytes:
        if not 0 <= size <= most:
            raise RequestError(f"a request can have at most {MAX_BYTES:,} bytes.", 413)
        return self.rfile.read(size)

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        """The gateway has done its own retries, so it tells the client to make none."""
        try:
            yield
        except RequestError as error:
            about = {"message": str(error), "type": "invalid_request_error", "code": error.code}
            headers = {"x-should-retry": "false", "Connection": "close"}
            self._send(error.status, {"error": about}, headers)
            self._discard_rest()

    def _discard_rest(self) -> None:
        """A client that is cut off while it sends never reads why."""
        self.wfile.flush()
        self.connection.settimeout(0.5)
        with suppress(OSError):
            for _ in range(4 * MAX_BYTES // _CHUNK):
                if not self.rfile.read(_CHUNK):
                    break

    def _send(self, status: int, body: Json, headers: dict[str, str] | None = None) -> None:
        self._write(
            status, json.dumps(body), {"Content-Type": "application/json", **(headers or {})}
        )

    def _stream(self, events: Iterable[str]) -> None:
        content = "".join(f"{event}\n\n" for event in events)
        self._write(200, content, {"Content-Type": "text/event-stream"})

    def _write(self, status: int, content: str, headers: dict[str, str]) -> None:
        self.send_response_only(status)
        for name, value in (headers | {"Content-Length": str(len(content))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content.encode("ascii"))


@contextmanager
def _validating() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise RequestError(str(invalid("the gateway cannot pass on this request", error))) from None
