"""DoLa's settings."""

from dataclasses import dataclass
from typing import ClassVar

from ...settings import Depth, GuardedSettings, check_layer, setting


@dataclass(frozen=True)
class DolaSettings(GuardedSettings):
    method: ClassVar[str] = "dola"

    layers: list[int] | None = setting(None, list, "early layers to contrast; null for even ones below half the depth")
    relative_top: float = setting(0.1, float, "tokens less likely than this share of the best are ruled out", high=1)

    def check(self, depth: Depth) -> None:
        check_layer("layers", max(self.layers or [0]), depth.decoder)
