"""The processor's and the tokenizer's files, and the vocabulary that the loop guard reads."""

import base64
import json
import re
import shutil
import zlib
from pathlib import Path

from ..files import fill_in, read_json, write_json
from .architecture import Architecture, without_foreign_keys
from .source import Source

PROCESSOR_FILE = re.compile(
    r"(tokenizer|vocab|added_tokens|special_tokens_map|chat_template|(tokenizer|generation|(pre)?processor)_config)\.json"
    r"|tokenizer\.model|merges\.txt|(chat_template|additional_chat_templates/[\w-]+)\.jinja"
)
# Files that can change what a checkpoint loads as.
LOADABLE = re.compile(
    rf"(pytorch_)?model[^/]*\.(safetensors|bin|json|py)|adapter_[^/]*|custom_generate/.*|{PROCESSOR_FILE.pattern}"
)
CONFIGS = ("tokenizer_config.json", "preprocessor_config.json", "processor_config.json")


def copy_small_files(source: Source, folder: Path) -> None:
    """Copy the processor's and the licence files, less any pointer to the source's own code or machine."""
    names = [name for name in source.files if PROCESSOR_FILE.fullmatch(name)] + source.licence_files()
    origin = source.download(["config.json", *names])
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(origin / name, folder / name)
        if name in CONFIGS and (clean := without_foreign_keys(content := read_json(origin / name))) != content:
            write_json(folder / name, clean)


def complete_processor(folder: Path, architecture: Architecture, method: str) -> None:
    """Add what older saves leave out. Without it AutoProcessor gives a bare tokenizer, or miscounts image tokens."""
    if not any((folder / name).exists() for name in CONFIGS[1:]) or not (folder / CONFIGS[0]).exists():
        raise ValueError("The source lacks its processor's files. Add them with `processor.save_pretrained(folder)`.")
    defaults = architecture.layout.processor_defaults(architecture.config)
    if own := architecture.layout.processor:
        defaults["auto_map"] = {"AutoProcessor": architecture.modeling_file(method).removesuffix("py") + own}
    fill_in(folder / "processor_config.json", defaults)


def pack_vocabulary(folder: Path) -> str:
    """Each token's text as it reads inside an answer, in the form that `unpack_vocabulary` takes."""
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception:  # The library raises nothing narrower.
        raise ValueError(
            "The loop guard needs the source's tokenizer.json, which is missing or damaged. "
            "Add it with `tokenizer.save_pretrained(folder)`, or pass --set stop_on_repeat=false."
        ) from None
    anchor = tokenizer.encode("a", add_special_tokens=False).ids  # A token decoded alone loses its leading space.
    start, tokens = len(tokenizer.decode(anchor)), range(max(tokenizer.get_vocab().values()) + 1)
    texts = [tokenizer.decode([*anchor, token])[start:] for token in tokens]
    # Pieces of a character all decode to U+FFFD, and must not compare equal.
    texts = [text.replace("\ufffd", f"\ufffd{token}\ufffd") for token, text in enumerate(texts)]
    return base64.b64encode(zlib.compress(json.dumps(texts, separators=(",", ":")).encode())).decode()
