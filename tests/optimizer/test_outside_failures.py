"""Whose failure it is in a DSPy program and behind an MCP server, and what a comparator sees."""

import sys
from pathlib import Path

import pytest
from conftest import numbered, sql, with_model
from ecosystem import SERVER, examples, fields, lm, reacting, same
from scripted import Raw, advice, call

import avatar_engine as ae
from avatar_engine.tools.tool import Tool


def compiled(program, server, **settings):
    import dspy

    sets = {"trainset": examples(dspy, range(100, 120)), "valset": examples(dspy, range(120, 124))}
    with dspy.context(lm=lm(dspy, server)):
        ae.DspyOptimizer(same, epochs=1, **settings).compile(program, **sets)


@pytest.mark.slow
def test_the_comparator_sees_a_signatures_instructions(serve):
    import dspy

    server = serve(lambda a: advice("Try.") if a["model"] == "critic" else fields(answer="no"))
    program = dspy.Predict(dspy.Signature("question -> answer", "Give the item's code."))
    compiled(program, server, comparator_model="openai:critic", base_url=server.url)
    assert "Its fixed instructions:\nGive the item's code." in server.to("critic")[0].text


@pytest.mark.slow
def test_an_outage_behind_a_programs_tool_is_not_scored(serve):
    import dspy

    def item(number: int) -> str:
        """Look up an item."""
        if number == 101:
            raise ConnectionError("the shop is down")
        if number == 103:
            raise KeyError(number)
        return f"w{number}x"

    compiled(dspy.ReAct("question -> answer", [item], max_iters=2), serve(reacting))
    unscored = "SELECT DISTINCT example_id, status, error FROM trajectories WHERE score IS NULL"
    [(example, status, error)] = sql(unscored)
    assert (example, status) == ("train-1", "outage")
    assert error.endswith("ConnectionError: the shop is down")
    assert sql("SELECT max(score) FROM trajectories WHERE example_id = 'train-3'") == [(0,)]


@pytest.mark.slow
def test_a_module_that_raises_is_scored_unless_a_service_is_down(serve):
    import dspy

    class Fragile(dspy.Module):
        def __init__(self):
            self.answer = dspy.Predict("question -> answer")

        def forward(self, question):
            if "101" in question:
                raise ConnectionResetError("no index")
            return {}["gone"] if "102" in question else self.answer(question=question)

    compiled(Fragile(), serve(lambda asked: fields(answer="no")))
    assert sql(
        "SELECT DISTINCT error, score FROM trajectories WHERE status != 'ok' ORDER BY 1"
    ) == [
        ("ConnectionResetError: no index", None),
        ("KeyError: 'gone'", 0),
    ]


@pytest.mark.slow
def test_a_dead_mcp_server_is_an_outage_and_is_started_again():
    Path("server.py").write_text(SERVER)
    [function] = ae.mcp_tools(
        [sys.executable, "server.py"], only=["items.get"], env={"SUFFIX": "x"}
    )
    refused, died, fine = (Tool(function, own=True)({"number": n}, 60) for n in (-1, 0, 5))
    assert (refused.error, died.error, fine.error) == ("exception", "outage", None)
    assert "no such item" in refused.text and fine.text == "w5x"


@pytest.mark.parametrize(("status", "fault"), [(503, "outage"), (200, "exception")])
def test_an_mcp_gateways_error_is_an_outage_and_a_rejected_call_is_not(serve, status, fault):
    def respond(asked):
        reply = {"jsonrpc": "2.0", "id": asked.get("id")}
        if asked["method"] == "initialize":
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "x", "version": "1"}}
            return Raw(200, reply | {"result": {"protocolVersion": "2025-06-18", **about}})
        if asked["method"] == "tools/list":
            tools = [{"name": "sum", "inputSchema": {"type": "object"}}]
            return Raw(200, reply | {"result": {"tools": tools}})
        if asked["method"] == "tools/call":
            rejected = reply | {"error": {"code": -32602, "message": "Invalid params"}}
            return Raw(status, rejected if status == 200 else "Service Unavailable")
        return Raw(400 if "id" in asked else 202, "")

    server = serve(None)
    server.respond = respond
    [function] = ae.mcp_tools(server.url)
    assert Tool(function, own=True)({}, 30).error == fault


def test_a_search_that_is_down_is_an_outage_and_a_rejected_query_is_scored(
    serve, monkeypatch, no_waits
):
    serper = serve(lambda asked: Raw(int(asked["q"]), {"message": "no"}))
    monkeypatch.setenv("SERPER_BASE_URL", serper.url)
    monkeypatch.setenv("SERPER_API_KEY", "made-up-0001")

    def searching(status):
        model = serve(lambda a: "no idea" if a.results else call("web_search", query=status))
        with_model(numbered(1, 1, tools=["web_search"]), model, epochs=0)

    searching("400")
    with pytest.raises(ae.AvatarError, match="outage"):
        searching("503")
    faults = "SELECT DISTINCT error FROM steps ORDER BY 1"
    assert sql(faults) == [("exception",), ("outage",)]
    assert sql("SELECT DISTINCT score FROM trajectories WHERE status = 'ok'") == [(0,)]
