import shutil
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest
from conftest import AVATAR, append, avatar, avatar_json, quick

from avatar_engine import AvatarError, InputError, Supervisor, open_store
from avatar_engine.store import connection, schema


@pytest.fixture
def store(learned):
    return open_store(shutil.copy(learned.record.store, "store.duckdb"))


def test_the_views_agree_with_the_run(learned, store):
    [run] = store.query("SELECT * FROM runs")
    assert (run["status"], run["policy_id"]) == ("finished", learned.policy.id)
    [test] = store.query(
        "SELECT avg(score) AS score, count(DISTINCT example_id) AS examples FROM trajectories "
        "WHERE split = 'test' AND policy_id = ?",
        [run["policy_id"]],
    )
    assert test == {"score": pytest.approx(run["test_after"]), "examples": 27}
    lineage = store.query("SELECT * FROM policies WHERE accepted ORDER BY epoch")
    assert [row["parent_id"] for row in lineage] == [None, *(r["policy_id"] for r in lineage[:-1])]
    assert len(store.query("FROM comparisons")) == len(learned.record.comparisons) > 0
    assert not store.query("FROM trajectories ANTI JOIN policies USING (run_id, policy_id)")
    assert not store.query(
        "FROM trajectories t WHERE tool_calls <> "
        "(SELECT count(*) FROM steps s WHERE s.trajectory_id = t.trajectory_id)"
    )


@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM _runs",
        "SELECT 1; DROP VIEW runs",
        "COPY runs TO 'out.csv'",
        "ATTACH 'out.csv'",
        "SET enable_external_access = true",
        "SELECT * FROM read_text('secret.txt')",
        "SELECT * FROM sql",
        "SELEC 1",
        "",
    ],
)
def test_a_query_can_only_read_the_store(store, sql):
    Path("secret.txt").write_text("secret")
    before = store.path.read_bytes()
    with pytest.raises(InputError):
        store.query(sql)
    assert store.path.read_bytes() == before
    assert not Path("out.csv").exists()


def test_query_prints_valid_json_for_any_value(store):
    sql = (
        "SELECT 1 AS a, 2 AS a, 'nan'::DOUBLE AS b, 1.5 AS c, DATE '2020-01-02' AS d, [{'x': 1}] e"
    )
    assert avatar_json("query", sql, "--store", store.path) == [
        {"a": 1, "a_1": 2, "b": None, "c": 1.5, "d": "2020-01-02", "e": [{"x": 1}]}
    ]
    assert avatar_json(
        "query", "SELECT now() > started_at AS past, now() FROM runs", "--store", store.path
    )[0]["past"]


@pytest.mark.slow
def test_text_stays_text(task):
    query = "'); DROP TABLE _runs; -- [bold]x[/nope] \x1b[2J"
    append(task / "train.csv", f"{query},dunmere")
    quick(task, epochs=1)
    [row, *_] = open_store().query("FROM trajectories WHERE query = ?", [query])
    shown = avatar("show", row["trajectory_id"]).stdout
    assert "[bold]x[/nope]" in shown
    assert "\x1b" not in shown


@pytest.mark.slow
def test_two_runs_share_a_store_while_it_is_read():
    command = [*AVATAR, "optimize", "starter", "--embedding-model", "none"]
    runs = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for _ in range(2)]
    while any(run.poll() is None for run in runs):
        if Path("stores/avatar.duckdb").exists():
            assert len(avatar_json("query", "FROM runs")) <= 2
    assert [run.returncode for run in runs] == [0, 0]
    first, second = open_store().query(
        "SELECT count(DISTINCT trajectory_id) AS n FROM trajectories GROUP BY run_id"
    )
    total = open_store().query("SELECT count(DISTINCT trajectory_id) AS n FROM trajectories")
    assert first == second == {"n": total[0]["n"] / 2}


def test_a_held_store_is_waited_for_then_reported(store, monkeypatch):
    hold = "import duckdb, sys; db = duckdb.connect('store.duckdb'); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hold], **pipes) as holder:
        holder.stdout.readline()
        with monkeypatch.context() as patch, pytest.raises(AvatarError, match="another program"):
            patch.setattr(connection, "PATIENCE_SECONDS", 0.2)
            store.query("FROM runs")
        holder.stdin.write(b"\n")
        holder.stdin.flush()
        assert len(store.query("FROM runs")) == 1


def test_a_store_behind_a_link_is_read_and_written_in_turn(store):
    Path("link.duckdb").symlink_to(store.path)
    Path("secret.txt").write_text("secret")
    for count in (1, 2):
        assert len(open_store("link.duckdb").query("FROM runs")) == count
        Supervisor(store="link.duckdb").watch("task").finish("a")
        with pytest.raises(InputError, match="disabled"):
            open_store("link.duckdb").query("FROM read_text('secret.txt')")


def test_a_store_that_this_process_holds_is_not_written(monkeypatch):
    name = "it's; a [store].duckdb"
    Supervisor(store=name).watch("first").finish("a")
    monkeypatch.setattr(connection, "PATIENCE_SECONDS", 0.1)
    with duckdb.connect(name, read_only=True), pytest.raises(AvatarError, match="holding"):
        connection.prepare(Path(name))
    Supervisor(store=name).watch("second").finish("b")
    assert len(open_store(name).query("FROM trajectories")) == 2


def test_an_older_store_is_migrated_whole_or_not_at_all(store, monkeypatch):
    rows = store.query("FROM trajectories")
    released, view = list(schema.MIGRATIONS), "CREATE VIEW later AS SELECT 1 AS one;"
    monkeypatch.setattr(schema, "MIGRATIONS", [*released, view, "DELETE FROM _trajectories; oops"])
    with pytest.raises((AvatarError, duckdb.Error)):
        open_store(store.path)
    monkeypatch.setattr(schema, "MIGRATIONS", [*released, view])
    assert store.query("FROM later") == [{"one": 1}]
    assert store.query("FROM trajectories") == rows
    monkeypatch.setattr(schema, "MIGRATIONS", released)
    with pytest.raises(InputError, match="Upgrade"):
        open_store(store.path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["notes.csv", "other.duckdb"])
def test_someone_elses_file_is_left_alone(name):
    Path("notes.csv").write_text("a,b\n1,2\n")
    with duckdb.connect("other.duckdb") as db:
        db.execute("CREATE VIEW mine AS SELECT 1")
    before = Path(name).read_bytes()
    assert (
        "Choose another --store" in avatar("optimize", "starter", "--store", name, status=2).stderr
    )
    avatar("query", "SELECT 1", "--store", name, status=2)
    assert Path(name).read_bytes() == before
    assert not Path("runs").exists()


def test_a_query_does_not_create_a_store():
    assert "there is no store" in avatar("query", "SELECT 1", status=2).stderr
    assert not Path("stores").exists()
