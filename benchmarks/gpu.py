"""A student on a GPU: whether its gradients are right, what memory it takes, and how it samples.

python benchmarks/gpu.py MODEL [--length 4096] [--rollouts 256]

The tokens are random, so the weights may be too: nothing here depends on what the model knows.
"""

import argparse
import random
import tempfile
from contextlib import closing
from pathlib import Path

import torch
from peft import PeftModel
from ratios import record, seconds
from transformers import AutoModelForCausalLM

from avatar_engine.config import LoraShape, Settings, Train
from avatar_engine.core import workers
from avatar_engine.models.chat import Request, Sampled
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.train import losses
from avatar_engine.train.student import Spec, Student

GB = 1e9
GROUP, REPLY = 16, 64


def turns(count, length):
    """They share half of their prompts, and an eighth of each is the reply."""
    rng = random.Random(0)
    shared, reply = rng.choices(range(300, 5000), k=length // 2), length // 8
    own = (rng.choices(range(300, 5000), k=length - len(shared)) for _ in range(count))
    return [Sampled(shared + tokens[:-reply], tokens[-reply:]) for tokens in own]


def gradient(student, rows):
    tokens = sum(len(row.tokens) for row in rows)
    student.backward([*map(losses.Item, rows)], losses.Objective(tokens))
    return torch.cat([weight.grad.flatten() for weight in student.weights])


def plain(name, adapter, dtype):
    base = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, device_map="cuda")
    return PeftModel.from_pretrained(base, adapter, is_trainable=True).eval()


def plain_gradient(model, rows):
    for row in rows:
        ids = torch.tensor([[*row.prompt, *row.tokens]], device="cuda")
        labels = ids.masked_fill(torch.arange(ids.shape[1]).cuda() < len(row.prompt), -100)
        (model(ids, labels=labels).loss / len(rows)).backward()
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad])


def error(found, wanted):
    return f"{float((found - wanted).norm() / wanted.norm()):.2g}"


def agreement(student, adapter):
    rows, name = turns(4, 256), student.spec.name
    exact = plain_gradient(plain(name, adapter, torch.float32), rows)
    usual = plain_gradient(plain(name, adapter, student.model.dtype), rows)
    print(f"Error of the gradient against float32: {error(gradient(student, rows), exact)}")
    print(f"That of transformers and PEFT in {student.model.dtype}: {error(usual, exact)}")


def memory(student, length):
    """A step; then the same with too little room, which the student must find its way out of."""
    rows = turns(8, length)
    gradient(student, rows[:1])
    torch.cuda.reset_peak_memory_stats()
    weights, wanted = torch.cuda.memory_allocated(), gradient(student, rows)
    step = torch.cuda.max_memory_allocated() - weights
    print(f"Weights {weights / GB:.1f} GB, and a step {step / GB:.1f} GB more")
    print(f"{length * len(rows) / seconds(gradient, student, rows):,.0f} tokens a second")
    torch.cuda.empty_cache()
    whole = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((weights + 0.9 * step) / whole)
    print(
        f"With a tenth less room the gradient differs by {error(gradient(student, rows), wanted)}"
    )
    torch.cuda.set_per_process_memory_fraction(1.0)


def sampling(student, adapter, count):
    """As in RL: groups of replies to one prompt, under an adapter."""
    role = {"temperature": 1, "max_output_tokens": REPLY, "adapter": str(adapter)}
    settings = Settings(model=f"hf:{student.spec.name}", roles={"actor": role})
    texts = [f"{'Be brief. ' * 100} {f'Case {n // GROUP}. ' * 20}" for n in range(2 * count)]
    requests = [Request.of(text, sample=n) for n, text in enumerate(texts)]
    with closing(ModelRegistry(settings.endpoints(None))) as models:
        replies = list(workers.each(models["actor"], requests[:count], count))
        ours = seconds(lambda: list(workers.each(models["actor"], requests[count:], count)))
    sampled = [reply.sampled for reply in replies[:GROUP]]
    pairs = zip(sampled, student.logprobs(sampled, 1), strict=True)
    gaps = [torch.tensor(a.logprobs) - torch.tensor(b.logprobs) for a, b in pairs]
    print(f"Sampled logprobs differ from the trainer's by {torch.cat(gaps).abs().mean():.2g}")

    model = plain(student.spec.name, adapter, student.model.dtype)
    width = min(len(reply.sampled.prompt) for reply in replies)
    ids = torch.tensor([reply.sampled.prompt[-width:] for reply in replies], device="cuda")
    options = {"do_sample": True, "top_k": 0, "top_p": 1.0, "max_new_tokens": REPLY}
    with torch.autocast("cuda", student.model.dtype):
        theirs = min(seconds(lambda: model.generate(ids, **options).cpu()) for _ in range(2))
    record(f"Sampling {count} replies", ours, "s", "transformers' generate", theirs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--length", type=int, default=4096, help="tokens of a trajectory")
    parser.add_argument("--rollouts", type=int, default=256)
    given = parser.parse_args()
    student = Student(Spec(given.model, None, None, LoraShape(), Train(), 0), None)
    torch.manual_seed(0)
    for weight in student.weights:
        weight.data.normal_(std=0.005)
    print(torch.cuda.get_device_name(), given.model)
    with tempfile.TemporaryDirectory() as scratch:
        adapter = student.save(Path(scratch))
        agreement(student, adapter)
        sampling(student, adapter, given.rollouts)
    memory(student, given.length)


if __name__ == "__main__":
    main()
