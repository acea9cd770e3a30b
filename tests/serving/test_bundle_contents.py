"""A bundle holds what the user named and examples that the task still has, and lists them."""

import json
import shutil
from pathlib import Path

import pytest
from conftest import avatar, numbered_folder, with_model, write_jsonl
from scripted import advice, call

import avatar_engine as ae
from avatar_engine.models import keys

TOOL = '''
def item(number: int) -> str:
    """Look up an item."""
    return {}
'''


def using_item(asked):
    return asked.results[0] if asked.results else call("item", number=asked.number)


def run_with(serve, files):
    folder = numbered_folder(2, 2)
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    return with_model(folder, serve(using_item), epochs=0)


def manifest(bundle):
    return json.loads((bundle / "bundle.json").read_text())


def tool_files(bundle):
    """Also checks that the list of files is whole."""
    held = {p.relative_to(bundle).as_posix() for p in bundle.rglob("*") if p.is_file()}
    assert held == {*manifest(bundle)["files"], "bundle.json"}
    return sorted(name.removeprefix("tools/") for name in held if name.startswith("tools/"))


def everything(bundle):
    return "".join(p.read_text(errors="replace") for p in bundle.rglob("*") if p.is_file())


def test_a_string_that_matches_a_folder_brings_nothing_into_a_bundle(serve, caplog):
    tools = TOOL.format('str({"stores": 3, "customers": 120})')
    run = run_with(serve, {"tools.py": tools, "stores/a.duckdb": "", "customers/all.csv": "Ann"})
    bundle = ae.export(run, "bundle")
    assert tool_files(bundle) == ["tools.py"]
    assert "--include" not in caplog.text + str(manifest(bundle)["needs"])


def test_an_import_names_its_modules_and_nothing_else_in_their_package(serve):
    files = {
        "tools.py": "import csv\nfrom shelf.codes import code\n" + TOOL.format("code(number)"),
        "csv/customers.csv": "not the module csv",
        "shelf/__init__.py": "",
        "shelf/codes.py": "from . import end\ndef code(n):\n    return f'w{n}{end.X}'",
        "shelf/end.py": "X = 'x'",
        "shelf/unused.py": "",
        "shelf/dump.sql": "",
    }
    bundle = ae.export(run_with(serve, files), "bundle")
    assert tool_files(bundle) == ["shelf/__init__.py", "shelf/codes.py", "shelf/end.py", "tools.py"]
    shutil.rmtree("items")
    assert ae.load_actor(bundle).ask("Item 7?").answer == "w7x"


def test_a_file_that_a_module_reads_at_its_start_must_be_named(serve):
    helper = "from pathlib import Path\nEND = (Path(__file__).parent / 'end.txt').read_text()"
    tools = "from ending import END\n" + TOOL.format("f'w{number}{END}'")
    run = run_with(serve, {"tools.py": tools, "ending.py": helper, "end.txt": "x"})
    with pytest.raises(ae.InputError, match=r"--include \S*items/end\.txt"):
        ae.export(run, "bundle")
    assert not Path("bundle").exists()
    bundle = ae.export(run, "bundle", include=["items/../items/end.txt"])
    again = ae.export(bundle, "again")
    assert tool_files(bundle) == tool_files(again) == ["end.txt", "ending.py", "tools.py"]


def test_a_file_that_a_tool_reads_when_called_is_pointed_out_at_export(serve, caplog):
    tools = "from pathlib import Path\n__include__ = ['data/a.txt']\n"
    tools += TOOL.format("(Path(__file__).parent / 'data' / 'b.txt').read_text()")
    run = run_with(serve, {"tools.py": tools, "data/a.txt": "a", "data/b.txt": "b"})
    bundle = ae.export(run, "bundle")
    assert tool_files(bundle) == ["data/a.txt", "tools.py"]
    assert f"--include {Path('items/data/b.txt').resolve()}" in caplog.text
    assert manifest(bundle)["needs"][0].startswith("tools/data/b.txt")
    assert "tools/data/b.txt" in manifest(ae.export(run, "whole", include=["items/data"]))["files"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "line", ['URL = "postgres://app:made-up-9@db.test/a"', 'api_key = "9f3a77c1e0b24d58"']
)
def test_a_secret_in_the_code_stops_the_export(serve, line):
    run = run_with(serve, {"tools.py": line + TOOL.format("'a'")})
    with pytest.raises(ae.InputError, match=r"tools\.py seems to hold a key"):
        ae.export(run, "bundle")


@pytest.mark.slow
def test_a_demo_whose_row_was_deleted_or_corrected_is_not_exported(serve, monkeypatch, caplog):
    def script(asked):
        if asked["model"] == "coach":
            return advice("Item 1000 is special.", diagnosis="It failed on: What is item 1000?")
        return f"w{asked.number}x" if asked.demos else "no idea"

    folder = numbered_folder(6, 20)
    run = with_model(folder, serve(script), comparator_model="openai:coach", epochs=1)
    assert "It holds 6 training examples." in avatar("export", run.path, "before").stdout
    rows = [json.loads(line) for line in (folder / "train.jsonl").read_text().splitlines()]
    write_jsonl(folder / "train.jsonl", [rows[1] | {"answer": "corrected"}, *rows[2:]])
    for known in ("_forms", "_noted"):  # so that later tests do not take the answer for a secret
        monkeypatch.setattr(keys, known, getattr(keys, known))
    monkeypatch.setenv("FOUND_LATER_TOKEN", "w1002x")

    bundle = ae.export(run, "bundle")
    assert sorted(manifest(bundle)["examples"]) == [row["query"] for row in rows[2:]]
    assert not any(text in everything(bundle) for text in ("tem 1000", "w1001x", "w1002x"))
    assert "2 of the policy's 6 training examples" in caplog.text
    assert ae.load_actor(bundle).policy.id == manifest(bundle)["policy"]


def test_a_program_forgets_a_deleted_query_and_keeps_one_from_feedback(task):
    run = ae.optimize(task, epochs=0, embedding_model="none")
    first, second = ae.load_task(task).train[:2]
    served = ae.Example("s", "A served query", first.answer_ids)
    answered = [{"query": e.query, "answer_ids": e.answer_ids} for e in (first, second, served)]
    policy = json.loads((run.path / "policy.json").read_text()) | {"answered": answered}
    (run.path / "policy.json").write_text(json.dumps(policy))
    case = [{"id": "s", "query": served.query}, {"query": "", "ids": [], "answer": ""}]
    (run.path / "feedback.json").write_text(json.dumps([case]))
    lines = (task / "train.csv").read_text().splitlines(keepends=True)
    (task / "train.csv").write_text("".join(line for line in lines if first.query not in line))

    bundle = ae.export(run, "bundle")
    assert first.query not in everything(bundle)
    assert manifest(bundle)["examples"] == [second.query, served.query]


def test_the_first_error_of_a_run_may_quote_a_row_and_stays_out(serve):
    run = run_with(serve, {"tools.py": TOOL.format("'a'")})
    record = json.loads((run.path / "run.json").read_text())
    record["failures"] |= {"own": 1, "first_own": "cannot parse: What is item 1000?"}
    (run.path / "run.json").write_text(json.dumps(record))
    assert "item 1000" not in everything(ae.export(run, "bundle"))
