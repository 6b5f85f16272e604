"""Stock transformers, the authors' way of running PAINT, and our exports."""

from functools import partial

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from tokeneng.modeling.chat import chat_text, encode_chat

from . import models
from .timing import medians, photo, print_table, seconds, time_generate, words

# Name: (words after the image, batch size).
SHAPES = {"usual": (20, 1), "short": (2, 1), "long": (5700, 1), "batch": (20, 8), "short-batch": (2, 8)}
SHAPES |= {"long-batch": (5700, 8)}


def load_processor(name, work):
    # Qwen's stock processor needs torchvision, for video.
    folder = models.export(name, "pai", work) if name.startswith("qwen") else models.source(name, work)
    processor = AutoProcessor.from_pretrained(folder, padding_side="left", trust_remote_code=True)
    if name in models.REAL:
        processor.image_processor.size = {"longest_edge": models.LONGEST_EDGE}
    return processor


def load_stock(name, work, device="cpu", dtype=torch.bfloat16):
    stock = AutoModelForImageTextToText.from_pretrained(models.source(name, work), dtype=dtype).to(device)
    stock.generate(torch.tensor([[5]], device=device), max_new_tokens=2)  # Brings the weights into memory.
    return stock, load_processor(name, work)


def batch_inputs(processor, length, batch, device):
    if processor.tokenizer("w5", add_special_tokens=False).input_ids[1:]:
        length = max(1, length // 2)  # A real tokenizer needs two tokens for each of our words.
    texts = [chat_text(processor, 1, words(length, seed)) for seed in range(batch)]
    return processor(text=texts, images=[[photo(seed)] for seed in range(batch)], return_tensors="pt").to(device)


def authors_way(stock, inputs, tokens):
    """Eager attention, and a second pass for each token. Leaving out the boost's arithmetic only favours it."""
    text = inputs["input_ids"][inputs["input_ids"] != stock.config.image_token_id].view(len(inputs["input_ids"]), -1)
    stock.set_attn_implementation("eager")
    try:
        return time_generate(stock, inputs, tokens, guidance_scale=1.1, negative_prompt_ids=text)
    finally:
        stock.set_attn_implementation("sdpa")


def time_questions(stock, ours, processor, rounds):
    prompts, options = [words(18 + seed % 3, seed) for seed in range(6)], {"max_new_tokens": 3, "eos_token_id": None}

    def one_by_one():
        for prompt in prompts:
            inputs = encode_chat(processor, [photo()], prompt)
            stock.generate(**{name: value.to(stock.device) for name, value in inputs.items()}, **options)

    calls = {"six stock calls": one_by_one}
    calls |= {name: partial(model.ask, processor, photo(), prompts, **options) for name, model in ours.items()}
    times = medians({name: lambda call=call: [seconds(call)] for name, call in calls.items()}, rounds)
    rows = [[name, f"{t:.2f}", f"{times['six stock calls'][0] / t:.2f}x"] for name, (t,) in times.items()]
    print_table("Six questions about one image, three tokens each", ["", "Seconds", "Speed"], rows)


def benchmark(name, work, methods, shapes, device, rounds, tokens, dtype):
    stock, processor = load_stock(name, work, device, dtype)
    ours = {m: models.on_weights_of(stock, models.export(name, m, work)) for m in methods if m != "authors"}
    for shape in shapes:
        if shape == "questions":
            time_questions(stock, {m: ours[m] for m in ("paint", "seeme") if m in ours}, processor, max(1, rounds // 2))
            continue
        inputs = batch_inputs(processor, *SHAPES[shape], device)
        calls = {
            label: partial(time_generate, model, inputs, tokens) for label, model in ({"stock": stock} | ours).items()
        }
        if "authors" in methods and not shape.startswith("long"):  # Its attention matrices would not fit.
            calls["PAINT, the authors' way"] = partial(authors_way, stock, inputs, tokens)
        if device != "cpu":
            for method in {"paint", "seeme"} & set(ours):
                calls[f"{method}, compiled"] = partial(calls[method], cache_implementation="static")
            medians(calls, 2)  # Compiles, and records the CUDA graphs.
        figures = medians(calls, rounds)
        rows = []
        for label, own in figures.items():
            first, later, slots, reading = (f"{a / b:.2f}x" for a, b in zip(own, figures["stock"], strict=True))
            rows.append([label, f"{own[0]:.2f}", first, reading, f"{own[1] * 1e3:.1f}", later, slots])
        header = ["", "First token (s)", "Time", "Decoder's time", "Each token (ms)", "Time", "Cache"]
        print_table(f"{name}, {shape}: {tuple(inputs['input_ids'].shape)} tokens", header, rows)
