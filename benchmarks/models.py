"""The models that are timed: real SmolVLM, and random LLaVAs and Qwens in the Hub's layout."""

import json
import re

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForImageTextToText

import tokeneng
from tokeneng.cards import catalog

CLIP = {"model_type": "clip_vision_model", "hidden_size": 1024, "intermediate_size": 4096, "image_size": 336}
CLIP |= {"num_attention_heads": 16, "num_hidden_layers": 24, "patch_size": 14}
VICUNA = {"model_type": "llama", "max_position_embeddings": 8192, "rms_norm_eps": 1e-5, "vocab_size": 32064}
LLAVA = {"model_type": "llava", "image_token_index": 32000, "text_config": VICUNA, "vision_config": CLIP}
PINPOINTS = [[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]]
QWEN = {"model_type": "qwen2_5_vl", "image_token_id": 32000, "tie_word_embeddings": False, "vocab_size": 152064}
QWEN |= {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "num_attention_heads": 28}
QWEN |= {"num_key_value_heads": 4, "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}}
QWEN_TOWER = {"hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16, "out_hidden_size": 3584}
QWEN_PIXELS = 1300 * 28 * 28  # About 1,300 visual tokens.
RANDOM = {
    "llava-7b": LLAVA,
    "llava-next-7b": LLAVA | {"model_type": "llava_next", "image_grid_pinpoints": PINPOINTS},
    "llava-quarter": LLAVA
    | {"text_config": VICUNA | {"hidden_size": 1024, "intermediate_size": 2752, "num_attention_heads": 8}}
    | {"vision_config": CLIP | {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4}},
    "qwen-7b": QWEN | {"vision_config": QWEN_TOWER},
    "qwen-quarter": QWEN
    | {"hidden_size": 896, "intermediate_size": 4736, "num_attention_heads": 7, "num_key_value_heads": 1}
    | {"vision_config": {"hidden_size": 320, "intermediate_size": 855, "num_heads": 4, "out_hidden_size": 896}},
}
REAL = {"smolvlm": "HuggingFaceTB/SmolVLM-256M-Instruct"}
LONGEST_EDGE = 1024  # SmolVLM then makes five tiles.
FIRST_METHODS = [method for method in catalog.METHODS if method != catalog.CHECK]  # checking.py times the self-check.
# 35 tokens stand before the image, as with LLaVA's system prompt.
TEMPLATE = (
    "{{ 'w3 ' * 35 }}{% for part in messages[0].content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
)


def write_processor(folder, config):
    vocabulary = {f"w{index}": index for index in range(32000)} | {"<image>": 32000, "<pad>": 32001}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<image>", "<pad>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    anyres = config["model_type"] == "llava_next"
    files = {
        "config": config,
        "generation_config": {"eos_token_id": 2, "pad_token_id": 32001},
        "tokenizer_config": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "pad_token": "<pad>",
            "padding_side": "left",
        },
        "processor_config": {"processor_class": f"Llava{'Next' * anyres}Processor", "patch_size": 14}
        | {"num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"},
        "preprocessor_config": {"size": {"shortest_edge": 336}, "crop_size": 336, "image_grid_pinpoints": PINPOINTS}
        | {"image_processor_type": f"{'LlavaNext' if anyres else 'CLIP'}ImageProcessor"},
    }
    if config["model_type"] == "qwen2_5_vl":
        files["tokenizer_config"]["extra_special_tokens"] = {"image_token": "<image>"}
        files["processor_config"] = {"processor_class": "Qwen2_5_VLProcessor"}
        sizes = {"min_pixels": QWEN_PIXELS, "max_pixels": 2 * QWEN_PIXELS}
        files["preprocessor_config"] = {"image_processor_type": "Qwen2VLImageProcessor", **sizes}
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def write_weights(folder, config):
    with torch.device("meta"):
        options = json.loads(json.dumps({key: value for key, value in config.items() if key != "model_type"}))
        shapes = AutoModelForImageTextToText.from_config(CONFIG_MAPPING[config["model_type"]](**options)).state_dict()
    generator, shards, weight_map, size = torch.Generator().manual_seed(0), [{}, {}, {}], {}, 0
    largest = max(value.numel() for value in shapes.values())
    noise = (0.02 * torch.randn(2 * largest, generator=generator)).bfloat16()  # Each weight is a slice of this.
    total = sum(value.numel() for value in shapes.values())
    for key, value in shapes.items():
        key = re.sub(r"^model\.vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", key)
        if config["model_type"] != "qwen2_5_vl":
            key = key.replace("model.language_model", "language_model.model")
            key = key.replace("lm_head", "language_model.lm_head").removeprefix("model.")
        shards[3 * size // total][key] = value.shape
        size += value.numel()
    for number, shard in enumerate(shards, 1):
        name, weights = f"model-{number:05}-of-00003.safetensors", {}
        for key, shape in shard.items():
            start = int(torch.randint(len(noise) - shape.numel(), (), generator=generator))
            weights[key] = noise[start : start + shape.numel()].view(shape) + ("norm" in key and "weight" in key)
        save_file(weights, folder / name, {"format": "pt"})
        weight_map |= dict.fromkeys(weights, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def source(name, work):
    """A model's Hub id or folder. Random weights are written once, and reused."""
    if name in REAL:
        return REAL[name]
    folder = work / name
    if not (folder / "model.safetensors.index.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        write_processor(folder, RANDOM[name])
        write_weights(folder, RANDOM[name])
    return folder


def export(name, method, work, changes=(), **options):
    """An export with the paper's settings. The quarter-width model takes the 7B's."""
    settings = {"layer": 14} if method == "seeme" and name == "llava-quarter" else {}
    settings |= {"stop_on_repeat": True} if method in ("paint", "pai") else {}
    folder = work / "-".join([name, method, *changes, *filter(None, options.values())])
    options |= {"settings": settings | dict(changes), "preset": "paper", "link": name in RANDOM, "force": True}
    return tokeneng.export(source(name, work), method, folder, **options)


def on_weights_of(stock, folder):
    """An export's model on the stock model's own tensors, since two copies of a 7B model would not fit."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=True)
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(config, trust_remote_code=True, dtype=stock.dtype)
    model.load_state_dict(stock.state_dict(), assign=True)
    for name, buffer in stock.named_buffers():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, buffer)
    model.generation_config = stock.generation_config
    return model.eval()
