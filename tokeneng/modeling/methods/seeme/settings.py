"""SeeMe's settings. Their defaults depend on the model, and are chosen at export."""

from dataclasses import dataclass
from typing import ClassVar

from ...settings import Depth, Settings, check_layer, setting


@dataclass(frozen=True)
class SeeMeSettings(Settings):
    method: ClassVar[str] = "seeme"

    layer: int = setting(14, int, "first decoder layer that sees the restructured image", low=1)
    ratio: float = setting(0.05, float, "share of each image's tokens that is kept", high=1)
    neighbors: int = setting(2, int, "nearest tokens that each token is merged with", low=1)
    select: int = setting(54, int, "pool tokens added for each image; 0 prunes only")
    pool_originals: bool = setting(True, bool, "put the unmerged tokens in the pool too")

    def check(self, depth: Depth) -> None:
        check_layer("layer", self.layer, depth.decoder)
