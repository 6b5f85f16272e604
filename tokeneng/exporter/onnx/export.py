"""Adding ONNX graphs and their runner to an export's folder."""

from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from ...cards import catalog
from ...checkpoint.config import base_config, exported_settings
from ...modeling.families.idefics3.layout import tokens_per_tile
from ...modeling.families.idefics3.model import TiledVision
from ...modeling.method import Method
from ...plumbing.files import replace_text, write_json
from ...plumbing.progress import Progress
from ..bundle import MODELING, method_class_name, runner_source
from . import seeme
from .decoder import Decoder
from .graph import FLOAT, INT64, Graph
from .ops import guidance_op
from .tracing import quiet
from .vision import vision_graphs
from .weights import Weights


def meta_model(folder: Path, dtype: torch.dtype) -> Any:
    """The export's model without its weights."""
    settings, base = exported_settings(folder), base_config(folder)
    method, family = settings["method"], base["model_type"]
    parent = getattr(import_module(f"{MODELING}.families.{family}.model"), f"Mitigated{catalog.layout(family).title}")
    method_class = Method
    if first := catalog.first_method(method):
        method_class = getattr(import_module(f"{MODELING}.methods.{first}.maths"), method_class_name(first))
    with quiet():
        config = parent.config_class.from_dict(base | {"mitigation": settings})
    with torch.device("meta"):
        members = {"method_class": method_class, "settings_class": catalog.settings_class(method)}
        model = type("Export", (parent,), members | {"__module__": parent.__module__})(config)
    return model.to(dtype).eval().requires_grad_(False)


def embedding_graph(weights: Weights) -> Graph:
    g = Graph("embed_tokens")
    rows = weights.look_up(g, "embed_tokens.weight", g.input("input_ids", INT64, ["batch", "length"]))
    g.output("inputs_embeds", rows, weights.kind, ["batch", "length", weights.stored("embed_tokens.weight").dims[1]])
    return g


def guidance_graph(model: Any) -> Graph:
    g, vocabulary = Graph("guidance"), model.config.text_config.vocab_size
    function = guidance_op(model.current_method(), vocabulary)
    for name, scores in zip(function.output, g.call(function, g.input("logits", FLOAT, [2, vocabulary])), strict=True):
        g.output(name, scores, FLOAT, [1, vocabulary])
    return g


def facts_for_checking(model: Any) -> dict[str, Any]:
    is_tiled = isinstance(model, TiledVision)
    return {
        "image_marks": model.image_marks,
        "template_mark": model.template_mark,
        "tile_tokens": tokens_per_tile(model.config) if is_tiled else None,
        "guards_all": hasattr(model.method_class.settings_class, "stop_on_repeat"),
    }


def write_graphs(folder: Path, precision: str, standalone: bool) -> None:
    model = meta_model(folder, torch.float16 if precision == "float16" else torch.float32)
    weights = Weights(folder, precision, standalone)
    guided = "contrast" in model.current_method().cached_layers()
    decoder = Decoder(model, weights)
    steps = [lambda: [decoder.build(seeme.restructure)], lambda: vision_graphs(model, weights)]
    steps.append(lambda: [embedding_graph(weights), *([guidance_graph(model)] if guided else [])])
    for step in Progress(steps, desc="Building graphs"):
        for graph in step():
            graph.save(folder)
    config = {key: value for key, value in model.config.to_dict().items() if not key.startswith("_")}
    facts = {
        "precision": precision,
        "guided": guided,
        "mitigation": config.pop("mitigation"),
        "longest_sequence": model.config.text_config.sliding_window if decoder.config.model_type == "mistral" else None,
        "headers": {} if standalone else {name: header.sha256 for name, header in weights.headers.items()},
        "sizes": {path.name: path.stat().st_size for path in sorted(folder.glob("*.data"))},
        "model": config | {"image_token_id": model.config.image_token_id},
    }
    if model.settings_class.checks:
        facts |= facts_for_checking(model)
    write_json(folder / "onnx_config.json", facts)
    replace_text(folder / "run_onnx.py", runner_source(model.settings_class.method, config["model_type"]))
