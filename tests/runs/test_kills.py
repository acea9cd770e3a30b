"""kill -9 at random moments. AVATAR_KILLS sets how many each job gets.

Commands are forked from a process that has done the imports, so that kills land in the work.
"""

import json
import os
import random
import shutil
import signal
import socket
import threading
import time
from collections import Counter
from contextlib import chdir, suppress
from pathlib import Path

import httpx2
import pytest
import tiny
from conftest import learner, model_options, numbered_folder, sql, write_jsonl
from forked import started
from scripted import advice

import avatar_engine as ae

pytestmark = pytest.mark.xdist_group("kills")

KILLS = int(os.environ.get("AVATAR_KILLS", 1))
TRAINING = """
embedding_model = "none"
max_steps = 2
roles.student.dtype = "float32"
train.checkpoint_seconds = 0
distill = {passes = 4, learning_rate = 0.01, batch_tokens = 200}
rl = {rounds = 1, pool = 4, batch = 2, group = 4, passes = 1, temperature = 3}
"""


def finish(*arguments):
    process, began = started(arguments), time.monotonic()
    process.join()
    assert process.exitcode == 0
    return time.monotonic() - began


def killed(arguments, seconds, forget=lambda: None):
    """Each time in a new folder, which stays the current one while the caller looks at it."""
    rng, done = random.Random(0), 0
    while done < KILLS:
        forget()  # also after a command that ended before its kill
        Path("try").mkdir()
        with chdir("try"):
            process = started(arguments)
            process.join(rng.uniform(0, seconds))
            process.kill()
            process.join()
            if process.exitcode:
                assert process.exitcode == -signal.SIGKILL
                done += 1
                yield
        shutil.rmtree("try")


def rows():
    """RL's rollouts count once: those after the last checkpoint are made again."""
    columns = "epoch, split, example_id, status, score, answer, operation"
    steps = "SELECT list((tool, arguments, observation) ORDER BY step) FROM steps s"
    steps += " WHERE s.trajectory_id = t.trajectory_id"
    listed = f"{columns}, ({steps}) FROM trajectories t WHERE operation"
    return {
        "trajectories": sql(f"SELECT {listed} IS DISTINCT FROM 'rl' ORDER BY ALL"),
        "rollouts": sql(f"SELECT DISTINCT {listed} = 'rl' ORDER BY ALL"),
        "comparisons": sql("SELECT comparison_id, accepted, val_after FROM comparisons ORDER BY 1"),
        "runs": sql("SELECT status, test_before, test_after FROM runs"),
    }


def go_on(arguments):
    """Returns the finished run. What was in the store at the kill must still be there."""
    stored = "SELECT trajectory_id, example_id, score FROM trajectories"
    before = []
    with suppress(ae.InputError):  # there may be no store yet
        before = sql(stored)
    began = Path("run/run.json").exists() and Path("run/run.json").stat().st_size
    finish(*(["resume", "run"] if began else arguments))
    assert set(before) <= set(sql(stored))
    return ae.resume("run")


@pytest.mark.slow
def test_optimizing_a_program():
    arguments = ["optimize", "starter", "--embedding-model", "none", "--out", "run"]
    seconds, whole = finish(*arguments), ae.resume("run")
    expected = whole.policy, whole.test, rows()
    for _ in killed(arguments, seconds):
        run = go_on(arguments)
        assert (run.policy, run.test, rows()) == expected
        assert (run.path / "report.html").is_file()


@pytest.mark.slow
def test_optimizing_an_agent(serve):
    def script(asked):
        if asked["model"] == "coach":
            return advice(f"Tip {asked.text.count('] Tip')} helps.")
        return learner(asked)

    server, task = serve(script), numbered_folder(test=10).resolve()
    arguments = ["optimize", task, *model_options(server, "--comparator-model", "openai:coach")]
    arguments += ["--epochs", 3, "--concurrency", 2, "--out", "run"]
    seconds, whole = finish(*arguments), ae.resume("run")
    expected = whole.policy.playbook, whole.test, rows()
    assert whole.policy.playbook
    for _ in killed(arguments, seconds, server.requests.clear):
        run = go_on(arguments)
        assert (run.policy.playbook, run.test, rows()) == expected
        repeats = Counter(map(json.dumps, server.requests))
        assert repeats.total() - len(repeats) <= 2  # those in flight
        assert run.record.total.calls >= len(server.requests)


@pytest.mark.slow
def test_evolving(small):
    Path("c.toml").write_text(TRAINING)
    arguments = ["evolve", tiny.people().resolve(), "--student", f"hf:{small}", "--epochs"]
    arguments += [int(KILLS > 1), "--config", Path("c.toml").resolve(), "--out", "run"]
    seconds, whole = finish(*arguments), ae.resume(Path("run").resolve())
    expected = whole.test, rows()
    for _ in killed(arguments, seconds):
        run = go_on(arguments)
        assert (run.test, rows()) == expected
        assert [s.steps for s in run.record.stages] == [s.steps for s in whole.record.stages]
        assert tiny.same(run, whole, 1e-4)


@pytest.mark.slow
def test_importing():
    for file in range(6):
        talks = (
            [{"role": role, "content": f"{file} {n}"} for role in ("user", "assistant")]
            for n in range(50)
        )
        write_jsonl(Path(f"logs/{file}.jsonl"), ({"messages": m, "reward": 1} for m in talks))
    arguments = ["import", Path("logs").resolve()]
    seconds, stored = finish(*arguments), "SELECT run_id, query FROM trajectories ORDER BY ALL"
    expected = sql(stored)
    assert len(expected) == 300
    for _ in killed(arguments, seconds):
        finish(*arguments)
        assert sql(stored) == expected


@pytest.mark.slow
def test_serving(learned):
    """A reply that reached its client is in the store, once, with any feedback that was taken."""
    rng, answered, scored = random.Random(0), [], []
    for _ in range(KILLS):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        process, first = started(["serve", learned.path, "--port", port]), len(answered)
        with httpx2.Client(base_url=f"http://127.0.0.1:{port}/v1") as http:
            while process.is_alive():
                try:
                    answered.append(http.post("ask", json={"query": "Low Tide"}).json()["id"])
                    if len(answered) == first + 1:
                        threading.Timer(rng.uniform(0, 2.5), process.kill).start()
                    http.post("feedback", json={"id": answered[-1], "score": 1}).raise_for_status()
                    scored.append(answered[-1])
                except httpx2.TransportError:
                    time.sleep(0.01)
        assert process.exitcode == -signal.SIGKILL
    stored = sql("SELECT example_id, score FROM trajectories")
    assert len(dict(stored)) == len(stored) <= len(answered) + KILLS
    assert set(answered) <= set(dict(stored))
    assert {dict(stored)[request] for request in scored} == {1}
