"""Nodes that training never saw: added by `update`, or left out altogether.

python benchmarks/new_nodes.py TASK [--split test] [--seed 0]

A tenth of the nodes is taken out of the task, with every query that they answer.
"""

import argparse
import random
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.stats import mannwhitneyu

import avatar_engine as ae
from avatar_engine.data.knowledge_files import write_knowledge


def measure(task, split, seed, folder):
    nodes = [task.kb.nodes[n] for n in range(len(task.kb.nodes))]
    new = {node.id for node in random.Random(seed).sample(nodes, round(len(nodes) / 10))}
    edges = (edge for edge in task.kb.edges() if new.isdisjoint(edge[::2]))
    kb = ae.KnowledgeBase((node for node in nodes if node.id not in new), edges)
    train, val = (
        [e for e in each if new.isdisjoint(e.answer_ids)] for each in (task.train, task.val)
    )
    smaller = replace(task, kb=kb, train=train, val=val, test=())
    run = ae.optimize(smaller, out=folder / "run", store=folder / "store.duckdb", progress=False)
    write_knowledge(folder, task.kb)
    edges = folder / "edges.jsonl" if task.kb.edge_count else None
    updated = ae.update(run, folder / "nodes.jsonl", edges, out=folder / "updated", progress=False)

    examples = task.split(split)
    is_new = np.array([new.issuperset(example.answer_ids) for example in examples])
    before, after = (list(ae.load_actor(each).ask_many(examples)) for each in (run, updated))
    was, now = (
        100
        * np.array(
            [
                not set(t.ids[:1]).isdisjoint(e.answer_ids)
                for e, t in zip(examples, side, strict=True)
            ]
        )
        for side in (before, after)
    )
    confidence = np.array([trajectory.confidence for trajectory in before])
    wins = mannwhitneyu(confidence[~is_new], confidence[is_new]).statistic
    print(
        f"{len(new)} nodes, which answer {is_new.sum()} of {len(examples)} queries\n"
        f"Hit@1 on those, after the update: {now[is_new].mean():.1f}\n"
        f"Hit@1 on the others: {was[~is_new].mean():.1f} before, {now[~is_new].mean():.1f} after\n"
        f"AUROC of confidence, before the update: {wins / is_new.sum() / (~is_new).sum():.3f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task")
    parser.add_argument("--split", default="test")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measure(ae.load_task(given.task), given.split, given.seed, Path(scratch))
