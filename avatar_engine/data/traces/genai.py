"""What a span's attributes and events say about models and tools.

These are OpenTelemetry's GenAI conventions, old and new, and those of OpenInference, OpenLLMetry,
Langfuse, MLflow and the Vercel AI SDK.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from avatar_engine.data.logged import Tokens, count
from avatar_engine.data.logged_parts import decoded, first
from avatar_engine.data.traces.otel import Event, RawSpan
from avatar_engine.data.traces.span import Kind, Score, Span, dollars

Attributes = Mapping[str, Any]

_KIND = (
    "openinference.span.kind",
    "mlflow.spanType",
    "langfuse.observation.type",
    "gen_ai.operation.name",
    "llm.request.type",
    "traceloop.span.kind",
    "ai.operationId",
)
_MODELS = ("chat", "text_completion", "generate_content", "completion", "llm", "chat_model")
_KINDS: dict[str, Kind] = {
    **dict.fromkeys((*_MODELS, "generation", "dogenerate", "dostream"), "model"),
    **dict.fromkeys(("execute_tool", "tool", "toolcall"), "tool"),
    **dict.fromkeys(("create_agent", "embeddings", "embedding", "doembed"), "other"),
}
_INPUT = (
    "gen_ai.tool.call.arguments",
    "tool_arguments",
    "ai.toolCall.args",
    "ai.prompt.messages",
    "ai.prompt",
    "gen_ai.prompt",
    "input.value",
    "traceloop.entity.input",
    "langfuse.observation.input",
    "mlflow.spanInputs",
)
_OUTPUT = (
    "gen_ai.tool.call.result",
    "tool_response",
    "final_result",
    "ai.toolCall.result",
    "gen_ai.completion",
    "output.value",
    "traceloop.entity.output",
    "langfuse.observation.output",
    "mlflow.spanOutputs",
)
_TOOL_NAME = ("gen_ai.tool.name", "tool.name", "ai.toolCall.name", "traceloop.entity.name")
_CALL_ID = ("gen_ai.tool.call.id", "tool_call.id", "tool.id", "ai.toolCall.id", "tool_call_id")
_TOOLS = ("gen_ai.tool.definitions", "mlflow.chat.tools", "ai.prompt.tools")
_READ = ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt")
_WRITTEN = (
    "gen_ai.usage.output_tokens",
    "gen_ai.usage.completion_tokens",
    "llm.token_count.completion",
)
_USAGE = ("mlflow.chat.tokenUsage", "langfuse.observation.usage_details")
_COST = ("gen_ai.usage.cost", "llm.cost.total", "operation.cost")
_SESSION = ("gen_ai.conversation.id", "session.id", "langfuse.session.id")
_EVALUATION = "gen_ai.evaluation.result"
_WITH_ATTRIBUTES = (
    "gen_ai.client.inference.operation.details",
    "gen_ai.content.prompt",
    "gen_ai.content.completion",
)
_WRAPPERS = ("message", "message_content", "tool_call", "tool", "json_schema")
"""OpenInference puts these around each item of a list."""


def span_of(raw: RawSpan, events: Sequence[Event]) -> Span:
    given = {name: _unquoted(name, value) for name, value in raw.attributes.items()}
    for event in events:
        given = {**event.fields, **given} if event.name in _WITH_ATTRIBUTES else given
    asked, replied = _asked(given, events), _replied(given, events)
    operation = str(first(given, *_KIND) or "").lower().rpartition(".")[2]
    kind = _KINDS.get(operation, "agent" if operation else "other")
    if not operation and (asked or "gen_ai.tool.name" in given):
        kind = "model" if asked else "tool"
    if raw.span.name.startswith("handoff to "):  # OpenInference's note on a call that was made
        kind = "other"
    tokens = Tokens(count(first(given, *_READ)), count(first(given, *_WRITTEN)))
    name = first(given, *_TOOL_NAME) if kind == "tool" else given.get("gen_ai.agent.name")
    return replace(
        raw.span,
        kind=kind,
        name=str(name or raw.span.name.removeprefix("execute_tool ")),
        input=asked or first(given, *_INPUT),
        output=replied or first(given, *_OUTPUT),
        system=given.get("gen_ai.system_instructions"),
        tools=first(given, *_TOOLS) or _indexed(given, "llm.tools", "llm.request.functions"),
        call_id=str(first(given, *_CALL_ID) or ""),
        tokens=tokens if any(tokens) else Tokens.of(first(given, *_USAGE)),
        cost=dollars(first(given, *_COST)),
        error=raw.span.error or str(given.get("error.type") or ""),
        session=str(first(given, *_SESSION) or ""),
    )


def score_of(event: Event) -> Score | None:
    if event.name != _EVALUATION:
        return None
    own = {name.removeprefix("gen_ai.evaluation."): x for name, x in event.fields.items()}
    value, comment = first(own, "score.value", "score.label"), str(own.get("explanation", ""))
    return Score(event.trace, str(own.get("name", "score")), value, comment, event.span)


def _unquoted(name: str, value: Any) -> Any:
    """MLflow writes each attribute as JSON, also a plain string."""
    is_quoted = name.startswith("mlflow.") or name in (*_CALL_ID, *_SESSION)
    return (None if value == "null" else decoded(value)) if is_quoted else value


def _asked(given: Attributes, events: Sequence[Event]) -> Any:
    indexed = _indexed(given, "llm.input_messages", "gen_ai.prompt")
    in_events = [*_event_messages(events)]
    return decoded(given.get("gen_ai.input.messages")) or _with_roles(indexed, "user") or in_events


def _replied(given: Attributes, events: Sequence[Event]) -> Any:
    """Of several choices, the first."""
    if listed := decoded(given.get("gen_ai.output.messages")):
        return listed[:1] if count(given.get("gen_ai.request.choice.count")) > 1 else listed
    if indexed := _indexed(given, "llm.output_messages", "gen_ai.completion"):
        return _with_roles(indexed, "assistant")
    text, calls = given.get("ai.response.text"), given.get("ai.response.toolCalls")
    if text or calls:
        return {"role": "assistant", "content": text, "tool_calls": calls}
    for choice in (event.fields for event in events if event.name == "gen_ai.choice"):
        message = decoded(choice.get("message"))
        own = message if isinstance(message, dict) else {"content": message}
        return {"tool_calls": choice.get("tool_calls"), **own, "role": "assistant"}
    return None


def _event_messages(events: Sequence[Event]) -> Iterator[dict[str, Any]]:
    """From events such as gen_ai.user.message. Where content is not captured, they are bare."""
    listed = [event for event in events if event.name.startswith("gen_ai.")]
    if any(event.fields.get("content") for event in listed):
        for event in (event for event in listed if event.name.endswith(".message")):
            own = {name: event.fields.get(name) for name in ("content", "tool_calls")}
            yield {"role": event.name.split(".")[1], "tool_call_id": event.fields.get("id"), **own}


def _with_roles(messages: list[Any], role: str) -> list[Any]:
    return [{"role": role, **message} for message in messages]


def _indexed(given: Attributes, *prefixes: str) -> list[Any]:
    """The list that was flattened into attributes such as gen_ai.prompt.0.role."""
    for prefix in prefixes:
        tree: dict[str, Any] = {}
        for name, value in given.items():
            *path, last = name.removeprefix(f"{prefix}.").split(".")
            if name.startswith(f"{prefix}.") and path and path[0].isdecimal():
                node = tree
                for step in path:
                    node = node.setdefault(step, {})
                node[last] = value
        if tree:
            return list(_unflattened(tree))
    return []


def _unflattened(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if all(map(str.isdecimal, node)):
        return [_unflattened(node[number]) for number in sorted(node, key=int)]
    if len(node) == 1 and (name := next(iter(node))) in _WRAPPERS:
        return _unflattened(node[name])
    return {name: _unflattened(value) for name, value in node.items()}
