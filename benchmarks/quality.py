"""Test figures with default settings, as a Markdown table.

python benchmarks/quality.py TASK... [--no-priors] [--no-learned-encoder] [--finetune NAME]

*With typos* has one in each query. *Calibration* is the mean gap between confidence and Hit@1, over
five bins of equal size. *New answers* are the queries whose answers no training query has.
"""

import argparse
import random
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

import avatar_engine as avatar
from avatar_engine.data.synth.writer import with_typo

COLUMNS = ["task", "queries", "start", "optimized", "gain", "with typos", "new answers"]
COLUMNS += ["calibration", "rules", "seconds"]


def answered(actor, examples):
    """Whether each is right, and the confidence in it."""
    pairs = list(zip(examples, actor.ask_many(examples), strict=True))
    right = [not set(reply.ids[:1]).isdisjoint(example.answer_ids) for example, reply in pairs]
    return np.array(right), np.array([reply.confidence for _, reply in pairs])


def row(source, folder, settings):
    started, task = time.perf_counter(), avatar.load_task(source)
    places = {"out": folder / "run", "store": folder / "store.duckdb"}
    run = avatar.optimize(task, progress=False, **places, **settings)
    seconds, actor, examples = time.perf_counter() - started, avatar.load_actor(run), task.test
    if (test := run.test) is None:
        raise SystemExit(f"{source} has no test split.")
    right, confidence = answered(actor, examples)
    rng, known = random.Random(0), {node for example in task.train for node in example.answer_ids}
    with_typos, _ = answered(actor, [replace(e, query=with_typo(e.query, rng)) for e in examples])
    is_new = np.array([known.isdisjoint(example.answer_ids) for example in examples])
    bins = np.array_split(np.argsort(confidence), 5)
    gap, gain = (
        np.mean([abs(confidence[each].mean() - right[each].mean()) for each in bins]),
        test.gain,
    )
    return [
        task.name + " (synthetic queries)" * task.synthetic,
        len(examples),
        f"{100 * test.before['hit@1']:.1f} ({run.record.baseline})",
        f"**{100 * right.mean():.1f}**",
        f"{100 * gain.mean:+.1f} [{100 * gain.low:+.1f}, {100 * gain.high:+.1f}]",
        f"{100 * with_typos.mean():.1f}",
        f"{100 * right[is_new].mean():.1f} of {is_new.sum()}" if is_new.any() else "",
        f"{100 * gap:.1f}",
        len(run.policy.playbook),
        f"{seconds:.0f}",
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+")
    parser.add_argument("--no-priors", dest="priors", action="store_false")
    parser.add_argument("--no-learned-encoder", dest="learn_encoder", action="store_false")
    parser.add_argument("--finetune")
    settings = vars(parser.parse_args())
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|")
    for source in settings.pop("tasks"):
        with tempfile.TemporaryDirectory() as scratch:
            print("|", " | ".join(map(str, row(source, Path(scratch), settings))), "|", flush=True)
