"""The built-in agent's loop: ask the model, run its tool calls, append the messages, and stop."""

import copy
import json
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from avatar_engine.agents.hook import Hook
from avatar_engine.agents.prompt import announcement
from avatar_engine.agents.window import NO_REPLY, Window
from avatar_engine.config import AgentSettings
from avatar_engine.core.errors import suggest
from avatar_engine.core.example import Example
from avatar_engine.core.messages import (
    Image,
    Message,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    call_id,
    to_openai,
)
from avatar_engine.core.policy import Adapter
from avatar_engine.core.tokens import shorten
from avatar_engine.core.trajectory import Status, Step, Trajectory, exchanges
from avatar_engine.core.usage import Usage
from avatar_engine.models.chat import (
    Call,
    ContextError,
    OutageError,
    RefusedError,
    Reply,
    Request,
    TruncatedError,
)
from avatar_engine.models.model import Model, metered
from avatar_engine.retrieval.tools.image_tools import query_image
from avatar_engine.tools.tool import Result, Tool

LAST_CHANCE = "No more tool calls are allowed. Give your final answer now."
_ALIKE = 3
"""Turns with the same failed call, after which the model is asked for its answer."""
_NO_ANSWER = (
    "Error: that reply had no answer and no tool call outside its thinking. "
    "Think less, then give one."
)


@dataclass
class Episode:
    """The agent's work on one example. It is over once it has a `status`.

    `sample` seeds the model's replies. Unless it `ends_at_outage`, the model is told when a tool's
    service is down, and goes on. The step limit does not count the model's `earlier_turns`.
    """

    example: Example
    messages: list[Message]
    tools: Mapping[str, Tool]
    schemas: Sequence[Mapping[str, Any]]
    settings: AgentSettings
    window: Window
    hooks: list[Hook]
    sample: int | None = None
    adapter: Adapter | None = None
    ends_at_outage: bool = False
    earlier_turns: int = 0
    is_stuck: bool = False
    status: Status | None = None
    error: str | None = None
    usage: Usage = field(default=Usage())
    output_tokens: int = 0
    seconds: float = 0.0

    def run(self, model: Model) -> None:
        while self.status is None:
            self.step(model)

    def step(self, model: Model) -> Reply | None:
        """One reply and its calls. If the model gives none, the episode ends."""
        if (reply := self.ask(model)) is not None:
            self.enact([reply])
        return reply

    def ask(self, model: Model) -> Reply | None:
        """A reply that is not taken yet: see `enact`."""
        reply = None
        with self._metered():
            reply = self.window.ask(model, self.request, self.messages)
        return reply

    def enact(self, replies: Iterable[Reply]) -> None:
        """Take these replies as if the model had written them. Their calls are really made."""
        for reply in replies:
            if self.status is None:
                with self._metered():
                    self._take(reply)

    def recall(self, step: Step) -> None:
        """Take a step that was made before, with the result that it had. Nothing is run."""
        call = ToolCall(step.tool, step.arguments, next(self._new_call_ids()))
        self.messages.append(_assistant(Reply(step.thought), [call]))
        self.messages.append(Message("tool", ToolResult(step.observation, call.id, step.error)))

    def tell(self, words: str) -> None:
        """Add to the last result, or to the query. Many servers refuse two user turns in a row."""
        *parts, last = self.messages[-1].content
        added = [Text(f"{last.text}\n\n{words}")] if isinstance(last, Text) else [last, Text(words)]
        self.messages[-1] = replace(self.messages[-1], content=(*parts, *added))

    def request(self) -> Request:
        shown = self.window.shown(self.messages, has_tools=bool(self.schemas))
        request = Request(to_openai(shown), self.schemas, sample=self.sample)
        for hook in self.hooks:
            request = hook.before_model(self, request)
        return request

    def _take(self, reply: Reply) -> None:
        for hook in self.hooks:
            reply = hook.after_model(self, reply)
        self.output_tokens += reply.output_tokens or 0
        parsed = [*map(parsed_call, reply.calls, self._new_call_ids())]
        theirs = self.example.caller_tool_names
        if handed := [call for call, problem in parsed if call.name in theirs and not problem]:
            # Its other calls are not made: the caller's history would hold no trace of them.
            self.messages.append(_assistant(reply, handed))
            self.end("ok", None)
        elif not (reply.calls or self._is_no_answer(reply.text)):
            self._answer(reply)
        elif not reply.calls:
            self._ask_again(reply)
        elif self.last_chance:
            error = f"there was no answer after {self.turns - self.earlier_turns} steps"
            if (last := self.steps[-1]).error:
                error += f", the last of which gave: {shorten(last.given, 200)}"
            self.end("step_limit", error)
        else:
            self._call_tools(reply, parsed)
        self.warn_if_last_chance()

    def _is_no_answer(self, text: str) -> bool:
        """A small model may copy what stands for no reply, or stop after a demo's first words."""
        return text.strip() in ("", NO_REPLY, *map(announcement, self.tools))

    def _answer(self, reply: Reply) -> None:
        """It ends the episode, unless the user talks back. Then the step limit starts again."""
        self.messages.append(_assistant(reply))
        if said := next(filter(None, (hook.after_answer(self) for hook in self.hooks)), None):
            self.messages.append(Message("user", said))
            self.earlier_turns, self.is_stuck = self.turns, False
        else:
            self.end("ok", "the output cap cut the reply short" if reply.cut else None)

    def _ask_again(self, reply: Reply) -> None:
        """The reply had neither an answer nor a call. A second such in a row ends the episode."""
        again = any(result.error == "format" for result in self.messages[-1].results)
        if again or self.last_chance:
            cause = "; the output cap was spent on thinking" if reply.cut else ""
            self.end("format_error", f"the reply had no answer and no tool call{cause}")
        self.messages.append(_assistant(replace(reply, text=NO_REPLY)))
        self.messages.append(Message("user", ToolResult(_NO_ANSWER, error="format")))

    def _new_call_ids(self) -> Iterator[str]:
        """A caller's history may hold the ids of an earlier episode."""
        turn, used = self.turns, {call.id for each in self.messages for call in each.calls}
        return (new for place in count() if (new := call_id(turn, place)) not in used)

    def _call_tools(self, reply: Reply, parsed: Sequence[tuple[ToolCall, Result | None]]) -> None:
        self.messages.append(_assistant(reply, [call for call, _ in parsed]))
        for call, problem in parsed:
            started = time.perf_counter()
            output = problem or copy_context().run(self._call, call)
            seconds = time.perf_counter() - started
            result = ToolResult(output.text, call.id, output.error, seconds, inner=output.inner)
            for hook in self.hooks:
                result = hook.after_call(self, call, output, result)
            result = self.window.cut(result, has_label=bool(output.ids))
            self.messages.append(Message("tool", [result, *map(Image, output.images)]))
            if result.error == "outage" and self.ends_at_outage:
                self.end("outage", result.text)
            if self.status:
                break
        self.is_stuck = result.error not in (None, "outage", "timeout") and self._fails_alike()

    def _fails_alike(self) -> bool:
        """Whether its last few turns all made one call, and were all told the same."""
        turns = [n for n, message in enumerate(self.messages) if message.role == "assistant"]
        recent = turns[self.earlier_turns :][-_ALIKE:]
        steps = [each.as_step() for each in exchanges(self.messages[recent[0] :]) if each.result]
        made = [(step.tool, step.arguments, step.raw, step.observation) for step in steps]
        return len(recent) == _ALIKE and made == made[:1] * _ALIKE

    def _call(self, call: ToolCall) -> Result:
        if call.name not in self.tools:
            name, known = call.name[:64], [*self.tools, *self.example.caller_tool_names]
            problem = f"there is no tool {name!r}.{suggest(name, known)}"
            listed = ", ".join(known) or "none"
            return Result(f"Error: {problem} The tools: {listed}.", "unknown_tool")
        query_image.set(self.example.image)
        for hook in self.hooks:
            call = hook.before_call(self, call)
        return self.tools[call.name](call.arguments, self.settings.tool_timeout)

    def warn_if_last_chance(self) -> None:
        if self.status is None and self.last_chance:
            self.tell(LAST_CHANCE)

    def end(self, status: Status, error: str | None) -> None:
        self.status, self.error = status, error

    @contextmanager
    def _metered(self) -> Iterator[None]:
        """Count a turn's time and model calls. If a model gives no reply, the episode ends."""
        started = time.perf_counter()
        with metered() as meter:
            try:
                yield
            except ContextError as error:
                dropped = isinstance(error, TruncatedError)
                self.end("truncated" if dropped else "context_error", str(error))
            except OutageError as error:
                self.end("refused" if isinstance(error, RefusedError) else "outage", str(error))
        self.usage = self.usage.plus(meter.usage)
        self.seconds += time.perf_counter() - started

    def trajectory(self) -> Trajectory:
        assert self.status is not None
        reply = self.messages[-1].text if self.status == "ok" else None
        messages = self.window.recorded(self.messages)
        trajectory = Trajectory(
            query=self.example.prompt,
            answer=reply or "",
            messages=messages if self.status == "ok" else _answered(messages),
            status=self.status,
            seconds=self.seconds,
            reply=reply,
            error=self.error,
            usage=self.usage,
            output_tokens=self.output_tokens,
        )
        for hook in self.hooks:
            trajectory = hook.finish(self, trajectory)
        return trajectory

    def fork(self, sample: int) -> "Episode":
        """A copy that goes on from here by itself, with another seed."""
        hooks, window = [*map(copy.copy, self.hooks)], copy.copy(self.window)
        return replace(self, messages=[*self.messages], window=window, hooks=hooks, sample=sample)

    @property
    def instructions(self) -> str:
        return "".join(message.text for message in self.messages if message.role == "system")

    @property
    def turns(self) -> int:
        return sum(message.role == "assistant" for message in self.messages)

    @property
    def last_chance(self) -> bool:
        return self.is_stuck or self.turns - self.earlier_turns >= self.settings.max_steps

    @property
    def steps(self) -> list[Step]:
        """The calls that have their results."""
        return [each.as_step() for each in exchanges(self.messages) if each.result]


def _assistant(reply: Reply, calls: Sequence[ToolCall] = ()) -> Message:
    written: list[Thinking | Text] = [Thinking(reply.reasoning), Text(reply.text)]
    parts = [*(part for part in written if part.text), *calls]
    return Message("assistant", parts, reply.usage.tokens, reply.confidence)


def parsed_call(call: Call, id: str) -> tuple[ToolCall, Result | None]:
    """The call, and the error to show in place of running it if its arguments are malformed."""
    try:
        arguments = json.loads(call.arguments, strict=False)
        json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "it holds a value that JSON cannot")
        problem = f"the call is not valid JSON ({cause}): {shorten(call.arguments, 200)}"
    else:
        if arguments is None or isinstance(arguments, dict):
            return ToolCall(call.name, arguments or {}, id), None
        problem = "the arguments must be one JSON object"
    shown = Result(f"Error: {problem}, so nothing was run. Call again.", "malformed")
    return ToolCall(call.name, {}, id, raw=call.arguments), shown


def _answered(messages: Sequence[Message]) -> list[Message]:
    """Without the calls that have no result, as the episode ended first."""
    answered = {result.call_id for message in messages for result in message.results}
    kept = []
    for message in messages:
        unanswered = [call for call in message.calls if call.id not in answered]
        if not unanswered:
            kept.append(message)
        elif unanswered != message.calls:
            kept.append(replace(message, content=message.content[: -len(unanswered)]))
    return kept
