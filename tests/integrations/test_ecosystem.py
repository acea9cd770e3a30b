"""DSPy both ways, and tools from an MCP server. The libraries are real, and the models scripted."""

import json
import re
import sys

import pytest
from conftest import avatar, numbered_folder, sql
from ecosystem import SERVER, examples, fields, item, lm, reacting, same
from scripted import Raw, advice, call, error

import avatar_engine as ae
from avatar_engine.tools.tool import Tool


@pytest.fixture
def dspy():
    import dspy

    return dspy


@pytest.mark.slow
def test_compile_improves_a_react_program_that_dspy_can_save_and_load(dspy, serve):
    program, optimizer = dspy.ReAct("question -> answer", [item]), ae.DspyOptimizer(same)
    original = program.react.signature.instructions
    sets = {"trainset": range(100, 120), "valset": range(120, 130), "testset": range(130, 140)}
    with dspy.context(lm=lm(dspy, serve(reacting))):
        better = optimizer.compile(program, **{k: examples(dspy, v) for k, v in sets.items()})
        better.save("program.json")
        (loaded := dspy.ReAct("question -> answer", [item])).load("program.json")
        assert loaded(question="What is item 8?").answer == "w8x"
        assert program(question="What is item 8?").answer == "no idea"
    assert program.react.signature.instructions == original
    assert (optimizer.run.test.before["metric"], optimizer.run.test.after["metric"]) == (0.5, 1)
    steps = "SELECT DISTINCT thought, tool, arguments FROM steps WHERE observation = 'w101x'"
    assert sql(steps) == [("I will see.", "item", '{"number": 101}')]
    assert (optimizer.run.path / "report.html").is_file()
    assert "DSPy program" in avatar("ask", optimizer.run.path, "q", status=2).stderr


@pytest.mark.slow
def test_any_module_with_a_comparator_model_feedback_and_outages(dspy, serve):
    class Two(dspy.Module):
        def __init__(self):
            self.draft = dspy.Predict("question, tone -> note")
            self.finish = dspy.Predict("note -> answer")

        def forward(self, question, tone):
            return self.finish(note=self.draft(question=question, tone=tone).note)

    def script(asked):
        if asked["model"] == "critic":
            return advice("This helps.")
        number = int(re.search(r"item (\d+)", asked["messages"][-1]["content"])[1])
        if number == 100:
            return error(503)
        if "<answer>" not in asked.system:
            return fields(note=f"item {number}")
        return fields(answer=f"w{number}x" if "helps" in asked.system else "no idea")

    def metric(gold, pred, trace, pred_name, pred_trace):
        return dspy.Prediction(score=same(gold, pred), feedback="Say the code.")

    rows = [
        e.copy(tone="dry").with_inputs("question", "tone") for e in examples(dspy, range(100, 130))
    ]
    server = serve(script)
    optimizer = ae.DspyOptimizer(metric, comparator_model="openai:critic", base_url=server.url)
    with dspy.context(lm=lm(dspy, server)):
        better = optimizer.compile(Two(), trainset=rows[:20], valset=rows[20:])
        assert better(question="What is item 5?", tone="dry").answer == "w5x"
    assert all(part in server.to("critic")[0].text for part in ("Say the code.", "draft"))
    assert sql("SELECT DISTINCT example_id, status FROM trajectories WHERE score IS NULL") == [
        ("train-0", "outage")
    ]


@pytest.mark.slow
def test_compile_keeps_to_a_limit_and_refuses_bad_input(dspy, serve):
    program, rows = dspy.ReAct("question -> answer", [item]), examples(dspy, range(100, 140))
    with pytest.raises(ae.InputError, match="has no model"):
        ae.DspyOptimizer(same).compile(program, trainset=rows)
    with dspy.context(lm=lm(dspy, server := serve(reacting))):
        with pytest.raises(ae.InputError, match="with_inputs"):
            ae.DspyOptimizer(same).compile(program, trainset=[dspy.Example(question="a")])
        (optimizer := ae.DspyOptimizer(same, max_calls=20, concurrency=1)).compile(
            program, trainset=rows
        )
    assert "call limit" in optimizer.run.record.stopped_because
    assert 20 <= len(server.requests) == optimizer.run.record.total.calls <= 21


@pytest.mark.slow
def test_an_actor_is_a_dspy_module(dspy, learned):
    module, test = ae.dspy_module(learned, k=3), ae.load_task("starter").test
    rows = [dspy.Example(question=e.query, ids=e.answer_ids).with_inputs("question") for e in test]
    evaluate = dspy.Evaluate(devset=rows, metric=lambda e, p: p.ids[0] in e.ids, num_threads=2)
    assert evaluate(module.deepcopy()).score == pytest.approx(
        100 * learned.test.after["hit@1"], abs=0.01
    )
    reply = module("Who is the writer of Low Tide?")
    assert isinstance(module, dspy.Module)
    assert len(reply.passages) == 3
    assert reply.passages[0].startswith(reply.answer)
    module.save("module.json")
    module.load("module.json")


@pytest.mark.slow
def test_an_mcp_servers_tools_are_a_tasks_tools_and_go_into_its_bundle(serve):
    folder = numbered_folder(3, 3, 3)
    (folder / "server.py").write_text(SERVER)
    (folder / "tools.py").write_text(
        "import sys, pathlib, avatar_engine\n"
        "command = [sys.executable, pathlib.Path(__file__).with_name('server.py')]\n"
        "items = avatar_engine.mcp_tools(command, only=['items.get'], env={'SUFFIX': 'x'})\n"
    )
    model = serve(
        lambda a: f"Answer: {a.results[0]}" if a.results else call("items_get", number=a.number)
    )
    options = ["--model", "openai:actor", "--base-url", model.url]
    assert "→ 100.0" in avatar("optimize", folder, *options).stdout
    [tool] = model.requests[0]["tools"]
    assert tool["function"]["parameters"]["properties"] == {"number": {"type": "integer"}}
    avatar("export", "runs/items-1", "bundle", "--include", folder / "server.py")
    (folder / "server.py").unlink()
    assert avatar("ask", "bundle", "What is item 7?").stdout.strip() == "w7x"


def test_an_mcp_server_that_does_not_start_is_named():
    with pytest.raises(ae.InputError, match="cannot list the tools"):
        ae.mcp_tools([sys.executable, "-c", "pass"])


@pytest.mark.slow
def test_a_served_actor_is_another_agents_tool_over_http(learned, serving, monkeypatch):
    from avatar_engine.tools.tool import Tool

    monkeypatch.setenv("AVATAR_API_KEY", "key-0123456789")
    url = serving(learned.path, "--mcp").url + "/mcp"
    [ask] = ae.mcp_tools(url, only=["ask"], api_key_env="AVATAR_API_KEY")
    reply = Tool(ask, own=True)({"query": "Who wrote The Salt Road?"}, 30)
    assert json.loads(reply.text)["answer"] == "Mara Voss"
    with pytest.raises(ae.InputError, match="cannot list the tools"):
        ae.mcp_tools(url)


def test_an_mcp_server_that_forgot_its_session_is_greeted_again(serve):
    sessions, server = [], serve(None)

    def respond(asked):
        def result(value, headers=None):
            return Raw(200, {"jsonrpc": "2.0", "id": asked["id"], "result": value}, headers or {})

        if asked["method"] == "initialize":
            sessions.append(str(len(server.requests)))
            hello = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}}
            hello["serverInfo"] = {"name": "x", "version": "1"}
            return result(hello, {"mcp-session-id": sessions[-1]})
        if (session := asked.headers.get("mcp-session-id")) not in sessions:
            return Raw(404 if session else 400, "")
        if asked["method"] == "tools/list":
            schema = {"type": "object", "properties": {"anything": True}}
            return result(
                {"tools": [{"name": "sum", "description": "Add.", "inputSchema": schema}]}
            )
        link = {"type": "resource_link", "uri": "file:///a.txt", "name": "a"}
        return (
            result({"content": [link], "structuredContent": {"n": 2}})
            if "id" in asked
            else Raw(202, "")
        )

    server.respond = respond
    [tool] = (Tool(function, own=True) for function in ae.mcp_tools(server.url))
    assert tool.schema()["function"]["parameters"]["properties"] == {"anything": {}}
    sessions.clear()
    assert tool({}, 10).text == '[file:///a.txt]\n{"n": 2}'
