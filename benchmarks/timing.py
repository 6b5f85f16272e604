"""Inputs, clocks and tables."""

import statistics
import time

import numpy as np
import torch
from PIL import Image


def photo(seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (30, 40, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((640, 480), Image.Resampling.BICUBIC)


def words(count, seed=0):
    """A prompt of `count` words, each one token of the random models."""
    choices = ["w5", "w6", "w7", "w8"]
    return " ".join(np.random.default_rng(seed).choice(choices, count))


def now():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(call):
    start = now()
    call()
    return now() - start


def time_generate(model, inputs, tokens, **options):
    """Seconds to the first token and for each later one, the cache's slots, and the decoder's part of the first."""
    stamps, entered, start = [], [], now()

    def enter(*_):
        entered.append(now())
        hook.remove()

    hook = model.get_decoder().layers[0].register_forward_pre_hook(enter)

    def stamp(_, scores):
        if len(stamps) < 2:  # Later steps are left to run without waiting for the device.
            stamps.append(now())
        return scores

    options |= {"max_new_tokens": tokens, "eos_token_id": None, "do_sample": False, "return_dict_in_generate": True}
    output = model.generate(**inputs, logits_processor=[stamp], **options)
    steps = output.sequences.shape[1] - inputs["input_ids"].shape[1]
    later, cache = (now() - stamps[1]) / (steps - 2), output["cache" if "cache" in output else "past_key_values"]
    slots = sum(int(layer.get_seq_length()) - steps + 1 for layer in cache.layers)
    if contrast := getattr(cache, "request", None) and cache.request.sequences.get("contrast"):
        slots += sum(layer.get_seq_length() - steps + 1 for layer in contrast.layers.values())
    return stamps[0] - start, later, slots, stamps[0] - entered[0]


def medians(contenders, rounds):
    """Each contender's median figures. They take turns, so that drift in the machine's speed falls on all."""
    runs = [{name: call() for name, call in contenders.items()} for _ in range(rounds)]
    return {
        name: [statistics.median(column) for column in zip(*(run[name] for run in runs), strict=True)]
        for name in contenders
    }


def print_table(title, header, rows):
    print(f"\n{title}\n")
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(row) + " |", flush=True)
