import contextlib
import csv
import json
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import append, avatar, write_jsonl
from hypothesis import given
from hypothesis import strategies as st

from avatar_engine import Example, InputError, KnowledgeBase, Node, Task, load_task
from avatar_engine.data.table import read_table


def contents(task):
    nodes = [task.kb.nodes[n] for n in range(len(task.kb.nodes))]
    return nodes, sorted(task.kb.edges()), task.train, task.val, task.test


def write_delimited(path, rows, delimiter=",", encoding="utf-8", above=""):
    with path.open("w", newline="", encoding=encoding) as file:
        file.write(above)
        writer = csv.DictWriter(file, list(rows[0]), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)


FORMS = {
    "a.jsonl": write_jsonl,
    "a.json": lambda path, rows: path.write_text(json.dumps(rows, indent=2)),
    "a.parquet": lambda path, rows: pq.write_table(pa.Table.from_pylist(rows), path),
    "a.tsv": lambda path, rows: write_delimited(path, rows, "\t"),
    "utf16.tsv": lambda path, rows: write_delimited(path, rows, "\t", "utf-16"),
    "excel.csv": lambda path, rows: write_delimited(path, rows, ";", "utf-8-sig", "Export\n\n"),
    "shouting.csv": lambda path, rows: write_delimited(
        path, [{f" {k.upper().replace('_', ' ')}": v for k, v in row.items()} for row in rows]
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_task(task, form):
    expected = contents(load_task(task))
    for path in list(task.glob("*.csv")):
        rows = list(csv.DictReader(path.read_text().splitlines()))
        path.unlink()
        FORMS[form](path.with_suffix(Path(form).suffix), rows)
    assert contents(load_task(task)) == expected


@pytest.mark.parametrize(
    ("written", "ids"),
    [
        ([17, 4.0], ("17", "4")),
        (17, ("17",)),
        ("[17, 4]", ("17", "4")),
        ("['17', '4']", ("17", "4")),
        ("17 | 4|17", ("17", "4")),
        ("17, 4", ("17", "4")),
        ("a,b", ("a,b",)),
        ("007", ("007",)),
    ],
)
def test_ways_to_write_answer_ids(tmp_path, written, ids):
    write_jsonl(tmp_path / "nodes.jsonl", [{"id": i} for i in (17, 4, 7, "007", "a,b")])
    write_jsonl(tmp_path / "train.jsonl", [{"query": "one", "answer_ids": written}])
    write_jsonl(tmp_path / "val.jsonl", [{"query": "two", "answer_ids": [4]}])
    assert load_task(tmp_path).train[0].answer_ids == ids


@pytest.mark.parametrize(
    ("file", "line", "said"),
    [
        ("train.csv", "Who?,mara-vos", "'mara-vos' is not the id of any node. Did you mean"),
        ("nodes.csv", "dunmere,town,Again,", "'dunmere' is already used at"),
        ("edges.csv", "dunmere,near,atlantis", "target 'atlantis' is not the id of any node"),
        ("val.csv", "Who?,", "must list at least one"),
        ("val.csv", ",dunmere", "query is empty"),
        ("val.csv", "Who, then?,dunmere", "3 cells under 2 column names"),
        ("val.csv", '"Who?,dunmere', "quote"),
        ("val.csv", "Who?,[dunmere", "not a valid list"),
    ],
)
def test_a_bad_row_is_named_before_any_work(task, file, line, said):
    number = append(task / file, line)
    error = avatar("optimize", task, status=2).stderr
    assert f"{file}, line {number}: " in error
    assert said in error
    assert not Path("runs").exists()
    assert not Path("stores").exists()


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (
            '{"id": 1, "query": "a", "answer_ids": "dunmere"}\n\n' * 2,
            "line 3: the id '1' is already",
        ),
        ('{"query": "a", "answer_ids": "dunmere"}\n{"query": \n', "line 2: .* not valid JSON"),
        ('[\n{"query": "a", "answer_ids": "dunmere"},\n3]', "line 3: a row must be a JSON object"),
        ('[{"query": "a", "answer_ids": "dunmere"}', "does not end"),
        ('{"q": "a"}', r"no 'query' column \(found: q\)"),
        ('{"query": "a", "other": "b"}', "no 'answer' or 'answer_ids' column"),
        ("", "has no rows"),
    ],
)
def test_bad_json(task, content, said):
    (task / "train.csv").unlink()
    (task / "train.jsonl").write_text(content)
    with pytest.raises(InputError, match=said):
        load_task(task)


@pytest.mark.parametrize(
    ("file", "content", "said"),
    [
        ("task.toml", b'metrik = "mrr"', "unknown setting 'metrik'"),
        ("task.toml", b'metric = "best"', "unknown metric 'best'"),
        ("task.toml", b"metric = ", "not valid TOML"),
        ("task.toml", b'[columns]\ntext = "body"', "no 'body' column"),
        ("task.toml", b'inputs = ["user"]', "no 'user' column"),
        ("train.jsonl", b"", "both train.csv and train.jsonl"),
        ("train.csv", b"query,answer_ids\ncaf\xe9,a\ncaf\xc3\xa9,b", "line 2: .* not UTF-8"),
        ("tools.py", b"x = 1\nimport nothing_like_it", "tools.py, line 2: ModuleNotFoundError"),
    ],
)
def test_bad_files(task, file, content, said):
    (task / file).write_bytes(content)
    with pytest.raises(InputError, match=said):
        load_task(task)


def test_rows_that_repeat_a_query_are_one_example(task, caplog):
    line = append(task / "train.csv", "who wrote the salt road?,tobin-hale")
    train = load_task(task).train
    assert (len(train), train[0].answer_ids) == (45, ("mara-voss", "tobin-hale"))
    assert f"line {line}: a repeated query" in caplog.text


def test_likely_slips_get_a_warning(task, caplog):
    append(task / "nodes.csv", "new,Book,New\xa0Book,")
    (task / "edges.csv").write_text("")
    nodes = load_task(task).kb.nodes
    assert "'Book' and 'book' count as different types" in caplog.text
    assert "edges.csv has no rows" in caplog.text
    assert nodes[nodes.position("new")].name == "New Book"


def test_a_missing_val_is_split_off_train_whatever_the_row_order(task):
    (task / "val.csv").unlink()
    header, *rows = (task / "train.csv").read_text().splitlines()
    first = load_task(task)
    (task / "train.csv").write_text("\n".join([header, *reversed(rows)]))
    assert len(first.val) == round(len(rows) / 4) == len(rows) - len(first.train)
    assert {e.query for e in first.val} == {e.query for e in load_task(task).val}


def test_a_single_file_is_split_three_ways(task):
    loaded = load_task(task / "train.csv")
    assert [len(split) for split in (loaded.train, loaded.val, loaded.test)] == [27, 9, 9]
    assert len({e.query for e in [*loaded.train, *loaded.val, *loaded.test]}) == 45


def test_own_column_names_and_further_inputs(tmp_path):
    (tmp_path / "task.toml").write_text(
        'inputs = ["shop"]\n[columns]\nquery = "Search Term"\n'
        'answer_ids = "bought"\nnode_id = "sku"'
    )
    (tmp_path / "nodes.csv").write_text("sku,title,colour,aliases\nk1,Kettle,red,pot|boiler\n")
    (tmp_path / "train.csv").write_text("search term,bought,shop,x\na,k1,north,1\nb,k1,north,2\n")
    loaded = load_task(tmp_path)
    assert loaded.kb.nodes[0] == Node(
        "k1", "node", "Kettle", "", ("pot", "boiler"), {"colour": "red"}
    )
    assert {e.text for e in [*loaded.train, *loaded.val]} == {"a\nnorth", "b\nnorth"}


def test_supporting_passages_are_the_targets_of_a_qa_task(tmp_path):
    write_jsonl(tmp_path / "nodes.jsonl", [{"id": "p"}])
    rows = [{"query": query, "answer": "yes", "supporting_ids": ["p"]} for query in "ab"]
    write_jsonl(tmp_path / "train.jsonl", rows)
    example = load_task(tmp_path).train[0]
    assert (example.answer, example.answer_ids) == ("yes", ("p",))


def test_ids_given_as_numbers_in_python_are_text():
    kb = KnowledgeBase([Node(1), Node(2)], [(1, "r", 2)])
    task = Task(kb=kb, train=[Example(1, "x", [1])], val=[Example(2, "y", 2)])
    assert [e.answer_ids for e in (*task.train, *task.val)] == [("1",), ("2",)]


def test_a_task_made_in_python_gets_the_same_checks():
    with pytest.raises(InputError, match=r"train\[1\]: the answer id 'b'"):
        Task(
            kb=KnowledgeBase([Node("a")]),
            train=[Example("1", "x", ("a",)), Example("2", "y", ("b",))],
        )


cells = st.text(
    st.characters(exclude_categories=["Cs"], exclude_characters="\0\r\xa0"), max_size=20
)


@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=5), st.sampled_from(list(FORMS)))
def test_any_text_survives_any_form(pairs, form):
    rows = [{"query": f"<{a}>", "note": f"<{b}>"} for a, b in pairs]
    with tempfile.TemporaryDirectory() as folder:
        FORMS[form](path := Path(folder, form), rows)
        read = read_table(path, {"query": ["query"]}, ["query"])
    assert [{**row.values, **row.extra} for row in read] == rows


@given(
    st.binary(max_size=60) | st.text('{}[]",:;\n\t query1\\', max_size=60).map(str.encode),
    st.sampled_from(list(FORMS)),
)
def test_any_bytes_give_rows_or_an_input_error(content, form):
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(InputError):
        (path := Path(folder, form)).write_bytes(content)
        rows = read_table(path, {"query": ["query"]}, ["query"])
        assert all(row.where.startswith(str(path)) for row in rows)
