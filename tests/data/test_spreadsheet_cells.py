"""What the user sees in a table is what counts, and rows that are not data are left out."""

import datetime
import random
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import append, write_jsonl

import avatar_engine as ae

MOMENT = datetime.datetime(2024, 1, 5, 14, 7, 9)
SHOWN = [
    (0.25, "0%", "25%"),
    (0.1234, "0.0%", "12.3%"),
    (1 / 3, "0.00", "0.33"),
    (2.675, "0.00", "2.68"),
    (2.5, "0", "3"),
    (1234567.891, "#,##0.0#", "1,234,567.89"),
    (-1234.5, '"$"#,##0.00', "-$1,234.50"),
    (-1234.5, "#,##0.00_);[Red](#,##0.00)", "(1,234.50)"),
    (5, "#,##0.00\\ [$€-407]", "5.00 €"),
    (5, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)', "$5.00"),
    (12.5, '0.0 "kg"', "12.5 kg"),
    (1500000, '0.0,,"M"', "1.5M"),
    (12345, "0.00E+00", "1.23E+04"),
    (1.5, "# ?/?", "1 1/2"),
    (5551234, "000\\-0000", "555-1234"),
    (datetime.time(9, 30), "hh:mm", "09:30"),
    (datetime.time(21, 30), "h:mm AM/PM", "9:30 PM"),
    (datetime.timedelta(hours=26, minutes=5), "[h]:mm", "26:05"),
    (MOMENT, "dd/mm/yyyy hh:mm", "05/01/2024 14:07"),
    (MOMENT, "d-mmm-yy", "5-Jan-24"),
    (MOMENT, "[$-409]dddd, mmmm d, yyyy;@", "Friday, January 5, 2024"),
    (MOMENT, "mm:ss", "07:09"),
]


def formatted(cells, path=Path("test.xlsx")):
    book = openpyxl.Workbook()
    book.active.append(["id", "query", "answer"])
    for number, (value, code, *_) in enumerate(cells, 2):
        book.active.append([1000 + number, value, value])
        book.active.cell(number, 1).number_format = "#,##0"
        for column in (2, 3):
            book.active.cell(number, column).number_format = code
    book.save(path)
    return ae.load_task(path.parent).test


def test_a_workbooks_cells_are_asked_and_answered_as_they_are_shown():
    examples = formatted(SHOWN)
    assert [(e.query, e.answer) for e in examples] == [(shown, shown) for *_, shown in SHOWN]
    assert (examples[0].id, examples[0].answers) == ("1002", ("25%", "0.25"))


def test_any_number_format_shows_some_text_or_leaves_the_value_alone():
    from avatar_engine.data.workbooks import shown

    rng = random.Random(0)
    pieces = [*'0#?.,%/;[]"\\_*hmsdy$ ', "E+0", "AM/PM", "[h]", "?/", "0.0"]
    values = [0, -1, 1e-30, 1e299, float("nan"), MOMENT, MOMENT.time(), datetime.timedelta(-1)]
    for _ in range(20_000):
        code = "".join(rng.choices(pieces, k=rng.randrange(9)))
        assert shown(rng.choice([*values, rng.uniform(-1e6, 1e6)]), code) != ""


@pytest.mark.parametrize(
    ("column", "answer"),
    [
        (pa.array([0.1], pa.float32()), "0.1"),
        (pa.array([[0.1]], pa.list_(pa.float32())), "0.1"),
        (pa.array([{"x": 0.1}], pa.struct({"x": pa.float32()})), '{"x": 0.1}'),
        (pa.array([datetime.datetime(2024, 1, 5)]), "2024-01-05"),
    ],
)
def test_parquets_values_are_read_as_they_print(column, answer):
    pq.write_table(pa.table({"query": ["q"], "answer": column}), "test.parquet")
    assert ae.load_task(".").test[0].answer == answer


def queries(content):
    Path("test.csv").write_text(content, encoding="utf-8")
    return [(e.query, e.answer) for e in ae.load_task(".").test]


@pytest.mark.parametrize(
    "rest",
    [
        "Total,7\nc,5\n",
        "c,5\nTOTAL:,12\n",
        "c,5\nGrand Total,\n",
        "c,5\n,12\n",
        "c,5\nSum,12\nAverage,4\n",
    ],
)
def test_a_row_of_totals_is_left_out_and_named(rest, caplog):
    assert queries("query,answer\na,3\nb,4\n" + rest) == [("a", "3"), ("b", "4"), ("c", "5")]
    assert "a row of totals is left out" in caplog.text


def test_a_row_of_totals_is_no_node_or_edge(task):
    expected = ae.load_task(task).kb.key
    append(task / "nodes.csv", "Total,,,40")
    append(task / "edges.csv", "Total,,")
    assert ae.load_task(task).kb.key == expected


@pytest.mark.parametrize("row", ["Total,an oil company", "mean,0", "What is the total?,7", "c,7"])
def test_a_row_that_only_resembles_totals_is_kept(row):
    assert queries(f"query,answer\na,3\nb,4\n{row}\n")[-1] == tuple(row.split(","))


@pytest.mark.parametrize(
    "joined",
    ["query,answer\nb,2", '\ufeff"query","answer"\nb,2', "Query, ANSWER\nb,2", "answer,query\n2,b"],
)
def test_the_header_of_a_joined_file_is_left_out_and_named(joined, caplog):
    assert queries(f"query,answer\na,1\n{joined}\n") == [("a", "1"), ("b", "2")]
    assert "line 3: a repeated header is left out" in caplog.text


def test_a_header_that_was_converted_with_the_rows_is_left_out():
    rows = [("a", "1"), ("query", "answer")]
    write_jsonl(Path("test.jsonl"), ({"query": q, "answer": a} for q, a in rows))
    assert [e.query for e in ae.load_task(".").test] == ["a"]
