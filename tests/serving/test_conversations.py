"""Conversations with a served or a loaded agent, by the real `openai` client."""

import itertools
import json
import os
import signal
import threading
import time
from pathlib import Path

import openai
import pytest
from conftest import Serving, numbered_folder, sql, with_model
from openai_wire import BREAK, Server, chunks, words
from scripted import call, error
from test_serving import until

import avatar_engine as ae

TOOLS = '''
def stock(item: int) -> str:
    """How many are left."""
    return f"{item * 2} left"

def metric(example, answer):
    return example.answer in answer
'''
LONG = " ".join(f"This is sentence {n} of the answer." for n in range(10))
PAY = {"type": "function", "function": {"name": "pay", "parameters": {"type": "object"}}}


pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("conversations")]


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """An agent that answers in free text, its model's server, and `avatar serve` for it."""
    model, home = Server(lambda asked: "Hello."), tmp_path_factory.mktemp("shop")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        ((folder := numbered_folder(2, 2)) / "tools.py").write_text(TOOLS)
        run = with_model(folder, model, epochs=0, roles={"actor": {"retries": 1}}).path.resolve()
        server = Serving(home / "log", run)
    yield model, run, server, home / "stores" / "avatar.duckdb"
    server.stop()
    server.http.close()
    model.shutdown()
    model.server_close()


@pytest.fixture
def model(shop):
    shop[0].requests.clear()
    return shop[0]


@pytest.fixture
def chat(shop):
    client = openai.OpenAI(base_url=f"{shop[2].url}/v1", api_key="none", max_retries=0)
    with client:
        yield client.chat.completions


def whole(chat, messages, **more):
    return chat.create(model="shop", messages=messages, **more).choices[0]


def streamed(chat, messages, **more):
    with chat.stream(model="shop", messages=messages, **more) as stream:
        return stream.get_final_completion().choices[0]


BOTH = pytest.mark.parametrize("ask", [whole, streamed])


def test_the_whole_conversation_reaches_the_model(model, chat):
    model.script = lambda asked: "It is Ada."
    turns = [user("I am Ada."), {"role": "assistant", "content": "Hello."}, user("My name?")]
    said = whole(chat, [{"role": "developer", "content": "Be brief."}, *turns])
    assert said.message.content == "It is Ada."
    [asked] = model.requests
    assert asked["messages"][1:] == turns
    assert asked.system == "Use the tools to find what you need.\n\nBe brief."


def test_text_reaches_the_caller_before_the_model_has_finished(model, chat):
    heard, in_time = threading.Event(), []

    def slowly():
        yield from ["<think>Hm, ", "so.</think>", *words(LONG)]
        in_time.append(heard.wait(20))
        yield " The end."

    first = {**call("stock", item=1), "content": "Let me check the stock."}
    model.script = lambda asked: chunks(slowly()) if asked.results else first
    options, pieces = {"stream": True, "stream_options": {"include_usage": True}}, []
    for chunk in chat.create(model="shop", messages=[user("Item 1?")], **options):
        if piece := chunk.choices and chunk.choices[0].delta.content:
            pieces.append(piece)
            heard.set()
    assert ("".join(pieces), in_time) == (f"{LONG} The end.", [True])
    assert chunk.usage.completion_tokens == 14


def test_a_model_that_talks_at_length_before_a_call_is_held_back_from_then_on(model, shop):
    first = {**call("stock", item=1), "content": LONG}
    model.script = lambda asked: "There are 2." if asked.results else first
    actor, earlier, later = ae.load_actor(shop[1]), [], []
    for pieces in (earlier, later):
        assert actor.chat([user("Item 1?")], on_text=pieces.append).text == "There are 2."
    assert "".join(earlier).endswith("\n\nThere are 2.")
    assert later == ["There are 2."]


@BOTH
def test_a_call_goes_to_the_caller_and_the_agent_keeps_its_own_steps(model, chat, ask):
    def script(asked):
        if not asked.results:
            return call("stock", item=4)
        if len(asked.results) == 1:
            calls = [*call("pay", cents=5)["tool_calls"], *call("pay", cents=6)["tool_calls"]]
            return {"content": "I will pay.", "tool_calls": calls}
        return " and ".join(asked.results)

    model.script, messages = script, [user("Buy item 4.")]
    first = ask(chat, messages, tools=[PAY])
    assert (first.finish_reason, first.message.content) == ("tool_calls", "I will pay.")
    messages.append(first.message)
    for made in first.message.tool_calls:
        paid = f"paid {json.loads(made.function.arguments)['cents']}"
        messages.append({"role": "tool", "tool_call_id": made.id, "content": paid})
    last = ask(chat, messages, tools=[PAY])
    assert (last.finish_reason, last.message.content) == ("stop", "8 left and paid 5 and paid 6")
    assert len(model.requests) == 3
    assert [tool["function"]["name"] for tool in model.requests[0]["tools"]] == ["stock", "pay"]
    assert (
        len(ask(chat, messages[:1], tools=[PAY], parallel_tool_calls=False).message.tool_calls) == 1
    )


def test_tool_choice_none_keeps_the_callers_tools_from_the_model(model, chat):
    model.script = lambda asked: ", ".join(tool["function"]["name"] for tool in asked["tools"])
    assert whole(chat, [user("Hi")], tools=[PAY], tool_choice="none").message.content == "stock"


def test_one_callers_bad_schema_does_not_change_how_others_are_served(model, chat):
    refusal = error(400, "Invalid schema for function 'pay'.", param="tools[1].function.parameters")
    model.script = lambda asked: refusal if len(asked.get("tools", ())) > 1 else "Hello."
    assert whole(chat, [user("Hi")], tools=[PAY]).message.content == "Hello."
    whole(chat, [user("Hi")])
    assert ["tools" in asked for asked in model.requests] == [True, False, True]


def test_a_caller_who_hangs_up_stops_the_model_and_is_stored(model, chat, shop):
    def endless():
        for number in itertools.count():
            time.sleep(0.002)
            yield f"word{number} "

    model.script, before = lambda asked: chunks(endless()), model.hung_up
    with chat.create(model="shop", messages=[user("Go on.")], stream=True) as stream:
        request = next(stream).id
    until(lambda: model.hung_up > before)
    stored = f"SELECT error FROM trajectories WHERE example_id = '{request}'"
    until(lambda: ae.open_store(shop[3]).query(stored) == [{"error": "the caller hung up"}])
    assert len(model.requests) == 1


def test_an_error_has_a_status_before_the_first_text_and_is_an_event_after_it(model, chat):
    model.script = lambda asked: error(400, "No.")
    with pytest.raises(openai.InternalServerError, match="answered 400"):
        streamed(chat, [user("Hi")])
    attempts = iter([chunks([*words(LONG), BREAK]), f"Well. {LONG}"])
    model.script = lambda asked: next(attempts)
    with pytest.raises(openai.APIError, match="began differently"):
        streamed(chat, [user("Hi")])


def answered(arguments):
    result = {"role": "tool", "tool_call_id": "x", "content": "Paid."}
    return [user("Hi"), {"role": "assistant", **call("pay", arguments)}, result]


@pytest.mark.parametrize(
    ("messages", "tools", "problem"),
    [
        ([user("Hi"), {"role": "tool", "tool_call_id": "y", "content": "5"}], [], "no tool call"),
        ([user("Hi"), {"role": "assistant", **call("pay")}, user("So?")], [], "as its result"),
        ([user("Hi"), {"role": "assistant", "tool_calls": [{}]}], [], "cannot be read"),
        (answered('{"a": "\\ud800"}'), [], "Unicode"),
        (answered('{"a":' * 400 + "1" + "}" * 400), [], "nested"),
        ([{"role": "robot", "content": "Hi"}], [], "role is one of"),
        (
            [user([{"type": "image_url", "image_url": {"url": "a.png"}}]), user("Hi")],
            [],
            "as a data: URL",
        ),
        ([user("Hi")], [{"type": "web_search"}], "caller's tool is"),
        ([user("Hi")], [PAY, PAY], "name of its own"),
        ([user("Hi")], [PAY] * 129, "up to 128"),
    ],
)
def test_a_bad_conversation_is_refused_before_any_call(model, shop, messages, tools, problem):
    said = shop[2].post("chat/completions", 400, messages=messages, tools=tools)
    assert problem in said["error"]["message"]
    with pytest.raises(ae.InputError, match=problem):
        ae.load_actor(shop[1]).chat(messages, tools=tools)
    assert not model.requests


def test_a_conversation_in_python(model, shop, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", secret := "tk-93Jf0aLq81Zx")
    model.script = lambda asked: f"{asked.results[0]} {LONG}" if asked.results else call("pay")
    actor, messages, pieces = ae.load_actor(shop[1]), [user("Pay.")], []
    first = actor.chat(messages, tools=[PAY], on_text=pieces.append)
    [made] = first.tool_calls
    messages += [first.message, {"role": "tool", "tool_call_id": made.id, "content": secret}]
    last = actor.chat(messages, tools=[PAY], on_text=pieces.append)
    assert (made.name, "".join(pieces), last.text) == ("pay", f"[key] {LONG}", f"[key] {LONG}")
    assert len(pieces) > 10
    with pytest.raises(ae.AvatarError, match="ValueError"):
        actor.chat(messages, tools=[PAY], on_text=int)


def test_a_marked_answer_and_a_ranking_come_in_one_piece(model, shop, learned):
    model.script, pieces = lambda asked: f"{LONG}\nAnswer: w1x", []
    ae.load_actor(shop[1]).chat([user('End with "Answer:".')], on_text=pieces.append)
    turns = [user("Hi"), {"role": "assistant", "content": "Hello."}, user("Who wrote Low Tide?")]
    ranking = ae.load_actor(learned).chat(turns, on_text=pieces.append, k=2)
    assert pieces == ["w1x", ranking.text]
    assert ranking.text.startswith(f"1. {ae.load_actor(learned).ask('Who wrote Low Tide?').answer}")


def test_feedback_on_a_later_turn_does_not_make_it_an_example(model, shop, serving):
    model.script, server = lambda asked: "w1x", serving(shop[1])
    for turns in (
        [user("Item 1?")],
        [user("Hi"), {"role": "assistant", "content": "Hi."}, user("So?")],
    ):
        server.post("feedback", id=server.post("chat/completions", messages=turns)["id"], score=1)
    server.stop()
    assert sql("SELECT count(*) FROM messages WHERE role = 'user'") == [(3,)]
    task = Path(shop[1]).parent.parent / "items"
    fates = ae.optimize(task, from_run=shop[1], epochs=0).record.feedback
    assert (fates.pop("shown to the comparator"), sum(fates.values())) == (1, 1)


COUNTER = """
class Environment:
    def __init__(self, example):
        self.count = 0

    def add(self) -> int:
        "Add one."
        self.count += 1
        return self.count

    def reply(self, message):
        return "Again." if self.count < 2 else None

    def score(self, trajectory):
        return self.count == 2
"""


def test_each_request_gets_a_new_environment_and_the_caller_is_the_user(model, serving):
    def script(asked):
        last = asked["messages"][-1]
        return f"It is {last['content']}." if last["role"] == "tool" else call("add")

    model.script = script
    ((folder := numbered_folder(2, 2)) / "tools.py").write_text(COUNTER)
    server = serving(bundle := ae.export(with_model(folder, model, epochs=0), "bundle"))
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        for ask in (whole, streamed):
            assert ask(client.chat.completions, [user("Add.")]).message.content == "It is 1."
    reply = server.post("ask", query="Add.")
    assert server.post("feedback", id=reply["id"], answer="It is 1.")["score"] == 1
    server.stop()
    assert ae.load_actor(bundle).chat([user("Add.")]).text == "It is 1."


def test_a_users_own_actor_gets_the_conversation():
    class Counting(ae.Actor):
        def run(self, policy, example):
            return f"{len(example.messages)} messages"

    run = ae.optimize(numbered_folder(2, 2), actor=Counting, epochs=0, progress=False)
    turns = [user("Hi"), {"role": "assistant", "content": "Hello."}, user("How many?")]
    assert ae.load_actor(run).chat(turns).text == "3 messages"


AGENT = """
from openai import OpenAI

TEXTS = {"system": "Be kind."}

def agent(example, texts, llm):
    turns = [{"role": "system", "content": texts["system"]}]
    turns += [{"role": each.role, "content": each.text} for each in example.messages]
    turns += [] if example.messages else [{"role": "user", "content": example.query}]
    client = OpenAI(base_url=llm.base_url, api_key=llm.api_key)
    reply = client.chat.completions.create(model=llm.model, messages=turns)
    return reply.choices[0].message.content
"""


def test_a_users_own_agent_is_served_and_reloaded(model, serving):
    model.script = lambda asked: f"{len(asked['messages'])} messages"
    ((folder := numbered_folder(2, 2)) / "agent.py").write_text(AGENT)
    server = serving(ae.export(with_model(folder, model, epochs=0), "bundle"))
    os.kill(server.process.pid, signal.SIGHUP)
    until(lambda: "Now serving" in server.said)
    turns = [user("Hi"), {"role": "assistant", "content": "Hello."}, user("How many?")]
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        assert streamed(client.chat.completions, turns).message.content == "4 messages"
    server.stop()
