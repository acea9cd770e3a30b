"""Our retrieval metrics beside those of the stark-qa package's evaluator: values and time.

pip install --no-deps stark-qa torchmetrics lightning-utilities
python benchmarks/evaluator.py
"""

import argparse
import runpy
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from ratios import record

from avatar_engine.core.metrics import rank_metric, ranks_of

NAMES = ["mrr", "map", "rprecision", *(f"recall@{k}" for k in (5, 10, 20, 50, 100))]
NAMES += [f"hit@{k}" for k in (1, 3, 5, 10, 20, 50)]


def their_evaluator(candidates):
    """By its file: the package itself imports every library that its loaders use."""
    source = Path(find_spec("stark_qa").origin).with_name("evaluator.py")
    return runpy.run_path(str(source))["Evaluator"](list(range(candidates)))


def cases(candidates, queries):
    """Positive, untied scores, and up to 20 answers, most of them near the top."""
    rng = np.random.default_rng(0)
    for _ in range(queries):
        order = rng.permutation(candidates)
        scores = np.empty(candidates, np.float32)
        scores[order] = np.arange(candidates, 0, -1)
        ranks = (candidates ** rng.random(min(rng.geometric(0.35), 20)) ** 2).astype(int) - 1
        yield scores, order[np.unique(ranks)].tolist()


def compare(candidates, queries):
    """Returns the largest difference, and each side's seconds per query."""
    evaluator, gap, spent = their_evaluator(candidates), 0.0, np.zeros(2)
    metrics = [rank_metric(name.replace("rprecision", "r-precision")) for name in NAMES]
    for scores, answers in cases(candidates, queries):
        given = dict(enumerate(scores.tolist())), torch.LongTensor(answers)
        started = time.perf_counter()
        ranks = sorted(ranks_of(scores, answers))
        ours = [metric(ranks) for metric in metrics]
        between = time.perf_counter()
        theirs = evaluator(*given, NAMES)
        spent += (between - started, time.perf_counter() - between)
        gap = max(gap, *(abs(theirs[name] - x) for name, x in zip(NAMES, ours, strict=True)))
    return gap, *spent / queries


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--candidates", type=int, default=129_375)
    parser.add_argument("--queries", type=int, default=100)
    given = parser.parse_args()
    gap, ours, theirs = compare(given.candidates, given.queries)
    print(f"The largest difference in {len(NAMES)} metrics on {given.queries} queries: {gap:.1e}")
    record("A query's metrics", 1000 * ours, "ms", "stark-qa's evaluator", 1000 * theirs)
