import csv
import gzip
import json
import random
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import avatar, avatar_json, quick, sql, write_jsonl
from hypothesis import given
from hypothesis import strategies as st
from scripted import advice, call

import avatar_engine as ae
from avatar_engine.core.data import digest
from avatar_engine.data import conversations
from avatar_engine.data.logs import identity, read_log
from avatar_engine.data.react import read_react

REACT = """Question: Who built it?
Thought 1: Look.
Action 1: Search[the mill]
Observation 1: A mill.
It was built by Ada.
Thought 2: Done.
Action 2: Finish[Ada]
Observation 2: Answer is CORRECT

Question: How tall is it?
Thought: Measure.
Action: tape measure
Action Input: {"what": "mill"}
Observation: Error: no ruler
Final Answer: 3 m

> Finished chain.
Correct answer: 4 m
==========
"""


def conversation(query, tools, reward, task=None):
    messages = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": query}]
    for tool in tools:
        messages.append({"role": "assistant", **call(tool, key=query)})
        messages.append({"role": "tool", "tool_call_id": "x", "content": "fine"})
    messages.append({"role": "assistant", "content": "Done."})
    return {"messages": messages, "reward": reward, "task_id": task}


def planted():
    """Calling `check` raises the chance of success from 20% to 80%. `note` does nothing."""
    rng, rows = random.Random(0), []
    for number in range(240):
        tools = ["act", *(tool for tool in ("check", "note") if rng.random() < 0.5)]
        won = rng.random() < (0.8 if "check" in tools else 0.2)
        rows.append(conversation(f"Job {number}", rng.sample(tools, len(tools)), won, number // 3))
    return rows


def test_conversations_are_stored_with_their_calls_talk_and_rewards():
    two = [
        {"id": n, "function": {"name": "f", "arguments": a}}
        for n, a in (("a", "{"), ("b", {"x": 1}))
    ]
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Hello"}]},
        {"role": "assistant", "content": "Who are you?"},
        {"role": "user", "content": "Ada"},
        {"role": "assistant", "content": None, "tool_calls": two},
        {"role": "tool", "tool_call_id": "b", "content": "Error: full"},
        {"role": "tool", "tool_call_id": "a", "content": {"ok": False}},
        {"role": "assistant", "content": "Sorry \ud800"},
    ]
    rows = [
        {"Messages": messages, "Score": -1},
        conversation("Hello", [], 1),
        conversation("?", [], None),
    ]
    write_jsonl(Path("log.jsonl"), rows)
    assert "log.jsonl, line 1: the reward -1" in avatar("import", "log.jsonl", status=2).stderr
    assert "1 of 3 have no reward" in avatar("import", "log.jsonl", "--reward-range", -1, 1).stderr
    assert not ae.import_logs("log.jsonl", reward_range=(-1, 1))[0]["new"]
    assert sql("SELECT query, answer, score FROM trajectories") == [
        ("Hello", "Sorry \ufffd", 0),
        ("Hello", "Done.", 1),
        ("?", "Done.", None),
    ]
    assert sql("SELECT role, content FROM messages WHERE trajectory_id = 1 ORDER BY message") == [
        ("user", "Hello"),
        ("assistant", "Who are you?"),
        ("user", "Ada"),
        ("assistant", ""),
        ("tool", "Error: full"),
        ("tool", '{"ok": false}'),
        ("assistant", "Sorry \ufffd"),
    ]
    assert "Who are you?\nUser: Ada\n1. f {" in avatar("show", 1).stdout
    assert sql("SELECT thought, arguments, observation, error, raw FROM steps") == [
        ("", "{}", '{"ok": false}', "malformed", "{"),
        ("", '{"x": 1}', "Error: full", "exception", None),
    ]
    assert sql("SELECT policy ->> 'instructions' FROM policies") == [("",), ("Be kind.",)]


ASKED = {"role": "user", "content": "Rain?"}
WHERE = {"city": "Oslo"}
FORMS = {
    "anthropic": [
        ASKED,
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Look."},
                {"type": "tool_use", "id": "a", "name": "sky", "input": WHERE},
            ],
        },
        {
            "role": "user",
            "content": [
                {
                    "type": "tool_result",
                    "tool_use_id": "a",
                    "content": [{"type": "text", "text": "wet"}],
                }
            ],
        },
        {"role": "assistant", "content": [{"type": "text", "text": "Yes."}]},
    ],
    "responses": [
        ASKED,
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Look."}]},
        {
            "type": "function_call",
            "id": "f",
            "call_id": "a",
            "name": "sky",
            "arguments": json.dumps(WHERE),
        },
        {"type": "function_call_output", "call_id": "a", "output": "wet"},
        {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": "Yes."}],
        },
    ],
    "langchain": [
        {"type": "human", "content": "Rain?"},
        {
            "type": "ai",
            "data": {"content": "Look.", "tool_calls": [{"id": "a", "name": "sky", "args": WHERE}]},
        },
        {"type": "tool", "content": "wet", "tool_call_id": "a", "status": "success"},
        {"type": "ai", "content": "Yes.", "tool_calls": []},
    ],
    "constructors": [
        {"lc": 1, "type": "constructor", "id": ["langchain", "schema", name], "kwargs": fields}
        for name, fields in {
            "HumanMessage": {"content": "Rain?"},
            "AIMessageChunk": {
                "content": "Look.",
                "tool_calls": [{"id": "a", "name": "sky", "args": WHERE, "type": "tool_call"}],
            },
            "ToolMessage": {"content": "wet", "tool_call_id": "a"},
            "AIMessage": {"content": "Yes.", "type": "ai"},
        }.items()
    ],
    "opentelemetry": [
        {"role": "user", "parts": [{"type": "text", "content": "Rain?"}]},
        {
            "role": "assistant",
            "parts": [
                {"type": "reasoning", "content": "Look."},
                {"type": "tool_call", "id": "a", "name": "sky", "arguments": WHERE},
            ],
        },
        {"role": "tool", "parts": [{"type": "tool_call_response", "id": "a", "response": "wet"}]},
        {"role": "assistant", "parts": [{"type": "text", "content": "Yes."}]},
    ],
    "gemini": [
        {"role": "user", "parts": [{"text": "Rain?"}]},
        {
            "role": "model",
            "parts": [{"text": "Look."}, {"functionCall": {"name": "sky", "args": WHERE}}],
        },
        {"role": "user", "parts": [{"functionResponse": {"name": "sky", "response": "wet"}}]},
        {"role": "model", "parts": [{"text": "Yes."}]},
    ],
    "hermes": [
        {"from": "human", "value": "Rain?"},
        {
            "from": "gpt",
            "value": 'Look.\n<tool_call>\n{"name": "sky", "arguments": {"city": "Oslo"}}\n'
            "</tool_call>",
        },
        {"from": "tool", "value": "<tool_response>\nwet\n</tool_response>"},
        {"from": "gpt", "value": "Yes."},
    ],
    "sharegpt": [
        {"from": "human", "value": "Rain?"},
        {"from": "gpt", "value": "Look."},
        {"from": "function_call", "value": json.dumps({"name": "sky", "arguments": WHERE})},
        {"from": "observation", "value": "wet"},
        {"from": "gpt", "value": "Yes."},
    ],
}


@pytest.mark.parametrize("form", FORMS)
def test_other_libraries_messages_are_read_alike(form):
    row = {"system": "Be brief.", "messages": FORMS[form], "metadata": {"score": "PASS"}}
    [(_, done, instructions, *_)] = conversations.read(Path("f"), json.dumps(row), (1, 5))
    assert (instructions, done.query, done.answer, done.score) == ("Be brief.", "Rain?", "Yes.", 1)
    steps = [(s.thought, s.tool, s.arguments, s.observation, s.error) for s in done.steps]
    assert steps == [("Look.", "sky", WHERE, "wet", None)]


def test_a_result_that_is_marked_as_failed_is_an_error():
    for form, old, new in (
        ("anthropic", '"tool_use_id"', '"is_error": true, "tool_use_id"'),
        ("langchain", '"success"', '"error"'),
    ):
        row = json.dumps({"messages": FORMS[form]}).replace(old, new)
        assert (
            next(conversations.read(Path("f"), row, (0, 1))).trajectory.steps[0].error
            == "exception"
        )


@pytest.mark.parametrize(
    "response",
    [
        "Yes.",
        {"choices": [{"message": {"role": "assistant", "content": "Yes."}}]},
        {"role": "assistant", "content": [{"type": "text", "text": "Yes."}]},
        {"output": [{"type": "message", "role": "assistant", "content": "Yes."}]},
    ],
)
def test_a_reply_that_is_logged_apart_is_read_once(response):
    asked = [{"role": "user", "content": "Rain?"}]
    for messages in (asked, [*asked, {"role": "assistant", "content": "Yes."}]):
        row = json.dumps({"request": {"messages": messages}, "response": response})
        [(_, done, *_)] = conversations.read(Path("f"), row, (0, 1))
        assert (done.query, done.answer, done.reply) == ("Rain?", "Yes.", "Yes.")


def test_logs_in_tables_are_read_as_in_json():
    rows = [conversation("a", ["look"], 1, "t"), conversation("b", [], 0, "u")]
    write_jsonl(Path("log.jsonl"), rows)
    pq.write_table(pa.Table.from_pylist(rows), "log.parquet")
    with Path("log.csv").open("w", newline="") as file:
        cells = ([json.dumps(row["messages"]), row["reward"], row["task_id"]] for row in rows)
        csv.writer(file).writerows([["Messages", "Score", "Task ID"], *cells])
    found = ae.import_logs("log.jsonl", "log.parquet", "log.csv")
    assert [row["new"] for row in found] == [True, False, False]
    Path("packed.jsonl").write_bytes(gzip.compress(b"{}"))
    with pytest.raises(ae.InputError, match="compressed"):
        ae.import_logs("packed.jsonl")


@pytest.mark.parametrize(("written", "score"), [("0,5", 0.5), ("0,125", 0.125), ("1,0", 1)])
def test_a_reward_may_have_a_decimal_comma(written, score):
    row = json.dumps({"messages": [{"role": "user"}], "reward": written})
    assert next(conversations.read(Path("f"), row, (0, 1))).trajectory.score == score


def test_of_a_log_that_has_grown_only_the_new_part_is_stored():
    rows = [conversation(query, [], 1) for query in "abaac"]
    for length, new in ((2, 2), (4, 2), (5, 1)):
        write_jsonl(Path("log.jsonl"), rows[:length])
        assert ae.import_logs("log.jsonl")[0]["trajectories"] == new
    assert not ae.import_logs("log.jsonl")[0]["new"]
    assert sql("SELECT string_agg(query, '' ORDER BY query) FROM trajectories") == [("aaabc",)]


def test_react_logs_are_stored():
    saved = REACT.replace("\n", "\x1b[0m\r\n\x1b[32;1m").replace("Action 2", "Action\xa02")
    Path("log.txt").write_bytes(saved.encode("utf-8-sig"))
    ae.import_logs("log.txt")
    assert sql("SELECT query, answer, expected, score FROM trajectories") == [
        ("Who built it?", "Ada", None, 1),
        ("How tall is it?", "3 m", "4 m", 0),
    ]
    assert sql("SELECT tool, arguments, observation, error FROM steps") == [
        ("Search", '{"input": "the mill"}', "A mill.\nIt was built by Ada.", None),
        ("tape measure", '{"what": "mill"}', "Error: no ruler", "exception"),
    ]


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("bad.jsonl", '{"reward": 1}', "line 1: there is no 'messages'"),
        ("bad.csv", "talk,reward\nHi,1", "no 'messages' column. Give each"),
        ("bad.csv", "messages,reward\n,1", r"line 2: there is no 'messages' \(found: reward\)"),
        ("bad.txt", REACT + "\0", r"line \d+: there is a NUL"),
        ("bad.json", "[{", "not valid JSON"),
        ("bad.txt", "Some notes", "neither JSON nor a ReAct log"),
    ],
)
def test_one_bad_file_stops_the_whole_import(name, content, said):
    Path("good.txt").write_text(REACT)
    Path(name).write_text(content)
    with pytest.raises(ae.InputError, match=said):
        ae.import_logs("good.txt", name)
    assert not Path("stores").exists()


def test_a_bad_row_is_named_and_the_rest_is_read(caplog):
    rows = [
        conversation("a", [], 1),
        {"messages": [{"content": "no role"}]},
        conversation("b", [], "1,000"),
        {"messages": [ASKED, {"role": "assistant", "tool_calls": 7}]},
        {"note": "hello"},
        [1, 2],
        conversation("c", [], 0),
    ]
    write_jsonl(Path("log.jsonl"), rows)
    assert [each.example.query for each in read_log(Path("log.jsonl"), (0, 1))] == ["a", "c"]
    reasons = ["needs a role", "not a number", "cannot be read", "no 'messages'", "a JSON object"]
    for number, reason in enumerate(reasons, 2):
        assert re.search(f"line {number}: .*{reason}", caplog.text)
    write_jsonl(Path("log.jsonl"), rows[1:3])
    with pytest.raises(ae.InputError, match=r"line 1: .*needs a role"):
        ae.import_logs("log.jsonl")


def read_row(row):
    [logged] = conversations.read(Path("f"), json.dumps(row), (0, 1))
    return logged.trajectory


def calls_of(trajectory):
    return [(s.tool, s.arguments, s.observation, s.error) for s in trajectory.steps]


def test_calls_that_the_server_ran_are_steps():
    found = [{"type": "web_search_result", "title": "Wet", "url": "u"}]
    blocks = [
        {"type": "server_tool_use", "id": "a", "name": "web_search", "input": WHERE},
        {"type": "web_search_tool_result", "tool_use_id": "a", "content": found},
        {"type": "mcp_tool_use", "id": "b", "name": "sky", "server_name": "s", "input": {}},
        {"type": "mcp_tool_result", "tool_use_id": "b", "is_error": True, "content": "down"},
        {"type": "text", "text": "Yes."},
    ]
    done = read_row({"messages": [ASKED, {"role": "assistant", "content": blocks}]})
    assert done.answer == "Yes."
    assert calls_of(done) == [
        ("web_search", WHERE, json.dumps(found), None),
        ("sky", {}, "down", "exception"),
    ]

    action = {"type": "search", "query": "rain"}
    items = [
        {"type": "web_search_call", "id": "a", "status": "completed", "action": action},
        {"type": "mcp_call", "id": "b", "name": "sky", "arguments": "{}", "output": "wet"},
        FORMS["responses"][-1],
    ]
    response = {"output": items, "usage": {"input_tokens": 30, "output_tokens": 4}}
    done = read_row({"instructions": "Be brief.", "input": "Rain?", "response": response})
    assert (done.query, done.answer, done.messages[0].text) == ("Rain?", "Yes.", "Be brief.")
    assert calls_of(done) == [("web_search", action, "completed", None), ("sky", {}, "wet", None)]
    assert (done.usage.tokens, done.output_tokens) == (34, 4)


def test_the_agents_sdks_report_of_an_exception_is_a_failed_call():
    said = "An error occurred while running the tool. Please try again. Error: no sky"
    row = json.loads(json.dumps({"input": FORMS["responses"]}).replace("wet", said))
    assert calls_of(read_row(row)) == [("sky", WHERE, said, "exception")]


def test_inputs_and_outputs_are_a_query_and_its_answer():
    done = read_row({"inputs": {"question": "Rain?"}, "outputs": {"answer": "Yes."}})
    assert (done.query, done.answer) == ("Rain?", "Yes.")
    state = {"messages": FORMS["constructors"]}
    done = read_row({"inputs": {"messages": [["user", "Rain?"]]}, "outputs": state})
    assert [message.role[0] for message in done.messages] == [*"uata"]


def test_what_is_of_an_unknown_form_is_kept_whole(monkeypatch):
    monkeypatch.setenv("SKY_API_KEY", key := "sk-4fQ9xT2mZ7bL0pWc")
    odd = [
        {"type": "hologram", "frames": ["one"]},
        {"role": "narrator", "content": "two"},
        {"type": "future_item", "payload": f"three {key}"},
        {"role": "assistant", "utterance": {"words": "four"}},
    ]
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA"}}
    asked = {"role": "user", "content": [{"type": "text", "text": "Rain?"}, image, odd[0]]}
    reply = {"role": "assistant", "content": [{"type": "text", "text": "Yes."}, odd[0]]}
    done = read_row({"messages": [asked, *odd[1:], reply]})
    assert (done.query, done.answer) == ("Rain?", "Yes.")
    assert ae.Image("data:image/png;base64,AA") in done.messages[0].content
    said = " ".join(message.text for message in done.messages)
    assert all(word in said for word in ('"one"', '"two"', '"three [key]"', '"four"'))


WORDS = ["role", "user", "assistant", "tool", "content", "tool_calls", "function", "name", "type"]
WORDS += ["tool_use", "tool_result", "thinking", "function_call", "from", "value", "data"]
WORDS += ["choices", "message", "output", "parts", "constructor", "kwargs", "id", "args", "image"]
WORDS += ["web_search_call", "generations", "<tool_call>{</tool_call>", "<tool_response>"]
VALUES = st.recursive(
    st.none() | st.floats() | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner),
    max_leaves=8,
)
MESSAGE = st.fixed_dictionaries(
    {"role": st.sampled_from(WORDS[1:4])}, optional=dict.fromkeys(WORDS[4:6], VALUES)
)


@given(
    st.lists(MESSAGE, max_size=4) | VALUES,
    VALUES,
    VALUES,
    st.lists(st.sampled_from(REACT.split("\n"))),
)
def test_any_log_is_read_or_refused_with_its_name(messages, reward, response, lines):
    row = json.dumps({"messages": messages, "reward": reward, "response": response})
    for logs in (
        conversations.read(Path("f"), row, (0, 1)),
        read_react(Path("f"), "\n".join(lines)),
    ):
        try:
            assert all(
                log.trajectory.score is None or 0 <= log.trajectory.score <= 1 for log in logs
            )
        except ae.InputError as error:
            assert str(error).startswith("f")


@pytest.mark.slow
def test_diagnose_finds_a_planted_cause_and_nothing_else(serve):
    write_jsonl(Path("log.jsonl"), planted())
    ae.import_logs("log.jsonl")
    [best, *others] = (result := ae.diagnose()).findings
    assert (result.trajectories, result.tasks, best.text) == (240, 80, "Call `check`.")
    assert best.gap.low < 0.6 < best.gap.high
    assert best.same_task.significant
    assert best.found.kept + best.found.broken + best.checked.kept + best.checked.broken == 240
    assert not [other for other in others if other.text == "Call `note`."]
    assert "Call `check`." in avatar("diagnose", "log").stdout.partition("These did not")[0]

    server = serve(lambda asked: advice("Always check."))
    advised = ae.diagnose(comparator_model="openai:critic", base_url=server.url)
    assert (advised.suggestions, advised.findings) == (("Always check.",), result.findings)
    assert "Call `check`." in server.requests[0].text
    with pytest.raises(ae.InputError, match="every score is 1"):
        ae.diagnose(where="score = 1 -- a comment")


def test_many_attempts_at_a_few_tasks_are_not_many_pieces_of_evidence():
    rows = [
        conversation(f"Job {task} try {n}", ["act", *["check"] * (task % 2)], task % 2, task)
        for task in range(6)
        for n in range(40)
    ]
    write_jsonl(Path("log.jsonl"), rows)
    ae.import_logs("log.jsonl")
    assert ae.diagnose().findings == ()


def test_diagnose_never_reads_the_test_split(learned):
    result = ae.diagnose(learned, store=learned.record.store)
    assert (
        result.tasks == learned.record.task.examples["train"] + learned.record.task.examples["val"]
    )


@pytest.mark.slow
def test_the_real_logs(data):
    folder = data / "samples" / "trajectories"
    [airline] = ae.import_logs(folder / "tau_bench", name="airline")
    assert (airline["trajectories"], airline["successes"]) == (200, 84)
    runs = json.loads(Path(airline["file"]).read_text())
    results = [m["content"] for run in runs for m in run["traj"] if m["role"] == "tool"]
    assert sql("SELECT observation FROM steps ORDER BY trajectory_id, step") == list(zip(results))
    assert ae.diagnose("airline").findings

    rewards = [run["reward"] for run in runs]
    random.Random(0).shuffle(rewards)
    write_jsonl(
        Path("shuffled.jsonl"), [r | {"reward": x} for r, x in zip(runs, rewards, strict=True)]
    )
    ae.import_logs("shuffled.jsonl")
    assert ae.diagnose("shuffled").findings == ()

    trials = ae.import_logs(folder / "reflexion")[0]
    assert trials["successes"] == 5 * 34  # as the log's own summaries say


@pytest.mark.slow
def test_the_named_queries(task):
    plain, best = quick(task, epochs=0), quick(task)
    store, test = ae.open_store(), best.test
    [row] = [r for r in store.query("compare", [plain, best]) if r["split"] == "test"]
    assert (row["first"], row["second"]) == (test.before["hit@1"], test.after["hit@1"])
    first = best.record.comparisons[0]
    changes = store.query("rule", [first.added[0].text.upper(), best.record.id])
    net = sum(1 if r["change"] == "fixed" else -1 for r in changes if r["split"] == "val")
    assert net == pytest.approx(
        (first.verdict.after - first.verdict.before) * first.verdict.examples
    )
    for name, column, view in (
        ("cost", "trajectories", "trajectories"),
        ("patterns", "trajectories", "trajectories"),
        ("failures", "calls", "steps"),
    ):
        assert [(sum(row[column] for row in store.query(name)),)] == sql(
            f"SELECT count(*) FROM {view}"
        )
    assert (
        avatar_json("query", "similar", "wrote salt ROAD")[0]["query"] == "Who wrote The Salt Road?"
    )
    assert {row["run_id"] for row in avatar_json("query", "cost", plain.path)} == {plain.record.id}
    assert "compare RUN OTHER_RUN" in avatar("query").stdout
    for args, said in ((["costs"], "mean 'cost'"), (["cost", "x"], "no run x"), (["rule"], "TEXT")):
        assert said in avatar("query", *args, status=2).stderr


def test_rows_go_to_files_and_frames(learned):
    store = ae.open_store(learned.record.store)
    select = "SELECT ? AS text, -1 AS n, 'nan'::DOUBLE AS n, ['é'] AS ids FROM range(3)"
    assert [store.save(f"a.{kind}", select, ["=1+1"]) for kind in ("csv", "jsonl", "parquet")] == [
        3
    ] * 3
    assert [*csv.reader(Path("a.csv").read_text("utf-8-sig").splitlines())][:2] == [
        ["text", "n", "n_1", "ids"],
        ["'=1+1", "-1", "nan", '["é"]'],
    ]
    row = {"text": "=1+1", "n": -1, "n_1": None, "ids": ["é"]}
    assert json.loads(Path("a.jsonl").read_text().splitlines()[0]) == row
    assert pq.read_table("a.parquet").to_pylist()[0] | {"n_1": None} == row
    avatar("query", "FROM trajectories", "--out", "all.parquet", "--store", store.path)
    assert len(pq.read_table("all.parquet")) == len(store.frame("FROM trajectories")) > 0
    for file, said in (
        ("a.csv", "already exists"),
        ("a.xlsx", "ends in"),
        ("no/a.csv", "no folder"),
    ):
        with pytest.raises(ae.InputError, match=said):
            store.save(file, "cost")
    with pytest.raises(ae.InputError, match="read-only"):
        store.save("b.csv", "DELETE FROM _runs")


@pytest.mark.slow
def test_pruning_deletes_only_what_is_named_and_confirmed(task):
    old, new = quick(task), quick(task)
    views = ("runs", "policies", "comparisons", "trajectories", "messages", "steps")

    def stored():
        return {run for view in views for (run,) in sql(f"SELECT DISTINCT run_id FROM {view}")}

    assert "add --yes" in avatar("prune", old.path).stdout
    assert ae.open_store().prune(older_than=1) == []
    assert stored() == {old.record.id, new.record.id}
    avatar("prune", old.path, "--yes")
    assert stored() == {new.record.id}
    assert "name the runs" in avatar("prune", "--yes", status=2).stderr
    ae.open_store().prune(older_than=0)
    assert stored() == set()


TALK = [
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "content": "Where?"},
    {"role": "user", "content": "Oslo"},
    {"type": "reasoning", "summary": "Look twice."},
    *({"type": "function_call", "name": "sky", "arguments": "{}", "call_id": n} for n in "ab"),
    *({"type": "function_call_output", "call_id": n, "output": "wet"} for n in "ab"),
    {"role": "assistant", "content": "Yes.", "reasoning_content": "Both wet."},
    {"role": "user", "content": "Thanks"},
]


def test_a_turn_that_is_logged_in_pieces_is_one_message():
    [logged] = conversations.read(Path("f"), json.dumps({"messages": TALK}), (0, 1))
    turn = logged.trajectory.messages[3]
    assert (turn.thinking, len(turn.calls), logged.trajectory.reply) == ("Look twice.", 2, "Yes.")


def test_a_log_has_the_hash_that_stores_of_format_1_know_it_by():
    [talk] = conversations.read(Path("f"), json.dumps({"messages": TALK}), (0, 1))
    logs = [talk, *read_react(Path("f"), REACT)]
    assert digest(map(identity, logs)) == "fc4d846a952349a78e0904cc277c894a"
