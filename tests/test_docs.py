"""The docs' code and commands run, and their links lead somewhere."""

import re
import sys
from pathlib import Path

import documented
import pytest
from conftest import ROOT

MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *MANUAL]
MODEL_URL = "http://localhost:11434/v1"

# The commands of these pages need large data, training or a cluster, and have tests of their own.
ONLY_PARSED = ("figures.md", "images.md", "limits.md", "training.md")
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
def reader(model, serve, serving, monkeypatch):
    stand_ins = {MODEL_URL: serve(scripted_model).url}
    stand_ins['"python '] = f'"{sys.executable} '
    stand_ins["**ollama)"] = "**ollama, cache=False)"  # DSPy's cache is in the user's home
    yield (reader := documented.Reader(stand_ins, serving, monkeypatch))
    if "dspy" in reader.names:
        reader.names["dspy"].configure(lm=None)


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.stem)
def test_a_page_can_be_followed_from_an_empty_folder(page, reader):
    documented.write_logs()
    reader.follow(page)
    assert reader.names or any(Path("runs").iterdir())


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
