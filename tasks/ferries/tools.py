"""One tool over an old timetable. Its docstring does not say that ports are in capitals there."""

import csv
from pathlib import Path

__include__ = ["sailings.csv"]  # what `avatar export` puts into a bundle beside this file

with Path(__file__).with_name("sailings.csv").open(encoding="utf-8") as _file:
    _SAILINGS = {(row.pop("origin"), row.pop("destination")): row for row in csv.DictReader(_file)}


def timetable(origin: str, destination: str) -> dict[str, str] | str:
    """The daily sailing from one port to another."""
    return _SAILINGS.get((origin, destination), "No sailing found.")


timetable.read_only = True  # type: ignore[attr-defined]
