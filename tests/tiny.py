"""Tiny random checkpoints of each family, in the Hub's layouts, and the matrix of methods and families."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from tokenizers import Tokenizer
from transformers import CONFIG_MAPPING, AutoModelForImageTextToText

REFERENCE = Path(__file__).parent / "reference"
TINY_LLAVA = REFERENCE / "tiny-llava"

# A method joins every test with a line here and its plain version in plain.py.
METHODS = {
    "paint": {"start_layer": 1},
    "pai": {"start_layer": 1, "end_layer": 3, "boost_first_token": True},
    "seeme": {"layer": 2, "ratio": 0.3, "select": 5},
    "vcd": {},
    "dola": {"layers": [0, 1, 2]},
    "spin": {"ratio": 0.5},
    "fastv": {},
}

TEXT = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4}
TEXT |= {"model_type": "llama", "num_key_value_heads": 2, "vocab_size": 384, "pad_token_id": 321}
VISION = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4}
CLIP = VISION | {"model_type": "clip_vision_model", "image_size": 32, "patch_size": 8}
LLAVA = {"model_type": "llava", "image_token_index": 320, "text_config": TEXT, "vision_config": CLIP}
TILED = {"image_token_id": 320, "pad_token_id": 321, "scale_factor": 2, "text_config": TEXT}
TILED |= {"vision_config": VISION | {"image_size": 32, "patch_size": 4}}
PINPOINTS = [[32, 64], [64, 32], [64, 64], [96, 32], [32, 96]]

# A family joins every test with a line here.
FAMILIES = {
    "llava": LLAVA,
    "llava-siglip-qwen2": LLAVA
    | {"text_config": TEXT | {"model_type": "qwen2"}, "vision_config": CLIP | {"model_type": "siglip_vision_model"}}
    | {"vision_feature_select_strategy": "full", "vision_feature_layer": -1},
    "llava-mistral-window": LLAVA
    | {"text_config": TEXT | {"model_type": "mistral", "sliding_window": 64}, "vision_feature_layer": [-3, -2]}
    | {"vision_feature_select_strategy": "full"},
    "idefics3": {"model_type": "idefics3", **TILED},
    "smolvlm": {"model_type": "smolvlm", **TILED},
    "llava_next": LLAVA | {"model_type": "llava_next", "image_grid_pinpoints": PINPOINTS},
    "mplug_owl2": {"model_type": "mplug_owl2"},  # The official code's own tiny checkpoint.
}

SIGLIP = CLIP | {"model_type": "siglip_vision_model", "vision_use_head": False}
QWEN_TEXT = {key: value for key, value in TEXT.items() if key != "model_type"} | {"max_position_embeddings": 2048}
QWEN_VISION = {"depth": 3, "hidden_size": 32, "intermediate_size": 64, "num_heads": 4, "out_hidden_size": 64}
QWEN_VISION |= {"patch_size": 4, "spatial_merge_size": 2, "temporal_patch_size": 2}
QWEN = {"image_token_id": 320, "vision_start_token_id": 322, "vision_end_token_id": 323, "video_token_id": 324}
QWEN3_VISION = QWEN_VISION | {"num_position_embeddings": 16}
MROPE = {"rope_type": "default", "mrope_interleaved": True}
RECURRENT = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
RECURRENT |= {"linear_num_value_heads": 4, "full_attention_interval": 2, "head_dim": 32}
GEMMA = {"model_type": "gemma3_text", "head_dim": 16, "query_pre_attn_scalar": 24, "sliding_window": 64}
GEMMA |= {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
# As their published files have them. These need transformers 5.27.
NEWER = {
    "qwen2_5_vl": QWEN
    | QWEN_TEXT
    | {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}, "tie_word_embeddings": False}
    | {"bos_token_id": 1, "eos_token_id": 2}
    | {"vision_config": QWEN_VISION | {"window_size": 16, "fullatt_block_indexes": [2]}},
    "qwen3_vl": QWEN
    | {"text_config": QWEN_TEXT | {"head_dim": 16, "rope_scaling": MROPE | {"mrope_section": [4, 2, 2]}}}
    | {"vision_config": QWEN3_VISION | {"deepstack_visual_indexes": [0, 1]}},
    "qwen3_5": QWEN
    | {"text_config": QWEN_TEXT | RECURRENT | {"rope_parameters": MROPE | {"mrope_section": [2, 1, 1]}}}
    | {"vision_config": QWEN3_VISION},
    "gemma3": {"image_token_index": 320, "mm_tokens_per_image": 16, "tie_word_embeddings": False}
    | {"text_config": QWEN_TEXT | GEMMA, "vision_config": SIGLIP | {"patch_size": 4}},
    "internvl": {"image_token_id": 320, "image_seq_length": 16, "tie_word_embeddings": False}
    | {"text_config": TEXT | {"model_type": "qwen2"}}
    | {"vision_config": VISION | {"image_size": [32, 32], "patch_size": [4, 4], "use_qk_norm": True}},
    "llava_onevision": {"image_token_index": 320, "vision_aspect_ratio": "anyres_max_2"}
    | {"text_config": TEXT | {"model_type": "qwen2"}, "vision_config": SIGLIP, "image_grid_pinpoints": PINPOINTS},
}
HAS_NEWER = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27)
if HAS_NEWER:
    FAMILIES |= {name: {"model_type": name, **config} for name, config in NEWER.items()}

QWEN_IMAGES = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "merge_size": 2}
QWEN_IMAGES |= {"temporal_patch_size": 2, "min_pixels": 256, "max_pixels": 2400}
QWEN_TOKENS = {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>", "video_token": "<video>"}
SQUARE = {"size": {"height": 32, "width": 32}}
# Each family's processor, image processor and special tokens, and what its chat template writes for an image.
PROCESSORS = {
    "qwen2_5_vl": ("Qwen2_5_VL", QWEN_IMAGES, QWEN_TOKENS, "<|vision_start|><image><|vision_end|>"),
    "qwen3_vl": ("Qwen3VL", QWEN_IMAGES, QWEN_TOKENS, "<|vision_start|><image><|vision_end|>"),
    "qwen3_5": ("Qwen3VL", QWEN_IMAGES, QWEN_TOKENS, "<|vision_start|><image><|vision_end|>"),
    "gemma3": (
        "Gemma3",
        SQUARE | {"image_processor_type": "Gemma3ImageProcessor"},
        {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        "<start_of_image>",
    ),
    "internvl": (
        "InternVL",
        SQUARE | {"image_processor_type": "GotOcr2ImageProcessorFast", "max_patches": 2},
        {"start_image_token": "<img>", "end_image_token": "</img>", "video_token": "<video>"},
        "<image>",
    ),
    "llava_onevision": (
        "LlavaOnevision",
        SQUARE | {"image_processor_type": "LlavaOnevisionImageProcessor", "image_grid_pinpoints": PINPOINTS},
        {"video_token": "<video>"},
        "<image>",
    ),
}


def image_mark(processor, family):
    return PROCESSORS[family][3] if family in PROCESSORS else str(processor.image_token)


def photo(seed, width=48, height=40):
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 4, width // 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def hub_key(key, family):
    """The names that the Hub's LLaVA files use. Modern names would hide a missing rename."""
    if family in ("idefics3", "smolvlm", "qwen3_vl", "qwen3_5", "instructblip"):
        return key
    if family == "qwen2_5_vl":
        return key.replace("model.language_model.", "model.").replace("model.visual.", "visual.")
    if family == "internvl":
        key = key.replace("model.vision_tower.", "vision_tower.")
    key = re.sub(r"^model\.vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", key)
    key = key.replace("model.language_model.", "language_model.model.").replace("lm_head", "language_model.lm_head")
    return key.removeprefix("model.")


def write_newer_processor(folder, family):
    name, images, tokens, mark = PROCESSORS[family]
    named = {"processor_class": f"{name}Processor"}
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(tokens.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    tokens = tokens | dict.fromkeys(["image_token", "context_image_token"], "<image>")
    edit_json(folder / "tokenizer_config.json", extra_special_tokens=tokens, **named)
    template = json.loads((folder / "chat_template.json").read_text())["chat_template"]
    edit_json(folder / "chat_template.json", chat_template=template.replace("<image>", mark))
    (folder / "preprocessor_config.json").write_text(json.dumps(images | named))
    if family == "gemma3":
        edit_json(folder / "generation_config.json", cache_implementation="hybrid")


def write_processor(folder, config):
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.json", "generation_config.json"):
        shutil.copy(TINY_LLAVA / name, folder)
    if config["model_type"] in NEWER:
        write_newer_processor(folder, config["model_type"])
        return
    images = {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 32}, "crop_size": 32}
    name = {"llava": "Llava", "llava_next": "LlavaNext"}.get(config["model_type"], "Idefics3")
    processor = {
        "patch_size": 8,
        "num_additional_image_tokens": int(config["vision_config"].get("model_type") == "clip_vision_model"),
        "vision_feature_select_strategy": config.get("vision_feature_select_strategy", "default"),
    }
    if name == "LlavaNext":
        images |= {"image_processor_type": "LlavaNextImageProcessor", "image_grid_pinpoints": PINPOINTS}
    if name == "Idefics3":
        processor, sizes = {"image_seq_len": 16}, {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
        images = {"image_processor_type": "Idefics3ImageProcessor", **sizes}
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
        tokenizer.add_special_tokens(["<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *tiles])
        tokenizer.save(str(folder / "tokenizer.json"))
    named = {"processor_class": f"{name}Processor"}
    edit_json(folder / "tokenizer_config.json", **named)
    (folder / "preprocessor_config.json").write_text(json.dumps(images | named))
    (folder / "processor_config.json").write_text(json.dumps(processor | named))


def build_mplug_owl2(folder):
    shutil.copytree(REFERENCE / "mplug_owl2", folder, dirs_exist_ok=True)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(TINY_LLAVA / name, folder)
    return folder


def build(name, folder):
    if name == "mplug_owl2":
        return build_mplug_owl2(folder)
    config = json.loads(json.dumps(FAMILIES[name]))
    write_processor(folder, config)
    return write_model(name, config, folder)


def write_model(name, config, folder):
    (folder / "config.json").write_text(json.dumps(config))
    model = AutoModelForImageTextToText.from_config(CONFIG_MAPPING[config.pop("model_type")](**config))
    generator, weights = torch.Generator().manual_seed(0), {}
    for key, value in sorted((hub_key(k, name), v) for k, v in model.state_dict().items()):
        draw = torch.randn(value.shape, generator=generator)
        if value.dim() == 1:
            weights[key] = 0.2 * draw + key.endswith("weight")
        else:
            weights[key] = draw * (1.0 if "embed_tokens" in key else 1.3 * value[0].numel() ** -0.5)
        if name == "qwen3_5" and re.search(r"language_model.*(?<!linear_attn\.)norm\.weight", key):
            weights[key] -= 1  # These norms add 1 to their weights.
        if key.endswith("A_log"):
            weights[key] -= 3  # A state that fades slowly, so that the image still counts in the answer.
        if "lm_head" in key:
            weights[key][320:] = 0  # Keeps image placeholders out of answers.
    if name == "qwen3_5":
        weights["mtp.fc.weight"] = torch.zeros(4, 4)  # A draft head, which transformers does not load.
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder
