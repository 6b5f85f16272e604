"""`tokeneng run`."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from .locating import locate
from .modeling.chat import encode_chat
from .modeling.guard import is_looping, unpack_vocabulary
from .modeling.photos import open_photo

Photo = str | Path | Image.Image


@dataclass
class Answer:
    text: str
    token_ids: list[int]  # The new tokens.
    stopped_by: str  # "end", "loop_guard" or "max_new_tokens".
    base: "Answer | None" = None  # The unmitigated answer, with `compare`.


def end_tokens(model: Any) -> list[int]:
    tokens = model.generation_config.eos_token_id
    return tokens if isinstance(tokens, list) else [tokens]


def torch_answerer(
    folder: Path, photos: list[Image.Image], prompt: str, device: str | None, dtype: str | None, options: dict[str, Any]
) -> Callable[[bool], Answer]:
    import torch

    from .loading import load

    model, processor = load(folder, device=device, dtype=dtype)
    inputs = encode_chat(processor, photos, prompt)
    input_ids, temperature = inputs.pop("input_ids").to(model.device), options["temperature"]
    with torch.no_grad():
        pictures = model.read_images(input_ids, **inputs)
    sampling = {"temperature": temperature, "top_p": options["top_p"], "top_k": 0} if temperature else {}

    def answer(mitigated: bool) -> Answer:
        guard = mitigated and options["stop_on_repeat"] and model.config.mitigation.get("stop_on_repeat", False)
        if options["seed"] is not None:
            torch.manual_seed(options["seed"])
        with nullcontext() if mitigated else model.mitigation_disabled():
            tokens = model.generate(
                input_ids,
                attention_mask=torch.ones_like(input_ids),
                pictures=pictures,
                max_new_tokens=options["max_new_tokens"],
                do_sample=bool(temperature),
                num_beams=1,
                stop_on_repeat=guard,
                **sampling,
            )[0, input_ids.shape[1] :].tolist()
        looping = guard and photos and is_looping(tokens, unpack_vocabulary(model.config.vocabulary))
        reason = "loop_guard" if looping else "end" if tokens[-1] in end_tokens(model) else "max_new_tokens"
        return Answer(processor.decode(tokens, skip_special_tokens=True).strip(), tokens, reason)

    return answer


def run(
    checkpoint: str | Path,
    image: Photo | Sequence[Photo] = (),
    prompt: str = "Describe this image.",
    *,
    max_new_tokens: int = 256,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int | None = None,
    stop_on_repeat: bool = True,
    compare: bool = False,
    dtype: str | None = None,
    device: str | None = None,
    trust_remote_code: bool = False,
    revision: str | None = None,
) -> Answer:
    """Answer a prompt about any number of images. Decoding is greedy unless `temperature` is above 0."""
    if not (max_new_tokens >= 1 and 0 <= temperature < float("inf") and 0 < top_p <= 1):
        raise ValueError("max_new_tokens must be at least 1, temperature at least 0, and top_p above 0 and at most 1.")
    photos = [open_photo(one) for one in ([image] if isinstance(image, Photo) else image)]
    folder = locate(checkpoint, trust_remote_code, revision)
    options = {"max_new_tokens": max_new_tokens, "temperature": temperature, "top_p": top_p, "seed": seed}
    answer = torch_answerer(folder, photos, prompt, device, dtype, options | {"stop_on_repeat": stop_on_repeat})
    result = answer(True)
    result.base = answer(False) if compare else None
    return result
