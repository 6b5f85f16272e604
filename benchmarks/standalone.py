"""python -m benchmarks.standalone: SmolVLM-256M's standalone int8 export with the self-check, against stock."""

import tempfile
from functools import partial
from pathlib import Path

import click
import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download

import tokeneng
from tokeneng.inference.answering import open_runner
from tokeneng.inference.captioning import PROMPT
from tokeneng.inference.folders import list_images
from tokeneng.modeling.chat import encode_chat
from tokeneng.modeling.photos import open_photo

from . import models
from .generation import load_stock
from .timing import medians, now, print_table

TOKENS = 256


def time_stock(model, processor, photo):
    """Seconds to the first token and to the last, and the caption's tokens."""
    stamps, start = [], now()
    inputs = encode_chat(processor, [photo], PROMPT)
    model.generate(**inputs, max_new_tokens=TOKENS, logits_processor=[lambda _, scores: stamps.append(now()) or scores])
    return stamps[0] - start, now() - start, len(stamps)


def time_runner(runner, photo):
    start = now()
    stamps = [(now(), draft) for draft in runner.write(runner.encode([photo], PROMPT), TOKENS)]
    runner.review(stamps[-1][1])
    return stamps[0][0] - start, now() - start, len(stamps)


@torch.no_grad()
def divergence(runner, model, processor, photo):
    """The KL divergence from float32 at each token of the runner's caption."""
    steps = [(draft.tokens[-1], draft.logits) for draft in runner.write(runner.encode([photo], PROMPT), TOKENS)]
    tokens, logits = zip(*steps, strict=True)
    inputs = encode_chat(processor, [photo], PROMPT)
    inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([tokens[:-1]])], dim=1)
    exact = model(**inputs | {"attention_mask": None}, logits_to_keep=len(tokens)).logits[0].log_softmax(-1)
    return (exact.exp() * (exact - torch.from_numpy(np.stack(logits)).log_softmax(-1))).sum(-1)


@click.command()
@click.option("--images", type=Path, required=True, help="A folder of photographs. The first is timed.")
@click.option("--rounds", default=3)
@click.option("--captions", default=20, help="For the KL divergence.")
def main(images, rounds, captions):
    transformers.logging.set_verbosity_error()
    photos = [open_photo(path) for path in list_images(images)[: max(1, captions)]]
    with tempfile.TemporaryDirectory() as work:
        options = {"format": "onnx", "quantize": "int8", "standalone": True, "longest_edge": models.LONGEST_EDGE}
        folder = tokeneng.export("smolvlm-256m", "check", Path(work, "export"), **options)
        source = Path(hf_hub_download(models.REAL["smolvlm"], "model.safetensors")).stat().st_size
        print(f"Size: {sum(path.stat().st_size for path in folder.iterdir()) / source:.3f}x the source's weights")
        runner = open_runner(folder)
        stock = {name: load_stock("smolvlm", work, dtype=name) for name in ("bfloat16", "float32")}
        if rounds:
            calls = {f"stock, {name}": partial(time_stock, *pair, photos[0]) for name, pair in stock.items()}
            figures = medians(calls | {"int8, checked": partial(time_runner, runner, photos[0])}, rounds)
            first, whole, _ = figures["int8, checked"]
            rows = [
                [name, f"{a:.1f}", f"{a / first:.2f}x", f"{b:.1f}", f"{b / whole:.2f}x", str(count)]
                for name, (a, b, count) in figures.items()
            ]
            print_table("One photograph", ["", "First token (s)", "Time", "Caption (s)", "Time", "Tokens"], rows)
        if captions:
            steps = torch.cat([divergence(runner, *stock["float32"], photo) for photo in photos])
            print(f"Mean KL divergence from float32: {steps.mean():.4f}, over {len(steps)} tokens")


main()
