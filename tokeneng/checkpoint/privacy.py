"""Keeping credentials, local paths and pointers to other code out of what is exported and published."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..plumbing.files import read_json
from .weights import read_header

# Through these keys, loading a checkpoint runs code.
CODE_KEYS = {"auto_map", "custom_pipelines", "_attn_implementation", "attn_implementation"}
CODE_KEYS |= {"_attn_implementation_internal", "_experts_implementation", "experts_implementation"}
CODE_KEYS |= {"configuration_files", "audio_tokenizer", "audio_tokenizer_name_or_path"}
LOCAL_KEYS = {"_name_or_path", "name_or_path", "cache_dir"}
LOCAL_KEYS |= {"tokenizer_file", "vocab_file", "merges_file", "special_tokens_map_file"}
SECRET_KEY = re.compile(
    r"_?((use_)?auth_?|hf_(hub_)?|(push_to_)?hub_|access_|api_|bearer_|huggingface_(hub_)?|session_)?token"
    r"|.*(api_?key|access_key(_id)?|secret(_key)?|password|credentials?|authorization|cookies?|proxies)",
    re.IGNORECASE,
)
CREDENTIAL = re.compile(
    r"\b((hf|api_org|gh[opsu])_[A-Za-z0-9]{30,}|hf_oauth_\S{30}|github_pat_\w{30}|sk-[\w-]{32}|AKIA[0-9A-Z]{16})"
    r"|://[^/\s:@\"]+:[^/\s@\"]+@|-----BEGIN [A-Z ]*PRIVATE KEY"
)
PRIVATE_VALUE = re.compile(
    r"^hf_\w{16,}$|(^|[\s='\"])(/[^/\s]+/|~/|[A-Za-z]:[\\/]|\\\\\w)|\b(file|s3|gs|hdfs)://"
    r"|[?&](sig|signature|token|key|x-amz-\w+)=",
    re.IGNORECASE,
)
KEY_LIKE = re.compile(r".*(token|key) [\w.+/=-]{16,}", re.IGNORECASE)  # A name and its value. No model's token is so.
TEXT_KEY = re.compile(r".*_tokens?|added_tokens_decoder|chat_template|stop_strings|weight_map")  # The model's own text.
SETTINGS_FILE = re.compile(r".*(config|special_tokens_map|chat_template|\.index)\.json")
BINARY = (".safetensors", ".data", ".onnx", ".model")


def texts_in(value: Any) -> list[str]:
    if isinstance(value, list):
        return [text for item in value for text in texts_in(item)]
    return [value] if isinstance(value, str) else []


def is_private(key: str, value: Any) -> bool:
    if SECRET_KEY.fullmatch(key):
        return bool(value) and not isinstance(value, int | float)
    if isinstance(value, str) and KEY_LIKE.fullmatch(f"{key} {value}"):
        return True
    texts = [key] if TEXT_KEY.fullmatch(key) else [key, *texts_in(value)]
    return any(PRIVATE_VALUE.search(text) or CREDENTIAL.search(text) for text in texts)


def without_private(content: Any, also: Iterable[str] = ()) -> Any:
    """Settings less their credentials and paths, and less the keys named in `also`, at any depth."""
    if isinstance(content, list):
        return [without_private(item, also) for item in content]
    if not isinstance(content, dict):
        return content
    return {
        key: value if TEXT_KEY.fullmatch(key) else without_private(value, also)
        for key, value in content.items()
        if key not in also and not is_private(key, value)
    }


def portable(content: Any) -> Any:
    """A source's settings, with nothing of its own code, machine or account."""
    return without_private(content, CODE_KEYS | LOCAL_KEYS)


def leaks(path: Path) -> bool:
    """Whether a file holds a credential, or a setting or a note on its weights that is private."""
    if path.suffix == ".safetensors":
        settings = read_header(path).metadata
    else:
        settings = read_json(path) if SETTINGS_FILE.fullmatch(path.name) else {}
    text = "" if path.suffix in BINARY else path.read_text("utf-8", "replace")
    return without_private(settings) != settings or bool(CREDENTIAL.search(text))


def find_leak(paths: Iterable[Path]) -> Path | None:
    return next(filter(leaks, paths), None)
