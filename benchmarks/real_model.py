"""What a real model gains on a task with tools or labels, beside DSPy's and GEPA's optimizers.

python benchmarks/real_model.py TASK FOLDER --model NAME --base-url URL [--systems start ours ...]

Every system gets the same random slice of TASK, the same model and the same number of calls to
learn with, and is then tested once. All calls pass through one proxy, which counts them and keeps
their replies in FOLDER. So systems share what they ask alike, and a stopped one goes on at no cost.
`--split val` reports on validation queries instead, for use in development.
"""

import argparse
import json
import os
import random
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from unittest.mock import Mock, patch

import workbench
from counting_proxy import Proxy

import avatar_engine as avatar
from avatar_engine.agents.comparators import hints, lessons
from avatar_engine.agents.components import TOOL_NOTES, Demo, Move, ToolNote
from avatar_engine.core.stats import paired
from avatar_engine.models.budget import Budget
from avatar_engine.optimizer.trial import outline
from avatar_engine.runs.actors import ActorSource
from avatar_engine.runs.saved import SavedRun
from avatar_engine.runs.settings import for_use, models_for
from avatar_engine.runs.tasks import resolve_metric

PATIENT = {"timeout": 3600}  # on a few cores, a long reply takes minutes
DEMOS = 6
PROMPT = "system prompt"
"""GEPA's name for it. Its other texts are named after their tools."""


class Experiment:
    """Each system is a method that learns, and returns what scores a list of examples."""

    def __init__(self, task, proxy, options):
        self.task, self.proxy, self.options = replace(task, test=()), proxy, options
        self.models = {"model": f"openai:{options.model}", "base_url": proxy.url}
        self.models |= {"concurrency": options.concurrency, "roles": {"actor": PATIENT}}
        self.writer = options.comparator_model or options.model

    @contextmanager
    def agent(self, **settings):
        settings = for_use(None, self.models | settings)
        with closing(models_for(settings, Budget())) as models:
            yield ActorSource.of("agent").for_task(self.task, settings, models)

    def played(self, policy, examples, **settings):
        with self.agent(**settings) as actor:
            policy = policy or actor.initial_policy(self.task)
            done = dict(actor.run_many(policy, examples, scored=True))
        if down := [each.error for each in done.values() if each.status == "outage"]:
            raise SystemExit(f"{down[0]} Run this again to go on.")
        return [self.task.judge(example, done[n]) for n, example in enumerate(examples)]

    def scorer(self, policy):
        return lambda examples: [each.score or 0 for each in self.played(policy, examples)]

    def start(self):
        return self.scorer(None)

    def voting(self):
        """It learns nothing, and spends its calls on sampling the queries that it is tested on."""
        if self.task.environment:
            raise SystemExit("Changes to an environment cannot be voted on.")

        def scores(examples):
            rounds = []
            while self.proxy.spent["calls"] < self.options.max_calls:
                hot = {"roles": {"actor": PATIENT | {"temperature": 0.7}}, "seed": len(rounds)}
                rounds.append(self.played(None, examples, **hot))
            return [commonest(tries).score or 0 for tries in zip(*rounds, strict=True)]

        return scores

    def ours(self, name="ours", **settings):
        shutil.rmtree(folder := self.options.folder / name, ignore_errors=True)
        places = {"out": folder / "run", "store": folder / "store.duckdb"}
        limits = {"max_calls": self.options.max_calls, "epochs": self.options.epochs}
        run = avatar.optimize(self.task, **places, **limits, **self.models | settings)
        return self.scorer(run.policy)

    def carried(self):
        """The policy of a run that another model made, unchanged."""
        return self.scorer(SavedRun(self.options.run).policy)

    def ours_with_a_comparator(self):
        roles = dict.fromkeys(("actor", "comparator"), PATIENT)
        writer = f"openai:{self.writer}"
        return self.ours("ours-with-a-comparator", comparator_model=writer, roles=roles)

    def ours_without_mending(self):
        return self.ours("ours-without-mending", mend=0)

    def ours_without_twins(self):
        """Failures are mended for demos, but no rule comes from how the two differ."""
        with patch.object(lessons, "_from_twins", return_value=()):
            return self.ours("ours-without-twins")

    def ours_without_content(self):
        """No rule or hint comes from what arguments and results hold."""
        counted = ("_about_case", "_about_shape", "_about_conduct")
        nothing = Mock(return_value=iter(()))
        with (
            patch.multiple(lessons, **dict.fromkeys(counted, nothing)),
            patch.multiple(hints.Hints, _about_values=nothing, _about_error=nothing),
        ):
            return self.ours("ours-without-content")

    def ours_without_demos(self):
        return self.ours("ours-without-demos", demos=0)

    def bootstrap(self):
        """It picks demos for the same agent. With no tools, that is DSPy's own predictor."""
        os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "true"  # or DSPy fetches a price list
        import dspy

        server = {"api_base": self.proxy.url, "api_key": "none", "cache": False, **PATIENT}
        server |= {"model_type": "chat", "temperature": 0, "max_tokens": 1024}
        dspy.configure(lm=dspy.LM(f"openai/{self.options.model}", **server))
        with self.agent() as actor:
            first = actor.initial_policy(self.task)
        known = {example.prompt: example for example in self.task.train}
        rows = [
            dspy.Example(query=q, answer=e.answer).with_inputs("query") for q, e in known.items()
        ]
        compile = self._bootstrapped_agent if actor.tools else self._bootstrapped_predictor
        return compile(dspy, first, known, rows)

    def _bootstrapped_agent(self, dspy, first, known, rows):
        """A small model cannot keep to the form of `dspy.ReAct`, so demos are this agent's turns.

        It is given no answers as demos, which would teach it to skip its tools.
        """

        class Agent(dspy.Module):
            def __init__(self):
                self.agent = dspy.Predict("query -> answer")

            def forward(module, query):
                asked = dspy.settings.lm.kwargs  # later rounds sample
                actor = PATIENT | {"temperature": asked["temperature"]}
                hot = {"roles": {"actor": actor}, "seed": asked.get("rollout_id")}
                [done] = self.played(first, [known[query]], **hot if hot["seed"] else {})
                found = dspy.Prediction(answer=done.answer, score=done.score, demo=as_demo(done))
                dspy.settings.trace.append((module.agent, {"query": query}, found))
                return found

        peer = dspy.BootstrapFewShot(
            lambda row, found, trace=None: found.score == 1,
            max_bootstrapped_demos=DEMOS,
            max_labeled_demos=0,
            max_rounds=self.options.rounds,
        )
        demos = tuple(row.demo for row in peer.compile(Agent(), trainset=rows).agent.demos)
        return self.scorer(first.but(demos=demos, shots=len(demos), demos_as_turns=True))

    def _bootstrapped_predictor(self, dspy, first, known, rows):
        def judged(example, prediction):
            answered = avatar.Trajectory(answer=str(prediction.answer))
            return self.task.judge(example, answered).score or 0

        def metric(row, prediction, trace=None):
            return judged(known[row.query], prediction) == 1

        signature = dspy.Signature("query -> answer", first.instructions.replace("Answer:", ""))
        peer = dspy.BootstrapFewShot(metric, max_errors=len(rows))
        compiled = peer.compile(dspy.Predict(signature), trainset=rows)

        def score(example):
            try:
                return judged(example, compiled(query=example.prompt))
            except dspy.utils.exceptions.AdapterParseError:
                return 0

        def scores(examples):
            with ThreadPoolExecutor(self.options.concurrency) as pool:
                return list(pool.map(score, examples))

        return scores

    def gepa(self):
        """It rewrites the same agent's prompt and tool descriptions, from the same feedback."""
        import gepa

        with self.agent() as actor:
            first = actor.initial_policy(self.task)
        described = {name: tool.description for name, tool in actor.tools.items()}

        def policy(texts):
            changed = (name for name in described if texts[name] != described[name])
            notes = tuple(ToolNote(name=name, description=texts[name]) for name in changed)
            return first.but(instructions=texts[PROMPT], **{TOOL_NOTES.name: notes})

        def evaluate(batch, candidate, capture_traces=False):
            done = self.played(policy(candidate), batch)
            scores = [each.score or 0 for each in done]
            return gepa.EvaluationBatch(done, scores, list(zip(batch, done, strict=True)))

        def to_reflect_on(candidate, batch, names):
            return {name: [reflection(*case) for case in batch.trajectories] for name in names}

        def write(prompt):
            asked = [{"role": "user", "content": prompt}]
            body = {"model": self.writer, "messages": asked, "temperature": 0.7, "max_tokens": 4096}
            return json.loads(self.proxy.reply(body)[1])["choices"][0]["message"]["content"]

        found = gepa.optimize(
            {PROMPT: first.instructions} | described,
            list(self.task.train),
            list(self.task.val),
            SimpleNamespace(
                evaluate=evaluate, make_reflective_dataset=to_reflect_on, propose_new_texts=None
            ),
            reflection_lm=write,
            use_merge=True,
            stop_callbacks=lambda state: self.proxy.spent["calls"] >= self.options.max_calls,
        )
        return self.scorer(policy(found.best_candidate))


SYSTEMS = ["start", "voting", "bootstrap", "gepa", "ours", "ours-with-a-comparator"]
SYSTEMS += [f"ours-without-{part}" for part in ("mending", "twins", "content", "demos")]


def as_demo(trajectory):
    moves = (
        Move(tool=step.tool, arguments=json.dumps(step.arguments), observation=step.observation)
        for step in trajectory.steps
    )
    return Demo(query=trajectory.query, steps=tuple(moves), answer=trajectory.answer)


def commonest(tries):
    votes = Counter(each.answer.casefold() for each in tries if each.answer)
    return max(tries, key=lambda each: votes[each.answer.casefold()])


def reflection(example, trajectory):
    verdict = "Right." if trajectory.score == 1 else f"Wrong. Expected: {example.answer}"
    outputs, feedback = "\n".join(outline(trajectory)), f"{verdict} {trajectory.feedback or ''}"
    return {"Inputs": example.prompt, "Generated Outputs": outputs, "Feedback": feedback}


def sliced(options):
    """The same rows of a split come first, whatever the sizes."""
    task = (workbench.load if options.workbench else avatar.load_task)(options.task)
    splits = {}
    for name, size in zip(("train", "val", "test"), options.sizes, strict=True):
        rows = list(task.split(name))
        random.Random(options.seed).shuffle(rows)
        splits[name] = rows[:size]
    return resolve_metric(replace(task, **splits), True)


def table(results):
    yield "| system | score | gain | calls to learn | tokens to learn | tokens a query |"
    yield "|---" * 6 + "|"
    for name, found in results.items():
        scores, learning, gain = found["scores"], Counter(found["learning"]), ""
        if name != "start" and "start" in results:
            gap = paired(scores, results["start"]["scores"])
            gain = f"{100 * gap.mean:+.1f} [{100 * gap.low:+.1f}, {100 * gap.high:+.1f}]"
        costs = learning["calls"], learning["tokens"], found["testing"]["tokens"] // len(scores)
        cells = [name, f"{100 * fmean(scores):.1f}", gain, *(f"{cost:,}" for cost in costs)]
        yield f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", required=True, help="its name on the server")
    parser.add_argument("--comparator-model", help="the model that writes prompts, if another")
    parser.add_argument("--base-url", required=True)
    parser.add_argument("--systems", nargs="+", choices=[*SYSTEMS, "carried"], default=SYSTEMS)
    parser.add_argument("--run", type=Path, help="whose policy the system `carried` uses")
    parser.add_argument("--sizes", nargs=3, type=int, default=[36, 24, 40], help="of the splits")
    parser.add_argument("--split", choices=["val", "test"], default="test")
    parser.add_argument("--max-calls", type=int, default=600, help="to learn with")
    parser.add_argument("--epochs", type=int, help="of ours")
    parser.add_argument("--rounds", type=int, default=2, help="of bootstrapping an agent's demos")
    parser.add_argument("--concurrency", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0, help="of the slice")
    parser.add_argument("--workbench", action="store_true", help="TASK is WorkBench's folder")
    options = parser.parse_args()

    task, proxy = sliced(options), Proxy(options.base_url, options.folder / "replies")
    experiment, results = Experiment(task, proxy, options), {}
    for name in options.systems:
        proxy.asked.clear()
        scores = getattr(experiment, name.replace("-", "_"))()
        results[name] = {"learning": proxy.taken()}
        results[name] |= {"scores": scores(task.split(options.split)), "testing": proxy.taken()}
        (options.folder / f"{name}-{options.split}.json").write_text(json.dumps(results[name]))
    print("\n".join(table(results)))


if __name__ == "__main__":
    main()
