"""Running the code blocks of Markdown pages: today's docs, and those of a release."""

import re
import shlex
from pathlib import Path

import typer.main
from conftest import avatar, write_jsonl

import avatar_engine as ae
from avatar_engine.cli.app import app


def blocks(kind, pages):
    found = [b for p in pages for b in re.findall(rf"```{kind}\n(.*?)```", p.read_text(), re.S)]
    assert found
    return found


def commands(pages):
    """The arguments of each `avatar` command."""
    lines = "".join(blocks("sh", pages)).replace("$MODEL", "--model openai:NAME")
    found = re.findall(r"(?:^|&& |-v )avatar (.*?)(?= &&|$)", lines, re.M)
    return [shlex.split(command, comments=True) for command in found]


def run_sql(pages, store):
    for sql in blocks("sql", pages):
        assert ae.open_store(store).query(sql), sql


def parse_commands(pages):
    known = typer.main.get_command(app).commands
    for name, *arguments in commands(pages):
        assert known[name].make_context(name, arguments).params


class Reader:
    """Someone who does what a page says, from top to bottom.

    `stand_ins` maps text on the page to what is used in its place. `starter` stands in for `hpo`,
    and servers take free ports.
    """

    def __init__(self, stand_ins, serving, monkeypatch):
        self.stand_ins = {"hpo": "starter", **stand_ins}
        self.names, self.ran, self.served = {}, [], None
        self._serving, self._monkeypatch = serving, monkeypatch

    def follow(self, page, kinds="sh|python"):
        """Blocks marked `py` need something of the reader's, which goes into `names`."""
        for kind, block in re.findall(rf"```({kinds})\n(.*?)```", page.read_text(), re.S):
            for written, used in self.stand_ins.items():
                block = block.replace(written, used)
            if kind == "sh":
                for line in re.split(r"\n| && ", block.replace("\\\n", "").strip()):
                    self._run(line)
            elif saved := re.match(r"# (?!tools)([\w/-]+\.py)\n", block):  # a file to save
                Path(saved[1]).write_text(block)
            else:
                exec(block, self.names)

    def _run(self, line):
        program, *arguments = shlex.split(line, comments=True)
        if program == "export":
            self._monkeypatch.setenv(*arguments[0].split("=", 1))
        elif program == "avatar" and not any("stark:" in word for word in arguments):
            if arguments[0] == "serve":
                self.served = self._serving(*arguments[1:])
                self.stand_ins["http://127.0.0.1:8000"] = self.served.url
            else:
                assert avatar(*arguments).stdout, line
            self.ran.append(arguments[0])


def write_logs():
    """The reader's own conversations."""
    talks = ([["user", f"Hi {n}"], ["assistant", "Hello"]] for n in range(40))
    rows = ({"messages": talk, "reward": n % 2, "task_id": n} for n, talk in enumerate(talks))
    write_jsonl(Path("conversations.jsonl"), rows)
