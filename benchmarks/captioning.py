"""python -m benchmarks.captioning: `caption` with the self-check, against a plain transformers loop without it."""

import tempfile
from pathlib import Path

import click
from transformers import AutoModelForImageTextToText, AutoProcessor

import tokeneng
from tokeneng.inference.captioning import PROMPT
from tokeneng.inference.folders import list_images
from tokeneng.modeling.chat import encode_chat, set_longest_edge
from tokeneng.modeling.photos import open_photo

from .models import LONGEST_EDGE, REAL
from .timing import print_table, seconds


def plain_loop(paths, dtype):
    model = AutoModelForImageTextToText.from_pretrained(REAL["smolvlm"], dtype=dtype)
    processor = AutoProcessor.from_pretrained(REAL["smolvlm"])
    set_longest_edge(processor, LONGEST_EDGE)
    for path in paths:
        model.generate(**encode_chat(processor, [open_photo(path)], PROMPT), max_new_tokens=256, do_sample=False)


@click.command()
@click.option("--images", type=Path, required=True)
@click.option("--count", default=16)
@click.option("--dtype", default="float32")
@click.option("--output", type=Path, help="Keep the rows, and a report beside them.")
def main(images, count, dtype, output):
    """Both times include loading the model. The plain loop takes every second photograph."""
    paths = list_images(images.absolute())[:count]
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        folder = tokeneng.export("smolvlm-256m", "check", work / "export", longest_edge=LONGEST_EDGE)
        (work / "list.txt").write_text("\n".join(map(str, paths)))
        options = {"output": output or work / "rows.jsonl", "report": bool(output), "dtype": dtype, "device": "cpu"}
        ours = seconds(lambda: tokeneng.caption(folder, work / "list.txt", **options))
    plain = seconds(lambda: plain_loop(paths[::2], dtype)) * len(paths) / len(paths[::2])
    times = {"plain loop": plain, "caption": ours}
    rows = [[label, f"{60 * len(paths) / time:.2f}", f"{plain / time:.2f}x"] for label, time in times.items()]
    print_table(f"{len(paths)} photographs", ["", "Captions a minute", "Speed"], rows)


main()
