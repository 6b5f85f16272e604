"""Qwen3.5. Methods act in its attention layers, and each sequence has a state of its own in the recurrent ones."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import Qwen3_5Config, Qwen3_5ForConditionalGeneration, Qwen3VLProcessor
from transformers.cache_utils import Cache, LinearAttentionLayer

from ...attention import Segment, Step, mix_into
from ...cache import CacheLayer
from ...features.stills import ImagesOnly
from ..qwen2_5_vl.vision import QwenVision


class Qwen3_5ImageOnlyProcessor(ImagesOnly, Qwen3VLProcessor):
    pass


class RecurrentState(CacheLayer):
    """Its buffers are the convolution's state and the recurrence's, and then both as the newest prompt left them."""

    def store(self, state: list[Tensor], segment: Segment) -> None:
        self.buffers = [*state, *(self.buffers[2:] if segment.generated else state)]
        self.length += segment.length

    def forget(self, count: int) -> None:
        self.buffers = self.buffers[2:] * 2
        self.length -= count

    def expose(self) -> None:
        pass

    def make_room(self, room: int) -> None:
        pass


class SegmentedRecurrence(nn.Module):
    """Mixed into the stock module, which would run on from one sequence into the next, and through padding."""

    layer_idx: int

    def advance(self, hidden: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        index = self.layer_idx
        cache = Cache(layers=[LinearAttentionLayer()] * (index + 1))
        if state:
            cache.update_conv_state(state[0], index)
            cache.update_recurrent_state(state[1], index)
        output = super().forward(hidden, cache)
        return output, [cache.get_conv_state(index), cache.get_recurrent_state(index)]

    def advance_rows(self, hidden: Tensor, state: list[Tensor], real: Tensor) -> tuple[Tensor, list[Tensor]]:
        output = torch.zeros_like(hidden)
        states = []
        for row, own in enumerate(real):
            before = [part[row, None] for part in state]
            columns = own if own.any() else ~own  # A row of padding runs only to give a new state its shape.
            output[row, columns], after = self.advance(hidden[row, columns][None], before)
            states.append(after if own.any() else before or [torch.zeros_like(part) for part in after])
        return output, [torch.cat(parts) for parts in zip(*states, strict=True)]

    def forward(self, hidden_states: Tensor, step: Step, **_: object) -> Tensor:
        outputs = []
        for segment in step.segments:
            hidden = hidden_states[:, segment.columns]
            layer: Any = segment.layers and segment.layers[self.layer_idx]
            state = layer.buffers[:2] if layer else []
            real = segment.positions[:, -segment.length :].to(hidden.device) >= 0
            if segment.generated or real.all():
                output, state = self.advance(hidden, state)
            else:
                output, state = self.advance_rows(hidden, state, real)
            if isinstance(layer, RecurrentState):
                layer.store(state, segment)
            outputs.append(output[:, segment.borrowed :])
        return torch.cat(outputs, dim=1)


class MitigatedQwen3_5(QwenVision, Qwen3_5ForConditionalGeneration):
    base_model_type = "qwen3_5"
    config_class = Qwen3_5Config
    is_recurrent = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for module in (layer.linear_attn for layer in self.text_decoder.layers if hasattr(layer, "linear_attn")):
            mix_into(module, type(module).__name__, SegmentedRecurrence)

    def cache_layer(self, index: int, static: bool) -> CacheLayer:
        is_recurrent = hasattr(self.text_decoder.layers[index], "linear_attn")
        return RecurrentState(static=False) if is_recurrent else CacheLayer(static)
