"""How often a run ships luck, calls luck significant, and ships a real gain, as a Markdown table.

python benchmarks/false_gains.py [--seeds 100] [--results FILE] [--only SCENARIO ...]

The actor is a coin behind a loopback server: each new prompt tosses it again for every query. So
this measures the statistics, and says nothing of any model. Runs that are in FILE are not repeated.
"""

import argparse
import json
import random
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))

from scripted import Server

import avatar_engine as avatar
from avatar_engine.agents.components import DEMOS

SCENARIOS = {  # distinct queries in each split, copies of each row, and the gain to be had
    "nothing to learn": ((30, 40, 40), 1, 0.0),
    "nothing to learn, each row 20 times": ((8, 12, 20), 20, 0.0),
    "a real gain": ((30, 100, 40), 1, 0.2),
}
TOPICS = ["invoice", "refund", "delivery", "account", "password", "order", "address", "warranty"]


def label(seed, number):
    return random.Random(f"label {seed} {number}").choice(["yes", "no"])


def task_for(seed, sizes, copies):
    rng, numbers = random.Random(seed), iter(range(sum(sizes)))
    splits = {}
    for name, size in zip(("train", "val", "test"), sizes, strict=True):
        asked = {next(numbers): " ".join(rng.sample(TOPICS, 2)) for _ in range(size)}
        splits[name] = [
            avatar.Example(f"{n}-{copy}", f"Case {n}: {topics}?", answer=label(seed, n))
            for n, topics in asked.items()
            for copy in range(copies)
        ]
    return avatar.Task(**splits)


def script_for(seed, gain):
    """The gain comes with the demos. All else is noise."""

    def script(asked):
        rng = random.Random(f"{seed} {asked.text}")
        helped = bool(asked.demos)
        right = label(seed, asked.number)
        wrong = {"yes": "no", "no": "yes"}[right]
        return f"Answer: {right if rng.random() < 0.5 + (gain if helped else 0) else wrong}"

    return script


def one_run(scenario, seed):
    """`any_change` is the test's verdict on the shipped prompt beside an arbitrary other one."""
    sizes, copies, gain = SCENARIOS[scenario]
    task, server = task_for(seed, sizes, copies), Server(script_for(seed, gain))
    with tempfile.TemporaryDirectory() as folder:
        places = {"out": Path(folder, "run"), "store": Path(folder, "store.duckdb")}
        model = {"model": "openai:coin", "base_url": server.url, "concurrency": 1}
        run = avatar.optimize(task, **places, **model, progress=False)
        found = {
            "shipped": bool(run.policy.playbook or run.policy[DEMOS]),
            "significant": run.test.gain.significant,
        }
        if not gain:
            reworded = replace(task, instructions="Be careful.")
            benched = avatar.bench(reworded, run, baselines=["no-tools"], progress=False)
            found["any_change"] = benched.systems[-1].gains["exact_match"].significant
        server.shutdown()
        server.server_close()
    return found


def simulate(scenario, seeds, results=None):
    known = {}
    if results and results.exists():
        known = dict(map(json.loads, results.read_text().splitlines()))
    runs = []
    for seed in range(seeds):
        if (key := f"{scenario}, {seed}") not in known:
            known[key] = one_run(scenario, seed)
            if results:
                with results.open("a") as file:
                    file.write(json.dumps([key, known[key]]) + "\n")
        runs.append(known[key])
    return {name: sum(run[name] for run in runs) for name in runs[0]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--results", type=Path)
    parser.add_argument("--only", nargs="+", choices=list(SCENARIOS))
    options = parser.parse_args()
    print("| scenario | shipped a change | test significant | beside any other prompt |")
    print("|---" * 4 + "|")
    for scenario in options.only or SCENARIOS:
        counts = simulate(scenario, options.seeds, options.results)
        print("|", " | ".join([scenario, *map(str, counts.values())]), "|", flush=True)
