"""Loading an export in PyTorch, on a device and in a dtype that are fast on this machine."""

import statistics
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoModelForImageTextToText, AutoProcessor

from ..checkpoint.weights import read_header, weight_bytes
from ..modeling.chat import set_longest_edge
from ..modeling.settings import unknown
from ..plumbing.files import read_json
from .locating import locate, pick_runtime

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def is_float16(folder: Path) -> bool:
    """Whether most weights are stored so. A config's dtype is often stale."""
    tensors = [entry for path in folder.glob("*.safetensors") for entry in read_header(path).tensors.values()]
    return statistics.mode(entry["dtype"] for entry in tensors if entry["dtype"] in ("F16", "BF16", "F32")) == "F16"


def pick_device(name: str | None) -> torch.device:
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if name in (None, "auto"):
        return accelerator or torch.device("cpu")
    try:
        device = torch.device(str(name).lower())
    except RuntimeError:
        raise ValueError(unknown("device", name, ["cpu", "cuda", "cuda:1", "mps"])) from None
    present = accelerator and device.type == accelerator.type and (device.index or 0) < torch.accelerator.device_count()
    if device.type != "cpu" and not present:
        raise ValueError(f"PyTorch finds no device '{name}' on this machine. Leave out --device, or pass --device cpu.")
    return device


def pick_dtype(name: str | None, device: torch.device, folder: Path) -> torch.dtype:
    if name not in (None, "auto"):
        if name not in DTYPES:
            raise ValueError(unknown("dtype", name, DTYPES))
        return DTYPES[name]
    if device.type != "cpu" and read_json(folder / "config.json")["model_type"].endswith("gemma3"):
        return torch.bfloat16  # Its activations overflow float16.
    if device.type == "cuda":  # Bfloat16 would round away the last three bits of float16 weights.
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bfloat16 and not is_float16(folder) else torch.float16
    if device.type != "cpu":
        return torch.float16
    # Without bfloat16 instructions float32 is faster, but a large model would not fit in it.
    native = any(torch.cpu.get_capabilities().get(feature) for feature in ("avx512_bf16", "amx_bf16", "bf16"))
    return torch.bfloat16 if native or weight_bytes(folder) > 5e9 else torch.float32


def load(
    checkpoint: str | Path,
    *,
    device: str | None = None,
    dtype: str | None = None,
    longest_edge: int | None = None,
    trust_remote_code: bool = False,
    revision: str | None = None,
) -> tuple[Any, Any]:
    """An export's model and processor. A folder's code always runs; a Hub id's needs `trust_remote_code`."""
    folder = locate(checkpoint, trust_remote_code, revision)
    pick_runtime("torch", folder, dtype)
    place = pick_device(device)
    options: dict[str, Any] = {"dtype": pick_dtype(dtype, place, folder)}
    processor = AutoProcessor.from_pretrained(folder, trust_remote_code=True)
    set_longest_edge(processor, longest_edge)
    if is_quantised := "quantization_config" in read_json(folder / "config.json"):
        options["device_map"] = place  # Quantised weights cannot be moved afterwards.
    try:
        model = AutoModelForImageTextToText.from_pretrained(folder, trust_remote_code=True, **options)
    except SafetensorError as error:
        raise ValueError(f"A weight file of {checkpoint} is damaged ({error}). Export or download it again.") from None
    return model if is_quantised else model.to(place), processor
