"""The Responses API, against its documented contract. OpenAI itself is never called."""

import json

import pytest
from conftest import numbered, sql, with_model
from openai_wire import function_call, message, reasoning, response, wire_fixture  # noqa: F401
from scripted import call, error

from avatar_engine.config import Settings
from avatar_engine.models.budget import Budget, BudgetError, Limits
from avatar_engine.models.chat import ContextError, ModelError, OutageError, RefusedError, Request
from avatar_engine.models.endpoint import Endpoint
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.runs.doctor import doctor

FIND = {"name": "find", "description": "Look.", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": FIND}]
HELLO = Request.of("Hello?")
USE_RESPONSES = error(
    400,
    "Function tools with reasoning_effort are not supported for gpt-5.6-terra in "
    "/v1/chat/completions. To use function tools, use /v1/responses or set reasoning_effort to "
    "'none'.",
    param="reasoning_effort",
)


def model(server, budget=None, **role):
    roles = {"actor": {"api": "responses", **role}}
    settings = Settings(model="openai:actor", base_url=server.url, roles=roles)
    return ModelRegistry(settings.endpoints(None), budget)["actor"]


def paths(server):
    return [asked.path.rpartition("/")[2] for asked in server.requests]


def find(item: int) -> str:
    """Look an item up."""
    return f"w{item}x"


def after_call(query, made="find"):
    turn = {"role": "assistant", **call(made, item=1)}
    result = {"role": "tool", "tool_call_id": "x", "content": "w1x"}
    return Request([{"role": "user", "content": query}, turn, result], TOOLS)


@pytest.mark.slow
def test_an_agent_moves_to_it_when_told_and_gets_its_reasoning_back(wire):
    def script(asked):
        if "input" not in asked:
            return USE_RESPONSES
        if results := [item["output"] for item in asked["input"] if "output" in item]:
            return response(message(f"Answer: {results[0]}", phase="final_answer"))
        number = int(asked["input"][-1]["content"][-5:-1])
        calls = [function_call("find", item=number), function_call("find", item=0)]
        said = message("Looking.", phase="commentary")
        return response(reasoning(f"hidden {number}", "I need it."), said, *calls)

    server = wire(script)
    run = with_model(numbered(2, 2, tools=[find]), server, epochs=0, concurrency=1)
    assert (run.record.val, paths(server)) == (1, ["completions", *["responses"] * 4])
    for asked in server.requests[2::2]:
        _, query, thought, said, *rest = asked["input"]
        assert thought["encrypted_content"] == f"hidden {query['content'][-5:-1]}"
        assert (said["phase"], len(rest), asked["store"]) == ("commentary", 4, False)
        assert asked["tools"][0]["strict"] is False
    assert sql("SELECT DISTINCT thought FROM steps WHERE thought <> ''") == [
        ("I need it.\nLooking.",)
    ]
    assert "hidden" not in (run.path / "replies.jsonl").read_text()


def test_reasoning_goes_only_to_its_own_conversation_and_is_reserved_in_the_budget(wire):
    usage = response().body["usage"] | {"output_tokens": 1000, "total_tokens": 1100}
    said = response(reasoning("hidden"), function_call("find", item=1), usage=usage)
    server = wire(lambda asked: said if len(asked["input"]) == 1 else response(message("Done.")))
    chat = model(server, budget := Budget())
    chat(Request.of("Mine?", tools=TOOLS))
    for request in (after_call("Mine?"), after_call("Theirs?"), after_call("Mine?", "other")):
        chat(request)
    assert ["hidden" in str(asked) for asked in server.requests[1:]] == [True, False, False]
    budget.limits = Limits(tokens=budget.total.tokens + 2000)
    chat(after_call("Theirs?"))
    with pytest.raises(BudgetError):
        chat(after_call("Mine?"))


@pytest.mark.parametrize(
    "refusal",
    [
        error(
            400, "The encrypted content could not be verified.", code="invalid_encrypted_content"
        ),
        error(404, "Item with id 'rs_1' not found. Items are not persisted when `store` is false."),
        error(400, "Encrypted content is not supported with this model.", param="include"),
    ],
)
def test_reasoning_that_the_server_refuses_is_left_out(wire, refusal):
    def script(asked):
        if len(asked["input"]) == 1:
            return response(reasoning("hidden"), function_call("find", item=1))
        return refusal if "hidden" in str(asked) else response(message("Done."))

    chat = model(wire(script))
    chat(Request.of("Mine?", tools=TOOLS))
    assert chat(after_call("Mine?")).text == "Done."


@pytest.mark.parametrize(
    ("settings", "api"),
    [
        ({}, "responses"),
        ({"base_url": "https://eu.api.openai.com/v1"}, "responses"),
        ({"extra": {"reasoning_effort": "low"}}, "responses"),
        ({"extra": {"frequency_penalty": 0.5}}, "chat"),
        ({"api": "chat"}, "chat"),
        ({"base_url": "http://127.0.0.1:1/api.openai.com/v1"}, "chat"),
    ],
)
def test_which_api_an_address_gets_before_any_call(monkeypatch, settings, api):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-test-123")
    assert ModelRegistry({"actor": Endpoint(model="openai:a", **settings)})["actor"].api == api


@pytest.mark.parametrize(
    "missing",
    [
        error(404, "Not found"),
        error(401, "You have insufficient permissions. Missing scopes: api.responses.write."),
        error(400, "The requested model 'a' is not supported with the Responses API."),
        USE_RESPONSES,
    ],
)
def test_where_it_is_advised_but_missing_tools_are_written_as_text(wire, missing):
    def script(asked):
        if "input" in asked:
            return missing
        return USE_RESPONSES if "tools" in asked else '<tool_call>{"name": "find"}</tool_call>'

    server = wire(script)
    assert model(server, api="auto")(Request.of("Hi", tools=TOOLS)).calls == (("find", "{}"),)
    assert paths(server) == ["completions", "responses", "completions", "completions"]


def test_a_chosen_api_is_kept_and_the_error_names_the_setting(wire):
    only = error(404, "This model is only supported in v1/responses and not in v1/chat/completions")
    server = wire(lambda asked: response(message("Hi.")) if "input" in asked else only)
    with pytest.raises(ModelError, match='api = "responses"'):
        model(server, api="chat")(Request.of("Hi", tools=TOOLS))
    assert "responses" not in paths(server)
    assert model(server, api="auto")(HELLO).text == "Hi."
    assert model(server, api="auto").key(HELLO) == model(server).key(HELLO)


def test_the_fields_of_a_chat_completion_are_translated(wire, caplog):
    server = wire(lambda asked: response(message("One.\nObservation: two")))
    schema = {"name": "reply", "schema": {"type": "object"}, "strict": True}
    named = {"type": "function", "function": {"name": "find"}}
    options = {"response_format": {"type": "json_schema", "json_schema": schema}, "top_p": 0.5}
    options |= {"tool_choice": named, "parallel_tool_calls": False, "verbosity": "low"}
    options |= {"stop": ["Observation:"], "presence_penalty": 1, "user": None}
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
    turns = [{"role": "user", "content": [{"type": "text", "text": "What is it?"}, image]}]
    chat = model(server, extra={"reasoning_effort": "low", "reasoning": {"summary": "auto"}})
    assert chat(Request(turns, TOOLS, max_tokens=1, options=options)).text == "One."
    [asked] = server.requests
    assert [part["type"] for part in asked.pop("input")[0]["content"]] == [
        "input_text",
        "input_image",
    ]
    assert asked == {
        "model": "actor",
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "max_output_tokens": 16,
        "temperature": 0,
        "top_p": 0.5,
        "tools": [{"type": "function", "strict": False, **FIND}],
        "tool_choice": {"type": "function", "name": "find"},
        "parallel_tool_calls": False,
        "text": {"format": {"type": "json_schema", **schema}, "verbosity": "low"},
        "reasoning": {"effort": "low", "summary": "auto"},
    }
    assert "no presence_penalty" in caplog.text
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [named]}}
    chat(Request.of("Hi", tools=TOOLS, options={"tool_choice": allowed}))
    assert server.requests[-1]["tool_choice"]["tools"] == [{"type": "function", "name": "find"}]


def test_a_schema_is_enforced_and_a_refused_temperature_is_dropped(wire):
    refusal = error(400, "Unsupported parameter: 'temperature'.", param="temperature")
    said = response(message('{"sum": 5, "note": null}'))
    server = wire(lambda asked: refusal if "temperature" in asked else said)
    properties = {"sum": {"type": "integer"}, "note": {"type": "string"}}
    schema = {"type": "object", "properties": properties, "required": ["sum"]}
    chat = model(server, json_schema=True, temperature=0.7)
    assert json.loads(chat(Request.of("Add.", schema=schema, sample=3)).text) == {"sum": 5}
    assert server.requests[-1]["text"]["format"]["schema"]["required"] == ["sum", "note"]


def test_usage_is_priced_with_its_cached_tokens(wire):
    prices = {"input_price": 10, "cached_input_price": 1, "output_price": 100}
    reply = model(wire(lambda asked: response(message("Hi."))), **prices)(HELLO)
    assert (reply.prompt_tokens, reply.cached_tokens, reply.output_tokens) == (100, 60, 10)
    assert reply.cost == pytest.approx((40 * 10 + 60 + 10 * 100) / 1e6)


def incomplete(reason, *output):
    return response(*output, status="incomplete", incomplete_details={"reason": reason})


def failed(code):
    return response(status="failed", error={"code": code, "message": "It went wrong."})


@pytest.mark.parametrize(
    ("said", "text", "cut"),
    [
        (incomplete("max_output_tokens", message("One, two")), "One, two", True),
        (incomplete("max_output_tokens", reasoning("hidden")), "", True),
        (response(message("I cannot help.", "refusal")), "I cannot help.", False),
        (response(message("Hm.", phase="commentary"), message("Five.")), "Five.", False),
    ],
)
def test_what_counts_as_the_reply(wire, said, text, cut):
    reply = model(wire(lambda asked: said))(HELLO)
    assert (reply.text, reply.cut) == (text, cut)


@pytest.mark.parametrize(
    ("said", "raised", "attempts"),
    [
        (incomplete("content_filter", message("Well")), RefusedError, 1),
        (failed("invalid_prompt"), RefusedError, 1),
        (failed("bio_policy"), RefusedError, 1),
        (failed("invalid_image"), RefusedError, 1),
        (failed("server_error"), OutageError, 2),
        (failed("rate_limit_exceeded"), OutageError, 2),
        (response(status="cancelled"), OutageError, 2),
        (error(200, "Odd"), OutageError, 2),
        (error(400, "Your input is too large.", code="context_length_exceeded"), ContextError, 1),
        (error(429, "No credit.", code="insufficient_quota"), ModelError, 1),
    ],
)
def test_a_failure_is_retried_only_if_that_can_help(wire, no_waits, said, raised, attempts):
    server = wire(lambda asked: said)
    with pytest.raises(raised) as caught:
        model(server, retries=1)(HELLO)
    assert (caught.type, len(server.requests)) == (raised, attempts)


def test_doctor_says_which_api_took_the_call(wire):
    def script(asked):
        if "input" in asked:
            return response(function_call("get_weather", city="Oslo"))
        return USE_RESPONSES if "tools" in asked else '{"sum": 5}'

    checks = doctor(None, model="openai:actor", base_url=wire(script).url)
    tools = next(check for _, check in checks if check.name == "tool calls")
    assert (tools.status, tools.found) == ("ok", "it called the tool, by the Responses API")
