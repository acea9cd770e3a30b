"""The optimizer's machinery beside GEPA's, on a plain prompt. `real_model.py` compares quality.

pip install gepa litellm
python benchmarks/versus_gepa.py

The server is scripted, so this says nothing about quality. Its actor is right on 50% of the
queries; after a good proposal on 80%, and after a bad one on 20%.
"""

import importlib
import json
import os
import re
import tempfile
import time
import zlib
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import gepa
import httpx2
from gepa.adapters.default_adapter.default_adapter import EvaluationResult
from gepa.utils.stop_condition import MaxCandidateProposalsStopper
from ratios import record
from rollouts import server

import avatar_engine as ae
from avatar_engine.agents.prompt import first_policy
from avatar_engine.core.answers import final_answer

SEEDS, TRAIN, VAL = 10, 100, 300
RULES = {"good": "Look carefully.", "bad": "Guess wildly."}
SILENT = SimpleNamespace(log=lambda message: None)
asked = Counter()


def scripted(body):
    """The model `count` tells how many rollouts there were since it was last asked."""
    model, said = body["model"], json.dumps(body["messages"])
    if model == "count":
        counts, _ = json.dumps(asked), asked.clear()
        return {"content": counts}
    if model in RULES:
        edit = json.dumps({"diagnosis": "scripted", "add": [RULES[model]], "remove": []})
        return {"content": edit if "diagnosis" in said else f"```\n{RULES[model]}\n```"}
    level = 80 if RULES["good"] in said else 20 if RULES["bad"] in said else 50
    asked.update(["all", *["proposal"] * (level != 50)])
    item = re.findall(r"item (\d+)", said)[-1]
    return {"content": f"Answer: w{item}x" if zlib.crc32(item.encode()) % 100 < level else "No."}


class Chat:
    """A bare HTTP client."""

    def __init__(self, url):
        self.http = httpx2.Client(base_url=url, timeout=300)

    def __call__(self, model):
        def reply(prompt):
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            body = {"model": model, "messages": messages, "temperature": 0}
            found = self.http.post("chat/completions", json=body).raise_for_status().json()
            return found["choices"][0]["message"]["content"] or ""

        return reply


def judged(task, example, reply):
    return task.judge(example, ae.Trajectory(example.prompt, (), final_answer(reply), ())).score


def ours(task, folder, url, actor, writer, **settings):
    places = {"out": Path(folder, "run"), "store": Path(folder, "store.duckdb"), "base_url": url}
    models = {"model": f"openai:{actor}", "comparator_model": f"openai:{writer}"}
    return ae.optimize(replace(task, test=()), progress=False, **places, **models, **settings)


def theirs(task, actor, writer, stop, seed=0):
    def evaluate(row, reply):
        feedback = f"The right answer is {row['example'].answer}."
        return EvaluationResult(judged(task, row["example"], reply), feedback)

    train, val = ([{"input": e.prompt, "example": e} for e in s] for s in (task.train, task.val))
    first = {"prompt": first_policy(task).instructions}
    models = {"task_lm": actor, "reflection_lm": writer, "evaluator": evaluate}
    return gepa.optimize(first, train, val, stop_callbacks=stop, seed=seed, logger=SILENT, **models)


def machinery():
    made = [ae.Example(n, f"What is item {n}?", answer=f"w{n}x") for n in range(TRAIN + VAL)]
    task = ae.Task(train=made[:TRAIN], val=made[TRAIN:])
    with server(0, scripted) as (url, _):
        os.environ.update(OPENAI_BASE_URL=url, OPENAI_API_BASE=url, OPENAI_API_KEY="none")
        os.environ["LITELLM_LOCAL_MODEL_COST_MAP"], chat = "True", Chat(url)
        importlib.import_module("litellm").suppress_debug_info = True  # or it prints at each call

        def engine(kind, seed):
            with tempfile.TemporaryDirectory() as folder:
                run = ours(task, folder, url, "actor", kind, epochs=1, demos=0, seed=seed)
            return any(RULES[kind] in rule.text for rule in run.policy.playbook)

        def peer(kind, seed, actor):
            def proposed(state):
                return proposals[0] > 0 or MaxCandidateProposalsStopper(20)(state)

            def writer(prompt):
                proposals[0] += 1
                return chat(kind)(prompt)

            proposals = [0]
            return (
                RULES[kind] in theirs(task, actor, writer, proposed, seed).best_candidate["prompt"]
            )

        optimizers = {
            "avatar-engine": engine,
            "GEPA": lambda kind, seed: peer(kind, seed, "openai/actor"),
            "GEPA with a bare HTTP client": lambda kind, seed: peer(kind, seed, chat("actor")),
        }
        cpu = {}
        for name, optimizer in optimizers.items():
            optimizer("bad", 0)  # imports are left out
            chat("count")("")
            started, rollouts = time.process_time(), 0
            for kind in RULES:
                adopted = sum(optimizer(kind, seed) for seed in range(SEEDS))
                counts = json.loads(chat("count")(""))
                rollouts += counts["all"]
                print(
                    f"{name}, a {kind} proposal: adopted in {adopted} of {SEEDS} seeds, after "
                    f"{counts['proposal'] / SEEDS:.0f} rollouts of it; "
                    f"{counts['all'] / SEEDS - VAL:.0f} in all, beyond the first validation"
                )
            cpu[name] = 1000 * (time.process_time() - started) / rollouts
    own = cpu.pop("avatar-engine")
    for name, spent in cpu.items():
        record("The optimizer's CPU per rollout", own, "ms", name, spent)


if __name__ == "__main__":
    machinery()
