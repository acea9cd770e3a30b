"""The docs' code and commands run, and their links lead somewhere."""

import re

import documented
import pytest
from conftest import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.slow
def test_the_python_runs(model):
    documented.run_python(PAGES)


def test_the_sql_runs(learned):
    documented.run_sql(PAGES, learned.record.store)


def test_every_command_is_understood():
    documented.parse_commands(PAGES)


@pytest.mark.slow
def test_the_readmes_commands_run(model, serve):
    ran = dict(documented.run_commands([ROOT / "README.md"], serve(lambda asked: "Answer: 5")))
    assert set(ran) >= {"optimize", "ask", "bench", "resume", "export", "import", "diagnose"}


@pytest.mark.slow
def test_the_guides_commands_run(model):
    ran = documented.run_commands([ROOT / "docs/guide.md"])
    assert len(ran) > 10 and all(output for _, output in ran)


def test_links_lead_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page, anchor)
