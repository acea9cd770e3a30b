"""Traces. But for the first test's, they are written here in each exporter's form."""

import copy
import csv
import json
import random
import re
import zipfile
from pathlib import Path

import openai
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import sql, write_jsonl
from hypothesis import given
from hypothesis import strategies as st
from scripted import call

import avatar_engine as ae
from avatar_engine.data.logs import read_log, read_logs

WHERE = {"city": "Oslo"}
SKY = {"name": "sky", "description": "The weather.", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": SKY}]
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", **call("sky", **WHERE)},
    {"role": "tool", "tool_call_id": "x", "content": "wet"},
    {"role": "assistant", "content": "Yes."},
]
TURNS = [(CHAT[:2], CHAT[2]), (CHAT[:4], CHAT[4])]


@pytest.mark.slow
def test_a_real_instrumentations_spans_import_with_their_calls_and_tokens(serve, monkeypatch):
    from opentelemetry.instrumentation.genai.openai import OpenAIInstrumentor
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

    def model(asked):
        reply = {"content": "Yes."} if asked.results else call("sky", **WHERE)
        return reply | {
            "usage": {"prompt_tokens": 50 * len(asked["messages"]), "completion_tokens": 7}
        }

    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "span_only")
    provider, instrumentor = TracerProvider(shutdown_on_exit=False), OpenAIInstrumentor()
    client = openai.OpenAI(base_url=serve(model).url, api_key="none")
    with Path("spans.log").open("w") as out, client:
        provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter(out=out)))
        instrumentor.instrument(tracer_provider=provider)
        try:
            for query in ("Rain?", "Snow?"):
                print("[INFO] a request came in", file=out)
                with provider.get_tracer("app").start_as_current_span("request"):
                    messages = [CHAT[0], {"role": "user", "content": query}]
                    reply = client.chat.completions.create(
                        model="m", messages=messages, tools=TOOLS
                    )
                    messages += [reply.choices[0].message, CHAT[3]]
                    client.chat.completions.create(model="m", messages=messages, tools=TOOLS)
        finally:
            instrumentor.uninstrument()

    ae.import_logs("spans.log")
    assert sql("SELECT query, answer, model_calls, tokens, output_tokens FROM trajectories") == [
        ("Rain?", "Yes.", 2, 314, 14),
        ("Snow?", "Yes.", 2, 314, 14),
    ]
    steps = sql("SELECT tool, arguments, observation, tokens FROM steps")
    assert steps == [("sky", json.dumps(WHERE), "wet", 107)] * 2
    roles = sql("SELECT role FROM messages WHERE trajectory_id = 1 ORDER BY message")
    assert roles == [(message["role"],) for message in CHAT]


def wrapped(value):
    if isinstance(value, dict):
        return {"kvlistValue": {"values": attributes(value)}}
    if isinstance(value, list):
        return {"arrayValue": {"values": [*map(wrapped, value)]}}
    kind = {int: "intValue", float: "doubleValue", str: "stringValue"}[type(value)]
    return {kind: str(value) if kind == "intValue" else value}


def attributes(fields):
    return [{"key": key, "value": wrapped(x)} for key, x in fields.items() if x is not None]


def span(time, fields, parent="1", trace="ab", **more):
    """Its id is its start, in seconds after the root's."""
    start = (1_700_000_000 + time) * 10**9
    times = {"startTimeUnixNano": str(start), "endTimeUnixNano": str(start + 10**9 // 2)}
    ids = {"traceId": trace, "spanId": str(time + 1), "parentSpanId": parent if time else ""}
    return {"name": f"span {time}", "attributes": attributes(fields), **ids, **times, **more}


def batch(*spans):
    return {"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}


def events(*records):
    listed = [
        {
            "timeUnixNano": "1",
            "traceId": "ab",
            "spanId": id,
            "eventName": name,
            "body": wrapped(body),
        }
        for id, name, body in records
    ]
    return {"resourceLogs": [{"scopeLogs": [{"logRecords": listed}]}]}


def flattened(value, prefix):
    if not isinstance(value, dict | list):
        return {prefix: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, inner in items for k, v in flattened(inner, f"{prefix}.{key}").items()}


def with_parts(message):
    parts = [
        {"type": "tool_call", "id": c["id"], **c["function"]} for c in message.get("tool_calls", ())
    ]
    if message["role"] == "tool":
        parts = [{"type": "tool_call_response", "id": "x", "response": message["content"]}]
    return {
        "role": message["role"],
        "parts": parts or [{"type": "text", "content": message["content"]}],
    }


USAGE = {"gen_ai.usage.input_tokens": 10, "gen_ai.usage.output_tokens": 2}
CHATTING = {"gen_ai.operation.name": "chat", **USAGE}
GOOD = {"gen_ai.evaluation.name": "good", "gen_ai.evaluation.score.value": 1.0}


def chat(asked, reply):
    messages = {"input": asked, "output": [reply]}
    return CHATTING | {f"gen_ai.{k}.messages": [*map(with_parts, v)] for k, v in messages.items()}


def tool(name="sky", result="wet", **more):
    fields = {"name": name, "call.arguments": json.dumps(WHERE), "call.result": result, **more}
    return {"gen_ai.operation.name": "execute_tool", **flattened(fields, "gen_ai.tool")}


def otel(model, run=None):
    first, second = (model(*turn) for turn in TURNS)
    spans = batch(span(3, second), span(2, run or tool()), span(1, first), span(0, {}))
    return [spans, events(("1", "gen_ai.evaluation.result", GOOD))]


def in_log_records():
    records = []
    for id, (asked, reply) in zip("24", TURNS, strict=True):
        records += [
            (id, f"gen_ai.{m['role']}.message", {"id": m.get("tool_call_id"), **m}) for m in asked
        ]
        records.append((id, "gen_ai.choice", {"index": 0, "message": reply}))
    return [events(*records), *otel(lambda *_: CHATTING)]


def indexed(asked, reply):
    usage = {"gen_ai.usage.prompt_tokens": 10, "gen_ai.usage.completion_tokens": 2}
    return usage | flattened({"prompt": asked, "completion": [reply]}, "gen_ai")


def openinference(asked, reply):
    def own(message):
        calls = [{"tool_call": each} for each in message.get("tool_calls", ())]
        return {"message": message | {"tool_calls": calls}}

    fields = {"input_messages": [*map(own, asked)], "output_messages": [own(reply)]}
    fields["token_count"] = {"prompt": 10, "completion": 2}
    return {"openinference.span.kind": "LLM", **flattened(fields, "llm")}


def moment(second, milliseconds=0):
    return f"2025-01-01 00:00:0{second}.{milliseconds:03}000"


def langfuse():
    def observation(time, kind, given, output, **more):
        about = {"id": str(time), "trace_id": "ab", "parent_observation_id": "0" if time else ""}
        about |= {"type": kind, "start_time": moment(time), "end_time": moment(time, 500)}
        return about | {
            "name": "sky",
            "input": json.dumps(given),
            "output": json.dumps(output),
            **more,
        }

    usage = {"input": 4, "input_cached_tokens": 6, "output": 2, "total": 12}
    return [
        observation(0, "SPAN", {"args": ["Rain?"], "kwargs": {}}, "Yes."),
        observation(1, "GENERATION", *TURNS[0], usage_details=usage),
        observation(2, "TOOL", {"args": [], "kwargs": WHERE}, "wet"),
        observation(3, "GENERATION", *TURNS[1], usage_details=usage),
        {"id": "s", "trace_id": "ab", "name": "good", "value": 1, "data_type": "BOOLEAN"},
    ]


def langfuse_api():
    def camel(row):
        return {k[0] + k.title().replace("_", "")[1:]: v for k, v in row.items()}

    *observations, score = map(camel, langfuse())
    return [{"id": "ab", "timestamp": moment(0), "observations": observations, "scores": [score]}]


def langsmith():
    def run(time, kind, inputs, outputs, **more):
        about = {"id": str(time), "trace_id": "0", "parent_run_id": "0" if time else None}
        about |= {"run_type": kind, "start_time": moment(time), "end_time": moment(time, 500)}
        return about | {"name": "sky", "inputs": inputs, "outputs": outputs, **more}

    def llm(time, asked, reply):
        outputs, usage = (
            {"choices": [{"message": reply}]},
            {"prompt_tokens": 10, "completion_tokens": 2},
        )
        return run(time, "llm", {"messages": asked}, outputs, **usage)

    stats = {"good": {"n": 1, "avg": 1.0, "values": {}}}
    return [
        llm(3, *TURNS[1]),
        run(2, "tool", WHERE, {"output": "wet"}),
        llm(1, *TURNS[0]),
        run(0, "chain", {"question": "Rain?"}, {"answer": "Yes."}, feedback_stats=stats),
    ]


def mlflow():
    def own(time, kind, inputs, outputs, **more):
        fields = {"spanType": kind, "spanInputs": inputs, "spanOutputs": outputs, **more}
        quoted = {f"mlflow.{name}": json.dumps(value) for name, value in fields.items()}
        return span(time, {}, name="sky") | {"attributes": quoted}

    def llm(time, asked, reply):
        usage = {"chat.tokenUsage": {"input_tokens": 10, "output_tokens": 2}}
        return own(
            time, "CHAT_MODEL", {"messages": asked}, {"choices": [{"message": reply}]}, **usage
        )

    spans = [own(0, "AGENT", {"q": "Rain?"}, "Yes."), llm(1, *TURNS[0]), llm(3, *TURNS[1])]
    judged = [
        {"assessment_name": "good", "feedback": {"value": "yes"}},
        {"assessment_name": "good", "feedback": {"value": "no"}, "valid": False},
    ]
    info = {"trace_id": "tr-1", "assessments": judged}
    return [{"info": info, "data": {"spans": [*spans, own(2, "TOOL", WHERE, "wet")]}}]


EXPORTS = {
    "genai": otel(chat),
    "log records": in_log_records(),
    "indexed": otel(indexed),
    "openinference": otel(openinference, {"openinference.span.kind": "TOOL", "tool.name": "sky"}),
    "langfuse": langfuse(),
    "langfuse api": langfuse_api(),
    "langsmith": langsmith(),
    "langsmith tree": [langsmith()[-1] | {"child_runs": langsmith()[:-1]}],
    "mlflow": mlflow(),
}


def read(*rows):
    write_jsonl(Path("traces.jsonl"), rows)
    return read_log(Path("traces.jsonl"), (0, 1))


def assert_is_the_chat(logs):
    [(_, done, instructions, *_)] = logs
    assert (instructions, done.query, done.answer, done.score) == ("Be brief.", "Rain?", "Yes.", 1)
    assert [message.role for message in done.messages] == [message["role"] for message in CHAT]
    steps = [(s.tool, s.arguments, s.observation, s.tokens, s.seconds) for s in done.steps]
    assert steps == [("sky", WHERE, "wet", 12, 0.5)]
    assert (done.usage.calls, done.usage.tokens, done.output_tokens, done.seconds) == (
        2,
        24,
        4,
        3.5,
    )


@pytest.mark.parametrize("form", EXPORTS)
def test_each_export_gives_the_same_trajectory(form):
    assert_is_the_chat(read(*EXPORTS[form]))


def test_tables_and_several_files_hold_one_trace():
    def cells(rows):
        names = dict.fromkeys(name for row in rows for name in row)
        return [
            {name: json.dumps(x) if isinstance(x := row.get(name), dict) else x for name in names}
            for row in rows
        ]

    pq.write_table(pa.Table.from_pylist(cells(langsmith())), "runs.parquet")
    assert_is_the_chat(read_log(Path("runs.parquet"), (0, 1)))

    *observations, score = langfuse()
    write_jsonl(Path("export/scores/1.jsonl"), [score])
    write_jsonl(Path("export/manifest.json"), [{"files": 3}])
    for number, rows in enumerate((observations[:2], observations[1:])):
        with Path(f"export/{number}.csv").open("w", newline="") as file:
            (writer := csv.DictWriter(file, cells(rows)[0])).writeheader()
            writer.writerows(cells(rows))
    assert_is_the_chat(*read_logs([Path("export")], (0, 1)).values())


def say(role, text):
    return {"role": role, "content": text}


def test_side_calls_and_called_agents_stay_apart_from_the_conversation():
    guard = chat([say("system", "Is it safe?"), CHAT[1]], say("assistant", "safe"))
    title = chat([say("user", "Give this a title")], say("assistant", "Weather"))
    inner = chat([say("user", "Look outside")], say("assistant", "wet"))
    failure = {"status": {"code": 2, "message": "no disk"}}
    [logged] = read(
        batch(
            span(0, {}),
            span(1, chat(*TURNS[0])),
            span(2, chat(*TURNS[0]), parent="2"),  # a second instrumentation of the same call
            span(3, guard),
            span(4, tool()),
            span(5, inner, parent="5"),
            span(6, chat(*TURNS[1])),
            span(7, tool("save", None), **failure),
            span(8, title),
        )
    )
    done = logged.trajectory
    assert (logged.instructions, done.query, done.answer) == ("Be brief.", "Rain?", "Yes.")
    assert [(s.tool, s.observation, s.error) for s in done.steps] == [
        ("sky", "wet", None),
        ("save", "no disk", "exception"),
    ]
    aside = [m.text for m in done.messages if m.agent and m.role == "assistant"]
    assert (aside, done.usage.calls) == (["safe", "Weather"], 5)
    [result] = [result for m in done.messages for result in m.results if result.inner]
    assert [message.text for message in result.inner] == ["Look outside", "wet"]


@given(st.lists(st.sampled_from(["call", "same call", "talk"]), max_size=6), st.randoms())
def test_history_is_kept_once_however_much_of_it_each_call_repeats(moves, rng):
    whole, spans = [*CHAT[:2]], []
    for number, move in enumerate([*moves, "talk"], 1):
        reply, answer = say("assistant", f"Reply {number}"), say("user", "Go on")
        if move != "talk":
            reply = {"role": "assistant", **call("sky", n=number if move == "call" else 0)}
            answer = say("tool", f"Result {number}")
        start = rng.randrange(2, len(whole) - 1) if number > 1 and "same call" not in moves else 2
        asked = whole if rng.random() < 0.5 else [*whole[:2], *whole[start + start % 2 :]]
        spans.append(span(number, chat(asked, reply)))
        whole = [*whole, reply, answer]
    rng.shuffle(spans)
    [logged] = read(batch(*spans))
    said = [(message.role, message.text) for message in logged.trajectory.messages]
    assert said == [(message["role"], message["content"] or "") for message in whole[:-1]]


def test_the_reward_is_a_named_score_and_the_rest_is_feedback(caplog):
    def score(name, value, **more):
        return {"traceId": "ab", "name": name, "value": value, "dataType": "NUMERIC", **more}

    rows = [*langfuse()[:-1], score("delay", 3), score("good", 1), score("good", 0, comment="Curt")]
    rows += [
        score("mood", 2, dataType="CATEGORICAL", stringValue="sad"),
        score("good", 1, traceId="?"),
    ]
    [logged] = read(*rows, score("output", "No.", dataType="CORRECTION"))
    done = logged.trajectory
    assert (done.score, done.feedback, logged.example.answer) == (0.5, "mood: sad\nCurt", "No.")
    assert "give --score: delay" in caplog.text and "no trace in these files" in caplog.text
    [[logged]] = read_logs([Path("traces.jsonl")], (1, 5), "delay").values()
    assert logged.trajectory.score == 0.5
    for name, said in (("delay", "--reward-range"), ("god", "Did you mean 'good'")):
        with pytest.raises(ae.InputError, match=said):
            ae.import_logs("traces.jsonl", score=name)


def test_a_trace_that_cannot_be_used_is_named_and_the_rest_is_read(caplog):
    others = [
        span(1, CHATTING, trace="c1"),
        span(0, {"http.route": "/"}, trace="c2"),
        {"name": "?"},
    ]
    late = span(1, chat(*TURNS[0]), trace="c3", startTimeUnixNano="noon")
    assert_is_the_chat(read(batch(*others, late), *EXPORTS["genai"]))
    for said in ("trace c1: no messages were recorded", "a tool are left out: 1", "line 1: .*noon"):
        assert re.search(said, caplog.text)


@pytest.mark.slow
def test_a_trace_is_stored_once_with_its_latest_calls_and_score():
    *spans, score = langfuse()
    for rows, is_new in ((spans[:3], True), ([*spans, score], True), (spans, False)):
        write_jsonl(Path("traces.jsonl"), rows)
        assert ae.import_logs("traces.jsonl")[0]["new"] == is_new
    assert sql("SELECT example_id, model_calls, score FROM trajectories") == [("ab", 2, 1)]
    assert sql("SELECT (SELECT count(*) FROM steps), count(*) FROM messages") == [(1, 5)]


def test_inspects_logs_are_read_as_json_and_as_an_archive():
    made = {"id": "x", "function": "sky", "arguments": WHERE, "type": "function"}
    failure = {"role": "tool", "tool_call_id": "x", "content": "", "error": {"message": "Late"}}
    messages = [
        *CHAT[:2],
        {"role": "assistant", "content": "", "tool_calls": [made]},
        failure,
        CHAT[4],
    ]
    sample = {"id": 7, "epoch": 1, "input": "Rain?", "target": ["No", "Dry"], "messages": messages}
    sample |= {"scores": {"match": {"value": "I"}}, "model_usage": {"m": {"total_tokens": 9}}}
    Path("log.json").write_text(json.dumps({"eval": {}, "samples": [sample]}, indent=1))
    with zipfile.ZipFile("log.eval", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("header.json", "{}")
        archive.writestr("samples/7_epoch_1.json", json.dumps(sample))
    for name in ("log.json", "log.eval"):
        [(example, done, *_)] = read_log(Path(name), (0, 1))
        assert (example.id, example.answers, done.score, done.usage.tokens) == (
            "7",
            ("No", "Dry"),
            0,
            9,
        )
        assert [(s.tool, s.observation, s.error) for s in done.steps] == [
            ("sky", "Late", "exception")
        ]
    Path("log.eval").write_bytes(b"PK")
    with pytest.raises(ae.InputError, match="not a readable log of Inspect"):
        ae.import_logs("log.eval")


def damaged(rows, rng):
    """With a few values, at any depth, replaced by one of another type."""
    rows = json.loads(json.dumps(rows))
    for _ in range(rng.randint(1, 3)):
        holder = rng.choice(rows)
        while True:
            key = rng.choice([*holder] if isinstance(holder, dict) else range(len(holder)))
            if not (holder[key] and isinstance(holder[key], dict | list)) or rng.random() < 0.15:
                break
            holder = holder[key]
        holder[key] = copy.deepcopy(rng.choice(ODD))
    return rows


ODD = [None, "", "x", "1", "[1]", '"', "\ud800", -1, 1e300, True, [], [None], [[]], {}, {"a": {}}]


@pytest.mark.parametrize("form", EXPORTS)
def test_a_damaged_export_is_read_or_refused_with_its_name(form, caplog):
    rng = random.Random(0)
    for _ in range(40):
        try:
            logs = read(*damaged(EXPORTS[form], rng))
        except ae.InputError as error:
            assert str(error).startswith("traces.jsonl")
        else:
            assert all(0 <= (each.trajectory.score or 0) <= 1 for each in logs)
            assert repr(logs).encode()
    assert all(message.encode() for message in caplog.messages)
