"""The benchmark's plumbing, on a scripted server: every system runs, and none is paid for twice."""

import subprocess
import sys

import pytest
from conftest import ROOT, learner, numbered_folder
from scripted import advice


def script(asked):
    if "diagnosis" in asked.text:
        return advice("This helps.")
    if "```" in asked.text:  # GEPA asks for a new prompt
        return '```\nThis helps. End with "Answer:" and the answer.\n```'
    if "<answer>" in asked.text:  # DSPy's form
        return "<answer>\nno idea\n</answer>"
    return f"Answer: w{asked.number}x" if asked.demos else learner(asked)


@pytest.mark.slow
def test_every_system_is_measured_and_a_second_run_is_free(serve):
    server, task = serve(script), numbered_folder(10, 10, 10)
    command = [sys.executable, ROOT / "benchmarks" / "real_model.py", task, "kept"]
    command += ["--model", "actor", "--base-url", server.url, "--max-calls", "60"]

    def table(*options):
        done = subprocess.run([*command, *options], capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        rows = [line[2:].split(" | ") for line in done.stdout.splitlines() if line[:2] == "| "]
        return {row[0]: row[1:] for row in rows[1:]}

    first = table()
    scores = {name: float(row[0]) for name, row in first.items()}
    assert [scores[name] for name in ("start", "voting", "bootstrap", "ours")] == [50, 50, 0, 100]
    assert (scores["gepa"], scores["ours-without-demos"]) == (60, 50)
    server.requests = []
    assert table("--systems", "start", "gepa", "ours").items() <= first.items()
    assert not server.requests
