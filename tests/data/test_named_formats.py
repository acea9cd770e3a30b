"""Known data sets are read by their named formats. The general reader asks where it cannot tell."""

import csv
import json
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import with_model, write_jsonl
from hypothesis import given
from hypothesis import strategies as st

import avatar_engine as ae


def saved(rows, kind="jsonl", toml="", folder=Path("t")):
    folder.mkdir(exist_ok=True)
    for old in folder.glob("test.*"):
        old.unlink()
    (folder / "task.toml").write_text(toml)
    path = folder / f"test.{kind}"
    rows = [
        row if {"input", "messages"} & {*row} else {"question": f"q{n}", **row}
        for n, row in enumerate(rows)
    ]
    if kind == "jsonl":
        write_jsonl(path, rows)
    elif kind == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            for row in rows:
                writer.writerow(
                    {k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in row.items()}
                )
    return ae.load_task(folder)


def right_options(task):
    shown = (
        dict(line.split(") ", 1) for line in e.inputs["options"].split("\n")) for e in task.test
    )
    return [options[e.answer] for options, e in zip(shown, task.test, strict=True)]


KINDS = ["jsonl", "csv", "parquet"]
DIGITS, PETS = ["1", "2", "3", "4"], ["cat", "cow", "dog", "eel"]


def test_an_answer_that_could_be_a_position_or_a_text_is_asked_about():
    rows = [{"choices": DIGITS, "answer": 1}]
    assert right_options(saved(rows, "parquet")) == ["2"]
    with pytest.raises(ae.InputError, match=r"line 2: the answer '1' could be .*option_answers"):
        saved(rows, "csv")
    assert right_options(saved(rows, "csv", 'option_answers = "from_0"')) == ["2"]
    assert right_options(saved(rows, "csv", 'option_answers = "text"')) == ["1"]
    assert right_options(saved([{"subject": "sums", **rows[0]}], "csv")) == ["2"]
    with pytest.raises(ae.InputError, match="could be an option's letter"):
        saved([{"choices": ["B", "A", "O"], "answer": "A"}])


@pytest.mark.parametrize("kind", KINDS)
def test_the_other_rows_settle_how_answers_name_options(kind):
    from_0 = [{"choices": DIGITS, "answer": 1}, {"choices": PETS, "answer": 0}]
    assert right_options(saved(from_0, kind)) == ["2", "cat"]
    from_1 = [{"choices": PETS, "answer": 1}, {"choices": PETS, "answer": 4}]
    assert right_options(saved(from_1, kind)) == ["cat", "eel"]
    with pytest.raises(ae.InputError, match="is not a position counted from"):
        saved([*from_0, *from_1], kind)


@given(st.lists(st.sampled_from(["cat", "dog", "", "E. coli"]), max_size=4), st.sampled_from(KINDS))
def test_repeated_and_blank_options_keep_their_places(tmp_path_factory, others, kind):
    rows = [{"choices": ["cat", *others, "yak", "eel"], "answer": "BCDEF"[len(others)]}]
    assert right_options(saved(rows, kind, folder=tmp_path_factory.mktemp("t"))) == ["yak"]


def test_an_option_with_the_right_ones_text_is_right_too():
    task = saved([{"choices": ["cat", "cat", "dog"], "answer": "B"}])
    assert task.test[0].answers == ("B", "A")


def test_options_that_only_start_like_letters_are_whole():
    germs = ["A. niger", "B. subtilis", "E. coli"]
    assert right_options(saved([{"choices": germs, "answer": "C"}])) == ["E. coli"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("column", ["answerKey", "answer"])
def test_options_go_by_their_own_labels(kind, column):
    rows = [{"choices": {"text": PETS, "label": DIGITS}, column: "2"}]
    assert right_options(saved(rows, kind)) == ["cow"]


def test_arc_as_it_is_published_and_as_pandas_saves_it():
    options = [{"text": text, "label": label} for text, label in zip(PETS, DIGITS, strict=True)]
    task = saved([{"question": {"stem": "Which?", "choices": options}, "answerKey": "2"}])
    assert (task.test[0].query, right_options(task)) == ("Which?", ["cow"])
    saved([{"choices": {"text": PETS, "label": DIGITS}, "answerKey": "2"}], "parquet")
    pd.read_parquet("t/test.parquet").to_csv("t/test.csv")
    Path("t/test.parquet").unlink()
    assert right_options(ae.load_task("t")) == ["cow"]


@pytest.mark.parametrize("kind", KINDS)
def test_columns_a_b_and_c_are_options_only_if_the_answers_say_so(kind, caplog):
    rows = [{"a": 1, "b": 2, "c": 3, "answer": 2}]
    task = saved(rows, kind)
    assert (task.metric, task.test[0].answer, task.test[0].inputs) == ("exact_match", "2", {})
    named = 'format = "lettered"\noption_answers = "from_0"'
    assert right_options(saved(rows, kind, named)) == ["3"]
    assert right_options(saved([{**rows[0], "answer": "B"}], kind)) == ["2"]
    assert "is read in the format lettered" in caplog.text


def test_a_markdown_heading_is_no_worked_answer():
    task = saved([{"answer": "Intro\n#### Notes"}, {"answer": "Yes"}])
    assert (task.metric, task.test[0].answer) == ("exact_match", "Intro\n#### Notes")
    worked = [{"answer": "2 + 2\n#### 4"}]
    assert saved(worked).test[0].answer == "4"
    assert saved(worked, toml='format = "plain"').test[0].answer == "2 + 2\n#### 4"
    with pytest.raises(ae.InputError, match=r"there is no format 'gsm'\. Use plain, alpaca"):
        saved(worked, toml='format = "gsm"')


def test_numbers_that_could_be_counts_or_ids_are_asked_about():
    write_jsonl(Path("t/nodes.jsonl"), ({"id": n, "name": f"Shop {n}"} for n in range(1, 30)))
    rows = [{"answer": 2}, {"answer": 7}]
    with pytest.raises(ae.InputError, match='answer = "answer", or answer_ids = "answer"'):
        saved(rows, "csv")
    for toml in ('[columns]\nanswer = "answer"', 'metric = "numeric"'):
        assert [e.answer for e in saved(rows, "csv", toml).test] == ["2", "7"]
    for toml in ('[columns]\nanswer_ids = "answer"', 'metric = "mrr"'):
        assert [e.answer_ids for e in saved(rows, "csv", toml).test] == [("2",), ("7",)]


@pytest.mark.parametrize("kind", KINDS)
def test_an_answer_with_its_aliases(kind):
    trivia = {"aliases": ["NYC", "New York"], "normalized_value": "new york", "value": "New York"}
    assert {*saved([{"answer": trivia}], kind).test[0].answers} == {"New York", "NYC"}
    spans = {"text": ["Ada", "Quill"], "answer_start": [0, 4]}
    [example] = saved([{"context": "Ada Quill", "answers": spans}], kind).test
    assert (example.answers, example.inputs) == (("Ada", "Quill"), {"context": "Ada Quill"})


@pytest.mark.parametrize("kind", KINDS)
def test_alpaca_rows_ask_the_instruction_with_any_input(kind):
    rows = [
        {"instruction": "Name a colour.", "input": "", "output": "Red"},
        {"instruction": "Translate.", "input": "Rot", "output": "Red"},
    ]
    assert [e.prompt for e in saved(rows, kind).test] == ["Name a colour.", "Translate.\n\nRot"]


def chat(*turns):
    return [{"role": role, "content": content} for role, content in turns]


@pytest.mark.parametrize("kind", KINDS)
def test_chat_messages_are_read_as_what_was_said(kind):
    def read(*rows):
        task = saved(rows, kind)
        return task.instructions, [(e.prompt, e.answer) for e in task.test]

    brief, hi = ("system", "Be brief."), ("user", "Hi")
    assert read({"input": chat(brief, hi), "ideal": "Yo"}) == ("Be brief.", [("Hi", "Yo")])
    assert read({"messages": chat(hi, ("assistant", "Yo"))}) == ("", [("Hi", "Yo")])
    parts = ("user", [{"type": "text", "text": "Hi"}])
    assert read({"input": chat(parts), "output": chat(("assistant", "Yo"))})[1] == [("Hi", "Yo")]
    longer = chat(hi, ("assistant", "Yo"), ("user", "Why?"), ("assistant", "So."))
    assert read({"input": chat(brief, hi), "answer": "a"}, {"input": longer, "answer": "b"}) == (
        "",
        [("Be brief.\n\nHi", "a"), ("User: Hi\n\nAssistant: Yo\n\nUser: Why?", "b")],
    )
    with pytest.raises(ae.InputError, match="holds 'image_url', and only text can be read"):
        read({"input": chat(("user", [{"type": "image_url"}])), "answer": "a"})


@pytest.mark.slow
@pytest.mark.parametrize("label", [-1, None, "<unk>"])
def test_hidden_test_labels_give_no_test_figure(label, serve, caplog):
    write_jsonl(Path("t/train.jsonl"), ({"text": f"r{n}", "label": n % 2} for n in range(12)))
    write_jsonl(Path("t/test.jsonl"), ({"text": f"s{n}", "label": label} for n in range(4)))
    assert with_model("t", serve(lambda asked: "1"), epochs=0).test is None
    assert "there will be no test figure" in caplog.text
    with pytest.raises(ae.InputError, match=r"the real ones are hidden|no 'answer'"):
        ae.load_task("t/test.jsonl")


def test_minus_one_is_a_label_where_training_has_it():
    write_jsonl(Path("t/train.jsonl"), ({"text": f"r{n}", "label": n % 2 or -1} for n in range(12)))
    assert len(saved([{"label": -1}] * 3).test) == 3


@pytest.mark.parametrize(
    ("column", "toml"),
    [
        ("Group", ""),
        ("group", 'inputs = ["group"]'),
        ("shop", '[columns]\ngroup = "shop"'),
        ("shop", 'inputs = ["shop"]\n[columns]\ngroup = "shop"'),
    ],
)
def test_a_group_reaches_the_example(column, toml):
    smart = {
        "instruction": "Think.",
        "input": "### Task\nWhy?\n### Reasoning Steps",
        "output": "### Final Response\nSo.",
    }
    for row in ({"answer": "a"}, smart):
        assert saved([{**row, column: 7.0}], toml=toml).test[0].group == "7"
