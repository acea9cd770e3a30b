"""Messages, their OpenAI form, and the steps that are derived from them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter

import avatar_engine as ae
from avatar_engine.core.messages import (
    Message,
    Thinking,
    ToolCall,
    ToolResult,
    from_openai,
    to_openai,
)
from avatar_engine.core.trajectory import SavedTrajectory, with_patterns

SAVED = TypeAdapter(SavedTrajectory)


def called(mark, arguments):
    return {"id": mark, "type": "function", "function": {"name": "sky", "arguments": arguments}}


IMAGE = {"type": "image_url", "image_url": {"url": "sky.png"}}
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "Rain?"}, IMAGE]},
    {"role": "assistant", "content": "Where?"},
    {"role": "user", "content": "Oslo"},
    {
        "role": "assistant",
        "content": "Looking.",
        "reasoning_content": "Twice.",
        "tool_calls": [called("a", '{"day": 1}'), called("b", '{"day": 2}')],
    },
    {"role": "tool", "tool_call_id": "b", "content": "dry"},
    {"role": "tool", "tool_call_id": "a", "content": "wet"},
    {"role": "assistant", "content": "Yes."},
]


def test_a_trajectory_takes_openais_dicts_and_derives_its_steps():
    trajectory = ae.Trajectory(query="Rain?", answer="Yes.", messages=CHAT)
    assert to_openai(trajectory.messages, thinking=True) == CHAT
    assert [(s.thought, s.arguments, s.observation) for s in trajectory.steps] == [
        ("Twice.\nLooking.", {"day": 1}, "wet"),
        ("", {"day": 2}, "dry"),
    ]
    assert trajectory.dialogue == ("Where?\nUser: Oslo\nTwice.\nLooking.", "", "Yes.")
    assert SAVED.validate_json(SAVED.dump_json(trajectory)) == trajectory


def test_a_reply_with_no_answer_and_no_call_is_a_step():
    retry = Message("user", ToolResult("Error", error="format"))
    trajectory = ae.Trajectory("q", messages=[Message("assistant", Thinking("Hm"), 9), retry])
    [step] = trajectory.steps
    assert (step.tool, step.thought, step.raw, step.error, step.tokens) == (
        "",
        "",
        "Hm",
        "format",
        9,
    )
    assert to_openai([retry]) == [{"role": "user", "content": "Error"}]


def test_only_the_named_one_of_two_equal_calls_gets_a_pattern():
    turn = [Message("assistant", ToolCall("sky")), Message("tool", ToolResult("wet"))]
    trajectory = ae.Trajectory("q", messages=with_patterns(turn * 2, {1: "redundant_call"}))
    assert [step.pattern for step in trajectory.steps] == [None, "redundant_call"]


def test_a_trajectory_that_was_saved_with_steps_is_read():
    step = {"thought": "Look.", "tool": "sky", "arguments": {}, "observation": "wet", "tokens": 4}
    old = {"query": "Rain?", "ids": [], "answer": "Yes"}
    agent = SAVED.validate_python(old | {"steps": [step | {"inner": [step]}], "reply": "Yes."})
    assert [message.text for message in agent.messages] == ["Rain?", "Look.", "wet", "Yes."]
    assert (agent.steps[0].tokens, agent.steps[0].inner[0].observation) == (4, "wet")
    program = SAVED.validate_python(old | {"steps": [step | {"contribution": 0.5}]})
    assert (program.messages, program.steps[0].contribution) == ((), 0.5)


@pytest.mark.parametrize("given", [["Hi"], [{"content": "Hi"}], [{"role": "bot"}]])
def test_what_is_no_message_is_refused(given):
    with pytest.raises(ae.InputError, match="role"):
        ae.Trajectory("q", messages=given)


WORDS = ["role", "content", "tool_calls", "function", "name", "arguments", "type", "text", "id"]
VALUES = st.recursive(
    st.none() | st.integers() | st.sampled_from([*WORDS, "image_url", "{"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(WORDS), inner),
    max_leaves=6,
)
ROLES = {"role": st.sampled_from(["user", "assistant", "tool"])}


@given(
    st.lists(st.fixed_dictionaries(ROLES, optional=dict.fromkeys(WORDS[1:3], VALUES)), max_size=3)
)
def test_any_chat_is_read_or_refused(chat):
    try:
        trajectory = ae.Trajectory("q", messages=from_openai(chat))
    except ae.InputError:
        return
    assert len(to_openai(trajectory.messages)) == len(chat)
    assert len(trajectory.dialogue) == len(trajectory.steps) + 1
