"""What goes into the store as a transcript comes back as the same one."""

import json
from dataclasses import replace
from pathlib import Path

import duckdb
import pytest
from conftest import numbered, with_model
from scripted import call

import avatar_engine as ae
from avatar_engine.core.messages import (
    Image,
    Intervention,
    Message,
    Thinking,
    ToolCall,
    ToolResult,
    from_openai,
    to_openai,
)
from avatar_engine.core.record import RunRecord, TaskInfo
from avatar_engine.core.trajectory import ScorePart
from avatar_engine.core.usage import Usage
from avatar_engine.store import trajectories
from avatar_engine.store.recorder import Recorder

STORE = Path("store.duckdb")
PROMPT = "Be kind. " * 100
INNER = (
    Message("user", "Sky?"),
    Message("assistant", ToolCall("look", {"up": True}, "a"), 5, agent="scout"),
    Message("tool", ToolResult("grey", "a")),
    Message("assistant", "Grey.", agent="scout"),
)
HINT = Intervention("long", "correct_observation", "Too long.", Usage(1, 9, 0.5), 30, reads=2)
TRAJECTORY = ae.Trajectory(
    query="Rain?",
    answer="Yes",
    score=1,
    messages=[
        Message("system", PROMPT),
        Message("user", ["Rain?", Image("sky.png")]),
        Message("assistant", Thinking("Hm"), 3),
        Message("user", ToolResult("Error: no answer", error="format")),
        Message("assistant", []),
        Message("user", "In Oslo."),
        Message(
            "assistant",
            [Thinking("Two."), "Asking.", ToolCall("scout", {}, "a"), ToolCall("map", {}, "b")],
            tokens=7,
            confidence=0.25,
        ),
        Message("tool", ToolResult("wet", "b", None, 0.5, "very wet", (HINT,))),
        Message("tool", [ToolResult("Grey.", "a", inner=INNER), "Answer now."]),
        Message("assistant", ToolCall("unanswered", {}, "c", raw="{", pattern="aborted_execution")),
    ],
)


def commit(*cases, run="run"):
    recorder = Recorder(STORE, run)
    for example, trajectory in cases:
        recorder.trajectory("policy", 0, "live", example, trajectory)
    recorder.commit(RunRecord.watching("import", run, TaskInfo.unknown("task"), "policy", STORE))


def test_a_transcript_an_explanation_and_a_group_come_back_whole():
    part = ScorePart("It matches.", "bm25", {"field": "*"}, "2.0 for n", 1.5, ("rule",))
    cases = [
        (ae.Example("1", "Rain?", answer="Yes", group="weather"), TRAJECTORY),
        (ae.Example("2", "Which?"), ae.Trajectory("Which?", ("n",), explanation=(part,))),
        (ae.Example("3", "Rain?"), replace(TRAJECTORY, explanation=(part,))),
    ]
    commit(*cases)
    assert [each.case for each in trajectories.read(STORE, [1, 2, 3, 4])] == cases


def test_steps_of_every_kind_are_the_same_after_a_migration():
    commit((ae.Example("1", "Rain?"), TRAJECTORY))
    with duckdb.connect(STORE) as db:
        db.execute(
            "DROP VIEW messages; DROP TABLE _parts; DROP TABLE _texts; UPDATE _meta SET format = 1;"
            "ALTER TABLE _trajectories DROP COLUMN example_group;"
            "DROP VIEW images; DROP TABLE _images; ALTER TABLE _trajectories DROP COLUMN image"
        )
    [stored] = trajectories.read(STORE, [1])
    assert stored.trajectory.steps == TRAJECTORY.steps


def test_the_view_has_a_row_for_each_message():
    commit((ae.Example("1", "Rain?"), TRAJECTORY))
    rows = ae.open_store(STORE).query("FROM messages ORDER BY message")
    assert [(row["role"], row["content"], row["thinking"] or "") for row in rows] == [
        (message.role, message.text, message.thinking) for message in (*TRAJECTORY.messages, *INNER)
    ]
    assert rows[1]["images"] == ["sky.png"]
    assert (rows[6]["steps"], rows[7]["steps"], rows[7]["tool_call_id"]) == ([2, 3], [3], "b")
    assert json.loads(rows[11]["tool_calls"]) == [
        {"id": "a", "name": "look", "arguments": {"up": True}}
    ]
    assert [(row["parent_step"], row["tool_calls"]) for row in rows[::10]] == [
        (None, None),
        (2, None),
    ]


def test_a_system_prompt_is_stored_once_for_each_run_and_pruned_with_it():
    for run in ("first", "first", "second"):
        commit(*[(ae.Example("1", "Rain?"), TRAJECTORY)] * 2, run=run)
    ae.open_store(STORE).prune("second")
    with duckdb.connect(STORE, read_only=True) as db:
        assert db.execute("SELECT run_id, text FROM _texts").fetchall() == [("first", PROMPT)]
        assert db.execute("FROM messages WHERE role = 'system'").fetchall()[0][4] == PROMPT
        assert db.execute("SELECT DISTINCT run_id FROM _parts").fetchall() == [("first",)]


@pytest.mark.slow
def test_the_agents_stored_transcript_is_what_its_model_saw(serve):
    def script(asked):
        if asked["messages"][-1]["role"] == "tool":
            return "Answer: none"
        return {"tool_calls": [call("find", item=n)["tool_calls"][0] for n in (1, 2)]}

    def find(item: int) -> str:
        """Look an item up."""
        return f"shelf {item}"

    server = serve(script)
    with_model(numbered(1, 1, tools=[find]), server, epochs=0, store=STORE)
    *_, stored = trajectories.read(STORE, range(1, 10))
    *seen, reply = to_openai(stored.trajectory.messages)
    assert [message["role"] for message in seen] == ["system", "user", "assistant", "tool", "tool"]
    assert seen == to_openai(from_openai(server.requests[-1]["messages"]))
    assert reply == {"role": "assistant", "content": "Answer: none"}
