"""Faster products on a CPU, for a model that will only generate."""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.activations import ACT2FN

LARGEST_BFLOAT16 = 2**22  # Larger products gain nothing, and their weights can stay in the mapped file.
TOWER_ATTENTION = ("CLIPAttention", "SiglipAttention", "Idefics3VisionAttention", "SmolVLMVisionAttention")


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


def attend_by_head(
    _: nn.Module, queries: Tensor, keys: Tensor, values: Tensor, mask: None, scaling: float, **__: object
) -> tuple[Tensor, None]:
    """A tower's attention. Without AMX, the fused kernel does not use a CPU's bfloat16 instructions, and these do."""
    heads = zip(*(part.flatten(0, 1) for part in (queries * scaling, keys, values)), strict=True)
    outputs = torch.stack([(q @ k.T).softmax(dim=-1) @ v for q, k, v in heads])
    return outputs.view(queries.shape).transpose(1, 2), None


AttentionInterface.register("by_head", attend_by_head)


def can_pack(module: Any) -> bool:
    if not (type(module) is nn.Linear and module.weight.is_cpu and torch.backends.mkldnn.is_available()):
        return False
    if module.weight.dtype == torch.bfloat16:
        return module.weight.numel() <= LARGEST_BFLOAT16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return module.weight.dtype == torch.float32


def speed_up_tower(module: Any) -> None:
    """A tower's products have rows enough. What is slow is its GELU in float32, and its attention in bfloat16."""
    has_gelu = type(getattr(module, "activation_fn", None)) is type(ACT2FN["gelu_pytorch_tanh"])
    if has_gelu and can_pack(getattr(module, "fc1", None)) and module.fc1.weight.dtype == torch.float32:
        module.activation_fn = GeluInPlace()
    features = torch.cpu.get_capabilities()
    if type(module).__name__ in TOWER_ATTENTION and features.get("avx512_bf16") and not features.get("amx_bf16"):
        weight = module.q_proj.weight
        if weight.is_cpu and weight.dtype == torch.bfloat16:
            module.config = copy.copy(module.config)
            module.config._attn_implementation = "by_head"


def pack_weights(model: Any) -> None:
    for parent in (*model.text_decoder.layers.modules(), model):
        for name, child in parent.named_children():
            if can_pack(child):
                setattr(parent, name, PackedLinear(child))
    for module in list(model.modules()):
        speed_up_tower(module)
