"""The runner for this model's family, and its command line."""

import argparse
import os
import sys
from pathlib import Path

from ..families.llava.layout import plan_whole_images as chosen_planner
from .graphs import Graphs as ChosenGraphs
from .runner import BaseRunner as ChosenRunner


class Runner(ChosenRunner, ChosenGraphs):
    """`Runner(folder).generate(["photo.jpg"], "Describe this image.")`, or `.stream(...)`."""

    plan_images = staticmethod(chosen_planner)


def main() -> None:
    parser = argparse.ArgumentParser(description="Answer a prompt about images with this folder's ONNX graphs.")
    parser.add_argument("--image", nargs="+", action="extend", default=[], dest="images")
    parser.add_argument("--prompt", default="Describe this image.")
    parser.add_argument("--max-new-tokens", type=int, default=256)
    parser.add_argument("--temperature", type=float, default=0.0, help="0 decodes greedily")
    parser.add_argument("--top-p", type=float, default=1.0)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--no-loop-guard", action="store_false", dest="stop_on_repeat")
    parser.add_argument("--check", action=argparse.BooleanOptionalAction, help="whether the self-check acts")
    parser.add_argument("--longest-edge", type=int, help="1024 gives SmolVLM 5 tiles, and Qwen a megapixel")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    options = vars(parser.parse_args())
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers would spend seconds importing it.
    try:
        runner = Runner(Path(__file__).parent, options.pop("device"), longest_edge=options.pop("longest_edge"))
        for piece in runner.stream(**options):
            print(piece, end="", flush=True)
    except (ValueError, OSError, ImportError) as error:
        sys.exit(f"Error: {error}")
    print()


if __name__ == "__main__":
    main()
