"""Sampling for RL against TRL's GRPOTrainer: the same model, adapter, prompts, precision and cores.

python benchmarks/sampling.py TASK RUN [--prompts 4] [--group 8]

RUN is a student's. Each side writes the first turn of so many rollouts for each training query, at
temperature 1, after one smaller batch to warm up. TRL runs with `generate`. With
--continuous-batching, which is slow on a CPU, it runs that way too and the faster counts. Only its
generation is timed.
"""

import argparse
import random
import tempfile
import time
from dataclasses import replace

from datasets import Dataset
from peft import PeftModel
from ratios import record
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

import avatar_engine as ae
from avatar_engine.core import workers
from avatar_engine.core.policy import ADAPTER
from avatar_engine.models.local import hf
from avatar_engine.models.model import as_text

CAP = 96
PEERS = [("TRL, generate", False), ("TRL, continuous batching", True)]


def timed(write, warm_up, requests):
    write(warm_up)
    started = time.perf_counter()
    tokens = write(requests)
    return time.perf_counter() - started, tokens


def ours(model):
    def write(requests):
        seeded = [replace(request, sample=n) for n, request in enumerate(requests)]
        return sum(reply.output_tokens for reply in workers.each(model, seeded, len(seeded)))

    return write


def theirs(endpoint, group, batching, folder):
    loaded = hf.load(endpoint.name, "CausalLM", endpoint.device, endpoint.dtype)[1]
    base = AutoModelForCausalLM.from_pretrained(endpoint.name, dtype=loaded.dtype)
    settings = GRPOConfig(
        folder,
        num_generations=group,
        per_device_train_batch_size=group,
        max_completion_length=CAP,
        use_cpu=loaded.device.type == "cpu",
        bf16=str(loaded.dtype).endswith("bfloat16"),
        gradient_checkpointing=False,
        use_transformers_continuous_batching=batching,
    )
    trainer = GRPOTrainer(
        PeftModel.from_pretrained(base, endpoint.adapter, autocast_adapter_dtype=False),
        reward_funcs=lambda completions, **_: [0.0] * len(completions),
        args=settings,
        train_dataset=Dataset.from_list([{"prompt": "x"}] * group),
        processing_class=AutoTokenizer.from_pretrained(endpoint.name, padding_side="left"),
    )

    def write(requests):
        prompts = [as_text(request, endpoint).messages for request in requests]
        return sum(map(len, trainer._generate(prompts)[1]))

    return write


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task")
    parser.add_argument("run")
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--group", type=int, default=8)
    parser.add_argument("--continuous-batching", action="store_true")
    given = parser.parse_args()
    task = ae.load_task(given.task)
    loaded = ae.load_actor(given.run, tools=task.tools)
    examples = random.Random(0).sample(task.train, 1 + given.prompts)
    first, *others = (
        each.request() for each in loaded.actor.agent.episodes(loaded.policy, examples)
    )
    batches = [first] * 2, [request for request in others for _ in range(given.group)]
    models = loaded.actor.context.models
    adapter = models.actor(loaded.policy[ADAPTER]).endpoint.adapter
    model = models.variant("actor", adapter=adapter, temperature=1.0, max_output_tokens=CAP)
    results = {"avatar-engine": timed(ours(model), *batches)}
    with tempfile.TemporaryDirectory() as folder:
        for name, batching in PEERS[: 1 + given.continuous_batching]:
            results[name] = timed(theirs(model.endpoint, given.group, batching, folder), *batches)
    for name, (seconds, tokens) in results.items():
        print(f"{name}: {seconds:.1f} s, {tokens:,} tokens, {tokens / seconds:.0f} a second")
    own, *peers = (seconds for seconds, _ in results.values())
    record("Sampling for RL", own, "s", "TRL's GRPOTrainer", min(peers))
