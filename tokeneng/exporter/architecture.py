"""Recognising a source's config, and writing the export's."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..cards import catalog
from ..checkpoint.config import model_type, without_mitigation
from ..checkpoint.privacy import portable
from ..modeling.layout import Layout
from ..modeling.settings import Depth, Settings
from .bundle import class_prefix
from .conversions import Conversion, find_conversion

SIZE_KEYS = ("num_hidden_layers", "hidden_size", "intermediate_size")
AUTO_MODELS = ("AutoModel", "AutoModelForImageTextToText", "AutoModelForMultimodalLM")


@dataclass
class Architecture:
    config: dict[str, Any]
    text: dict[str, Any]  # The decoder's part of it.
    family: str
    layout: Layout
    depth: Depth
    known: dict[str, Any]  # Its entry among the known models, if it has one.
    conversion: Conversion | None  # For a source in another layout than `config` describes.

    def modeling_file(self, method: str) -> str:
        return f"modeling_{model_type(method, self.family)}.py"

    def export_config(self, settings: Settings) -> dict[str, Any]:
        module, prefix = (
            self.modeling_file(settings.method).removesuffix(".py"),
            class_prefix(settings.method, self.family),
        )
        model = f"{prefix}ForConditionalGeneration"
        ours = {
            "model_type": model_type(settings.method, self.family),
            "architectures": [model],
            "auto_map": {"AutoConfig": f"{module}.{prefix}Config"} | dict.fromkeys(AUTO_MODELS, f"{module}.{model}"),
            "mitigation": {"method": settings.method, **asdict(settings)},
        }
        return ours | {key: value for key, value in portable(self.config).items() if key not in ours}


def recognise(config: dict[str, Any], name: str, folder: Path | None = None) -> Architecture:
    if "mitigation" in config:
        config = without_mitigation(config)
    if conversion := find_conversion(config, folder):
        config = conversion.config
    if (family := config.get("model_type")) not in catalog.FAMILIES:
        raise ValueError(
            f"{name} has the unsupported architecture '{family}'. Use one of: {', '.join(catalog.FAMILIES)}."
        )
    layout = catalog.layout(family)
    # Qwen2.5-VL's files give the decoder's settings at the top.
    text: dict[str, Any] = config.get("text_config") or {
        key: config[key] for key in (*SIZE_KEYS, "use_sliding_window") if key in config
    }
    text = {"model_type": next(iter(layout.decoders))} | text
    vision: dict[str, Any] = {"model_type": next(iter(layout.towers))} | (config.get("vision_config") or {})
    for part, own, supported in (("decoder", text, layout.decoders), ("vision tower", vision, layout.towers)):
        if own["model_type"] not in supported:
            raise ValueError(
                f"{name} has the unsupported {part} '{own['model_type']}'. "
                f"Use a model with one of: {', '.join(supported)}."
            )
    if text.get("use_sliding_window"):
        raise ValueError(f"{name} sets use_sliding_window, which is unsupported. Use a model without that.")
    sizes = [text.get(key, usual) for key, usual in zip(SIZE_KEYS, layout.decoders[text["model_type"]], strict=True)]
    depth = Depth(sizes[0], vision.get("depth") or vision.get("num_hidden_layers", layout.towers[vision["model_type"]]))
    known = [model for model in catalog.known_models().values() if (model["family"], model["sizes"]) == (family, sizes)]
    return Architecture(config, text, family, layout, depth, known[0] if known else {}, conversion)
