"""The docs' code and commands run, and their links lead somewhere."""

import re
import shlex
from pathlib import Path

import documented
import pytest
from conftest import ROOT, avatar, write_jsonl

MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *MANUAL]
MODEL_URL, SERVED_URL = "http://localhost:11434/v1", "http://127.0.0.1:8000"

# The commands of these pages need large data, training or a cluster, and have tests of their own.
ONLY_PARSED = ("figures.md", "limits.md", "training.md")
WITH_EXAMPLES = [
    page
    for page in (ROOT / "README.md", *MANUAL)
    if page.name not in ONLY_PARSED and re.search(r"^```python|^avatar ", page.read_text(), re.M)
]


def scripted_model(asked):
    if "`answer`" in asked.system:  # DSPy lists its output fields
        return "<answer>5</answer>"
    return "Answer: 5"


@pytest.fixture
def follow(model, serve, serving, monkeypatch):
    """Do what a page says, from top to bottom. Returns the names that its Python defined.

    Blocks marked `sh` and `python` run; those marked `py` need something of the reader's.
    The model is scripted, servers take free ports, and `starter` stands in for `hpo`.
    """
    stand_ins = {MODEL_URL: serve(scripted_model).url, "hpo": "starter"}
    stand_ins["**ollama)"] = "**ollama, cache=False)"  # DSPy's cache is in the user's home
    namespace = {}

    def run(line):
        program, *arguments = shlex.split(line, comments=True)
        if program == "export":
            monkeypatch.setenv(*arguments[0].split("=", 1))
        elif program == "avatar" and arguments[0] == "serve":
            stand_ins[SERVED_URL] = serving(*arguments[1:]).url
        elif program == "avatar" and "stark:prime" not in arguments:
            assert avatar(*arguments).stdout, line

    def follow(page):
        for kind, block in re.findall(r"```(sh|python)\n(.*?)```", page.read_text(), re.S):
            for written, used in stand_ins.items():
                block = block.replace(written, used)
            if kind == "python":
                exec(block, namespace)
            else:
                for line in re.split(r"\n| && ", block.strip()):
                    run(line)
        return namespace

    yield follow
    if "dspy" in namespace:
        namespace["dspy"].configure(lm=None)


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.stem)
def test_a_page_can_be_followed_from_an_empty_folder(page, follow):
    talk = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    rows = ({"messages": talk, "reward": n % 2, "task_id": n} for n in range(40))
    write_jsonl(Path("conversations.jsonl"), rows)  # the reader's own logs
    assert follow(page) or any(Path("runs").iterdir())


def test_the_sql_runs(learned):
    documented.run_sql(PAGES, learned.record.store)


def test_every_command_is_understood():
    documented.parse_commands(PAGES)


def test_all_python_compiles():
    for block in documented.blocks("py(?:thon)?", PAGES):
        assert compile(block, "docs", "exec")


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    for page in MANUAL:
        assert page == index or f"]({page.name})" in index.read_text(), page


def test_links_lead_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page, anchor)


def test_the_source_names_only_pages_that_exist():
    for file in (ROOT / "avatar_engine").rglob("*.py"):
        for page in re.findall(r"docs/\w+\.md", file.read_text()):
            assert (ROOT / page).exists(), file
