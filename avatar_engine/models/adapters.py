"""PEFT adapters, which are known by their content: on disk, and on a vLLM server."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from avatar_engine.core.data import digest
from avatar_engine.core.errors import AvatarError, InputError
from avatar_engine.models.chat import Lora, ModelError, TransientError
from avatar_engine.models.endpoint import Endpoint

if TYPE_CHECKING:
    from avatar_engine.models.client import Client

PROBE = "A probe shows whether the weights took effect."
_VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_LEAST_EFFECT = 1e-4
_OVER_NOISE = 3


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


def served_name(adapter: Lora) -> str:
    """By its content: under a reused name, the server's prefix cache would hold old results."""
    return f"avatar-{adapter.version}"


def load_on_server(server: "Client", endpoint: Endpoint, adapter: Lora) -> None:
    """Load the adapter on a vLLM server, and prove by its logprobs that it took effect."""
    path = endpoint.adapter_path or str(Path(adapter.folder).resolve())
    try:
        body = {"lora_name": served_name(adapter), "lora_path": path}
        server.post_for_text("/load_lora_adapter", body, endpoint.timeout)
    except AvatarError as error:
        if isinstance(error, TransientError) and "cannot reach" in str(error):
            raise
        if "already" not in str(error):
            max_rank = vllm_options(rank(adapter.folder))["max_lora_rank"]
            raise ModelError(
                f"the adapter could not be loaded: {str(error).partition('. Check the')[0]}. Start "
                f"vLLM with VLLM_ALLOW_RUNTIME_LORA_UPDATING=True, --enable-lora and "
                f"--max-lora-rank {max_rank}. If it cannot read {path}, copy that folder to it and "
                "give the place as adapter_path under [roles.actor]."
            ) from None
    models = (endpoint.name, endpoint.name, served_name(adapter))
    base, again, adapted = (_probe(server, model, endpoint.timeout) for model in models)
    # A server's results vary a little with its batches and its cache.
    if _gap(adapted, again) <= max(_LEAST_EFFECT, _OVER_NOISE * _gap(base, again)):
        raise no_effect(adapter, server.name)


def _probe(server: "Client", model: str, seconds: float) -> list[float]:
    body = {"model": model, "messages": [{"role": "user", "content": PROBE}]}
    options = {"max_tokens": 1, "temperature": 0, "logprobs": True, "top_logprobs": 5}
    content = server.post("/chat/completions", body | options, seconds)
    try:
        first, *others = content["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
        return sorted((float(token["logprob"]) for token in (first, *others)), reverse=True)
    except (LookupError, TypeError, ValueError):
        raise ModelError(
            f"{server.name} gives no logprobs, so the adapter cannot be shown to work. Serve the "
            "merged model instead."
        ) from None


def _gap(first: list[float], second: list[float]) -> float:
    return max(abs(a - b) for a, b in zip(first, second, strict=False))
