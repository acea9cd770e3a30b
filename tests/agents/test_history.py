"""Going on from a caller's conversation, and handing the caller's tool calls back."""

from dataclasses import replace

import pytest
from conftest import numbered, with_model
from scripted import call

import avatar_engine as ae
from avatar_engine.core.messages import to_openai

WEATHER = {"type": "function", "function": {"name": "weather"}}
HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "I am in Oslo."},
    {"role": "assistant", "content": "Noted."},
    {"role": "user", "content": "Is it cold?"},
]


def find(item: int) -> str:
    """Look an item up."""
    return f"w{item}x"


@pytest.fixture
def agent(serve):
    """Runs an example on an agent whose model gives these replies, and returns its requests too."""
    server = serve(lambda asked: "warming up")
    run = with_model(numbered(1, 1, tools=[find]), server, epochs=0, max_steps=2)
    loaded = ae.load_actor(run, tools=[find])

    def play(example, *replies):
        turns = iter(replies)
        server.script, server.requests = lambda asked: next(turns), []
        return loaded.actor.run(loaded.policy, example), server.requests

    return play


def test_the_callers_tool_is_handed_back_and_its_result_taken_up(agent):
    example = ae.Example("", "Is it cold?", messages=HISTORY, caller_tools=[WEATHER])
    first, asked = agent(example, call("find", item=1), call("weather", city="Oslo"))
    assert [m["role"] for m in asked[0]["messages"]] == ["system", "user", "assistant", "user"]
    assert "Use the tools" in asked[0].system
    assert asked[0].system.endswith("Be brief.")
    assert [tool["function"]["name"] for tool in asked[0]["tools"]] == ["find", "weather"]
    [handed] = first.messages[-1].calls
    assert (first.status, handed.name, handed.arguments) == ("ok", "weather", {"city": "Oslo"})

    result = {"role": "tool", "tool_call_id": handed.id, "content": "-3"}
    longer = replace(example, messages=[*HISTORY, *to_openai(first.messages[-1:]), result])
    second, asked = agent(longer, call("find", item=2), call("find", item=3), "Answer: yes")
    assert asked[0].results == ["-3"]
    assert (second.status, second.answer) == ("ok", "yes")
    assert len({each.id for message in second.messages for each in message.calls}) == 3


def test_a_malformed_call_is_not_handed_back(agent):
    example = ae.Example("", "Is it cold?", caller_tools=[WEATHER])
    done, asked = agent(example, call("weather", '{"city": '), "Answer: no idea")
    assert "not valid JSON" in asked[1].results[0]
    assert not done.messages[-1].calls


def test_the_callers_tool_hides_one_of_the_same_name(agent):
    theirs = {"type": "function", "function": {"name": "find", "description": "Theirs."}}
    done, [asked] = agent(ae.Example("", "Find 7.", caller_tools=[theirs]), call("find", item=7))
    assert [tool["function"]["description"] for tool in asked["tools"]] == ["Theirs."]
    assert done.messages[-1].calls[0].name == "find"


def test_history_is_part_of_a_tasks_fingerprint():
    task = numbered(1, 1)
    with_history = replace(task, train=[replace(task.train[0], messages=HISTORY)])
    assert with_history.fingerprint != task.fingerprint


def test_a_tool_schema_without_a_name_is_refused():
    with pytest.raises(ae.InputError, match="a caller's tool"):
        ae.Example("", "Hello.", caller_tools=[{"name": "weather"}])
