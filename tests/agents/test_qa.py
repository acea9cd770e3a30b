"""Answers in words: metrics, file forms, plain prompts, readers and the baselines of `bench`."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from conftest import (
    avatar,
    avatar_json,
    learner,
    model_options,
    numbered,
    numbered_folder,
    quick,
    sql,
    with_model,
    write_jsonl,
)
from hypothesis import given
from hypothesis import strategies as st
from pictures import tile
from scripted import advice, call, error

import avatar_engine as ae
from avatar_engine.core import answers


@given(st.lists(st.tuples(st.sampled_from("xyz"), st.sampled_from("xyzw")), min_size=1))
def test_shares_add_up_to_f1_over_the_set(pairs):
    def f1(label):
        return 2 * pairs.count((label, label)) / max(1, sum(pair.count(label) for pair in pairs))

    examples, given = [ae.Example("", "", answer=a) for a, _ in pairs], [b for _, b in pairs]
    assert answers.pseudo_values("f1:x", examples, given).mean() == pytest.approx(f1("x"))
    macro = np.mean([f1(label) for label in {right for right, _ in pairs}])
    assert answers.pseudo_values("macro_f1", examples, given).mean() == pytest.approx(macro)


def rare_class(metric):
    def split(start):
        return [
            ae.Example(n, f"mail {n}", answer="no" if n % 10 else "yes")
            for n in range(start, start + 20)
        ]

    return ae.Task(train=split(0), val=split(20), test=split(40), metric=metric)


@pytest.mark.slow
def test_f1_over_the_set_is_never_replaced_by_accuracy(serve):
    with pytest.raises(ae.InputError, match='"f1:yes"'):
        rare_class("f1")
    server = serve(lambda asked: "no")
    run = with_model(rare_class("f1:yes"), server, epochs=0)
    assert (run.record.val, run.test.after) == (0, {"exact_match": 0.9, "f1:yes": 0})
    assert ae.bench(rare_class("macro_f1"), run).systems[-1].metrics["macro_f1"] == pytest.approx(
        9 / 19
    )
    assert "exactly one of: no, yes" in server.requests[0].system


@pytest.mark.slow
def test_the_gate_goes_by_the_sets_f1_where_accuracy_disagrees(serve):
    def script(asked):
        if asked["model"] == "coach":
            return advice("Be wary.")
        return "yes" if "wary" in asked.system and asked.number % 10 < 3 else "no"

    run = with_model(rare_class("f1:yes"), serve(script), comparator_model="openai:coach", epochs=1)
    assert run.test.after == pytest.approx({"exact_match": 0.8, "f1:yes": 0.5})


def test_a_model_judges_and_no_verdict_is_no_score(serve):
    def script(asked):
        if asked["model"] != "judge":
            return f"{learner(asked)} indeed"  # an exact match would need no judge
        right, given = re.findall(r"<(?:reference|answer)>\n(.*)", asked.text)
        return (
            "Hm."
            if "1019" in right
            else json.dumps({"reason": "so\ud83d", "correct": right in given})
        )

    run = with_model(numbered(metric="judge"), serve(script), judge_model="openai:judge", epochs=0)
    assert run.record.val == pytest.approx(5 / 9)
    assert sql("SELECT DISTINCT status, feedback FROM trajectories ORDER BY 1") == [
        ("ok", "so\ufffd"),
        ("refused", None),
    ]


def test_a_prompt_with_several_fields_and_a_metric_without_answers(serve):
    Path("t").mkdir()
    Path("t/task.toml").write_text('inputs = ["premise", "Text"]\ninstructions = "Say {{ it }}."')
    Path("t/train.csv").write_text("text;premise\n" + "".join(f"h{n};p{n}\n" for n in range(8)))
    Path("t/tools.py").write_text(
        "async def metric(example, answer):\n"
        "    return {'score': answer == example.inputs['Text'], 'feedback': 'seen'}\n"
    )
    server = serve(lambda asked: asked.query.split()[-1])
    run = with_model("t", server)
    assert (run.record.val, server.requests[0].system) == (1, "Say {{ it }}.")
    assert avatar("ask", run.path, "--field", "Text=a=b", "--field", "premise=c").stdout == "a=b\n"
    assert server.requests[-1].query == "premise:\nc\n\nText:\na=b"
    assert "no input 'txt'" in avatar("ask", run.path, "--field", "txt=a", status=2).stderr


def test_extraction_into_objects_and_columns_for_the_metric_alone(serve, caplog):
    rows = [
        {"input": f"bill {n}", "output": {"who": "Ann", "sums": [n, 2]}, "Note": "private"}
        for n in range(8)
    ]
    write_jsonl(Path("t/train.jsonl"), rows)
    server = serve(
        lambda a: f'Answer:\n```json\n{{"sums": [{a.number}.0, "2"], "who": "ann"}}\n```'
    )
    assert with_model("t", server).record.val == 1
    assert "with the keys who, sums" in server.requests[0].system
    assert "not shown these columns: note" in caplog.text
    Path("t/tools.py").write_text(
        "def metric(example, answer): return example.meta['note'] == 'private'"
    )
    assert with_model("t", server).record.val == 1
    assert "private" not in json.dumps(server.requests)


def test_options_in_columns_and_on_the_command_line(serve):
    Path("mc.csv").write_text(
        "question,A,B,C,answer\n" + "".join(f"q{n},x,y,z,B\n" for n in range(9))
    )
    server = serve(lambda asked: "B")
    avatar("ask", with_model("mc.csv", server).path, "q", "--field", "options=x|y|z")
    assert {asked.query.partition("\n\n")[2] for asked in server.requests} == {
        "options:\nA) x\nB) y\nC) z"
    }


def read(rows):
    write_jsonl(Path("t/train.jsonl"), rows)
    task = ae.load_task("t")
    return task, sorted(task.examples, key=lambda example: example.query)[0]


@pytest.mark.parametrize("columns", [False, True], ids=["official", "hub"])
def test_the_hotpotqa_form(columns):
    def row(n):
        context, facts = (
            [[f"T{n}", ["One.", " Two."]], ["Other", ["Else."]]],
            [[f"T{n}", 0], [f"T{n}", 1]],
        )
        if columns:
            context = dict(zip(("title", "sentences"), zip(*context, strict=True), strict=True))
            facts = dict(zip(("title", "sent_id"), zip(*facts, strict=True), strict=True))
        return {
            "_id": f"i{n}",
            "question": f"q{n}",
            "answer": f"a{n}",
            "context": context,
            "supporting_facts": facts,
        }

    task, first = read(map(row, range(4)))
    assert first == ae.Example("i0", "q0", ("T0",), "a0")
    assert (len(task.kb.nodes), task.kb.nodes[1].text) == (5, "One. Two.")


def test_the_gsm8k_form():
    task, first = read(
        {"question": f"q{n}", "answer": f"2*500=<<2*500=1000>>1000\n#### 1,00{n}"} for n in range(4)
    )
    assert (task.metric, first.answer) == ("numeric", "1000")


@pytest.mark.parametrize(
    ("options", "label"),
    [
        (["A) Red", "B) Blue", "## Rationale"], "B"),
        (["A. Red", "B. Blue"], "B. Blue"),
        ("['A: Red', 'B: Blue']", "[B]"),
        (["Red", "Blue"], 1),
        ({"text": ["Red", "Blue"], "label": ["A", "B"]}, "Blue"),
    ],
)
def test_the_arxivqa_form(options, label):
    Path("t").mkdir()
    tile(1).save("t/a.jpg")
    row = {"image": "a.jpg", "options": options, "label": label, "rationale": "It is blue."}
    task, first = read({"id": n, "question": f"q{n}", **row} for n in range(4))
    assert (task.metric, first.prompt) == ("choice", "q0\n\noptions:\nA) Red\nB) Blue")
    assert [task.answer_metric("choice")(first, letter) for letter in "BA"] == [1, 0]
    assert first.image == str(Path("t/a.jpg").resolve())


@pytest.mark.slow
def test_real_qa_files(data):
    for path in [*data.glob("samples/toolqa/*/*.jsonl"), *data.glob("samples/et_agent/*/*.jsonl")]:
        examples = ae.load_task(path).examples
        assert all(answers.answer_metric("exact_match")(e, e.answers[-1]) for e in examples), path
    task = ae.load_task(data / "samples/toolqa/easy/gsm8k-easy.jsonl")
    assert {e.id: e.answer for e in task.examples}["easy-gsm8k-0000"] == "147"
    assert ae.load_task(data / "tasks/gsm8k").metric == "exact_match"


@pytest.mark.parametrize(
    ("row", "toml", "said"),
    [
        ({"query": "z", "answer": ""}, "", "line 11: the answer is empty"),
        ({"query": "z", "answer": "1"}, 'metric = "numeric"', "line 1: the metric is numeric"),
        ({"query": "z", "answer": "1"}, 'metric = "hit@1"', "no knowledge base"),
        ({"query": "z", "answer": "1"}, 'tools = ["pyton"]', "Did you mean 'python'"),
        ({"query": "z", "answer": "1"}, 'tools = ["search"]', "needs a knowledge base"),
        ({"query": "z", "answer": "1"}, "", "needs a language model"),
    ],
)
def test_bad_qa_tasks(row, toml, said):
    with (numbered_folder() / "train.jsonl").open("a") as file:
        file.write(json.dumps(row))
    Path("items/task.toml").write_text(toml)
    with pytest.raises(ae.InputError, match=said):
        ae.optimize("items")


def careful_reader(asked):
    """Right if the captain's passage is among those given."""
    ship = re.search(r"the ([A-Z]\w+)", asked.query.rpartition("Question:")[2])[1]
    captain = re.search(rf"The {ship} is .* captain was (.*)\.", asked.query)
    facts = captain and re.search(
        rf"{captain[1]} was born in (\w+) in (\d+).* as a (\w+)", asked.query
    )
    return (
        facts[1 if "Where" in asked.query else 2 if "year" in asked.query else 3] if facts else "?"
    )


@pytest.mark.slow
def test_qa_as_an_optimized_program_and_a_reader(serve):
    server = serve(careful_reader)
    run = with_model("trivia", server)
    assert (run.record.actor, run.record.baseline) == ("reader", "bm25+reader")
    assert run.test.before["exact_match"] < 0.5 < run.test.after["exact_match"] == 1
    assert len(server.requests) <= 2 * 48  # the reader is not paid for the program's search
    assert (
        avatar("ask", run.path, "Where was the first captain of the Petrel born?").stdout
        == "Skerry\n"
    )


@pytest.mark.slow
def test_a_program_optimized_with_no_model_gets_a_reader_later(serve):
    run, server = quick("trivia", metric="recall@5"), serve(careful_reader)
    options = model_options(server, "--metric", "f1", "--baselines", "bm25+reader")
    base, own = avatar_json("bench", "trivia", run.path, *options)["systems"]
    assert base["metrics"]["f1"] < own["metrics"]["f1"] == 1
    query = "Where was the first captain of the Petrel born?"
    assert avatar_json("ask", run.path, query, *model_options(server))["answer"] == "Skerry"


@pytest.mark.slow
def test_supporting_passages_are_guessed_where_training_has_only_answers():
    avatar("init", "t", "--example", "trivia")
    Path("t/train.csv").write_text(re.sub(r",[^,\n]*\n", "\n", Path("t/train.csv").read_text()))
    test = quick("t", metric="recall@5").test
    assert test.after["recall@5"] > test.before["recall@5"] + 0.2


def test_the_baselines_of_an_agent(serve):
    def find(item: int) -> str:
        """Look an item up."""
        return f"w{item}x"

    def script(asked):
        if "your answer was wrong" in asked.text:
            return "I hurried. Care helps."
        if "Write rules" in asked.text:
            return advice("Anything helps, and helps again.")
        if "tools" not in asked:
            return "no idea"
        return learner(asked) if asked.results else call("find", item=asked.number)

    server, task = serve(script), numbered(test=10, tools=[find])
    result = ae.bench(task, model="openai:actor", base_url=server.url)
    found = {
        x.name: (x.metrics["exact_match"], x.tool_calls, x.model_calls) for x in result.systems
    }
    assert found == {
        "react": (0.5, 1, 2),
        "no-tools": (0, 0, 1),
        "reflexion": (0.6, 1, 2),
        "avatar-c": (0.7, 1, 2),
    }
    assert result.systems[0].tokens > result.systems[1].tokens > 0
    learning = [asked.text for asked in server.requests if not asked.system]
    assert learning
    assert not re.search(r"item 10[12]\d|Expected", "".join(learning))


def test_bench_shows_what_it_measured_before_a_failure(serve):
    server = serve(lambda asked: error(401) if "was wrong" in asked.text else learner(asked))
    done = avatar("bench", numbered_folder(test=10), *model_options(server), status=1)
    assert (bool(re.search(r"no-tools +50.0", done.stdout)), "401" in done.stderr) == (True, True)


def test_bench_keeps_to_its_budget_and_says_what_it_left(serve):
    server = serve(learner)
    shown = avatar(
        "bench", numbered_folder(test=10), *model_options(server, "--max-calls", 15)
    ).stdout
    assert len(server.requests) == 15
    assert re.search(r"tokens +per correct +tool calls", shown)
    assert "Not reached within the budget: reflexion, avatar-c" in shown
