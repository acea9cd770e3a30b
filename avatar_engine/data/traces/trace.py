"""One trace's spans as one trajectory."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from avatar_engine.core.data import digest
from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.core.messages import Message, ToolResult, call_id
from avatar_engine.core.queries import same_query
from avatar_engine.core.tokens import shorten
from avatar_engine.core.usage import Usage
from avatar_engine.data.logged import Logged, system_prompt, trajectory_of, user_turns, words_of
from avatar_engine.data.logged_messages import (
    read_messages,
    read_reply,
    read_request,
    read_system,
    read_tools,
)
from avatar_engine.data.logged_parts import as_written, call_of, decoded, result_of
from avatar_engine.data.traces.span import Span
from avatar_engine.data.traces.threads import (
    ModelCall,
    Thread,
    ToolRun,
    add_tool_runs,
    interleaved,
    threads_of,
)

_NO_CONTENT = (
    "no messages were recorded in it. Turn that on in the instrumentation: OpenTelemetry's own "
    "take OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=span_only."
)


class Trace:
    """`root` is the span of the whole, unless only model calls or tools were exported."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self._spans = sorted(spans, key=lambda span: span.start)
        self._children = defaultdict[str | None, list[Span]](list)
        ids = {span.id for span in spans}
        for span in self._spans:
            has_parent = span.parent in ids and span.parent != span.id
            self._children[span.parent if has_parent else None].append(span)
        self.root = self._root(None)

    def logged(self) -> Logged:
        main, messages = self._transcript(None)
        if main is None:
            error = shorten(as_written(self._first("error")), 200)
            raise InputError(f"it failed before it had messages: {error}" if error else _NO_CONTENT)
        models = self._models(self._below(None, into_tools=True))
        counted = models or [span for span in [self.root] if span and any(span.tokens)]
        spent = sum(sum(span.tokens) for span in counted), sum(span.cost for span in counted)
        last = [*self._children[None], *self._children[""]][-1]
        error = as_written(last.error) if last.kind != "tool" else ""
        start = min((span.start for span in self._spans if span.start), default=0)
        trajectory = trajectory_of(main.messages)
        trajectory = replace(
            trajectory,
            query=self._query(main) or trajectory.query,
            answer=self._answer(main) or trajectory.answer,
            reply=trajectory.reply or self._answer(main),
            messages=messages,
            status="exception" if error else "ok",
            error=error or None,
            seconds=replace(last, start=start, end=max(span.end for span in self._spans)).seconds,
            usage=Usage(len(models), *spent),
            output_tokens=sum(span.tokens.output for span in counted),
        )
        history = main.messages[: main.history]
        opening = digest([same_query(" ".join(user_turns(history)[:1]) or trajectory.query)])[:12]
        example = Example(
            id=as_written(last.trace),
            query=trajectory.query,
            answer=as_written(self._first("expected")) or None,
            group=as_written(self._first("session")) or opening,
        )
        offered = (tool for span in self._spans for tool in _tools(span))
        tools = [*{tool["function"]["name"]: tool for tool in offered}.values()]
        return Logged(
            example,
            trajectory,
            system_prompt(main.last.asked) or system_prompt(history),
            tools,
            main.history,
            True,
        )

    def _root(self, parent: str | None) -> Span | None:
        """The outermost span that has an input, or else an output, and all the work inside it."""
        working = [
            span
            for span in self._children[parent]
            if any(each.kind != "other" for each in (span, *self._below(span.id)))
        ]
        if len(working) != 1 or working[0].kind in ("model", "tool"):
            return None
        [span] = working
        return span if span.input else self._root(span.id) or (span if span.output else None)

    def _first(self, field: str) -> Any:
        return next(filter(None, (getattr(span, field) for span in self._spans)), None)

    def _below(self, parent: str | None, into_tools: bool = False) -> Iterator[Span]:
        for span in self._children[parent]:
            yield span
            if into_tools or span.kind != "tool":
                yield from self._below(span.id, into_tools)

    def _models(self, spans: Iterator[Span]) -> list[Span]:
        """A call that two instrumentations recorded, one around the other, counts once."""
        models = {span.id: span for span in spans if span.kind == "model"}
        for span in list(models.values()):
            inner = [each for each in self._below(span.id) if each.kind == "model"]
            is_repeated = not span.input or any(each.input for each in inner)
            for repeated in [span] if inner and is_repeated else inner:
                models.pop(repeated.id, None)
        return sorted(models.values(), key=lambda span: span.start)

    def _transcript(self, tool: Span | None) -> tuple[Thread | None, list[Message]]:
        """Of the whole trace, or of an agent that ran inside a tool; and its main thread."""
        parent = tool.id if tool else None
        calls = [call for call in map(_model_call, self._models(self._below(parent))) if call.asked]
        if not calls and not tool and self.root:
            calls = [_whole_call(self.root, max(max(x.start, x.end) for x in self._spans))]
        if not (threads := threads_of([call for call in calls if call.asked])):
            return None, []
        final = "" if tool else self._final_words()
        main = max(reversed(threads), key=lambda thread: _standing(thread, final))
        tools = sorted((x for x in self._below(parent) if x.kind == "tool"), key=lambda x: x.start)
        add_tool_runs(threads, [self._tool_run(*each) for each in enumerate(tools)], main)
        return main, interleaved(threads, main)

    def _tool_run(self, number: int, span: Span) -> ToolRun:
        call = call_of({"name": span.name or "unknown", "arguments": _arguments(span.input)})
        result = _result(span)
        inner = tuple(replace(m, agent=m.agent or call.name) for m in self._transcript(span)[1])
        id = as_written(span.call_id) or result.call_id or call_id(number)
        result = replace(result, call_id=id, seconds=span.seconds, inner=inner)
        return ToolRun(span.start, replace(call, id=id), result)

    def _query(self, main: Thread) -> str:
        """The latest user message when the trace began, without any template around it."""
        asked = "".join(user_turns(main.messages[: main.history])[-1:])
        given = "".join(user_turns(read_request(self.root.input))[-1:]) if self.root else ""
        return given if given and given in asked else asked

    def _answer(self, main: Thread) -> str:
        """An agent that ends by calling a tool has its answer only in the root's output."""
        replies = [message for message in main.messages if message.role == "assistant"]
        return "" if replies and not replies[-1].calls else self._final_words()

    def _final_words(self) -> str:
        replies = read_reply(self.root.output) if self.root else []
        return words_of(replies[-1]) if replies and replies[-1].role == "assistant" else ""


def _standing(thread: Thread, final: str) -> tuple[bool, int]:
    """The main thread is the one that wrote the trace's output, or else the longest."""
    last = words_of(thread.messages[-1]).strip()
    return bool(last) and last == final.strip(), len(thread.messages)


def _model_call(span: Span) -> ModelCall:
    asked, replied = read_request(span.input), read_reply(span.output)
    if asked and not system_prompt(asked):
        asked = read_system(decoded(span.system)) + asked
    if replied:
        replied[0] = replace(replied[0], tokens=sum(span.tokens))
    return ModelCall(as_written(span.name), span.start, asked, replied)


def _whole_call(root: Span, end: float) -> ModelCall:
    """Where no model's messages were recorded, the trace's own input and output stand in."""
    call = _model_call(root)
    opening = [(m.role, m.text) for m in call.asked if m.role != "system"]
    spoken = [message for message in call.replied if message.role != "system"]
    if [(m.role, m.text) for m in spoken[: len(opening)]] == opening:  # the state of a graph
        call = replace(call, replied=spoken[len(opening) :])
    return replace(call, start=end + 1)


def _tools(span: Span) -> list[dict[str, Any]]:
    return read_tools(span.tools) or (read_tools(span.input) if span.kind == "model" else [])


def _arguments(given: Any) -> dict[str, Any]:
    """A decorator logs a function's `args` and `kwargs`."""
    given = decoded(given)
    if isinstance(given, dict) and given.keys() >= {"args", "kwargs"}:
        return ({"args": given["args"]} if given["args"] else {}) | given["kwargs"]
    if isinstance(given, dict):
        return given
    return {} if given is None else {"input": given}


def _result(span: Span) -> ToolResult:
    """LangChain's tools return a whole message."""
    output = decoded(span.output)
    results = read_messages(output)[0].results if output and isinstance(output, dict) else []
    [result, *_] = results or result_of({}, output if isinstance(output, str) else span.output)
    assert isinstance(result, ToolResult)
    if span.error:
        return replace(result, text=result.text or as_written(span.error), error="exception")
    return result
