"""python -m benchmarks.quality: every method beside the base model on real SmolVLM-256M, as in docs/results.md."""

import json
import tempfile
from functools import partial
from pathlib import Path

import click

import tokeneng
from tokeneng import catalog
from tokeneng.evaluation.summary import bracket, markdown
from tokeneng.files import write_json

from . import models
from .generation import batch_inputs, load_stock
from .timing import medians, time_generate

ALIAS = "smolvlm-256m"
METHODS = sorted(catalog.METHODS, key=lambda method: method != "paint")  # The others reuse PAINT's vision pass.
OPTIONS = {"longest_edge": models.LONGEST_EDGE, "batch_size": 16, "dtype": "bfloat16"}
DATA = (
    "Measured on real weights: captions of 128 COCO val2017 photographs, and POPE's three splits on 55 of its 500 "
    "photographs. No setting was chosen on these. They are small and not random samples, so the figures do not compare "
    "with published ones."
)


def export_all(work):
    return [tokeneng.export(ALIAS, method, work / method, force=True) for method in METHODS]


def run_chair(data, folders, results):
    coco = data / "coco" / "test"
    files = {
        "images": coco / "images",
        "truth": coco / "chair_ground_truth.json",
        "synonyms": data / "chair" / "synonyms.txt",
    }
    return tokeneng.eval("chair", folders, **files, max_new_tokens=100, output=results, **OPTIONS)


def run_pope(data, folders, results):
    subset = data / "pope" / "subset"
    truth = sorted(subset.glob("coco_pope_*.json"))
    return tokeneng.eval("pope", folders, images=subset / "images", truth=truth, output=results, **OPTIONS)


def run_speed(folders, work):
    stock, processor = load_stock("smolvlm", work)
    contenders = {"base": stock} | {folder.name: models.on_weights_of(stock, folder) for folder in folders}
    inputs = batch_inputs(processor, 20, 1, "cpu")
    return medians({name: partial(time_generate, model, inputs, 32) for name, model in contenders.items()}, 3)


def cell(run, metric):
    return f"{run['scores'][metric]:.1f}" + (f" {bracket(run['changes'][metric])}" if "changes" in run else "")


def table(chair, pope, speed):
    rows = [
        ["Method", "CHAIRs", "Recall", "Control", "Length", "Looping", "CHAIR verdict", "POPE accuracy", "POPE verdict"]
    ]
    rows[0] += ["First token", "Each token"]
    for captions, questions in zip(chair["runs"], pope["runs"], strict=True):
        name, control = captions["name"], captions.get("control")
        row = [name, cell(captions, "chair_s"), cell(captions, "recall")]
        row += [f"{control['value']:.1f} {bracket(control)}" if control else ""]
        row += [f"{captions['scores'][metric]:.1f}" for metric in ("length", "looping")]
        row += [captions.get("verdict", ""), cell(questions, "accuracy"), questions.get("verdict", "")]
        rows.append([*row, *(f"{speed[name][index] / speed['base'][index]:.2f}x" for index in (0, 1))])
    return markdown(rows)


@click.command()
@click.option("--data", type=Path, envvar="TOKENENG_DATA", required=True, help="Holds coco/, pope/ and chair/.")
@click.option("--results", type=Path, default="tokeneng-results")
def main(data, results):
    """Print the table, and store the figures that SmolVLM's cards show."""
    with tempfile.TemporaryDirectory() as work:
        folders = export_all(Path(work))
        chair, pope = run_chair(data, folders, results), run_pope(data, folders, results)
        print(table(chair, pope, run_speed(folders, Path(work))))
    kept = [{key: value for key, value in found.items() if key not in ("results", "report")} for found in (chair, pope)]
    rounded = json.loads(json.dumps(kept), parse_float=lambda text: round(float(text), 3))
    measured = {"repo": catalog.known_models()[ALIAS]["repo"], "data": DATA, "results": rounded}
    write_json(catalog.CARDS / "measurements" / f"{ALIAS}.json", measured)


if __name__ == "__main__":
    main()
