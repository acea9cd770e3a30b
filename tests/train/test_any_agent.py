"""Students in an environment, in a conversation, with native calls, and behind a user's own agent.

The teachers are scripted, and the student is tiny: it can learn a fixed way of acting, no more.
"""

import json
import shlex
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import httpx2
import pytest
import tiny
from conftest import avatar, avatar_json, numbered, numbered_folder, sql
from scripted import call

import avatar_engine as ae
from avatar_engine.core.policy import ADAPTER

pytestmark = pytest.mark.slow

LEARNS = {"distill": {"passes": 40, "batch_tokens": 20}, "rl": {"rounds": 0}}
ROOMY = {"student": {"dtype": "float32", "max_output_tokens": 40}}


def noisy(example, trajectory):
    """A reward that differs between any rollouts that do."""
    return len(str(trajectory.messages))


def taught(task, student, server, **settings):
    return tiny.evolve(task, student, model="openai:big", base_url=server.url, **settings)


class Bell:
    """Its user asks for a second ring."""

    def __init__(self, example):
        self.rings, self.turns = 0, iter(["Again."])

    def ring(self) -> str:
        """Ring the bell."""
        self.rings += 1
        return "ding"

    def reply(self, said):
        return next(self.turns, None)

    def score(self, trajectory):
        return self.rings == 2


def rings(asked):
    last = asked["messages"][-1]
    if last["role"] == "user":
        return call("ring") if asked.results else call("knock")
    return "Done." if last["content"] == "ding" else call("ring")


def bells():
    """They all ask the same, each in a room of its own."""
    rows = [ae.Example(str(n), "Ring.", meta={"room": n}) for n in range(11)]
    return ae.Task(train=rows[:3], val=rows[3:9], test=rows[9:], environment=Bell)


def test_a_student_learns_a_conversation_in_an_environment(small, serve, monkeypatch):
    seen, settings = tiny.watch_training(monkeypatch), LEARNS | {"rl": {"temperature": 9}}
    run = taught(bells(), small, serve(rings), max_steps=3, **settings, reward=noisy)
    distilled, reinforced = run.record.stages
    assert distilled.notes[0].startswith("Successes for 3 of 3") and reinforced.steps
    assert [written for _, written in seen[:4]] == ["ring()", "Done.", "ring()", "Done."]
    assert "ring(): Ring the bell." in seen[0][0] and "user\nAgain." in seen[2][0]
    assert not any("knock" in prompt for prompt, _ in seen)
    assert [*run.test.before.values(), *run.test.after.values()] == [0, 1]


def test_turns_that_came_with_the_query_are_read_but_not_learned(small, serve, monkeypatch):
    def continued(example):
        earlier = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hello."}]
        return replace(example, messages=[*earlier, {"role": "user", "content": example.query}])

    seen, task = tiny.watch_training(monkeypatch), numbered(2, 1)
    task = replace(task, train=[*map(continued, task.train)])
    server = serve(lambda asked: f"Answer: w{asked.text[-5:-1]}x")
    taught(task, small, server, rl={"rounds": 0})
    assert sorted(written for _, written in seen) == ["Answer: w1000x", "Answer: w1001x"]
    assert all(prompt.count("assistant\nHello.") == 1 for prompt, _ in seen)


def test_native_calls_are_learned_and_read_in_the_students_own_template(small, serve, monkeypatch):
    seen, native = tiny.watch_training(monkeypatch), {"tool_protocol": "native"}
    roles, student = {"student": ROOMY["student"] | native}, tiny.with_template(small)
    with pytest.raises(ae.InputError, match="has no form for tool calls"):
        taught(bells(), small, serve(rings), roles=roles)
    assert not Path("runs").exists()
    run = taught(bells(), student, serve(rings), max_steps=3, roles=roles, **LEARNS)
    assert seen[0][1] == '<tool_call>{"name": "ring", "arguments": {}}</tool_call>'
    assert 'Tool: {"type": "function"' in seen[0][0] and "tool\nding<|im_end|>" in seen[1][0]
    assert [*run.test.after.values()] == [1]


def complete(llm, *messages, **body):
    sent = [{"role": "user", "content": m} if isinstance(m, str) else m for m in messages]
    headers = {"Authorization": f"Bearer {llm.api_key}"}
    reply = httpx2.post(
        f"{llm.base_url}/chat/completions", json={"messages": sent, **body}, headers=headers
    )
    return reply.json()["choices"][0]["message"]


def porter(example, texts, llm):
    """It breaks on any first reply but a call."""
    tools = [{"type": "function", "function": {"name": "ring", "description": "Ring."}}]
    asked = [{"role": "system", "content": texts["system"]}, example.query]
    first = complete(llm, *asked, tools=tools)
    result = {"role": "tool", "tool_call_id": first["tool_calls"][0]["id"], "content": "ding"}
    return complete(llm, *asked, first, result, tools=tools)["content"]


@pytest.mark.parametrize("protocol", ["compact", "native"])
def test_the_student_becomes_the_model_of_a_users_own_agent(small, serve, protocol):
    rows = [ae.Example(str(n), f"Door {n}", answer="open") for n in range(11)]
    task = ae.Task(train=rows[:3], val=rows[3:9], test=rows[9:], metric="exact_match")
    server = serve(lambda asked: "open" if asked.results else call("ring"))
    student = tiny.with_template(small) if protocol == "native" else small
    own = {"agent": porter, "texts": {"system": "You are a porter."}, "roles": ROOMY}
    run = taught(task, student, server, **own, **LEARNS)
    assert run.record.settings["roles"]["student"]["tool_protocol"] == protocol
    assert (run.test.before["exact_match"], run.test.after["exact_match"]) == (0, 1)

    asked = len(server.requests)
    bundled = ae.load_actor(ae.export(run, "bundle"), agent=porter).ask("Door 77")
    assert (bundled.answer, [step.tool for step in bundled.steps]) == ("open", ["ring"])
    varied = {"reward": noisy, "progress": False}
    more = ae.rl(
        run, task=task, rl={"rounds": 1, "temperature": 9, "group": 3, "pool": 2}, **varied
    )
    assert more.record.stages[0].steps and len(server.requests) == asked


def test_replies_find_their_requests_in_whatever_order_an_agent_asks(small, serve, monkeypatch):
    seen, runs = tiny.watch_training(monkeypatch), []

    def both(example, texts, llm):
        runs.append(example)

        def ask(part):
            time.sleep(0.2 * ((part == "left") == len(runs) % 2))
            return complete(llm, {"role": "system", "content": texts["system"]}, part)["content"]

        with ThreadPoolExecutor(2) as pool:
            return " ".join(pool.map(ask, ["left", "right"]))

    rows = [ae.Example(str(n), f"Way {n}", answer="LEFT RIGHT") for n in range(2)]
    task, server = ae.Task(train=rows[:1], val=rows[1:]), serve(lambda asked: asked.query.upper())
    taught(task, small, server, agent=both, texts={"system": "Shout."}, rl={"rounds": 0})
    assert len(seen) == 2 and all(f"user\n{said.lower()}" in prompt for prompt, said in seen)


COMMAND = """
import json, os, sys, urllib.request
turns = [{"role": "system", "content": "Answer."}, {"role": "user", "content": sys.stdin.read()}]
request = urllib.request.Request(
    os.environ["OPENAI_BASE_URL"] + "/chat/completions",
    json.dumps({"messages": turns}).encode(),
    {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]},
)
print(json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"])
"""


def test_a_commands_run_is_distilled_from_its_stored_successes(small, serve):
    task, server = numbered_folder(3, 6), serve(lambda asked: "yes")
    (task / "tools.py").write_text("def metric(example, answer):\n    return answer == 'yes'\n")
    Path("agent.py").write_text(COMMAND)
    Path("c.toml").write_text(
        'roles.student = {dtype = "float32", max_output_tokens = 8}\n'
        "distill = {passes = 20, learning_rate = 0.01, batch_tokens = 20}"
    )
    own = ["--agent-command", shlex.join([sys.executable, "agent.py"]), "--epochs", 1]
    avatar(
        "optimize", task, *own, "--model", "openai:big", "--base-url", server.url, "--out", "run"
    )
    asked = len(server.requests)
    record = avatar_json("distill", "run", "--student", f"hf:{small}", "--config", "c.toml")
    assert (record["actor"], record["val"], len(server.requests)) == ("agent-command", 1, asked)
    assert sql("SELECT DISTINCT operation FROM trajectories WHERE parent_id > 0") == [("replay",)]
    assert json.loads(Path(record["folder"], "policy.json").read_text())[ADAPTER.name]


def test_an_agent_that_does_not_use_the_gateway_has_no_model_to_train(small):
    with pytest.raises(ae.InputError, match="behind the gateway"):
        tiny.evolve(numbered(), small, agent=lambda example, texts: "", texts={"system": "Hi."})
