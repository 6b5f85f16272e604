"""python -m benchmarks: the tables in docs/speed.md, but for those with a module of their own."""

from pathlib import Path

import click
import torch
import transformers

from . import evaluating, exporting, generation, graphs, models

NAMES = [*models.RANDOM, *models.REAL]
PARTS = ["export", "torch", "onnx", "eval"]
SHAPES = [*generation.SHAPES, "questions"]


@click.command()
@click.option("--model", "names", type=click.Choice(NAMES), multiple=True, default=NAMES)
@click.option("--part", "parts", type=click.Choice(PARTS), multiple=True, default=PARTS)
@click.option("--method", "methods", type=click.Choice([*models.FIRST_METHODS, "authors"]), multiple=True)
@click.option("--shape", "shapes", type=click.Choice(SHAPES), multiple=True)
@click.option("--device", default="cpu")
@click.option("--dtype", default="bfloat16", help="For the torch part.")
@click.option("--rounds", default=3)
@click.option("--tokens", type=click.IntRange(3), help="New tokens.  [default: 12 at 7B on a CPU, else 48]")
@click.option("--work", type=Path, default=Path.home() / ".cache" / "tokeneng-benchmarks", help="Needs about 50 GB.")
def main(names, parts, methods, shapes, device, dtype, rounds, tokens, work):
    """Time tokeneng against stock transformers."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    place = (
        torch.cuda.get_device_name(device) if device.startswith("cuda") else f"{torch.get_num_threads()} CPU threads"
    )
    print(f"torch {torch.__version__}, transformers {transformers.__version__}, {place}, medians of {rounds} rounds")
    for name in names:
        large = name.endswith("7b")
        count = tokens or (12 if large and device == "cpu" else 48)
        if "export" in parts and name == "llava-7b":
            exporting.benchmark(name, work, rounds)
        if "torch" in parts:
            chosen = methods or {"llava-7b": [*models.FIRST_METHODS, "authors"], "llava-next-7b": ["seeme"]}.get(name)
            chosen = chosen or ["paint", "seeme", *["authors"] * (not name.startswith("qwen"))]
            usual_only = large or name.startswith("qwen")
            sizes = shapes or (["usual", *["questions"] * (name == "llava-7b")] if usual_only else SHAPES)
            generation.benchmark(name, work, chosen, sizes, device, rounds, count, dtype)
        if "onnx" in parts and name in ("smolvlm", "llava-7b"):
            graphs.benchmark(name, work, methods or ["paint", "seeme"], device, rounds, count)
        if "eval" in parts and name == "smolvlm":
            evaluating.benchmark(name, work, device)


main()
