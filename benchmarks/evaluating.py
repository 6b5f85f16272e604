"""`tokeneng eval pope` against a plain loop of stock `generate` calls."""

import json
import tempfile
from pathlib import Path

import tokeneng
from tokeneng.evaluation.benchmarks.base import SHORT_ANSWER
from tokeneng.modeling.chat import encode_chat

from . import models
from .generation import load_stock
from .timing import photo, print_table, seconds

IMAGES, OBJECTS = 4, ("person", "car", "dining table", "dog", "traffic light", "cup")


def benchmark(name, work, device):
    rows = [
        {"image": f"{seed}.png", "text": f"Is there a {thing} in the image?", "label": "no"}
        for seed in range(IMAGES)
        for thing in OBJECTS
    ]

    def plain_loop():
        stock, processor = load_stock(name, work, device)
        for row in rows:
            inputs = encode_chat(processor, [photo(int(row["image"][:-4]))], row["text"] + SHORT_ANSWER)
            stock.generate(**{key: value.to(device) for key, value in inputs.items()}, max_new_tokens=8)

    times = {"plain loop: the base model alone": seconds(plain_loop)}
    for method in ("paint", "seeme"):
        folder = models.export(name, method, work)
        with tempfile.TemporaryDirectory() as scratch:
            (truth := Path(scratch, "questions.json")).write_text(json.dumps(rows))
            for seed in range(IMAGES):
                photo(seed).save(Path(scratch, f"{seed}.png"))
            options = {"images": scratch, "truth": truth, "output": scratch, "device": device}
            options["longest_edge"] = models.LONGEST_EDGE
            times[f"eval: {method} and the base model"] = seconds(
                lambda f=folder, o=options: tokeneng.eval("pope", f, **o)
            )
    table = [[label, f"{t:.1f}", f"{next(iter(times.values())) / t:.2f}x"] for label, t in times.items()]
    print_table(
        f"{name}: POPE, {len(rows)} questions on {IMAGES} images, loading included", ["", "Seconds", "Speed"], table
    )
