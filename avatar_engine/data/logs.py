"""Other agents' logs: finding their files, and telling their forms apart."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from avatar_engine.core.errors import InputError
from avatar_engine.core.trajectory import dialogue_of
from avatar_engine.core.usage import Usage
from avatar_engine.data import conversations, inspect_logs
from avatar_engine.data.logged import BadRows, Logged, RewardRange
from avatar_engine.data.react import read_react
from avatar_engine.data.rows import NoColumnError, Records
from avatar_engine.data.table import name_unread, stream_table
from avatar_engine.data.text_files import json_records, read_text, unpacked_name
from avatar_engine.data.traces import collection
from avatar_engine.data.traces.collection import TraceCollection, Unscored
from avatar_engine.data.traces.scores import reward_name, with_reward

_JSON = (".json", ".jsonl", ".ndjson")
_TEXT = (".txt", ".log")
_TABLES = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx")
_ROTATION = re.compile(r"(?<=[a-z])[-._]\d[-\d._t:]*$")  # as in a.log.1 and a.log-20240131
_OF_TRACES = ("trace_id", "traceId", "run_type", "run_id")
_COLUMNS = (*conversations.MESSAGES, *conversations.REQUESTS, *_OF_TRACES)
"""A table of logs has one of these."""
_JSON_START = re.compile(r"\s*(\[\s*)?\{")

# Stores know a log by a hash of these fields, so the lists must never change.
_EXAMPLE = "id query answer_ids answer inputs aliases meta"
_TRAJECTORY = (
    "query ids answer steps status seconds score feedback reply error usage output_tokens pattern "
    "confidence parts"
)
_STEP = (
    "thought tool arguments observation contribution rules tokens seconds error raw pattern "
    "original interventions agent inner confidence"
)


def read_logs(
    paths: Sequence[Path], rewards: RewardRange, score: str | None = None
) -> dict[Path, list[Logged]]:
    """The trajectories of each file that has any. Every other file, and each bad row, is named.

    `score` names the one of a trace's scores that is its reward.
    """
    reader, others, empty = _Reader(rewards), list[Path](), list[Path]()
    kinds = (*_JSON, *_TEXT, *_TABLES, inspect_logs.SUFFIX)
    for path in paths:
        for file in _within(path) if path.is_dir() else [path]:
            if file != path and (
                file.name[0] == "." or not file.is_file() or _kind(file) not in kinds
            ):
                others.append(file)
                continue
            try:
                empty += [] if reader.read(file) else [file]
            except NoColumnError:
                if file == path:
                    raise
                empty.append(file)
    name_unread(others, "To import one of these, name it in the command.")
    name_unread(empty, "No trajectory was found there.")
    return reader.finish(score)


def read_log(file: Path, rewards: RewardRange) -> list[Logged]:
    return read_logs([file], rewards).get(file, [])


class _Reader:
    """A trace's spans and scores may be in several files, so traces are put together last."""

    def __init__(self, rewards: RewardRange) -> None:
        self._rewards, self._bad = rewards, BadRows()
        self._traces, self._samples = TraceCollection(self._bad), list[Unscored]()
        self._logs: dict[Path, list[Logged]] = {}

    def read(self, file: Path) -> bool:
        """Returns whether the file has any rows."""
        self._logs[file] = []
        if _kind(file) in _TABLES:
            return self._read_rows(file, _table_rows(file))
        if _kind(file) == inspect_logs.SUFFIX:
            return self._read_rows(file, inspect_logs.archived_samples(file))
        try:
            text = read_text(file, may_be_torn=True)
        except OSError as error:
            raise InputError(f"{file}: {error.strerror or error}.") from None
        text = _printed_spans(text) or text
        if _kind(file) in _JSON or _JSON_START.match(text):
            return self._read_rows(file, json_records(file, text, may_be_torn=True))
        self._logs[file] += read_react(file, text)
        return bool(self._logs[file])

    def _read_rows(self, file: Path, rows: Records) -> bool:
        """A file in which no row is of a known form is no log."""
        earlier, count, known = len(self._bad.problems), 0, 0
        for where, row in rows:
            count += 1
            with self._bad.at(where):
                is_trace = collection.recognises(row)
                known += is_trace or inspect_logs.is_log(row) or conversations.is_conversation(row)
                self._traces.add(file, where, row) if is_trace else self._add(file, where, row)
        if count and not known:
            problem = self._bad.problems[earlier]
            del self._bad.problems[earlier:]
            raise NoColumnError(problem)
        return bool(count)

    def _add(self, file: Path, where: str, row: Mapping[str, Any]) -> None:
        if inspect_logs.is_log(row):
            for number, sample in enumerate(row["samples"], 1):
                with self._bad.at(place := f"{file}, sample {number}"):
                    self._add(file, place, sample)
        elif inspect_logs.is_sample(row):
            scores = [*inspect_logs.scores_of(row)]
            self._samples.append(Unscored(file, where, inspect_logs.read_sample(row), scores))
        else:
            self._logs[file].append(conversations.read_row(where, row, self._rewards))

    def finish(self, score: str | None) -> dict[Path, list[Logged]]:
        found = [*self._samples, *self._traces.trajectories()]
        name = reward_name((x for each in found for x in each.scores), self._rewards, score)
        logs = defaultdict(list, self._logs)
        for file, where, logged, scores in found:
            logs[file].append(with_reward(where, logged, scores, name, self._rewards))
        if self._bad.problems and not any(logs.values()):
            raise InputError(self._bad.problems[0])
        self._bad.report()
        return {file: own for file, own in logs.items() if own}


def _table_rows(file: Path) -> Records:
    try:
        for row in stream_table(file, {"log": _COLUMNS}, ["log"]):
            yield row.where, {**row.extra, **{row.names[k]: v for k, v in row.values.items()}}
    except NoColumnError:
        problem = f"{file}: there is no 'messages' column. {conversations.FORM}"
        raise NoColumnError(problem) from None


def _printed_spans(text: str) -> str:
    """What a console exporter printed, with blank lines for whatever else its program did."""
    if '\n    "context": {\n        "trace_id": "0x' not in text:
        return ""
    kept, is_inside = [], False
    for line in text.split("\n"):
        is_inside = line == "{" or (is_inside and line.startswith((" ", "}")))
        kept.append(line if is_inside else "")
        is_inside = is_inside and not line.startswith("}")
    return "\n".join(kept)


def identity(logged: Logged) -> str:
    """The text by whose hash a store tells that it has this trajectory already.

    It must never change. So it has users' later turns inside the thoughts and the reply, where
    stores of format 1 kept them, and no counts of tokens.
    """
    trajectory = replace(logged.trajectory, usage=Usage(), output_tokens=0)
    *thoughts, ending = dialogue_of(trajectory.messages, last_thinking=True)
    steps = [
        _written("Step", step, _STEP, thought=repr(thought))
        for step, thought in zip(trajectory.steps, thoughts, strict=True)
    ]
    listed = f"({steps[0]},)" if len(steps) == 1 else f"({', '.join(steps)})"
    reply = repr(None if trajectory.reply is None else ending)
    example = _written("Example", logged.example, _EXAMPLE)
    outcome = _written("Trajectory", trajectory, _TRAJECTORY, steps=listed, reply=reply)
    return f"Logged(example={example}, done={outcome}, instructions={logged.instructions!r})"


def _written(kind: str, value: object, names: str, **given: str) -> str:
    fields = (f"{name}={given.get(name) or repr(getattr(value, name))}" for name in names.split())
    return f"{kind}({', '.join(fields)})"


def _within(folder: Path) -> Iterator[Path]:
    """The files, and the folders that are not entered: hidden ones and links."""
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}.") from None
    for path in paths:
        if path.is_dir() and not (path.name.startswith(".") or path.is_symlink()):
            yield from _within(path)
        else:
            yield path


def _kind(file: Path) -> str:
    return Path(_ROTATION.sub("", unpacked_name(file).name.lower())).suffix
