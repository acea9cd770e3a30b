"""A model under a LoRA adapter, on one device: its gradients, within the memory that there is."""

import logging
import re
import shutil
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import peft
import torch
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from avatar_engine.config import LoraShape, Train, TrainingSettings
from avatar_engine.core.errors import AvatarError, InputError
from avatar_engine.core.tokens import shorten
from avatar_engine.models import adapters
from avatar_engine.models.chat import Sampled
from avatar_engine.models.endpoint import Endpoint
from avatar_engine.models.local import hf, tree
from avatar_engine.models.local.openmp import release_threads
from avatar_engine.models.local.template import Template
from avatar_engine.train import losses

log = logging.getLogger(__name__)

T = TypeVar("T")

_DEVICE_TOKENS = {"cpu": 1024, "mps": 2048, "cuda": 8192}


class Spec(NamedTuple):
    """All that a process needs to build the student. `adapter` is a folder to start from."""

    name: str
    dtype: str | None
    adapter: str | None
    lora: LoraShape
    train: Train
    seed: int
    template_variables: Mapping[str, Any] | None = None

    @classmethod
    def of(
        cls, endpoint: Endpoint, settings: TrainingSettings, seed: int, adapter: str | None
    ) -> "Spec":
        training = settings.lora, settings.train, seed
        variables = endpoint.template_variables()
        return cls(endpoint.name, endpoint.dtype, adapter, *training, variables)


class Student:
    def __init__(self, spec: Spec, device: str | None) -> None:
        tokenizer, self.base = hf.load(spec.name, "CausalLM", device, spec.dtype)
        if self.base.config.is_encoder_decoder:
            raise InputError(f"{spec.name} has an encoder. A student must be a decoder-only model.")
        self.spec, self.template = spec, Template(tokenizer, spec.template_variables)
        self._as_tree = tree.enable(plain := hf.twin(self.base))
        self.model = _adapted(plain, spec).eval()  # as it is served: no dropout, no noisy routing
        for name, module in self.model.named_modules():
            if name.endswith("lora_dropout"):
                module.train()
        self.weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.device = plain.device
        self._tokens = spec.train.device_tokens or _DEVICE_TOKENS.get(self.device.type, 1024)
        wanted, self._checkpointing = spec.train.gradient_checkpointing, False
        if wanted or (wanted is None and self.device.type == "cuda"):
            self._checkpoint()
        release_threads()

    @property
    def width(self) -> int:
        return int(self.base.config.get_text_config().hidden_size)

    def backward(self, items: Sequence[losses.Item], objective: losses.Objective) -> float:
        """Set the weights' gradients to those of these items, and return their loss."""

        def work() -> float:
            total = 0.0
            for weight in self.weights:
                weight.grad = torch.zeros_like(weight)
            for part in losses.parts(items, self._tokens, self._as_tree):
                with hf.precision(self.model):
                    loss = losses.loss(self.model, part, objective)
                with hf.precision(self.model, autocast=False):  # checkpointed layers run again
                    loss.backward()
                total += loss.item()
            return total

        return self._within_memory(work, items)

    def logprobs(self, turns: Sequence[Sampled], temperature: float) -> list[Sampled]:
        """The same turns, with their logprobs under the weights as they are now."""
        items = [losses.Item(turn) for turn in turns]

        def work() -> list[float]:
            with torch.no_grad(), hf.precision(self.model):
                runs = losses.parts(items, self._tokens, self._as_tree)
                parts = ([x.turn for x in run] for run in runs)
                return [
                    x for p in parts for x in losses.logprobs(self.model, p, temperature).tolist()
                ]

        values, scored = iter(self._within_memory(work, items)), []
        for turn in turns:
            places = set(losses.chosen(turn))
            own = [next(values) if n in places else 0.0 for n in range(len(turn.tokens))]
            scored.append(turn._replace(logprobs=own))
        return scored

    def save(self, parent: Path) -> Path:
        """Write a PEFT adapter in a folder that is named by its content."""
        shutil.rmtree(draft := parent / ".draft", ignore_errors=True)
        self.model.save_pretrained(draft, save_embedding_layers=False)
        release_threads()  # sampling or validation comes next
        (draft / "README.md").unlink(missing_ok=True)  # an empty model card
        if (folder := parent / adapters.version(draft)).exists():
            shutil.rmtree(folder)
        return draft.rename(folder)

    def _checkpoint(self) -> None:
        """Compute each block again in the backward pass. transformers' own switch for this works
        only in training mode, which would also turn on dropout."""
        for block in self.model.modules():
            if isinstance(block, GradientCheckpointingLayer):
                block.forward = partial(_checkpointed, block.forward)
        self._checkpointing = True

    def _within_memory(self, work: Callable[[], T], items: Sequence[losses.Item]) -> T:
        longest = max((len(losses.read(item.turn)) for item in items), default=0)
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                pass  # left here, the error would keep the tensors alive
            torch.cuda.empty_cache()
            if self._tokens > longest:
                self._tokens //= 2
                log.warning("Out of memory. Going on with %d tokens at a time.", self._tokens)
            elif not self._checkpointing:
                self._checkpoint()
                log.warning("Out of memory. Going on with gradient checkpointing.")
            else:
                raise AvatarError(
                    f"training {self.spec.name} ran out of memory on one trajectory of {longest:,} "
                    "tokens. In the --config file, lower max_length under [train] or "
                    "max_observation, or give vLLM less (gpu_memory_utilization); or use a smaller "
                    "student."
                )


def _checkpointed(forward: Callable[..., T], *given: Any, **named: Any) -> T:
    return checkpoint(partial(forward, **named), *given, use_reentrant=False)


def _adapted(model: Any, spec: Spec) -> Any:
    if spec.adapter:
        made = hf.with_adapter(model, spec.adapter, trainable=True)
    else:
        shape = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=spec.lora.rank,
            lora_alpha=spec.lora.alpha,
            lora_dropout=spec.lora.dropout,
            target_modules=list(spec.lora.modules) or _linear_layers(model),
        )
        try:
            with warnings.catch_warnings(action="ignore"), torch.random.fork_rng():
                torch.manual_seed(spec.seed)
                made = peft.get_peft_model(model, shape)
        except ValueError as error:
            raise InputError(
                f"[lora] does not fit {spec.name}: {shorten(str(error), 300)}"
            ) from None
    config = made.peft_config["default"]
    if config.target_parameters:  # the order of a set would change the adapter's hash
        config.target_parameters = sorted(config.target_parameters)
        config.target_modules = sorted(config.target_modules)
    else:  # in full: when it loads them, peft would take a short name for the experts' too
        config.target_modules = sorted(made.base_model.targeted_module_names)
    return made


def _linear_layers(model: Any) -> list[str]:
    """The names of those that an adapter can change: text goes through them, to give one tensor.

    That leaves out the layers for images and sound, a router that also picks its experts, and a
    grouped layer, whose output has another width. A layer counts as used if its like in another
    block or expert is. The output layer is left out, and so is that of a state-space mixer, whose
    fused kernels read its weight directly.
    """
    modules = dict(model.named_modules())
    names = {
        module: name
        for name, module in modules.items()
        if isinstance(module, torch.nn.Linear | Conv1D)
        and module is not model.get_output_embeddings()
        and not (name.endswith(".out_proj") and f"{name[:-9]}.conv1d" in modules)
    }
    used = set[str]()

    def like(module: Any) -> str:
        return re.sub(r"\.\d+\.", ".", names[module])

    def note(module: Any, inputs: Any, output: Any) -> None:
        if not isinstance(output, torch.Tensor):
            return
        if isinstance(module, Conv1D) or output.shape[-1] == module.out_features:
            used.add(like(module))

    with ExitStack() as hooks, torch.no_grad():
        for module in names:
            hooks.enter_context(module.register_forward_hook(note))
        row = (prefixes := tree.Tree()).add(range(10, 18))
        tree.logits(model, prefixes, [row], row.slots[-1:])
    return [name for module, name in names.items() if like(module) in used]


def merge(name: str, adapter: Path, folder: Path, dtype: str) -> None:
    """Write a whole model with the adapter folded in. The `dtype` "auto" is the model's own."""
    import transformers

    transformers.logging.disable_progress_bar()
    with hf.loading(adapter):
        base = hf.auto_class(name, "CausalLM").from_pretrained(name, dtype=dtype)
        merged = hf.with_adapter(base, adapter).merge_and_unload()
    merged.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
