"""python -m benchmarks.quality: the tables and the plot of docs/results.md, and the figures on SmolVLM's cards."""

import json
import tempfile
from pathlib import Path

import click

import tokeneng
from tokeneng.cards import catalog
from tokeneng.cards.summary import bracket, markdown
from tokeneng.evaluation.report import chart_svg
from tokeneng.plumbing.files import read_json, write_json

from . import models

ALIAS = "smolvlm-256m"
OPTIONS = {"longest_edge": models.LONGEST_EDGE, "dtype": "float32"}
MEASUREMENTS = catalog.CARDS / "measurements"
PLOT = Path(__file__).parents[1] / "docs" / "results.svg"
DATA = (
    "Measured on real weights, on COCO photographs on which no setting was chosen. "
    "They are a small sample, so the figures do not compare with published ones."
)


def run_chair(data, folders, **options):
    coco = data / "coco" / "val"
    files = {"images": coco / "images", "truth": coco / "chair_ground_truth.json"}
    synonyms = data / "chair" / "synonyms.txt"
    return tokeneng.eval("chair", folders, **files, synonyms=synonyms, max_new_tokens=256, **OPTIONS, **options)


def run_pope(data, folders, **options):
    subset = data / "pope" / "subset"
    truth = sorted(subset.glob("coco_pope_*.json"))
    return tokeneng.eval("pope", folders, images=subset / "images", truth=truth, batch_size=18, **OPTIONS, **options)


def store(name, alias, evaluations):
    kept = [{key: value for key, value in found.items() if key not in ("results", "report")} for found in evaluations]
    rounded = json.loads(json.dumps(kept), parse_float=lambda text: round(float(text), 3))
    measured = {"repo": catalog.known_models()[alias]["repo"], "data": DATA, "results": rounded}
    write_json(MEASUREMENTS / f"{name}.json", measured)


def cell(run, metric):
    return f"{run['scores'][metric]:.1f}" + (f" {bracket(run['changes'][metric])}" if "changes" in run else "")


def method_tables():
    """From what the cards show, so that the two cannot differ."""
    chair, pope = read_json(MEASUREMENTS / f"{ALIAS}.json")["results"]
    main = [["Method", "CHAIRs", "Control", "Recall", "F1", "Length", "Verdict"]]
    reading = [["Method", "Repeating", "Repeated phrases", "Perplexity", "POPE accuracy", "POPE verdict"]]
    questions = {run["name"]: run for run in pope["runs"]}
    for run in chair["runs"]:
        control = f"{run['control']['value']:.1f} {bracket(run['control'])}" if "control" in run else ""
        plain = [f"{run['scores'][metric]:.1f}" for metric in ("f1", "length")]
        main.append([run["name"], cell(run, "chair_s"), control, cell(run, "recall"), *plain, run.get("verdict", "")])
        asked = questions.get(run["name"])
        row = [run["name"], *(cell(run, metric) for metric in ("repeating", "repeated_phrases", "perplexity"))]
        reading.append(row + ([cell(asked, "accuracy"), asked.get("verdict", "")] if asked else ["as base", ""]))
    return [markdown(main), markdown(reading)]


def draw_plot():
    chair, _ = read_json(MEASUREMENTS / f"{ALIAS}.json")["results"]
    opening = '<svg xmlns="http://www.w3.org/2000/svg" style="background:#fff"'
    PLOT.write_text(chart_svg(chair).replace("<svg", opening) + "\n")


def measure(data, exports, results, limit, pope_limit):
    chair = run_chair(data, exports, output=results, limit=limit)
    asking = [folder for folder in exports if folder.name != catalog.CHECK]  # The self-check leaves questions alone.
    store(ALIAS, ALIAS, [chair, run_pope(data, asking, output=results, limit=pope_limit)])


@click.command()
@click.option("--data", type=Path, envvar="TOKENENG_DATA", required=True, help="Holds coco/, pope/ and chair/.")
@click.option("--results", type=Path, default="tokeneng-results")
@click.option("--limit", default=100, help="Photographs for captions.")
@click.option("--pope-limit", default=20, help="Photographs for POPE.")
@click.option("--check", is_flag=True, help="Measure the self-check alone, on two models and all the photographs.")
def main(data, results, limit, pope_limit, check):
    with tempfile.TemporaryDirectory() as work:
        if check:
            for alias in (ALIAS, "smolvlm2-500m"):
                folder = tokeneng.export(alias, "check", Path(work, f"{alias}-check"))
                store(folder.name, alias, [run_chair(data, folder, output=results)])
        else:
            exports = [tokeneng.export(ALIAS, method, Path(work, method)) for method in catalog.METHODS]
            measure(data, exports, results, limit, pope_limit)
    print(*method_tables(), sep="\n\n")
    draw_plot()


if __name__ == "__main__":
    main()
