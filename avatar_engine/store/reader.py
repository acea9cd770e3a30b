"""Reading the store."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import duckdb

from avatar_engine.core.errors import AvatarError, InputError
from avatar_engine.core.policy import Policy
from avatar_engine.core.record import RunRecord
from avatar_engine.store.connection import reading

DEFAULT_STORE = Path("stores", "avatar.duckdb")
_VIEWS = "The views are runs, policies, comparisons, trajectories, steps and interventions."


class Store:
    """A read-only handle. It holds the file only while a query runs, so runs can go on writing."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        with reading(self.path):
            pass

    def __repr__(self) -> str:
        return f"<Store {self.path}>"

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> list[dict[str, Any]]:
        """Run one SELECT, with `?` for each parameter. It cannot reach files or the network."""
        with reading(self.path) as db:
            try:
                statements = db.extract_statements(sql)
                if [statement.type for statement in statements] != [duckdb.StatementType.SELECT]:
                    raise InputError(f"the store is read-only: give one SELECT statement. {_VIEWS}")
                cursor = db.execute(sql, parameters)
                names = _distinct([column[0] for column in cursor.description])
                return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]
            except RuntimeError as error:  # how DuckDB reports Ctrl-C
                if "interrupted" in str(error):
                    raise KeyboardInterrupt from None
                raise
            except duckdb.OperationalError as error:
                raise AvatarError(f"cannot read the store {self.path}: {error}") from None
            except duckdb.Error as error:
                raise InputError(f"the query failed: {error}\n{_VIEWS}") from None

    def run(self, run_id: str) -> RunRecord | None:
        rows = self.query("SELECT record FROM _runs WHERE run_id = ?", [run_id])
        return RunRecord.model_validate_json(rows[0]["record"]) if rows else None

    def policy(self, policy_id: str) -> Policy | None:
        rows = self.query("SELECT policy FROM policies WHERE policy_id = ? LIMIT 1", [policy_id])
        return Policy.model_validate_json(rows[0]["policy"]) if rows else None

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
