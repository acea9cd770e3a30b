import asyncio
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import duckdb
import mcp
import openai
import pytest
from conftest import (
    AVATAR,
    avatar,
    avatar_json,
    hear_ctrl_c,
    learner,
    numbered_folder,
    quick,
    sql,
    with_model,
)
from scripted import advice, error

import avatar_engine as ae
from avatar_engine.data.feedback import with_feedback

QUERY = "Who is the writer of Low Tide?"
OTHER = [os.environ.get("AVATAR_SERVING_PYTHON", sys.executable), "-I", "-m", "avatar_engine"]
"""In CI, an environment that has only the extra `mcp`."""
BARE = {"AVATAR_CACHE": "empty-cache", "HF_HOME": "empty-hub"}


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.slow
def test_the_openai_client_works_against_a_bundle(learned, serving):
    expected = ae.load_actor(learned).ask(QUERY, k=5)
    env = BARE | {"AVATAR_API_KEY": "key-0123456789"}
    server = serving(ae.export(learned, "bundle"), env=env, command=OTHER)
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="key-0123456789", max_retries=0)
    assert [model.id for model in client.models.list()] == [client.models.retrieve("starter").id]
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": QUERY}]
    whole = client.chat.completions.create(model="starter", messages=messages, temperature=0)
    said = whole.choices[0].message.content
    assert said.startswith(f"1. {expected.answer} [{expected.ids[0]}]\n2. ")
    assert tuple(whole.ids) == expected.ids

    parts = [{"role": "user", "content": [{"type": "text", "text": QUERY}]}]
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(model="any", messages=parts, **options)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == said
    assert (chunks[-1].choices[0].finish_reason, last.usage.total_tokens) == ("stop", 0)
    with client.chat.completions.stream(model="starter", messages=messages) as stream:
        assert stream.get_final_completion().choices[0].message.content == said

    with pytest.raises(openai.BadRequestError, match="query is empty"):
        client.chat.completions.create(model="m", messages=[{"role": "user", "content": " "}])
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    assert server.http.get("/health").json()["status"] == "ok"
    server.stop()
    assert sql("SELECT example_id FROM trajectories ORDER BY asked_at")[0] == (whole.id,)
    assert sql("SELECT job, status, parent_id FROM runs") == [
        ("serve", "finished", learned.record.id)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_the_mcp_client_works_against_a_bundle(learned, serving, transport):
    bundle = ae.export(learned, "bundle")
    if transport == "http":
        target = (server := serving(bundle, "--mcp", env=BARE, command=OTHER)).url + "/mcp"
    else:
        arguments = [*OTHER[1:], "serve", str(bundle), "--mcp"]
        target = mcp.StdioServerParameters(command=OTHER[0], args=arguments, env=BARE)
        target = mcp.stdio_client(target, errlog=sys.__stderr__)

    async def talk():
        async with mcp.Client(target) as client:
            assert [tool.name for tool in (await client.list_tools()).tools] == ["ask", "feedback"]
            reply = (await client.call_tool("ask", {"query": QUERY, "k": 2})).structured_content
            await client.call_tool("feedback", {"id": reply["id"], "score": 1})
            return reply, await client.call_tool("ask", {"query": " "})

    reply, refused = asyncio.run(talk())
    assert tuple(reply["ids"]) == ae.load_actor(learned).ask(QUERY, k=2).ids
    assert refused.is_error
    assert "query is empty" in refused.content[0].text
    if transport == "http":
        server.stop()
    assert sql("SELECT query, score FROM trajectories") == [(QUERY, 1)]


@pytest.mark.slow
def test_the_native_route_explains_and_bad_requests_are_refused(learned, serving):
    server, actor = serving(learned.path, "--max-bytes", 2000), ae.load_actor(learned)
    reply = server.post("ask", query=QUERY, k=30, explain=True)
    assert tuple(reply["ids"]) == actor.ask(QUERY, k=30).ids
    for result in reply["results"][:2]:
        parts = actor.explain(QUERY, result["id"])
        assert result["why"] == [{"rule": s.thought, "score": s.contribution} for s in parts]

    def refusal(route, status, **body):
        return server.post(route, status, **body)["error"]["message"]

    assert "body.k" in refusal("ask", 400, query=QUERY, k=0)
    assert "2,000 bytes" in refusal("ask", 413, query="x" * 2000)
    assert server.http.post("/v1/ask", content=iter([b" " * 1500] * 2)).status_code == 413
    assert "from the user" in refusal("chat/completions", 400, messages=[])
    assert "no reply has this id" in refusal("feedback", 404, id="req-0", score=1)
    assert "give a score" in refusal("feedback", 400, id=reply["id"])
    assert "not a node's id" in refusal("feedback", 400, id=reply["id"], answer_ids=["nobody"])
    as_json = {"Content-Type": "application/json"}
    for body in (b"{", b"[" * 1900, b"\xff", b'{"\\ud800": 1}'):
        assert server.http.post("/v1/ask", content=body, headers=as_json).status_code == 400
    odd = b'{"query": "\\ud800 \\u0000 \'); DROP TABLE _runs; --"}'
    assert server.http.post("/v1/ask", content=odd, headers=as_json).status_code == 200
    for header in ({"Host": "rebound.example"}, {"Origin": "https://page.example"}):
        assert server.http.get("/v1/models", headers=header).status_code == 403
    assert "/v1/feedback" in server.http.get("/openapi.json").json()["paths"]
    assert (
        'avatar_requests_total{route="/v1/ask",status="200"} 2' in server.http.get("/metrics").text
    )
    server.stop()
    assert sql("SELECT len(ids), contains(query, 'DROP') FROM trajectories") == [
        (20, False),
        (0, True),
    ]


def test_it_does_not_start_where_it_should_not(learned):
    assert "AVATAR_API_KEY" in avatar("serve", learned.path, "--host", "0.0.0.0", status=2).stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = avatar("serve", learned.path, "--port", taken.getsockname()[1], status=2)
    assert "another --port" in done.stderr
    assert not Path("stores").exists()


@pytest.mark.slow
def test_a_full_queue_refuses_and_a_shutdown_finishes_what_was_taken(serve, serving):
    go = threading.Event()
    model = serve(lambda asked: (asked.number > 9 or go.wait(60)) and learner(asked))
    run = with_model(numbered_folder(2, 2), model, epochs=0)
    server = serving(run.path, "--concurrency", 1, "--max-queue", 1)
    with ThreadPoolExecutor(3) as pool:
        first = pool.submit(server.post, "ask", query="What is item 1?")
        until(lambda: model.requests[-1].number == 1)
        second = pool.submit(server.post, "ask", query="What is item 2?")
        until(lambda: "avatar_queued 1" in server.http.get("/metrics").text)
        assert server.post("ask", 503, query="What is item 3?")["error"]["code"] == "queue_full"
        stopping = pool.submit(server.stop)
        time.sleep(0.5)
        go.set()
        assert [first.result()["answer"], second.result()["answer"]] == ["w1x", "w2x"]
        stopping.result()
    assert sql("SELECT answer FROM trajectories WHERE split = 'live'") == [("w1x",), ("w2x",)]
    assert sql("SELECT calls FROM runs WHERE job = 'serve'") == [(2,)]


@pytest.mark.slow
def test_an_outage_and_a_spent_budget_are_errors(serve, serving):
    model = serve(lambda asked: learner(asked) if asked.number != 1 else error(503))
    run = with_model(numbered_folder(2, 2), model, epochs=0, roles={"actor": {"retries": 0}})
    server = serving(run.path, "--max-calls", 2)
    assert server.post("ask", 502, query="What is item 1?")["error"]["code"] == "outage"
    chat = server.post("chat/completions", messages=[{"role": "user", "content": "Item 2?"}])
    assert (chat["choices"][0]["message"]["content"], chat["usage"]["completion_tokens"]) == (
        "w2x",
        5,
    )
    assert server.post("ask", 429, query="What is item 3?")["error"]["code"] == "insufficient_quota"
    server.stop()
    assert sql("SELECT status FROM trajectories WHERE split = 'live'") == [("outage",), ("ok",)]


@pytest.mark.slow
def test_nothing_is_lost_or_doubled_by_a_held_store_or_a_kill(learned, serving):
    server = serving(learned.path)
    with ThreadPoolExecutor(8) as pool:
        ids = list(pool.map(lambda n: server.post("ask", query=f"{QUERY} {n}")["id"], range(60)))
    until(lambda: sql("SELECT count(*) FROM trajectories") == [(60,)])
    with duckdb.connect("stores/avatar.duckdb", read_only=True):
        ids += [server.post("ask", query=QUERY)["id"] for _ in range(5)]
        server.post("feedback", id=ids[-1], score=0.5)
        server.process.kill()
        server.process.wait()
    shutil.copytree(spool := "stores/avatar.duckdb.spool", "copy")
    for _ in range(2):  # the second is as if it had been killed between storing and clearing up
        assert sorted(sql("SELECT example_id FROM trajectories")) == sorted(zip(ids))
        assert not Path(spool).exists()
        shutil.copytree("copy", spool)
    assert sql("SELECT status, sum(score) FROM trajectories GROUP BY ALL") == [("ok", 0.5)]
    assert sql("SELECT status FROM runs") == [("interrupted",)]

    later = serving(learned.path)
    right = ae.load_actor(learned).ask(QUERY).answer
    assert later.post("feedback", id=ids[-2], answer=right, comment="yes")["score"] == 1
    later.stop()
    assert sql("SELECT example_id, rank FROM trajectories WHERE feedback = 'yes'") == [(ids[-2], 1)]


@pytest.mark.slow
def test_the_whole_loop_learns_a_wording_that_only_the_traffic_has(task, serving):
    first = quick(task, priors=False)
    avatar("export", first.path, "bundle")
    shutil.rmtree("runs")
    loaded = ae.load_task(task)
    kb, test = loaded.kb, loaded.test[0]
    name = {node: kb.nodes.label(kb.nodes.position(node)) for node in kb.nodes.ids}
    printed = [(name[book], house) for book, how, house in kb.edges() if how == "published_by"]
    traffic = {
        f"{start} {book}?": house
        for book, house in printed
        for start in ("Imprint of", "Which imprint has")
    }

    def share_right(run):
        done = ae.load_actor(run).ask_many(f"Name the imprint for {book}" for book, _ in printed)
        return sum(t.ids[0] == house for t, (_, house) in zip(done, printed, strict=True)) / len(
            printed
        )

    server = serving("bundle")
    for query, right in (traffic | {test.query.upper(): printed[0][1]}).items():
        reply = server.post("ask", query=query)
        receipt = server.post("feedback", id=reply["id"], answer_ids=[right])
        assert receipt["score"] == (reply["ids"][0] == right)
    server.post("feedback", id=server.post("ask", query="Something else")["id"], score=0)
    server.stop()

    second = avatar_json("optimize", task, "--from", "bundle", "--out", "second", "--epochs", 0)
    fates = second["feedback"]
    assert fates.pop("added to train") + fates.pop("added to val") == len(traffic)
    assert fates == {"already in the task": 1, "left out for want of a usable answer": 1}
    assert (second["policy_id"], second["parent"]) == (first.policy.id, first.record.id)
    second = ae.resume("second", epochs=4)
    assert share_right("bundle") < 0.5 < 0.9 < share_right(second)
    assert second.test.before == first.test.after
    seen = f"SELECT DISTINCT split FROM trajectories WHERE lower(query) = lower('{test.query}')"
    assert sorted(sql(seen)) == [("live",), ("test",)]
    third = ae.optimize(task, from_run=second, epochs=0, store="another.duckdb")
    assert third.record.feedback == second.record.feedback


@pytest.mark.slow
def test_an_agents_comparator_sees_feedback_that_is_only_a_score(serve, serving):
    model = serve(
        lambda asked: advice("This helps.") if asked["model"] == "critic" else learner(asked)
    )
    run = with_model(folder := numbered_folder(4, 40), model, epochs=0)
    server = serving(run.path)
    for number, said in {
        7: {"score": 0, "comment": "Too curt."},
        1: {"score": 1},
        8: {"answer": "w8x"},
    }.items():
        server.post(
            "feedback", id=server.post("ask", query=f"What is item {number}?")["id"], **said
        )
    server.stop()
    better = ae.optimize(folder, from_run=run, comparator_model="openai:critic", epochs=1)
    assert "Too curt." in model.to("critic")[0].text
    assert [rule.text for rule in better.policy.playbook] == ["This helps."]
    learned = f"SELECT DISTINCT expected FROM trajectories WHERE run_id = '{better.record.id}'"
    assert {("w1x",), ("w8x",)} < set(sql(learned))


def test_a_run_to_start_from_must_fit(learned, serve):
    server = serve(learner)
    with pytest.raises(ae.InputError, match="policy of the actor program"):
        with_model("starter", server, from_run=learned, actor="agent")
    assert "no feedback" in avatar("optimize", "starter", "--from", learned.path).stderr


def test_which_feedback_becomes_an_example():
    def examples(*queries):
        return [ae.Example(q, q, answer="a", inputs={"note": "n"}) for q in queries]

    def heard(query, said, score, right=None):
        return ae.Example(f"{query} {score}", query, answer=right), ae.Trajectory(
            query, (), said, score=score
        )

    task = ae.Task(train=examples("Known?"), val=examples("Checked?"), test=examples("Held out?"))
    cases = [
        heard("held OUT", "a", 1),  # without its input
        *(heard(f"What is 2{sign}3?", "0", 0, right) for sign, right in (("+", "5"), ("*", "6"))),
        heard("What is 2+3?", "4", 0),
        heard("Praised, then blamed", "42", 1),
        heard("Praised, then blamed", "42", 0),
        heard("Given, then blamed", "42", 0, "42"),
    ]
    larger, _, fates = with_feedback(task, cases, needs_answers=False)
    added = {(e.query, e.answer) for e in larger.examples if e not in task.examples}
    assert added == {("What is 2+3?", "5"), ("What is 2*3?", "6")}
    assert (fates["already in the task"], fates["shown to the comparator"]) == (1, 2)


@pytest.mark.slow
def test_going_on_takes_the_tasks_new_instructions_and_notices_another_task(serve, caplog):
    run = with_model(folder := numbered_folder(4, 4), server := serve(learner), epochs=0)
    (folder / "task.toml").write_text('instructions = "Be exact."')
    ae.optimize(folder, from_run=run, epochs=0)
    assert server.requests[-1].system.startswith("Be exact.")
    rows = [ae.Example(n, f"Another {n}", answer="a") for n in "12"]
    ae.optimize(ae.Task(train=rows), from_run=run, epochs=0)
    assert "another task (items)" in caplog.text


@pytest.mark.slow
def test_ctrl_c_ends_a_server_on_standard_input(learned):
    command = [*AVATAR, "serve", learned.path, "--mcp"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, preexec_fn=hear_ctrl_c) as server:
        server.stdin.write(b'{"jsonrpc": "2.0", "id": 1, "method": "ping"}\n')
        server.stdin.flush()
        assert server.stdout.readline()
        server.send_signal(signal.SIGINT)
        assert server.wait(30) == 130
    assert sql("SELECT status FROM runs") == [("finished",)]
