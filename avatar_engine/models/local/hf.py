"""`hf:` models: transformers in this process, batched, on CUDA, MPS or the CPU.

A model's weights are loaded once, for all who use them here, the trainer and the reranker included.
"""

import copy
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from avatar_engine.core.errors import InputError, missing_extra
from avatar_engine.core.tokens import shorten
from avatar_engine.models import adapters
from avatar_engine.models.chat import Lora, ModelError
from avatar_engine.models.endpoint import Endpoint
from avatar_engine.models.local.backend import Generation, Job, LocalBackend
from avatar_engine.models.local.openmp import release_threads
from avatar_engine.models.local.template import Template

_loaded: WeakValueDictionary[tuple[str, ...], Any] = WeakValueDictionary()


class Transformers(LocalBackend):
    """A transformers model, on whose weights adapters take turns. `extra` goes to `generate`."""

    def __init__(self, endpoint: Endpoint) -> None:
        tokenizer, base = load(endpoint.name, "CausalLM", endpoint.device, endpoint.dtype)
        from avatar_engine.models.local import decoding, linear, tree

        if unknown := not_for_generate(endpoint):
            raise InputError(
                f"{endpoint.model} has {unknown[0]} in its extra, which is no argument of "
                "transformers' generate. Remove it; or if it is vLLM's, use a vllm: model."
            )
        extra = endpoint.engine_arguments()
        template = Template(tokenizer, endpoint.template_variables())
        separate = base.config.is_encoder_decoder
        longest = getattr(base.config.get_text_config(), "max_position_embeddings", None)
        super().__init__(str(endpoint.model), template, endpoint.window or longest, separate)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        given = base.generation_config.eos_token_id
        ends = {self.template.end, tokenizer.eos_token_id}
        ends = (ends | set(given if isinstance(given, list) else [given])) - {None}
        self._base, self._plain = base, twin(base)
        self._decoder: decoding.TreeDecoder | decoding.PaddedDecoder
        if not (separate or extra) and tree.enable(self._plain):
            linear.pack(self._plain)
            self._decoder = decoding.TreeDecoder(self._plain, ends)
        else:
            window = None if separate else self.window
            self._decoder = decoding.PaddedDecoder(tokenizer, ends, window, extra)
        self._used: Lora | None = None
        self._loaded: tuple[Lora, bytes, Any] | None = None
        release_threads()

    def write(
        self, jobs: Sequence[Job], adapter: Lora | None, deadline: float
    ) -> Sequence[Generation | None]:
        import torch

        if adapter != self._used:
            self._decoder.forget()
            self._used = adapter
        model = self._adapted(adapter) if adapter else self._plain
        try:
            with torch.inference_mode(), precision(model):
                return self._decoder(model, jobs, deadline)
        except torch.OutOfMemoryError:
            raise ModelError(
                f"{self.name} ran out of memory on a prompt of up to "
                f"{max(len(job.prompt) for job in jobs):,} tokens. Use a smaller model, or lower "
                "its window."
            ) from None
        finally:
            release_threads()

    def _adapted(self, adapter: Lora) -> Any:
        """An adapter of the same shape as the last one, as in RL, only swaps the weights."""
        from avatar_engine.models.local import linear

        if self._loaded and self._loaded[0] == adapter:
            return self._loaded[2]
        last, self._loaded = self._loaded, None
        with loading(adapter.folder) as peft:
            shape = Path(adapter.folder, "adapter_config.json").read_bytes()
            if last and last[1] == shape:
                model = last[2]
                for name, weight in model.named_parameters():
                    if "lora_B" in name:
                        weight.data.zero_()
                peft.set_peft_model_state_dict(model, peft.load_peft_weights(adapter.folder, "cpu"))
                _fill_by_name(model, adapter.folder)
            else:
                model = with_adapter(twin(self._plain), adapter.folder)
        linear.inline_adapter(model.requires_grad_(False))
        if self._probe(model.eval()).equal(self._probe(self._plain)):
            raise adapters.no_effect(adapter, self.name)
        self._loaded = adapter, shape, model
        return model

    def _probe(self, model: Any) -> Any:
        import torch

        from avatar_engine.models.local import tree

        tokens = self.template.reply(adapters.PROBE)
        with torch.inference_mode():
            if self.separate:
                ids = torch.tensor([tokens], device=model.device)
                return model(input_ids=ids, decoder_input_ids=ids).logits
            row = (prefixes := tree.Tree()).add(tokens)
            return tree.logits(model, prefixes, [row], row.slots)


def not_for_generate(endpoint: Endpoint) -> list[str]:
    """The names of the endpoint's arguments that transformers' `generate` does not take."""
    if not (given := endpoint.engine_arguments()):
        return []
    from transformers import GenerationConfig

    return sorted(given.keys() - GenerationConfig().to_dict().keys())


def with_adapter(model: Any, folder: str | Path, trainable: bool = False) -> Any:
    """The model under the PEFT adapter in a folder."""
    with loading(folder) as peft:
        adapted = peft.PeftModel.from_pretrained(
            model, folder, is_trainable=trainable, torch_device="cpu"
        )
        _fill_by_name(adapted, folder)
    return adapted


def _fill_by_name(model: Any, folder: str | Path) -> None:
    """peft renames weights as if from an older transformers, which loses some, such as Laguna's."""
    import peft

    own = dict(model.named_parameters())
    for name, saved in peft.load_peft_weights(str(folder), "cpu").items():
        weight = own.get(f"{name.removesuffix('.weight')}.default.weight")
        if weight is not None and weight.shape == saved.shape:
            weight.data.copy_(saved)


@contextmanager
def loading(folder: str | Path) -> Iterator[Any]:
    """Yields the peft package, and turns its complaints about the adapter into one clear error."""
    try:
        import peft
    except ImportError as error:
        raise missing_extra("an adapter", "train", error) from None
    from safetensors import SafetensorError

    try:
        with warnings.catch_warnings(action="ignore"):
            yield peft
    except (OSError, ValueError, RuntimeError, KeyError, SafetensorError) as error:
        raise InputError(f"cannot load the adapter {folder}: {shorten(str(error), 300)}") from None


@contextmanager
def precision(model: Any, autocast: bool = True) -> Iterator[None]:
    """An adapter is kept in float32, and multiplied in the precision of the model under it."""
    import torch

    with ExitStack() as stack:
        if hasattr(model, "peft_config") and model.dtype != torch.float32:
            from peft.helpers import disable_input_dtype_casting

            stack.enter_context(torch.autocast(model.device.type, model.dtype, autocast))
            stack.enter_context(disable_input_dtype_casting(model))
        yield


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
    except (OSError, ValueError, RuntimeError, AssertionError, ImportError) as error:
        raise _unloadable(f"{name} on {device}", error) from None
    return load_tokenizer(name), model


def load_tokenizer(name: str) -> Any:
    import transformers

    try:
        return transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError, ImportError) as error:
        raise _unloadable(name, error) from None


def _unloadable(what: str, error: Exception) -> InputError:
    return InputError(
        f"cannot load the model {what}: {shorten(str(error), 300)}\n"
        "Give a Hugging Face model's name, or a folder that holds one."
    )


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
