"""Test figures with default settings, as a Markdown table.

python benchmarks/quality.py TASK...
"""

import sys
import tempfile
import time
from pathlib import Path

import avatar_engine as avatar


def row(source: str, scratch: Path) -> list[object]:
    started = time.perf_counter()
    run = avatar.optimize(source, out=scratch / "run", store=scratch / "store.duckdb")
    seconds = time.perf_counter() - started
    if (test := run.test) is None:
        raise SystemExit(f"{source} has no test split.")
    task, gain = run.record.task, test.gain
    bm25 = avatar.bench(source, embedding_model="none").systems[0].metrics[task.metric]
    after = test.after[task.metric]
    plain = test
    if test.without_priors is not None:
        store = scratch / "store.duckdb"
        plain = avatar.optimize(source, out=scratch / "plain", store=store, priors=False).test
    return [
        task.name + " (synthetic queries)" * task.synthetic,
        task.examples["test"],
        f"{100 * bm25:.1f}",
        f"{100 * test.before[task.metric]:.1f} ({run.record.baseline})",
        f"**{100 * after:.1f}**",
        f"{100 * gain.mean:+.1f} [{100 * gain.low:+.1f}, {100 * gain.high:+.1f}]",
        f"{100 * plain.after[task.metric]:.1f}",
        len(run.policy.playbook),
        f"{seconds:.0f}",
    ]


if __name__ == "__main__":
    print("| task | queries | BM25 | start | optimized | gain | without priors | rules | seconds |")
    print("|---" * 9 + "|")
    for task in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as folder:
            print("|", " | ".join(map(str, row(task, Path(folder)))), "|", flush=True)
