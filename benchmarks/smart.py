"""SMART on sums and products, some of which a small model can do in its head.

python benchmarks/smart.py FOLDER [--seconds 400]

The questions are generated, each with a chain that calls Python. The same student is trained on
them three ways, for one pass: to always call, never to call, and by SMART. The confidence at
which it does without the tool is the one that the run chose on validation queries.
"""

import argparse
import json
import random
from dataclasses import replace
from pathlib import Path

import numpy as np

import avatar_engine as ae
from avatar_engine.core.policy import ADAPTER
from avatar_engine.core.stats import paired
from avatar_engine.optimizer.run_folder import RunFolder

WORDINGS = ["What is {}?", "Calculate {}.", "{} = ?", "How much is {}?"]


def questions(rng, count, used):
    """Each operand has one to three digits. No calculation is made twice."""
    sums = {}
    while len(sums) < count:
        a, b = (rng.randrange(2, rng.choice([13, 13, 30, 100, 1000])) for _ in range(2))
        sign = rng.choice("+-*")
        a, b = max(a, b), min(a, b)
        if (written := f"{a} {sign} {b}") not in used:
            sums[written] = {"+": a + b, "-": a - b, "*": a * b}[sign]
    used.update(sums)
    return [
        {
            "query": rng.choice(WORDINGS).format(written),
            "answer": str(value),
            "chain": f"- Step 1: Compute (tool: Code)\n{written}\n### Final Response\n{value}",
        }
        for written, value in rng.sample(sorted(sums.items()), len(sums))
    ]


def write_task(folder):
    rng, used = random.Random(0), set()
    rows = questions(rng, 800, used)
    splits = {"train": rows[:500], "val": rows[500:], "test": questions(rng, 200, used)}
    folder.mkdir(parents=True)
    for split, own in splits.items():
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))
    (folder / "task.toml").write_text('metric = "numeric"\ntools = ["python"]\nsynthetic = true\n')


def answered(task, run, examples, **settings):
    """With the trained adapter, whatever the gate said of it on a handful of queries."""
    actor = ae.load_actor(run, **settings)
    trained = actor.policy[ADAPTER] or RunFolder(run).record().stages[-1].adapter
    actor.policy = actor.policy.but(adapter=trained)
    done = actor.ask_many(examples)
    return [task.judge(*case) for case in zip(examples, done, strict=True)]


def calibration(done, unaided):
    """Its confidence, against whether it is right when it is made to do without the tool."""
    sure, right = np.array([t.confidence for t in done]), np.array([t.score for t in unaided])
    bins, gap = np.minimum((sure * 5).astype(int), 4), 0
    for number in np.unique(bins):
        own = bins == number
        gap += own.mean() * abs(sure[own].mean() - right[own].mean())
        print(
            f"  {own.sum():4} at confidence {sure[own].mean():.2f}: {right[own].mean():.2f} right"
        )
    ranked = np.mean(sure[right == 1][:, None] > sure[right == 0])
    print(f"  expected calibration error {gap:.3f}, AUROC {ranked:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--student", default="hf:HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--seconds", type=float, default=400, help="the most for each pass")
    parser.add_argument("--split", default="test")
    parser.add_argument("--train", nargs="+", metavar="ARM", help="only train these")
    given = parser.parse_args()
    if not (given.folder / "task").exists():
        write_task(given.folder / "task")
    task = ae.load_task(given.folder / "task")
    small = replace(task, val=task.val[:8], test=())
    arms = {
        "smart": (replace(task, test=()), {"smart": True}),
        "always": (small, {}),
        "never": (replace(small, tools=()), {}),
    }
    runs = {name: given.folder / name for name in arms}
    for name, (own, settings) in arms.items():
        if not runs[name].exists() and name in (given.train or arms):
            settings |= {"distill": {"passes": 1, "seconds": given.seconds}}
            settings |= {"rl": {"rounds": 0}, "epochs": 0}
            settings |= {"roles": {"student": {"max_output_tokens": 32}}, "max_steps": 2}
            store = given.folder / f"{name}.duckdb"
            ae.evolve(own, student=given.student, out=runs[name], store=store, **settings)
    if given.train:
        raise SystemExit

    sure = RunFolder(runs["smart"]).policy()[ADAPTER].sure
    examples = task.split(given.split)
    done = {name: answered(task, run, examples) for name, run in runs.items()}
    for name, own in done.items():
        gain = paired([t.score for t in own], [t.score for t in done["always"]])
        print(
            f"{name:7} accuracy {np.mean([t.score for t in own]):.1%} ({100 * gain.mean:+.1f} "
            f"[{100 * gain.low:+.1f}, {100 * gain.high:+.1f}], p {gain.p_value:.2f}), "
            f"calls {np.mean([t.tool_calls for t in own]):.3f}"
        )
    print(f"SMART does without the tool from a confidence of {sure:.3f}.")
    calibration(done["smart"], answered(task, runs["smart"], examples, smart={"sure": 0}))
