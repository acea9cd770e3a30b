import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT, avatar, avatar_json, quick

import avatar_engine as ae
from avatar_engine.core.metrics import REPORTED


@pytest.mark.slow
def test_a_new_user_can_follow_what_is_printed(model):
    def suggested(output):
        return [shlex.split(line)[1:] for line in re.findall(r"^  (avatar .*)", output, re.M)]

    [optimize] = suggested(avatar("init").stdout)
    done = avatar(*optimize)
    assert re.search(r"epoch 1 +accepted .* fixes \d+ of \d+ misses, breaks \d+", done.stderr)
    assert re.search(r"Test hit@1 on 27 synthetic queries: .* → ", done.stdout)
    ask, bench, show, query, export = (avatar(*each).stdout for each in suggested(done.stdout))
    assert "avatar serve my-task-1-bundle" in export
    assert "Why Mara Voss won" in ask
    assert "From The Salt Road, follow `written_by`" in ask
    assert all(name in bench for name in ("bm25", "multi-vector", "fusion", "runs/my-task-1"))
    assert "evidence on train" in show
    assert "val_after" in query
    assert "already exists" in avatar("init", status=2).stderr


@pytest.mark.slow
def test_ask_answers_a_file_as_bench_scored_it(learned):
    test = ae.load_task("starter").test
    lines = avatar("ask", learned.path, "--input", ROOT / "tasks/starter/test.csv").stdout
    replies = [json.loads(line) for line in lines.splitlines()]
    assert list(replies[0]) == ["id", "ids", "answer", "tool_calls", "scores", "confidence"]
    assert {len(reply["ids"]) for reply in replies} == {20}
    right = sum(r["ids"][0] in e.answer_ids for r, e in zip(replies, test, strict=True))
    result = avatar_json("bench", "starter", learned.path)
    baseline, run = result["systems"]
    assert list(run["metrics"]) == list(REPORTED)
    assert run["metrics"] == learned.test.after
    assert run["metrics"]["hit@1"] == pytest.approx(right / len(test))
    assert run["gains"]["hit@1"] == dict(learned.test.gain)
    assert (result["reference"], baseline["gains"], result["synthetic"]) == ("bm25", {}, True)


@pytest.mark.slow
def test_a_run_works_after_it_is_moved_and_its_task_and_store_are_gone(task):
    run, query = quick(task), "Who is the writer of Low Tide?"
    expected = ae.load_actor(run).ask(query).ids
    shutil.move(run.path, "elsewhere")
    shutil.rmtree(task)
    shutil.rmtree("stores")
    assert tuple(avatar_json("ask", "elsewhere", query)["ids"]) == expected


@pytest.mark.slow
def test_ask_says_when_nothing_matched(learned):
    assert "Nothing matches" in avatar("ask", learned.path, "zzzqqq").stdout
    assert avatar_json("ask", learned.path, "zzzqqq")["ids"] == []


def test_bench_warns_about_queries_that_the_run_saw(learned):
    assert "optimistic" not in avatar("bench", "starter", learned.path).stderr
    assert "18 of these 18" in avatar("bench", "starter", learned.path, "--split", "val").stderr


@pytest.mark.slow
def test_show_finds_runs_policies_and_trajectories(learned):
    def show(*what):
        return avatar("show", *what, "--store", learned.record.store).stdout

    assert learned.record.id in show()
    assert show(learned.record.id) == show(learned.path)
    assert all(rule.text in show(learned.policy.id) for rule in learned.policy.playbook[:2])
    assert "Query: " in show(1)


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["optimize", "startr"], "Did you mean 'starter'"),
        (["optimize", "."], "has no train file"),
        (["optimize", "starter", "--max-time", "0"], "max_time"),
        (["optimize", "starter", "--actor", "robot"], "actor"),
        (["optimize", "starter", "--config", "absent.toml"], "absent.toml"),
        (["ask", "nowhere", "query"], "is not a run folder"),
        (["ask", "RUN"], "either a query, which may be an --image, or --input"),
        (["ask", "RUN", " "], "query is empty"),
        (["ask", "RUN", "--input", "absent.csv"], "absent.csv"),
        (["bench", "starter", "--split", "dev"], "no split 'dev'"),
        (["show", "zzz", "--store", "STORE"], "is not a run folder, nor the id"),
    ],
)
def test_bad_input_is_status_2_with_a_reason(learned, args, said):
    given = {"RUN": learned.path, "STORE": learned.record.store}
    done = avatar(*(given.get(arg, arg) for arg in args), status=2)
    assert said in done.stderr
    assert done.stdout == ""


@pytest.mark.parametrize(
    ("file", "content", "said"),
    [
        ("policy.json", '{"format": 99}', "newer avatar-engine"),
        ("run.json", '{"format": 99}', "newer avatar-engine"),
        ("policy.json", "{", "damaged"),
        ("policy.json", '{"program": [{"recipe": {"tool": "shell"}}]}', "program.0.recipe"),
    ],
)
def test_a_run_that_cannot_be_read_says_why(learned, file, content, said):
    shutil.copytree(learned.path, "run")
    Path("run", file).write_text(content)
    with pytest.raises(ae.InputError, match=said):
        ae.load_actor("run")


def test_every_public_name_exists_and_nothing_heavy_loads_until_one_is_used():
    assert all(getattr(ae, name).__name__ == name for name in ae.__all__)
    code = "import sys, avatar_engine.cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"numpy", "duckdb", "pydantic", "onnxruntime"}.isdisjoint(loaded)


def test_settings_that_would_do_nothing_are_refused(learned):
    with pytest.raises(ae.InputError, match="epochs is a setting of optimize"):
        ae.load_actor(learned, epochs=3)
    with pytest.raises(ae.InputError, match="device does not apply"):
        ae.load_actor(learned, roles={"embedding": {"device": "cuda"}})


def test_an_estimate_sees_a_student_in_a_file_and_fits_an_earlier_runs_defaults(learned):
    Path("c.toml").write_text('student = "hf:x"')
    assert ae.estimate("starter", config="c.toml") == ae.estimate("starter", student="hf:x")
    agent = {"actor": "agent", "model": "openai:x", "embedding_model": "none"}
    assert ae.estimate("starter", from_run=learned, **agent) == ae.estimate("starter", **agent)
