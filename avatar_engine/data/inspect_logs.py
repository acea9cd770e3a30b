"""The logs of Inspect's evaluations, as JSON or as an .eval archive. A sample is a trajectory."""

import copy
import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.core.usage import Usage
from avatar_engine.data.logged import Logged, Tokens, count, system_prompt, trajectory_of
from avatar_engine.data.logged_messages import read_messages, read_tools
from avatar_engine.data.logged_parts import as_written
from avatar_engine.data.rows import Records
from avatar_engine.data.text_files import ROW_CHARACTERS, too_long
from avatar_engine.data.traces.span import Score

SUFFIX = ".eval"
_GRADES = {"C": True, "I": False, "N": False, "P": 0.5}
_ZSTANDARD = 93  # a method of compression that `zipfile` lacks


def is_log(row: Mapping[str, Any]) -> bool:
    return isinstance(row.get("eval"), dict) and isinstance(row.get("samples"), list)


def is_sample(row: Mapping[str, Any]) -> bool:
    return row.keys() >= {"id", "epoch", "input", "target", "messages"}


def read_sample(sample: Mapping[str, Any]) -> Logged:
    messages = read_messages(sample["messages"] or sample["input"])
    usages = (sample.get("model_usage") or {}).values()
    calls = [event for event in sample.get("events") or () if event.get("event") == "model"]
    error = as_written((sample.get("error") or {}).get("message"))
    trajectory = replace(
        trajectory_of(messages),
        status="exception" if error else "ok",
        error=error or None,
        seconds=float(sample.get("total_time") or 0),
        usage=Usage(len(calls), sum(count(usage.get("total_tokens")) for usage in usages)),
        output_tokens=sum(Tokens.of(usage).output for usage in usages),
    )
    targets = sample["target"] if isinstance(sample["target"], list) else [sample["target"]]
    answer, *aliases = [*filter(None, map(as_written, targets))] or [""]
    example = Example(
        as_written(sample["id"]), trajectory.query, (), answer or None, {}, (*aliases,)
    )
    tools = read_tools(calls[0].get("tools")) if calls else []
    return Logged(example, trajectory, system_prompt(messages), tools)


def scores_of(sample: Mapping[str, Any]) -> Iterator[Score]:
    """A scorer gives a grade, a number, or several of them by name."""
    for scorer, score in (sample.get("scores") or {}).items():
        values = score["value"] if isinstance(score["value"], dict) else {scorer: score["value"]}
        explanation = score.get("explanation")
        is_reply = explanation == (sample.get("output") or {}).get("completion")
        for name, value in values.items():
            comment = "" if is_reply else as_written(explanation)
            yield Score("", name, _GRADES.get(str(value), value), comment)


def archived_samples(path: Path) -> Records:
    try:
        with zipfile.ZipFile(path) as archive:
            for member in {each.filename: each for each in archive.infolist()}.values():
                if member.filename.startswith("samples/") and not member.is_dir():
                    where = f"{path}, {member.filename}"
                    yield where, dict(json.loads(_unpacked(where, archive, member)))
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, OSError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{path}: this is not a readable log of Inspect ({error}).") from None


def _unpacked(where: str, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    if member.file_size > ROW_CHARACTERS:
        raise too_long(where)
    if member.compress_type != _ZSTANDARD:
        return archive.read(member)
    packed = copy.copy(member)
    packed.compress_type, packed.file_size = zipfile.ZIP_STORED, member.compress_size
    del packed.CRC  # which is that of the unpacked bytes
    stream = pa.input_stream(pa.py_buffer(archive.read(packed)), compression="zstd")
    return bytes(stream.read(member.file_size))
