"""The store's tables and views, and how an older store is brought up to date.

To change the format, append a script to `MIGRATIONS`; never edit one that has been released.
Tables start with an underscore and are private. The views are public, so they only gain columns.
"""

from pathlib import Path

import duckdb

from avatar_engine.core.errors import InputError

MIGRATIONS = [
    """
    CREATE TABLE _meta AS SELECT 0 AS format, 0::BIGINT AS last_trajectory;
    CREATE TABLE _runs (
        run_id VARCHAR, task VARCHAR, status VARCHAR, started_at TIMESTAMP, finished_at TIMESTAMP,
        folder VARCHAR, seed BIGINT, metric VARCHAR, synthetic BOOLEAN, epochs INTEGER,
        baseline VARCHAR, policy_id VARCHAR, val_before DOUBLE, val_after DOUBLE,
        test_before DOUBLE, test_after DOUBLE, settings JSON, record JSON, actor VARCHAR,
        calls BIGINT, tokens BIGINT, cost DOUBLE, drawn_on BIGINT[]
    );
    CREATE TABLE _policies (
        run_id VARCHAR, policy_id VARCHAR, parent_id VARCHAR, epoch INTEGER, origin VARCHAR,
        accepted BOOLEAN, val_score DOUBLE, playbook VARCHAR[], policy JSON, adapter VARCHAR
    );
    CREATE TABLE _comparisons (
        run_id VARCHAR, comparison_id VARCHAR, epoch INTEGER, incumbent_id VARCHAR,
        policy_id VARCHAR, positives INTEGER, negatives INTEGER, diagnosis VARCHAR,
        added VARCHAR[], removed VARCHAR[], fixes INTEGER, breaks INTEGER, accepted BOOLEAN,
        reason VARCHAR, val_before DOUBLE, val_after DOUBLE, val_examples INTEGER, origin VARCHAR,
        notes VARCHAR[], prompt_tokens INTEGER
    );
    CREATE TABLE _trajectories (
        trajectory_id BIGINT, run_id VARCHAR, policy_id VARCHAR, epoch INTEGER, split VARCHAR,
        example_id VARCHAR, status VARCHAR, score DOUBLE, query VARCHAR, answer VARCHAR,
        expected VARCHAR, ids VARCHAR[], expected_ids VARCHAR[], rank BIGINT, tool_calls INTEGER,
        tools VARCHAR[], seconds DOUBLE, feedback VARCHAR, reply VARCHAR, error VARCHAR,
        model_calls INTEGER, tokens BIGINT, output_tokens BIGINT, cost DOUBLE, parent_id BIGINT,
        operation VARCHAR, pattern VARCHAR, confidence DOUBLE, inputs JSON, asked_at TIMESTAMP
    );
    CREATE TABLE _steps (
        trajectory_id BIGINT, run_id VARCHAR, step INTEGER, thought VARCHAR, tool VARCHAR,
        arguments JSON, observation VARCHAR, contribution DOUBLE, rules VARCHAR[],
        tokens INTEGER, seconds DOUBLE, error VARCHAR, raw VARCHAR, pattern VARCHAR,
        original VARCHAR, agent VARCHAR, parent_step INTEGER, confidence DOUBLE
    );
    CREATE TABLE _interventions (
        trajectory_id BIGINT, run_id VARCHAR, step INTEGER, trigger VARCHAR, action VARCHAR,
        note VARCHAR, model_calls INTEGER, tokens BIGINT, cost DOUBLE, removed BIGINT, saving BIGINT
    );
    CREATE VIEW runs AS SELECT * EXCLUDE (record),
        record ->> 'job' AS job, record ->> 'parent' AS parent_id FROM _runs;
    CREATE VIEW policies AS SELECT * FROM _policies;
    CREATE VIEW comparisons AS SELECT * FROM _comparisons;
    CREATE VIEW trajectories AS SELECT * FROM _trajectories;
    CREATE VIEW steps AS SELECT * FROM _steps;
    CREATE VIEW interventions AS SELECT * FROM _interventions;
    """,
]
TABLES = ("_runs", "_policies", "_comparisons", "_trajectories", "_steps", "_interventions")
"""Those whose rows belong to a run."""


def is_current(db: duckdb.DuckDBPyConnection, path: Path) -> bool:
    if not (version := _format(db, path)):
        raise InputError(f"{path} holds no runs yet. Run `avatar optimize`, or give --store.")
    return version == len(MIGRATIONS)


def migrate(db: duckdb.DuckDBPyConnection, path: Path) -> None:
    """Call inside a transaction, so that a failed migration leaves the store as it was."""
    for version in range(_format(db, path), len(MIGRATIONS)):
        db.execute(MIGRATIONS[version])
        db.execute("UPDATE _meta SET format = ?", [version + 1])


def _format(db: duckdb.DuckDBPyConnection, path: Path) -> int:
    tables = {name for (name,) in db.execute("SELECT table_name FROM duckdb_tables()").fetchall()}
    if not tables and not db.execute("FROM duckdb_views() WHERE NOT internal").fetchall():
        return 0
    if not {"_meta", "_trajectories"} <= tables:
        raise InputError(f"{path} is a database, but not an avatar store. Choose another --store.")
    [(version,)] = db.execute("SELECT format FROM _meta").fetchall()
    if version > len(MIGRATIONS):
        raise InputError(
            f"{path} has store format {version}, and this avatar-engine reads up to "
            f"{len(MIGRATIONS)}. Upgrade it, or choose another --store."
        )
    return int(version)
