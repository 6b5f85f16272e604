"""PEFT adapters: finding an adapter's base model, and merging the two."""

import logging
import shutil
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..checkpoint.weights import plain_key
from ..plumbing.files import read_json, write_json
from .shards import MODEL_FILES
from .source import ADAPTER, Source, find_source

PREFIX = "base_model.model."
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")


def find_base(adapter: Source) -> Source:
    """As in transformers, a model in the adapter's own folder comes before the one that it names."""
    config = read_json(adapter.path(ADAPTER))
    if not config.get("peft_type") or not any(name in adapter.files for name in WEIGHT_FILES):
        raise ValueError(f"The PEFT adapter in {adapter.name} lacks its weights or its peft_type. Save it again.")
    if "non_lora_trainables.bin" in adapter.files:
        raise ValueError(
            f"The adapter {adapter.name} has non_lora_trainables.bin, which PEFT does not read. "
            "Merge it with its trainer's own script, and export the result."
        )
    if not find_spec("peft"):
        raise ImportError(f"{adapter.name} is a PEFT adapter, and merging it needs peft. Run: pip install peft")
    if "config.json" in adapter.files and any(name in adapter.files for name in MODEL_FILES):
        logging.getLogger("tokeneng").warning(
            "%s holds a model and an adapter, which are merged. If they were before, remove %s.", adapter.name, ADAPTER
        )
        return adapter
    name = config.get("base_model_name_or_path") or "?"
    places = [] if adapter.folder is None else [adapter.folder, *adapter.folder.parents[:2]]
    nearby = [place / name for place in (Path(), *places) if (place / name / "config.json").is_file()]
    try:
        return find_source(nearby[0]) if nearby else find_source(name, config.get("revision"))
    except (ValueError, OSError) as error:
        raise ValueError(
            f"The base model of the adapter {adapter.name} cannot be had. {error} "
            f"Its name is base_model_name_or_path in {ADAPTER}."
        ) from None


def current_name(key: str, modules: dict[str, str]) -> str:
    """An adapter keeps the module names of the transformers release that trained it."""
    parts = key.removeprefix(PREFIX).split(".")
    for count in range(len(parts) - 1, 0, -1):
        if module := modules.get(plain_key(".".join([*parts[:count], ""]))):
            return PREFIX + ".".join([module, *parts[count:]])
    return key


def apply_adapter(model: Any, adapter: Source) -> Any:
    """The merged model. PEFT itself only warns when an adapter's weights find no place."""
    import torch
    from peft import PeftConfig, PeftModel, load_peft_weights, set_peft_model_state_dict

    folder = adapter.download([ADAPTER, next(name for name in WEIGHT_FILES if name in adapter.files)])
    config: Any = PeftConfig.from_pretrained(str(folder))
    saved = load_peft_weights(str(folder), device="cpu")
    modules = {plain_key(f"{name}."): name for name, _ in model.named_modules()}
    weights = {current_name(key, modules): value for key, value in saved.items()}
    if weights.keys() != saved.keys() and (
        targets := [key.partition(".lora_")[0] for key in weights if ".lora_" in key]
    ):
        config.target_modules = {name.removeprefix(PREFIX) for name in targets}
    tables = {key: value for key, value in weights.items() if "embed_tokens" in key or "lm_head" in key}
    if sizes := [len(value) for key, value in tables.items() if "lora_" not in key and key.endswith(".weight")]:
        model.resize_token_embeddings(sizes[0], mean_resizing=False)  # Training may have added tokens.
    head = model.get_output_embeddings()
    tuned = PeftModel(model, config)
    report: Any = set_peft_model_state_dict(tuned, weights)
    if stray := [*report.unexpected_keys, *(key for key in report.missing_keys if ".default" in key)]:
        raise ValueError(f"its weights and the model's differ at {stray[0]}")
    if tables:  # Merging into one of two tied matrices would change both.
        head.weight = torch.nn.Parameter(head.weight.clone())
        model.config.tie_word_embeddings = model.config.text_config.tie_word_embeddings = False
    return tuned.merge_and_unload(safe_merge=True)


def merge_adapter(adapter: Source, folder: Path) -> None:
    """Replace the weights of an export that has just been written, whose code is therefore ours."""
    from transformers import AutoModelForImageTextToText

    config = read_json(folder / "config.json")
    if "quantization_config" in config:
        raise ValueError(
            f"The base model of the adapter {adapter.name} is quantised, and merging would round the adapter away. "
            f"Name the unquantised model in {ADAPTER}."
        )
    model = AutoModelForImageTextToText.from_pretrained(folder, trust_remote_code=True, dtype="auto")
    try:
        with warnings.catch_warnings(action="ignore"):
            model = apply_adapter(model, adapter)
    except (ValueError, RuntimeError, AttributeError, TypeError, KeyError, NotImplementedError) as error:
        raise ValueError(
            f"The adapter {adapter.name} cannot be merged ({str(error)[:250]}). "
            f"Use a LoRA or another that changes weights, and check the base model in {ADAPTER}."
        ) from None
    model.save_pretrained(folder / "merged", max_shard_size="5GB")
    for path in list(folder.glob("*.safetensors*")):
        path.unlink()
    for path in list(folder.glob("merged/*.safetensors*")):
        path.rename(folder / path.name)
    shutil.rmtree(folder / "merged")
    is_tied = getattr(model.config.text_config, "tie_word_embeddings", model.config.tie_word_embeddings)
    text = {"vocab_size": model.config.text_config.vocab_size, "tie_word_embeddings": is_tied}
    config |= {"text_config": config["text_config"] | text} if "text_config" in config else text
    config |= {"tie_word_embeddings": model.config.tie_word_embeddings}
    write_json(folder / "config.json", config)
