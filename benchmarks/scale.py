"""Time and memory on a generated knowledge base, beside exact scoring and a tenth of the data.

python benchmarks/scale.py prime|mag FOLDER

Each stage runs in a new process. The first starts with an empty cache, so it reads the task's
files and builds every index. MAG needs 15 GB of disk in FOLDER.
"""

import argparse
import json
import multiprocessing
import os
import re
import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean, median

from ratios import record, seconds

from avatar_engine.retrieval.components import PROGRAM

EPOCHS, EXACT_QUERIES = 3, 100


def peak_gb():
    """It includes the pages of mapped files, which the system can take back."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9


def generated(shape, home, share):
    from large_task import generate

    generate(shape, home / "task", share)


def optimized(home, name, epochs):
    import avatar_engine as ae
    from avatar_engine.optimizer.optimization import Optimization

    times, epoch, started = [], Optimization._advance, time.perf_counter()

    def timed(*arguments):
        began, state = time.perf_counter(), epoch(*arguments)
        times.append(time.perf_counter() - began)
        return state

    Optimization._advance = timed
    places = {"out": home / name, "store": home / "store.duckdb"}
    run = ae.optimize(home / "task", epochs=epochs, sample=1000, progress=False, **places)
    return {
        "nodes": run.record.task.nodes,
        "edges": run.record.task.edges,
        "seconds": time.perf_counter() - started,
        "epochs": times,
        "peak": peak_gb(),
        "rules": len(run.policy[PROGRAM]),
        "hit@1": [run.test.before["hit@1"], run.test.after["hit@1"]],
    }


def deployed(home, pool=None, count=None):
    """Opening runs from before the import to the first answer. Every query is new."""
    rows = [json.loads(line) for line in (home / "task/test.jsonl").read_text().splitlines()]
    started = time.perf_counter()
    from avatar_engine import load_actor

    imported = time.perf_counter()
    actor = load_actor(home / "run", pool=pool)
    actor.ask(json.loads((home / "task/val.jsonl").read_text().splitlines()[0])["query"])
    opened, times, winners = time.perf_counter(), [], []
    for row in rows[:count]:
        began = time.perf_counter()
        winners.append(actor.ask(row["query"]).ids[0])
        times.append(1000 * (time.perf_counter() - began))
    right = [best == str(row["answer_ids"][0]) for best, row in zip(winners, rows, strict=False)]
    return {
        "import": imported - started,
        "open": opened - started,
        "median": median(times),
        "p99": sorted(times)[len(times) * 99 // 100],
        "peak": peak_gb(),
        "winners": winners[:EXACT_QUERIES],
        "hit@1": fmean(right[:EXACT_QUERIES]),
    }


def nearest(home):
    import numpy as np

    import avatar_engine as ae
    from avatar_engine.core.metrics import top

    task = ae.load_task(home / "task")
    vectors = ae.retrieval_tools(task.kb).vectors
    asked, nodes = vectors.of_texts([e.query for e in task.test[:50]]), vectors.of_nodes().warm()
    exact, found = [], []
    slow = seconds(lambda: exact.extend(top(nodes.matrix @ query, 100) for query in asked))
    fast = seconds(lambda: found.extend(nodes.nearest(asked, 250)[0]))
    recall = {
        k: fmean(np.isin(best[:k], got).mean() for best, got in zip(exact, found, strict=True))
        for k in (1, 10, 100)
    }
    return {"index": 1000 * fast / len(asked), "exact": 1000 * slow / len(asked), "recall": recall}


def apart(stage, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(stage, *arguments).result()


def measure(shape, home, share):
    os.environ["AVATAR_CACHE"] = str(home.parent / "words")
    if not (home / "task/task.toml").exists():
        apart(generated, shape, home, share)
    os.environ["AVATAR_CACHE"] = str(home / "cache")
    for stale in ("cache", "first", "run"):
        shutil.rmtree(home / stale, ignore_errors=True)
    (home / "store.duckdb").unlink(missing_ok=True)
    first, run = apart(optimized, home, "first", 1), apart(optimized, home, "run", EPOCHS)
    asked = apart(deployed, home)
    print(
        f"{run['nodes']:,} nodes, {run['edges']:,} edges\n"
        f"  indexing, an epoch and the test: {first['seconds']:.0f} s, "
        f"peak {first['peak']:.2f} GB\n"
        f"  epochs over 1,000 queries, once indexed: {', '.join(f'{t:.1f}' for t in run['epochs'])}"
        f" s, peak {run['peak']:.2f} GB; {run['rules']} rules, Hit@1 {run['hit@1']}\n"
        f"  open, to the first answer: {asked['open']:.2f} s, {asked['import']:.2f} of it imports\n"
        f"  a query: median {asked['median']:.1f} ms, p99 {asked['p99']:.0f} ms, "
        f"peak {asked['peak']:.2f} GB",
        flush=True,
    )
    return first, run, asked


def compare(shape, folder):
    small = measure(shape, folder / f"{shape}-tenth", 0.1)
    first, run, asked = measure(shape, home := folder / shape, 1.0)
    exact, near = apart(deployed, home, 0, EXACT_QUERIES), apart(nearest, home)
    same = fmean(a == b for a, b in zip(asked["winners"], exact["winners"], strict=True))
    print(
        f"On {EXACT_QUERIES} queries, the pool gives the winner of exact scoring for {same:.0%}; "
        f"Hit@1 is {asked['hit@1']:.0%} against {exact['hit@1']:.0%}.\n"
        f"Of the exact nearest k, the index's 250 hold: {near['recall']}"
    )
    record(f"{shape}: a query", asked["median"], "ms", "scoring every node", exact["median"])
    record(f"{shape}: vector search", near["index"], "ms", "exact, in NumPy", near["exact"])
    tenfold = "10 × that of a tenth of the data"
    record(f"{shape}: first run", first["seconds"], "s", tenfold, 10 * small[0]["seconds"])
    record(f"{shape}: peak memory", first["peak"], "GB", tenfold, 10 * small[0]["peak"])
    record(f"{shape}: an epoch", max(run["epochs"]), "s", tenfold, 10 * max(small[1]["epochs"]))
    record(f"{shape}: opening", asked["open"], "s", tenfold, 10 * small[2]["open"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=["prime", "mag"])
    parser.add_argument("folder", type=Path)
    given = parser.parse_args()
    compare(given.shape, given.folder.resolve())
