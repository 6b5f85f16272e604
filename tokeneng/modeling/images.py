"""From the processor's image inputs to encoded pictures."""

from collections.abc import Collection
from typing import Any, ClassVar

import torch
from torch import Tensor

from .layout import Plan, deal_images
from .tokens import Picture


class ImageReading:
    """The part of a model that its family fills in."""

    config: Any
    dtype: torch.dtype
    device: torch.device
    current_method: Any
    plan_images: ClassVar[Any]  # The family's function, as described in `Layout`.
    image_marks = ("", "")  # What the processor writes around the visual tokens of an image that has one crop.

    @property
    def feature_layer(self) -> int:
        """The vision layer whose output feeds the projector."""
        return self.config.vision_config.num_hidden_layers - 1

    def encode_crops(self, pixels: Tensor, salient: Collection[int]) -> tuple[Tensor, dict[int, Tensor]]:
        """Projected features (crops, cells, width), and patch saliency in the `salient` vision layers."""
        raise NotImplementedError

    def arrange(self, features: Tensor, cells: Tensor) -> Tensor:
        """One image's visual tokens, from its crops' features."""
        return features.flatten(0, 1)[cells]

    def glimpses(self, picture: Picture) -> list[Picture]:
        """The parts of a picture that the model can be shown alone. The first holds the whole image."""
        return [picture]

    def encode_in_chunks(self, pixels: Tensor, salient: Collection[int]) -> tuple[Tensor, dict[int, Tensor]]:
        """One crop's activations fit a CPU's cache, while an accelerator needs several crops to be busy."""
        if self.device.type != "meta":  # An offloaded model reports "meta", and moves its inputs itself.
            pixels = pixels.to(self.device)
        chunks = pixels.to(self.dtype).split(1 if pixels.device.type == "cpu" else 32)
        features, saliency = zip(*(self.encode_crops(chunk, salient) for chunk in chunks), strict=True)
        return torch.cat(features), {layer: torch.cat([part[layer] for part in saliency]) for layer in salient}

    def find_plans(self, rows: list[list[int]], new: int, inputs: dict[str, Any]) -> list[list[Plan]]:
        """Each row's images in its last `new` tokens. Those of earlier turns may be sent again, or left out."""
        token, recent = self.config.image_token_id, [row[-new:] for row in rows]
        if inputs.get("pixel_values") is None or recent != rows and not any(token in row for row in recent):
            return deal_images([], recent, token)
        plans = self.plan_images(self.config, recent, inputs)
        if sum(len(plan.cells) for plan in plans) == sum(row.count(token) for row in recent):
            return deal_images(plans, recent, token)
        dealt = deal_images(self.plan_images(self.config, rows, inputs), rows, token)
        for own, row in zip(dealt, recent, strict=True):
            while sum(len(plan.cells) for plan in own) > row.count(token):
                own.pop(0)
        return deal_images([plan for own in dealt for plan in own], recent, token)

    def checked_pictures(self, input_ids: Tensor, pictures: list[list[Picture]], method: Any) -> list[list[Picture]]:
        """A caller's pictures, if they fit the prompt and the method; [] if there are none."""
        wanted = (input_ids == self.config.image_token_id).sum(dim=1).tolist()
        if [sum(len(picture.embeds) for picture in row) for row in pictures] != wanted:
            raise ValueError(f"`pictures` do not match the rows' {wanted} image tokens. Get them from `read_images`.")
        if not all(method.can_use(picture) for row in pictures for picture in row):
            raise ValueError("`pictures` were read without the mitigation, or with other settings. Read them again.")
        return pictures if any(pictures) else []

    def read_images(self, input_ids: Tensor, new_tokens: int = 0, **inputs: Any) -> list[list[Picture]]:
        """Each row's pictures, or those in its last `new_tokens`. `inputs` are the processor's other outputs."""
        dealt, method = self.find_plans(input_ids.tolist(), new_tokens, inputs), self.current_method()
        if not (plans := [plan for row in dealt for plan in row]):
            return [[] for _ in dealt]
        crops, counts = inputs["pixel_values"].flatten(0, -4), [len(plan.crops) for plan in plans]
        pixels = [crops[[crop for plan in row for crop in plan.crops]] for row in dealt if row]
        features, saliency = self.encode_in_chunks(torch.cat(pixels), method.saliency_layers)
        pictures, start = [], 0
        for plan, own in zip(plans, features.split(counts), strict=True):
            cells, start = torch.tensor(plan.cells), start + len(own)
            maps = {layer: values[start - len(own) : start] for layer, values in saliency.items()}
            pictures.append(Picture(self.arrange(own, cells), cells, own.shape[1], maps))
        if distorted := [copy for copy in map(method.distort, pixels) if copy is not None]:
            features, _ = self.encode_in_chunks(torch.cat(distorted), ())
            for picture, own in zip(pictures, features.split(counts), strict=True):
                picture.distorted, picture.distorted_by = self.arrange(own, picture.cells), method.settings
        return [[pictures.pop(0) for _ in row] for row in dealt]
