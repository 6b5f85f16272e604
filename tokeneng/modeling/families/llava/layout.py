"""LLaVA in the llava-hf layout: one crop for each image."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...layout import Layout, Plan


def patches_per_crop(config: Any) -> int:
    vision = config.vision_config
    has_cls, drops_first = vision.model_type == "clip_vision_model", config.vision_feature_select_strategy == "default"
    return (vision.image_size // vision.patch_size) ** 2 + has_cls - drops_first


def plan_whole_images(config: Any, rows: Sequence[Sequence[int]], inputs: Mapping[str, Any]) -> list[Plan]:
    return [Plan([index], list(range(patches_per_crop(config)))) for index in range(len(inputs["pixel_values"]))]


def processor_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    vision = config.get("vision_config") or {}
    has_cls = vision.get("model_type") != "siglip_vision_model"
    usual_patch = 14 if not vision else 32 if has_cls else 16  # What transformers assumes.
    return {
        "processor_class": "LlavaProcessor",
        "patch_size": vision.get("patch_size", usual_patch),
        "num_additional_image_tokens": int(has_cls),
        "vision_feature_select_strategy": config.get("vision_feature_select_strategy", "default"),
    }


LAYOUT = Layout(
    "Llava", plan_whole_images, processor_defaults, towers={"clip_vision_model": 12, "siglip_vision_model": 12}
)
