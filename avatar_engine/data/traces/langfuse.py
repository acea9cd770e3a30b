"""Langfuse's traces, observations and scores, from its API, its tables and its blob storage."""

from collections.abc import Iterator, Mapping
from typing import Any

from avatar_engine.data.logged import Tokens, count
from avatar_engine.data.logged_parts import decoded, first
from avatar_engine.data.traces.span import Kind, Score, Span, dollars, folded, seconds_of

_KINDS: dict[str, Kind] = {"GENERATION": "model", "TOOL": "tool", "EMBEDDING": "other"}
_LISTS = ("tags", "tracetags", "observations", "scores", "comments", "toolcalls", "toolcallnames")
_CONTENTS = ("input", "output", "metadata", "traceinput", "traceoutput")


def recognises(given: Mapping[str, Any]) -> bool:
    row = folded(given)
    if isinstance(row.get("trace"), dict) and "observations" in row:  # as the web page saves one
        return _is_trace(folded(row["trace"]))
    if isinstance(page := first(row, "data", "observations"), list) and "id" not in row:
        return any(isinstance(each, dict) and recognises(each) for each in page[:1])
    return _is_observation(row) or _is_score(row) or _is_trace(row)


def read(given: Mapping[str, Any]) -> Iterator[Span | Score]:
    row = folded(given)
    if _is_observation(row):
        yield _observation(row)
        yield from _score_columns(given, str(row["traceid"]), str(row["id"]))
    elif _is_score(row):
        score = _score(row)
        right = Span(trace=score.trace, id="correction", kind="other", expected=score.value)
        yield right if row.get("datatype") == "CORRECTION" else score
    elif _is_trace(row):
        yield _trace(row)
        yield from _score_columns(given, str(row["id"]), "")
    for name in ("data", "trace", "observations", "scores"):
        inner = decoded(row.get(name))
        for each in inner if isinstance(inner, list) else [inner]:
            if isinstance(each, dict):  # a list of traces has only the ids of these
                yield from read({"traceid": row.get("id"), **each} if name != "trace" else each)


def _is_observation(row: Mapping[str, Any]) -> bool:
    return row.keys() >= {"id", "traceid", "type", "starttime"}


def _is_score(row: Mapping[str, Any]) -> bool:
    return row.keys() >= {"name", "datatype"} or row.keys() >= {"traceid", "name", "value"}


def _is_trace(row: Mapping[str, Any]) -> bool:
    own = {"htmlpath", "bookmarked", "observations", "projectid"}
    return row.keys() >= {"id", "timestamp"} and not own.isdisjoint(row) and "messages" not in row


def _trace(row: Mapping[str, Any]) -> Span:
    """It stands above the observations that have no parent."""
    return Span(
        trace=str(row["id"]),
        id="",
        name=str(row.get("name", "")),
        start=seconds_of(row["timestamp"]),
        input=row.get("input"),
        output=row.get("output"),
        session=str(row.get("sessionid", "")),
    )


def _observation(row: Mapping[str, Any]) -> Span:
    metadata = decoded(row.get("metadata"))
    about = metadata if isinstance(metadata, dict) else {}
    offered = decoded(row.get("tooldefinitions"))
    if isinstance(offered, dict):
        offered = [{"name": name, **decoded(tool)} for name, tool in offered.items()]
    return Span(
        trace=str(row["traceid"]),
        id=str(row["id"]),
        parent=str(row.get("parentobservationid", "")),
        kind=_KINDS.get(str(row["type"]).upper(), "agent"),
        name=str(row.get("name", "")),
        start=seconds_of(row["starttime"]),
        end=seconds_of(row.get("endtime")),
        input=row.get("input"),
        output=row.get("output"),
        tools=offered or about.get("tools"),
        call_id=str(about.get("tool_call_id", "")),
        tokens=_tokens(row),
        cost=dollars(first(row, "totalcost", "calculatedtotalcost")),
        error=str(row.get("statusmessage", "Error")) if row.get("level") == "ERROR" else "",
        session=str(row.get("sessionid", "")),
    )


def _tokens(row: Mapping[str, Any]) -> Tokens:
    """Langfuse counts each token under one name alone, such as input_cached_tokens."""
    details = decoded(row.get("usagedetails")) or {}
    read, written = (
        sum(count(number) for name, number in dict(details).items() if side in name)
        for side in ("input", "output")
    )
    return Tokens(read, written) if read or written else Tokens.of(details or row.get("usage"))


def _score(row: Mapping[str, Any]) -> Score:
    """A category's `value` is only its number. Version 3 of the API names a `subject`."""
    subject = folded(row.get("subject") or {})
    trace = row.get("traceid") or first(subject, "traceid", "id") or row.get("sessionid", "")
    span = row.get("observationid") or (subject["id"] if "traceid" in subject else "")
    in_words = row.get("datatype") in ("CATEGORICAL", "TEXT", "CORRECTION")
    value = first(row, "longstringvalue", "stringvalue", "value") if in_words else row.get("value")
    return Score(str(trace), str(row["name"]), value, str(row.get("comment", "")), str(span))


def _score_columns(given: Mapping[str, Any], trace: str, span: str) -> Iterator[Score]:
    """A table that is exported from the web page has a column of values for each score."""
    for name, cell in given.items():
        values = decoded(cell)
        if isinstance(values, list) and name.lower().replace("_", "") not in (*_LISTS, *_CONTENTS):
            plain = (value for value in values if isinstance(value, str | int | float))
            yield from (Score(trace, name, value, span=span) for value in plain)
