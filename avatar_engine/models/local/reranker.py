"""A cross-encoder, which reads a query and a passage together. It is charged to the budget."""

import threading
from collections.abc import Sequence
from sys import getsizeof

from avatar_engine.core import tokens
from avatar_engine.core.data import digest
from avatar_engine.core.memo import MB, ByteCache
from avatar_engine.core.usage import Usage
from avatar_engine.models.budget import Budget
from avatar_engine.models.jsonl import ReplyCache
from avatar_engine.models.local import hf

_MAX_TOKENS = 320
_BATCH = 5


class Reranker:
    """A Hugging Face cross-encoder, whose scores are kept in memory and in the reply cache."""

    def __init__(self, name: str, budget: Budget, reply_cache: ReplyCache) -> None:
        self._tokenizer, self._model = hf.load(name, "SequenceClassification")
        self._name, self._budget, self._reply_cache = name, budget, reply_cache
        self._known = ByteCache[str, float](64 * MB, getsizeof)
        self._lock = threading.Lock()

    def __call__(self, query: str, passages: Sequence[str]) -> list[float]:
        """A logit for each passage. One shortlist is one call, and no pair is read twice."""
        keys = [digest([self._name, query, passage]) for passage in passages]
        by_key = dict(zip(keys, passages, strict=True))

        def logits(missing: list[str]) -> list[float]:
            found = {key: x for key in missing if (x := self._reply_cache.get(key)) is not None}
            if new := {key: by_key[key] for key in missing if key not in found}:
                found |= self._read(query, new)
            return [found[key] for key in missing]

        with self._lock:
            return self._known.many(keys, logits)

    def _read(self, query: str, passages: dict[str, str]) -> dict[str, float]:
        import torch

        order = sorted(passages, key=lambda key: len(passages[key]))
        most = sum(min(_MAX_TOKENS, tokens.at_most(query + p) + 3) for p in passages.values())
        with self._budget.call("reranker", Usage(1, most)) as ticket, torch.inference_mode():
            found, read = dict[str, float](), 0
            for batch in (order[n : n + _BATCH] for n in range(0, len(order), _BATCH)):
                inputs = self._tokenizer(
                    [query] * len(batch),
                    [passages[key][: 16 * _MAX_TOKENS] for key in batch],
                    padding=True,
                    truncation=True,
                    max_length=_MAX_TOKENS,
                    return_tensors="pt",
                )
                logits = self._model(**inputs.to(self._model.device)).logits[:, -1].tolist()
                for key, logit in zip(batch, logits, strict=True):
                    found[key] = round(logit, 3)
                    self._reply_cache.put(key, found[key])
                read += int(inputs["attention_mask"].sum())
            ticket.used = Usage(1, read)
        return found
