"""The routes of OpenAI's API: models, and chat completions, whole or streamed."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, Field

from avatar_engine.models.streaming import AnswerStream
from avatar_engine.serving.conversation import ChatReply
from avatar_engine.serving.schemas import MAX_RESULTS, Answer, RequestError, request_error
from avatar_engine.serving.service import Service, new_request_id

Json = dict[str, Any]
Turn = tuple[Answer, ChatReply]

_UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_tasks: set[asyncio.Future[Any]] = set()  # the event loop alone would not keep them alive


class Part(BaseModel, extra="allow"):
    type: str
    text: str = ""


class Message(BaseModel):
    role: str
    content: str | list[Part] | None = None
    tool_calls: list[Json] | None = None
    tool_call_id: str | None = None


class StreamOptions(BaseModel):
    include_usage: bool | None = False


class Chat(BaseModel):
    """The conversation so far. The policy decides the sampling, and opens the system prompt."""

    messages: list[Message]
    model: str | None = None
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    tools: list[Json] | None = Field(default=None, description="Those that the caller runs.")
    tool_choice: str | Json | None = Field(default=None, description="none, or else auto.")
    parallel_tool_calls: bool | None = True
    n: Literal[1] | None = 1
    k: int = Field(default=5, ge=1, le=MAX_RESULTS, description="The nodes to name.")
    inputs: dict[str, str] = Field(default={}, description="The task's further inputs, by name.")


def openai_routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1")

    def model() -> Json:
        record = service.current.record
        about = {"created": int(record.started_at.timestamp()), "owned_by": "avatar-engine"}
        return {"id": record.task.name, "object": "model", **about}

    @router.get("/models")
    async def models() -> Json:
        return {"object": "list", "data": [model()]}

    @router.get("/models/{wanted:path}")
    async def one_model(wanted: str) -> Json:
        if wanted != (only := model())["id"]:
            raise RequestError(404, "model_not_found", f"the only model is {only['id']}.")
        return only

    @router.post("/chat/completions")
    async def chat(request: Chat, connection: Request) -> Response:
        """The actor's next turn. A retrieval reply names the top nodes, best first."""
        request_id, name = new_request_id(), service.current.record.task.name
        head = {"id": request_id, "created": int(time.time()), "model": name}
        turn = partial(_turn, service, request_id, request)
        if request.stream:
            include_usage = bool(request.stream_options and request.stream_options.include_usage)
            return await _streamed(turn, head, include_usage, connection)
        answer, reply = await turn(None)
        choice = {"index": 0, "message": reply.message, "finish_reason": _finish(answer, reply)}
        completion = {"object": "chat.completion", "choices": [choice], "usage": _usage(answer)}
        return JSONResponse(head | completion | _ranking(answer))

    return router


async def _turn(
    service: Service, request_id: str, request: Chat, stream: AnswerStream | None
) -> Turn:
    messages = [message.model_dump(exclude_unset=True) for message in request.messages]
    tools = [] if request.tool_choice == "none" else request.tools or []
    answer, reply = await service.chat(
        request_id, messages, tools, request.inputs, request.k, stream
    )
    if request.parallel_tool_calls is False:
        return answer, replace(reply, tool_calls=reply.tool_calls[:1])
    return answer, reply


async def _streamed(
    take_turn: Callable[[AnswerStream], Awaitable[Turn]],
    head: Json,
    include_usage: bool,
    connection: Request,
) -> Response:
    """The response starts with its first text, so that an error before that has its own status."""
    pieces, loop = asyncio.Queue[str | None](), asyncio.get_running_loop()
    stream = AnswerStream(lambda piece: loop.call_soon_threadsafe(pieces.put_nowait, piece))
    turn = asyncio.ensure_future(take_turn(stream))
    watcher = asyncio.create_task(_hang_up_on_disconnect(connection, stream))

    def ended(_: object) -> None:
        pieces.put_nowait(None)
        watcher.cancel()
        _tasks.difference_update([turn, watcher])
        if not turn.cancelled():
            turn.exception()  # or asyncio logs it, if the caller has gone

    _tasks.update([turn, watcher])
    turn.add_done_callback(ended)
    if (first := await pieces.get()) is None:
        turn.result()
    head = head | {"object": "chat.completion.chunk"}

    async def events() -> AsyncIterator[str]:
        yield _event(head | _delta({"role": "assistant", "content": ""}))
        piece = first
        while piece is not None:
            yield _event(head | _delta({"content": piece}))
            piece = await pieces.get()
        try:
            ending = "".join(_event(head | chunk) for chunk in _ending(*await turn, include_usage))
        except Exception as error:  # noqa: BLE001 - the status has been sent
            ending = _event(request_error(error).body)
        yield f"{ending}data: [DONE]\n\n"

    return StreamingResponse(events(), headers=_UNBUFFERED, media_type="text/event-stream")


async def _hang_up_on_disconnect(connection: Request, stream: AnswerStream) -> None:
    while (await connection.receive())["type"] != "http.disconnect":
        pass
    stream.hang_up()


def _ending(answer: Answer, reply: ChatReply, include_usage: bool) -> Iterator[Json]:
    for index, call in enumerate(reply.message.get("tool_calls", ())):
        yield _delta({"tool_calls": [{"index": index, **call}]})
    yield _delta({}, _finish(answer, reply)) | _ranking(answer)
    if include_usage:
        yield {"choices": [], "usage": _usage(answer)}


def _delta(delta: Json, finish_reason: str | None = None) -> Json:
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def _event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"


def _finish(answer: Answer, reply: ChatReply) -> str:
    if reply.tool_calls:
        return "tool_calls"
    return "stop" if answer.status == "ok" else "length"


def _usage(answer: Answer) -> dict[str, int]:
    usage = {"prompt_tokens": answer.prompt_tokens, "completion_tokens": answer.completion_tokens}
    return usage | {"total_tokens": sum(usage.values())}


def _ranking(answer: Answer) -> dict[str, Any]:
    return answer.model_dump(include={"ids", "scores", "confidence"} if answer.scores else {"ids"})
