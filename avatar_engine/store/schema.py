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
    # Format 2 adds transcripts. A row of `_parts` is a part of a message. A call or a result points
    # to its row of `_steps`, and a long text to `_texts`, which has it once for each run.
    # Format 1 kept no system prompts, nor which calls were made together: each step becomes a turn.
    """
    ALTER TABLE _trajectories ADD COLUMN example_group VARCHAR;
    CREATE OR REPLACE VIEW trajectories AS SELECT * EXCLUDE (example_group) FROM _trajectories;
    CREATE TABLE _texts (run_id VARCHAR, text_id VARCHAR, text VARCHAR);
    CREATE TABLE _parts (
        trajectory_id BIGINT, run_id VARCHAR, message INTEGER, role VARCHAR,
        tokens INTEGER, confidence DOUBLE, agent VARCHAR, parent_step INTEGER,
        part INTEGER, type VARCHAR, text VARCHAR, text_id VARCHAR, step INTEGER, call_id VARCHAR
    );
    CREATE VIEW messages AS
    SELECT trajectory_id, run_id, message, role,
        coalesce(string_agg(coalesce(p.text, t.text, observation), chr(10) || chr(10) ORDER BY part)
                 FILTER (type IN ('text', 'tool_result')), '') AS content,
        string_agg(coalesce(p.text, t.text), chr(10) || chr(10) ORDER BY part)
            FILTER (type = 'thinking') AS thinking,
        list(coalesce(p.text, t.text) ORDER BY part) FILTER (type = 'image') AS images,
        to_json(list({'id': call_id, 'name': tool, 'arguments': arguments} ORDER BY part)
                FILTER (type = 'tool_call')) AS tool_calls,
        arg_min(call_id, part) FILTER (type = 'tool_result') AS tool_call_id,
        list(step ORDER BY part) FILTER (step IS NOT NULL) AS steps,
        p.tokens, p.confidence, p.agent, p.parent_step
    FROM _parts p
    LEFT JOIN _texts t USING (run_id, text_id)
    LEFT JOIN _steps USING (trajectory_id, run_id, step)
    GROUP BY trajectory_id, run_id, message, role, p.tokens, p.confidence, p.agent, p.parent_step;

    INSERT INTO _parts BY NAME
    WITH calls AS NOT MATERIALIZED (
        SELECT *, error IS DISTINCT FROM 'format' AS called,
               if(called, printf('call%03d00', step - 1), '') AS call_id
        FROM _steps WHERE contribution IS NULL
    ), parts AS (
        SELECT trajectory_id, run_id, 0 AS turn, 'user' AS role, 1 AS part, 'text' AS type,
               query AS text
        FROM _trajectories
        WHERE reply IS NOT NULL OR trajectory_id IN (SELECT trajectory_id FROM calls)
        UNION ALL BY NAME
        SELECT trajectory_id, run_id, parent_step, 2 * step AS turn, 'assistant' AS role,
               tokens, confidence, agent, 1 AS part, if(called, 'text', 'thinking') AS type,
               if(called, thought, coalesce(raw, '')) AS text
        FROM calls WHERE thought <> '' OR NOT called
        UNION ALL BY NAME
        SELECT trajectory_id, run_id, parent_step, 2 * step AS turn, 'assistant' AS role,
               tokens, confidence, agent, 2 AS part, 'tool_call' AS type, step, call_id
        FROM calls WHERE called
        UNION ALL BY NAME
        SELECT trajectory_id, run_id, parent_step, 2 * step + 1 AS turn,
               if(called, 'tool', 'user') AS role, 1 AS part, 'tool_result' AS type, step, call_id
        FROM calls
        UNION ALL BY NAME
        SELECT trajectory_id, run_id, 2147483647 AS turn, 'assistant' AS role, 1 AS part,
               'text' AS type, reply AS text
        FROM _trajectories WHERE reply IS NOT NULL
    )
    SELECT * EXCLUDE (turn) REPLACE (coalesce(tokens, 0) AS tokens), dense_rank() OVER (
        PARTITION BY trajectory_id ORDER BY parent_step NULLS FIRST, turn
    ) AS message
    FROM parts ORDER BY trajectory_id, message, part;
    """,
    # Format 3 has each image once, for all runs. A part's text, or a query's `image`, is its id.
    """
    CREATE TABLE _images (image_id VARCHAR, media_type VARCHAR, data BLOB);
    CREATE VIEW images AS SELECT * FROM _images;
    ALTER TABLE _trajectories ADD COLUMN image VARCHAR;
    CREATE OR REPLACE VIEW trajectories AS SELECT * EXCLUDE (example_group) FROM _trajectories;
    """,
]
TABLES = (
    "_runs",
    "_policies",
    "_comparisons",
    "_trajectories",
    "_steps",
    "_interventions",
    "_parts",
    "_texts",
)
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
