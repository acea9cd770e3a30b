"""Real servers on loopback, with SmolLM2-135M. It is too weak to gain anything."""

import os
import re
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import httpx2
import pytest
import tiny
import transformers
from conftest import SMOL, avatar, avatar_json, downloaded, missing, sql, write_jsonl
from scripted import call

import avatar_engine as ae
from avatar_engine.models.chat import Request
from avatar_engine.models.endpoint import Endpoint
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.models.streaming import AnswerStream, Listener, listening

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("servers")]


def program(name):
    return shutil.which(name) or missing(f"{name} is not on the PATH; see .ci/run")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def running(command, url, env=None):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=env, **quiet) as process:
        try:
            for _ in range(600):
                assert process.poll() is None, f"{command[0]} ended"
                try:
                    httpx2.get(f"{url}/models").raise_for_status()
                    break
                except httpx2.HTTPError:
                    time.sleep(0.1)
            yield url
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """Its address, the GGUF file that it made, and the command's environment."""
    binary, home, port = program("ollama"), tmp_path_factory.mktemp("ollama"), free_port()
    folder = shutil.copytree(downloaded(SMOL), home / "smol")
    (folder / "Modelfile").write_text("FROM ./\nPARAMETER num_thread 1\n")
    env = {"HOME": str(home), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    env |= {"PATH": os.environ["PATH"], "OLLAMA_CONTEXT_LENGTH": "2048"}
    with running([binary, "serve"], f"http://127.0.0.1:{port}/v1", env) as url:
        run = {"cwd": folder, "env": env, "check": True, "capture_output": True, "text": True}
        subprocess.run([binary, "create", "smol", "-q", "q8_0"], **run)
        shown = subprocess.run([binary, "show", "smol", "--modelfile"], **run).stdout
        yield url, re.search("^FROM (.*)", shown, re.M)[1], env


@pytest.fixture(scope="module", params=["ollama", "llama.cpp"])
def url(request, ollama):
    if request.param == "ollama":
        yield ollama[0]
        return
    port = free_port()
    command = [program("llama-server"), "-m", ollama[1], "--jinja", "--ctx-size", "2048"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--parallel", "1", "--threads", "1"]
    with running(command, f"http://127.0.0.1:{port}/v1") as address:
        yield address


def test_doctor_optimize_and_ask(url):
    model = ["--model", "openai:smol", "--base-url", url]
    found = {check["name"]: check["status"] for check in avatar_json("doctor", *model)["checks"]}
    assert (found["output cap"], found["window"]) == ("ok", "warning")

    for split, start in (("train", 1), ("val", 3), ("test", 5)):
        rows = ({"query": f"What is {n}17 + 9?", "answer": f"{n}26"} for n in (start, start + 1))
        write_jsonl(Path("sums", f"{split}.jsonl"), rows)
    Path("sums/tools.py").write_text(
        'def add(a: int, b: int) -> int:\n    "Add."\n    return a + b\n'
    )
    Path("c.toml").write_text(
        "max_steps = 1\ndemos = 0\nroles.actor.max_output_tokens = 12\n"
        "roles.comparator = {max_output_tokens = 24, json_schema = true}"
    )
    options = ["--comparator-model", "openai:smol", "--config", "c.toml", "--epochs", 1]
    record = avatar_json("optimize", "sums", *model, *options, "--out", "run")
    assert (record["status"], record["test"]["unscored"]) == ("finished", 0)
    assert record["spent"]["comparator"]["tokens"] > 300
    assert sql("SELECT min(tokens) > 50, count(score) = count(*) FROM trajectories") == [
        (True, True)
    ]
    assert avatar("ask", "run", "What is 2 + 2?").stdout.strip()


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_a_conversation_whole_and_streamed(url, api):
    endpoint = Endpoint(model="openai:smol", base_url=url, api=api, max_output_tokens=16)
    model, pieces = ModelRegistry({"actor": endpoint})["actor"], []
    turns = [
        {"role": "system", "content": "You are a teacher."},
        {"role": "user", "content": "Hello."},
        {"role": "assistant", **call("greet")},
        {"role": "tool", "tool_call_id": "x", "content": "Done."},
        {"role": "assistant", "content": "Hello. What would you like?"},
        {"role": "user", "content": "Explain in detail how rain forms, step by step."},
    ]
    whole = model(request := Request(turns, answer_prefix=""))
    with listening(Listener(model, stream := AnswerStream(pieces.append), ())):
        streamed = model(request)
    stream.finish(streamed.text)
    assert ("".join(pieces), len(pieces) > 5) == (streamed.text, True)
    for reply in (whole, streamed):
        assert (reply.cut, reply.output_tokens, reply.prompt_tokens > 30) == (True, 16, True)


def test_ollama_gives_a_students_own_answers(ollama, small, monkeypatch, caplog):
    """Ollama's own converter would split " #" and "'s" into other tokens."""
    for name in ("HOME", "OLLAMA_HOST"):
        monkeypatch.setenv(name, ollama[2][name])
    rows = [
        {"query": f"Is locker #{n} {name}'s (or {name}'s)?", "answer": "yes"}
        for n, name in enumerate(tiny.NAMES)
    ]
    for split, own in (("train", rows[:18]), ("val", rows[18:22]), ("test", rows[22:])):
        write_jsonl(Path("lockers", f"{split}.jsonl"), own)
    run = tiny.evolve("lockers", small, distill={"passes": 20}, rl={"rounds": 0})

    for name, problem in (("smol", "already has smol"), ("--help", "cannot be a model's name")):
        with pytest.raises(ae.InputError, match=problem):
            ae.export_to_ollama(run, "bundle", name)
    found = avatar_json("export", run.path, "bundle", "--ollama", "lockers")["ollama"]
    assert (found["checked"], found["differences"], found["base_url"]) == (4, [], ollama[0])

    served = ae.load_actor("bundle", model=found["model"], base_url=found["base_url"])
    assert served.ask(rows[-1]["query"]).answer == "yes"
    turns = [{"role": "user", "content": 'Is "A-1" #2?'}, {"role": "assistant", "content": "No."}]
    request = Request([*turns, {"role": "user", "content": rows[-1]["query"]}])
    here, there = (
        actor.actor.context.models["actor"](request) for actor in (ae.load_actor("bundle"), served)
    )
    assert there.prompt_tokens == here.prompt_tokens
    assert "used as it is" not in caplog.text


def test_ollama_reads_native_calls_as_the_students_template_writes_them(ollama, small, monkeypatch):
    """But for the spaces in JSON, which Ollama leaves out."""
    from avatar_engine.models import ollama as exporting
    from avatar_engine.models.local.template import Template

    for name in ("HOME", "OLLAMA_HOST"):
        monkeypatch.setenv(name, ollama[2][name])
    student = tiny.with_template(small)
    exporting.prepare(student, Endpoint(model="hf:student", tool_protocol="native"))
    exporting.create("native", student)
    template = Template(transformers.AutoTokenizer.from_pretrained(student))
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    functions = ({"name": name, "description": "Do.", "parameters": schema} for name in "ab")
    tools = [{"type": "function", "function": function} for function in functions]
    made = [{"id": n, "function": {"name": n, "arguments": '{"n": 1}'}} for n in "ab"]
    turns = [
        {"role": "user", "content": "One?"},
        {"role": "assistant", "content": "Both.", "tool_calls": made},
        {"role": "tool", "tool_call_id": "a", "content": "x"},
        {"role": "tool", "tool_call_id": "b", "content": "y"},
        {"role": "assistant", "content": "Yes."},
        {"role": "user", "content": "Two?"},
        {"role": "assistant", "content": "", "tool_calls": made[:1]},
        {"role": "tool", "tool_call_id": "a", "content": "z"},
    ]
    system = {"role": "system", "content": "Help."}
    for messages, offered in (([system, *turns], tools), (turns[:6], tools), (turns[:1], [])):
        body = {"model": "native", "messages": messages, "tools": offered}
        reply = httpx2.post(
            f"{ollama[0]}/chat/completions", json=body | {"_debug_render_only": True}, timeout=60
        )
        read = reply.json()["_debug_info"]["rendered_template"]
        assert read.replace(" ", "") == template.rendered(messages, offered).replace(" ", "")
