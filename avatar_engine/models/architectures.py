"""Which architectures are known to give their own logits when sequences share a forward pass.

A probe cannot settle this, since chunks, sparse attention and scaled positions can begin after
thousands of tokens. So a model type is named here once a test has shown it on a tiny model whose
windows are tiny too (tests/test_architectures.py, with AVATAR_ARCHITECTURES=1). Every other type
runs as transformers runs one sequence.
"""

from typing import Any

TREE = frozenset(
    """
    apertus arcee cohere cohere2 deepseek_v2 deepseek_v3 ernie4_5 ernie4_5_moe exaone4 gemma gemma3
    gemma3_text gemma4 gemma4_text gemma4_unified gemma4_unified_text glm glm4 glm4_moe gpt2
    gpt_bigcode gpt_neox granite granitemoe llama ministral ministral3 mistral mistral3 mixtral
    olmo olmo2 olmo3 phi phi3 qwen2 qwen3 qwen3_moe seed_oss smollm3 starcoder2
    """.split()  # noqa: SIM905
)
"""Only causal attention, whole or over a sliding window, passes between their tokens."""
PADDED = TREE | frozenset(
    """
    falcon_h1 gemma2 gpt_oss granitemoehybrid lfm2 lfm2_moe nemotron_h olmoe phimoe qwen2_moe
    qwen3_5_moe_text qwen3_5_text qwen3_next
    """.split()  # noqa: SIM905
)
"""Padding changes nothing for them."""

_PLAIN_LAYERS = {"full_attention", "sliding_attention"}
_FIXED_ROPE = {"default", "linear", "llama3", "proportional", "yarn"}


def fits_tree(config: Any) -> bool:
    text = config.get_text_config()
    layers = set(getattr(text, "layer_types", None) or ())
    return (
        {config.model_type, text.model_type} <= TREE
        and layers <= _PLAIN_LAYERS
        and _has_fixed_rope(text)
    )


def can_be_padded(config: Any) -> bool:
    """An encoder's input is padded on the right, as in its training."""
    text = config.get_text_config()
    known = {config.model_type, text.model_type} <= PADDED
    return config.is_encoder_decoder or (known and _has_fixed_rope(text))


def _has_fixed_rope(text: Any) -> bool:
    """The other kinds, such as Phi's `longrope`, change with the longest sequence in the pass."""
    rope = getattr(text, "rope_parameters", None) or {}
    by_layer_type = [each for each in rope.values() if isinstance(each, dict)]
    return all(each.get("rope_type", "default") in _FIXED_ROPE for each in (rope, *by_layer_type))
