"""A real Ray cluster on loopback, with two workers that have a cache folder of their own."""

import json
import os
import signal
import subprocess
import sys
import time
import zlib
from pathlib import Path

import pytest
from conftest import AVATAR, avatar, avatar_json, model_options, write_jsonl
from scripted import Raw, call

import avatar_engine as ae

pytest.importorskip("ray")
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]

HEAD = """
import json, sys, ray
about = ray.init("local", num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
print(json.dumps(about.address_info["gcs_address"]), flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cache = tmp_path_factory.mktemp("workers")
    env = os.environ | {"AVATAR_CACHE": str(cache), "RAY_USAGE_STATS_ENABLED": "0"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HEAD], env=env, **pipes) as head:
        head.address, head.cache = json.loads(head.stdout.readline()), cache
        yield head


def busy_workers(pid):
    """Among this process's descendants."""
    found = []
    for file in Path(f"/proc/{pid}/task").glob("*/children"):
        try:
            for child in file.read_text().split():
                title = Path(f"/proc/{child}/cmdline").read_bytes()
                found += [int(child)] * title.startswith(b"ray::_run_job") + busy_workers(child)
        except OSError:
            continue
    return found


def stored(name):
    columns = "policy_id, epoch, split, example_id, status, score, ids, rank, model_calls"
    store = ae.open_store(f"{name}.duckdb")
    return [
        store.query(f"SELECT {columns} FROM trajectories ORDER BY ALL"),
        store.query("SELECT step, tool, observation, contribution FROM steps ORDER BY ALL"),
    ]


def command(name, *options):
    return ["optimize", *options, "--out", name, "--store", f"{name}.duckdb"]


def smaller(whole):
    """Its first queries, with their answers and the nodes that those link to."""

    def rows(stem):
        return [json.loads(line) for line in (whole / f"{stem}.jsonl").read_text().splitlines()]

    files = {split: rows(split)[:n] for split, n in (("train", 260), ("val", 130), ("test", 130))}
    kept = {node for split in files.values() for row in split for node in row["answer_ids"]}
    files["edges"] = [edge for edge in rows("edges") if edge["source"] in kept]
    kept |= {edge["target"] for edge in files["edges"]}
    files["nodes"] = [node for node in rows("nodes") if node["id"] in kept]
    for stem, records in files.items():
        write_jsonl(Path("task", f"{stem}.jsonl"), records)
    return "task"


def test_a_worker_killed_in_mid_epoch_changes_nothing(cluster, generated, model):
    task = smaller(generated("two-conditions"))
    options = [task, "--epochs", "2", "--no-priors"]
    avatar(*command("alone", *options))
    shared = subprocess.Popen([*AVATAR, *command("shared", *options, "--ray", cluster.address)])
    while not (Path("shared/checkpoint.json").exists() and (busy := busy_workers(cluster.pid))):
        assert shared.poll() is None
        time.sleep(0.02)
    os.kill(busy[0], signal.SIGKILL)
    assert json.loads(Path("shared/checkpoint.json").read_text())["epoch"] < 2
    assert shared.wait() == 0
    assert stored("shared") == stored("alone")
    assert Path("shared/policy.json").read_text() == Path("alone/policy.json").read_text()
    assert {"knowledge", "embedders", "text", "graph"} <= {p.name for p in cluster.cache.iterdir()}

    measured = ["bench", options[0], "alone", "--baselines", "bm25"]
    assert avatar_json(*measured, "--ray", cluster.address) == avatar_json(*measured)


def test_an_agents_tools_run_there_and_all_that_is_paid_for_stays_here(cluster, serve):
    def script(asked):
        if "input" in asked:
            rows = [[zlib.crc32(f"{n}{x}".encode()) % 9 for n in range(8)] for x in asked["input"]]
            return Raw(200, {"data": [{"index": n, "embedding": x} for n, x in enumerate(rows)]})
        steps = [call("search", query=asked.query), call("lookup", node="no such"), "#1"]
        return steps[len(asked.results)]

    server, runs = serve(script), {}
    options = ["starter", "--actor", "agent", "--epochs", "0", "--embedding-model", "openai:e"]
    options += [*model_options(server), "--max-calls", 1000]
    for name, more in (("shared", ["--ray", cluster.address]), ("alone", [])):
        runs[name] = avatar_json(*command(name, *options, *more))
        if name == "shared":
            assert sum(role["calls"] for role in runs[name]["spent"].values()) == len(
                server.requests
            )
    assert stored("shared") == stored("alone")
    assert any("no entry has the id" in step["observation"] for step in stored("shared")[1])
    assert "ray" not in runs["shared"]["settings"]


def test_a_wrong_address_is_refused_before_a_run_exists():
    for address in ("ray://127.0.0.1:1", "127.0.0.1"):
        said = avatar(
            "optimize", "starter", "--embedding-model", "none", "--ray", address, status=2
        )
        assert "--ray" in said.stderr
    assert not Path("runs").exists()
