"""The supervisor, with no model, replayed over other agents' real runs; and its filter's speed.

python benchmarks/replay.py TRAJECTORIES [--tokenizer NAME]

TRAJECTORIES holds tau_bench/*.json and reflexion/*/*.txt. Thresholds are chosen on half of the
tasks and reported on the rest. A replay cannot show the effect on accuracy: the agents never saw
the purified text.
"""

import argparse
import json
import re
import time
import zlib
from collections import Counter
from functools import cache
from itertools import product
from pathlib import Path
from typing import NamedTuple, get_args

from huggingface_hub import hf_hub_download
from ratios import record
from tokenizers import Tokenizer

from avatar_engine.core.messages import Trigger
from avatar_engine.core.trajectory import Step
from avatar_engine.supervisor.supervisor import StepSupervisor
from avatar_engine.supervisor.triggers import StepContext, Thresholds, triggers

VALUE = re.compile(r"\w+(?:[:@/-]\w+|\.\d+)*")
LEAST_KEPT, AIM = 0.99, 0.3


class Log(NamedTuple):
    """`events` are steps, and what the agent or anyone else said, as (by the agent, text)."""

    task: str
    query: str
    succeeded: bool
    events: list


def airline(folder):
    for file in folder.glob("tau_bench/*.json"):
        for run in json.loads(file.read_text()):
            events, calls, thought = [], [], ""
            for message in run["traj"]:
                text = message.get("content") or ""
                if message["role"] == "tool":
                    call = calls.pop(0)
                    error = "exception" if text.startswith("Error") else None
                    given = json.loads(call["arguments"])
                    events.append(Step(thought, call["name"], given, text, error=error))
                else:
                    calls, thought = [c["function"] for c in message.get("tool_calls") or ()], text
                    said = " ".join([text, *(call["arguments"] for call in calls)])
                    events.append((message["role"] == "assistant", said))
            yield Log(str(run["task_id"]), run["traj"][1]["content"], run["reward"] == 1, events)


def react(folder):
    """A run that a later trial only repeats counts once."""
    found = {}
    for file in sorted(folder.glob("reflexion/*/*.txt")):
        for part in re.split(r"-+ BEGIN ", file.read_text())[1:]:
            for run in part.split("\nQuestion: ")[1:]:
                found[run.split("\nCorrect answer:")[0].strip()] = part.startswith("CORRECT")
    for run, succeeded in found.items():
        query, *parts = re.split(r"\n(Thought|Action|Observation) \d+: ?", run)
        query, events, said = query.split("You have attempted")[0].strip(), [(False, query)], {}
        for kind, text in zip(parts[::2], parts[1::2], strict=True):
            said[kind] = text
            if kind != "Observation":
                events.append((True, text))
            elif not (action := said.get("Action", "")).startswith("Finish"):
                tool, _, given = action.partition("[")
                error = "malformed" if text.startswith("Invalid Action") else None
                events.append(Step(said["Thought"], tool, {"input": given[:-1]}, text, error=error))
        if any(isinstance(event, Step) for event in events):
            yield Log(query, query, succeeded, events)


def replay(logs, limits, size):
    """A used value is any word, number or id that first came in a result, and that the agent then
    wrote. It is kept if a purified result had shown it by then."""
    total, hook = Counter(), StepSupervisor(limits)
    for log in logs:
        steps, fired, known, offered, shown = [], set(), set(), set(), set()
        for event in log.events:
            if isinstance(event, Step):
                fired.update(triggers(limits, StepContext(log.query, steps), event))
                steps.append(step := hook(StepContext(log.query, steps), event))
                total.update(before=size(event.observation), after=size(step.observation))
                offered |= set(VALUE.findall(event.observation.casefold())) - known
                shown |= set(VALUE.findall(step.observation.casefold()))
            else:
                words = set(VALUE.findall(event[1].casefold()))
                used = words & offered - known if event[0] else set()
                total.update(used=len(used), kept=len(used & shown))
                known |= words
        total.update([log.succeeded, *((name, log.succeeded) for name in fired)])
    return total


def saved(total):
    return 1 - total["after"] / total["before"]


def kept(total):
    return total["kept"] / total["used"]


def report(name, logs, size):
    first, rest = ([x for x in logs if zlib.crc32(x.task.encode()) % 2 == n] for n in (0, 1))
    grid = [
        Thresholds(long=long, keep=keep)
        for long, keep in product((3000, 1000, 400, 200), (3000, 2000, 1500, 1000, 700, 500, 300))
    ]
    tried = {limits: replay(first, limits, size) for limits in grid}
    safe = [limits for limits in grid if kept(tried[limits]) >= LEAST_KEPT]
    best = max(safe, key=lambda limits: round(saved(tried[limits]), 2))
    harsh = max((x for x in grid if saved(tried[x]) >= AIM), key=lambda x: kept(tried[x]))
    tasks = len({log.task for log in rest})
    print(f"{name}: {len(logs)} runs; reporting on {len(rest)}, of {tasks} tasks")
    rows = {"chosen": best, "default": Thresholds(), "paper's": grid[0], f"for {AIM:.0%}": harsh}
    for label, limits in rows.items():
        total = replay(rest, limits, size)
        print(
            f"  {label:8} long {limits.long:4}, keep {limits.keep:4}: {saved(total):.1%} of "
            f"{total['before']:,} tokens saved, {kept(total):.2%} of {total['used']:,} values kept"
        )
    total = replay(logs, Thresholds(), size)
    for trigger in get_args(Trigger):
        failed, succeeded = (total[trigger, good] / total[good] for good in (False, True))
        print(
            f"  {trigger:8} fires on {failed:6.1%} of {total[False]} failed runs, "
            f"{succeeded:6.1%} of {total[True]} successful"
        )


def speed(logs):
    """Steps on which nothing fires, beside the time that it takes to write each as JSON."""
    hook, cases = StepSupervisor(Thresholds()), []
    for log in logs:
        steps = [event for event in log.events if isinstance(event, Step)]
        cases += [(StepContext(log.query, steps[:n]), step) for n, step in enumerate(steps)]
    ordinary = [case for case in cases if not any(triggers(hook.thresholds, *case))]
    jobs = {
        "the filter, on an ordinary step": (hook, ordinary),
        "json.dumps of such a step": (lambda _, x: json.dumps([x.arguments, x.given]), ordinary),
        "filter and intervention, on any step": (hook, cases),
    }
    costs = []
    for name, (job, some) in jobs.items():
        started = time.process_time()
        for case in some * 5:
            job(*case)
        costs.append(1000 * (time.process_time() - started) / (5 * len(some)))
        print(f"{name}: {costs[-1]:.4f} ms")
    record("The supervisor's filter", costs[0], "ms", "json.dumps of the step", costs[1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    given = parser.parse_args()
    tokenizer = Tokenizer.from_file(hf_hub_download(given.tokenizer, "tokenizer.json"))
    size = cache(lambda text: len(tokenizer.encode(text, add_special_tokens=False)))
    sources = {"airline": [*airline(given.folder)], "ReAct": [*react(given.folder)]}
    for name, logs in sources.items():
        report(name, logs, size)
    speed([log for logs in sources.values() for log in logs])
