"""How surprised the base model is by a caption's words."""

import torch

from ..inference.engine import Engine
from ..modeling.chat import chat_text, context_length, text_options
from ..modeling.features.spelling import Spelling, space_after


@torch.no_grad()
def surprise(engine: Engine, prompt: str, caption: str) -> dict[str, float]:
    """The caption's negative log-likelihood, and its number of tokens.

    The model is not shown the image. With it, any caption but its own would surprise it, even a truer one.
    """
    _, model, processor = engine.loaded
    opening = chat_text(processor, 0, prompt)
    asked = processor.tokenizer.encode(opening, **text_options(processor, opening))
    written = Spelling(processor.tokenizer).encode(space_after(opening) + caption) if caption else []
    ids = torch.tensor((asked + written)[: context_length(vars(model.config.text_config))], device=model.device)
    with model.mitigation_disabled():
        logits = model(ids[None], use_cache=False).logits[0, len(asked) - 1 : -1]
    total = torch.nn.functional.cross_entropy(logits.float(), ids[len(asked) :], reduction="sum")
    return {"surprise": float(total), "scored": len(logits)}
