"""VCD (Leng et al., arXiv 2311.16922): contrast the logits with those for a noised copy of the image."""

import torch
from torch import Tensor

from ...features.guidance import Guided
from ...settings import Depth
from ...tokens import Picture, Tokens
from .settings import VcdSettings


def diffuse(pixels: Tensor, step: int, seed: int) -> Tensor:
    """The pixels after `step` steps of forward diffusion. The noise is drawn on the CPU, so every device agrees."""
    rates = 1e-5 + (5e-3 - 1e-5) * torch.linspace(-6, 6, 1000).sigmoid()
    signal = (1 - rates).cumprod(dim=0)[step]
    noise = torch.randn(pixels.shape, generator=torch.Generator().manual_seed(seed)).to(pixels.device)
    return (signal.sqrt() * pixels.float() + (1 - signal).sqrt() * noise).to(pixels.dtype)


class Vcd(Guided):
    settings_class = VcdSettings

    def __init__(self, settings: VcdSettings, depth: Depth, feature_layer: int) -> None:
        super().__init__(settings, depth, feature_layer)
        self.contrasts, self.cutoff = True, settings.beta

    def distort(self, pixels: Tensor) -> Tensor:
        return diffuse(pixels, self.settings.noise_step, self.settings.seed)

    def can_use(self, picture: Picture) -> bool:
        return picture.distorted is not None and picture.distorted_by == self.settings

    def contrast(self, tokens: Tokens, pictures: list[Picture]) -> Tokens:
        noised = torch.cat([picture.distorted for picture in pictures if picture.distorted is not None])
        return tokens._replace(embeds=tokens.embeds.masked_scatter(tokens.visual[..., None], noised.to(tokens.embeds)))

    def score(self, logits: Tensor, references: Tensor) -> Tensor:
        return (1 + self.settings.alpha) * logits - self.settings.alpha * references[:, 0]
