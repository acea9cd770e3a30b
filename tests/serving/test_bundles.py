import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from conftest import avatar, avatar_json, numbered, numbered_folder, with_model
from scripted import Raw, call, error

import avatar_engine as ae

QUERY = "Who is the writer of Low Tide?"
TOOLS = '''
from pathlib import Path
from _words import spelled

def item(number: int) -> str:
    """Look up an item."""
    return spelled(number) + Path(__file__).with_name("suffix.txt").read_text()
'''
SUFFIX = ["--include", "items/suffix.txt"]


def using_item(asked):
    return f"Answer: {asked.results[0]}" if asked.results else call("item", number=asked.number)


def agent_run(serve, tools=TOOLS):
    folder = numbered_folder(3, 3)
    (folder / "tools.py").write_text(tools)
    (folder / "_words.py").write_text("def spelled(n):\n    return f'w{n}'\n")
    (folder / "suffix.txt").write_text("x")
    (folder / "private.txt").write_text("not named by the tools")
    return with_model(folder, server := serve(using_item), epochs=0), server


def names(folder="."):
    return sorted(path.name for path in Path(folder).iterdir())


def everything(folder):
    return b"".join(path.read_bytes() for path in Path(folder).rglob("*") if path.is_file())


@pytest.mark.slow
def test_a_bundle_answers_with_no_task_run_store_cache_or_hub(task, model, tmp_path):
    run = ae.optimize(task, epochs=0)
    signals = [{"recipe": {"tool": "match", "method": m}} for m in ("bm25", "vector")]
    (run.path / "policy.json").write_text(json.dumps({"program": signals}))
    expected = ae.load_actor(run).ask(QUERY).ids
    assert avatar_json("export", run.path, "bundle")["needs"] == []
    shutil.move("bundle", "moved")
    for folder in (task, "runs", "stores"):
        shutil.rmtree(folder)
    Path("no-cache").write_text("a file, so that nothing can be built here")
    bare = {"AVATAR_CACHE": "no-cache", "HF_HOME": "no-hub"}
    assert (
        tuple(json.loads(avatar("ask", "moved", QUERY, "--json", env=bare).stdout)["ids"])
        == expected
    )
    assert str(tmp_path).encode() not in everything("moved")
    assert {p.suffix for p in Path("moved").rglob("*.*")} == {
        ".json",
        ".npy",
        ".onnx",
        ".arrow",
        ".py",
    }


@pytest.mark.slow
def test_the_program_as_python_gives_the_same_ranking_and_can_be_edited(learned):
    def run():
        command = [sys.executable, "bundle/program.py", QUERY]
        return subprocess.check_output(command, text=True).split()

    source = (ae.export(learned, "bundle") / "program.py").read_text()
    assert all(rule.text in source for rule in learned.policy.playbook)
    assert run() == list(ae.load_actor(learned).ask(QUERY, k=5).ids)
    edit = "PROGRAM = [signal(1, 'type', type='town')]\ndef load"
    Path("bundle/program.py").write_text(source.replace("def load", edit))
    nodes = ae.load_task("starter").kb.nodes
    assert nodes[nodes.position(run()[0])].type == "town"


def test_text_in_the_program_stays_text(learned):
    shutil.copytree(learned.path, "run")
    nasty = 'x\nraise SystemExit("ran")\r\0"""\''
    policy = json.loads(Path("run/policy.json").read_text())
    policy["playbook"][0]["text"] = nasty
    when = {"test": "says", "value": nasty}
    policy["program"].append({"recipe": {"tool": "named"}, "when": when})
    Path("run/policy.json").write_text(json.dumps(policy))
    space = {"__name__": "program"}
    exec((ae.export("run", "bundle") / "program.py").read_text(), space)
    assert space["PROGRAM"][-1]["when"] == when


@pytest.mark.slow
def test_an_agents_bundle_has_what_its_tools_need_and_sends_the_same_requests(serve, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-test-123")
    run, server = agent_run(serve)
    avatar("ask", run.path, "What is item 7?")
    before = server.requests[-2:]
    assert "the actor model openai:actor" in avatar("export", run.path, "bundle", *SUFFIX).stdout
    for folder in ("items", "runs", "stores"):
        shutil.rmtree(folder)
    assert avatar("ask", "bundle", "What is item 7?").stdout.strip() == "w7x"
    assert server.requests[-2:] == before
    assert names("bundle/tools")[-3:] == ["_words.py", "suffix.txt", "tools.py"]
    assert Path("bundle/prompt.txt").read_text().strip() == before[0].system
    assert json.loads(Path("bundle/tools.json").read_text()) == before[0]["tools"]
    assert b"sk-test-123" not in everything("bundle")
    assert b"not named by the tools" not in everything("bundle")


def test_keys_pickles_and_hidden_files_stay_out(serve):
    run, _ = agent_run(serve, TOOLS + '_FILES = [".env", "model.pkl"]\n')
    for name in (".env", "model.pkl"):
        Path("items", name).write_text("left out")
    needs = avatar_json("export", run.path, "first", "--include", "items/private.txt", *SUFFIX)[
        "needs"
    ]
    assert [need.split(",")[0] for need in needs[:2]] == ["tools/.env", "tools/model.pkl"]
    assert names("first/tools") == [
        "_words.py",
        "private.txt",
        "suffix.txt",
        "tools.py",
    ]
    Path("items/_words.py").write_text(f"KEY = 'sk-{'a1' * 20}'")
    assert "_words.py seems to hold a key" in avatar("export", run.path, "second", status=2).stderr
    assert names() == ["first", "items", "runs", "stores"]


def test_tools_given_in_python_are_named_as_needed(serve):
    def item(number: int) -> str:
        """Look up an item."""
        return f"w{number}x"

    bundle = ae.export(with_model(numbered(3, 3, tools=[item]), serve(using_item), epochs=0), "b")
    assert "given in Python: item" in (bundle / "bundle.json").read_text()
    assert ae.load_actor(bundle, tools=[item]).ask("What is item 7?").answer == "w7x"


def test_a_bundle_that_cannot_be_used_says_why(learned):
    bundle = ae.export(learned, "bundle")
    assert "already exists" in avatar("export", learned.path, bundle, status=2).stderr
    assert "--from" in avatar("resume", bundle, status=2).stderr
    with pytest.raises(ae.InputError, match="no adapter to merge"):
        ae.export(learned, "other", merge=True)
    assert everything(ae.export(bundle, "again")).count(b"PROGRAM = ") == 1
    (bundle / "knowledge/edges.npy").unlink()
    with pytest.raises(ae.InputError, match="has lost knowledge/edges"):
        ae.load_actor(bundle)
    (bundle / "bundle.json").write_text('{"format": 99}')
    with pytest.raises(ae.InputError, match="newer avatar-engine"):
        ae.load_actor(bundle)


@pytest.fixture(scope="module")
def student(small, tmp_path_factory):
    """A run whose policy has an adapter, whatever the gate said of it."""
    folder = tmp_path_factory.mktemp("student")
    places = {"out": folder / "run", "store": folder / "store.duckdb"}
    run = tiny.evolve(tiny.people(folder / "people"), small, rl={"rounds": 0}, **places)
    policy = run.policy.but(adapter=run.record.stages[0].adapter)
    (run.path / "policy.json").write_text(policy.to_json())
    return run


@pytest.mark.slow
@pytest.mark.xdist_group("student")
def test_a_students_bundle_has_its_adapter_and_merged_weights(student, caplog):
    def replies(run):
        queries = [f"{name} likes which colour" for name in tiny.NAMES[:4]]
        return [
            (t.reply, [s.arguments for s in t.steps]) for t in ae.load_actor(run).ask_many(queries)
        ]

    assert replies(ae.export(student, "adapted")) == replies(student)
    merged = ae.export(student, "merged", merge=True)
    shutil.move(merged, "moved")
    assert replies("moved") == replies(student)
    assert json.loads(Path("moved/bundle.json").read_text())["needs"] == []
    assert "used as it is" not in caplog.text


class Vllm:
    """vLLM's documented routes for adapters. `effect` is what one does to the logprobs."""

    def __init__(self, effect):
        self.effect, self.loaded = effect, {}

    def __call__(self, asked):
        if asked.path == "/v1/load_lora_adapter":
            if (name := asked["lora_name"]) in self.loaded:
                return error(400, f"The lora adapter '{name}' has already been loaded.")
            self.loaded[name] = asked["lora_path"]
            return Raw(200, f"Success: LoRA adapter '{name}' added successfully.")
        adapted = asked["model"].startswith("avatar-")
        if adapted and asked["model"] not in self.loaded:
            return error(404, f"The model `{asked['model']}` does not exist.")
        if asked.get("logprobs"):
            top = [{"token": "a", "logprob": -1 - n - self.effect * adapted} for n in range(5)]
            return Raw(200, {"choices": [{"logprobs": {"content": [{"top_logprobs": top}]}}]})
        return asked["structured_outputs"]["choice"][0]


@pytest.mark.slow
@pytest.mark.xdist_group("student")
def test_an_adapter_is_loaded_on_a_vllm_server_and_must_take_effect(student, small, serve, serving):
    bundle, vllm = ae.export(student, "bundle"), Vllm(effect=0.3)
    model = {"model": f"openai:{small}", "base_url": (server := serve(vllm)).url}
    front = serving(bundle, "--model", model["model"], "--base-url", server.url)
    [(name, path)] = vllm.loaded.items()
    assert Path(path, "adapter_config.json").is_file()
    assert front.post("ask", query="Badan likes which colour")["tool_calls"] > 0
    assert server.requests[-1]["model"] == name
    vllm.loaded.clear()  # as after a restart
    front.post("ask", query="Badan likes which colour")
    assert vllm.loaded == {name: path}
    ae.load_actor(bundle, **model)  # it is there already

    vllm.loaded.clear()
    elsewhere = {"actor": {"adapter_path": "/models/mine"}}
    ae.load_actor(bundle, model="openai:renamed", base_url=server.url, roles=elsewhere)
    assert vllm.loaded == {name: "/models/mine"}

    options = ["--port", 0, "--model", model["model"], "--base-url"]
    assert "has no effect" in avatar("serve", bundle, *options, serve(Vllm(0)).url, status=2).stderr
    closed = serve(lambda asked: error(404, "Not Found")).url
    assert "VLLM_ALLOW_RUNTIME_LORA" in avatar("serve", bundle, *options, closed, status=1).stderr
