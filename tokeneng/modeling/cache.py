"""What belongs to one request. It lives in the cache, so that threads, rows and beams cannot mix."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, StaticCache

from .tokens import Picture, Tokens

if TYPE_CHECKING:
    from .method import Method


class CacheLayer(DynamicLayer):
    """Keeps room for the answer, so that a generated token copies nothing."""

    is_croppable = False
    keys: Tensor
    values: Tensor
    cursor: Tensor  # A static layer counts its slots on the device, so that a compiled step never waits for the host.

    def __init__(self, static: bool) -> None:
        super().__init__()
        self.is_compileable = static
        self.followers: list[CacheLayer] = []  # Layers outside `cache.layers`, whose rows move with this one's.
        self.reset()

    def reset(self) -> None:
        self.buffers: list[Tensor] = []
        self.length = 0
        self.is_initialized = False

    def append(self, keys: Tensor, values: Tensor, generated: bool, room: int) -> tuple[Tensor, Tensor]:
        """Add slots (batch, heads, slots, width) and return all so far; a static step returns the empty ones too."""
        if generated and self.is_compileable:
            self.keys.index_copy_(2, self.cursor, keys)
            self.values.index_copy_(2, self.cursor, values)
            self.cursor.add_(1)
            return self.keys, self.values
        start = self.get_seq_length()
        self.length = start + keys.shape[2]
        if not generated or self.length > self.buffers[0].shape[2]:
            self.reserve([keys, values], start, self.length + room)
        for buffer, new in zip(self.buffers, (keys, values), strict=True):
            buffer[:, :, start : self.length] = new
        self.expose()
        return self.keys[:, :, : self.length], self.values[:, :, : self.length]

    def reserve(self, like: list[Tensor], used: int, size: int) -> None:
        if self.is_compileable:  # Sizes are rounded so that similar requests share one compiled step.
            size += -size % 128
        make = Tensor.new_zeros if self.is_compileable else Tensor.new_empty
        grown = [make(part, (*part.shape[:2], size, part.shape[3])) for part in like]
        for new, old in zip(grown, self.buffers, strict=False):
            new[:, :, :used] = old[:, :, :used]
        self.buffers = grown
        self.is_initialized = True
        if self.is_compileable:
            self.cursor = torch.tensor([self.length], device=grown[0].device)
            for tensor in () if torch.compiler.is_compiling() else (*grown, self.cursor):
                torch._dynamo.mark_static_address(tensor)

    def make_room(self, room: int) -> None:
        self.append(self.keys[:, :, :0], self.values[:, :, :0], False, room)

    def expose(self) -> None:
        self.keys, self.values = (part if self.is_compileable else part[:, :, : self.length] for part in self.buffers)

    def get_seq_length(self) -> int:
        return int(self.cursor) if self.is_compileable and self.buffers else self.length

    def forget(self, count: int) -> None:
        """Drop the newest slots."""
        self.length = self.get_seq_length() - count
        if self.is_compileable:
            self.cursor.fill_(self.length)
            self.keys[:, :, self.length :] = 0
        self.expose()

    def move_rows(self, move: Callable[[Tensor], Tensor]) -> None:
        for layer in (self, *self.followers):
            if layer.buffers:
                layer.buffers = [move(buffer) for buffer in layer.buffers]
                layer.expose()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.move_rows(lambda buffer: buffer[torch.as_tensor(beam_idx, device=buffer.device)])

    batch_select_indices = reorder_cache

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.move_rows(lambda buffer: buffer.repeat_interleave(repeats, dim=0))

    def crop(self, *_: object) -> None:
        raise ValueError("A mitigated model's cache cannot be cropped. Keep a copy.deepcopy of it to return to.")


@dataclass
class CachedSequence:
    """A sequence as some layers see it. `slots` holds each token's position and image, both plus 1, and its gain."""

    slots: CacheLayer
    layers: dict[int, CacheLayer]
    is_padded: bool = False

    @property
    def positions(self) -> Tensor:
        return self.slots.keys[:, 0, :, 0] - 1

    @property
    def images(self) -> Tensor:
        return self.slots.keys[:, 0, :, 1] - 1

    def append(self, tokens: Tokens, generated: bool, room: int) -> tuple[Tensor, Tensor, Tensor]:
        """Returns all the positions, images and gains."""
        numbers = torch.stack([tokens.positions, tokens.images], dim=-1)[:, None] + 1
        numbers, gains = self.slots.append(numbers, tokens.gains[:, None, :, None], generated, room)
        if not generated:
            self.is_padded = not numbers[..., 0].all()
        return numbers[:, 0, :, 0] - 1, numbers[:, 0, :, 1] - 1, gains[:, 0, :, 0]

    def next_position(self) -> Tensor | int:
        return self.positions.amax(dim=1, keepdim=True) + 1 if self.slots.buffers else 0

    def has_image(self) -> Tensor:
        return (self.images >= 0).any(dim=1)


class Request:
    """The method in force, and its cached sequences by name. Every method has `main`."""

    def __init__(self, method: "Method") -> None:
        self.method = method
        self.sequences: dict[str, CachedSequence] = {}
        self.pictures: list[Picture] = []  # From all turns.
        self.room = 64  # Slots kept free for the answer.
        self.capacity = 0  # The length that a StaticCache was made for.
        self.prompt_end = 0  # How many tokens the cache held after its newest prompt.
        self.answering = False  # Whether `generate` has chosen a token that the cache has not seen yet.
        self.references: Tensor | None = None  # The logits that guidance contrasts the newest ones with.

    def move_into(self, cache: Cache, make_layer: Callable[[int, bool], CacheLayer]) -> None:
        """Take over an empty cache in place, since its owner may hold on to it for the next turn."""
        if type(cache) not in (DynamicCache, StaticCache) or cache.offloading:
            raise ValueError("The mitigation works with a DynamicCache or a StaticCache, without offloading.")
        if static := isinstance(cache, StaticCache):
            self.capacity = cache.request.capacity if hasattr(cache, "request") else longest(cache)
        for name, indices in self.method.cached_layers().items():
            self.sequences[name] = CachedSequence(CacheLayer(static), {i: make_layer(i, static) for i in indices})
        layers = self.cache_layers()
        cache.layers = layers[: self.method.depth.decoder]
        cache.layers[0].followers = layers[self.method.depth.decoder :]
        cache.request = self

    def cache_layers(self) -> list[CacheLayer]:
        sequences = self.sequences.values()
        return [*(layer for one in sequences for layer in one.layers.values()), *(one.slots for one in sequences)]

    def hide_padding(self, attention_mask: Tensor) -> bool:
        """Forget what a mask of the cached tokens newly hides: the padding after answers that ended early."""
        held = self.sequences["main"].positions[:, : attention_mask.shape[1]] >= 0
        hidden = held & (attention_mask.to(held.device) == 0)
        if hidden[:, : self.prompt_end].any():
            raise ValueError("`attention_mask` hides cached tokens from before the last answer. Send the prompt whole.")
        hidden = hidden[:, self.prompt_end :]
        for sequence in self.sequences.values():  # Each ends with the last answer's tokens.
            end = sequence.slots.get_seq_length()
            sequence.slots.keys[:, 0, end - hidden.shape[1] : end][hidden] = 0
        return bool(hidden.any())


def longest(cache: StaticCache) -> int:
    return max(getattr(layer, "max_cache_len", 0) for layer in cache.layers)
