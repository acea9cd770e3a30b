"""Files as people save them give the same task as clean ones, or a message with the cause."""

import csv
import datetime
import gzip
import json
import lzma
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from conftest import quick, write_jsonl
from hypothesis import given
from hypothesis import strategies as st

import avatar_engine as ae
from avatar_engine.core import answers
from avatar_engine.core.answers import final_answer
from avatar_engine.data.rows import Row
from avatar_engine.data.text_files import read_text


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


def contents(task):
    return list(task.kb.nodes), sorted(task.kb.edges()), task.train, task.val, task.test


def asked(nodes, *cells, column="answer_ids"):
    for name, rows in {
        "nodes": [["id"], *([node] for node in nodes)],
        "test": [["query", column], *([f"q{n}", cell] for n, cell in enumerate(cells))],
    }.items():
        with Path(f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(rows)
    return ae.load_task(".").test


@pytest.mark.slow
def test_workbooks_are_tables_and_one_can_be_the_whole_task(task):
    expected, sheets = contents(ae.load_task(task)), {"Read me": [["Made in May"]]}
    for path in list(task.glob("*.csv")):
        rows = [["Export"], [], *csv.reader(path.read_text().splitlines())]
        workbook(path.with_suffix(".xlsx"), Notes=[["Made in May"]], Sheet1=rows)
        sheets[path.stem] = rows
        path.unlink()
    assert contents(ae.load_task(task)) == expected
    workbook("all.xlsx", **sheets)
    assert contents(ae.load_task("all.xlsx")) == expected
    workbook("two.xlsx", Nodes=sheets["nodes"], Queries=sheets["train"])
    assert [len(ae.load_task("two.xlsx").split(s)) for s in ("train", "val", "test")] == [27, 9, 9]
    workbook("unclear.xlsx", May=sheets["train"], June=sheets["val"])
    with pytest.raises(ae.InputError, match="'May' and 'June' could each be the table"):
        ae.load_task("unclear.xlsx")


def test_cells_read_as_they_are_shown():
    nodes = [["id", "since", "price"], [7, datetime.date(2020, 1, 2), 0.1 + 0.2], [8.0, None, 3]]
    book = workbook("t.xlsx", nodes=nodes, test=[["query", "answer_ids"], ["a", 7], ["b", 8]])
    book["nodes"]["A2"].number_format = "000"
    book.save("t.xlsx")
    task = ae.load_task("t.xlsx")
    assert [e.answer_ids for e in task.test] == [("007",), ("8",)]
    assert task.kb.nodes[0].fields == {"since": "2020-01-02", "price": "0.3"}
    book["nodes"]["C3"] = "=1+2"
    book.save("t.xlsx")
    with pytest.raises(ae.InputError, match="nodes, row 3: the formula in C3 has no saved value"):
        ae.load_task("t.xlsx")


@pytest.mark.slow
@given(st.integers(0, 99), st.integers(0, 3000), st.sampled_from([b"", b"<", b"9", b'" x="']))
def test_a_damaged_workbook_is_read_or_refused(tmp_path_factory, part, place, junk):
    path = tmp_path_factory.mktemp("book") / "t.xlsx"
    workbook(path, test=[["query", "answer"], ["a", 7]])
    with zipfile.ZipFile(path) as archive:
        parts = [(name, archive.read(name)) for name in archive.namelist()]
    with zipfile.ZipFile(path, "w") as archive:
        for number, (name, raw) in enumerate(parts):
            at = place % len(raw)
            archive.writestr(name, raw[:at] + junk + raw[at + 1 :] if number == part % 9 else raw)
    with suppress(ae.InputError):
        assert len(ae.load_task(path).test) == 1


@pytest.mark.parametrize(
    ("encoding", "query"),
    [
        ("cp1252", "Where is the café “Müller”, and is it under €5?"),
        ("cp1251", "Какой город является столицей России и где он находится?"),
        ("gbk", "中国的首都是哪一个城市，它有多少人口？"),
        ("cp932", "日本の首都はどこですか、人口はどのくらいですか？"),
        ("utf-16-le", "Where is the café?"),
        ("utf-32", "Where is the café?"),
    ],
)
def test_other_encodings(encoding, query, caplog):
    Path("test.csv").write_text(f"query;answer\r\n{query};x\r\n", encoding=encoding)
    assert ae.load_task(".").test[0].query == query
    assert ("is not UTF-8. Read as" in caplog.text) == (encoding != "utf-32")


@pytest.mark.parametrize("encoding", ["cp1251", "utf-8"])
def test_an_encoding_is_told_from_a_line_far_down(encoding):
    query = "Какой город является столицей России и где он находится?"
    Path("test.csv").write_text(f"query,answer\n{'x' * 400_000},a\n{query},b", encoding=encoding)
    assert ae.load_task(".").test[1].query == query


pieces = ["\x1b[31m", "\x1b(B", "\x1b$B", "\x1b$)C", "+AOk-", "~{<:Ky~}", "\nGIF89a", "\n%PDF-"]
pieces += ['<meta charset="iso-8859-1">', "\n# coding: cp1251", "\x01\x02", "\n", "é", "北"]
characters = st.characters(exclude_categories=["Cs"], exclude_characters="\0\r\ufeff")


@given(st.lists(st.sampled_from(pieces) | characters).map("".join))
def test_utf_8_is_never_taken_for_anything_else(tmp_path_factory, content):
    (path := tmp_path_factory.getbasetemp() / "any.txt").write_bytes(f"x{content}".encode())
    assert read_text(path) == f"x{content}"


@pytest.mark.parametrize("pack", [gzip.compress, lzma.compress])
def test_a_compressed_file_with_a_plain_name_is_refused(pack):
    Path("test.csv").write_bytes(pack(b"query,answer\na,b\n"))
    with pytest.raises(ae.InputError, match="this file is compressed"):
        ae.load_task(".")


@pytest.mark.parametrize(
    ("nodes", "written", "ids"),
    [
        (["17", "4"], "17.0", ("17",)),
        (["17.0", "4.0"], "17|4.0", ("17", "4")),
        (["007", "4"], "7", ("007",)),
        (["7", "4"], "[007, 4]", ("7", "4")),
        (["7", "007"], "007, 7.0", ("007", "7")),
        (["250", "250.0"], "250.0", ("250.0",)),
        (["17", "4"], "[17  4]", ("17", "4")),
        (["a", "b", "ab"], "['a' 'b']", ("a", "b")),
        (["a", "b"], "('a', 'b')", ("a", "b")),
        (["a", "b"], "[a, b]", ("a", "b")),
        (["a", "b"], "a\nb", ("a", "b")),
        (["a", "b"], "a、b", ("a", "b")),
        (["a;1", "b"], "a;1, b", ("a;1", "b")),
        (["1.10", "1.1"], "[1.10]", ("1.10",)),
        (["1_0", "10"], "[1_0]", ("1_0",)),
    ],
)
def test_ids_and_lists_of_them(nodes, written, ids):
    assert asked(nodes, written)[0].answer_ids == ids


@pytest.mark.parametrize(
    ("nodes", "written", "said"),
    [
        (["07", "007"], "7", "could be the id '007' or '07'"),
        (["1234567890123"], "1.23457E+12", "a spreadsheet has rounded"),
        (["1.23457E+12"], "1", "nodes.csv, line 2: a spreadsheet has rounded"),
    ],
)
def test_ids_that_cannot_be_told(nodes, written, said):
    with pytest.raises(ae.InputError, match=said):
        asked(nodes, written)


@pytest.mark.parametrize("column", ["label", "answer", "Product Code"])
def test_a_column_of_node_ids_is_found_under_any_name(column, caplog):
    assert [e.answer_ids for e in asked("ab", "a", "a; b", column=column)] == [("a",), ("a", "b")]
    assert "read as the ids of the right nodes" in caplog.text
    with pytest.raises(ae.InputError, match="line 6: the answer id 'c'"):
        asked("ab", *"ababc", column=column)


def test_answers_in_words_can_be_lists():
    cells = ('["Ada", "Quill"]', "['Ada', 'Quill']", "Ada | Quill")
    assert {e.answers for e in asked("x", *cells, column="answers")} == {("Ada", "Quill")}
    whole = ("[1, 2]", "a | b; c")
    assert [e.answers for e in asked("x", cells[0], *whole, column="answer")] == [
        ("Ada", "Quill"),
        *zip(whole),
    ]


items = st.lists(st.text("ab1 '\"\\,é", min_size=1).map("<{}>".format), min_size=1, max_size=4)


@given(
    items, st.sampled_from([json.dumps, repr, lambda x: repr(tuple(x)), lambda x: str(np.array(x))])
)
def test_any_list_survives_being_written_out(listed, write):
    assert Row("", {"x": write(listed)}, {}).items("x", "|") == tuple(dict.fromkeys(listed))


@given(st.text("[](){}'\",|\\ 1_a.e-\n", max_size=12))
def test_any_cell_gives_items_or_an_input_error(cell):
    with suppress(ae.InputError):
        assert all(Row("", {"x": cell}, {}).items("x", "|,", {"1", "a"}))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("letters", "maker", "town"),
    [
        ("山水火木金土日月星云风雨", "{}的作者是谁？", "{}是在哪里出版的？"),
        ("가나다라마바사아자차카타", "{}의 저자는 누구입니까?", "{}는 어디에서 출판되었습니까?"),
        ("бвгджзклмнпр", "Кто написал {}?", "Где издали {}?"),
    ],
)
def test_queries_in_other_scripts_are_linked_and_learned(letters, maker, town):
    names = iter(a + b + c for a in letters for b in letters[:4] for c in letters[-3:])
    edges = [(book, r, next(names)) for book in [next(names) for _ in range(40)] for r in "xy"]
    write_jsonl(Path("nodes.jsonl"), ({"id": n} for n in {e[i] for e in edges for i in (0, 2)}))
    write_jsonl(Path("edges.jsonl"), ({"from": a, "type": r, "to": b} for a, r, b in edges))
    rows = [{"query": (maker if r == "x" else town).format(a), "label": b} for a, r, b in edges]
    write_jsonl(Path("queries.jsonl"), rows)
    assert quick(".").test.after["hit@1"] == 1


def test_answers_in_other_scripts_are_compared_by_character():
    example = ae.Example("1", "q", answer="北京大学")
    assert answers.answer_metric("exact_match")(example, final_answer("Answer：北京 大学。")) == 1
    assert answers.answer_metric("f1")(example, "北京") == pytest.approx(2 / 3)


def test_a_fence_and_quotes_around_triples_are_not_data(task):
    expected, edges = contents(ae.load_task(task)), (task / "edges.csv").read_text().splitlines()
    (task / "edges.csv").unlink()
    (task / "triples.tsv").write_text("".join('"' + e.replace(",", '"\t"') + '"\n' for e in edges))
    (task / "nodes.csv").write_text(f"```csv\n{(task / 'nodes.csv').read_text()}```\n")
    assert contents(ae.load_task(task)) == expected


def test_triples_under_a_header_are_read_as_any_table(task):
    expected, edges = contents(ae.load_task(task)), (task / "edges.csv").read_text().splitlines()
    (task / "edges.csv").unlink()
    lines = ("{2};{0};{1};seen\n".format(*edge.split(",")) for edge in edges)
    (task / "triples.csv").write_text("Export of May\n\n" + "".join(lines) + ";;;\n")
    assert contents(ae.load_task(task)) == expected


def test_a_faulty_sheet_is_not_passed_over_for_another():
    rows = [["query", "answer"], ["a", 7]]
    workbook("test.xlsx", New=[*rows, ["b", "=1+2"]], Old=rows)
    with pytest.raises(ae.InputError, match="New, row 3: the formula"):
        ae.load_task(".")


def test_settings_and_code_are_found_whatever_the_case_of_their_names(task):
    (task / "task.toml").unlink()
    (task / "Task.TOML").write_text('description = "Found"\n')
    (task / "Tools.PY").write_text("def metric(example, answer):\n    return 0.25\n")
    assert ae.load_task(task).description == "Found"
    run = ae.optimize(task, epochs=0, embedding_model="none")
    assert ae.bench(task, run, embedding_model="none").systems[-1].metrics["metric"] == 0.25


@pytest.mark.parametrize("name", ["test.tsv", "Test.TSV", "test.csv"])
def test_judgements_as_a_spreadsheet_saves_them(name):
    write_jsonl(Path("corpus.jsonl"), [{"_id": n, "text": "words"} for n in ("007", "8")])
    write_jsonl(Path("queries.jsonl"), [{"_id": str(n), "text": f"q{n}"} for n in range(9)])
    Path("Qrels").mkdir()
    header = "query-id,corpus-id,score\n"
    Path("Qrels/train.tsv").write_text(header + "".join(f"{n},8,1\n" for n in range(2, 9)))
    Path("Qrels", name).write_text(header + "0.0,7.0,1.0\n1,8.0,1.0\n")
    assert [(e.id, e.answer_ids) for e in ae.load_task(".").test] == [
        ("0", ("007",)),
        ("1", ("8",)),
    ]


def test_a_missing_column_is_reported_with_the_header_and_not_a_fuller_row():
    Path("test.csv").write_text('id,answer\nq0,a|b;c\nq1,"Bo, Jr."\n')
    with pytest.raises(ae.InputError, match=r"no 'query' column \(found: id, answer\)"):
        ae.load_task(".")
