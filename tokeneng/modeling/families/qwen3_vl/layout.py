"""Qwen3-VL: Qwen2.5-VL's grids of patches."""

from ...layout import NO_GRAPHS, Layout
from ..qwen2_5_vl.layout import plan_grids

LAYOUT = Layout(
    "Qwen3VL",
    plan_grids,
    lambda _: {},
    towers={"qwen3_vl": 27, "qwen3_vl_vision": 27},
    decoders={"qwen3_vl_text": (32, 4096, 22016)},
    refused=NO_GRAPHS,
    processor="Qwen3VLImageOnlyProcessor",
    oldest_transformers=27,
)
