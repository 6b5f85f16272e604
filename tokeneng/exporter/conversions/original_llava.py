"""LLaVA-1.5 as haotian-liu/LLaVA saves it: a flat config, other key names, and usually no vision tower."""

from pathlib import Path
from typing import Any

from ...plumbing.files import read_json, write_json
from ..source import find_source, looks_like_hub_id
from .base import CLIP_COLOURS, Conversion

SYSTEM = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions. "
)
PREFIXES = {
    "model.mm_projector.0.": "multi_modal_projector.linear_1.",
    "model.mm_projector.2.": "multi_modal_projector.linear_2.",
    "model.vision_tower.vision_tower.": "vision_tower.",
    "": "language_model.",
}
# Each option's default in the authors' code, and the values that LLaVA-1.5's architecture covers.
OPTIONS: dict[str, tuple[Any, tuple[Any, ...]]] = {
    "model_type": ("llava", ("llava", "llava_llama")),
    "mm_projector_type": ("linear", ("mlp2x_gelu",)),
    "image_aspect_ratio": (None, (None, "pad", "square")),
    "mm_use_im_start_end": (False, (False,)),
    "mm_vision_select_feature": ("patch", ("patch", "cls_patch")),
}


class OriginalLlava(Conversion):
    rewrites_weights, placeholder = True, "<image>"

    @staticmethod
    def applies(config: dict[str, Any]) -> bool:
        return "mm_vision_tower" in config and "text_config" not in config

    def __init__(self, config: dict[str, Any], folder: Path | None) -> None:
        super().__init__(config, folder)
        for key, (default, supported) in OPTIONS.items():
            if (value := config.get(key, default)) not in supported:
                raise ValueError(
                    f"This LLaVA has the unsupported {key} {value!r}. Use LLaVA-1.5, or its llava-hf version."
                )
        name = str(config["mm_vision_tower"])
        if not (local := folder and (folder / name).is_dir()) and not looks_like_hub_id(name):
            raise ValueError(f"The vision tower '{name}' was not found. Set mm_vision_tower to a Hub id or a folder.")
        self.tower = find_source(folder / name if folder and local else name)
        tower = read_json(self.tower.path("config.json"))
        if tower.get("model_type") not in ("clip", "clip_vision_model"):
            raise ValueError(f"The vision tower '{name}' is not CLIP. Use a model with a CLIP tower.")
        vision = {"image_size": 224, "patch_size": 32} | (
            tower.get("vision_config_dict") or tower.get("vision_config", tower)
        )
        self.pads = config.get("image_aspect_ratio") == "pad"
        self.config |= {
            "model_type": "llava",
            "vision_config": vision | {"model_type": "clip_vision_model"},
            "vision_feature_layer": config.get("mm_vision_select_layer", -2),
            "vision_feature_select_strategy": "full"
            if config.get("mm_vision_select_feature") == "cls_patch"
            else "default",
        }

    def rename(self, key: str) -> str | None:
        old = next(prefix for prefix in PREFIXES if key.startswith(prefix))
        return None if key.endswith((".inv_freq", ".position_ids")) else PREFIXES[old] + key.removeprefix(old)

    def write_processor(self, folder: Path) -> None:
        assert self.tower is not None
        size, name = self.config["vision_config"]["image_size"], "preprocessor_config.json"
        own = read_json(self.tower.path(name)) if name in self.tower.files else {}
        images = {"image_processor_type": "LlavaImageProcessor", "do_pad": self.pads, "resample": 3}
        images |= {"size": {"shortest_edge": size}, "crop_size": {"height": size, "width": size}}
        write_json(folder / name, images | {key: own.get(key, value) for key, value in CLIP_COLOURS.items()})
        self.write_tokenizer(folder)
        self.write_template(folder, SYSTEM, "\n")
