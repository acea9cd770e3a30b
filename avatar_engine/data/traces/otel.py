"""OpenTelemetry's spans and log records, as OTLP's JSON or as the SDK's console exporters print
them. `genai.py` says what their attributes mean."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from avatar_engine.data.logged_parts import decoded, first
from avatar_engine.data.traces.span import Span, folded, seconds_of

_BATCHES = ("resourcespans", "resourcelogs", "resourcemetrics", "batches")
_FAILED = ("2", "ERROR", "STATUS_CODE_ERROR")


@dataclass(frozen=True)
class Event:
    """A log record, or an event of a span. `fields` are its attributes and those of its body."""

    trace: str
    span: str
    name: str
    time: float
    fields: Mapping[str, Any]


@dataclass(frozen=True)
class RawSpan:
    """`span` has only what every span has. Its `attributes` and its events say the rest."""

    span: Span
    attributes: Mapping[str, Any] = field(default_factory=dict)


def recognises(given: Mapping[str, Any]) -> bool:
    row = folded(given)
    return not row.keys().isdisjoint(_BATCHES) or _is_span(row) or _is_log_record(row)


def read(given: Mapping[str, Any]) -> Iterator[RawSpan | Event]:
    row = folded(given)
    if _is_span(row):
        yield from read_span(given)
    elif _is_log_record(row):
        yield _event(row, _id(row.get("traceid")), _id(row.get("spanid")))


def unbatched(given: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The spans and log records of a batch, or else the row itself."""
    row = folded(given)
    if row.keys().isdisjoint(_BATCHES):
        yield given
    for resource in map(folded, first(row, "resourcespans", "resourcelogs", "batches") or ()):
        for scope in map(folded, first(resource, "scopespans", "scopelogs") or ()):
            yield from first(scope, "spans", "logrecords") or ()


def read_span(given: Mapping[str, Any], trace: str = "") -> Iterator[RawSpan | Event]:
    row = folded(given)
    row |= folded(decoded(row.get("context")) or {})
    status = decoded(row.get("status"))
    outcome = folded(status) if isinstance(status, dict) else row
    has_failed = str(first(outcome, "code", "statuscode")) in _FAILED
    problem = first(outcome, "message", "description", "statusmessage") or "Error"
    span = Span(
        trace=trace or _id(row["traceid"]),
        id=_id(row["spanid"]),
        parent=_id(first(row, "parentspanid", "parentid")),
        kind="other",
        name=str(row.get("name", "")),
        start=seconds_of(first(row, "starttimeunixnano", "starttime")),
        end=seconds_of(first(row, "endtimeunixnano", "endtime")),
        error=str(problem) if has_failed else "",
    )
    yield RawSpan(span, _attributes(row.get("attributes")))
    for event in decoded(row.get("events")) or ():
        yield _event(folded(event), span.trace, span.id)


def _is_span(row: Mapping[str, Any]) -> bool:
    has_start = "starttime" in row or "starttimeunixnano" in row
    return has_start and ("spanid" in row or row.keys() >= {"context", "attributes"})


def _is_log_record(row: Mapping[str, Any]) -> bool:
    return not row.keys().isdisjoint(("observedtimestamp", "observedtimeunixnano", "timeunixnano"))


def _id(written: Any) -> str:
    """One of all zeros is none."""
    id = str(written or "").removeprefix("0x")
    return id if id.strip("0") else ""


def _event(row: Mapping[str, Any], trace: str, span: str) -> Event:
    attributes, body = _attributes(row.get("attributes")), decoded(_value(row.get("body")))
    name = first(row, "eventname", "name") or attributes.get("event.name", "")
    time = first(row, "timeunixnano", "timestamp", "observedtimeunixnano", "observedtimestamp")
    fields = attributes | (body if isinstance(body, dict) else {})
    return Event(trace, span, str(name), seconds_of(time), fields)


def _attributes(given: Any) -> dict[str, Any]:
    if isinstance(given := decoded(given), list):
        return {pair["key"]: _value(pair.get("value")) for pair in given}
    return dict(given or {})


def _value(given: Any) -> Any:
    """OTLP wraps each value in an object that names its type."""
    if not isinstance(given, dict) or len(given) > 1:
        return given
    for name, value in given.items():
        match name.lower().replace("_", ""):
            case "stringvalue" | "boolvalue" | "doublevalue" | "bytesvalue":
                return value
            case "intvalue":
                return int(value)
            case "arrayvalue":
                return [*map(_value, value.get("values", ()))]
            case "kvlistvalue":
                return _attributes(value.get("values"))
    return given or None
