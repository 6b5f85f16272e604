"""InternVL in transformers' layout: an image is one unbroken run of tokens, for its tiles and then its overview."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from ...layout import DECODERS, NO_GRAPHS, Layout, Plan


def plan_runs(config: Any, rows: Sequence[Sequence[int]], inputs: Mapping[str, Any]) -> list[Plan]:
    runs = [len(list(run)) for row in rows for token, run in groupby(row) if token == config.image_token_id]
    tiles = list(range(len(inputs["pixel_values"])))
    plans = []
    for length in (*runs, len(tiles) * config.image_seq_length):  # Any tiles that are left fit no run.
        own, tiles = tiles[: length // config.image_seq_length], tiles[length // config.image_seq_length :]
        plans += [Plan(own, list(range(len(own) * config.image_seq_length)))] if own else []
    return plans


LAYOUT = Layout(
    "InternVL",
    plan_runs,
    lambda config: {"image_seq_length": config.get("image_seq_length", 256)},
    towers={"internvl_vision": 24},
    decoders={"qwen2": DECODERS["qwen2"], **DECODERS},
    refused=NO_GRAPHS,
    processor="InternVLImageOnlyProcessor",
    oldest_transformers=27,
)
