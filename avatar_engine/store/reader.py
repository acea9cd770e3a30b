"""Reading the store."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb

from avatar_engine.core.errors import InputError, missing_extra
from avatar_engine.core.policy import Policy
from avatar_engine.core.record import RunRecord
from avatar_engine.store import exporting, named, pruning
from avatar_engine.store.connection import FAULTS, reading

DEFAULT_STORE = Path("stores", "avatar.duckdb")
_VIEWS = "The views are runs, policies, comparisons, trajectories, steps and interventions."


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
        found = self.query(pruning.CHOSEN, [[*map(self.run_id, runs)], older_than])
        if not dry_run:
            pruning.delete(self.path, [row["run_id"] for row in found])
        return found

    def run_id(self, run: object) -> str:
        """The id of a stored run, given that or its folder."""
        name = named.saved_id(run)
        if not self.query("FROM _runs WHERE run_id = ?", [name]):
            raise InputError(f"there is no run {name} in {self.path}. `avatar show` lists them.")
        return name

    @contextmanager
    def _result(
        self, sql: str, parameters: Sequence[Any]
    ) -> Iterator[tuple[list[str], duckdb.DuckDBPyConnection]]:
        given: object = parameters
        if query := named.find(sql):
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
        """A row of `trajectories`, with its `steps`, and with each step's `interventions` and the
        `inner` steps of any agent that it called."""
        rows, steps, acts = (
            self.query(f"FROM {view} WHERE trajectory_id = ?", [trajectory_id])
            for view in ("trajectories", "steps", "interventions")
        )

        def under(parent: int | None) -> list[dict[str, Any]]:
            return [
                step
                | {"interventions": [act for act in acts if act["step"] == step["step"]]}
                | {"inner": under(step["step"])}
                for step in sorted(steps, key=lambda step: step["step"])
                if step["parent_step"] == parent
            ]

        return rows[0] | {"steps": under(None)} if rows else None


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
