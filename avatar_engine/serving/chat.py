"""The routes of OpenAI's API."""

import json
import time
from collections.abc import Iterator
from typing import Any, Literal

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

from avatar_engine.serving.forms import MOST_RESULTS, Answer, Question, RefusalError
from avatar_engine.serving.service import Service


class Part(BaseModel):
    type: str
    text: str = ""


class Message(BaseModel):
    role: str
    content: str | list[Part] | None = None


class StreamOptions(BaseModel):
    include_usage: bool | None = False


class Chat(BaseModel):
    """The last user message is the query. The policy decides the prompt, tools and sampling."""

    messages: list[Message]
    model: str | None = None
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    n: Literal[1] | None = 1
    k: int = Field(default=5, ge=1, le=MOST_RESULTS, description="The nodes to name.")
    inputs: dict[str, str] = Field(default={}, description="The task's further inputs, by name.")


def routes(service: Service) -> APIRouter:
    router, name = APIRouter(prefix="/v1"), service.record.task.name
    created = int(service.record.started_at.timestamp())
    model = {"id": name, "object": "model", "created": created, "owned_by": "avatar-engine"}

    @router.get("/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [model]}

    @router.get("/models/{wanted:path}")
    async def one_model(wanted: str) -> dict[str, Any]:
        if wanted != name:
            raise RefusalError(404, "model_not_found", f"the only model is {name}.")
        return model

    @router.post("/chat/completions")
    async def chat(asked: Chat) -> Response:
        """Answer a query. A retrieval reply names the top nodes, best first."""
        answer = await service.ask(Question(query=_query(asked), inputs=asked.inputs, k=asked.k))
        head = {"id": answer.id, "created": int(time.time()), "model": name}
        said = as_text(answer, service.ranks)
        if asked.stream:
            counted = bool(asked.stream_options and asked.stream_options.include_usage)
            events = (f"data: {event}\n\n" for event in _events(head, answer, said, counted))
            return Response("".join(events), media_type="text/event-stream")
        message = {"role": "assistant", "content": said}
        choice = {"index": 0, "message": message, "finish_reason": _finish(answer)}
        whole = {"object": "chat.completion", "choices": [choice], "usage": _usage(answer)}
        return JSONResponse(head | whole | {"ids": answer.ids})

    return router


def as_text(answer: Answer, ranks: bool) -> str:
    if answer.status != "ok":
        return f"No answer: {answer.error}."
    if not (ranks and answer.results):
        return answer.answer
    lines = (f"{' '.join(r.name.split())} [{r.id}]" for r in answer.results)
    return "\n".join(f"{rank}. {line}" for rank, line in enumerate(lines, 1))


def _query(asked: Chat) -> str:
    said = next((m for m in reversed(asked.messages) if m.role == "user"), None)
    if said is None:
        raise RefusalError(400, "invalid_request", "no message is from the user.")
    if not isinstance(said.content, list):
        return said.content or ""
    if any(part.type != "text" for part in said.content):
        raise RefusalError(400, "invalid_request", "this actor reads only text.")
    return "\n".join(part.text for part in said.content)


def _events(head: dict[str, Any], answer: Answer, said: str, counted: bool) -> Iterator[str]:
    """An actor has no answer until it has finished, so the stream begins only then."""
    head = head | {"object": "chat.completion.chunk"}
    lines = ({"content": line} for line in said.splitlines(keepends=True))
    for delta in ({"role": "assistant", "content": ""}, *lines, {}):
        choice = {"index": 0, "delta": delta, "finish_reason": None if delta else _finish(answer)}
        yield json.dumps(head | {"choices": [choice]} | ({} if delta else {"ids": answer.ids}))
    if counted:
        yield json.dumps(head | {"choices": [], "usage": _usage(answer)})
    yield "[DONE]"


def _finish(answer: Answer) -> str:
    return "stop" if answer.status == "ok" else "length"


def _usage(answer: Answer) -> dict[str, int]:
    read, wrote = answer.prompt_tokens, answer.completion_tokens
    return {"prompt_tokens": read, "completion_tokens": wrote, "total_tokens": read + wrote}
