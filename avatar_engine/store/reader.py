"""The public `Store`: SQL, named queries, looking up one thing by its id, and pruning."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import duckdb

from avatar_engine.core.errors import InputError, missing_extra, suggest
from avatar_engine.core.policy import Policy
from avatar_engine.core.record import RunRecord
from avatar_engine.store import exporting
from avatar_engine.store.connection import FAULTS, reading, writing
from avatar_engine.store.schema import TABLES

DEFAULT_STORE = Path("stores", "avatar.duckdb")
_VIEWS = (
    "The views are runs, policies, comparisons, trajectories, messages, steps and interventions."
)


class Store:
    """It holds the file only while a query runs, so runs can go on writing."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        with reading(self.path):
            pass

    def __repr__(self) -> str:
        return f"<Store {self.path}>"

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> list[dict[str, Any]]:
        """Run one SELECT, with `?` for each parameter, or a named query with its arguments.

        It cannot write, or reach files or the network.
        """
        with self._result(sql, parameters) as (names, result):
            return [dict(zip(names, row, strict=True)) for row in result.fetchall()]

    def frame(self, sql: str, parameters: Sequence[Any] = ()) -> Any:
        """The same as a pandas data frame."""
        try:
            import pandas  # noqa: F401
        except ImportError as error:
            raise missing_extra("a data frame", "pandas", error) from None
        with self._result(sql, parameters) as (_, result):
            return result.df()

    def save(self, file: str | Path, sql: str, parameters: Sequence[Any] = ()) -> int:
        """Write the same to a new .csv, .jsonl or .parquet file. Returns the count of rows."""
        path = exporting.checked(Path(file).expanduser())
        with self._result(sql, parameters) as (names, result):
            return exporting.write(path, names, result)

    def prune(
        self, *runs: str, older_than: float | None = None, dry_run: bool = False
    ) -> list[dict[str, Any]]:
        """Delete these runs, or all that ended over `older_than` days ago, and list them."""
        if bool(runs) == (older_than is not None) or not 0 <= (older_than or 0) < 1e5:
            raise InputError("name the runs to prune, or give --older-than DAYS.")
        found = self.query(_TO_PRUNE, [[*map(self.run_id, runs)], older_than])
        if not dry_run:
            _delete(self.path, [row["run_id"] for row in found])
        return found

    def run_id(self, run: object) -> str:
        """The id of a stored run, given that or its folder."""
        name = _saved_id(run)
        if not self.query("FROM _runs WHERE run_id = ?", [name]):
            raise InputError(f"there is no run {name} in {self.path}. `avatar show` lists them.")
        return name

    @contextmanager
    def _result(
        self, sql: str, parameters: Sequence[Any]
    ) -> Iterator[tuple[list[str], duckdb.DuckDBPyConnection]]:
        given: object = parameters
        if query := _find_named(sql):
            sql, given = query.sql, query.bound(parameters, self.run_id)
        with reading(self.path) as db:
            try:
                statements = db.extract_statements(sql)
                if [statement.type for statement in statements] != [duckdb.StatementType.SELECT]:
                    hint = "A PIVOT needs ON x IN (...)." if "pivot" in sql.lower() else _VIEWS
                    raise InputError(f"the store is read-only: give one SELECT statement. {hint}")
                result = db.execute(sql, given)
                yield _distinct([column[0] for column in result.description]), result
            except RuntimeError as error:  # how DuckDB reports Ctrl-C
                if "interrupted" in str(error):
                    raise KeyboardInterrupt from None
                raise
            except FAULTS:
                raise
            except duckdb.Error as error:
                raise InputError(f"the query failed: {error}\n{_VIEWS}") from None

    def run(self, run_id: str) -> RunRecord | None:
        rows = self.query("SELECT record FROM _runs WHERE run_id = ?", [run_id])
        return RunRecord.model_validate_json(rows[0]["record"]) if rows else None

    def policy(self, policy_id: str) -> Policy | None:
        rows = self.query("SELECT policy FROM policies WHERE policy_id = ? LIMIT 1", [policy_id])
        return Policy.from_json(rows[0]["policy"]) if rows else None

    def trajectory(self, trajectory_id: int) -> dict[str, Any] | None:
        """A row of `trajectories`, with its `messages` and `steps`. Each step has its
        `interventions`, and the `inner` steps of any agent that it called."""
        with reading(self.path):
            rows, messages, steps, acts = [
                self.query(f"FROM {view} WHERE trajectory_id = ?", [trajectory_id])
                for view in ("trajectories", "messages", "steps", "interventions")
            ]
        messages.sort(key=lambda message: message["message"])

        def under(parent: int | None) -> list[dict[str, Any]]:
            return [
                step
                | {"interventions": [act for act in acts if act["step"] == step["step"]]}
                | {"inner": under(step["step"])}
                for step in sorted(steps, key=lambda step: step["step"])
                if step["parent_step"] == parent
            ]

        return rows[0] | {"messages": messages, "steps": under(None)} if rows else None


def _distinct(names: Sequence[str]) -> list[str]:
    """A join can give two columns one name; number the later ones, so that none is lost."""
    result: list[str] = []
    for name in names:
        unique, number = name, 0
        while unique in result or (number and unique in names):
            number += 1
            unique = f"{name}_{number}"
        result.append(unique)
    return result


class NamedQuery(NamedTuple):
    """A file in `queries/`, which starts with its arguments and its job.

    An argument in brackets can be left out. One whose name ends in RUN is a run.
    """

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
def named_queries() -> dict[str, NamedQuery]:
    found = {}
    for path in sorted(Path(__file__).with_name("queries").glob("*.sql")):
        head, _, sql = path.read_text(encoding="utf-8").partition("\n")
        arguments, _, job = head.removeprefix("--").partition(":")
        found[path.stem] = NamedQuery(path.stem, tuple(arguments.split()), job.strip(), sql)
    return found


def _find_named(sql: str) -> NamedQuery | None:
    """No statement is a single word."""
    if not re.fullmatch(r"[\w-]+", sql):
        return None
    if sql not in named_queries():
        raise InputError(
            f"there is no named query {sql!r}.{suggest(sql, named_queries())} "
            f"Give a SELECT statement, or one of {', '.join(named_queries())}."
        )
    return named_queries()[sql]


def _saved_id(run: Any) -> str:
    """The id in a run's folder; or else `run` is taken to be an id."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return str(json.loads((Path(run).expanduser() / "run.json").read_bytes())["id"])
    return str(run)


_TO_PRUNE = """
SELECT run_id, job, runs.status, started_at, count(trajectory_id) AS trajectories,
       count(*) FILTER (job = 'serve' AND (score IS NOT NULL OR feedback IS NOT NULL)) AS feedback
FROM runs LEFT JOIN trajectories USING (run_id)
WHERE list_contains($1::VARCHAR[], run_id) OR runs.status NOT IN ('running', 'waiting')
  AND epoch(now()) - epoch(coalesce(finished_at, started_at)) > 86400 * $2::DOUBLE
GROUP BY ALL ORDER BY started_at
"""


_DELETE_UNUSED_IMAGES = """
DELETE FROM _images WHERE image_id NOT IN (
    SELECT image FROM _trajectories WHERE image IS NOT NULL
    UNION SELECT text FROM _parts WHERE type = 'image' AND text IS NOT NULL
)
"""


def _delete(path: Path, runs: Sequence[str]) -> None:
    with writing(path) as db:
        for table in TABLES:
            db.execute(f"DELETE FROM {table} WHERE list_contains(?::VARCHAR[], run_id)", [runs])
        db.execute(_DELETE_UNUSED_IMAGES)
        db.commit()
