"""The two ways in which an `hf:` model writes many replies at once.

`TreeDecoder` works over a cache of prefixes, which lasts from one turn to the next. `PaddedDecoder`
calls transformers' own `generate`, for the models and settings that the first cannot run.
"""

import time
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from avatar_engine.models.chat import ModelError
from avatar_engine.models.local import tree
from avatar_engine.models.local.backend import (
    ENTROPY_PLACES,
    ENTROPY_TOKENS,
    Generation,
    Job,
    entropy,
)
from avatar_engine.models.local.drafts import Drafter, OwnText
from avatar_engine.models.local.template import following

_CPU_CACHE_BYTES = 1.5e9
_STEP_TOKENS = {"cpu": 1024, "cuda": 8192}
_DRAFTING_TOKENS = 48  # in a larger step, wrong guesses cost more than they save
_LONGEST_DRAFT = 15
_NEGLIGIBLE = -15.0
_ADMITTING = 0.7  # the rest of the cache is left for what the admitted ones write
_BATCH_TOKENS = {"cpu": 6_000, "mps": 12_000, "cuda": 64_000}
_PADDING_PER_OUTPUT = 8


class _Logits:
    """Those at one place. Replies that are alike so far share what is worked out from them."""

    def __init__(self, scores: Any, vocabulary: int | None = None) -> None:
        self.scores, self.vocabulary = scores, vocabulary or len(scores)
        self._distributions: dict[float, tuple[Any, Any]] = {}
        self._entropies: dict[float, float] = {}

    def distribution(self, temperature: float) -> tuple[Any, Any]:
        """The logprobs, and the running sum of the probabilities."""
        if temperature not in self._distributions:
            logprobs = (self.scores.float() / temperature).log_softmax(-1)
            self._distributions[temperature] = logprobs, logprobs.exp().cumsum(-1)
        return self._distributions[temperature]

    def entropy(self, temperature: float) -> float:
        if temperature not in self._entropies:
            logprobs, _ = self.distribution(temperature)
            some = logprobs[logprobs > _NEGLIGIBLE]  # much quicker to sort
            likeliest = some.topk(min(ENTROPY_TOKENS, len(some))).values.tolist()
            self._entropies[temperature] = entropy(likeliest, self.vocabulary)
        return self._entropies[temperature]


class _Reply:
    """A reply under way. Tokens that the options force are taken without asking the model."""

    def __init__(self, job: Job, ends: Set[int]) -> None:
        self.job, self.slots, self._ends = job, list[int](), ends
        self.tokens, self.logprobs, self.entropy = list[int](), list[float](), 0.0
        self.confidence: float | None = None
        self.own_text, self.reach = OwnText(), 2
        seed = job.request.sample
        self.rng = np.random.default_rng(None if seed is None else [seed, *job.prompt[-64:]])
        self._take_forced()

    @property
    def ended(self) -> bool:
        return bool(self.tokens) and self.tokens[-1] in self._ends

    @property
    def done(self) -> bool:
        return self.ended or len(self.tokens) >= self.job.cap

    @property
    def unread(self) -> list[int]:
        return [*self.job.prompt, *self.tokens][len(self.slots) :]

    def choose(self, given: "_Logits") -> None:
        logprob = 0.0
        if self.allowed:
            given = _Logits(self._weighed(given.scores[self.allowed]), given.vocabulary)
        if temperature := self.job.request.temperature:
            logprobs, total = given.distribution(temperature)
            pick = int(torch.searchsorted(total, total[-1] * (1 - self.rng.random())))
            logprob = float(logprobs[pick])
            if len(self.tokens) < ENTROPY_PLACES:
                self.entropy += given.entropy(temperature)
        else:
            pick = int(given.scores.argmax())
        self.tokens.append(self.allowed[pick] if self.allowed else pick)
        self.logprobs.append(logprob)
        self._take_forced()

    def written(self) -> Generation:
        if not self.job.request.temperature:
            return Generation(self.tokens, not self.ended, confidence=self.confidence)
        return Generation(self.tokens, not self.ended, self.logprobs, self.entropy, self.confidence)

    def _weighed(self, scores: Any) -> Any:
        """The scores of the allowed tokens, changed only where the openers part ways."""
        if not self.job.openers or self.confidence is not None:
            return scores
        first = self.allowed.index(self.job.openers[0][len(self.tokens)])
        self.confidence, request = float(scores.float().softmax(-1)[first]), self.job.request
        if not request.temperature:
            is_sure = self.confidence >= request.sure and request.sure < 1
            scores[first] = torch.inf if is_sure else -torch.inf
        return scores

    def _take_forced(self) -> None:
        options = self.job.options or self.job.openers
        while len(allowed := following(options, self.tokens)) == 1:
            self.tokens.append(allowed[0])
            self.logprobs.append(0.0)
        self.allowed = allowed


class ChoiceProcessor:
    """A logits processor that makes a greedy `generate` write what a `TreeDecoder` would."""

    def __init__(self, jobs: Sequence[Job], ends: Set[int]) -> None:
        self._replies, self._end, self._step = [_Reply(job, ends) for job in jobs], min(ends), 0

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        picks = []
        for reply, logits in zip(self._replies, scores.cpu(), strict=True):
            if len(reply.tokens) == self._step and not reply.done:
                reply.choose(_Logits(logits))
            picks.append(reply.tokens[self._step] if self._step < len(reply.tokens) else self._end)
        self._step += 1
        only = torch.full_like(scores, -torch.inf)
        only[range(len(picks)), picks] = 0
        return only

    def written(self) -> list[Generation | None]:
        return [reply.written() if reply.done else None for reply in self._replies]


class TreeDecoder:
    """Decodes with tree attention, over cached keys and values.

    When the cache is full it is emptied, and replies under way read their prompts again.
    """

    def __init__(self, model: Any, ends: Set[int]) -> None:
        self._ends, self._size = ends, _cache_tokens(model)
        self._step_tokens = _STEP_TOKENS.get(model.device.type, _STEP_TOKENS["cpu"])
        self._tree, self._cache = tree.Tree(), tree.Cache(self._size)
        self._drafter = Drafter()

    def forget(self) -> None:
        self._tree = tree.Tree()

    def __call__(self, model: Any, jobs: Sequence[Job], deadline: float) -> list[Generation | None]:
        """Raises `torch.OutOfMemoryError` only if a job does not fit on its own."""
        replies = [_Reply(job, self._ends) for job in jobs]
        least = 2 * max(len(job.prompt) + job.cap for job in jobs)
        live = sorted(replies, key=lambda reply: reply.job.prompt)
        while (live := [r for r in live if not r.done]) and time.monotonic() < deadline:
            if self._cache.size < least or self._cache.size > max(least, self._size):
                self._cache = tree.Cache(max(least, self._size))
                self._restart(live)
            try:
                self._step(model, live)
            except BaseException as error:
                self._restart(live)  # slots were given out for keys that were never written
                if not isinstance(error, torch.OutOfMemoryError) or self._step_tokens == 1:
                    raise
                self._step_tokens, self._size = max(1, self._step_tokens // 4), self._size // 2
        for reply in replies:
            self._drafter.remember(reply.job.prompt, reply.tokens)
        return [reply.written() if reply.done else None for reply in replies]

    def _restart(self, live: Sequence[_Reply]) -> None:
        self.forget()
        for reply in live:
            reply.slots = []

    def _step(self, model: Any, live: Sequence[_Reply]) -> None:
        """Each reply's unread tokens, and a draft of its next ones if the step has room for that.

        A slot from an earlier step is computed again if its logits are wanted, as none are kept.
        """
        rows, moved, computed = [], [], set[int]()
        distinct = {(*reply.slots[-1:], -1, *reply.unread) for reply in live}
        spare = _DRAFTING_TOKENS - sum(len(each) - 2 for each in distinct)
        length = min(spare // len(distinct), _LONGEST_DRAFT)
        for reply in live:
            free_slots = self._cache.size * (1 if reply.slots else _ADMITTING) - len(self._tree)
            if len(unread := reply.unread) > free_slots:
                continue
            draft = self._draft(reply, min(length, int(free_slots) - len(unread)))
            row = self._tree.add([*unread, *draft], reply.slots)
            wanted = row.slots[-1 - len(draft) :]
            lacking = (len(wanted) - n for n, slot in enumerate(wanted) if slot not in computed)
            rows.append(row := row._replace(new=max(row.new, next(lacking, 0))))
            computed.update(row.slots[len(row.slots) - row.new :])
            reply.slots = list(row.slots[: len(row.slots) - len(draft)])
            moved.append((reply, draft, wanted))
            if len(computed) >= self._step_tokens:
                break
        if not moved:
            return self._restart(live)
        places = [*dict.fromkeys(slot for _, _, wanted in moved for slot in wanted)]
        found = tree.logits(model, self._tree, rows, places, self._cache).cpu()
        logits = dict(zip(places, map(_Logits, found), strict=True))
        for reply, draft, wanted in moved:
            reply.choose(logits[wanted[0]])
            for guess, slot in zip(draft, wanted[1:], strict=True):
                if reply.done or reply.tokens[-1] != guess:
                    break
                reply.slots.append(slot)
                reply.choose(logits[slot])
            if draft:
                reply.reach = 2 * len(draft) + 1 if reply.slots[-1] == wanted[-1] else 2

    def _draft(self, reply: _Reply, length: int) -> list[int]:
        if length < 1 or reply.allowed or reply.job.options:
            return []
        length = min(length, reply.reach, reply.job.cap - len(reply.tokens) - 1)
        return self._drafter.guess(reply.own_text, [*reply.job.prompt, *reply.tokens], length)


def _cache_tokens(model: Any) -> int:
    max_bytes = _CPU_CACHE_BYTES
    if model.device.type == "cuda":
        max_bytes = torch.cuda.mem_get_info(model.device)[0] / 4
    return int(max_bytes / tree.slot_bytes(model))


@dataclass
class PaddedDecoder:
    """Decodes padded batches with `generate`, which is given `extra`.

    `window` is None if the output does not take from it.
    """

    tokenizer: Any
    ends: Set[int]
    window: int | None
    extra: Mapping[str, Any]
    batch_tokens: int = 0

    def forget(self) -> None:
        """Nothing is kept between calls."""

    def __call__(self, model: Any, jobs: Sequence[Job], deadline: float) -> list[Generation | None]:
        """Raises `torch.OutOfMemoryError` only if a job does not fit on its own."""
        device = model.device.type
        self.batch_tokens = self.batch_tokens or _BATCH_TOKENS.get(device, _BATCH_TOKENS["cpu"])
        order = sorted(range(len(jobs)), key=lambda n: (_kind(jobs[n]), len(jobs[n].prompt)))
        batches = self._batches([jobs[n] for n in order], model)
        generations = [
            each for batch in batches for each in self._within_memory(model, batch, deadline)
        ]
        placed = dict(zip(order, generations, strict=True))
        return [placed[number] for number in range(len(jobs))]

    def _batches(self, jobs: list[Job], model: Any) -> Iterator[list[Job]]:
        """Rows are padded to one length, and all run as long as the one with the highest cap.

        On a CPU only writing gains from a batch, so much padding is not worth it for short replies.
        """
        on_cpu, may_pad = model.device.type == "cpu", tree.can_be_padded(model.config)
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

    def _within_memory(
        self, model: Any, batch: list[Job], deadline: float
    ) -> list[Generation | None]:
        try:
            return self._decode(model, batch, deadline)
        except torch.OutOfMemoryError:
            if len(batch) == 1:
                raise
        half = len(batch) // 2
        self.batch_tokens = min(self.batch_tokens, half * len(batch[-1].prompt))
        parts = (batch[:half], batch[half:])
        return [each for part in parts for each in self._within_memory(model, part, deadline)]

    def _decode(self, model: Any, batch: list[Job], deadline: float) -> list[Generation | None]:
        if (seconds := deadline - time.monotonic()) <= 0:
            return [None] * len(batch)
        separate = model.config.is_encoder_decoder
        inputs = self.tokenizer.pad(
            {"input_ids": [job.prompt for job in batch]},
            return_tensors="pt",
            padding_side="right" if separate else "left",
        )
        start = 1 if separate else inputs["input_ids"].shape[1]
        processor = None if separate or self.extra else ChoiceProcessor(batch, self.ends)
        options: dict[str, Any] = {"do_sample": False, "repetition_penalty": 1.0}
        if processor:
            options |= {"logits_processor": [processor], "num_beams": 1}
        elif temperature := batch[0].request.temperature:
            options |= {"do_sample": True, "temperature": temperature}
            options |= {"top_k": 0, "top_p": 1.0, "min_p": None}  # over generation_config.json
        if batch[0].options and not processor:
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
        if processor:
            return processor.written()
        generations: list[Generation | None] = []
        for job, row in zip(batch, output[:, start:].tolist(), strict=True):
            end = next((n + 1 for n, t in enumerate(row[: job.cap]) if t in self.ends), None)
            finished = end or len(row) >= job.cap
            generations.append(Generation(row[: end or job.cap], cut=not end) if finished else None)
        return generations


def _kind(job: Job) -> tuple[float, bool]:
    return job.request.temperature, bool(job.options)
