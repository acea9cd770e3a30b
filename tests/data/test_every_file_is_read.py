"""Shards, compressed files and damaged logs are read, and whatever is left out is named."""

import bz2
import gzip
import json
import lzma
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import sql, write_jsonl

import avatar_engine as ae

CLASSES = {"label": {"names": ["bad", "good"], "_type": "ClassLabel"}, "text": {"dtype": "string"}}
CARD = """---
dataset_info:
  features:
  - name: label
    dtype:
      class_label:
        names:
          '0': bad
          '1': good
---
"""


def shard(name, labels, features=CLASSES):
    (path := Path("hub", name)).parent.mkdir(parents=True, exist_ok=True)
    table = pa.table({"text": [f"{name} {n}" for n in range(len(labels))], "label": labels})
    if features:
        about = json.dumps({"info": {"features": features}})
        table = table.replace_schema_metadata({"huggingface": about})
    if path.suffix == ".parquet":
        pq.write_table(table, path)
    else:
        with pa.ipc.new_stream(str(path), table.schema) as writer:
            writer.write_table(table)


@pytest.mark.parametrize(
    "layout",
    [
        "{}-0000{}-of-00002.parquet",
        "data/{}-0000{}-of-00002-9a1b.parquet",
        "plain_text/{}-0000{}-of-00002.parquet",
        "{}/data-0000{}-of-00002.arrow",
    ],
)
def test_a_hugging_face_folder_is_read_with_its_class_names(layout):
    for split in ("train", "validation", "test"):
        shard(layout.format(split, 0), [0, 1])
        shard(layout.format(split, 1), [1, -1])
    task = ae.load_task("hub")
    assert [e.answer for e in task.examples] == ["bad", "good", "good"] * 3
    assert len({e.id for e in task.examples}) == 9


def test_class_names_may_be_in_the_card_and_other_files_are_named(caplog):
    shard("data/train-00000-of-00003.parquet", [0, 1] * 4, None)
    shard("data/test-00000-of-00001.parquet", [-1, -1], None)
    shard("data/unsupervised-00000-of-00001.parquet", [-1], None)
    Path("hub/README.md").write_text(CARD)
    task = ae.load_task("hub")
    assert ({e.answer for e in task.examples}, len(task.test)) == ({"bad", "good"}, 0)
    for said in ("only 1 of this split's 3", "every label is -1", "Not read: hub/data/unsuper"):
        assert said in caplog.text
    shard("other/train-00000-of-00001.parquet", [0, 1])
    with pytest.raises(ae.InputError, match="several data sets: data, other"):
        ae.load_task("hub")


PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda raw: pa.compress(raw, "zstd", asbytes=True),
}


@pytest.mark.parametrize("suffix", PACKERS)
def test_compressed_tables_give_the_same_task(task, suffix):
    plain = ae.load_task(task)
    for path in list(task.glob("*.csv")):
        Path(f"{path}.{suffix}").write_bytes(PACKERS[suffix](path.read_bytes()))
        path.unlink()
    packed = ae.load_task(task)
    assert (packed.examples, packed.kb.key) == (plain.examples, plain.kb.key)
    test = task / f"test.csv.{suffix}"
    test.write_bytes(test.read_bytes()[:-30])
    with pytest.raises(ae.InputError, match="cannot be unpacked"):
        ae.load_task(task)


def test_a_table_that_is_not_part_of_the_task_is_named(task, caplog):
    (task / "test.csv").rename(task / "test_set.csv")
    (task / "train.csv.1").write_text("query,answer_ids\n")
    (task / "notes.txt").write_text("Made in May")
    ae.load_task(task)
    assert f"Not read: {task / 'test_set.csv'}, {task / 'train.csv.1'}. " in caplog.text


def line(query):
    row = {"messages": [{"role": "user", "content": query}], "reward": 1}
    return (json.dumps(row, ensure_ascii=False) + "\n").encode()


def stored():
    return "".join(query for (query,) in sql("SELECT query FROM trajectories ORDER BY query"))


def test_each_file_in_a_folder_of_logs_is_read_or_named(caplog):
    files = {
        "a.jsonl": line("a"),
        "a.jsonl.1": line("b"),
        "a.log.2024-01-31.gz": gzip.compress(line("c")),
        "b.jsonl.gz": gzip.compress(line("d")),
        "c.ndjson": line("e"),
        "d.csv": b'messages\n"[{""role"": ""user"", ""content"": ""f""}]"\n',
    }
    others = {"e.zip": b"PK", ".f.jsonl": line("g"), "empty.jsonl": b"", "sums.csv": b"a,b\n1,2\n"}
    Path("logs").mkdir()
    for name, content in (files | others).items():
        Path("logs", name).write_bytes(content)
    ae.import_logs("logs")
    assert stored() == "abcdef"
    assert all(name in caplog.text for name in others)


@pytest.mark.slow
@pytest.mark.parametrize(
    "rest",
    [line("c")[:20], line("é")[:44], line("c")[:20] + b"\0" * 9, line("c")[:20] + b"\n" + line("")],
)
def test_a_torn_line_is_named_and_the_whole_ones_are_read(rest, caplog):
    Path("log.jsonl").write_bytes(line("a") + line("b") + rest)
    assert ae.import_logs("log.jsonl")[0]["trajectories"] == 2 + rest.endswith(b"\n")
    assert stored() == "ab"
    assert "log.jsonl, line 3: this row is not valid JSON" in caplog.text


def test_a_torn_line_is_stored_once_it_is_whole():
    whole = line("a") + line("b")
    Path("log.jsonl.gz").write_bytes(gzip.compress(whole, 0)[:-20])
    ae.import_logs("log.jsonl.gz")
    assert stored() == "a"
    Path("log.jsonl.gz").write_bytes(gzip.compress(whole))
    ae.import_logs("log.jsonl.gz")
    assert stored() == "ab"


def test_a_log_keeps_the_id_that_stores_know_it_by():
    def row(calls):
        called = [{"function": {"name": "look", "arguments": '{"n": 1}'}}] * calls
        talk = [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": called}]
        return {"messages": talk, "reward": 1, "expected": "b"}

    write_jsonl(Path("log.jsonl"), map(row, range(3)))
    assert ae.import_logs("log.jsonl")[0]["run_id"] == "log-34596627d26e"
