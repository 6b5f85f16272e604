"""The processor's and the tokenizer's files."""

import logging
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..checkpoint.privacy import SETTINGS_FILE, portable
from ..modeling.chat import NO_TEMPLATE, check_longest_edge, sizes_within
from ..modeling.settings import Settings
from ..plumbing.files import fill_in, read_json, write_json
from .architecture import Architecture
from .source import Source

PROCESSOR_FILE = re.compile(
    r"(tokenizer|vocab|added_tokens|special_tokens_map|chat_template|(tokenizer|generation|(pre)?processor)_config)\.json"
    r"|qformer_tokenizer/((tokenizer|added_tokens|special_tokens_map|tokenizer_config)\.json|vocab\.txt)"
    r"|tokenizer\.model|merges\.txt|(chat_template|additional_chat_templates/[\w-]+)\.jinja"
)
# Files that can change what a checkpoint loads as.
LOADABLE = re.compile(
    rf"(pytorch_)?model[^/]*\.(safetensors|bin|json|py)|adapter_[^/]*|custom_generate/.*|things\.txt"
    rf"|{PROCESSOR_FILE.pattern}"
)
CONFIGS = ("tokenizer_config.json", "preprocessor_config.json", "processor_config.json")


def copy_small_files(sources: Sequence[Source], folder: Path) -> None:
    """Copy the processor's and the licence files, less what is private. A later source's replace an earlier one's."""
    for source in sources:
        names = [name for name in source.files if PROCESSOR_FILE.fullmatch(name)] + source.licence_files()
        if any(name.startswith("chat_template") for name in names):
            for path in list(folder.glob("chat_template.*")):
                path.unlink()
        origin = source.download(names) if names else folder
        for name in names:
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(origin / name, folder / name)
            if SETTINGS_FILE.fullmatch(name) and (clean := portable(content := read_json(origin / name))) != content:
                write_json(folder / name, clean)


def swap_classes(config: dict[str, Any], swaps: Mapping[str, str]) -> dict[str, Any]:
    """A processor's config with other classes named. They read no video, so its settings go."""
    swapped = dict(config)
    for key, value in config.items() if swaps else ():
        if key == "video_processor":
            del swapped[key]
        elif key == "image_processor":
            swapped[key] = swap_classes(value, swaps)
        elif key in ("processor_class", "image_processor_type"):
            swapped[key] = swaps.get(value, value)
    return swapped


def complete_processor(folder: Path, architecture: Architecture, method: str) -> None:
    """Add what older saves leave out, and count image tokens as the model does, whatever a processor was saved with."""
    if not any((folder / name).exists() for name in CONFIGS[1:]) or not (folder / CONFIGS[0]).exists():
        raise ValueError("The source lacks its processor's files. Add them with `processor.save_pretrained(folder)`.")
    for path in (folder / name for name in CONFIGS if (folder / name).exists()):
        if (swapped := swap_classes(content := read_json(path), architecture.layout.processor_swaps)) != content:
            write_json(path, swapped)
    if architecture.layout.chat_template and not any(folder.glob("chat_template.*")):
        (folder / "chat_template.jinja").write_text(architecture.layout.chat_template, encoding="utf-8")
    if architecture.layout.reasons:
        add_end_of_turn(folder, architecture)
    defaults = architecture.layout.processor_defaults(architecture.config)
    if own := architecture.layout.processor:
        defaults.setdefault("processor_class", own)
        defaults["auto_map"] = {"AutoProcessor": architecture.modeling_file(method).removesuffix("py") + own}
    fill_in(folder / "processor_config.json", defaults)
    saved = read_json(folder / "processor_config.json")
    if (counted := saved | {key: value for key, value in defaults.items() if key != "processor_class"}) != saved:
        write_json(folder / "processor_config.json", counted)


def add_end_of_turn(folder: Path, architecture: Architecture) -> None:
    """Make `generate` stop at the tokenizer's end token too. A fine-tune would run on into turns of its own."""
    from tokenizers import Tokenizer

    end = read_json(folder / "tokenizer_config.json").get("eos_token")
    if not (isinstance(end, str) and (folder / "tokenizer.json").exists()):
        return
    path = folder / "generation_config.json"
    generation = read_json(path) if path.exists() else {}
    known = generation.get("eos_token_id", architecture.text.get("eos_token_id", []))
    known = known if isinstance(known, list) else [known]
    if (token := Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id(end)) not in known:
        write_json(path, generation | {"eos_token_id": [one for one in (token, *known) if one is not None]})


def store_longest_edge(folder: Path, edge: int) -> None:
    """transformers keeps an image processor's settings in a file of their own, or within the processor's."""
    configs = {folder / name: read_json(folder / name) for name in CONFIGS[1:] if (folder / name).exists()}
    images = [config.get("image_processor", config) for config in configs.values()]
    sized = [one for one in images if str(one.get("image_processor_type")).startswith(("Idefics3", "Qwen2VL"))]
    check_longest_edge(edge, is_sized=bool(sized))
    for settings in sized:
        settings["size"] = sizes_within(edge, settings)
        for name in ("min_pixels", "max_pixels"):
            settings.pop(name, None)
    for path, config in configs.items():
        write_json(path, config)


def check_text_files(folder: Path, settings: Settings) -> None:
    """The loop guard and the self-check read answers with the tokenizer, and the check asks in the chat template."""
    from tokenizers import Tokenizer

    configs = [read_json(folder / name) for name in CONFIGS if (folder / name).exists()]
    if not (any(folder.glob("chat_template.*")) or any(config.get("chat_template") for config in configs)):
        if settings.checks:
            raise ValueError("The self-check needs a chat template, and the source has none. Add chat_template.jinja.")
        logging.getLogger("tokeneng").warning(NO_TEMPLATE)
    if not (settings.checks or getattr(settings, "stop_on_repeat", False)):
        return
    try:
        Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception:  # The library raises nothing narrower.
        raise ValueError(
            f"The {'self-check' if settings.checks else 'loop guard'} needs the source's tokenizer.json, which is "
            "missing or damaged. Add it with `tokenizer.save_pretrained(folder)`"
            + ("." if settings.checks else ", or pass --set stop_on_repeat=false.")
        ) from None
