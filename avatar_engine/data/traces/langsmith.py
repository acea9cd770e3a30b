"""LangSmith's runs and feedback, from its API, its SDK and its bulk export."""

from collections.abc import Iterator, Mapping
from typing import Any

from avatar_engine.data.logged import Tokens
from avatar_engine.data.logged_parts import decoded, first
from avatar_engine.data.traces.span import Kind, Score, Span, dollars, seconds_of

_KINDS: dict[str, Kind] = {"llm": "model", "tool": "tool", "embedding": "other"}
_THREADS = ("thread_id", "session_id", "conversation_id")


def recognises(row: Mapping[str, Any]) -> bool:
    if isinstance(page := row.get("runs"), list):
        return any(isinstance(run, dict) and recognises(run) for run in page[:1])
    return row.keys() >= {"id", "run_type"} or row.keys() >= {"run_id", "key"}


def read(row: Mapping[str, Any], above: Span | None = None) -> Iterator[Span | Score]:
    if "runs" in row:
        yield from (each for run in row["runs"] for each in read(run))
    elif "run_type" not in row:
        trace, value = first(row, "trace_id", "run_id"), first(row, "score", "value")
        yield Score(
            str(trace), str(row["key"]), value, row.get("comment") or "", str(row["run_id"])
        )
    else:
        yield (span := _run(row, above))
        for name, stats in _object(row.get("feedback_stats")).items():
            yield Score(span.trace, name, _mean(stats), span=span.id)
        for child in decoded(row.get("child_runs")) or ():
            yield from read(child, span)


def _run(row: Mapping[str, Any], above: Span | None) -> Span:
    extra, outputs = _object(row.get("extra")), decoded(row.get("outputs"))
    metadata, kind = _object(extra.get("metadata")), _KINDS.get(row["run_type"], "agent")
    parent = str(row.get("parent_run_id") or (above.id if above else ""))
    counted = {name: row.get(name) for name in ("prompt_tokens", "completion_tokens")}
    usages = map(Tokens.of, (counted, metadata, outputs, _object(outputs).get("llm_output")))
    return Span(
        trace=str(row.get("trace_id") or (above.trace if above else parent or row["id"])),
        id=str(row["id"]),
        parent=parent,
        kind=kind,
        name=str(row.get("name") or ""),
        start=seconds_of(row.get("start_time")),
        end=seconds_of(row.get("end_time")),
        input=row.get("inputs"),
        output=_object(outputs).get("output", outputs) if kind == "tool" else outputs,
        tools=_object(extra.get("invocation_params")).get("tools"),
        call_id=str(extra.get("tool_call_id") or ""),
        tokens=next(filter(any, usages), Tokens()),
        cost=dollars(row.get("total_cost")),
        error=str(row.get("error") or ""),
        session=str(row.get("reference_example_id") or first(metadata, *_THREADS) or ""),
    )


def _mean(stats: Any) -> Any:
    """Of one key's feedback; or its commonest category."""
    if not isinstance(stats, dict):
        return stats
    categories = stats.get("values") or {}
    commonest = max(categories, key=categories.__getitem__, default=None)
    return commonest if stats.get("avg") is None else stats["avg"]


def _object(cell: Any) -> dict[str, Any]:
    return value if isinstance(value := decoded(cell), dict) else {}
