"""Faster float32 products on a CPU, for a model that will only generate."""

import torch
from torch import Tensor, nn


class PackedLinear(nn.Module):
    """With few rows, PyTorch spends most of a product on rearranging the weights. Here that is done once."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), 16)
        self.bias = linear.bias

    def forward(self, rows: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(rows, self.weight, self.bias, "none", [], "")


def pack_decoder(model: nn.Module) -> None:
    if not torch.backends.mkldnn.is_available():
        return
    layers = {module for layer in model.text_decoder.layers for module in layer.modules()}  # type: ignore[union-attr]
    for parent in (*layers, model):
        for name, child in parent.named_children():
            if type(child) is nn.Linear and child.weight.is_cpu and child.weight.dtype == torch.float32:
                setattr(parent, name, PackedLinear(child))
