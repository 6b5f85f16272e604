"""Qwen3.5: Qwen2.5-VL's grids of patches, and a decoder in which three layers of four are recurrent."""

from ...layout import NO_GRAPHS, Layout
from ..qwen2_5_vl.layout import plan_grids

UNRANKED = "most of its layers are recurrent, and have no attention to rank tokens by. Use check, paint, pai or vcd."

LAYOUT = Layout(
    "Qwen3_5",
    plan_grids,
    lambda _: {},
    towers={"qwen3_5": 27, "qwen3_5_vision": 27},
    decoders={"qwen3_5_text": (32, 4096, 12288)},
    refused={**NO_GRAPHS, "seeme": UNRANKED, "fastv": UNRANKED},
    processor="Qwen3_5ImageOnlyProcessor",
    oldest_transformers=27,
    reasons=True,
)
