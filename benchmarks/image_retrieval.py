"""Test Hit@1 on a task with images: the program, the encoder alone, BM25 and their fusions.

python benchmarks/image_retrieval.py TASK [--pixels-alone] [--out RUN] [--policy-of RUN]

*Tuned fusion* has the weight of BM25 that is best on the training and validation queries.
*Removed* is the share of a system's misses that the program does without. `--policy-of` adds the
policy that another task's run learned.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import stats

import avatar_engine as ae

IMAGE = {"recipe": {"tool": "image", "query": "text"}}
BM25 = {"recipe": {"tool": "match", "method": "bm25"}}
WEIGHTS = (0.05, 0.1, 0.15, 0.2, 0.3, 0.5, 0.7, 1, 2)


def hits(actor, policy, examples):
    replies = actor.actor.run_many(policy, examples, 1)
    return np.array([reply.ranks[0] == 1 for _, reply in replies])


def pixels_alone(task):
    nodes = (task.kb.nodes[position] for position in range(len(task.kb.nodes)))
    return replace(task, kb=ae.KnowledgeBase(ae.Node(n.id, n.type, image=n.image) for n in nodes))


def systems(task, actor):
    yield "encoder alone", ae.Policy(program=[IMAGE])
    if task.kb.nodes.has_text:
        fusions = {w: ae.Policy(program=[IMAGE, BM25 | {"weight": w}]) for w in WEIGHTS}
        best = max(fusions, key=lambda w: hits(actor, fusions[w], [*task.train, *task.val]).sum())
        yield "BM25", ae.Policy(program=[BM25])
        yield "fusion", fusions[1]
        yield f"tuned fusion ({best})", fusions[best]


def row(name, own, program):
    low, high = stats.binomtest(int(own.sum()), len(own)).proportion_ci(method="wilson")
    cells = [name, f"{100 * own.mean():.1f} [{100 * low:.1f}, {100 * high:.1f}]", "", ""]
    if own is not program:
        gains = program.astype(float) - own
        reach = 100 * stats.t.ppf(0.975, len(gains) - 1) * stats.sem(gains)
        gain = 100 * gains.mean()
        cells[2] = f"{gain:+.1f} [{gain - reach:+.1f}, {gain + reach:+.1f}]"
        cells[3] = f"{gains.sum() / max(1, np.sum(~own)):.0%}"
    print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task")
    parser.add_argument("--pixels-alone", action="store_true")
    parser.add_argument("--out", type=Path)
    parser.add_argument("--policy-of", type=Path)
    given = parser.parse_args()
    task = ae.load_task(given.task)
    task = pixels_alone(task) if given.pixels_alone else task
    with tempfile.TemporaryDirectory() as scratch:
        places = {"out": given.out or Path(scratch, "run"), "store": Path(scratch, "s.duckdb")}
        actor = ae.load_actor(ae.optimize(task, progress=False, **places))
        print("| system | Hit@1 | the program's gain | removed |\n|---|---|---|---|")
        program = hits(actor, actor.policy, task.test)
        for name, policy in systems(task, actor):
            row(name, hits(actor, policy, task.test), program)
        row("**program**", program, program)
        if given.policy_of:
            other = hits(actor, ae.load_actor(given.policy_of).policy, task.test)
            row(f"the program of {given.policy_of.name}", other, other)
