"""Spans and scores from any number of rows and files, gathered into traces."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from avatar_engine.data.logged import BadRows, Logged
from avatar_engine.data.traces import genai, langfuse, langsmith, mlflow, otel
from avatar_engine.data.traces.otel import Event, RawSpan
from avatar_engine.data.traces.span import Score, Span
from avatar_engine.data.traces.trace import Trace

log = logging.getLogger(__name__)

_FORMATS = (
    (mlflow.recognises, mlflow.read),
    (langsmith.recognises, langsmith.read),
    (langfuse.recognises, langfuse.read),
    (otel.recognises, otel.read),
)


class Unscored(NamedTuple):
    """A trajectory from a `file`, whose reward is one of its `scores`."""

    file: Path
    where: str
    logged: Logged
    scores: list[Score]


def recognises(row: Mapping[str, Any]) -> bool:
    return any(is_own(row) for is_own, _ in _FORMATS)


class TraceCollection:
    """A trace belongs to the first file that has a part of it. Of equal spans the last counts."""

    def __init__(self, bad: BadRows) -> None:
        self._bad = bad
        self._places: dict[str, tuple[Path, str]] = {}
        self._spans = defaultdict[str, dict[str, Span | RawSpan]](dict)
        self._events = defaultdict[str, list[Event]](list)
        self._scores: list[Score] = []

    def add(self, file: Path, where: str, row: Mapping[str, Any]) -> None:
        read = next(read for is_own, read in _FORMATS if is_own(row))
        for part in otel.unbatched(row):
            with self._bad.at(where):
                for each in read(part):
                    self._keep(each, (file, where))

    def _keep(self, found: Span | Score | RawSpan | Event, place: tuple[Path, str]) -> None:
        if isinstance(found, Event):
            found = genai.score_of(found) or found
        if isinstance(found, Score):
            self._scores.append(found)
        elif isinstance(found, Event):
            if found.name.startswith("gen_ai."):
                self._events[found.trace].append(found)
                self._places.setdefault(found.trace, place)
        else:
            span = found.span if isinstance(found, RawSpan) else found
            self._spans[span.trace][span.id] = found
            self._places.setdefault(span.trace, place)

    def trajectories(self) -> Iterator[Unscored]:
        """Traces with no model, tool or agent, such as a health check's, are only counted."""
        scores, others = self._scores_by_trace(), 0
        for id, (file, line) in self._places.items():
            with self._bad.at(where := f"{line}, trace {id}"):
                spans = self._spans_of(id)
                if all(span.kind == "other" for span in spans):
                    others += 1
                    continue
                trace = Trace(spans)
                whole = ("", id, trace.root.id if trace.root else "")
                named = {score.name for score in scores[id] if score.span in whole}
                own = [x for x in scores[id] if x.span in whole or x.name not in named]
                yield Unscored(file, where, trace.logged(), own)
        if others:
            log.warning("Traces with no call of a model or a tool are left out: %d.", others)

    def _scores_by_trace(self) -> dict[str, list[Score]]:
        """LangSmith's feedback may name only its run, and Langfuse's scores a whole session."""
        meant = defaultdict[str, set[str]](set)
        for trace, spans in self._spans.items():
            sessions = (span.session for span in spans.values() if isinstance(span, Span))
            for name in filter(None, (*spans, *sessions)):
                meant[name].add(trace)
        scores, stray = defaultdict[str, list[Score]](list), 0
        for score in self._scores:
            traces = [score.trace] if score.trace in self._places else meant[score.trace]
            stray += not traces
            for trace in traces:
                scores[trace].append(score)
        if stray:
            message = "Scores of no trace in these files are left out: %d. Import them together."
            log.warning(message, stray)
        return scores

    def _spans_of(self, trace: str) -> list[Span]:
        spans, events = dict(self._spans[trace]), defaultdict[str, list[Event]](list)
        for event in self._events[trace]:
            events[event.span].append(event)
            if event.span not in spans:  # only the log records were exported
                spans[event.span] = RawSpan(Span(trace=trace, id=event.span, start=event.time))
        return [
            genai.span_of(span, events[id]) if isinstance(span, RawSpan) else span
            for id, span in spans.items()
        ]
