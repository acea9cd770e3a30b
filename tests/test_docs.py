"""The docs' code and commands run, and their links lead somewhere."""

import re
import shlex
from pathlib import Path

import typer.main
from conftest import ROOT, avatar, write_jsonl

import avatar_engine as ae
from avatar_engine.cli.app import app

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(kind, pages=PAGES):
    found = [b for p in pages for b in re.findall(rf"```{kind}\n(.*?)```", p.read_text(), re.S)]
    assert found
    return found


def commands(pages, model):
    lines = "".join(blocks("sh", pages)).replace("$MODEL", model)
    for command in re.findall(r"(?:^|&& |-v )avatar (.*?)(?= &&|$)", lines, re.M):
        yield shlex.split(command, comments=True)


def test_the_python_runs(model):
    namespace = {}
    for block in blocks("python"):
        exec(block, namespace)


def test_the_sql_runs(learned):
    for sql in blocks("sql"):
        assert ae.open_store(learned.record.store).query(sql), sql


def test_every_command_is_understood():
    known = typer.main.get_command(app).commands
    for name, *arguments in commands(PAGES, "--model openai:NAME"):
        assert known[name].make_context(name, arguments).params


def test_the_readmes_commands_run(model, serve):
    """In order, with `starter` for `hpo`. Training, serving and STaRK have tests of their own."""
    talk = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    rows = ({"messages": talk, "reward": n % 2, "task_id": n} for n in range(40))
    write_jsonl(Path("conversations.jsonl"), rows)
    server, ran = serve(lambda asked: "Answer: 5"), set()
    for command in commands(PAGES[:1], f"--model openai:x --base-url {server.url}"):
        if command[0] not in ("evolve", "serve") and "stark:prime" not in command:
            avatar(*(word.replace("hpo", "starter") for word in command))
            ran.add(command[0])
    assert ran >= {"optimize", "ask", "bench", "resume", "export", "import", "diagnose"}


def test_the_guides_commands_run(model):
    guide = [command for command in commands([ROOT / "docs/guide.md"], "") if command[0] != "serve"]
    for command in guide:
        assert avatar(*command).stdout
    assert len(guide) > 10


def test_links_lead_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page, anchor)
