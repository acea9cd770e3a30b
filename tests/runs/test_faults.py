"""A full disk, damaged stores, edited tasks, and users' code that misbehaves."""

import resource
import shutil
import signal
import subprocess
import threading
from pathlib import Path

import pytest
from conftest import AVATAR, append, avatar, learner, model_options, numbered_folder, quick, sql

import avatar_engine as ae
from avatar_engine.models import keys

OPTIMIZE = ["optimize", "starter", "--embedding-model", "none", "--out", "run"]


@pytest.mark.slow
def test_a_full_disk_says_so_and_loses_nothing(learned):
    """No file may grow past a size: first too small for the store, then for its rows."""
    for size in (6_000, 100_000):
        done = subprocess.run(
            [*AVATAR, *OPTIMIZE],
            capture_output=True,
            text=True,
            preexec_fn=lambda size=size: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size)),
        )
        assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
        assert "Free some disk space" in done.stderr
    run = ae.resume("run")
    assert (run.policy, run.test) == (learned.policy, learned.test)
    count = "SELECT count(*) AS n FROM trajectories"
    assert ae.open_store().query(count) == ae.open_store(learned.record.store).query(count)


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["cut", "overwritten"])
def test_a_damaged_store_is_named_and_left_alone_and_a_run_goes_on_without_it(learned, damage):
    run = quick("starter", epochs=1)
    whole = (store := Path(run.record.store)).read_bytes()
    broken = whole[:20_000] if damage == "cut" else whole[:12_300] + b"x" * (len(whole) - 12_300)
    store.write_bytes(broken)
    for use in (lambda: sql("FROM steps"), lambda: ae.resume(run, epochs=12)):
        with pytest.raises(ae.InputError, match=r"avatar\.duckdb.* damaged, restore a copy"):
            use()
    assert store.read_bytes() == broken
    assert ae.resume(run, epochs=12, store="new.duckdb").policy == learned.policy


def test_a_run_that_never_began_gives_way_to_the_next():
    Path("run/knowledge").mkdir(parents=True)
    Path("run/run.json").touch()
    with pytest.raises(ae.InputError, match="never began"):
        ae.resume("run")
    Path("run/notes.txt").touch()
    with pytest.raises(ae.InputError, match="never overwritten"):
        quick("starter", out="run")
    Path("run/notes.txt").unlink()
    assert quick("starter", out="run", epochs=0).status == "finished"


@pytest.mark.slow
def test_sigterm_is_an_interruption(serve):
    reached, released = threading.Event(), threading.Event()
    server = serve(lambda asked: [reached.set(), released.wait(60), learner(asked)][-1])
    command = [*AVATAR, "optimize", numbered_folder(), *model_options(server)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert reached.wait(60)
        process.send_signal(signal.SIGTERM)
        assert "avatar resume" in process.stderr.read()
    released.set()
    assert (process.returncode, sql("SELECT status FROM runs")) == (130, [("interrupted",)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "line"),
    [
        ("train.csv", "Where?,dunmere"),
        ("nodes.csv", "new,town,New,"),
        ("edges.csv", "dunmere,near,mara-voss"),
        ("nodes.csv", None),
    ],
)
def test_a_task_that_was_edited_is_not_resumed(task, file, line):
    run, before = quick(task, epochs=0), (task / file).read_text()
    append(task / file, line) if line else (task / file).write_text(before.replace("Salt", "Sa"))
    with pytest.raises(ae.InputError, match=r"have changed .* --from"):
        ae.resume(run, epochs=1)
    (task / file).write_text(before)
    assert ae.resume(run, epochs=1).record.epochs == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("while True: pass", "no result within 0.2 s"),
        ("try: time.sleep(60)\n        except Exception: return 1", "no result within 0.2 s"),
        ("raise KeyError('x')", "raised KeyError"),
        ("raise SystemExit", "raised SystemExit"),
        ("return float('nan')", "returned nan"),
    ],
)
def test_a_run_goes_on_once_its_metric_is_mended(task, fault, said):
    source = (
        "import time\ndef metric(example, ids):\n    if example.id == 'train-3':\n        {}\n"
        "    return ids[0] in example.answer_ids\n"
    )
    (task / "tools.py").write_text(source.format(fault))
    (task / "task.toml").write_text("metric_timeout = 0.2")
    with pytest.raises(ae.InputError, match=said):
        quick(task, out="run", epochs=1)
    (task / "tools.py").write_text(source.format("pass"))
    assert ae.resume("run").test.gain.mean > 0


@pytest.mark.slow
def test_a_broken_optional_package_is_named_and_breaks_nothing_else():
    for name in ("stark_qa", "ray", "torch"):
        Path("broken", name).mkdir(parents=True)
        Path("broken", name, "__init__.py").write_text("from numpy.moved_away import x")
    env = {"PYTHONPATH": str(Path("broken").resolve())}
    avatar(*OPTIMIZE, "--epochs", 0, env=env)
    shutil.rmtree("run")
    said = avatar(*OPTIMIZE, "--ray", "local", env=env, status=1).stderr
    assert "numpy.moved_away" in said and "pip install" not in said


def test_no_part_of_a_key_is_left_where_another_begins_it(monkeypatch):
    for size in range(5):
        monkeypatch.setenv(f"K{size}_API_KEY", "sk-prefix-0" + "7" * size)
    keys.note_environment()
    assert keys.scrub("a sk-prefix-07777 b") == "a [key] b"
