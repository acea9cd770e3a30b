"""The cells of Excel workbooks, as they are stored and as their number formats show them.

One of several sheets is named as if the workbook were a folder.
"""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from functools import lru_cache
from pathlib import Path
from typing import Any

from avatar_engine.core.errors import InputError
from avatar_engine.data.rows import Formatted, Grid, as_text

SUFFIX = ".xlsx"

WORKBOOK_BYTES = 1 << 30
"""Once it is unzipped."""
SHEET_ROWS = 1 << 20
SHEET_CELLS = 50_000_000
"""Empty ones too: one stray cell far to the right makes thousands."""

_Moment = datetime.datetime | datetime.time | datetime.timedelta

_LITERAL = r'"[^"]*"|\\.|[_*].|\[[^\]]*\]'
_DIGITS = r"[0#?]*(?: ?[0#?]+/[0-9#?]+)|\.?[0#?][0#?,.]*(?:E[-+]0+)?"
_NUMBER_TOKEN = re.compile(rf"{_LITERAL}|(?P<digits>{_DIGITS})|.", re.I)
_DATE_TOKEN = re.compile(rf"{_LITERAL}|AM/PM|y+|m+|d+|h+|s+|\.0+|.", re.I)
_SECTION = re.compile(rf"(?:{_LITERAL}|[^;])*")
_AS_THE_COMPUTER_IS_SET = re.compile(r"mm-dd-yy$|m/d/yy h:mm$|\[\$-(F[48]00|x-sys)", re.I)
_MONTHS = (
    *("January", "February", "March", "April", "May", "June", "July"),
    *("August", "September", "October", "November", "December"),
)
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_EXACT = Context(prec=1000, rounding=ROUND_HALF_UP)
_LONGEST_CODE = 255


def is_workbook(path: Path) -> bool:
    return path.suffix.lower() == SUFFIX and path.is_file()


def file_of(table: Path) -> Path:
    return table.parent if is_workbook(table.parent) else table


def sheets(path: Path) -> list[Path]:
    """Those that are not hidden."""
    stat = path.stat()
    return [path / title for title in _titles(path.absolute(), stat.st_mtime_ns, stat.st_size)]


@lru_cache(maxsize=16)
def _titles(path: Path, *version: int) -> list[str]:
    with _opened(path, values=True) as book:
        return [each.title for each in book.worksheets if each.sheet_state == "visible"]


@contextmanager
def _opened(path: Path, values: bool) -> Iterator[Any]:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(part.file_size for part in archive.infolist()) > WORKBOOK_BYTES:
                raise _too_large(path)
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions
            book = openpyxl.load_workbook(path, read_only=True, data_only=values, keep_links=False)
        with closing(book):
            yield book
    except InputError:
        raise
    except Exception as error:  # openpyxl lets through whatever its parsers raise
        raise InputError(
            f"{path}: this is not a readable workbook ({error}). Save it again as .xlsx, with no "
            "password, or as CSV."
        ) from error


def grid(sheet: Path) -> Grid:
    """It is read twice, since a formula that was never worked out looks like an empty cell."""
    with _opened(sheet.parent, True) as values, _opened(sheet.parent, False) as formulas:
        both, count = (values[sheet.name], formulas[sheet.name]), 0
        for each in both:
            each.reset_dimensions()  # some programs state them wrongly
        for number, (cells, written) in enumerate(zip(*both, strict=True), 1):
            if (count := count + len(cells)) > SHEET_CELLS or number > SHEET_ROWS:
                raise _too_large(sheet)
            where = f"{sheet}, row {number}"
            for cell, source in zip(cells, written, strict=True):
                if source.data_type == "f" and cell.value is None and cell.data_type == "n":
                    raise InputError(
                        f"{where}: the formula in {source.coordinate} has no saved value. Open the "
                        "workbook in a spreadsheet program, and save it."
                    )
            if cells:
                yield where, [*map(_read, cells)]


def _read(cell: Any) -> str:
    stored = _stored(cell)
    if isinstance(cell.value, str | None):
        return stored
    visible = shown(cell.value, cell.number_format or "")
    if visible is None or visible == stored:
        return stored
    formatted = Formatted(stored)
    formatted.shown = as_text(visible)
    return formatted


def _stored(cell: Any) -> str:
    """As in a CSV file. A whole number keeps the leading zeros that its format gives it."""
    value = cell.value
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, str):
        return "" if cell.data_type == "e" else as_text(value.replace("_x000D_", ""))
    if value is not None and re.fullmatch("0+", cell.number_format or ""):
        return as_text(value).zfill(len(cell.number_format))
    return as_text(float(f"{value:.15g}") if isinstance(value, float) else value)


def _too_large(path: Path) -> InputError:
    return InputError(f"{path} is too large to read as a workbook. Save it as CSV or Parquet.")


def shown(value: object, code: str) -> str | None:
    """A number or date as its format code (ECMA-376) shows it in English.

    None where the code does not settle it, as with General or the computer's own date style.
    """
    if len(code) > _LONGEST_CODE or re.search(r"general|\[[<>=]", code, re.I):
        return None
    if isinstance(value, _Moment) and not _AS_THE_COMPUTER_IS_SET.match(code):
        return _moment(value, _sections(code)[0])
    if isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300:
        return _number(Decimal(f"{value:.15g}"), _sections(code))
    return None


def _sections(code: str) -> list[str]:
    """The codes for positive numbers, negative ones and zero."""
    return [section for section in _SECTION.findall(code) if section] or [""]


def _literal(token: str) -> str:
    if token.startswith("[$"):  # a currency and a locale, as in [$€-407]
        return token[2:-1].partition("-")[0]
    if token[0] in "[_*":  # a colour, or padding
        return ""
    return token.strip('"') if token[0] == '"' else token[-1]


def _number(value: Decimal, sections: list[str]) -> str | None:
    has_own_sign = value < 0 and len(sections) > 1
    section = sections[1 if has_own_sign else 2 if value == 0 and len(sections) > 2 else 0]
    tokens = list(_NUMBER_TOKEN.finditer(section))
    patterns = [token[0] for token in tokens if token["digits"]]
    size = abs(value) * 100 ** sum(token[0] == "%" for token in tokens)
    if len(patterns) == 1:
        parts = [_digits(size, patterns[0])]
    elif patterns and set("".join(patterns)) <= set("0#"):  # as in a phone number
        rest, parts = _digits(size, "#"), []
        for pattern in patterns[:0:-1]:
            parts.insert(0, rest[-len(pattern) :].zfill(pattern.count("0")))
            rest = rest[: -len(pattern)]
        parts.insert(0, rest.zfill(patterns[0].count("0")))
    else:
        return None
    is_zero = not re.search("[1-9]", "".join(parts))
    text = "".join(parts.pop(0) if token["digits"] else _literal(token[0]) for token in tokens)
    sign = "-" if value < 0 and not (has_own_sign or is_zero) else ""
    return sign + text.strip() or None


def _digits(size: Decimal, pattern: str) -> str:
    if "/" in pattern:
        return _fraction(size, pattern)
    pattern, scientific, power = pattern.upper().partition("E")
    if scientific:
        exponent = Decimal(f"{size:.{len(pattern.partition('.')[2])}E}").adjusted() if size else 0
        return f"{_digits(size.scaleb(-exponent), pattern)}E{exponent:+0{len(power)}}"
    bare = pattern.rstrip(",")
    size /= 1000 ** (len(pattern) - len(bare))
    before, point, after = bare.partition(".")
    rounded = size.quantize(Decimal(1).scaleb(-len(after)), context=_EXACT)
    whole, _, decimals = f"{rounded:f}".partition(".")
    whole = whole.lstrip("0").zfill(before.count("0"))
    if "," in before:
        whole = re.sub(r"\B(?=(\d{3})+$)", ",", whole)
    return whole + point + decimals.rstrip("0").ljust(after.count("0"), "0")


def _fraction(size: Decimal, pattern: str) -> str:
    given = pattern.partition("/")[2]
    if given.isdigit() and int(given):
        above, below = round(size * int(given)), int(given)
    else:
        above, below = Fraction(size).limit_denominator(10 ** len(given) - 1).as_integer_ratio()
    whole, rest = divmod(above, below)
    if " " not in pattern or (rest and not whole):
        return f"{above}/{below}"
    return f"{whole} {rest}/{below}" if rest else str(whole)


def _moment(value: _Moment, code: str) -> str | None:
    day = value.date() if isinstance(value, datetime.datetime) else None
    if not isinstance(value, datetime.timedelta):
        value = datetime.timedelta(0, value.second, value.microsecond, 0, value.minute, value.hour)
    tokens = _DATE_TOKEN.findall(code)
    fields = [token.lower().strip("[]") for token in tokens]
    seconds = value.total_seconds()
    if not any(field.startswith(".0") for field in fields):
        seconds = round(seconds)
    counts = {"h": int(seconds // 3600), "m": int(seconds // 60), "s": int(seconds)}
    clock = {"h": counts["h"] % 24, "m": counts["m"] % 60, "s": counts["s"] % 60}
    places = [n for n, field in enumerate(fields) if re.fullmatch("y+|m+|d+|h+|s+", field)]
    places = [n for n in places if tokens[n][0] != "[" or fields[n][0] in counts]
    kinds, parts = f" {''.join(fields[n][0] for n in places)} ", list(map(_literal, tokens))
    for number, place in enumerate(places, 1):
        kind, width = kinds[number], len(fields[place])
        is_minutes = kind == "m" and (kinds[number - 1] == "h" or kinds[number + 1] == "s")
        if tokens[place][0] == "[":
            parts[place] = f"{counts[kind]:0{width}}"
        elif kind == "h" and "am/pm" in fields:
            parts[place] = f"{clock['h'] % 12 or 12:0{width}}"
        elif kind in "hs" or (is_minutes and width < 3):
            parts[place] = f"{clock[kind]:0{width}}"
        elif day is None:
            return None
        else:
            parts[place] = _date_part(day, kind, width)
    for place, field in enumerate(fields):
        if field == "am/pm":
            parts[place] = "AM" if clock["h"] < 12 else "PM"
        elif field.startswith(".0"):
            parts[place] = f"{seconds % 1:.{len(field) - 1}f}"[1:]
    return "".join(parts).strip() or None


def _date_part(day: datetime.date, kind: str, width: int) -> str:
    if kind == "y":
        return str(day.year) if width > 2 else f"{day.year % 100:02}"
    if width < 3:
        return f"{day.month if kind == 'm' else day.day:0{width}}"
    name = _MONTHS[day.month - 1] if kind == "m" else _DAYS[day.weekday()]
    return name[:3] if width == 3 else name
