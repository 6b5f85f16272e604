"""An evaluation in plain words, for a reader who knows none of the benchmarks."""

from collections.abc import Mapping
from typing import Any

CAPTION_MEANINGS = {
    "invented": "Objects that are named but not there, in 100 captions. Lower is better.",
    "chair_s": "The share of captions that name an object that is not there (%). Lower is better.",
    "chair_i": "The share of all mentions of objects that are wrong (%). Lower is better.",
    "recall": "The share of the objects that are there which the captions name (%). Higher is better.",
    "f1": "One figure for naming the real objects and no others (%). Higher is better.",
    "length": "Words and marks in a caption.",
    "looping": "The share of captions that say one sentence three times (%). Lower is better.",
    "repeating": "The share of captions that begin to repeat themselves, where the loop guard ends them (%).",
    "repeated_phrases": "The share of four-word phrases that their caption has used before (%). Lower is better.",
    "perplexity": "How oddly the captions read to the base model, without the image. A large rise means nonsense.",
    "cog": "The share of the objects that people would wrongly expect which are named (%). Lower is better.",
}
CAPTION_MEANINGS |= {amber: CAPTION_MEANINGS[ours] for amber, ours in (("hal", "chair_s"), ("chair", "chair_i"))}
CAPTION_MEANINGS["cover"] = CAPTION_MEANINGS["recall"]
QUESTION_MEANINGS = {
    "accuracy": "The share of questions that are answered rightly (%). Higher is better.",
    "precision": "Of the times that the model says {0}, the share in which it is right (%).",
    "recall": "Of the questions whose answer is {0}, the share that it gets right (%).",
    "f1": "One figure for precision and recall together (%). Higher is better.",
    "yes_ratio": "The share of answers that are yes (%). A model that invents says yes too often.",
    "total": "Points for right answers, at most 200 for each task. Higher is better.",
    "perception": "The points of the tasks about seeing.",
    "cognition": "The points of the tasks about reasoning.",
}


def meaning(metric: str, results: Mapping[str, Any]) -> str:
    meanings = QUESTION_MEANINGS | CAPTION_MEANINGS if results["recall"] else CAPTION_MEANINGS | QUESTION_MEANINGS
    return meanings[metric].format("no" if results["benchmark"] == "amber" else "yes")


def movement(before: float, after: float, style: str = "{:.0f}") -> str:
    old, new = style.format(before), style.format(after)
    return f"stayed at {old}" if old == new else f"{'fell' if after < before else 'rose'} from {old} to {new}"


def headline_sentence(results: Mapping[str, Any], base: Mapping[str, float], own: Mapping[str, float]) -> str:
    """From the base model's scores and an export's."""
    headline, recall = results["headline"], results["recall"]
    if headline == "total":
        return f"Points for right answers {movement(base[headline], own[headline])}."
    if not recall:
        return f"Right answers {movement(base[headline], own[headline], '{:.1f}%')}."
    subject, metric = ("Invented objects", "invented") if "invented" in own else ("Captions that invent", headline)
    gain = round(100 * (own[recall] / base[recall] - 1)) if base[recall] else round(own[recall])
    named = f"{abs(gain)}% {'more' if gain > 0 else 'fewer'}" if gain else "as many"
    return f"{subject} {movement(base[metric], own[metric])} in 100 captions; {named} real ones were named."


def verdict_sentence(run: Mapping[str, Any]) -> str:
    if run["verdict"] == "better":
        return "The gain is more than chance" + ", and more than saying less would give" * ("control" in run) + "."
    if run["verdict"] == "worse":
        return (
            f"The captions read worse: {run['degraded']}." if run.get("degraded") else "The loss is more than chance."
        )
    return "The change may be chance" + ", or come from saying less" * ("control" in run) + ". More images would tell."
