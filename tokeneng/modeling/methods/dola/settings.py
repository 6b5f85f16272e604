"""DoLa's settings."""

from dataclasses import dataclass
from typing import ClassVar

from ...settings import Depth, Settings, check_layer, setting


@dataclass(frozen=True)
class DolaSettings(Settings):
    method: ClassVar[str] = "dola"

    layers: list[int] | None = setting(None, list, "early layers to contrast; null for even ones below half the depth")

    def check(self, depth: Depth) -> None:
        check_layer("layers", max(self.layers or [0]), depth.decoder)
