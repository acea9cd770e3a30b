"""The named queries on a store of 10 million steps, beside a plain scan of those steps.

python benchmarks/large_store.py RUN [--copies 20]

The store is made of copies of the run. Each copy's trajectories are repeated under new example
ids and queries, and 2% of the steps become errors. A time includes opening the store.
"""

import argparse
import math
import shutil
import tempfile
from statistics import median

import duckdb
from ratios import record, seconds

import avatar_engine as ae
from avatar_engine.optimizer.run_folder import RunFolder
from avatar_engine.store.reader import named_queries

STEPS = 10_000_000


def enlarge(store, run, copies):
    with duckdb.connect(store) as db:
        own = "run_id = $run"
        [(steps,)] = db.execute(f"SELECT count(*) FROM _steps WHERE {own}", {"run": run}).fetchall()
        repeats = math.ceil(STEPS / copies / steps)
        moved = f"trajectory_id + (1 + $copy * {repeats} + n) * 1000000 AS trajectory_id"
        changes = {
            "_trajectories": [
                moved,
                "example_id || '/' || n AS example_id",
                "query || ' ' || n AS query",
            ],
            "_steps": [moved, "if(hash(trajectory_id, n) % 50 = 0, 'exception', NULL) AS error"],
            "_parts": [moved],
        }
        for copy in range(copies):
            for table in ("_runs", "_policies", "_comparisons", "_texts", *changes):
                replaced = ", ".join(["run_id || '-' || $copy AS run_id", *changes.get(table, ())])
                times = repeats if table in changes else 1
                db.execute(
                    f"INSERT INTO {table} SELECT t.* REPLACE ({replaced}) "
                    f"FROM {table} t, range({times}) r(n) WHERE {own} ORDER BY n, t.rowid",
                    {"run": run, "copy": copy},
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--copies", type=int, default=20)
    given = parser.parse_args()
    about, policy = RunFolder(given.run).record(), RunFolder(given.run).policy()
    arguments = {
        "compare": [f"{about.id}-0", f"{about.id}-{given.copies - 1}"],
        "rule": [policy.playbook[-1].text],
        "similar": [about.task.sample],
    }
    with tempfile.TemporaryDirectory() as folder:
        enlarge(path := shutil.copy(about.store, folder), about.id, given.copies)
        store = ae.open_store(path)
        counts = "SELECT count(*) AS trajectories, count(DISTINCT query) AS queries,"
        print(store.query(f"{counts} (SELECT count(*) FROM steps) AS steps FROM trajectories"))
        scan = "SELECT tool, max(hash(observation)) FROM steps GROUP BY tool"
        plain = median(seconds(store.query, scan) for _ in range(3))
        for name in named_queries():
            ask = (name, arguments.get(name, ()))
            print(f"{name}: {len(store.query(*ask)):,} rows")
            took = median(seconds(store.query, *ask) for _ in range(3))
            record(f"The query {name}, on 10 million steps", took, "s", "a plain scan", plain)
