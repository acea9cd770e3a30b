"""Loading a Hugging Face model once, for all who use it in this process."""

import copy
from typing import Any
from weakref import WeakValueDictionary

from avatar_engine.core.errors import InputError, missing_extra
from avatar_engine.core.tokens import shorten

_loaded: WeakValueDictionary[tuple[str, ...], Any] = WeakValueDictionary()


def load(
    name: str, kind: str, device: str | None = None, dtype: str | None = None
) -> tuple[Any, Any]:
    """A tokenizer and a model. `kind` ends the name of an auto class, such as "CausalLM".

    The model may be shared: change only a `twin` of it.
    """
    try:
        import torch
        import transformers
    except ImportError as error:
        raise missing_extra(f"the model {name}", "local", error) from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if device is None:
        mps = torch.backends.mps.is_available()
        device = "cuda" if torch.cuda.is_available() else "mps" if mps else "cpu"
    if device.startswith("cuda"):  # cuDNN plans anew for each shape, and these change all the time
        torch.backends.cuda.enable_cudnn_sdp(False)
    dtype = dtype or ("bfloat16" if _has_bfloat16(device) else "float32")
    try:
        if (model := _loaded.get(key := (name, kind, device, dtype))) is None:
            model = auto_class(name, kind).from_pretrained(name, dtype=dtype)
            model = _loaded[key] = model.to(device).eval().requires_grad_(False)
        return transformers.AutoTokenizer.from_pretrained(name), model
    except (OSError, ValueError, RuntimeError, AssertionError, ImportError) as error:
        raise InputError(
            f"cannot load the model {name} on {device}: {shorten(str(error), 300)}\n"
            "Give a Hugging Face model's name, or a folder that holds one."
        ) from None


def auto_class(name: str, kind: str) -> Any:
    """A model that writes text may have an encoder, or be inside one that also reads images."""
    import transformers

    if kind == "CausalLM":
        config = transformers.AutoConfig.from_pretrained(name)
        causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if config.is_encoder_decoder:
            kind = "Seq2SeqLM"
        elif not causal and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            kind = "ImageTextToText"
    return getattr(transformers, f"AutoModelFor{kind}")


def _has_bfloat16(device: str) -> bool:
    """In hardware, that is. Emulated, it is slower than float32."""
    import torch

    if device == "cpu":
        features: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
        return bool(features.get("avx512_bf16") or features.get("amx_bf16"))
    cuda = device.startswith("cuda") and torch.cuda.is_available()
    return cuda and torch.cuda.is_bf16_supported(including_emulation=False)


def twin(model: Any) -> Any:
    """Modules of its own, to adapt or configure, over the same weights."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
