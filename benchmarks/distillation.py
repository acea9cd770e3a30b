"""From a real teacher to a student: what each stage gives, and what RL adds beside its rivals.

python benchmarks/distillation.py TASK FOLDER --teacher RUN --base-url URL [--steps ...]

RUN optimized the teacher's prompt, as real_model.py does. Its store is copied, and its model's
replies are kept in --replies, so that nothing is asked twice. Every result is kept in FOLDER, and
a step whose result is there is not run again.

  teacher     the teacher as it starts, and optimized
  cycle       one `evolve` of --max-time, and its student before and after the first stages
  ollama      the student that it ships, exported to the Ollama that OLLAMA_HOST names
  timing      a query at a time, with no kept replies; --timing-url serves the teacher
  checkpoint  the flywheel and fine-tuning alone
  arms        each way of going on from that one checkpoint, for --seconds, with each seed
  smart       a student that learns the checkpoint's successes as SMART's chains

Each arm's weights are measured whatever the gate says of them.
"""

import argparse
import json
import random
import shutil
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from counting_proxy import Proxy

import avatar_engine as ae
from avatar_engine.core.stats import paired
from avatar_engine.models import ollama
from avatar_engine.runs.saved import SavedRun
from avatar_engine.runs.tasks import resolve_metric

FREE = ["replay", "label", "repair", "prune", "simplify"]
FLYWHEEL = {"operations": [*FREE, "teach", "hint"], "rounds": 1, "attempts": 1000}
PLAIN = {"adaptive": False, "sigma_calls": 0, "sigma_length": 0}
ARMS = {
    "RL": (ae.rl, "rl", {}),
    "more fine-tuning": (ae.distill, "distill", {"passes": 100}),
    "plain GRPO": (ae.rl, "rl", PLAIN),
    "ET-Agent's curriculum": (ae.rl, "rl", {"algorithm": "arpo", "pareto": True}),
}
STEPS = ["teacher", "cycle", "ollama", "timing", "checkpoint", "arms", "smart"]


class Experiment:
    def __init__(self, given):
        self.given, self.folder = given, given.folder
        self.task = resolve_metric(ae.load_task(given.task), True)
        for tool in self.task.tools:
            tool.read_only = tool.__name__ in given.read_only
        self.proxy = Proxy(given.base_url, given.replies or self.folder / "replies")
        self.cycle_run, self.checkpoint_run = self.folder / "cycle", self.folder / "checkpoint"
        teacher = SavedRun(given.teacher)
        self.first, self.teachers_store = teacher.folder.checkpoint().best[-1], teacher.record.store

    def actor(self, run, policy=None, **settings):
        actor = ae.load_actor(run, tools=self.task.tools, **settings)
        actor.policy = policy or actor.policy
        return actor

    def student(self, run, **settings):
        """With the weights that the run trained last."""
        saved = SavedRun(run)
        return self.actor(
            run, saved.policy.but(adapter=saved.record.stages[-1].adapter), **settings
        )

    def kept(self, name, work):
        if not (path := self.folder / f"{name}.json").exists():
            path.write_text(json.dumps(work()))
        return json.loads(path.read_text())

    def measure(self, name, load):
        examples = self.task.split(self.given.split)

        def work():
            with closing((actor := load()).actor.context.models):
                done = [*map(self.task.judge, examples, actor.ask_many(examples))]
            if down := [each.error for each in done if each.score is None]:
                raise SystemExit(f"{down[0]} Run this again to go on.")
            return {
                "correct": [each.score for each in done],
                "calls": [each.tool_calls for each in done],
                "failed": [sum(bool(step.error) for step in each.steps) for each in done],
                "tokens": [each.usage.tokens for each in done],
                "efficiency": [each.score / max(each.tool_calls, 1) for each in done],
            }

        return self.kept(f"{name}-{self.given.split}", work)

    def teachers(self, **settings):
        return {
            "teacher at the start": lambda: self.actor(self.given.teacher, self.first, **settings),
            "teacher optimized": lambda: self.actor(self.given.teacher, **settings),
        }

    def students(self):
        run, saved = self.cycle_run, SavedRun(self.cycle_run)
        store, tried = ae.open_store(saved.record.store), saved.record.comparisons
        tuned, after_rl = (
            store.policy(next(c.candidate for c in tried if c.origin == stage))
            for stage in ("distill", "rl")
        )
        return {
            "student untrained": lambda: self.actor(run, tuned.but(adapter=None)),
            "student fine-tuned": lambda: self.actor(run, tuned),
            "student after RL": lambda: self.actor(run, after_rl),
            "student shipped": lambda: self.actor(run),
        }

    def teacher(self):
        systems = self.teachers(base_url=self.proxy.url)
        show({name: self.measure(name, load) for name, load in systems.items()})

    def train(self, job, run, store, task, **settings):
        """From the teacher, with a copy of a store. A run that was stopped goes on.

        Both models often repeat themselves until they are cut off, so that comes sooner.
        """
        usual = {"task": task, "base_url": self.proxy.url}
        if run.exists():
            if SavedRun(run).record.status != "finished":
                ae.resume(run, **usual)
            return
        own = {"student": self.given.student, "flywheel": FLYWHEEL, "concurrency": 64}
        own |= {"roles": {"student": {"max_output_tokens": 200}}, "max_steps": 4}
        own |= {"out": run, "store": shutil.copy(store, run.with_suffix(".duckdb"))}
        job(self.given.teacher, **usual, **own | settings)

    def cycle(self):
        def evolve(teacher, task, **settings):
            ae.evolve(task, from_run=teacher, epochs=2, max_time=self.given.max_time, **settings)

        self.train(evolve, self.cycle_run, self.teachers_store, self.task)
        systems = self.teachers(base_url=self.proxy.url) | self.students()
        results = {name: self.measure(name, load) for name, load in systems.items()}
        show(results)
        show({name: results[name] for name in ("teacher optimized", "student shipped")})

    def checkpoint(self):
        run = self.checkpoint_run
        self.train(ae.distill, run, self.teachers_store, replace(self.task, test=()))
        return self.measure(run.name, lambda: self.student(run))

    def smart(self):
        start, run = self.checkpoint(), self.folder / "smart"
        store, task = self.checkpoint_run.with_suffix(".duckdb"), replace(self.task, test=())
        self.train(ae.distill, run, store, task, smart=True, flywheel={"operations": ["replay"]})
        own = {
            "SMART's weights, always calling": lambda: self.actor(run, smart={"sure": 1}),
            "SMART": lambda: self.actor(run),
        }
        results = {name: self.measure(name, load) for name, load in own.items()}
        show(results)
        show({"checkpoint": start} | results)

    def arm(self, name, seed):
        """It has its own copy of the store, and so learns nothing from the other arms."""
        (stage, table, settings), run = ARMS[name], self.folder / f"{name} {seed}"
        if not (run.exists() and SavedRun(run).record.stages):
            shutil.rmtree(run, ignore_errors=True)
            store = self.checkpoint_run.with_suffix(".duckdb")
            store = shutil.copy(store, run.with_suffix(".duckdb"))
            own = {table: settings | {"seconds": self.given.seconds} | self.given.set}
            own |= {"flywheel": {"operations": ["replay"]}, "seed": seed, "concurrency": 128}
            task = replace(self.task, val=self.task.val[:2], test=())
            stage(self.checkpoint_run, task=task, out=run, store=store, **own)
        return self.measure(run.name, lambda: self.student(run))

    def arms(self):
        start = self.checkpoint()
        seeds = {name: [] for name in self.given.arms}
        for seed in self.given.seeds:
            for name, found in seeds.items():
                found.append(self.arm(name, seed))
        means = {name: averaged(found) for name, found in seeds.items()}
        show({"checkpoint": start} | means)
        for name, found in seeds.items():
            print(name, "by seed:", ", ".join(f"{100 * fmean(x['correct']):.1f}" for x in found))
        if "more fine-tuning" in means:
            show({"more fine-tuning": means["more fine-tuning"]} | means)

    def served(self):
        bundle, name = self.folder / "bundle", self.given.ollama_name
        if not bundle.exists():
            print(ae.export_to_ollama(self.cycle_run, bundle, name, include=self.given.include))
        return self.actor(bundle, model=f"openai:{name}", base_url=ollama.base_url(), concurrency=4)

    def ollama(self):
        systems = {"student shipped": self.students()["student shipped"], "in Ollama": self.served}
        show({name: self.measure(name, load) for name, load in systems.items()})

    def timing(self):
        """The first query loads the model and reads the shared prompt, and is not timed."""
        first, *examples = random.Random(0).sample(self.task.test, 1 + self.given.timed)

        def seconds(load):
            with closing((actor := load()).actor.context.models):
                actor.ask(first.query)
                started = time.perf_counter()
                for example in examples:
                    list(actor.ask_many([example]))
                return (time.perf_counter() - started) / len(examples)

        systems = self.teachers(base_url=self.given.timing_url or self.given.base_url)
        for name, load in (systems | self.students() | {"in Ollama": self.served}).items():
            found = self.kept(f"{name}-seconds", lambda load=load: seconds(load))
            print(f"{name}: {found:.2f} s a query", flush=True)


def averaged(seeds):
    return {name: [*map(fmean, zip(*(x[name] for x in seeds), strict=True))] for name in seeds[0]}


def show(results):
    """Changes are from the first row."""
    start = next(iter(results.values()))
    print("\n| | correct | change | efficiency | change | calls | failed | tokens |")
    for name, found in results.items():
        cells = [name]
        for measure in ("correct", "efficiency"):
            own, gap = (
                paired(found[measure], x) for x in ([0] * len(start[measure]), start[measure])
            )
            cells.append(f"{100 * own.mean:.1f} [{100 * own.low:.1f}, {100 * own.high:.1f}]")
            cells.append(f"{100 * gap.mean:+.1f} [{100 * gap.low:+.1f}, {100 * gap.high:+.1f}]")
        cells += [f"{fmean(found[measure]):,.2f}" for measure in ("calls", "failed", "tokens")]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("task", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--teacher", type=Path, required=True, metavar="RUN")
    parser.add_argument("--base-url", required=True)
    parser.add_argument("--replies", type=Path, help="[default: FOLDER/replies]")
    parser.add_argument("--student", default="hf:HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--read-only", nargs="+", default=[], metavar="TOOL")
    parser.add_argument("--include", nargs="+", default=[], help="files that the tools read")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--split", choices=["val", "test"], default="test")
    parser.add_argument("--arms", nargs="+", choices=list(ARMS), default=list(ARMS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--seconds", type=float, default=600, help="of each arm")
    parser.add_argument("--set", type=json.loads, default={}, help="settings of the arms, in JSON")
    parser.add_argument("--max-time", type=float, default=3000, help="of the cycle")
    parser.add_argument("--ollama-name", default="student")
    parser.add_argument("--timing-url")
    parser.add_argument("--timed", type=int, default=30, help="queries")
    given = parser.parse_args()
    given.folder.mkdir(exist_ok=True)
    experiment = Experiment(given)
    for step in given.steps:
        getattr(experiment, step)()
