"""MLflow's traces with their assessments: `Trace.to_json()`, or the table of `search_traces`.

Their spans are OpenTelemetry's.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from avatar_engine.data.logged_parts import decoded, first
from avatar_engine.data.traces.otel import Event, RawSpan, read_span
from avatar_engine.data.traces.span import Score, Span

_ANSWERS = ("expected_response", "expected_answer", "expected_output", "expected")


def recognises(row: Mapping[str, Any]) -> bool:
    if isinstance(page := row.get("traces"), list):
        return any(isinstance(trace, dict) and recognises(trace) for trace in page[:1])
    is_whole = isinstance(row.get("data"), dict) and "spans" in row["data"] and "info" in row
    return is_whole or row.keys() >= {"trace_id", "trace", "spans"}


def read(row: Mapping[str, Any]) -> Iterator[Span | Score | RawSpan | Event]:
    if "info" not in row:
        for each in row.get("traces") or [decoded(row["trace"])]:
            yield from read(each)
        return
    info = row["info"]
    trace = str(first(info, "trace_id", "request_id"))
    for span in row["data"]["spans"] or ():
        yield from read_span(span, trace)
    expected = None
    for each in info.get("assessments") or ():
        name = first(each, "assessment_name", "name")
        if each.get("valid") is not False and each.get("feedback"):
            value, comment = each["feedback"].get("value"), each.get("rationale") or ""
            yield Score(trace, str(name), value, comment, each.get("span_id") or "")
        elif each.get("valid") is not False and name in _ANSWERS and each.get("expectation"):
            expected = each["expectation"].get("value")
    session = (info.get("trace_metadata") or {}).get("mlflow.trace.session", "")
    yield Span(trace=trace, id="", kind="other", session=session, expected=expected)
