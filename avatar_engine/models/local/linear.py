"""Faster linear layers for decoding in bfloat16 on a CPU.

There, torch rearranges a layer's whole weight for every product, which for a few tokens takes as
long as the product. A small model keeps a second copy of its weights, rearranged once.
"""

from functools import partial
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

_MOST_BYTES = 4e9
_USUAL_ROWS = 64

_packed = WeakIdKeyDictionary()


class PackedLinear(torch.nn.Linear):  # type: ignore[misc]
    """It has no gradients."""

    def forward(self, inputs: Any) -> Any:
        if (weight := _packed.get(self.weight)) is None:
            weight = torch.ops.mkldnn._reorder_linear_weight(self.weight, _USUAL_ROWS)
            _packed[self.weight] = weight
        inputs = inputs.to(self.weight.dtype)
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, self.bias, "none", [], "")


def pack(model: Any) -> None:
    """Change the model's layers in place, if it gains from that."""
    is_small = sum(weight.nbytes for weight in model.parameters()) <= _MOST_BYTES
    is_fit = (model.device.type, model.dtype) == ("cpu", torch.bfloat16)
    if is_small and is_fit and torch.ops.mkldnn._is_mkldnn_bf16_supported():
        for module in model.modules():
            if type(module) is torch.nn.Linear and module.weight.dtype == torch.bfloat16:
                module.__class__ = PackedLinear


def inline_adapter(model: Any) -> None:
    """On packed layers, peft's own steps cost as much as the products. Call this again whenever
    the adapter's weights have changed."""
    for module in model.modules():
        base = getattr(module, "base_layer", None)
        if isinstance(base, PackedLinear) and _is_plain_lora(module):
            down = module.lora_A["default"].weight.T.to(torch.bfloat16)
            up = (module.lora_B["default"].weight.T * module.scaling["default"]).to(torch.bfloat16)
            module.forward = partial(_adapted, base, down.contiguous(), up.contiguous())


def _is_plain_lora(module: Any) -> bool:
    """DoRA is one of the variants."""
    is_lora = "default" in getattr(module, "lora_B", ())
    return is_lora and not module.lora_variant and module.lora_B["default"].bias is None


def _adapted(base: PackedLinear, down: Any, up: Any, inputs: Any) -> Any:
    outputs = base.forward(inputs)
    outputs.view(-1, base.out_features).addmm_(inputs.flatten(0, -2).to(up.dtype) @ down, up)
    return outputs
