"""Coverage-guided fuzzing of the project's own parsers. It is not part of the test run.

pip install atheris && python tests/fuzz.py TARGET FOLDER -max_total_time=60

Any exception but an `InputError` from a reader of files is a finding. FOLDER gathers the inputs,
and further options are libFuzzer's.
"""

import json
import logging
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["avatar_engine"]):
    import avatar_engine as ae
    from avatar_engine.core import answers, matching
    from avatar_engine.data import chains
    from avatar_engine.data.graph_files import read_graph
    from avatar_engine.data.logs import read_log
    from avatar_engine.models import parsing
    from avatar_engine.models.chat import Reply
    from avatar_engine.runs.logs import _labelled
    from avatar_engine.tools.tool import Tool

    load_task, supervisor = ae.load_task, ae.Supervisor(store=False, long=1, keep=60)


def find(name: str, limit: int = 1) -> str:
    """Look a name up."""


TOOLS = [Tool(find).schema()]
EXAMPLE = ae.Example("1", "Which?\nA. red\nB. 1,5", answer="B")
CALL = {"id": "1", "function": {"name": "find", "arguments": '{"name": "a"}'}}
TALK = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "b"},
    {"role": "assistant", "content": [{"type": "tool_use", "id": "2", "name": "f", "input": {}}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "2", "content": "c"}]},
    {"type": "ai", "data": {"content": "b"}},
]


def reply(raw):
    text = raw.decode(errors="replace")
    for parse in (parsing.parse_compact, parsing.parse):
        parse(Reply(text), TOOLS)
    chains.parse(text)
    matching.fields(text)
    for name in ("exact_match", "f1", "numeric", "choice"):
        assert 0 <= answers.answer_metric(name)(EXAMPLE, answers.final_answer(text)) <= 1


def observation(raw):
    supervisor.watch("Who built it?")("find", {}, raw.decode(errors="replace"))


def file(name, read, **others):
    def target(raw):
        for stem, content in others.items():
            Path(f"{stem}.csv").write_text(content)
        Path(name).write_bytes(raw)
        with suppress(ae.InputError):
            read(Path(name))

    return target


def folder(path):
    load_task(path.parent)


def logs(path):
    for logged in read_log(path, (0, 1)):
        _labelled(logged)


NODES = "id,name\n1,Ada\n007,Orm\n"
TARGETS = {
    "reply": (
        reply,
        '<think>a</think><tool_call>{"name": "find", "arguments": {"name": "a"}}</tool_call>',
        'Hm.\nfind("a", limit=2)',
        "- Step 1: A (tool: Code)\n```\n1+2\n```\n- Output: 3\n### Final Response\nAnswer: -1,2.5%",
    ),
    "observation": (
        observation,
        '[{"a": 1, "b": [null, "x"]}, {"a": 2.5, "b": {}}]',
        "{'a': (1, None)}",
        '<p>Built. <a href="x">By Ada</a></p><table><tr><td>1</td></tr></table><img alt="a">',
    ),
    "csv": (
        file("train.csv", folder, nodes=NODES),
        "Title\n\nQuestion;Answer IDs;id\r\n\"Who?\";\"['1', '007']\";1.0\nWhere?;1|007;2\n",
    ),
    "json": (
        file("train.jsonl", folder, nodes=NODES),
        '{"query": "Who?", "answer_ids": [1, "007"], "id": 1}\n{"query": "a", "answer": "Ada"}\n',
    ),
    "graph": (
        file("graph.tsv", lambda path: read_graph(path, ())),
        "head\trelation\ttail\nAda\tbuilt\tOrm\n",
    ),
    "rdf": (
        file("graph.nt", lambda path: read_graph(path, ())),
        '<http://a/b> <http://a/label> "A\\u00e9"@en .\n<http://a/b> <http://a/c> _:d . # e\n',
    ),
    "conversations": (
        file("log.jsonl", logs),
        json.dumps({"messages": TALK, "reward": 1, "task_id": 1, "response": "b"}),
    ),
    "react": (
        file("log.txt", logs),
        "Question: Who?\nThought 1: Hm.\nAction 1: Search[Orm]\nObservation 1: Ada.\n"
        "Action 2: Finish[Ada]\nObservation 2: Answer is CORRECT\nCorrect answer: Ada\n",
    ),
}

if __name__ == "__main__":
    (target, *seeds), inputs = TARGETS[sys.argv[1]], Path(sys.argv[2]).resolve()
    inputs.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (inputs / f"seed-{number}").write_text(seed)
    logging.disable()
    os.chdir(tempfile.mkdtemp())
    os.environ["AVATAR_CACHE"] = tempfile.mkdtemp()
    options = [f"-artifact_prefix={inputs}-", "-timeout=10", *sys.argv[3:]]
    atheris.Setup([sys.argv[0], str(inputs), *options], target)
    atheris.Fuzz()
