"""What a stream lets through of a reply that is still being written."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai_wire import BREAK, chunks, message, response, wire_fixture, words  # noqa: F401
from scripted import Raw, error
from test_model_markup import CALLS, TOOLS

from avatar_engine.models.chat import OutageError, Reply, Request
from avatar_engine.models.endpoint import Endpoint
from avatar_engine.models.parsing import parse, parse_compact
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.models.streaming import AnswerFilter, AnswerStream, Listener, listening

HELLO = Request.of("Hello?", answer_prefix="")
TEXT = "One two three four five."


def let_through(written, answers=None, tools=TOOLS, prefix=""):
    """The reply arrives a character at a time. The tools are the caller's, so no words wait."""
    pieces, request = [], Request([], tools, answer_prefix=prefix)
    listener = Listener(None, AnswerStream(pieces.append), ["find"])
    on_text = (answers or AnswerFilter()).on_text(listener, request)
    for end in range(len(written) + 1):
        on_text(written[:end])
    return "".join(pieces)


@pytest.mark.parametrize("before", ["", "I will look.\n", "<think>Hm, so.</think>"])
def test_no_part_of_a_call_gets_through(before):
    for call in [*CALLS.values(), 'find("17", count=2)']:
        if not (before.startswith("I") and call.startswith(("analysis", "<|channel", "<|start"))):
            written = f"{before}{call} "
            assert parse_compact(Reply(written), TOOLS).text.startswith(let_through(written)), call


@pytest.mark.parametrize(
    ("written", "sent"),
    [
        ("<think>Hm, so.</think>\nIt is 17 now", "It is 17"),
        ("[THINK]Hm, so.[/THINK]It is 17 now", "It is 17"),
        ("<thinking>Hm, so.</thinking>It is 17 now", "It is 17"),
        ("It is <think>Hm, so.</think> 17 now", "It is"),
        ("<think>Hm, so.</think><response>It is 17 now", ""),
        ("<|channel|>analysis<|message|>Hm, so it is", ""),
        ("analysisHm, so it is", ""),
        ("If a < b, then [1, 2] and {x} hold", "If a < b, then [1, 2] and {x}"),
        ("答案是十七。<thi", "答案是十七。"),
    ],
)
def test_thinking_is_held_back_and_plain_text_is_not(written, sent):
    assert let_through(written) == sent


def test_the_opening_that_demos_teach_is_dropped():
    assert let_through("Answer: It is 17 now", prefix="Answer:") == "It is 17"


def test_thinking_that_the_template_opens_is_known_from_an_earlier_reply():
    answers, written = AnswerFilter(), Reply("Hm, so.</think>It is 17 now")
    answers.note(written, parse(written, ()))
    assert let_through(written.text, answers) == "It is 17"


@pytest.mark.parametrize("secret", ["sk-test-4f9Qz81LmX27", "Xk29 fjW81 zzP0q 7Hn4"])
def test_no_part_of_a_secret_gets_through(monkeypatch, secret):
    monkeypatch.setattr("avatar_engine.models.keys._forms", [])
    monkeypatch.setenv("STREAMED_PASSWORD", secret)
    sent = let_through(f"Use {secret} to get in, and then do as you please with it.")
    assert sent.startswith("Use [key] to get in")


PARTS = [*CALLS.values(), "<think>Hm.</think>", "It is ", "17. ", "\n", "[", "{ ", "```", "a<b "]
PARTS = [part for part in PARTS if "channel" not in part and "analysis" not in part]


@given(st.lists(st.sampled_from(PARTS) | st.sampled_from(PARTS[-9:]), max_size=5).map("".join))
def test_what_gets_through_is_how_the_answer_begins(written):
    assert parse(Reply(written), TOOLS).text.startswith(let_through(written))


def streamed(server, request=HELLO, **settings):
    endpoint = Endpoint(model="openai:a", base_url=server.url, max_output_tokens=64, **settings)
    model, pieces = ModelRegistry({"actor": endpoint})["actor"], []
    with listening(Listener(model, stream := AnswerStream(pieces.append), ["find"])):
        reply = model(request)
    stream.finish(reply.text)
    assert "".join(pieces) == reply.text
    return reply, pieces


def test_a_stream_adds_up_to_a_whole_reply(wire):
    def made(id, **function):
        return {"tool_calls": [{"index": 0, "id": id, "function": function}]}

    pieces = [{"reasoning_content": "Hm."}, *words(TEXT), made("a", name="find")]
    pieces += [
        made(None, arguments='{"count"'),
        made(None, arguments=": 1}"),
        made("b", name="find"),
    ]
    reply, sent = streamed(wire(lambda asked: chunks(pieces)))
    assert reply == Reply(TEXT, (("find", '{"count": 1}'), ("find", "{}")), "Hm.", False, 300, 7)
    assert len(sent) == 5


def test_the_responses_api_streams_without_its_commentary(wire):
    said = response(message("Let me think about it.", phase="commentary"), message(TEXT))
    reply, sent = streamed(wire(lambda asked: said), api="responses")
    assert (reply.text, reply.cached_tokens, len(sent)) == (TEXT, 60, 5)


@pytest.mark.parametrize(
    "fault",
    [[BREAK], [], [{"error": {"message": "Overloaded", "code": 503}}], ["{"], [[1]]],
    ids=["lost", "ended", "error", "no-json", "no-chunk"],
)
def test_a_retry_goes_on_where_the_stream_broke_off(wire, no_waits, fault):
    attempts = iter([iter([*list(chunks(words(TEXT)))[:3], *fault]), TEXT])
    assert streamed(wire(lambda asked: next(attempts)))[0].text == TEXT


def test_a_retry_that_says_something_else_is_an_outage(wire, no_waits):
    attempts = iter([chunks(["Six ", "seven ", BREAK]), TEXT])
    with pytest.raises(OutageError, match="began differently"):
        streamed(wire(lambda asked: next(attempts)))


@pytest.mark.parametrize(("option", "count"), [("stream", 1), ("stream_options", 5)])
def test_a_server_that_refuses_to_stream_still_answers(wire, option, count):
    refusal = error(400, "Your organization must be verified for this.", param=option)
    reply, sent = streamed(wire(lambda asked: refusal if option in asked else TEXT))
    assert (reply.text, len(sent)) == (TEXT, count)


def test_a_server_that_ignores_the_wish_answers_in_one_piece(wire):
    whole = Raw(200, {"choices": [{"message": {"content": TEXT}}]})
    assert streamed(wire(lambda asked: whole))[1] == [TEXT]
