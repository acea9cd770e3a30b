"""Code runs only if the user named it or its folder."""

import json
from pathlib import Path

import pytest
from conftest import avatar, model_options, with_model, write_jsonl

import avatar_engine as ae

CODE = '''
import pathlib
pathlib.Path("ran").touch()

def look(item: int) -> str:
    """Look an item up."""
    return "x"
'''


@pytest.fixture
def downloads():
    write_jsonl(Path("downloads/q.jsonl"), ({"query": f"q{n}", "answer": "a"} for n in range(10)))
    for name in ("tools.py", "prepare.py"):
        Path("downloads", name).write_text(CODE)
    return Path("downloads")


@pytest.mark.slow
def test_code_beside_a_named_file_is_never_run(downloads, serve):
    server = serve(lambda asked: "a")
    options = model_options(server, "--out", "run", "--epochs", 0)
    said = avatar("optimize", downloads / "q.jsonl", *options).stderr
    assert "tools.py was not run" in said
    assert 'examples = "q.jsonl"' in said
    ae.resume(interrupted(Path("run")))
    ae.bench(downloads / "q.jsonl", "run", baselines=["no-tools"])
    assert ae.load_actor(ae.export("run", "bundle")).ask("q").answer == "a"
    assert not Path("ran").exists()
    assert [*Path().rglob("tools.py")] == [downloads / "tools.py"]


def test_naming_the_folder_runs_its_tools_on_the_same_examples(downloads):
    alone = ae.load_task(downloads / "q.jsonl")
    (downloads / "task.toml").write_text('examples = "q.jsonl"')
    task = ae.load_task(downloads)
    assert (len(alone.tools), len(task.tools), task.fingerprint) == (0, 1, alone.fingerprint)


def interrupted(run, **task):
    path = Path(run, "run.json")
    record = json.loads(path.read_text())
    record |= {"status": "interrupted", "task": record["task"] | task}
    path.write_text(json.dumps(record))
    return path.parent


def test_a_run_that_had_tools_from_beside_its_file_does_not_go_on_without_them(downloads, serve):
    (downloads / "task.toml").write_text('examples = "q.jsonl"')
    run = with_model(downloads, serve(lambda asked: "a"), epochs=0)
    path = interrupted(run, source=str((downloads / "q.jsonl").resolve()))
    with pytest.raises(ae.InputError, match=r"add --task .*downloads"):
        ae.resume(path)
    assert ae.resume(path, task=downloads).record.task.own_tools == ("look",)


@pytest.mark.slow
def test_a_ready_tasks_run_does_not_take_up_a_folder_of_that_name(serve):
    run = with_model("shop", serve(lambda asked: "a"), epochs=0)
    avatar("init", "shop", "--example", "shop")
    Path("shop/tools.py").write_text(CODE)
    ae.load_actor(ae.export(ae.resume(interrupted(run)), "bundle"))
    assert not Path("ran").exists()
