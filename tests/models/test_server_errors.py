"""Each provider's way of saying that something failed, in its own words, from a scripted server."""

import itertools
import json
from pathlib import Path

import pytest
from conftest import avatar_json, learner, model_options, numbered, sql, with_model
from hypothesis import given
from hypothesis import strategies as st
from scripted import Raw, Server, advice, call, error

import avatar_engine as ae
from avatar_engine.config import Settings
from avatar_engine.models.budget import Budget
from avatar_engine.models.chat import ContextError, ModelError, OutageError, RefusedError, Request
from avatar_engine.models.registry import ModelRegistry

WRITTEN = '{"name": "find", "arguments": {"item": 7}}'
TOOLS = [{"type": "function", "function": {"name": "find", "parameters": {"properties": {}}}}]
BOTH = pytest.mark.parametrize("spec", ["openai:actor", "dspy:openai/actor"])


@pytest.fixture(autouse=True)
def _key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-test-123")


@pytest.fixture
def pauses(monkeypatch):
    """The waits that were asked for. None is really made."""
    asked = []
    monkeypatch.setattr(Budget, "pause", lambda self, seconds: asked.append(seconds))
    return asked


def model(server, spec="openai:actor", **role):
    settings = Settings(model=spec, base_url=server.url, roles={"actor": role})
    return ModelRegistry(settings.endpoints(None))["actor"]


def in_turn(*replies):
    """A script that gives these replies, and then the last one again."""
    turns = iter(replies)
    return lambda asked: next(turns, replies[-1])


def ended(reason, **more):
    """A completion with no message."""
    return Raw(200, {"model": "actor", "choices": [{"index": 0, "finish_reason": reason, **more}]})


def google(status, message, **more):
    return Raw(status, [{"error": {"code": status, "message": message, **more}}])


def routed(status, inner):
    return error(status, "Provider returned error", metadata={"raw": json.dumps(inner.body)})


def find(item: int) -> str:
    """Look an item up."""
    return f"w{item}x"


GROQ = error(400, "Failed to call a function.", code="tool_use_failed", failed_generation=WRITTEN)
MALFORMED = {
    "groq": GROQ,
    "groq-parse": error(400, "Parsing failed.", code="output_parse_failed"),
    "ollama": error(500, f"error parsing tool call: raw='{WRITTEN}', err=invalid character"),
    "ollama-quoting": error(500, "error parsing tool call: raw='does not support tools', err=EOF"),
    "ollama-xml": error(500, "XML syntax error on line 8: element <function> closed by </p>"),
    "ollama-json": error(500, "invalid character ']' after object key:value pair"),
    "llama.cpp": error(500, "Failed to parse input at pos 395: <|tool_call_start|>[find("),
    "llama.cpp-peg": error(500, "The model produced output that does not match the expected form"),
    "vllm": error(500, "unexpected tokens remaining in message header: Some(to=functions.find)"),
    "azure": error(500, "The model produced invalid content.", type="model_error"),
    "bedrock": error(424, "Model produced invalid sequence as part of ToolUse."),
    "gemini": ended("function_call_filter: MALFORMED_FUNCTION_CALL"),
    "openrouter-gemini": ended("error", native_finish_reason="MALFORMED_FUNCTION_CALL"),
    "openrouter-choice": ended("error", error={"code": 502, "message": "tool_use_failed"}),
    "inside-200": Raw(200, GROQ.body),
}


@BOTH
@pytest.mark.parametrize("said", MALFORMED.values(), ids=MALFORMED)
def test_a_call_that_the_server_rejects_is_a_billed_malformed_call(serve, no_waits, spec, said):
    server = serve(lambda asked: said)
    reply = model(server, spec, input_price=1, output_price=1)(Request.of("Hi", tools=TOOLS))
    [made] = reply.calls
    with pytest.raises(json.JSONDecodeError):
        json.loads(made.arguments)
    assert (reply.text, reply.cost > 0, len(server.requests)) == ("", True, 1)


def test_a_rejected_call_is_known_in_a_body_with_no_error_field(serve):
    server = serve(lambda asked: Raw(422, {"message": "it resulted in an invalid tool generation"}))
    [made] = model(server)(Request.of("Hi", tools=TOOLS)).calls
    assert "rejected" in made.arguments


@pytest.mark.slow
@pytest.mark.parametrize("said", [GROQ, routed(400, GROQ), MALFORMED["ollama"]])
def test_a_rejected_call_is_scored_never_run_and_not_asked_again(serve, no_waits, said):
    server = serve(lambda asked: "no idea" if asked.results else said)
    task = numbered(2, 2, tools=[find])
    with_model(task, server, out="run", epochs=0, max_calls=3, concurrency=1)
    assert ae.resume("run", task=task, max_calls=50).record.val == 0
    assert sql("SELECT DISTINCT tool, error FROM steps") == [("find", "malformed")]
    assert len(server.requests) == len({json.dumps(asked) for asked in server.requests}) == 4


LIMIT = "Could not finish the message because max_tokens or model output limit was reached."


@BOTH
@pytest.mark.parametrize("said", [error(400, LIMIT), ended("length"), ended("model_length")])
def test_a_cut_reply_is_one_however_it_is_reported(serve, no_waits, spec, said):
    server = serve(lambda asked: said)
    reply = model(server, spec)(Request.of("Hi"))
    assert (reply.text, reply.cut, len(server.requests)) == ("", True, 1)
    assert reply.usage.tokens > 0


def test_doctor_takes_a_cut_reply_for_thinking(serve):
    checks = avatar_json("doctor", *model_options(serve(lambda asked: error(400, LIMIT))))["checks"]
    [cap] = [check for check in checks if check["name"] == "output cap"]
    assert "max_output_tokens" in cap["advice"]


def test_doctor_takes_no_rejected_call_for_a_valid_one(serve):
    written = '{"name": "get_weather", "arguments": {"city": "Oslo"}}'
    said = error(400, code="tool_use_failed", failed_generation=written)
    server = serve(lambda asked: said if "Oslo" in asked.text else '{"sum": 5}')
    checks = avatar_json("doctor", *model_options(server))["checks"]
    assert [c["found"] for c in checks if c["name"] == "tool calls"] == ["it made no valid call"]


@pytest.mark.parametrize("said", [ended("stop"), error(400, code="json_validate_failed")])
def test_a_reply_with_nothing_in_it_is_an_empty_reply(serve, no_waits, said):
    reply = model(serve(lambda asked: said))(Request.of("Hi"))
    assert (reply.text, reply.calls, reply.cut) == ("", (), False)


def test_a_call_that_was_cut_before_its_arguments_is_not_valid(serve):
    server = serve(lambda asked: {**call("find", ""), "finish": "length"})
    assert model(server)(Request.of("Hi", tools=TOOLS)).calls == (("find", ""),)


FILTERED = {
    "gemini": ended("content_filter: PROHIBITED_CONTENT"),
    "gemini-plain": ended("SAFETY"),
    "anthropic": {"content": "I", "finish": "refusal"},
    "openrouter": error(403, 'm requires moderation on OpenAI. Your input was flagged for "x".'),
    "inside-200": Raw(200, {"error": {"code": "content_filter", "message": "no"}}),
}


@BOTH
@pytest.mark.parametrize("said", FILTERED.values(), ids=FILTERED)
def test_a_content_filter_refuses_once(serve, no_waits, spec, said):
    server = serve(lambda asked: said)
    with pytest.raises(RefusedError):
        model(server, spec)(Request.of("Hi"))
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("candidate", "refused"), [("MALFORMED_FUNCTION_CALL", False), ("PROHIBITED_CONTENT", True)]
)
def test_geminis_own_api_under_dspy(serve, monkeypatch, candidate, refused):
    monkeypatch.setenv("GEMINI_API_KEY", "test-key-123")
    server = serve(lambda asked: Raw(200, {"candidates": [{"finishReason": candidate}]}))
    gemini = model(server, "dspy:gemini/gemini-2.5-flash", base_url=server.url)
    if refused:
        with pytest.raises(RefusedError):
            gemini(Request.of("Hi"))
    else:
        assert len(gemini(Request.of("Hi")).calls) == 1
    assert len(server.requests) == 1


@BOTH
def test_a_reply_that_the_server_broke_off_is_asked_again(serve, no_waits, spec):
    server = serve(in_turn({"content": "It is", "finish": "insufficient_system_resource"}, "Oslo"))
    assert model(server, spec)(Request.of("Hi")).text == "Oslo"


RETRY_INFO = {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "37s"}


@pytest.mark.parametrize(
    ("said", "seconds"),
    [
        (google(429, "You exceeded your current quota.", details=[RETRY_INFO]), 37),
        (error(429, "Rate limit reached. Please try again in 1m7.5s."), 67.5),
        (error(429, "Please retry after 21 seconds."), 21),
        (error(402, "Too many calls in flight", {"Retry-After": "9"}), 9),
    ],
)
def test_a_wait_that_the_body_asks_for_is_made(serve, pauses, said, seconds):
    assert model(serve(in_turn(said, "Hi")))(Request.of("Hi")).text == "Hi"
    assert pauses == [pytest.approx(seconds + 0.15, abs=0.15)]


@BOTH
@pytest.mark.parametrize("retries", [1, 4, 6])
@pytest.mark.parametrize("said", [error(429), Raw(200, {"error": {"code": 429, "message": "no"}})])
def test_a_rate_limit_with_no_hint_is_outlasted_for_a_minute(serve, pauses, spec, retries, said):
    server = serve(lambda asked: said if sum(pauses) <= 60 else "Hi")
    assert model(server, spec, retries=retries)(Request.of("Hi")).text == "Hi"
    server.script, server.requests = lambda asked: said, []
    with pytest.raises(OutageError):
        model(server, spec, retries=retries)(Request.of("Hi"))
    assert len(server.requests) == retries + 1


@pytest.mark.parametrize(
    ("said", "advised"),
    [
        (google(400, "API key not valid. Please pass a valid API key."), "Check the key"),
        (google(400, "No.", details=[{"reason": "API_KEY_INVALID"}]), "Check the key"),
        (Raw(400, {"code": "invalid-argument", "error": "Incorrect API key provided"}), "the key"),
        (Raw(200, {"error": {"code": 401, "message": "No auth"}}), "Check the key"),
        (error(429, "Suspended", type="exceeded_current_quota_error"), "add credit"),
        (Raw(200, {"error": "Unexpected endpoint or method. (POST /chat/completions)"}), "/v1."),
        (error(400, "a/b is not a valid model ID"), "model's name"),
    ],
)
def test_what_no_call_can_get_past_stops_at_once(serve, no_waits, said, advised):
    server = serve(lambda asked: said)
    with pytest.raises(ModelError, match=advised):
        model(server)(Request.of("Hi"))
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "said",
    [
        google(
            400, "The input token count (9000) exceeds the maximum number of tokens allowed (4096)."
        ),
        error(400, "prompt is too long: 9000 tokens > 4096 maximum"),
        error(400, "This model's maximum prompt length is 4096 but the request contains 9000"),
        error(422, "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4096."),
        Raw(400, {"message": "too large for model with 4096 maximum context length"}),
        Raw(400, {"error": "greater than the context length (n_keep: 9000>= n_ctx: 4096)."}),
        Raw(200, {"error": {"code": 400, "message": "The maximum context length is 4096 tokens"}}),
    ],
    ids=["gemini", "anthropic", "xai", "together", "mistral", "lm-studio", "inside-200"],
)
def test_a_prompt_that_is_too_long_tells_the_window(serve, no_waits, said):
    chat = model(serve(lambda asked: said))
    with pytest.raises(ContextError):
        chat(Request.of("word " * 9000))
    assert chat.window == 4096


@pytest.mark.slow
@pytest.mark.parametrize(
    "said",
    [
        error(400, "Function tools with reasoning_effort are not supported for gpt-5.4."),
        error(404, "No endpoints found that support tool use."),
        google(400, "Function calling is not enabled for models/gemma-3-27b-it"),
        error(400, "Unrecognized request argument supplied: tools"),
        error(400, "This model doesn't support tool use."),
        error(400, "x/y is not supported for JSON mode/function calling"),
        error(500, "Conversation roles must alternate user/assistant/user/assistant/..."),
    ],
)
def test_an_agent_runs_by_the_text_protocol_where_tools_are_refused(serve, no_waits, said):
    def script(asked):
        if "tools" in asked:
            return said
        if "<tool_response>" in asked.text:
            return asked["messages"][-1]["content"].split("\n")[1]
        return f"<tool_call>{WRITTEN.replace('7', str(asked.number))}</tool_call>"

    server = serve(script)
    run = with_model(numbered(2, 2, tools=[find]), server, epochs=0, concurrency=1)
    assert (run.record.val, len(server.requests)) == (1, 5)


@BOTH
@pytest.mark.parametrize(
    "said",
    [
        error(400, "System role not supported"),
        error(500, "System role not supported"),
        error(400, "Developer instruction is not enabled for models/gemma-3-27b-it"),
        error(400, "Unsupported value: 'messages[0].role' does not support 'system' with this."),
        error(400, "Only user and assistant roles are supported!"),
    ],
)
def test_a_refused_system_text_opens_the_first_user_turn(serve, no_waits, spec, said):
    server = serve(lambda asked: said if asked.system else asked.query)
    chat = model(server, spec, tool_protocol="text")
    for query in ("One?", "Two?"):
        turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": query}]
        assert chat(Request(turns)).text == f"Be brief.\n\n{query}"
    assert len(server.requests) == 3


@BOTH
@pytest.mark.parametrize(
    "query",
    [
        "At what temperature does a seed burn?",
        "Why is it that temperature is not supported here?",
        "What is the context window of a house?",
        "My server says System role not supported",
        "Is insufficient_quota an error of mine?",
        "Explain this: error parsing tool call",
        "This model does not support tools at all",
    ],
)
@pytest.mark.parametrize("refusal", ["We cannot process '{}'.", "Blocked: {}"])
def test_a_refusal_that_quotes_the_query_changes_nothing(serve, no_waits, spec, query, refusal):
    server = serve(in_turn(error(400, refusal.format(query)), "Hi"))
    chat = model(server, spec, temperature=0.5)
    system = {"role": "system", "content": "Be brief."}
    with pytest.raises(RefusedError):
        chat(Request([system, {"role": "user", "content": query}], TOOLS, sample=1))
    chat(Request([system, {"role": "user", "content": "Hi"}], TOOLS, sample=1))
    first, second = server.requests
    assert (first.keys(), first.system) == (second.keys(), second.system)


def test_a_mere_mention_of_an_option_does_not_drop_it(serve):
    server = serve(lambda asked: error(400, "Questions on body temperature are against our rules"))
    with pytest.raises(RefusedError):
        model(server)(Request.of("Hi"))
    assert len(server.requests) == 1


MISTRAL = {"detail": [{"loc": ["body", "seed"], "msg": "Extra inputs are not permitted"}]}


@pytest.mark.parametrize(
    ("option", "said"),
    [
        ("temperature", error(400, "`temperature` is deprecated for this model.")),
        ("temperature", error(400, "invalid temperature: only 1 is allowed for this model")),
        ("temperature", error(400, "Only the default value is taken.", param="temperature")),
        ("temperature", routed(400, error(400, "Unsupported parameter: 'temperature'"))),
        ("seed", google(400, 'Invalid JSON payload received. Unknown name "seed": Cannot find')),
        ("seed", Raw(422, {"object": "error", "message": MISTRAL})),
        ("response_format", error(400, "This response_format type is unavailable now")),
        ("response_format", error(400, "This model does not support response format `json_sc`")),
    ],
)
def test_an_error_about_an_option_drops_that_one(serve, option, said):
    server = serve(lambda asked: said if option in asked else "{}")
    chat = model(server, temperature=0.5, json_schema=True)
    chat(Request.of("Hi", sample=1, schema={"type": "object", "properties": {}}))
    first, second = server.requests
    assert first.keys() - second.keys() == {option}


def test_no_error_body_ends_in_a_traceback():
    names = ["error", "message", "code", "detail", "details", "metadata", "raw", "param", "usage"]
    names += ["choices", "finish_reason", "content", "tool_calls", "failed_generation"]
    bodies = st.recursive(
        st.none() | st.sampled_from([429, 200, "length", "error", "tool_use_failed", "{", ""]),
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(names), inner),
        max_leaves=8,
    )
    with Server(None) as server:
        chat = model(server, retries=0)

        @given(st.sampled_from([200, 200, 400, 429, 500]), bodies)
        def check(status, body):
            server.script = lambda asked: Raw(status, json.dumps(body))
            try:
                assert chat(Request.of("Hi")).usage.calls == 1
            except ae.AvatarError as failed:
                assert server.url in str(failed)

        check()
        server.shutdown()


def cached_usage(read, written):
    details = {"cached_tokens": read, "cache_write_tokens": written}
    return {"prompt_tokens": 1000, "completion_tokens": 10, "prompt_tokens_details": details}


APART = {"cache_read_input_tokens": 600, "cache_creation_input_tokens": 300}


@pytest.mark.parametrize(
    ("spec", "usage", "prices", "cost"),
    [
        ("openai:actor", cached_usage(0, 800), {}, 200 + 1000),
        ("dspy:openai/actor", cached_usage(0, 800), {}, 200 + 1000),
        ("openai:actor", cached_usage(600, 300), {"cached_input_price": 0.1}, 100 + 60 + 375),
        ("openai:actor", cached_usage(600, 300), {"cache_write_price": 2}, 100 + 600 + 600),
        ("openai:actor", {"prompt_tokens": 100, "completion_tokens": 10, **APART}, {}, 700 + 375),
    ],
)
def test_cached_tokens_have_their_own_prices(serve, spec, usage, prices, cost):
    server = serve(lambda asked: {"content": "Hi", "usage": usage})
    reply = model(server, spec, input_price=1, output_price=3, **prices)(Request.of("Hi"))
    assert (reply.usage.tokens, reply.cost) == (1010, pytest.approx((cost + 30) / 1e6))


def test_the_cost_limit_holds_when_every_prompt_is_written_to_the_cache(serve):
    def script(asked):
        size = len(asked.text)
        paid.append(1.25 * size / 1000)
        details = {"cache_write_tokens": size}
        usage = {"prompt_tokens": size, "completion_tokens": 1, "prompt_tokens_details": details}
        return {"content": learner(asked), "usage": usage}

    paid, task = [], numbered(instructions="7" * 2000)
    roles = {"actor": {"input_price": 1000, "output_price": 0}}
    run = with_model(task, serve(script), epochs=0, max_cost=15.2, roles=roles)
    assert 10 < sum(paid) == pytest.approx(run.record.total.cost)
    assert sum(paid) <= 15.2


def test_no_empty_text_is_sent_beside_tool_calls(serve):
    server = serve(lambda asked: learner(asked) if asked.results else call("find", item=1))
    with_model(numbered(1, 1, tools=[find]), server, epochs=0)
    [turn] = [message for message in server.requests[-1]["messages"] if "tool_calls" in message]
    assert turn["content"] is None


def objects_in(schema):
    if schema.get("type") == "object":
        yield schema
    inner = [*schema.get("properties", {}).values(), *schema.get("anyOf", ())]
    for part in itertools.chain(inner, [schema["items"]] if "items" in schema else []):
        yield from objects_in(part)


def test_a_schema_is_sent_in_the_strict_form_and_the_reply_read_back(serve):
    def script(asked):
        if asked["model"] == "coach":
            return advice("Care helps.", tools=json.dumps({"find": "Finds it."}), signals=None)
        return learner(asked)

    server, roles = serve(script), {"comparator": {"json_schema": True}}
    with_model(
        numbered(tools=[find]), server, comparator_model="openai:coach", epochs=1, roles=roles
    )
    [asked] = server.to("coach")
    sent = asked["response_format"]["json_schema"]
    assert sent["strict"] is True
    for found in objects_in(sent["schema"]):
        assert (found["additionalProperties"], found["required"]) == (False, [*found["properties"]])
    assert "Finds it." in json.dumps(server.to("actor"))


def test_names_that_only_look_like_secrets_are_sent(serve):
    server, extra = serve(lambda asked: "Hi"), {"prompt_cache_key": "mine", "eos_token": "</s>"}
    model(server, extra=extra, chat_template_kwargs={"enable_thinking": False})(Request.of("Hi"))
    [asked] = server.requests
    assert extra.items() <= asked.items()
    assert asked["chat_template_kwargs"] == {"enable_thinking": False}


@pytest.mark.parametrize("name", ["token", "accessToken"])
def test_a_token_among_the_extra_fields_is_refused(serve, name):
    with pytest.raises(ae.InputError, match="would be saved"):
        with_model(numbered(), serve(learner), roles={"actor": {"extra": {name: "hf_12345678"}}})


def test_the_reply_cache_of_an_earlier_release_is_used():
    settings = Settings(model="openai:actor", base_url="http://127.0.0.1:9/v1")
    models = ModelRegistry(settings.endpoints(None))
    Path("replies.jsonl").write_text(
        '["c67277ee9eb47487a26eec4871080e5d", ["Oslo", [], "", false, 9, 1, 0.5, null]]'
    )
    models.reply_cache.keep_in(Path("replies.jsonl"))
    turn = {"role": "assistant", "content": "", "tool_calls": call("find", item=7)["tool_calls"]}
    request = Request([{"role": "user", "content": "Hi"}, turn], TOOLS)
    assert models["actor"].key(request) == "c67277ee9eb47487a26eec4871080e5d"
    reply = models["actor"](request)
    assert (reply.text, reply.usage) == ("Oslo", (1, 10, 0.5))
