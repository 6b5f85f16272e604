"""`tokeneng run`."""

import runpy
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image

from ..cards.catalog import checks
from ..modeling.chat import check_context, check_decoding, encode_chat, set_longest_edge
from ..modeling.check.review import Thing
from ..modeling.features.guard import stop_reason
from ..modeling.features.spelling import Spelling
from ..modeling.photos import open_photo
from .locating import locate, pick_runtime, require_self_check

Photo = str | Path | Image.Image


@dataclass
class Answer:
    text: str
    token_ids: list[int]  # The new tokens.
    stopped_by: str  # "end", "loop_guard" or "max_new_tokens".
    base: Answer | None = None  # The unmitigated answer, with `compare`.
    checked: bool = False  # Whether the self-check ran.
    things: list[Thing] = field(default_factory=list)
    untrimmed: str = ""  # The text before the self-check.

    def __post_init__(self) -> None:
        self.untrimmed = self.untrimmed or self.text


def check_batch_size(size: int) -> int:
    if size < 1:
        raise ValueError("--batch-size must be at least 1.")
    return size


def end_tokens(model: Any) -> list[int]:
    tokens = model.generation_config.eos_token_id
    return tokens if isinstance(tokens, list) else [tokens]


@dataclass
class Decoding:
    max_new_tokens: int
    temperature: float
    top_p: float
    seed: int | None
    stop_on_repeat: bool


def torch_answers(
    model: Any, processor: Any, photos: list[Image.Image], prompt: str, how: Decoding, compare: bool, check: bool | None
) -> Answer:
    import torch

    inputs = encode_chat(processor, photos, prompt)
    input_ids = inputs.pop("input_ids").to(model.device)
    check_context(vars(model.config.text_config), input_ids.shape[1])
    with torch.no_grad():
        options = {"pictures": model.read_images(input_ids, **inputs), "attention_mask": torch.ones_like(input_ids)}
    options |= {"max_new_tokens": how.max_new_tokens, "do_sample": how.temperature > 0, "num_beams": 1}
    options |= {"num_return_sequences": 1, "tokenizer": processor.tokenizer}  # Stop strings need it.
    if how.temperature:
        options |= {"temperature": float(how.temperature), "top_p": how.top_p, "top_k": 0}

    def answer(guarded: bool, **switches: Any) -> Answer:
        if how.seed is not None:
            torch.manual_seed(how.seed)
        if not guarded:
            switches["stop_on_repeat"] = False
        output = model.generate(input_ids, return_dict_in_generate=True, **options, **switches)
        tokens = output.sequences[0, input_ids.shape[1] :].tolist()
        written = getattr(output, "untrimmed_sequences", output.sequences)[0, input_ids.shape[1] :].tolist()
        decode = Spelling(processor.tokenizer).decode if guarded and photos else None
        reason = stop_reason(written, decode, end_tokens(model))
        reason = reason or ("end" if len(written) < how.max_new_tokens else "max_new_tokens")
        result = Answer(processor.decode(tokens, skip_special_tokens=True).strip(), tokens, reason)
        for review in getattr(output, "reviews", ()):
            result.checked = review.checked
            result.things = [Thing(**vars(thing)) for thing in review.things]
            result.untrimmed = review.untrimmed
        return result

    settings = model.config.mitigation
    guarded = how.stop_on_repeat and settings.get("stop_on_repeat", False)
    result = answer(guarded, check=check) if checks(settings["method"]) else answer(guarded)
    with model.mitigation_disabled():
        result.base = answer(False) if compare else None
    return result


def open_runner(
    folder: Path, device: str | None = None, threads: int | None = None, longest_edge: int | None = None
) -> Any:
    """The runner that an ONNX export ships, which is the one that fits its graphs."""
    if not (folder / "run_onnx.py").is_file():
        raise ValueError(f"{folder} has no ONNX graphs. Export it with --format onnx.")
    runner = runpy.run_path(str(folder / "run_onnx.py"))["Runner"](folder, device or "cpu", threads)
    set_longest_edge(runner.processor, longest_edge)
    return runner


def onnx_answer(runner: Any, photos: list[Image.Image], prompt: str, check: bool | None = None, **how: Any) -> Answer:
    if not checks(runner.facts["mitigation"]["method"]):
        tokens, reasons = zip(*runner.tokens(photos, prompt, **how), strict=True)
        text = runner.processor.decode(list(tokens), skip_special_tokens=True).strip()
        return Answer(text, list(tokens), reasons[-1])
    *_, draft = runner.write(runner.encode(photos, prompt), check=check, **how)
    review = runner.review(draft)
    things = [Thing(**vars(thing)) for thing in review.things]
    return Answer(
        review.text, runner.checked_tokens(draft), draft.reason, None, review.checked, things, review.untrimmed
    )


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
    check: bool | None = None,
    compare: bool = False,
    runtime: str | None = None,
    longest_edge: int | None = None,
    dtype: str | None = None,
    device: str | None = None,
    trust_remote_code: bool = False,
    revision: str | None = None,
) -> Answer:
    """Answer a prompt about any number of images. Decoding is greedy unless `temperature` is above 0.

    `check` says whether the self-check acts. Without it, it acts on descriptions.
    """
    check_decoding(max_new_tokens, temperature, top_p)
    photos = [open_photo(one) for one in ([image] if isinstance(image, Photo) else image)]
    folder = locate(checkpoint, trust_remote_code, revision)
    how = Decoding(max_new_tokens, temperature, top_p, seed, stop_on_repeat)
    if check:
        require_self_check(folder, checkpoint)
    if pick_runtime(runtime, folder, dtype) == "onnx":
        if compare:
            raise ValueError("ONNX graphs have their method built in. For --compare, use --runtime torch.")
        runner = open_runner(folder, device, longest_edge=longest_edge)
        return onnx_answer(runner, photos, prompt, check, **asdict(how))
    from .loading import load

    model, processor = load(folder, device=device, dtype=dtype, longest_edge=longest_edge)
    return torch_answers(model, processor, photos, prompt, how, compare, check)
