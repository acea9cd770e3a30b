"""Fine-tuning against TRL's SFTTrainer: the same rows, batches, model, first weights and precision.

python benchmarks/finetuning.py TASK [--student NAME] [--steps 20] [--batch 8]

The rows are what `avatar distill --export` gives for the task. TRL runs at its fastest here: with
no gradient checkpointing, and with logits only where there is loss.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch
from datasets import Dataset
from peft import PeftModel
from ratios import record
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer

import avatar_engine as ae
from avatar_engine.config import LoraShape, Train
from avatar_engine.runs.students import export_dataset
from avatar_engine.train import losses
from avatar_engine.train.chats import Chat
from avatar_engine.train.student import Spec, Student

RATE = 3e-4
WARM = 2  # steps that are not timed


def rows(task: str, student: str, count: int, folder: Path) -> list[list[dict[str, str]]]:
    whole = ae.load_task(task)
    few = ae.Task(
        kb=whole.kb, train=whole.train[:: len(whole.train) // (2 * count)], val=whole.val[:2]
    )
    settings = {"epochs": 0, "distill": {"passes": 0.001}, "rl": {"rounds": 0}, "progress": False}
    run = ae.evolve(
        few, student=f"hf:{student}", out=folder / "run", store=folder / "s.duckdb", **settings
    )
    export_dataset(run.path, folder / "data", few, None)
    lines = (folder / "data" / "chat.jsonl").read_text().splitlines()
    return [json.loads(line)["messages"] for line in lines[:count]]


def ours(student: Student, batches: list) -> tuple[list[float], list[float]]:
    optimizer = torch.optim.AdamW(student.weights, RATE, weight_decay=0, fused=True)
    found, times = [], []
    for batch in batches:
        items = [
            losses.Item(t) for row in batch for t in Chat(row, (), len(row)).turns(student.template)
        ]
        tokens = sum(len(item.turn.tokens) for item in items)
        found.append(student.backward(items, losses.Objective(tokens)))
        torch.nn.utils.clip_grad_norm_(student.weights, 1.0, foreach=True)
        optimizer.step()
        times.append(time.perf_counter())
    return found, times


def theirs(student: Student, first: Path, batches: list) -> tuple[list[float], list[float]]:
    def masked(row: list) -> dict[str, list[int]]:
        turns = Chat(row, (), len(row)).turns(student.template)
        ids = [*turns[-1].prompt, *turns[-1].tokens]
        own = {len(turn.prompt) + n for turn in turns for n in range(len(turn.tokens))}
        return {"input_ids": ids, "labels": [t if n in own else -100 for n, t in enumerate(ids)]}

    class Clock(TrainerCallback):
        def on_step_end(self, *args: object, **named: object) -> None:
            times.append(time.perf_counter())

    times: list[float] = []
    name, dtype = student.spec.name, student.model.dtype
    base = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    trainer = SFTTrainer(
        PeftModel.from_pretrained(base, first, is_trainable=True),
        SFTConfig(
            output_dir=str(first.parent / "trl"),
            per_device_train_batch_size=len(batches[0]),
            max_steps=len(batches),
            train_sampling_strategy="sequential",
            learning_rate=RATE,
            lr_scheduler_type="constant",
            bf16=dtype == torch.bfloat16,
            use_cpu=student.device.type == "cpu",
            gradient_checkpointing=False,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        ),
        train_dataset=Dataset.from_list([masked(row) for batch in batches for row in batch]),
        processing_class=AutoTokenizer.from_pretrained(name),
        callbacks=[Clock()],
    )
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry], times


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task")
    parser.add_argument("--student", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=8)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        data = rows(given.task, given.student, given.steps * given.batch, Path(scratch))
        batches = [data[n : n + given.batch] for n in range(0, len(data), given.batch)]
        student = Student(Spec(given.student, None, None, LoraShape(), Train(), 0), None)
        first = student.save(Path(scratch))
        results = {"avatar": ours(student, batches), "trl": theirs(student, first, batches)}
    seconds = {name: times[-1] - times[WARM - 1] for name, (_, times) in results.items()}
    for name, (found, _) in results.items():
        speed = (len(batches) - WARM) * given.batch / seconds[name]
        print(f"{name}: {speed:.2f} rows/s, loss {found[0]:.4f} → {found[-1]:.4f}")
    gap = max(abs(a - b) for a, b in zip(results["avatar"][0], results["trl"][0], strict=True))
    print(f"{seconds['trl'] / seconds['avatar']:.2f} times as fast in {student.model.dtype}")
    record("Fine-tuning", seconds["avatar"], "s", "TRL's SFTTrainer", seconds["trl"])
    print(f"the largest difference in loss at any step: {gap:.4f}")
