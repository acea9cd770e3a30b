"""The comparator against the same number of proposals chosen without contrast (AvaTaR-C).

python benchmarks/ablation.py TASK...
"""

import sys
import tempfile
from pathlib import Path
from statistics import mean
from typing import Any

import avatar_engine as avatar

SEEDS = (0, 1, 2)


def optimize(task: avatar.Task, **settings: Any) -> tuple[float, int]:
    """The test score, and how many proposals went to the gate."""
    with tempfile.TemporaryDirectory() as folder:
        out, store = Path(folder, "run"), Path(folder, "store.duckdb")
        run = avatar.optimize(task, out=out, store=store, progress=False, **settings)
    if run.test is None:
        raise SystemExit(f"{task.name} has no test split.")
    return 100 * run.test.after[task.metric_name], len(run.record.comparisons)


def cell(scores: list[float]) -> str:
    return f"{mean(scores):.1f} ({', '.join(f'{score:.1f}' for score in scores)})"


if __name__ == "__main__":
    print("| task | proposals | with contrast | without |\n|---|---|---|---|")
    for source in sys.argv[1:]:
        task, budgets, contrast, blind = avatar.load_task(source), [], [], []
        for seed in SEEDS:
            score, budget = optimize(task, seed=seed)
            same_budget = {"epochs": budget, "patience": max(1, budget)}
            budgets.append(str(budget))
            contrast.append(score)
            blind.append(optimize(task, seed=seed, comparator="blind", **same_budget)[0])
        print(
            f"| {task.name} | {', '.join(budgets)} | {cell(contrast)} | {cell(blind)} |", flush=True
        )
