"""Every speed and memory figure, as a ratio beside its peer, in a table and a plot.

pip install -e ".[dev]" litellm && pip install --no-deps stark-qa torchmetrics lightning-utilities
python benchmarks/everything.py FOLDER [--trajectories DIR] [--only NAME ...]

It takes over an hour on two cores, half of it for `mag`. A benchmark whose results are in FOLDER
is not run again. `filter` needs the agent logs that replay.py reads.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from matplotlib.figure import Figure

import avatar_engine as ae

BENCHMARKS = {
    "rollouts": "rollouts.py",
    "gateway": "gateway.py",
    "gepa": "versus_gepa.py",
    "metrics": "evaluator.py",
    "finetuning": "finetuning.py {folder}/generated/two-conditions",
    "filter": "replay.py {trajectories}",
    "serving": "serving.py hpo {folder}/hpo --seconds 15",
    "report": "reporting.py {folder}/hpo",
    "store": "large_store.py {folder}/hpo",
    "prime": "scale.py prime {folder}/scale",
    "mag": "scale.py mag {folder}/scale",
}


def script(name, *arguments, **environment):
    command = [sys.executable, Path(__file__).with_name(name), *arguments]
    return subprocess.run(command, env=os.environ | environment, check=False).returncode == 0


def measure(name, folder, trajectories):
    command, draft = BENCHMARKS[name], folder / f".{name}.jsonl"
    print(f"\n== {name}", flush=True)
    if "{trajectories}" in command and not trajectories:
        print("Left out: give --trajectories.")
        return
    if "/hpo" in command and not (folder / "hpo").exists():
        ae.optimize("hpo", out=folder / "hpo", store=folder / "hpo.duckdb", progress=False)
    if "/generated" in command and not (folder / "generated").exists():
        script("generated.py", folder / "generated")
    draft.unlink(missing_ok=True)
    words = [word.format(folder=folder, trajectories=trajectories) for word in command.split()]
    if script(*words, AVATAR_RATIOS=str(draft)):
        draft.replace(folder / f"{name}.jsonl")


def plot(rows, path):
    figure = Figure(figsize=(10, 1 + 0.28 * len(rows)), layout="constrained")
    axes, ratios = figure.subplots(), [row["ours"] / row["theirs"] for row in rows]
    colours = ["#2a7f62" if ratio <= 1 else "#b5542d" for ratio in ratios]
    bars = axes.barh(range(len(rows)), [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.2g}" for ratio in ratios], padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [f"{row['what']} / {row['peer']}" for row in rows], size=9)
    axes.set(xscale="log", xlabel="our cost over the peer's; lower is better")
    axes.set(xlim=(min(*ratios, 1) / 4, max(*ratios, 1) * 3), ylim=(len(rows) - 0.4, -0.6))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--trajectories", type=Path)
    parser.add_argument("--only", nargs="+", choices=list(BENCHMARKS), default=list(BENCHMARKS))
    given = parser.parse_args()
    (folder := given.folder.resolve()).mkdir(parents=True, exist_ok=True)
    for name in given.only:
        if not (folder / f"{name}.jsonl").exists():
            measure(name, folder, given.trajectories)
    files = [path for name in BENCHMARKS if (path := folder / f"{name}.jsonl").exists()]
    rows = [json.loads(line) for path in files for line in path.read_text().splitlines()]
    print("\n| | ours | peer | its cost | ratio |\n|---|---|---|---|---|")
    for what, ours, unit, peer, theirs in map(dict.values, rows):
        print(
            f"| {what} | {ours:.3g} {unit} | {peer} | {theirs:.3g} {unit} | {ours / theirs:.2g} |"
        )
    if rows:
        plot(rows, folder / "ratios.png")
        print(f"\nThe plot is {folder / 'ratios.png'}")
    if absent := [name for name in given.only if folder / f"{name}.jsonl" not in files]:
        sys.exit(f"Not measured: {', '.join(absent)}.")
