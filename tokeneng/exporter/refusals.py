"""What training, merging and quantising tools leave in a checkpoint, and an export could not honour."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from ..modeling.decoding import first_set
from .architecture import Architecture

OTHER_DECODING = (
    "assistant_early_exit",
    "constraints",
    "dola_layers",
    "force_words_ids",
    "guidance_scale",
    "num_beam_groups",
    "penalty_alpha",
    "prefill_chunk_size",
    "prompt_lookup_num_tokens",
    "token_healing",
    "use_mtp",
)
KNOWN_PART = re.compile(
    r"(model\.)?(language_model|text_model|vision_tower|vision_model|multi_modal_projector|connector|image_newline"
    r"|lm_head|embed_tokens|layers|norm|visual_abstractor|visual|mtp|qformer|query_tokens|language_projection)\b"
)
LAYER_WEIGHT = re.compile(r"(model\.)?(language|text)_model\.(model\.)?layers\.(?P<layer>\d+)\.(?P<name>.+)")
PLAIN_WEIGHTS = r"(self_attn\.[qkvo]_proj|mlp\.(gate|up|down)_proj|\w+_layernorm)\.weight|.*\.inv_freq"
OTHER_WEIGHTS = r"self_attn\.[qk]_norm\.weight|linear_attn\..*"  # Of the Qwen3 and Gemma 3 decoders.


def check_config(config: Mapping[str, Any], name: str, onnx: bool) -> None:
    text = config.get("text_config") or {}
    quantised = config.get("quantization_config") or text.get("quantization_config")
    if False in (config.get("is_causal"), text.get("is_causal")):
        raise ValueError(f"{name} sets is_causal to false, and the methods need a causal decoder. Use a causal model.")
    if text.get("use_bidirectional_attention") or text.get("attn_logit_softcapping"):
        raise ValueError(f"{name} sets use_bidirectional_attention or attn_logit_softcapping. Use a model without.")
    if "transformers_weights" in config:
        raise ValueError(f"{name} names its weights in transformers_weights. Save it again with `save_pretrained`.")
    if config.get("quantization"):
        raise ValueError(f"{name} has MLX's `quantization`, which transformers cannot load. Export its base model.")
    if quantised and onnx:
        raise ValueError(f"{name} has a quantization_config. For ONNX, export its base model with --quantize int8.")


def check_generation(generation: Mapping[str, Any], name: str) -> None:
    key = first_set(generation, OTHER_DECODING)
    if generation.get("cache_implementation") not in (None, "dynamic", "static", "hybrid"):
        key = "cache_implementation"
    if key:
        raise ValueError(f"The methods cannot follow {name}'s {key}. Remove that from its generation_config.json.")


def layer_weights(text: Mapping[str, Any]) -> re.Pattern[str]:
    """The names of the weights that a decoder layer has a place for."""
    names = [PLAIN_WEIGHTS]
    kind = text["model_type"]
    if kind.startswith(("qwen3", "gemma3")):
        names.append(OTHER_WEIGHTS)
    if kind.startswith("qwen2"):
        names.append(r"self_attn\.[qkv]_proj\.bias")
    if text.get("attention_bias"):
        names.append(r"self_attn\.[qkvo]_proj\.bias")
    if text.get("mlp_bias"):
        names.append(r"mlp\.\w+\.bias")
    return re.compile("|".join(names))


def check_weight_names(keys: Iterable[str], architecture: Architecture, name: str) -> None:
    """Loading makes the complete check. This one needs no model, and spares the owner a useless export."""
    text = architecture.text
    quantised = architecture.config.get("quantization_config") or text.get("quantization_config")
    expected = layer_weights(text)
    for key in keys:
        if re.search(r"\.(lora_\w+|base_layer|modules_to_save)\.", key):
            raise ValueError(
                f"{name} holds an unmerged adapter's weight, {key}. Export the adapter's own folder, "
                "or save the result of `merge_and_unload`."
            )
        has_place = bool(KNOWN_PART.match(key))
        if layer := LAYER_WEIGHT.fullmatch(key):
            has_place = int(layer["layer"]) < architecture.depth.decoder
            has_place = has_place and bool(quantised or expected.fullmatch(layer["name"]))
        if not has_place:
            raise ValueError(
                f"The model in {name}'s config.json has no place for the weight {key}. "
                "Correct the config, or save the unwrapped model with `save_pretrained`."
            )
