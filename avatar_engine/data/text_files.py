"""Turning a file into text, and JSON text into rows."""

import bz2
import gzip
import io
import json
import logging
import lzma
import re
import zlib
from collections.abc import Callable
from functools import partial
from itertools import filterfalse, islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from avatar_engine.core.errors import InputError
from avatar_engine.data.rows import Records

log = logging.getLogger(__name__)


ROW_CHARACTERS = 20_000_000
NESTING = 100

_UNPACKERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": partial(pa.input_stream, compression="zstd"),
}
_PACKED = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ")  # gzip, zstd and xz
_MOST_UNPACKED = 1 << 30
_SAVE = 'Save the file as UTF-8 (in Excel, "CSV UTF-8").'
_SAMPLE_LINES = 100_000
_UNMISTAKABLE = ("utf-8", "utf-8-sig", "utf-16", "utf-32")  # the last three by their marks
_SEVEN_BIT = ("utf-7", "hz", "iso2022_jp_2", "iso2022_jp_2004", "iso2022_jp_ext", "iso2022_kr")
_LINE_OF_JSON = re.compile(r"^(?=\{)", re.M)


def unpacked_name(path: Path) -> Path:
    """The path without the suffix of its compression: test.csv for test.csv.gz."""
    return path.with_suffix("") if path.suffix.lower() in _UNPACKERS else path


def kind_of(path: Path) -> str:
    return unpacked_name(path).suffix.lower()


def read_text(path: Path, may_be_torn: bool = False) -> str:
    """A log `may_be_torn`: its writer may have been stopped in the middle of a line."""
    raw = _read_bytes(path, may_be_torn)
    if raw.startswith(_PACKED):
        raise InputError(
            f"{path}: this file is compressed. Unpack it, or end its name in "
            f"{', '.join(_UNPACKERS)}."
        )
    if may_be_torn and re.match(rb'\s*(\[\s*)?\{\s*"', raw):
        # A crash can leave zeros at the end, or a part of a character.
        raw = raw.rstrip(b"\0").rstrip(bytes(range(128, 256)))
    content = _decoded(path, raw).replace("\r\n", "\n").replace("\r", "\n")
    content = content.replace("\n\ufeff", "\n")  # the marks of files that were joined
    fenced = re.fullmatch(r"```\w*(\n.*\n)```\s*", content, re.S)  # as pasted from a chat
    return fenced[1] if fenced else content


def _read_bytes(path: Path, may_be_torn: bool) -> bytes:
    if (unpacker := _UNPACKERS.get(path.suffix.lower())) is None:
        return path.read_bytes()
    raw = bytearray()
    try:
        with unpacker(path) as file:
            while chunk := file.read1(1 << 20):
                raw += chunk
                if len(raw) > _MOST_UNPACKED:
                    raise InputError(f"{path} holds over 1 GiB. Unpack it first.")
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if not (may_be_torn and raw and isinstance(error, EOFError)):
            cause = getattr(error, "strerror", None) or error
            raise InputError(f"{path}: this file cannot be unpacked ({cause}).") from None
        log.warning("%s was cut short. It is read as far as it goes.", path)
    return bytes(raw)


def _decoded(path: Path, raw: bytes) -> str:
    """chardet names the encoding. The rest refuses what it would misread."""
    if raw.isascii() and b"\0" not in raw:  # chardet takes a terminal's colour codes for binary
        return raw.decode()
    import chardet

    # It reads only the start of what it is given, so it gets the lines that are evidence.
    lines = [*islice(filterfalse(bytes.isascii, io.BytesIO(raw)), _SAMPLE_LINES)]
    sample = raw if b"\0" in raw else b"".join(lines).removesuffix(b"\n")
    found = chardet.detect(sample, exclude_encodings=_SEVEN_BIT)
    encoding = (found["encoding"] or "utf-8").lower().replace("ascii", "utf-8")
    if encoding not in _UNMISTAKABLE and b"\0" not in raw and _mostly_utf8(lines):
        encoding = "utf-8"  # with a damaged line, which is named below
    try:
        content = raw.decode(encoding)
    except UnicodeDecodeError as error:
        if found["encoding"] is None:
            raise InputError(f"{path}: this is not text. {_SAVE}") from None
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: unlike the rest, this is not {encoding.upper()}. {_SAVE}"
        ) from None
    if "\0" in content:
        line = content.count("\n", 0, content.index("\0")) + 1
        raise InputError(f"{path}, line {line}: there is a NUL character. Remove it.")
    if encoding not in _UNMISTAKABLE and (first := re.search(r"[^\x00-\x7f]", content)):
        shown = content[max(0, first.start() - 20) : first.start() + 20]
        message = "%s is not UTF-8. Read as %s, it has %r. If that is wrong: %s"
        log.warning(message, path, encoding, " ".join(shown.split()), _SAVE)
    return content


def _mostly_utf8(lines: list[bytes]) -> bool:
    return 2 * sum(line.decode(errors="ignore").encode() == line for line in lines) >= len(lines)


def json_records(path: Path, content: str, may_be_torn: bool = False) -> Records:
    """Objects one after another, or in one array, however they are laid out in lines.

    If the file `may_be_torn` and has any whole row, the torn ones are left out and named.
    """
    decoder, space = json.JSONDecoder(), re.compile(r"\s*")

    def skip(position: int) -> int:
        return space.match(content, position).end()  # type: ignore[union-attr]

    position, line, counted = skip(0), 1, 0
    torn: list[str] = []
    count = 0
    if in_array := content.startswith("[", position):
        position = skip(position + 1)
    while position < len(content) and not (in_array and content[position] == "]"):
        line, counted = line + content.count("\n", counted, position), position
        where = f"{path}, line {line}"
        try:
            record, position = decoder.raw_decode(content, start := position)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "a value is too large or nested too deeply")
            torn.append(f"{where}: this row is not valid JSON ({cause}).")
            if not (may_be_torn and isinstance(error, json.JSONDecodeError)):
                raise InputError(torn[-1]) from None
            if in_array and "\n" in content[error.pos :].strip():
                raise InputError(torn[-1]) from None
            following = _LINE_OF_JSON.search(content, start + 1)
            position = following.start() if following else len(content)
            continue
        if not isinstance(record, dict):
            torn.append(f'{where}: a row must be a JSON object, such as {{"id": "a"}}.')
            if not may_be_torn:
                raise InputError(torn[-1])
            position = skip(skip(position) + content.startswith(",", skip(position)))
            continue
        if position - start > ROW_CHARACTERS:
            raise too_long(where)
        brackets = content.count("[", start, position) + content.count("{", start, position)
        if brackets > NESTING and _too_deep(record):
            raise InputError(f"{where}: this row is nested over {NESTING} deep. Flatten it.")
        yield where, record
        count += 1
        position = skip(position)
        if content.startswith(",", position):
            position = skip(position + 1)
    if torn and not count:
        raise InputError(torn[0])
    if torn:
        log.warning("%s It is left out (%d in this file).", torn[0], len(torn))
    elif in_array and content[position:].strip() != "]":
        raise InputError(f"{path}, after line {line}: the JSON array does not end with the file.")


def too_long(where: str) -> InputError:
    return InputError(
        f"{where}: this row has over {ROW_CHARACTERS:,} characters. Split it into several."
    )


def _too_deep(record: dict[str, Any]) -> bool:
    level: list[Any] = [record]
    for _ in range(NESTING):
        inner = (x for each in level for x in (each.values() if isinstance(each, dict) else each))
        level = [x for x in inner if isinstance(x, dict | list)]
    return bool(level)
