"""A server takes up a new bundle, refuses a bad one and goes back, all while it answers."""

import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from conftest import numbered_folder, sql, with_model
from scripted import call
from test_serving import until

import avatar_engine as ae

ADMIN = {"Authorization": "Bearer admin-0123456789"}
TOOLS = 'import _edition\n\ndef edition() -> str:\n    "Which."\n    return _edition.NAME\n'

pytestmark = pytest.mark.slow


@pytest.fixture
def model(serve):
    """Its answer names the policy's instructions, and what the bundle's own code gave."""

    def script(asked):
        if asked.query == "Wait.":
            assert server.go.wait(60)
        if not asked.results:
            return call("edition")
        return f"Answer: {asked.system.split()[0]} {asked.results[0]}"

    (server := serve(script)).go = threading.Event()
    return server


def bundle(name, model):
    folder = numbered_folder(2, 2).rename(f"task-{name}")
    (folder / "task.toml").write_text(f'instructions = "{name}"')
    (folder / "tools.py").write_text(TOOLS)
    (folder / "_edition.py").write_text(f"NAME = {name!r}")
    run = with_model(folder, model, epochs=0)
    ae.export(run, name, progress=False)
    shutil.rmtree(folder)
    return run.policy.id


def point_at(name):
    Path("next").symlink_to(name)
    Path("next").replace("current")


def test_a_reload_and_a_rollback_drop_no_request(model, serving):
    policies = {name: bundle(name, model) for name in ("old", "new")}
    point_at("old")
    server = serving("current", env={"AVATAR_ADMIN_KEY": "admin-0123456789"})
    replies, done = [], threading.Event()

    def ask(query="Which?"):
        replies.append(reply := server.post("ask", query=query))
        return reply

    def keep_asking():
        while not done.is_set():
            ask()

    def admin(route, status=200):
        reply = server.http.post(f"/admin/{route}", headers=ADMIN)
        assert reply.status_code == status, reply.text
        return reply.json()

    with ThreadPoolExecutor(3) as pool:
        traffic, slow = pool.submit(keep_asking), pool.submit(ask, "Wait.")
        try:
            until(lambda: any(asked.query == "Wait." for asked in model.requests))
            assert server.http.post("/admin/reload").status_code == 401
            shutil.copytree("new", "broken")
            Path("broken/tools/tools.py").write_text("raise SystemExit('no database')")
            for bad, problem in (("broken", "no database"), ("nowhere", "nowhere")):
                point_at(bad)
                assert problem in admin("reload", 409)["error"]["message"]
            assert ask()["answer"] == "old old"
            point_at("new")
            assert admin("reload")["policy"] == admin("reload")["policy"] == policies["new"]
            withdrawn = ask()
            model.go.set()
            assert (withdrawn["answer"], slow.result()["answer"]) == ("new new", "old old")
            server.post("feedback", id=slow.result()["id"], score=0.25)
            assert admin("rollback")["policy"] == policies["old"]
            assert admin("rollback", 409)["error"]["code"] == "nothing_to_roll_back"
            assert ask()["answer"] == "old old"
        finally:
            done.set()
            model.go.set()
        traffic.result()
    until(lambda: sql("SELECT count(*) FROM runs WHERE status = 'running'") == [(1,)])
    server.post("feedback", id=withdrawn["id"], score=0.75)
    server.stop()
    live = "FROM trajectories WHERE split = 'live'"
    expected = [(reply["id"], policies[reply["answer"].split()[1]]) for reply in replies]
    assert sorted(sql(f"SELECT example_id, policy_id {live}")) == sorted(expected)
    assert sql(f"SELECT policy_id, score {live} AND score IS NOT NULL ORDER BY score") == [
        (policies["old"], 0.25),
        (policies["new"], 0.75),
    ]
    assert sql("SELECT sum(calls) FROM runs WHERE job = 'serve'") == [(2 * len(replies),)]


def test_signals_reload_a_replaced_folder_within_one_budget(model, serving):
    policies = {name: bundle(name, model) for name in ("old", "new")}
    server = serving(Path("old").rename("current"), "--max-calls", 6)
    assert server.http.post("/admin/reload", headers=ADMIN).status_code == 403
    assert server.post("ask", query="Which?")["answer"] == "old old"
    Path("current").rename("old")
    Path("new").rename("current")
    for number, name in ((signal.SIGHUP, "new"), (signal.SIGUSR1, "old")):
        os.kill(server.process.pid, number)
        until(lambda name=name: server.http.get("/health").json()["policy"] == policies[name])
        assert server.post("ask", query="Which?")["answer"] == f"{name} {name}"
    assert server.post("ask", 429, query="Which?")["error"]["code"] == "insufficient_quota"
    server.stop()
    assert server.said.count("Now serving") == 2
