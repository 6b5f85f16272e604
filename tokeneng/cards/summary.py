"""An evaluation's results as a table, for the terminal, cards and the report."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

TITLES = {"chair_s": "CHAIRs", "chair_i": "CHAIRi", "f1": "F1", "yes_ratio": "Said yes", "chair": "CHAIR"}
READING = ("repeating", "repeated_phrases", "perplexity")
PROBLEMS = ("empty", "unparsed", "missing")


def title(metric: str) -> str:
    return TITLES.get(metric, metric.replace("_", " ").capitalize())


def bracket(change: Mapping[str, float]) -> str:
    return f"[{change['low']:+.1f}, {change['high']:+.1f}]"


def table(results: Mapping[str, Any]) -> list[list[str]]:
    """A header, then each base model followed by its exports."""
    shown, captions = results["shown"], bool(results["recall"])
    rows = [["Model", *map(title, shown), *["Control"] * captions, "Empty", "Unparsed", "Verdict"]]
    for run in results["runs"]:
        cells = [f"{run['scores'][metric]:.1f}" for metric in shown]
        for index, metric in enumerate(shown):
            if "changes" in run and metric in (results["headline"], results["recall"]):
                cells[index] += f" {bracket(run['changes'][metric])}"
        if captions:
            cells.append(f"{run['control']['value']:.1f} {bracket(run['control'])}" if "control" in run else "")
        rows.append([run["name"], *cells, *(str(run["scores"][name]) for name in PROBLEMS[:2]), run.get("verdict", "")])
    return rows


def reading_table(results: Mapping[str, Any]) -> list[list[str]]:
    """Whether the captions still read well."""
    rows = [["Model", *map(title, READING)]]
    for run in results["runs"]:
        intervals = [f" {bracket(run['changes'][metric])}" if "changes" in run else "" for metric in READING]
        rows.append([run["name"], *(f"{run['scores'][m]:.1f}{i}" for m, i in zip(READING, intervals, strict=True))])
    return rows


def tables(results: Mapping[str, Any]) -> str:
    has_reading = all(metric in run["scores"] for run in results["runs"] for metric in READING)
    return markdown(table(results)) + (f"\n\n{markdown(reading_table(results))}" if has_reading else "")


def trial_table(trials: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    """The settings that `tune` tried, by the values in which they differ."""
    first = trials[0]["settings"]
    varied = [name for name in first if any(trial["settings"].get(name) != first[name] for trial in trials)]
    varied = ["method"] if "method" in varied else varied or list(first)[1:]
    return [[*varied, "Gain (points)", "Outcome"]] + [
        [
            *(json.dumps(trial["settings"][name]).strip('"') for name in varied),
            f"{trial['gain']:+.1f}",
            f"rejected: {trial['rejected']}" if trial["rejected"] else "ahead" if trial["beats_base"] else "not ahead",
        ]
        for trial in trials
    ]


def conditions(results: Mapping[str, Any]) -> str:
    setup = results["setup"]
    text = (
        f"{results['benchmark'].upper()}: {setup['items']} answers on {setup['images']} images, greedy, at most "
        f"{setup['max_new_tokens']} new tokens, {setup['dtype']}"
        + f", longest edge {setup['longest_edge']}" * bool(setup["longest_edge"])
        + ". Brackets are 95% paired bootstrap intervals of the change from the base model."
    )
    control = " The control is the base model's captions cut at a sentence to equal recall, "
    control += "with the interval of the gap to it."
    return text + control * bool(results["recall"])


def most_named(unjudged: Mapping[str, int], count: int = 15) -> str:
    names = [f"{name} ({captions})" for name, captions in list(unjudged.items())[:count]]
    return ", ".join(names) + f" and {len(unjudged) - count} more" * (len(unjudged) > count)


def remarks(results: Mapping[str, Any]) -> list[str]:
    """What the scores leave out."""
    lines = []
    if unreadable := results["setup"].get("unreadable"):
        lines.append(f"Left out as unreadable: {', '.join(unreadable[:10])}{', ...' * (len(unreadable) > 10)}")
    for run in results["runs"]:
        if run.get("degraded"):
            lines.append(f"The captions of {run['name']} read worse: {run['degraded']}.")
        if unjudged := run["scores"].get("unjudged"):
            lines.append(f"Not judged for {run['name']}, as the truth does not track them: {most_named(unjudged)}.")
    return lines


def score_lines(scores: Mapping[str, Any]) -> str:
    shown = {name: most_named(value) if name == "unjudged" else round(value, 2) for name, value in scores.items()}
    return "\n".join(f"{name:24}{value}" for name, value in shown.items())


def markdown(rows: list[list[str]]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths, strict=True))} |" for line in lines)
