"""SeeMe's steps 1 and 3 in the decoder's graph, in a branch that only a prompt with images takes."""

from typing import Any

import onnx
import torch

from ...modeling.attention import visible
from ...modeling.features.pruning import attention_paid, find_question, kept_tokens
from ...modeling.methods.seeme.maths import refined_order
from .decoder import Decoder
from .graph import FLOAT, INT64, Graph
from .tracing import custom_op


def question_scores(queries: Any, keys: Any, question: Any, head_width: int) -> Any:
    """The question's attention to each key. It is the end of the queries, and so of the keys."""
    asked = question.nonzero()[:, 0]
    queries, keys = (part.unflatten(-1, (-1, head_width)).transpose(1, 2) for part in (queries, keys))
    positions = torch.arange(keys.shape[2])[None]
    return attention_paid(
        queries[:, :, asked], keys, visible(asked + keys.shape[2] - queries.shape[2], positions, None)
    )


def examples(decoder: Decoder, queries: int, keys: int) -> dict[str, Any]:
    return {
        "queries": (torch.rand(1, queries, decoder.heads * decoder.head_width), [1]),
        "keys": (torch.rand(1, keys, decoder.shared_heads * decoder.head_width), [1]),
        "token_images": (torch.tensor([-1, 0, 0, 0, 1, 1, 1, -1, -1]), [0]),
        "quotas": (torch.tensor([1, 1]), [0]),
    }


def select_op(decoder: Decoder) -> onnx.FunctionProto:
    def select(queries: Any, keys: Any, images: Any, quotas: Any) -> Any:
        question = find_question(images >= 0, images < -1)
        scores = question_scores(queries, keys, question, decoder.head_width)
        kept = kept_tokens(scores, images, quotas, question).nonzero()[:, 0]
        return kept, question[kept]

    return custom_op("SeeMeSelect", select, examples(decoder, 9, 9), ["kept", "question"])


def refine_op(decoder: Decoder) -> onnx.FunctionProto:
    def refine(queries: Any, keys: Any, images: Any, quotas: Any, kept: Any, question: Any, origins: Any) -> Any:
        scores = question_scores(queries, keys, question, decoder.head_width)
        return refined_order(
            scores, images[origins], torch.full_like(quotas, decoder.method.settings.select), images, kept
        )

    inputs = examples(decoder, 5, 11) | {
        "kept": (torch.tensor([0, 1, 4, 7, 8]), [0]),
        "question": (torch.arange(5) > 2, [0]),
    }
    return custom_op("SeeMeRefine", refine, inputs | {"pool_origins": (torch.arange(1, 7), [0])}, ["order"])


def restructure(decoder: Decoder, hidden: str, queries: str, keys: str) -> tuple[str, str]:
    """The hidden states and positions that the layers from the cut on see."""
    main, cut, kind, width = decoder.graph, decoder.method.cut, decoder.weights.kind, decoder.config.hidden_size
    images, quotas = main.input("token_images", INT64, ["length"]), main.input("quotas", INT64, ["images"])
    g, unchanged = Graph("with_images", main), Graph("without_images", main)
    kept, question = g.call(select_op(decoder), g.cast(queries, FLOAT), g.cast(keys, FLOAT), images, quotas)
    rows, columns = g("Gather", hidden, kept, axis=1), kept
    if decoder.method.settings.select:
        pool, origins = main.input("pool", FLOAT, ["pooled", width]), main.input("pool_origins", INT64, ["pooled"])
        layout = g("Concat", g("Unsqueeze", g.cast(pool, kind), [0]), rows, axis=1)
        columns = g("Concat", origins, kept, axis=0)
        projected = []
        for part, states, own in (("q", rows, kept), ("k", layout, columns)):
            normed = decoder.norm(g, states, f"layers.{cut}.input_layernorm")
            rotary = decoder.rotary(g, g("Gather", "position_ids", own, axis=1))
            projected.append(g.cast(decoder.project(g, normed, cut, part, rotary)[0], FLOAT))
        order = g.call(refine_op(decoder), *projected, images, quotas, kept, question, origins)
        rows, columns = g("Gather", layout, order, axis=1), g("Gather", columns, order)
    results = ((g, rows, g("Gather", "position_ids", columns, axis=1)), (unchanged, hidden, "position_ids"))
    for branch, states, positions in results:
        branch.output(f"{branch.proto.name}.hidden", states, kind, [None, None, width])
        branch.output(f"{branch.proto.name}.positions", positions, INT64, [None, None, *decoder.position_axes])
    has_images = main("Greater", main("Size", quotas), 0)
    return main("If", has_images, outputs=2, then_branch=g.proto, else_branch=unchanged.proto)
