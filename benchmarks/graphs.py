"""ONNX exports against the stock model in PyTorch, at its faster dtype."""

from functools import partial
from itertools import product

import torch

from tokeneng.inference.answering import open_runner

from . import models
from .exporting import measure
from .generation import batch_inputs, load_processor, load_stock
from .timing import medians, now, photo, print_table, time_generate


def time_runner(runner, inputs, tokens):
    answer, stamps, start = [], [], now()
    for scores in runner.scores({name: value.cpu().numpy() for name, value in inputs.items()}, answer, tokens):
        answer.append(int(scores.argmax()))
        stamps.append(now())
    return stamps[0] - start, (stamps[-1] - stamps[1]) / (tokens - 2)


def large_costs(name, work, folder):
    """The time and peak memory of exporting and running, each in a process of its own."""
    photo().save(work / "photo.png")
    export = ["export", "--model", models.source(name, work), "--method", "paint", "--link", "--force", "-o", folder]
    commands = {
        "export --format onnx --quantize int8": [*export, "--format", "onnx", "--quantize", "int8"],
        "run --runtime onnx": [
            "run",
            folder,
            "--runtime",
            "onnx",
            "--image",
            work / "photo.png",
            "--max-new-tokens",
            "8",
        ],
    }
    rows = [[label, *(f"{x:.0f}" for x in measure(["tokeneng", *command]))] for label, command in commands.items()]
    print_table(f"{name}: ONNX commands", ["", "Seconds", "Peak memory (MB)"], rows)


def stock_timer(name, work, device, dtype, inputs, tokens):
    return partial(time_generate, load_stock(name, work, device, dtype)[0], inputs, tokens)


def runner_timer(name, work, device, method, changes, variant, inputs, tokens):
    if name.endswith("7b") and method == "paint" and device == "cpu":
        large_costs(name, work, folder := work / f"{name}-paint-onnx-int8")
    else:
        folder = models.export(name, method, work, changes, format="onnx", **variant)
    return partial(time_runner, open_runner(folder, device, torch.get_num_threads()), inputs, tokens)


def benchmark(name, work, methods, device, rounds, tokens):
    large, inputs = name.endswith("7b"), batch_inputs(load_processor(name, work), 20, 1, device)
    dtypes = [torch.bfloat16] + [torch.float32] * (not large)
    makers = {f"stock, {dtype}": partial(stock_timer, name, work, device, dtype) for dtype in dtypes}
    variants = (
        [{"dtype": "float16"}] if device != "cpu" else [{"quantize": "int8"}] + [{"dtype": "float32"}] * (not large)
    )
    runs = [(method, {}) for method in methods] + ([] if large or "paint" not in methods else [("paint", {"gamma": 1})])
    for (method, changes), variant in product(runs, variants):
        label = ", ".join([f"{method} without guidance" if changes else method, *variant.values()])
        makers[label] = partial(runner_timer, name, work, device, method, changes, variant)
    figures = {}
    for labels in [[label] for label in makers] if large else [makers]:  # Two 7B models do not fit in memory.
        figures |= medians({label: makers[label](inputs, tokens) for label in labels}, rounds)
    first, later = (min(figures[f"stock, {dtype}"][index] for dtype in dtypes) for index in (0, 1))
    rows = [
        [k, f"{a:.2f}", f"{first / a:.2f}x", f"{b * 1e3:.1f}", f"{later / b:.2f}x"] for k, (a, b, *_) in figures.items()
    ]
    header = ["", "First token (s)", "Speed", "Each token (ms)", "Speed"]
    print_table(f"{name}, ONNX: {tuple(inputs['input_ids'].shape)} tokens", header, rows)
