"""Fine-tuning a sentence encoder on an epoch's answers and wrong winners. It needs torch."""

import math
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic

from avatar_engine.core.errors import InputError
from avatar_engine.core.progress import progress
from avatar_engine.core.trajectory import Case
from avatar_engine.models.budget import Budget
from avatar_engine.retrieval.knowledge.nodes import Nodes
from avatar_engine.retrieval.signals import WHOLE

_PASSES, _BATCH, _LEARNING_RATE, _WARM_UP = 4, 32, 1e-4, 0.1
_FEWEST_STEPS = 60
_HARD_NEGATIVES, _MAX_TOKENS, _SCALE = 4, 192, 20.0


class _MeanPooled(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, name: str) -> None:
        super().__init__()
        try:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
            self.model = transformers.AutoModel.from_pretrained(name)
        except (OSError, ValueError) as error:
            raise InputError(
                f"cannot load {name} ({str(error).splitlines()[0]}). --finetune takes a Hugging "
                "Face encoder with PyTorch weights, such as sentence-transformers/all-MiniLM-L6-v2."
            ) from None

    def forward(self, input_ids: Any, attention_mask: Any) -> Any:
        states = self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        weights = attention_mask[:, :, None].to(states.dtype)
        return (states * weights).sum(1) / weights.sum(1)

    def tokens(self, texts: Sequence[str]) -> tuple[Any, Any]:
        cut = [each[: 32 * _MAX_TOKENS] for each in texts]
        options = {"padding": True, "truncation": True, "max_length": _MAX_TOKENS}
        batch = self.tokenizer(cut, return_tensors="pt", **options).to(self.model.device)
        return batch["input_ids"], batch["attention_mask"]

    def embed(self, texts: Sequence[str]) -> Any:
        return torch.nn.functional.normalize(self(*self.tokens(texts)))


def check_encoder(name: str) -> None:
    _MeanPooled(name)


def finetune(
    name: str,
    nodes: Nodes,
    cases: Sequence[Case],
    rng: np.random.Generator,
    budget: Budget,
    folder: Path,
) -> None:
    """Train with a contrastive loss, and write what `OnnxEmbedder` reads into `folder`.

    A query's rivals are one of the wrong nodes that the program put first, and those of its batch.
    """
    torch.manual_seed(int(rng.integers(2**31)))
    encoder = _MeanPooled(name).to("cuda" if torch.cuda.is_available() else "cpu").train()
    per_pass = math.ceil(len(cases) / _BATCH)
    passes = max(_PASSES, math.ceil(_FEWEST_STEPS / per_pass))
    steps = passes * per_pass
    optimizer = torch.optim.AdamW(encoder.parameters(), _LEARNING_RATE, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, int(_WARM_UP * steps), steps)
    batches = (
        b for _ in range(passes) for b in np.array_split(rng.permutation(len(cases)), per_pass)
    )
    with progress("Fine-tuning the encoder", steps) as advance:
        for batch in batches:
            budget.check_time()
            _loss(encoder, nodes, [cases[n] for n in batch], rng).backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            advance(1)
    _export(encoder.cpu().eval(), folder)


def _loss(
    encoder: _MeanPooled, nodes: Nodes, cases: Sequence[Case], rng: np.random.Generator
) -> Any:
    shown: list[str] = []
    for example, trajectory in cases:
        wrong = [node for node in trajectory.ids if node not in example.answer_ids][
            :_HARD_NEGATIVES
        ]
        shown += [each[rng.integers(len(each))] for each in (example.answer_ids, wrong) if each]
    shown, documents = list(dict.fromkeys(shown)), nodes.column(WHOLE)
    queries = encoder.embed([example.text for example, _ in cases])
    logits = _SCALE * queries @ encoder.embed([documents[nodes.position(n)] for n in shown]).T
    is_right = torch.tensor([[node in e.answer_ids for node in shown] for e, _ in cases])
    right = logits.masked_fill(~is_right.to(logits.device), -math.inf)
    return (logits.logsumexp(1) - right.logsumexp(1)).mean()


def _export(encoder: _MeanPooled, folder: Path) -> None:
    """With 8-bit weights, like the default model."""
    names = ["input_ids", "attention_mask"]
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            encoder,
            encoder.tokens(["a query", "a somewhat longer query"]),
            whole := f"{scratch}/model.onnx",
            input_names=names,
            dynamic_axes={name: {0: "texts", 1: "tokens"} for name in names},
            dynamo=False,
        )
        quantize_dynamic(whole, folder / "model.onnx", per_channel=True)
    encoder.tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
