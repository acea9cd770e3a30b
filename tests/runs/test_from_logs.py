"""From logs to a task, to a search's first proposals, and to rows for fine-tuning."""

import json
from pathlib import Path

import pytest
from conftest import avatar, avatar_json, learner, numbered, with_model, write_jsonl
from scripted import call

import avatar_engine as ae

TOOLS = [
    {"type": "function", "function": {"name": "look", "description": "", "parameters": {"a": 1}}}
]


def say(role, text):
    return {"role": role, "content": text}


def talk(query, answer, reward, *later, results=(), **more):
    messages = [say("system", "Be brief."), say("user", query)]
    for number, result in enumerate(results):
        messages += [{"role": "assistant", **call("look", n=number)}, say("tool", result)]
    for text in later:
        messages += [say("assistant", "And?"), say("user", text)]
    return {"messages": [*messages, say("assistant", answer)], "reward": reward, **more}


def rows_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.mark.slow
def test_logs_become_a_task_and_training_rows_that_hold_nothing_out_of_place():
    about = {"results": ["Error: busy", "found"], "tools": TOOLS}
    logs = [talk(f"Item {n}?", f"Answer: w{n}", 1, task_id=n // 2, **about) for n in range(20)]
    logs += [talk(f"item {n}", "no idea", 0) for n in range(25)]
    write_jsonl(Path("log.jsonl"), [*logs, talk("Item 99?", "no idea", 0, expected="w99")])
    said = avatar("import", "log.jsonl", "--task", "items", "--export", "chat.jsonl").stdout
    assert "avatar optimize items --model openai:NAME --logs log" in said
    assert "unsolved.jsonl (5)" in said and "The agent called look" in said

    task = ae.load_task("items")
    assert (task.instructions, task.metric, len(task.examples)) == ("Be brief.", "exact_match", 21)
    assert {e.answer for e in task.examples} == {f"w{n}" for n in (*range(20), 99)}
    calls = {str(e.meta.get("expected_calls")) for e in task.examples}
    assert calls == {"None", str([{"name": "look", "arguments": {"n": 1}}])}
    groups = [{e.group for e in task.split(split)} for split in ("train", "val", "test")]
    assert all(groups) and sum(map(len, groups)) == len(set().union(*groups))
    assert json.loads(Path("items/from-logs/tools.json").read_text()) == TOOLS

    rows = rows_of("chat.jsonl")
    assert {row["messages"][1]["content"] for row in rows} == {e.query for e in task.train} - {
        "Item 99?"
    }
    first, result = rows[0]["messages"][2:4]
    assert (rows[0]["tools"], first["tool_calls"][0]["id"]) == (TOOLS, result["tool_call_id"])
    assert first["tool_calls"][0]["function"] == {"name": "look", "arguments": '{"n": 0}'}


def test_unscored_traces_become_a_task_for_a_rubric_with_their_conversations():
    history = [say("user", "Hi"), say("assistant", "Hello")]
    common = {"run_type": "llm", "outputs": say("assistant", "Fine")}
    runs = [{"id": n, "inputs": {"messages": [*history, say("user", n)]}, **common} for n in "abc"]
    runs = [run | {"extra": {"metadata": {"thread_id": run["id"]}}} for run in runs]
    write_jsonl(Path("runs.jsonl"), runs)
    ae.import_logs("runs.jsonl", task="chats", export="chat.jsonl", export_all=True)
    assert ae.load_task("chats").metric == "rubric"
    [row] = rows_of("chats/train.jsonl")
    assert row["query"] == f"User: Hi\n\nAssistant: Hello\n\nUser: {row['group']}"
    [exported] = rows_of("chat.jsonl")
    assert [message.get("weight") for message in exported["messages"]] == [None, 0, None, None]


def test_a_task_can_expect_the_calls_of_the_successes():
    logs = [
        talk(f"Item {n}?", "", int(n < 4), "Go on", results=["found"] * (n % 2)) for n in range(5)
    ]
    write_jsonl(Path("log.jsonl"), logs)
    ae.import_logs("log.jsonl", task="items", metric="tool_calls")
    task, did = ae.load_task("items"), ae.Trajectory(messages=logs[1]["messages"])
    scores = {e.query: task.judge(e, did).score for e in task.examples}
    assert scores == {f"Item {n}?": n % 2 for n in range(4)}
    assert task.train[0].meta["user_turns"] == ["Go on"]


def test_only_rows_that_a_trainer_can_use_are_exported():
    good, odd, broken = (talk(query, "Yes", 1, results=["found"]) for query in "abc")
    odd["messages"][1]["content"] = [{"type": "hologram"}]
    del broken["messages"][3]
    write_jsonl(Path("log.jsonl"), [good, good, odd, broken, talk("d", "No", 0)])
    done = avatar_json("import", "log.jsonl", "--export", "chat.jsonl", "--export-format", "trl")
    assert (done["export"]["rows"], [*done["export"]["left_out"].values()]) == (1, [1] * 4)
    [row] = rows_of("chat.jsonl")
    assert row["messages"][2]["tool_calls"][0]["function"]["arguments"] == {"n": 0}


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"task": "new", "metric": "judge"}, "at least 3 different queries.*--metric rubric"),
        ({"task": "."}, "already exists"),
        ({"task": "new", "metric": "hit@1"}, "scores rankings"),
        ({"metric": "judge"}, "Add --task"),
        ({"export": "log.jsonl"}, "never overwritten"),
        ({"export": "new.jsonl"}, "nothing to export: 1 did not succeed"),
        ({"export": "new.jsonl", "export_format": "csv"}, "openai or trl"),
    ],
)
def test_what_cannot_be_written_stops_the_import(options, said):
    write_jsonl(Path("log.jsonl"), [talk("a", "No", 0)])
    with pytest.raises(ae.InputError, match=said):
        ae.import_logs("log.jsonl", **options)
    assert [path.name for path in Path().iterdir()] == ["log.jsonl"]


LONG = "Where does the night ferry from the northern harbour stop before it reaches Skarvik?"


@pytest.mark.slow
def test_logs_make_the_first_epoch_and_survive_a_resume(serve):
    task = numbered(train=4, val=20, test=2)
    val, test = task.val[0].query, task.test[0].query
    logs = [
        talk(task.train[0].query, "no idea", 0),
        talk(LONG, "Port Ellery", 1),
        talk(LONG, "?", 0),
    ]
    hidden = [
        talk(val.upper(), "hidden", 0),
        talk(f"Please tell me: {test} Thanks.", "hidden", 1, task_id="pair"),
        talk("Of the same group", "hidden", 0, task_id="pair"),
        talk("Hello", "hidden", 0, val),
        talk("Reworded", "hidden", 0, task_id=task.val[1].id),
    ]
    write_jsonl(Path("log.jsonl"), logs + hidden)
    ae.import_logs("log.jsonl")
    epochs = []

    def comparator(epoch):
        epochs.append(epoch)
        if len(epochs) == 1:
            raise KeyboardInterrupt
        if epoch.number == 1:
            yield from map(
                epoch.policy.with_rule, (LONG, "Say Port Ellery.", "It helps, helps, helps.")
            )

    server = serve(learner)
    options = {"comparators": [comparator], "progress": False}
    with pytest.raises(KeyboardInterrupt):
        with_model(task, server, logs=["log"], out="run", epochs=2, **options)
    assert not {asked.query for asked in server.requests} & {e.query for e in task.train}
    ae.open_store().prune(older_than=0)
    run = ae.resume("run", task=task, **options)

    assert [epoch.number for epoch in epochs] == [1, 1, 2]
    seen = [sorted(done.answer for _, done in epoch.cases) for epoch in epochs]
    assert seen[0] == seen[1] == ["?", "Port Ellery", "no idea"]
    assert [example for example, _ in epochs[1].cases if example.answer] == [task.train[0]]
    assert len(epochs[2].cases) == 4 and epochs[2].policy.playbook
    quoted, told, helpful = run.record.comparisons
    assert "quotes" in quoted.verdict.reason and "gives the answer" in told.verdict.reason
    assert quoted.notes[1].startswith("Untested suggestion")
    assert helpful.verdict.accepted and helpful.notes == ("Proposed from 3 logged trajectories.",)
    assert "Untested suggestion" in Path("run/report.html").read_text()


@pytest.mark.slow
def test_what_logs_suggest_is_marked_as_untested():
    failure = ["Error: the key must be in upper case"]
    logs = [
        talk(f"Job {n}", "Done", n % 2, results=["found"] if n % 2 else failure) for n in range(12)
    ]
    write_jsonl(Path("log.jsonl"), logs)
    [run] = ae.import_logs("log.jsonl")
    found = ae.diagnose().model_dump()
    assert {each["status"] for each in (found, found["faults"][0])} == {"untested suggestion"}
    page = ae.write_report(run["run_id"]).read_text()
    for shown in (avatar("diagnose").stdout, page):
        assert "upper case" in shown.partition("Untested suggestions")[2]
    with pytest.raises(ae.InputError, match="Did you mean 'log'"):
        ae.optimize(numbered(), logs="logs", model="openai:actor")
    with pytest.raises(ae.InputError, match="Remove --logs"):
        ae.optimize("starter", logs="log", embedding_model="none")
