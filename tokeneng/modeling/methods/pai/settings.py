"""PAI's settings, which PAINT extends."""

from dataclasses import dataclass
from typing import ClassVar

from ...settings import Depth, GuardedSettings, check_layer, setting


@dataclass(frozen=True)
class PaiSettings(GuardedSettings):
    method: ClassVar[str] = "pai"

    alpha: float = setting(0.5, float, "gain on visual tokens")
    start_layer: int = setting(2, int, "first boosted decoder layer")
    end_layer: int | None = setting(None, int, "the layer after the last boosted one; null for all", low=1)
    gamma: float = setting(1.1, float, "strength of guidance against the prompt without its image; 1 is off", low=1)
    boost_first_token: bool = setting(False, bool, "also boost the query that gives the answer's first token")

    def check(self, depth: Depth) -> None:
        end = self.end_layer or depth.decoder
        check_layer("end_layer", end, depth.decoder + 1)
        if self.start_layer >= end:
            raise ValueError(f"Setting 'start_layer' must be below the end layer, {end}, not {self.start_layer}.")
