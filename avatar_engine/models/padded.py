"""Writing replies with transformers' own `generate`, for what the decoder cannot run."""

import time
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import torch

from avatar_engine.models import architectures
from avatar_engine.models.chat import ModelError
from avatar_engine.models.decoding import Chooser
from avatar_engine.models.local import Job, Written
from avatar_engine.models.template import following

_BATCH_TOKENS = {"cpu": 6_000, "mps": 12_000, "cuda": 64_000}
_PADDING_PER_OUTPUT = 8


@dataclass
class Padded:
    """`window` is None if the output does not take from it. `extra` goes to `generate`."""

    tokenizer: Any
    ends: Set[int]
    window: int | None
    extra: Mapping[str, Any]
    batch_tokens: int = 0

    def forget(self) -> None:
        """Nothing is kept between calls."""

    def __call__(self, model: Any, jobs: Sequence[Job], deadline: float) -> list[Written | None]:
        """Raises `torch.OutOfMemoryError` only if a job does not fit on its own."""
        device = model.device.type
        self.batch_tokens = self.batch_tokens or _BATCH_TOKENS.get(device, _BATCH_TOKENS["cpu"])
        order = sorted(range(len(jobs)), key=lambda n: (_kind(jobs[n]), len(jobs[n].prompt)))
        batches = self._batches([jobs[n] for n in order], model)
        done = [each for batch in batches for each in self._within_memory(model, batch, deadline)]
        placed = dict(zip(order, done, strict=True))
        return [placed[number] for number in range(len(jobs))]

    def _batches(self, jobs: list[Job], model: Any) -> Iterator[list[Job]]:
        """Rows are padded to one length, and all run as long as the one with the highest cap.

        On a CPU only writing gains from a batch, so much padding is not worth it for short replies.
        """
        on_cpu, may_pad = model.device.type == "cpu", architectures.can_be_padded(model.config)
        batch: list[Job] = []
        for job in jobs:
            size = len(job.prompt)
            end = size + max(other.cap for other in (job, *batch))
            padding = sum(size - len(other.prompt) for other in batch)
            if batch and (
                _kind(job) != _kind(batch[0])
                or (padding and not may_pad)
                or (on_cpu and padding > _PADDING_PER_OUTPUT * job.cap)
                or (len(batch) + 1) * size > self.batch_tokens
                or end > (self.window or end)
            ):
                yield batch
                batch = []
            batch.append(job)
        if batch:
            yield batch

    def _within_memory(self, model: Any, batch: list[Job], deadline: float) -> list[Written | None]:
        try:
            return self._decode(model, batch, deadline)
        except torch.OutOfMemoryError:
            if len(batch) == 1:
                raise
        half = len(batch) // 2
        self.batch_tokens = min(self.batch_tokens, half * len(batch[-1].prompt))
        parts = (batch[:half], batch[half:])
        return [each for part in parts for each in self._within_memory(model, part, deadline)]

    def _decode(self, model: Any, batch: list[Job], deadline: float) -> list[Written | None]:
        if (seconds := deadline - time.monotonic()) <= 0:
            return [None] * len(batch)
        separate = model.config.is_encoder_decoder
        inputs = self.tokenizer.pad(
            {"input_ids": [job.prompt for job in batch]},
            return_tensors="pt",
            padding_side="right" if separate else "left",
        )
        start = 1 if separate else inputs["input_ids"].shape[1]
        chooser = None if separate or self.extra else Chooser(batch, self.ends)
        options: dict[str, Any] = {"do_sample": False, "repetition_penalty": 1.0}
        if chooser:
            options |= {"logits_processor": [chooser], "num_beams": 1}
        elif temperature := batch[0].request.temperature:
            options |= {"do_sample": True, "temperature": temperature}
            options |= {"top_k": 0, "top_p": 1.0, "min_p": None}  # over generation_config.json
        if batch[0].options and not chooser:
            options["prefix_allowed_tokens_fn"] = lambda row, tokens: (
                following(batch[row].options, tokens[start:].tolist()) or sorted(self.ends)
            )
        try:
            output = model.generate(
                **inputs.to(model.device),
                **{**options, **self.extra},
                max_new_tokens=max(job.cap for job in batch),
                max_time=seconds,
                eos_token_id=sorted(self.ends),
                pad_token_id=self.tokenizer.pad_token_id,
            )
        except (ValueError, TypeError) as error:
            hint = f" Check its extra: {dict(self.extra)}." if self.extra else ""
            raise ModelError(f"transformers cannot generate: {error}{hint}") from None
        if chooser:
            return chooser.written()
        done: list[Written | None] = []
        for job, row in zip(batch, output[:, start:].tolist(), strict=True):
            end = next((n + 1 for n, t in enumerate(row[: job.cap]) if t in self.ends), None)
            whole = end or len(row) >= job.cap
            done.append(Written(row[: end or job.cap], cut=not end) if whole else None)
        return done


def _kind(job: Job) -> tuple[float, bool]:
    return job.request.temperature, bool(job.options)
