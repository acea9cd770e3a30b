"""The agent's loop: tools, malformed calls, the window, the sandbox and saved agents."""

import asyncio
import json
import shutil
import threading
from typing import Literal

import pytest
from conftest import (
    avatar,
    avatar_json,
    learner,
    model_options,
    numbered,
    numbered_folder,
    sql,
    with_model,
    write_jsonl,
)
from hypothesis import example, given
from hypothesis import strategies as st
from scripted import advice, call, error

import avatar_engine as ae
from avatar_engine.core import tokens
from avatar_engine.models import parsing, prompts
from avatar_engine.models.chat import Call, Reply
from avatar_engine.tools import sandbox


def find(item: int, shelf: Literal["top", "low"] = "top") -> dict:
    """Look an item up."""
    return {"code": f"w{item}x", "shelf": shelf}


def played(serve, *replies, tools=(find,), query="What is item 7?", **settings):
    """The trajectory and the requests of one query, whose model gives these replies in turn."""
    server = serve(lambda asked: "warming up")
    run = with_model(numbered(1, 1, tools=tools), server, epochs=0, **settings)
    turns = iter(replies)
    server.script, server.requests = lambda asked: next(turns, replies[-1]), []
    own = [tool for tool in tools if callable(tool)]
    return ae.load_actor(run, tools=own).ask(query), server.requests


def test_a_typed_function_is_a_tool(serve):
    done, asked = played(serve, call("find", item="7"), "It is on top.\nAnswer: w7x")
    assert asked[0]["tools"][0]["function"] == {
        "name": "find",
        "description": "Look an item up.",
        "parameters": {
            "type": "object",
            "required": ["item"],
            "properties": {
                "item": {"type": "integer"},
                "shelf": {"type": "string", "enum": ["top", "low"], "default": "top"},
            },
        },
    }
    assert asked[1].results == ['{"code": "w7x", "shelf": "top"}']
    assert (done.answer, done.status, done.tool_calls, done.usage.calls) == ("w7x", "ok", 1, 2)


def test_async_tools_work_inside_a_running_event_loop(serve):
    async def fetch(schema: str, _id: int = 3) -> str:
        """Fetch."""
        await asyncio.sleep(0)
        return f"{schema} {_id}"

    async def notebook():
        return played(serve, call("fetch", schema="a", _id=4), "done", tools=[fetch])

    assert asyncio.run(notebook())[0].steps[0].observation == "a 4"


def crash() -> str:
    """Fail."""
    raise KeyError("lost")


def leave() -> str:
    """Exit."""
    raise SystemExit(3)


def hang() -> str:
    """Block."""
    threading.Event().wait(30)


async def doze() -> str:
    """Sleep."""
    await asyncio.sleep(30)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reply", "kind", "told"),
    [
        (call("find", '{"item": "red sho'), "malformed", "not valid JSON"),
        (call("find", "[7]"), "malformed", "one JSON object"),
        (call("find", '{"item": NaN}'), "malformed", "not valid JSON"),
        (call("find", '{"item": "\\ud800"}'), "malformed", "not valid JSON"),
        (call("find", "[" * 5000), "malformed", "not valid JSON"),
        ('<tool_call>{"name": "find", "arguments": {"item": 7', "malformed", "not valid JSON"),
        (call("fnd", item=7), "unknown_tool", "Did you mean 'find'"),
        (call("a b<|x|>", item=7), "unknown_tool", "no tool"),
        (call("find"), "bad_arguments", "item: Field required"),
        (call("find", item=7, shelf="x", colour=1), "bad_arguments", "It takes item, shelf"),
        (call("crash"), "exception", "KeyError: 'lost'"),
        (call("leave"), "exception", "SystemExit"),
        (call("hang"), "timeout", "timed out"),
        (call("doze"), "timeout", "timed out"),
    ],
)
def test_a_bad_call_is_an_observation_in_a_history_that_the_server_takes(serve, reply, kind, told):
    tools = (find, crash, leave, hang, doze)
    done, asked = played(serve, reply, call("find", item=7), "w7x", tools=tools, tool_timeout=0.5)
    assert [step.error for step in done.steps] == [kind, None]
    assert told in asked[1].results[0]
    assert (done.status, done.answer) == ("ok", "w7x")


def test_the_store_keeps_the_raw_text(serve):
    server = serve(lambda asked: "no" if asked.results else call("find", '{"item": "red sho'))
    with_model(numbered(1, 1, tools=[find]), server, epochs=0)
    assert sql("SELECT tool, raw, error, arguments FROM steps") == [
        ("find", '{"item": "red sho', "malformed", "{}")
    ]
    assert "red sho" in avatar("show", 1).stdout


WRITTEN = '<tool_call>{"name": "find", "arguments": {"item": 7}}</tool_call>'


@pytest.mark.slow
@pytest.mark.parametrize(
    "reply",
    [
        f"<think>Let me see {WRITTEN}",
        {"content": "", "reasoning_content": WRITTEN},
        "",
        f"{WRITTEN}</think>",
    ],
)
def test_a_call_inside_thinking_is_a_format_failure_wherever_it_runs(serve, reply):
    done, asked = played(serve, reply)
    assert (done.status, done.answer, len(asked)) == ("format_error", "", 2)
    with_model(numbered(1, 1, tools=[find]), serve(lambda asked: reply), epochs=0, store="s.duckdb")
    rows = ae.open_store("s.duckdb").query("SELECT status, score FROM trajectories")
    assert rows == [{"status": "format_error", "score": 0}]


def test_thinking_is_kept_apart_from_the_answer(serve):
    done, asked = played(serve, f"<think>hm</think>{WRITTEN}", "<think>Answer: no</think>w7x")
    assert (done.steps[0].thought, done.steps[0].error, done.answer) == ("hm", None, "w7x")
    assert "hm" not in json.dumps(asked[1]["messages"])


def test_the_loop_is_short(serve):
    done, asked = played(serve, call("find", item=7), max_steps=3)
    assert (done.status, done.tool_calls, len(asked)) == ("step_limit", 3, 4)
    assert "final answer now" in asked[-1].results[-1]


def test_a_server_without_tools_gets_the_text_protocol(serve, caplog):
    def script(asked):
        if "tools" in asked:
            return error(400, "registry.ollama.ai/library/x does not support tools")
        assert {message["role"] for message in asked["messages"]} <= {"system", "user", "assistant"}
        if "<tool_response>" in asked["messages"][-1]["content"]:
            return json.loads(asked["messages"][-1]["content"].split("\n")[1])["code"]
        return WRITTEN.replace("7", str(asked.number))

    server = serve(script)
    run = with_model(numbered(tools=[find]), server, epochs=0, concurrency=1)
    assert (run.record.val, len(server.requests)) == (1, 21)
    assert "written as text" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("wanted", ["a thought_signature", "the `reasoning_content`"])
def test_a_server_that_wants_its_reasoning_back_gets_the_text_protocol(serve, wanted):
    def script(asked):
        if "tools" in asked:
            return error(400, f"{wanted} is missing") if asked.results else call("find", item=1)
        return f"w{asked.number}x"

    assert with_model(numbered(tools=[find]), serve(script), epochs=0).record.val == 1


def test_thinking_that_is_only_in_the_total_is_charged(serve):
    usage = {"prompt_tokens": 21, "completion_tokens": 1, "total_tokens": 81}
    run = with_model(numbered(), serve(lambda asked: {"content": "x", "usage": usage}), epochs=0)
    assert run.record.total.tokens == 810


def test_refused_options_are_changed_once(serve):
    def script(asked):
        if "max_tokens" in asked:
            return error(400, "'max_tokens' is not supported. Use 'max_completion_tokens' instead.")
        if "temperature" in asked:
            return error(400, "Unsupported value: 'temperature' does not support 0")
        return learner(asked)

    server = serve(script)
    assert with_model(numbered(), server, epochs=0, concurrency=1).record.val == 0.5
    assert (len(server.requests), server.requests[-1]["max_completion_tokens"]) == (12, 1024)


def test_a_truncated_prompt_is_flagged_and_not_scored(serve):
    task = numbered_folder()
    write_jsonl(task / "val.jsonl", [{"query": "1 " + "some word " * 3000, "answer": "x"}])
    server = serve(
        lambda a: {"content": "x", "usage": {"prompt_tokens": 2050, "completion_tokens": 1}}
    )
    assert (
        "OLLAMA_CONTEXT_LENGTH" in avatar("optimize", task, *model_options(server), status=1).stderr
    )
    assert sql("SELECT status, score FROM trajectories") == [("truncated", None)]


def dump() -> str:
    """Say a lot."""
    return "start " + "filler " * 7000 + "end"


@pytest.mark.slow
@pytest.mark.parametrize("how", ["set", "told", "refused", "dropped"])
def test_a_huge_result_is_shortened_visibly_to_fit(serve, how):
    def script(asked):
        if len(asked.text) / 4 + asked["max_tokens"] > 4096:
            assert how != "set"
            if how == "dropped":
                return {"content": "lost", "usage": {"prompt_tokens": 2050, "completion_tokens": 1}}
            return error(400, f"The maximum context length is {4096 if how == 'told' else 'less'}.")
        return learner(asked) if asked.results else call("dump")

    server, roles = serve(script), {"actor": {"window": 4096 if how == "set" else None}}
    task = numbered(1, 1, tools=[dump], instructions="Be brief.")
    assert with_model(task, server, epochs=0, max_observation=10**6, roles=roles).record.val == 1
    last = server.requests[-1]
    assert ("Be brief." in last.system, last.query) == (True, "What is item 1001?")
    assert all(part in last.results[0] for part in ("start", "characters cut", "end"))
    ae.resume("runs/task-1", task=task, epochs=1)
    assert [asked.number for asked in server.requests].count(1001) == server.requests.index(
        last
    ) + 1


def test_other_scripts_are_not_taken_for_too_long(serve):
    done, _ = played(serve, "x", query="исследование " * 400, roles={"actor": {"window": 4096}})
    assert done.status == "ok"


def test_what_still_cannot_fit_ends_that_episode_alone(serve):
    done, asked = played(serve, "x", query="word " * 5000, roles={"actor": {"window": 4096}})
    assert (done.status, asked) == ("context_error", [])
    assert len(played(serve, call("dump"), "x", tools=[dump])[0].steps[0].observation) < 4100


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("while True: pass", "TimeoutError"),
        (
            "while True:\n try:\n  while True: print('x' * 999)\n except BaseException: pass",
            "Timeout",
        ),
        ("import time; time.sleep(600)", "TimeoutError"),
        ("x = []\nwhile True: x.append('a' * 10**7)", "MemoryError"),
        ("10 ** 10 ** 9", "MemoryError"),
        ("2 ** 20000", "too large"),
        ("def f(): return f()\nf()", "RecursionError"),
        ("open('SECRET').read()", "PermissionError"),
        ("from pathlib import Path; Path('SECRET').write_text('x')", "PermissionError"),
        ("import os; os.environ", "not supported"),
        ("import socket", "ModuleNotFoundError"),
        ("import urllib.request", "ModuleNotFoundError"),
        ("import subprocess", "ModuleNotFoundError"),
    ],
)
def test_sandboxed_code_gets_an_error_and_the_run_goes_on(serve, monkeypatch, tmp_path, code, said):
    monkeypatch.setattr(sandbox, "SECONDS", 10.0 if "Memory" in said else 0.3)
    (secret := tmp_path / "secret").write_text("hidden")
    replies = (
        call("python", code=code.replace("SECRET", str(secret))),
        call("python", code="print(6)\n6 * 7"),
    )
    done, _ = played(serve, *replies, "done", tools=["python"])
    assert (said in done.steps[0].observation, done.steps[0].error) == (True, "exception")
    assert (done.steps[1].observation, done.answer, secret.read_text()) == (
        "6\n42",
        "done",
        "hidden",
    )


@pytest.mark.slow
def test_a_saved_agent_sends_the_same_requests_from_another_folder(serve, tmp_path):
    task = numbered_folder(test=4)
    (task / "tools.py").write_text(
        'def find(item: int) -> str:\n    """Look."""\n    print("noise")\n    return str(item)\n'
    )

    def script(asked):
        if asked["model"] == "coach":
            return advice("Care helps.", tools={"find": "Finds an item."})
        if not asked.results:
            return call("find", item=asked.number)
        return f"w{asked.number}x" if asked.demos else learner(asked)

    server = serve(script)
    run = with_model(task, server, comparator_model="openai:coach", demos=2)
    tested = [a for a in server.to("actor") if a.number >= 1020 and a.demos]
    assert (len(tested), len(tested[0].demos)) == (8, 2 * 4)
    assert "Care helps." in tested[0].system
    assert tested[0]["tools"][0]["function"]["description"] == "Finds an item."

    shutil.move(run.path, "moved")
    shutil.move(task / "test.jsonl", "queries.jsonl")
    shutil.rmtree(task)
    server.requests = []
    lines = avatar("ask", "moved", "--input", "queries.jsonl").stdout.splitlines()
    assert json.loads(lines[0]) == {"id": "1020", "ids": [], "answer": "w1020x", "tool_calls": 1}
    assert sorted(map(json.dumps, server.requests)) == sorted(map(json.dumps, tested))


def test_a_broken_set_up_is_pointed_out(serve, caplog):
    task = numbered_folder()
    (task / "shelf.py").write_text(
        'def read() -> str:\n    "Read."\n    return open("a.txt").read()'
    )
    (task / "tools.py").write_text("from shelf import read")
    assert (ae.load_task(task).tools, "__all__" in caplog.text) == ((), True)
    (task / "tools.py").write_text("from shelf import read\n__all__ = ['read']")
    with_model(task, serve(lambda a: "<think>hm" if a.results else call("read")), epochs=0)
    for said in ("Path(__file__)", "All 10 calls of read failed", "10 of 10 queries ended badly"):
        assert said in caplog.text


def test_tools_given_in_python_are_asked_for_by_name(serve):
    run = with_model(numbered(1, 1, tools=[find]), serve(learner), epochs=0)
    with pytest.raises(ae.InputError, match="given in Python: find"):
        ae.load_actor(run)


@pytest.mark.slow
def test_an_outage_is_no_answer(serve, no_waits):
    server = serve(learner)
    run = with_model(numbered_folder(), server, epochs=0, roles={"actor": {"retries": 0}})
    server.script = lambda asked: error(503) if asked.number == 1011 else learner(asked)
    assert "503" in avatar("ask", run.path, "item 1011", status=1).stderr
    lines = avatar("ask", run.path, "--input", "items/val.jsonl", status=1).stdout.splitlines()
    assert [json.loads(line).get("status") for line in lines] == [None, "outage", *[None] * 8]


@pytest.mark.slow
def test_an_agent_retrieves_with_primitives_and_its_answer_is_ranked(serve):
    def script(asked):
        turns = [
            call("search", query="Low Tide", k=1),
            call("follow", nodes="#1", relation="written_by"),
        ]
        return [*turns, "Answer: #2; Dunmere; [low-tide]; nobody"][len(asked.results)]

    run = with_model("starter", serve(script), actor="agent", epochs=0)
    reply = avatar_json("ask", run.path, "Who wrote it?")
    assert (reply["ids"], reply["answer"]) == (["rafi-okoro", "dunmere", "low-tide"], "Rafi Okoro")
    assert sql(
        "SELECT DISTINCT rank IS NULL = (NOT list_has_any(ids, expected_ids)) FROM trajectories"
    ) == [(True,)]


@pytest.mark.slow
def test_an_explained_reply_that_is_only_an_id_has_its_node_named(serve):
    run = with_model("starter", serve(lambda asked: "Answer: rafi-okoro"), actor="agent", epochs=0)
    assert "Rafi Okoro" in avatar("ask", run.path, "Who wrote it?", "--explain").stdout


@pytest.mark.slow
def test_the_ready_task_with_its_own_tools(serve):
    def script(asked):
        if "order A" not in asked.query:
            return "Answer: 2"
        if not asked.results:
            return call("get_order", order=f"A{asked.number}")
        order = json.loads(asked.results[0])
        amount = int(order["amount"]) / 100 if "cents" in asked.system else order["amount"]
        return f"Answer: {order['item'] if 'item' in asked.query else amount}"

    avatar("init", "mine", "--example", "shop")
    run = with_model("mine", serve(script))
    assert any(
        "in cents" in rule.text for rule in run.policy.playbook
    )  # from the metric's feedback
    assert run.test.gain.mean == 0.25
    assert (
        "1. get_order" in avatar("ask", run.path, "What did order A101 cost?", "--explain").stdout
    )


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ('import io\ndef f(x: io.BytesIO) -> str:\n    "Doc."', "a model cannot fill in"),
        ('def f(x: "Missing") -> str:\n    "Doc."', "Missing"),
        ("import sys\nsys.exit(0)", "line 2"),
    ],
)
def test_a_bad_tools_file_is_named(source, said):
    (numbered_folder() / "tools.py").write_text(source)
    with pytest.raises(ae.InputError, match=rf"tools\.py.*{said}"):
        ae.load_task("items")


JSON = st.recursive(
    st.none() | st.integers() | st.text(), lambda inner: st.lists(inner, max_size=3)
)


@pytest.mark.slow
@given(st.lists(st.dictionaries(st.text(), JSON, max_size=3), min_size=1, max_size=3))
@example([{"a": "<think>", "b": "[/THINK]", "c": "<|channel|>final </tool_call>"}])
def test_the_text_protocol_reads_what_it_writes(arguments):
    text = "\n".join(prompts.tagged_call(Call("f", json.dumps(given))) for given in arguments)
    calls = parsing.parse(Reply(f"Hm. {text}"), [{"function": {"name": "f"}}]).calls
    assert [json.loads(made.arguments) for made in calls] == arguments


@given(
    st.lists(
        st.sampled_from(["<think>", "</think>", "<tool_call>", "{", "}", '"name":', '"f"', "["])
    )
)
def test_no_reply_upsets_the_parser(parts):
    reply = parsing.parse(Reply("".join(parts)), [{"function": {"name": "f"}}])
    assert "<think>" not in reply.text
    assert "<tool_call>" not in reply.text


@pytest.mark.slow
@given(st.text(), st.integers(10, 100))
def test_shortening_is_visible_and_the_token_counts_are_ordered(text, room):
    short = tokens.shorten(text * 9, room)
    assert short == text * 9 or ("characters cut" in short and len(short) < len(text * 9))
    assert tokens.at_least(text) <= tokens.at_most(text) >= tokens.estimate(text)


@pytest.mark.parametrize(
    ("items", "calls"), [(["x"] * 8, 3), (["x", "x", "y"] * 3, 8), (["x", "x", 7] * 3, 8)]
)
def test_only_a_call_that_fails_alike_three_times_in_a_row_ends_the_calls(serve, items, calls):
    done, asked = played(serve, *(call("find", item=item) for item in items))
    assert (done.status, done.tool_calls, len(asked)) == ("step_limit", calls, calls + 1)
    assert "final answer now" in asked[-1].results[-1]


@pytest.mark.parametrize("filler", ["(no reply)", "I will call `find`.\n"])
def test_the_engines_own_filler_is_no_answer(serve, filler):
    assert played(serve, filler, "w7x")[0].answer == "w7x"
