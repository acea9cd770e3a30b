"""The named queries. Each is a file in `queries/` that starts with its arguments and its job."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from avatar_engine.core.errors import InputError, suggest


class Named(NamedTuple):
    """An argument in brackets can be left out. One whose name ends in RUN is a run."""

    name: str
    arguments: tuple[str, ...]
    job: str
    sql: str

    @property
    def usage(self) -> str:
        return " ".join([self.name, *self.arguments])

    def bound(self, given: Sequence[Any], run_id: Callable[[object], str]) -> dict[str, Any]:
        needed = sum(not name.startswith("[") for name in self.arguments)
        if isinstance(given, str) or not needed <= len(given) <= len(self.arguments):
            raise InputError(f"write this query as: {self.usage}")
        names = [name.strip("[]").lower() for name in self.arguments]
        return dict.fromkeys(names) | {
            name: run_id(value) if name.endswith("run") else str(value)
            for name, value in zip(names, given, strict=False)
        }


@cache
def known() -> dict[str, Named]:
    found = {}
    for path in sorted(Path(__file__).with_name("queries").glob("*.sql")):
        head, _, sql = path.read_text(encoding="utf-8").partition("\n")
        arguments, _, job = head.removeprefix("--").partition(":")
        found[path.stem] = Named(path.stem, tuple(arguments.split()), job.strip(), sql)
    return found


def find(sql: str) -> Named | None:
    """No statement is a single word."""
    if not re.fullmatch(r"[\w-]+", sql):
        return None
    if sql not in known():
        raise InputError(
            f"there is no named query {sql!r}.{suggest(sql, known())} Give a SELECT statement, or "
            f"one of {', '.join(known())}."
        )
    return known()[sql]


def saved_id(run: Any) -> str:
    """The id in a run's folder; or else `run` is taken to be an id."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return str(json.loads((Path(run).expanduser() / "run.json").read_bytes())["id"])
    return str(run)
