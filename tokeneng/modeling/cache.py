"""What belongs to one request. It lives in the cache, so that threads, rows and beams cannot mix."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, StaticCache

from .method import Method
from .tokens import Picture


class Tape(DynamicLayer):
    """A cache layer that keeps room for the answer, so that a generated token copies nothing."""

    is_croppable = False
    keys: Tensor
    values: Tensor
    buffers: list[Tensor]
    cursor: Tensor  # A static tape counts its slots on the device, so that a compiled step never waits for the host.

    def __init__(self, static: bool) -> None:
        super().__init__()
        self.is_compileable = static
        self.followers: list[Tape | Album] = []  # Tapes outside `cache.layers`, whose rows move with this one's.
        self.reset()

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
            self.reserve(keys, values, start, self.length + room)
        self.buffers[0][:, :, start : self.length], self.buffers[1][:, :, start : self.length] = keys, values
        self.expose()
        return self.keys[:, :, : self.length], self.values[:, :, : self.length]

    def expose(self) -> None:
        self.keys, self.values = (part if self.is_compileable else part[:, :, : self.length] for part in self.buffers)

    def reserve(self, keys: Tensor, values: Tensor, used: int, size: int) -> None:
        if self.is_compileable:  # Sizes are rounded so that similar requests share one compiled step.
            size += -size % 128
        make = Tensor.new_zeros if self.is_compileable else Tensor.new_empty
        grown = [make(like, (*like.shape[:2], size, like.shape[3])) for like in (keys, values)]
        for new, old in zip(grown, self.buffers, strict=False):
            new[:, :, :used] = old[:, :, :used]
        self.buffers, self.is_initialized = grown, True
        if self.is_compileable:
            self.cursor = torch.tensor([self.length], device=keys.device)
            for tensor in () if torch.compiler.is_compiling() else (*grown, self.cursor):
                torch._dynamo.mark_static_address(tensor)

    def get_seq_length(self) -> int:
        return int(self.cursor) if self.is_compileable and self.buffers else self.length

    def reset(self) -> None:
        self.buffers, self.length, self.is_initialized = [], 0, False

    def move_rows(self, move: Callable[[Tensor], Tensor]) -> None:
        for tape in (self, *self.followers):
            if tape.buffers:
                tape.buffers = [move(buffer) for buffer in tape.buffers]
                tape.expose()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.move_rows(lambda buffer: buffer[torch.as_tensor(beam_idx, device=buffer.device)])

    def batch_select_indices(self, indices: Tensor) -> None:
        self.reorder_cache(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.move_rows(lambda buffer: buffer.repeat_interleave(repeats, dim=0))

    def forget(self, count: int) -> None:
        """Drop the newest slots."""
        self.length = self.get_seq_length() - count
        if self.is_compileable:
            self.cursor.fill_(self.length)
            self.values[:, :, self.length :] = 0
        self.expose()

    def crop(self, *_: Any) -> None:
        raise ValueError("A mitigated model's cache cannot be cropped. Keep a copy.deepcopy of it to return to.")


@dataclass
class Track:
    """A sequence as some layers see it. `slots` holds positions as keys, and (real, visual, gain) as values."""

    slots: Tape
    tapes: dict[int, Tape]
    padded: bool = False

    @property
    def positions(self) -> Tensor:
        return self.slots.keys[:, 0, :, 0]

    @property
    def visual(self) -> Tensor:
        return self.slots.values[:, 0, :, 1] > 0

    def next_position(self) -> Tensor | int:
        return self.positions.amax(dim=1, keepdim=True) + 1 if self.slots.buffers else 0

    def has_image(self) -> Tensor:
        return self.visual.any(dim=1)

    def erase(self, newest: Tensor) -> None:
        """Turn the marked ones of the newest slots (batch, n) into padding."""
        end = self.slots.get_seq_length()
        for part, fill in ((self.slots.keys, -1), (self.slots.values, 0)):
            part[:, 0, end - newest.shape[1] : end][newest] = fill


class Album:
    """Each row's pictures from all turns. Its one buffer numbers the rows, so that it moves as a tape does."""

    def __init__(self) -> None:
        self.rows: list[list[Picture]] = []
        self.buffers: list[Tensor] = []

    def pictures(self, row: int) -> list[Picture]:
        return self.rows[int(self.buffers[0][row])] if self.buffers else []

    def add(self, pictures: list[list[Picture]]) -> None:
        self.rows = [self.pictures(row) + new for row, new in enumerate(pictures)]
        self.buffers = [torch.arange(len(pictures))]

    def expose(self) -> None:
        pass


class Request:
    """The method in force and its tracks: `main`, `pruned` from the method's cut on, and `contrast`."""

    def __init__(self, method: Method, cache: Any = None) -> None:
        self.method = method
        self.tracks: dict[str, Track] = {}
        self.album = Album()  # Filled only for the self-check.
        self.room = 64  # Slots kept free for the answer.
        self.capacity = 0  # The length that a StaticCache was made for.
        self.prompt_end = 0  # How many tokens the cache held after its newest prompt.
        self.answering = False  # Whether `generate` has chosen a token that the cache has not seen yet.
        self.references: Tensor | None = None  # The logits that guidance contrasts the newest ones with.
        if cache is not None:
            self.move_into(cache)

    def move_into(self, cache: Any) -> None:
        """Take over an empty cache in place, since its owner may hold on to it for the next turn."""
        if type(cache) not in (DynamicCache, StaticCache) or cache.offloading:
            raise ValueError("The mitigation works with a DynamicCache or a StaticCache, without offloading.")
        static, depth, cut = isinstance(cache, StaticCache), self.method.depth.decoder, self.method.cut
        if static:
            self.capacity = cache.request.capacity if hasattr(cache, "request") else cache.layers[0].max_cache_len
        spans = {
            "main": range(cut),
            "pruned": range(cut, depth),
            "contrast": range(depth if self.method.contrasts else 0),
        }
        self.tracks = {k: Track(Tape(static), {i: Tape(static) for i in span}) for k, span in spans.items() if span}
        tapes = [tape for track in self.tracks.values() for tape in track.tapes.values()]
        tapes[0].followers = [*tapes[depth:], *(track.slots for track in self.tracks.values()), self.album]
        cache.layers, cache.request = tapes[:depth], self

    def all_tapes(self) -> list[Tape]:
        return [tape for track in self.tracks.values() for tape in (track.slots, *track.tapes.values())]

    def make_room(self) -> None:
        for tape in self.all_tapes():
            tape.append(tape.keys[:, :, :0], tape.values[:, :, :0], False, self.room)

    def forget_answer(self) -> None:
        """Return to the end of the newest prompt."""
        count = self.tracks["main"].slots.get_seq_length() - self.prompt_end
        for tape in self.all_tapes():
            tape.forget(count)
        self.answering = False

    def begin_prompt(self, length: int, attention_mask: Tensor | None) -> None:
        """Forget what the mask newly hides: the padding that followed the rows whose answers ended early."""
        seen = self.tracks["main"].slots.get_seq_length() if self.tracks else 0
        if seen and attention_mask is not None and attention_mask.shape[1] == seen + length:
            held = self.tracks["main"].positions[:, :seen] >= 0
            hidden = held & (attention_mask[:, :seen].to(held.device) == 0)
            if hidden[:, : self.prompt_end].any():
                raise ValueError(
                    "`attention_mask` hides cached tokens from before the last answer. Send the prompt whole."
                )
            for track in self.tracks.values():  # Every track ends with the last answer's tokens.
                track.erase(hidden[:, self.prompt_end :])
        self.prompt_end = seen + length
        if self.capacity and not self.answering:
            self.room = max(1, self.capacity - self.prompt_end)


def find_request(cache: Any, method: Method) -> Request:
    """The request that a cache continues, or a new one if it is empty."""
    if cache is None or not hasattr(cache, "get_seq_length") or not cache.get_seq_length():
        return Request(method, cache)
    if not hasattr(cache, "request") or cache.request.method.settings != method.settings:
        raise ValueError("This cache was filled without the mitigation, or with other settings. Start an empty one.")
    return cache.request
