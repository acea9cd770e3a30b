"""The gateway, as the real `openai` client sees it from inside an agent."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pydantic
import pytest
from conftest import numbered, with_model
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent
from scripted import Raw, call, error

import avatar_engine as ae

SYSTEM = {"role": "system", "content": "Be of use."}
HELLO = [SYSTEM, {"role": "user", "content": "Hello"}]
FUNCTION = {"name": "find", "description": "Finds.", "parameters": {"type": "object"}}


def finding(asked):
    if asked.get("tools") and not asked.results:
        return call("find", what="ünï")
    return f"Found {asked.results}" if asked.results else "Hi. STOP there"


@pytest.fixture
def episode(serve):
    """Runs some code as one episode of an agent, and gives its trajectory."""
    server, current = serve(finding), []

    def agent(example, texts, llm):
        with openai.OpenAI(base_url=llm.base_url, api_key=llm.api_key) as client:
            if not current:
                return client.chat.completions.create(model="m", messages=HELLO).id
            return current[-1](client) or "done"

    run = with_model(numbered(1, 1), server, agent=agent, texts={"a": "Be of use."}, epochs=0)

    def play(work, **settings):
        current.append(work)
        server.requests.clear()
        [trajectory] = ae.load_actor(run, **settings).ask_many(["Hello"])
        assert play.may_fail or trajectory.status == "ok", trajectory.error
        return trajectory

    play.server, play.may_fail = server, False
    return play


@pytest.mark.parametrize("stream", [False, True])
def test_chat_completions(episode, stream):
    def work(client):
        def complete(**request):
            if not stream:
                raw = client.chat.completions.with_raw_response.create(**request)
                return ChatCompletion.model_validate_json(raw.text)
            usage = {"include_usage": True}
            with client.chat.completions.stream(**request, stream_options=usage) as events:
                return events.get_final_completion()

        tools = [{"type": "function", "function": FUNCTION | {"strict": True}}]
        request = {"model": "any", "tools": tools, "temperature": 0.5, "tool_choice": "auto"}
        first = complete(messages=HELLO, max_completion_tokens=2000, **request)
        assert first.choices[0].finish_reason == "tool_calls" and first.usage.total_tokens > 5
        [made] = (message := first.choices[0].message).tool_calls
        parts = [{"type": "text", "text": "Error: none"}]
        result = {"role": "tool", "tool_call_id": made.id, "content": parts}
        return complete(messages=[*HELLO, message, result], **request).choices[0].message.content

    trajectory = episode(work)
    assert [message.role[0] for message in trajectory.messages] == [*"suata"]
    [step] = trajectory.steps
    assert (step.tool, step.arguments, step.error) == ("find", {"what": "ünï"}, "exception")
    assert trajectory.answer == "Found ['Error: none']"
    assert trajectory.usage[:2] == (2, sum(episode.server.billed[-2:]))
    sent = episode.server.requests[0]
    names = ("model", "temperature", "max_tokens", "tool_choice")
    assert [sent[name] for name in names] == ["actor", 0.5, 2000, "auto"]


@pytest.mark.parametrize("stream", [False, True])
def test_responses(episode, stream):
    def work(client):
        def respond(**request):
            request |= {"model": "any", "instructions": "Be of use.", "tools": [tool]}
            if not stream:
                raw = client.responses.with_raw_response.create(**request)
                return Response.model_validate_json(raw.text)
            with client.responses.with_streaming_response.create(**request, stream=True) as raw:
                for line in filter(lambda line: line.startswith("data:"), raw.iter_lines()):
                    pydantic.TypeAdapter(ResponseStreamEvent).validate_json(line[5:])
            with client.responses.stream(**request) as events:
                return events.get_final_response()

        tool = {"type": "function", "strict": False, **FUNCTION}
        [made] = (first := respond(input="Hello")).output
        result = {"type": "function_call_output", "call_id": made.call_id, "output": "it"}
        for named in (made, {"type": "item_reference", "id": made.id}):
            assert respond(input=[HELLO[1], named, result]).output_text == "Found ['it']"
        return respond(input=[result], previous_response_id=first.id).output_text

    trajectory = episode(work)
    assert trajectory.answer == "Found ['it']"
    assert (trajectory.steps[-1].tool, trajectory.steps[-1].observation) == ("find", "it")
    assert episode.server.requests[-1] == episode.server.requests[-1 - (1 + stream)]


def test_options_embeddings_and_chunked_bodies_are_passed_on(episode):
    def work(client):
        form = {"type": "json_schema", "name": "x", "schema": {"type": "object"}}
        client.responses.create(model="m", input="Hello", text={"format": form})
        assert [model.id for model in client.models.list()] == ["actor"]
        assert client.embeddings.create(model="small", input="x").data[0].embedding == [0.5]
        body = json.dumps({"messages": HELLO, "stop": ["STOP"]}).encode()
        url, headers = f"{client.base_url}chat/completions", client.auth_headers
        reply = httpx2.post(url, content=iter([body[:9], body[9:]]), headers=headers)
        return reply.json()["choices"][0]["message"]["content"]

    vectors = Raw(200, {"data": [{"embedding": [0.5], "index": 0}]})
    episode.server.script = lambda asked: vectors if "input" in asked else finding(asked)
    trajectory = episode(work)
    assert (trajectory.answer, trajectory.usage.calls) == ("Hi. ", 3)
    first, second, _ = episode.server.requests
    assert first["response_format"]["json_schema"] == {"name": "x", "schema": {"type": "object"}}
    assert (second.path, second["model"]) == ("/v1/embeddings", "small")


def test_it_refuses_a_missing_or_finished_token_and_a_body_past_its_limit(episode):
    def status(key, path="chat/completions", **content):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        content = content or {"json": {"messages": HELLO}}
        reply = httpx2.post(f"{clients[0].base_url}{path}", headers=headers, **content)
        assert reply.is_success or reply.json()["error"]["message"]
        return reply.status_code

    def work(client):
        clients.append(client)
        assert client.base_url.host == "127.0.0.1"
        key, image = client.api_key, [{"type": "image_url", "image_url": {"url": "data:,"}}]
        assert [status(None), status("episode-0"), status(key, "files")] == [401, 401, 404]
        assert status(key, content=b" " * 32_000_001) == 413
        assert status(key, content=iter([b" " * 17_000_000] * 2)) == 413
        assert status(key, content=b"[") == status(key, json={"messages": "Hello"}) == 400
        assert status(key, json={"messages": [{"role": "user", "content": image}]}) == 400
        assert status(key, "responses", json={"input": "", "tools": [{"type": "mcp"}]}) == 400
        assert episode.server.requests == [] and status(key) == 200

    clients = []
    episode(work)
    assert status(clients[0].api_key) == 401


def test_the_budget_holds_for_calls_from_many_threads(episode):
    def work(client):
        def complete(_):
            return client.chat.completions.create(model="m", messages=HELLO)

        with ThreadPoolExecutor(8) as pool:
            [*pool.map(complete, range(16))]

    assert episode(work).usage.calls == 16
    with pytest.raises(ae.AvatarError, match="call limit"):
        episode(work, max_calls=5)
    assert len(episode.server.requests) == 5


def test_an_agent_can_get_over_a_prompt_that_is_too_long(episode):
    def work(client, again=True):
        try:
            client.chat.completions.create(model="m", messages=[*HELLO, *HELLO])
        except openai.BadRequestError as refusal:
            if not (again and refusal.code == "context_length_exceeded"):
                raise
        client.chat.completions.create(model="m", messages=HELLO)

    too_long = error(400, "too long", code="context_length_exceeded")
    episode.server.script = lambda asked: too_long if len(asked["messages"]) > 2 else "Hi"
    assert episode(work).status == "ok"
    episode.may_fail = True
    assert episode(lambda client: work(client, again=False)).status == "context_error"
