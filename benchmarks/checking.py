"""python -m benchmarks.checking: the time of a checked caption against an unchecked one."""

import tempfile
from functools import partial
from pathlib import Path

import click
import torch
import transformers
from transformers import AutoTokenizer

import tokeneng
from tokeneng.evaluation.benchmarks.chair import PROMPT
from tokeneng.inference.folders import list_images
from tokeneng.modeling.chat import encode_chat
from tokeneng.modeling.photos import open_photo

from . import models
from .timing import print_table, seconds

TOKENS = 256
TEMPLATE = (
    "{{ ' so' * 32 }} USER: {% for part in messages[0].content %}"
    "{{ '<image>\n' if part.type == 'image' else part.text }}{% endfor %} ASSISTANT:"
)


def time_captions(model, processor, photo, **options):
    """Seconds without and with the check, and the review."""
    inputs = {name: value.to(model.device) for name, value in encode_chat(processor, [photo], PROMPT).items()}
    outputs = []
    generate = partial(model.generate, **inputs, max_new_tokens=TOKENS, return_dict_in_generate=True, **options)
    with model.mitigation_disabled():
        unchecked = seconds(generate)
    checked = seconds(lambda: outputs.append(generate(stop_on_repeat=False)))
    return unchecked, checked, outputs[0].reviews[0]


def load(source, folder, **settings):
    model, processor = tokeneng.load(tokeneng.export(source, "check", folder, settings=settings, link=True))
    model.generate(torch.tensor([[5]], device=model.device), max_new_tokens=2)  # Brings the weights into memory.
    return model, processor


def load_llava(work, divisor):
    """LLaVA-1.5-7B's widths with random weights, and a real tokenizer. `divisor` shrinks all its parts alike."""
    tokenizer, folder = AutoTokenizer.from_pretrained(models.REAL["smolvlm"]), work / "llava"
    config = models.LLAVA | {
        "image_token_index": tokenizer.convert_tokens_to_ids("<image>"),
        "text_config": models.VICUNA | {"vocab_size": len(tokenizer), "num_hidden_layers": 32 // divisor},
        "vision_config": models.CLIP | {"num_hidden_layers": 24 // divisor},
    }
    folder.mkdir()
    models.write_processor(folder, config)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    models.write_weights(folder, config)
    model, processor = load(folder, work / "llava-check", page_threshold=100)  # Random odds never make it a page.
    # Two narrow products stand for the output head, with its share of the real model's weights.
    narrow = 4096 * models.VICUNA["vocab_size"] // divisor // (4096 + len(tokenizer))
    head = torch.nn.Sequential(torch.nn.Linear(4096, narrow), torch.nn.Linear(narrow, len(tokenizer)))
    model.lm_head = head.to(model.device, model.dtype)
    return model, processor


def dictation(processor, photo, text):
    script = processor.tokenizer.encode(f" {text}", add_special_tokens=False)
    start = encode_chat(processor, [photo], PROMPT)["input_ids"].shape[1]

    def dictate(input_ids, scores):
        token = script[(input_ids.shape[1] - start) % len(script)]
        return scores.index_fill(1, input_ids.new_tensor([token]), 1e4)

    return dictate


@click.command()
@click.option("--images", type=Path, required=True, help="A folder of photographs.")
@click.option("--count", default=3, help="How many of them to time.")
@click.option("--divisor", default=1, help="8 times an eighth of LLaVA's layers, for a small machine.")
@click.option("--longest-edge", default=models.LONGEST_EDGE)
def main(images, count, divisor, longest_edge):
    """SmolVLM writes its own captions. Random LLaVA is made to write SmolVLM-256M's."""
    transformers.logging.set_verbosity_error()
    photos, runs = [open_photo(path) for path in list_images(images)[:count]], {}
    with tempfile.TemporaryDirectory() as work:
        for alias in ("smolvlm-256m", "smolvlm2-500m"):
            model, processor = load(alias, Path(work, alias))
            processor.image_processor.size = {"longest_edge": longest_edge}
            runs[alias] = [time_captions(model, processor, photo) for photo in photos]
        model, processor = load_llava(Path(work), divisor)
        runs["llava-7b"] = [
            time_captions(model, processor, photo, logits_processor=[dictation(processor, photo, review.untrimmed)])
            for photo, (_, _, review) in zip(photos, runs["smolvlm-256m"], strict=True)
        ]
    rows = []
    for name, timings in runs.items():
        unchecked, checked, reviews = zip(*timings, strict=True)
        things = sum(len(review.things) for review in reviews) / len(photos)
        rows.append(
            [name, f"{things:.1f}", f"{sum(unchecked) / len(photos):.1f}", f"{sum(checked) / sum(unchecked):.3f}x"]
        )
    print_table(f"Captions of {TOKENS} tokens, in {model.dtype}", ["", "Things", "Unchecked (s)", "Checked"], rows)


if __name__ == "__main__":
    main()
