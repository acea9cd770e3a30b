"""Past a limit comes a refusal that names it, within a cap on memory and processor time."""

import json
import resource
import subprocess
import sys
import zipfile
from pathlib import Path

import openpyxl
import pytest
from conftest import numbered, with_model
from scripted import advice

import avatar_engine as ae

ROW = '{"query": "q", "answer": %s}'
TRY = """
import json, sys, avatar_engine as ae
for name in sys.argv[1:]:
    try:
        ae.import_logs(name) if name.startswith("log") else ae.load_task(name)
        print(json.dumps("read"))
    except ae.InputError as error:
        print(json.dumps(str(error)))
"""


def capped():
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))


@pytest.mark.slow
def test_files_past_the_limits():
    cases = {
        "long.jsonl": (ROW % json.dumps("x" * 21_000_000), "line 1: this row has over 20,000,000"),
        "long.csv": ("query,answer\nq," + "x" * 21_000_000, "line 2: this row has over 20,000,000"),
        "query.csv": ("answer,query\na,b\na," + "x " * 600_000, "the most is 1,000,000"),
        "deep.jsonl": (ROW % ("[" * 500 + "]" * 500), "nested over 100 deep"),
        "deeper.json": (ROW % ("[" * 500_000), "nested too deeply"),
        "number.jsonl": (ROW % ("9" * 1_000_000), "too large"),
        "wide.csv": ("query,answer" + ",x" * 5_000_000, "over 20,000 columns"),
        "wide.jsonl": (json.dumps({"query": "q"} | dict.fromkeys(range(30_000))), "20,000 columns"),
        "list.csv": ("query,answer_ids\nq," + "[" * 900_000, "not a valid list"),
        "quotes.csv": ("query,answer_ids\nq,['" + "\\'" * 400_000 + "]", "no nodes file"),
        "log.jsonl": ('{"messages": ' + "[" * 500 + "]" * 500 + "}", "nested over 100 deep"),
        "toml/task.toml": ("a = " + "[" * 100_000, "not valid TOML"),
    }
    Path("toml").mkdir()
    for name, (content, _) in cases.items():
        Path(name).write_text(content)
    openpyxl.Workbook().save("bomb.xlsx")
    with zipfile.ZipFile("bomb.xlsx", "a") as archive:
        archive.writestr("padding", "")
        archive.getinfo("padding").file_size = 2 << 30
    cases["bomb.xlsx"] = (None, "too large to read as a workbook")
    names = [name.partition("/")[0] for name in cases]
    command = [sys.executable, "-c", TRY, *names]
    said = subprocess.check_output(command, text=True, preexec_fn=capped).splitlines()
    for name, (_, expected), line in zip(names, cases.values(), said, strict=True):
        assert name in line or name == "quotes.csv"
        assert expected in line and len(line) < 400, line[:400]


@pytest.mark.slow
def test_the_longest_queries_are_answered(learned):
    code = (
        "import sys, avatar_engine as ae; actor = ae.load_actor(sys.argv[1])\n"
        "for q in ('Who wrote Low Tide? ', '北', 'a'):\n"
        "    print(len(actor.ask(('Low Tide ' + q * 10**6)[: 10**6]).ids))"
    )
    command = [sys.executable, "-c", code, learned.path]
    assert subprocess.check_output(command, text=True, preexec_fn=capped).split() == ["20"] * 3
    with pytest.raises(ae.InputError, match="the most is 1,000,000"):
        ae.load_actor(learned).ask("x" * 1_000_001)


def test_requests_past_the_limits(learned, serving):
    server = serving(learned.path, "--max-rate", 1)
    json_type = {"content-type": "application/json"}
    assert server.http.post("/v1/ask", content="[" * 900_000, headers=json_type).status_code == 400
    replies = [server.http.post("/v1/ask", json={"query": "Low Tide"}) for _ in range(30)]
    refused = next(reply for reply in replies if reply.status_code != 200)
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert "--max-rate" in refused.json()["error"]["message"]
    assert server.http.get("/health").status_code == 200
    server.stop()


def test_text_stays_text_in_prompts(serve):
    odd = "{{ 7 * 7 }} {% raw %} {query} %s \\1 <b>&"
    server = serve(lambda asked: advice(f"Mind {odd}") if asked["model"] == "coach" else odd)
    task = numbered(instructions=odd, description=odd)
    with_model(task, server, comparator_model="openai:coach", epochs=1)
    assert odd in server.to("actor")[0].system
    assert server.to("coach")[0].text.count(odd) > 2
    assert any(f"Mind {odd}" in asked.system for asked in server.to("actor"))
