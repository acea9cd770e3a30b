"""PEFT adapters on disk, which are known by their content."""

import json
from pathlib import Path

from avatar_engine.core.data import digest
from avatar_engine.core.errors import InputError
from avatar_engine.models.chat import Lora
from avatar_engine.models.endpoint import Endpoint

PROBE = "A probe shows whether the weights took effect."
_VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


def found(endpoint: Endpoint) -> Lora | None:
    if not endpoint.adapter:
        return None
    if endpoint.kind == "dspy":
        raise InputError("adapter is for hf: and vllm: models, and for openai: on a vLLM server.")
    return Lora(endpoint.adapter, version(Path(endpoint.adapter)))


def version(folder: Path) -> str:
    if not (files := sorted(folder.glob("adapter_*"))):
        raise InputError(f"{folder} is not a folder with a PEFT adapter in it.")
    return digest(path.read_bytes() for path in files)[:12]


def rank(folder: str | Path) -> int:
    path = Path(folder, "adapter_config.json")
    try:
        return int(json.loads(path.read_bytes())["r"])
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{path} is missing, or does not give a LoRA rank.") from None


def vllm_options(needed: int) -> dict[str, int | bool]:
    """What vLLM must be started with to take adapters of this rank."""
    if needed > _VLLM_RANKS[-1]:
        raise InputError(f"vLLM takes a LoRA rank of up to {_VLLM_RANKS[-1]}, not {needed}.")
    return {"enable_lora": True, "max_lora_rank": min(r for r in _VLLM_RANKS if r >= needed)}


def no_effect(adapter: Lora, model: str) -> InputError:
    return InputError(
        f"the adapter {adapter.folder} has no effect: {model} gives the same probabilities with "
        "it as without. Its weights' names may match no module. Load it on the model that it was "
        "trained for."
    )
