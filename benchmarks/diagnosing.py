"""How often `diagnose` finds something in a log: as it is, and with its rewards shuffled.

python benchmarks/diagnosing.py LOG [--shuffles 200]

Rewards are shuffled among all the trajectories, and then among whole tasks, which keeps the
attempts at one task alike and is the harder test. Each try halves the tasks by another seed.
"""

import argparse
import random
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

from avatar_engine.agents.comparators.diagnosis import Row, diagnose
from avatar_engine.data import conversations


def as_they_are(rows, rng):
    return [row.case[1].score for row in rows]


def among_trajectories(rows, rng):
    return rng.sample(as_they_are(rows, rng), len(rows))


def among_tasks(rows, rng):
    """Every task must have as many attempts."""
    scores = defaultdict(list)
    for row in rows:
        scores[row.task].append(row.case[1].score)
    moved = dict(zip(scores, rng.sample([*scores.values()], len(scores)), strict=True))
    return [moved[row.task].pop() for row in rows]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("--shuffles", type=int, default=200)
    given = parser.parse_args()
    logs = conversations.read(given.log, given.log.read_text(), (0, 1))
    rows = [Row(n, log.example.id, (log.example, log.trajectory)) for n, log in enumerate(logs)]
    for rewards in (as_they_are, among_trajectories, among_tasks):
        found, tries = Counter(), 0
        for seed in range(given.shuffles):
            scored = zip(rows, rewards(rows, random.Random(seed)), strict=True)
            own = [r._replace(case=(r.case[0], replace(r.case[1], score=s))) for r, s in scored]
            found.update(held := [finding.text for finding in diagnose(own, seed=seed).findings])
            tries += bool(held)
        print(f"{rewards.__name__}: a finding in {tries} of {given.shuffles}", found.most_common(4))
