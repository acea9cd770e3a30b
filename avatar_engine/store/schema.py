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
        test_before DOUBLE, test_after DOUBLE, settings JSON, record JSON
    );
    CREATE TABLE _policies (
        run_id VARCHAR, policy_id VARCHAR, parent_id VARCHAR, epoch INTEGER, origin VARCHAR,
        accepted BOOLEAN, val_score DOUBLE, playbook VARCHAR[], policy JSON
    );
    CREATE TABLE _comparisons (
        run_id VARCHAR, comparison_id VARCHAR, epoch INTEGER, incumbent_id VARCHAR,
        policy_id VARCHAR, positives INTEGER, negatives INTEGER, diagnosis VARCHAR,
        added VARCHAR[], removed VARCHAR[], fixes INTEGER, breaks INTEGER, accepted BOOLEAN,
        reason VARCHAR, val_before DOUBLE, val_after DOUBLE, val_examples INTEGER
    );
    CREATE TABLE _trajectories (
        trajectory_id BIGINT, run_id VARCHAR, policy_id VARCHAR, epoch INTEGER, split VARCHAR,
        example_id VARCHAR, status VARCHAR, score DOUBLE, query VARCHAR, answer VARCHAR,
        ids VARCHAR[], answer_ids VARCHAR[], rank BIGINT, tool_calls INTEGER, seconds DOUBLE,
        feedback VARCHAR
    );
    CREATE TABLE _steps (
        trajectory_id BIGINT, run_id VARCHAR, step INTEGER, thought VARCHAR, tool VARCHAR,
        arguments JSON, observation VARCHAR, contribution DOUBLE, rules VARCHAR[],
        tokens INTEGER, seconds DOUBLE
    );
    CREATE VIEW runs AS SELECT * EXCLUDE (record) FROM _runs;
    CREATE VIEW policies AS SELECT * FROM _policies;
    CREATE VIEW comparisons AS SELECT * FROM _comparisons;
    CREATE VIEW trajectories AS SELECT * FROM _trajectories;
    CREATE VIEW steps AS SELECT * FROM _steps;
    """,
    """
    ALTER TABLE _runs ADD actor VARCHAR DEFAULT 'program';
    ALTER TABLE _runs ADD calls BIGINT DEFAULT 0;
    ALTER TABLE _runs ADD tokens BIGINT DEFAULT 0;
    ALTER TABLE _runs ADD cost DOUBLE DEFAULT 0;
    ALTER TABLE _runs ADD drawn_on BIGINT[];
    ALTER TABLE _comparisons ADD origin VARCHAR DEFAULT 'evidence';
    ALTER TABLE _comparisons ADD notes VARCHAR[];
    ALTER TABLE _comparisons ADD prompt_tokens INTEGER;
    ALTER TABLE _trajectories ADD expected VARCHAR;
    ALTER TABLE _trajectories ADD reply VARCHAR;
    ALTER TABLE _trajectories ADD error VARCHAR;
    ALTER TABLE _trajectories ADD model_calls INTEGER DEFAULT 0;
    ALTER TABLE _trajectories ADD tokens BIGINT DEFAULT 0;
    ALTER TABLE _trajectories ADD cost DOUBLE DEFAULT 0;
    ALTER TABLE _steps ADD error VARCHAR;
    ALTER TABLE _steps ADD raw VARCHAR;
    CREATE OR REPLACE VIEW runs AS SELECT * EXCLUDE (record) FROM _runs;
    CREATE OR REPLACE VIEW comparisons AS SELECT * FROM _comparisons;
    CREATE OR REPLACE VIEW trajectories AS SELECT * FROM _trajectories;
    CREATE OR REPLACE VIEW steps AS SELECT * FROM _steps;
    """,
    """
    ALTER TABLE _trajectories ADD parent_id BIGINT;
    ALTER TABLE _trajectories ADD operation VARCHAR;
    ALTER TABLE _trajectories ADD pattern VARCHAR;
    ALTER TABLE _trajectories ADD output_tokens BIGINT DEFAULT 0;
    ALTER TABLE _steps ADD pattern VARCHAR;
    ALTER TABLE _policies ADD adapter VARCHAR;
    CREATE OR REPLACE VIEW policies AS SELECT * FROM _policies;
    CREATE OR REPLACE VIEW trajectories AS SELECT * FROM _trajectories;
    CREATE OR REPLACE VIEW steps AS SELECT * FROM _steps;
    """,
    """
    ALTER TABLE _steps ADD original VARCHAR;
    ALTER TABLE _steps ADD agent VARCHAR;
    ALTER TABLE _steps ADD parent_step INTEGER;
    ALTER TABLE _steps ADD confidence DOUBLE;
    ALTER TABLE _trajectories ADD confidence DOUBLE;
    CREATE TABLE _interventions (
        trajectory_id BIGINT, run_id VARCHAR, step INTEGER, trigger VARCHAR, action VARCHAR,
        note VARCHAR, model_calls INTEGER, tokens BIGINT, cost DOUBLE, removed BIGINT, saving BIGINT
    );
    CREATE VIEW interventions AS SELECT * FROM _interventions;
    CREATE OR REPLACE VIEW trajectories AS SELECT * FROM _trajectories;
    CREATE OR REPLACE VIEW steps AS SELECT * FROM _steps;
    """,
    """
    ALTER TABLE _trajectories ADD inputs JSON;
    ALTER TABLE _trajectories ADD asked_at TIMESTAMP;
    CREATE OR REPLACE VIEW trajectories AS SELECT * FROM _trajectories;
    CREATE OR REPLACE VIEW runs AS SELECT * EXCLUDE (record),
        coalesce(record ->> 'job', 'optimize') AS job, record ->> 'parent' AS parent_id FROM _runs;
    """,
    """
    ALTER TABLE _trajectories ADD tools VARCHAR[] DEFAULT [];
    UPDATE _trajectories t SET tools = s.tools FROM (
        SELECT trajectory_id, list(DISTINCT tool ORDER BY tool) AS tools FROM _steps GROUP BY ALL
    ) s WHERE s.trajectory_id = t.trajectory_id;
    CREATE OR REPLACE VIEW trajectories AS SELECT * FROM _trajectories;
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
    listed = db.execute("SELECT table_name FROM information_schema.tables").fetchall()
    tables = {name for (name,) in listed}
    if not tables:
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
