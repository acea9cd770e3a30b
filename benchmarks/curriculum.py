"""What RL adds to a distilled checkpoint, beside more fine-tuning, plain GRPO and ablations.

python benchmarks/curriculum.py TASK FOLDER [--seeds 0 1 2] [--first 120] [--then 90]

Every arm is measured on the same queries, whatever the gate says of it. Results gather in
FOLDER/results.jsonl, and an arm that is there already is not run again.
"""

import argparse
import json
import random
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import avatar_engine as ae
from avatar_engine.core.policy import ADAPTER
from avatar_engine.core.stats import paired

GRPO = {"algorithm": "grpo", "pareto": False, "sigma_calls": 0, "sigma_length": 0}
_VAL = 20  # enough for a checkpoint to be shown better than no training, and so be built on
ARMS = {
    "checkpoint": ("program", ae.distill, {}),
    "full curriculum": ("checkpoint", ae.rl, {}),
    "more fine-tuning": ("checkpoint", ae.distill, {}),
    "correctness-only GRPO": ("checkpoint", ae.rl, {"rl": GRPO}),
    "no Pareto sampling": ("checkpoint", ae.rl, {"rl": {"pareto": False}}),
    "checkpoint, exploration alone": (
        "program",
        ae.distill,
        {"flywheel": {"rounds": 1, "operations": ["explore"]}},
    ),
}


def measure(run: ae.Run, examples: list[ae.Example]) -> dict[str, list[float]]:
    actor = ae.load_actor(run)
    actor.policy = actor.policy.but(adapter=run.record.stages[-1].adapter or actor.policy[ADAPTER])
    done = list(actor.ask_many(examples))
    right = [
        float(bool(t.ids) and t.ids[0] in e.answer_ids) for e, t in zip(examples, done, strict=True)
    ]
    calls = [t.tool_calls for t in done]
    efficiency = [score / max(count, 1) for score, count in zip(right, calls, strict=True)]
    return {"correctness": right, "calls": calls, "efficiency": efficiency}


def show(results: list[dict]) -> None:
    start = {row["seed"]: row for row in results if row["arm"] == "checkpoint"}
    for arm in ARMS:
        rows = sorted((row for row in results if row["arm"] == arm), key=lambda row: row["seed"])
        for name, scale in (("correctness", 100), ("calls", 1), ("efficiency", 100)) * bool(rows):
            now, was = (
                [fmean(query) for query in zip(*(row[name] for row in each), strict=True)]
                for each in (rows, [start[row["seed"]] for row in rows])
            )
            gain, seeds = (
                paired(now, was),
                " / ".join(f"{scale * fmean(r[name]):.2f}" for r in rows),
            )
            print(
                f"{arm:30} {name:12} {scale * fmean(now):6.2f} ({seeds})"
                f"  {gain.mean / fmean(was):+.1%},"
                f" {scale * gain.mean:+.2f} [{scale * gain.low:+.2f}, {scale * gain.high:+.2f}]"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--student", default="hf:HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--arms", nargs="+", default=list(ARMS), choices=list(ARMS))
    parser.add_argument("--first", type=float, default=120, help="seconds for a checkpoint")
    parser.add_argument("--then", type=float, default=90, help="seconds for what follows it")
    parser.add_argument("--split", default="test")
    parser.add_argument("--queries", type=int, default=200)
    given = parser.parse_args()
    whole, record = ae.load_task(given.task), given.folder / "results.jsonl"
    held_out = whole.split(given.split)
    examples = random.Random(0).sample(held_out, min(given.queries, len(held_out)))
    small = replace(whole, val=random.Random(0).sample(whole.val, _VAL), test=())
    given.folder.mkdir(exist_ok=True)
    record.touch()
    results = [json.loads(line) for line in record.read_text().splitlines()]
    for seed in given.seeds:
        home = given.folder / str(seed)
        shared = {"seed": seed, "store": home / "store.duckdb", "progress": False}
        if not (home / "program").exists():
            ae.optimize(replace(whole, test=()), out=home / "program", priors=False, **shared)
        for arm in given.arms:
            if any((row["arm"], row["seed"]) == (arm, seed) for row in results):
                continue
            origin, stage, settings = ARMS[arm]
            timed = {"seconds": given.first if origin == "program" else given.then}
            timed |= settings.get("rl", {})
            settings = settings | {"distill" if stage is ae.distill else "rl": timed}
            run = stage(
                home / origin,
                task=small,
                out=home / arm,
                student=given.student,
                **shared,
                **settings,
            )
            print(seed, arm, run.record.stages[-1], flush=True)
            results.append({"arm": arm, "seed": seed} | measure(run, examples))
            record.write_text("".join(json.dumps(row) + "\n" for row in results))
    show(results)
