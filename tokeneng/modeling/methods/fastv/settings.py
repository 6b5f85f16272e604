"""FastV's settings."""

from dataclasses import dataclass
from typing import ClassVar

from ...settings import Depth, Settings, check_layer, setting


@dataclass(frozen=True)
class FastVSettings(Settings):
    method: ClassVar[str] = "fastv"

    layer: int = setting(2, int, "first decoder layer that sees the pruned image", low=1)
    ratio: float = setting(0.5, float, "share of each image's tokens that is kept", high=1)

    def check(self, depth: Depth) -> None:
        check_layer("layer", self.layer, depth.decoder)
