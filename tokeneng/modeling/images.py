"""From the processor's image inputs to encoded pictures, and from those to an embedded prompt."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from .cache import Request
from .layout import Plan, deal_images
from .method import Method
from .tokens import Picture, Tokens


class ImageReading:
    """The part of a model that its family fills in."""

    config: PreTrainedConfig
    dtype: torch.dtype
    device: torch.device
    current_method: Callable[[], Method]
    get_input_embeddings: Callable[[], nn.Module]
    plan_images: ClassVar[Callable[..., list[Plan]]]  # The family's function, as described in `Layout`.
    image_marks = ("", "")  # What the processor writes around the visual tokens of an image that has one crop.
    template_mark: str | None = None  # What a chat template writes for an image, if not the image token.
    reads_instruction = False  # Whether visual tokens depend on the prompt, so that prompts cannot share them.

    def feature_layer(self, depth: int) -> int:
        """The vision layer whose output feeds the projector."""
        return depth - 1

    def encode_crops(self, pixels: Tensor, salient: Collection[int]) -> tuple[Tensor, dict[int, Tensor]]:
        """Projected features (crops, patches, width), and patch saliency in the `salient` vision layers."""
        raise NotImplementedError

    def arrange(self, features: Tensor, patches: Tensor, plan: Plan | None = None) -> Tensor:
        """One image's visual tokens, from its crops' features."""
        return features.flatten(0, 1)[patches]

    def glimpses(self, picture: Picture) -> list[Picture]:
        """The parts of a picture that the model can be shown alone. The first holds the whole image."""
        return [picture]

    def to_tower(self, pixels: Tensor) -> Tensor:
        """An offloaded model reports "meta", and moves its inputs itself."""
        return pixels.to(pixels.device if self.device.type == "meta" else self.device, self.dtype)

    def encode_images(self, pixels: list[Tensor], plans: list[Plan], salient: Collection[int]) -> list[Picture]:
        """One crop's activations fit a CPU's cache, while an accelerator needs several crops to be busy."""
        crops = self.to_tower(torch.cat(pixels))
        encoded = [self.encode_crops(chunk, salient) for chunk in crops.split(1 if crops.device.type == "cpu" else 32)]
        counts = [len(one) for one in pixels]
        features = torch.cat([part for part, _ in encoded]).split(counts)
        saliency = {layer: torch.cat([maps[layer] for _, maps in encoded]).split(counts) for layer in salient}
        pictures = []
        for index, plan in enumerate(plans):
            patches = torch.tensor(plan.patches)
            embeds = self.arrange(features[index], patches, plan)
            maps = {layer: values[index] for layer, values in saliency.items()}
            pictures.append(Picture(embeds, patches, features[index].shape[1], maps))
        return pictures

    def find_plans(self, rows: list[list[int]], new: int, inputs: Mapping[str, object]) -> list[list[Plan]]:
        """Each row's images in its last `new` tokens. Those of earlier turns may be sent again, or left out."""
        token = self.config.image_token_id
        recent = [row[-new:] for row in rows]
        if inputs.get("pixel_values") is None or recent != rows and not any(token in row for row in recent):
            return deal_images([], recent, token)
        plans = self.plan_images(self.config, recent, inputs)
        if sum(len(plan.patches) for plan in plans) == sum(row.count(token) for row in recent):
            return deal_images(plans, recent, token)
        dealt = deal_images(self.plan_images(self.config, rows, inputs), rows, token)
        for own, row in zip(dealt, recent, strict=True):
            while sum(len(plan.patches) for plan in own) > row.count(token):
                own.pop(0)
        return deal_images([plan for own in dealt for plan in own], recent, token)

    def read_images(
        self, input_ids: Tensor, new_tokens: int = 0, *, encoded: Sequence[Picture] = (), **inputs: Any
    ) -> list[list[Picture]]:
        """Each row's pictures, or those in its last `new_tokens`. `inputs` are the processor's other outputs.

        `encoded` are the same images as another method read them, which may spare the vision tower.
        """
        dealt = self.find_plans(input_ids.tolist(), new_tokens, inputs)
        if not (plans := [plan for row in dealt for plan in row]):
            return [[] for _ in dealt]
        method = self.current_method()
        crops = inputs["pixel_values"]
        crops = crops.flatten(0, 1) if crops.dim() == 5 else crops
        pixels = [[crops[plan.crops] for plan in row] for row in dealt]
        if not (encoded and set(method.saliency_layers) <= set(encoded[0].saliency)):
            encoded = self.encode_images([one for row in pixels for one in row], plans, method.saliency_layers)
        pictures = iter(encoded)
        rows = [[next(pictures) for _ in row] for row in dealt]
        for own in zip(rows, pixels, dealt, strict=True):
            method.complete(self, *own)  # type: ignore[arg-type]
        return rows

    def checked_pictures(self, input_ids: Tensor, rows: list[list[Picture]], request: Request) -> list[list[Picture]]:
        """A caller's pictures, if they fit the prompt and the method; [] if there are none."""
        wanted = (input_ids == self.config.image_token_id).sum(dim=1).tolist()
        if [sum(len(picture.embeds) for picture in row) for row in rows] != wanted:
            raise ValueError(f"`pictures` do not match the rows' {wanted} image tokens. Get them from `read_images`.")
        if not all(request.method.can_use(picture) for row in rows for picture in row):
            raise ValueError("`pictures` were read without the mitigation, or with other settings. Read them again.")
        return rows if any(rows) else []

    def embed(self, input_ids: Tensor, mask: Tensor | None, rows: list[list[Picture]], request: Request) -> Tokens:
        """Tokens whose positions so far only tell padding from the rest."""
        embeds = self.get_input_embeddings()(input_ids)
        positions = torch.zeros_like(input_ids, device=embeds.device)
        if mask is not None:
            positions = mask[:, -input_ids.shape[1] :].to(positions).clamp(max=1) - 1
        gains = torch.zeros_like(positions, dtype=torch.float32)
        tokens = Tokens(embeds, positions, torch.full_like(positions, -1), gains, gains[..., None][..., :0])
        if not (pictures := [picture for row in rows for picture in row]):
            return tokens
        request.pictures += [picture for picture in dict.fromkeys(pictures) if picture not in request.pictures]
        visual = input_ids.to(embeds.device) == self.config.image_token_id
        numbers = [request.pictures.index(picture) for picture in pictures for _ in range(len(picture.embeds))]
        tokens.images[visual] = positions.new_tensor(numbers)
        if request.method.steered:
            gains[visual] = torch.cat([request.method.prepare(picture)["gains"] for picture in pictures]).to(gains)
        return show_pictures(tokens, pictures)


def show_pictures(tokens: Tokens, pictures: list[Picture]) -> Tokens:
    """Put pictures' features in the places of the visual tokens."""
    visual = tokens.visual[..., None]
    embeds = torch.cat([picture.embeds for picture in pictures]).to(tokens.embeds)
    tokens = tokens._replace(embeds=tokens.embeds.masked_scatter(visual, embeds))
    if given := [picture.extras for picture in pictures if picture.extras is not None]:
        extras = tokens.gains.new_zeros(*visual.shape[:2], given[0].shape[1])
        return tokens._replace(extras=extras.masked_scatter(visual, torch.cat(given).to(extras)))
    return tokens
