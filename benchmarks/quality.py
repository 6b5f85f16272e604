"""python -m benchmarks.quality: every method beside the base model on real SmolVLM-256M, as in docs/results.md."""

import json
import tempfile
from functools import partial
from pathlib import Path

import click

import tokeneng
from tokeneng.cards import catalog
from tokeneng.cards.summary import bracket, markdown
from tokeneng.evaluation import summary
from tokeneng.plumbing.files import write_json

from . import models
from .generation import batch_inputs, load_stock
from .timing import medians, time_generate

ALIAS = "smolvlm-256m"
METHODS = sorted(models.FIRST_METHODS, key=lambda method: method != "paint")  # The others reuse its vision pass.
OPTIONS = {"longest_edge": models.LONGEST_EDGE, "batch_size": 16, "dtype": "bfloat16"}
DATA = (
    "Measured on real weights: captions of 128 COCO val2017 photographs, and POPE's three splits on 55 of its 500 "
    "photographs. No setting was chosen on these. They are small and not random samples, so the figures do not compare "
    "with published ones."
)
CHECK_DATA = "Measured on real weights: captions of 300 COCO photographs, on which no setting was chosen."


def export_all(work):
    return [tokeneng.export(ALIAS, method, work / method, force=True) for method in METHODS]


def coco_files(data, part):
    coco = data / "coco" / part
    return {
        "images": coco / "images",
        "truth": coco / "chair_ground_truth.json",
        "synonyms": data / "chair" / "synonyms.txt",
    }


def run_chair(data, folders, results):
    return tokeneng.eval("chair", folders, **coco_files(data, "test"), max_new_tokens=100, output=results, **OPTIONS)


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


def store(name, alias, data, evaluations):
    """Keep figures for the cards of a model's exports."""
    kept = [{key: value for key, value in found.items() if key not in ("results", "report")} for found in evaluations]
    rounded = json.loads(json.dumps(kept), parse_float=lambda text: round(float(text), 3))
    measured = {"repo": catalog.known_models()[alias]["repo"], "data": data, "results": rounded}
    write_json(catalog.CARDS / "measurements" / f"{name}.json", measured)


def measure_check(data, results, work):
    for alias in ("smolvlm-256m", "smolvlm2-500m"):
        folder = tokeneng.export(alias, "check", work / f"{alias}-check")
        options = {"max_new_tokens": 256, "longest_edge": models.LONGEST_EDGE, "output": results}
        found = tokeneng.eval("chair", folder, **coco_files(data, "val"), **options)
        print(markdown(summary.table(found)))
        store(folder.name, alias, CHECK_DATA, [found])


@click.command()
@click.option("--data", type=Path, envvar="TOKENENG_DATA", required=True, help="Holds coco/, pope/ and chair/.")
@click.option("--results", type=Path, default="tokeneng-results")
@click.option("--check", is_flag=True, help="Measure the self-check, in place of the other methods.")
def main(data, results, check):
    """Print the table, and store the figures that SmolVLM's cards show."""
    with tempfile.TemporaryDirectory() as work:
        if check:
            measure_check(data, results, Path(work))
            return
        folders = export_all(Path(work))
        chair, pope = run_chair(data, folders, results), run_pope(data, folders, results)
        print(table(chair, pope, run_speed(folders, Path(work))))
    store(ALIAS, ALIAS, DATA, [chair, pope])


if __name__ == "__main__":
    main()
