"""A store of format 1 gains transcripts, and keeps every row whatever happens meanwhile."""

import json
import os
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import duckdb
import pytest

import avatar_engine as ae
from avatar_engine.store import trajectories

STORE = Path("store.duckdb")
VIEWS = ("runs", "policies", "comparisons", "trajectories", "steps", "interventions")
MIGRATE = """
import os, sys
from pathlib import Path
from avatar_engine.store import connection, schema

point, migrate = sys.argv[1], schema.migrate

def die(*_):
    os.kill(os.getpid(), 9)

class Dying:
    '''Runs a script's statements one at a time, and is killed after the one named.'''
    def __init__(self, db):
        self.db = db
    def execute(self, sql, *given):
        for statement in self.db.extract_statements(sql):
            result = self.db.execute(statement, *given)
            if point in statement.query:
                die()
        return result

schema.migrate = lambda db, path: migrate(Dying(db), path)
if point == "the commit":
    connection._detach = die
connection.prepare(Path("store.duckdb"))
"""


def rows(db):
    """Of the columns that format 1 has."""
    old = "COLUMNS(lambda name: name <> 'image')"
    return {view: db.execute(f"SELECT {old} FROM {view} ORDER BY ALL").fetchall() for view in VIEWS}


@pytest.fixture
def before():
    with tarfile.open(Path(__file__).parents[1] / "fixtures" / "format-2.tar.xz") as archive:
        archive.extract(f"./{STORE}", filter="data")
    with duckdb.connect(STORE, read_only=True) as db:
        assert db.execute("SELECT format FROM _meta").fetchall() == [(1,)]
        return rows(db)


def assert_migrated(before):
    ae.open_store(STORE)
    with duckdb.connect(STORE, read_only=True) as db:
        assert rows(db) == before
        asked, answered = db.execute(
            "SELECT (SELECT count(*) FROM _parts WHERE role = 'user'), "
            "(SELECT count(reply) FROM trajectories)"
        ).fetchone()
        assert asked == answered > 0


def test_old_trajectories_gain_messages_and_keep_their_steps(before):
    assert_migrated(before)
    store = ae.open_store(STORE)
    [watched] = store.query("SELECT trajectory_id FROM trajectories WHERE split = 'live'")
    found = store.trajectory(watched["trajectory_id"])
    assert [(m["role"], m["content"], m["steps"]) for m in found["messages"]] == [
        ("user", "Which is cheapest?", None),
        ("assistant", "", [1]),
        ("tool", found["steps"][0]["observation"], [1]),
        ("assistant", "F0", None),
    ]
    read = trajectories.read(STORE, [row[0] for row in before["trajectories"]])
    steps = [
        (each.id, each.run_id, n, s.thought, s.tool, json.dumps(s.arguments), s.observation)
        for each in read
        for n, s in enumerate(each.trajectory.steps, 1)
    ]
    assert steps == [row[:7] for row in before["steps"]]
    assert sum(len(each.trajectory.interventions) for each in read) == len(before["interventions"])


@pytest.mark.slow
@pytest.mark.parametrize("point", ["ALTER TABLE", "INSERT INTO", "UPDATE _meta", "the commit"])
def test_a_kill_during_the_migration_loses_nothing(before, point):
    assert subprocess.call([sys.executable, "-c", MIGRATE, point]) == -signal.SIGKILL
    with duckdb.connect(STORE, read_only=True) as db:
        committed = point == "the commit"
        assert db.execute("SELECT format FROM _meta").fetchall() == [(3 if committed else 1,)]
        assert rows(db) == before
    assert_migrated(before)


@pytest.mark.slow
def test_processes_that_open_it_at_once_migrate_it_once(before):
    others = [subprocess.Popen([sys.executable, "-c", MIGRATE, "never"]) for _ in range(2)]
    assert [other.wait() for other in others] == [0, 0]
    assert_migrated(before)


def test_a_read_only_store_is_read_and_left_as_it_is(before, monkeypatch):
    STORE.chmod(0o444)
    if os.access(STORE, os.W_OK):  # root may write to any file
        monkeypatch.setattr(os, "access", lambda path, mode: path != STORE)
    content, store = STORE.read_bytes(), ae.open_store(STORE)
    assert len(store.query("FROM trajectories")) == len(before["trajectories"])
    assert store.query("FROM messages WHERE content = 'F0'")
    assert STORE.read_bytes() == content


def test_what_a_killed_server_of_format_1_left_is_stored(before):
    with duckdb.connect(STORE, read_only=True) as db:
        [(record,)] = db.execute("SELECT record FROM _runs WHERE task = 'supervised'").fetchall()
    step = {"thought": "Look.", "tool": "find", "arguments": {"n": 1}, "observation": "red"}
    served = {
        "example": {"id": "req-1", "query": "Colour?"},
        "done": {"query": "Colour?", "ids": [], "answer": "red", "steps": [step], "reply": "Red."},
        "at": "2026-01-01T00:00:00Z",
    }
    (folder := Path(f"{STORE}.spool", "server")).mkdir(parents=True)
    (folder / "run.json").write_text(json.dumps(json.loads(record) | {"id": "server"}))
    (folder / "000000000001.jsonl").write_text("\n" + json.dumps(served))
    stored = ae.open_store(STORE).query(
        "SELECT content FROM messages WHERE run_id = 'server' ORDER BY message"
    )
    assert [row["content"] for row in stored] == ["Colour?", "Look.", "red", "Red."]
