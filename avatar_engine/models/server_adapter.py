"""Loading an adapter on a vLLM server, and proving that it took effect."""

from pathlib import Path

from avatar_engine.core.errors import AvatarError
from avatar_engine.models import adapters
from avatar_engine.models.chat import Lora, ModelError, TransientError
from avatar_engine.models.endpoint import Endpoint
from avatar_engine.models.http import Connections

_LEAST_EFFECT = 1e-4
_OVER_NOISE = 3


def name(adapter: Lora) -> str:
    """By its content: under a reused name, the server's prefix cache would hold old results."""
    return f"avatar-{adapter.version}"


def load(server: Connections, endpoint: Endpoint, adapter: Lora) -> None:
    path = endpoint.adapter_path or str(Path(adapter.folder).resolve())
    try:
        body = {"lora_name": name(adapter), "lora_path": path}
        server.post_for_text("/load_lora_adapter", body, endpoint.timeout)
    except AvatarError as error:
        if isinstance(error, TransientError) and "cannot reach" in str(error):
            raise
        if "already" not in str(error):
            rank = adapters.vllm_options(adapters.rank(adapter.folder))["max_lora_rank"]
            raise ModelError(
                f"the adapter could not be loaded: {str(error).partition('. Check the')[0]}. Start "
                f"vLLM with VLLM_ALLOW_RUNTIME_LORA_UPDATING=True, --enable-lora and "
                f"--max-lora-rank {rank}. If it cannot read {path}, copy that folder to it and "
                "give the place as adapter_path under [roles.actor]."
            ) from None
    models = (endpoint.name, endpoint.name, name(adapter))
    base, again, adapted = (_probe(server, model, endpoint.timeout) for model in models)
    # A server's results vary a little with its batches and its cache.
    if _gap(adapted, again) <= max(_LEAST_EFFECT, _OVER_NOISE * _gap(base, again)):
        raise adapters.no_effect(adapter, server.name)


def _probe(server: Connections, model: str, seconds: float) -> list[float]:
    body = {"model": model, "messages": [{"role": "user", "content": adapters.PROBE}]}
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
