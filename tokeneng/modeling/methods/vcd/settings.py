"""VCD's settings."""

from dataclasses import dataclass
from typing import ClassVar

from ...settings import GuardedSettings, setting


@dataclass(frozen=True)
class VcdSettings(GuardedSettings):
    method: ClassVar[str] = "vcd"

    alpha: float = setting(1.0, float, "strength of the contrast with the noised image")
    beta: float = setting(0.1, float, "tokens less likely than this share of the best are ruled out", high=1)
    noise_step: int = setting(500, int, "diffusion step that sets the amount of noise", high=999)
    seed: int = setting(0, int, "seed of the noise")
