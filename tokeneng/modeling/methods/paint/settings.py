"""PAINT's settings."""

from dataclasses import dataclass
from typing import ClassVar

from ...settings import Depth, check_layer, setting
from ..pai.settings import PaiSettings


@dataclass(frozen=True)
class PaintSettings(PaiSettings):
    method: ClassVar[str] = "paint"

    alpha: float = setting(0.7, float, "gain on local tokens")
    beta: float = setting(0.4, float, "gain on summary tokens")
    ratio: float = setting(0.25, float, "share of each crop's patches that are local tokens", high=1)
    summary_ratio: float | None = setting(None, float, "share that are summary tokens; null for the outliers", high=1)
    summary_layer: int | None = setting(None, int, "vision layer that ranks them; null for the projector's input")

    def check(self, depth: Depth) -> None:
        super().check(depth)
        check_layer("summary_layer", self.summary_layer or 0, depth.vision, "vision tower")
