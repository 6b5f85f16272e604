"""SPIN's settings."""

from dataclasses import dataclass
from typing import ClassVar

from ...settings import GuardedSettings, setting


@dataclass(frozen=True)
class SpinSettings(GuardedSettings):
    method: ClassVar[str] = "spin"

    ratio: float = setting(0.95, float, "share of each layer's heads that stay as they are", high=1)
    scale: float = setting(0.08, float, "factor on the other heads' outputs", high=1)
