"""VCD (Leng et al., arXiv 2311.16922): contrast the logits with those for a noised copy of the image."""

import torch
from torch import Tensor

from ...features.contrast import Contrastive
from ...images import ImageReading, show_pictures
from ...layout import Plan
from ...method import Call
from ...settings import Depth
from ...tokens import Picture, Tokens
from .settings import VcdSettings


def diffuse(pixels: Tensor, step: int, seed: int) -> Tensor:
    """The pixels after `step` steps of forward diffusion. The noise is drawn on the CPU, so every device agrees."""
    rates = 1e-5 + (5e-3 - 1e-5) * torch.linspace(-6, 6, 1000).sigmoid()
    signal = (1 - rates).cumprod(dim=0)[step]
    noise = torch.randn(pixels.shape, generator=torch.Generator().manual_seed(seed)).to(pixels.device)
    return (signal.sqrt() * pixels.float() + (1 - signal).sqrt() * noise).to(pixels.dtype)


class Vcd(Contrastive):
    settings_class = VcdSettings
    settings: VcdSettings

    def __init__(self, settings: VcdSettings, depth: Depth, feature_layer: int) -> None:
        super().__init__(settings, depth, feature_layer)
        self.cutoff = settings.beta

    def complete(self, model: ImageReading, pictures: list[Picture], pixels: list[Tensor], plans: list[Plan]) -> None:
        if not pictures:
            return
        noised = diffuse(torch.cat(pixels), self.settings.noise_step, self.settings.seed)
        copies = model.encode_images(list(noised.split([len(one) for one in pixels])), plans, ())
        for picture, copy in zip(pictures, copies, strict=True):
            picture.distorted = self.settings, copy

    def can_use(self, picture: Picture) -> bool:
        return picture.distorted is not None and picture.distorted[0] == self.settings

    def contrast(self, call: Call) -> Tokens:
        numbers = [number for row in call.tokens.images for number in row[row >= 0].unique_consecutive()]
        noised = [pair[1] for number in numbers if (pair := call.request.pictures[number].distorted)]
        return show_pictures(call.tokens, noised) if noised else call.tokens

    def score(self, logits: Tensor, references: Tensor) -> Tensor:
        return (1 + self.settings.alpha) * logits - self.settings.alpha * references[:, 0]
