"""A deployed query's time and Hit@1, beside those of an earlier release's own run.

git worktree add OLD ac35bf7    # there, with AVATAR_CACHE=cache, optimize TASK into OLD_RUN
python benchmarks/versus_release.py TASK RUN OLD OLD_RUN

Each version answers the task's test queries one by one, in a process of its own, and they take
turns. The time is the best of each one's medians.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from ratios import record

TURNS = 2
MEASURE = """
import json, statistics, sys, time
import avatar_engine

actor, times, hits = avatar_engine.load_actor(sys.argv[1]), [], []
for row in map(json.loads, open(sys.argv[2])):
    started = time.perf_counter()
    first = actor.ask(row["query"]).ids[:1]
    times.append(1000 * (time.perf_counter() - started))
    hits.append(not set(first).isdisjoint(map(str, row["answer_ids"])))
print(json.dumps([statistics.median(times), 100 * statistics.fmean(hits)]))
"""


def measure(checkout, run, variables, queries):
    """`python -c` imports from its working folder first."""
    command = [sys.executable, "-c", MEASURE, run.resolve(), queries.resolve()]
    return json.loads(subprocess.check_output(command, cwd=checkout, env=os.environ | variables))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("task", "run", "old", "old_run"):
        parser.add_argument(name, type=Path)
    given = parser.parse_args()
    sides = [
        (Path(__file__).parent.parent, given.run, {}),
        (given.old, given.old_run, {"AVATAR_CACHE": str(given.old.resolve() / "cache")}),
    ]
    turns = [[measure(*side, given.task / "test.jsonl") for side in sides] for _ in range(TURNS)]
    (ours, our_hits), (theirs, their_hits) = map(min, zip(*turns, strict=True))
    record("A deployed query", ours, "ms", "the earlier release", theirs)
    print(f"Hit@1: {our_hits:.1f}, and the earlier release's {their_hits:.1f}")
