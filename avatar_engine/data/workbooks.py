"""Excel workbooks. One of several sheets is named as if the workbook were a folder."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from avatar_engine.core import limits
from avatar_engine.core.errors import InputError
from avatar_engine.data import number_formats
from avatar_engine.data.grids import Grid, sheet_records
from avatar_engine.data.rows import Columns, Formatted, NoColumnError, Records, as_text

SUFFIX = ".xlsx"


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


def records(path: Path, required: Columns) -> Records:
    """Of one sheet; or of the one sheet in a workbook that has the required columns."""
    found, errors = {}, []
    for sheet in sheets(path) if is_workbook(path) else [path]:
        try:
            rows = sheet_records(sheet, _grid(sheet), required)
        except NoColumnError as error:
            errors.append(error)
            continue
        if listed := list(rows):
            found[sheet.name] = listed
    if len(found) > 1:
        raise InputError(
            f"{path}: the sheets {' and '.join(map(repr, found))} could each be the table. Keep "
            "one, or name the sheets as a task's files are named, such as nodes and queries."
        )
    if errors and not found:
        raise errors[0]
    return iter(next(iter(found.values()), ()))


@contextmanager
def _opened(path: Path, values: bool) -> Iterator[Any]:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(part.file_size for part in archive.infolist()) > limits.WORKBOOK_BYTES:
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


def _grid(sheet: Path) -> Grid:
    """It is read twice, since a formula that was never worked out looks like an empty cell."""
    with _opened(sheet.parent, True) as values, _opened(sheet.parent, False) as formulas:
        both, count = (values[sheet.name], formulas[sheet.name]), 0
        for each in both:
            each.reset_dimensions()  # some programs state them wrongly
        for number, (cells, written) in enumerate(zip(*both, strict=True), 1):
            if (count := count + len(cells)) > limits.SHEET_CELLS or number > limits.SHEET_ROWS:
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
    shown = number_formats.shown(cell.value, cell.number_format or "")
    if shown is None or shown == stored:
        return stored
    formatted = Formatted(stored)
    formatted.shown = as_text(shown)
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
