"""python -m benchmarks.quality: the tables and the plot of docs/results.md, and the figures on SmolVLM's cards."""

import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import click

import tokeneng
from tokeneng.cards import catalog
from tokeneng.cards.results import MEASUREMENTS
from tokeneng.cards.summary import READING, bracket, markdown, title
from tokeneng.evaluation.chart import chart_svg
from tokeneng.plumbing.files import read_json, write_json

from . import models

PLOT = Path(__file__).parents[1] / "docs" / "results.svg"
SHARES = {f"check, share {share}": share for share in (0.1, 0.4, 0.6)}  # Beside the default, for the plot.


class Study(NamedTuple):
    alias: str
    benchmark: str
    methods: list[str]
    limit: int | None = None
    longest_edge: int = models.LONGEST_EDGE
    dtype: str = "bfloat16"


BASELINES = ["dola", "spin", "fastv"]
STUDIES = {
    "256m-captions": Study("smolvlm-256m", "chair", ["check", "paint", "paint+check", "pai", "seeme", *SHARES]),
    "256m-captions-150": Study("smolvlm-256m", "chair", BASELINES, limit=150),
    "256m-captions-17-tiles": Study("smolvlm-256m", "chair", ["check"], limit=100, longest_edge=2048),
    "256m-captions-vcd": Study("smolvlm-256m", "chair", ["vcd"], limit=150, dtype="float32"),
    "256m-pope": Study("smolvlm-256m", "pope", ["paint", "pai", "seeme", *BASELINES], limit=20),
    "256m-pope-vcd": Study("smolvlm-256m", "pope", ["vcd"], limit=20, dtype="float32"),
    "500m-captions": Study("smolvlm2-500m", "chair", ["check", "paint", "paint+check"]),
    "500m-pope": Study("smolvlm2-500m", "pope", ["paint"], limit=20),
}


def export(alias, name, work):
    method, settings = ("check", {"share": SHARES[name]}) if name in SHARES else (name, {})
    return tokeneng.export(alias, method, Path(work, name), settings=settings, link=True)


def benchmark_options(benchmark, data):
    if benchmark == "pope":
        subset = data / "pope" / "subset"
        return {"images": subset / "images", "truth": sorted(subset.glob("coco_pope_*.json"))}
    coco = data / "coco" / "val"
    files = {"images": coco / "images", "truth": coco / "chair_ground_truth.json"}
    return files | {"synonyms": data / "chair" / "synonyms.txt", "max_new_tokens": 256}


def measure(name, folders, data, output):
    study = STUDIES[name]
    options = {"limit": study.limit, "longest_edge": study.longest_edge, "dtype": study.dtype, "batch_size": 50}
    found = tokeneng.eval(
        study.benchmark, folders, output=output, **benchmark_options(study.benchmark, data), **options
    )
    kept = {key: value for key, value in found.items() if key not in ("results", "report")}
    rounded = json.loads(json.dumps(kept), parse_float=lambda text: round(float(text), 3))
    write_json(MEASUREMENTS / f"{name}.json", {"repo": catalog.known_models()[study.alias]["repo"], **rounded})


def cell(run, metric):
    return f"{run['scores'][metric]:.1f}" + (f" {bracket(run['changes'][metric])}" if "changes" in run else "")


def study_tables(name):
    """From what the cards show, so that the two cannot differ."""
    measured = read_json(MEASUREMENTS / f"{name}.json")
    runs = measured["runs"]
    if not measured["recall"]:
        rows = [[run["name"], cell(run, "accuracy"), cell(run, "f1"), run.get("verdict", "")] for run in runs]
        return [markdown([["Method", "Accuracy", "F1", "Verdict"], *rows])]
    main = [["Method", "CHAIRs", "Control", "Recall", "F1", "Length", "Verdict"]]
    reading = [["Method", *map(title, READING)]]
    for run in runs:
        control = f"{run['control']['value']:.1f} {bracket(run['control'])}" if "control" in run else ""
        figures = [cell(run, "chair_s"), control, cell(run, "recall"), cell(run, "f1")]
        main.append([run["name"], *figures, f"{run['scores']['length']:.0f}", run.get("verdict", "")])
        if run["name"] not in SHARES:
            reading.append([run["name"], *(cell(run, metric) for metric in READING)])
    return [markdown(main), markdown(reading)]


def draw_plot():
    opening = '<svg xmlns="http://www.w3.org/2000/svg" style="background:#fff"'
    PLOT.write_text(chart_svg(read_json(MEASUREMENTS / "256m-captions.json")).replace("<svg", opening) + "\n")


@click.command()
@click.argument("names", type=click.Choice(STUDIES), nargs=-1)
@click.option("--data", type=Path, envvar="TOKENENG_DATA", required=True, help="Holds coco/, pope/ and chair/.")
@click.option("--results", type=Path, default="tokeneng-results", help="Keeps the answers, so that a rerun resumes.")
def main(names, data, results):
    """Run the named studies, or all."""
    for name in names or STUDIES:
        with tempfile.TemporaryDirectory() as work:
            measure(name, [export(STUDIES[name].alias, one, work) for one in STUDIES[name].methods], data, results)
        print(name, *study_tables(name), sep="\n\n", end="\n\n")
    draw_plot()


if __name__ == "__main__":
    main()
