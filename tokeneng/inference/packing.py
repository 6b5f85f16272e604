"""Faster float32 products on a CPU, for a model that will only generate."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN


class PackedLinear(nn.Module):
    """With few rows, PyTorch spends most of a product on rearranging the weights. Here that is done once."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), 16)
        self.bias = linear.bias

    def forward(self, rows: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(rows, self.weight, self.bias, "none", [], "")


class GeluInPlace(nn.Module):
    """GELU's tanh form, as x sigmoid(2z). PyTorch's own is slower, and asks the system for fresh memory each time."""

    def forward(self, values: Tensor) -> Tensor:
        slope = values.new_tensor(math.sqrt(8 / math.pi))
        for part in values.view(-1, values.shape[-1]).split(64):
            part.mul_(slope.addcmul(part, part, value=0.044715 * float(slope)).mul_(part).sigmoid_())
        return values


def can_pack(module: Any) -> bool:
    is_plain = type(module) is nn.Linear and module.weight.is_cpu and module.weight.dtype == torch.float32
    return is_plain and torch.backends.mkldnn.is_available()


def pack_weights(model: Any) -> None:
    """The decoder's products. A SigLIP tower's have enough rows, but its GELU is slow."""
    for parent in (*model.text_decoder.layers.modules(), model):
        for name, child in parent.named_children():
            if can_pack(child):
                setattr(parent, name, PackedLinear(child))
    for mlp in list(model.modules()):
        has_gelu = type(getattr(mlp, "activation_fn", None)) is type(ACT2FN["gelu_pytorch_tanh"])
        if has_gelu and can_pack(getattr(mlp, "fc1", None)):
            mlp.activation_fn = GeluInPlace()
