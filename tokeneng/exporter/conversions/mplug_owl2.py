"""mPLUG-Owl2 as X-PLUG/mPLUG-Owl saves it. Its weights keep their names; its config and processor are rewritten."""

from pathlib import Path
from typing import Any

from ...plumbing.files import write_json
from .base import CLIP_COLOURS, Conversion

SIZES = {"hidden_size": 1024, "num_attention_heads": 16, "layer_norm_eps": 1e-6}
TOWER = SIZES | {"intermediate_size": 4096, "num_hidden_layers": 24, "image_size": 448, "patch_size": 14}
ABSTRACTOR = SIZES | {"intermediate_size": 2816, "num_hidden_layers": 6, "num_learnable_queries": 64}
# Options that later models of this name turn the other way.
FIXED = {"use_cls_token": True, "use_post_layernorm": True, "add_v2t_pos_emb": False, "hidden_act": "quick_gelu"}


class MplugOwl2(Conversion):
    placeholder = "<|image|>"

    @staticmethod
    def applies(config: dict[str, Any]) -> bool:
        return config.get("model_type") == "mplug_owl2" and "text_config" not in config

    def __init__(self, config: dict[str, Any], folder: Path | None) -> None:
        super().__init__(config, folder)
        tower, abstractor = (
            (config.get("visual_config") or {}).get(part, {}) for part in ("visual_model", "visual_abstractor")
        )
        if odd := [
            key for part in (tower, abstractor) for key, value in FIXED.items() if part.get(key, value) != value
        ]:
            raise ValueError(
                f"This mPLUG-Owl2 variant has an unsupported {odd[0]}. Use mplug-owl2 or a fine-tune of it."
            )
        self.config |= {
            "model_type": "mplug_owl2",
            "vision_config": {key: tower.get(key, value) for key, value in TOWER.items()},
            "abstractor": {key: abstractor.get(key, value) for key, value in ABSTRACTOR.items()},
        }

    def write_processor(self, folder: Path) -> None:
        size = self.config["vision_config"]["image_size"]
        images = {"image_processor_type": "CLIPImageProcessor", "resample": 3, **CLIP_COLOURS}
        images |= {"size": {"shortest_edge": size}, "crop_size": {"height": size, "width": size}}
        write_json(folder / "preprocessor_config.json", images)
        # LLaVA's processor counts one token for a patch as large as the image, and then one for each query.
        counts = {"patch_size": size, "num_additional_image_tokens": self.config["abstractor"]["num_learnable_queries"]}
        options = {"image_token": self.placeholder, "vision_feature_select_strategy": "full"}
        write_json(folder / "processor_config.json", counts | options)
        self.write_tokenizer(folder)
        self.write_template(folder, "", "")
