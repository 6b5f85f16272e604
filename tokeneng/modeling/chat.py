"""From images and a prompt to a model's inputs."""

from collections.abc import Sequence
from typing import Any


def chat_text(processor: Any, images: int, prompt: str) -> str:
    """One user turn in the model's chat template."""
    if (placeholder := str(processor.image_token)) in prompt:
        raise ValueError(f"The prompt holds {placeholder}, which the chat template adds for each image. Remove it.")
    content = [*[{"type": "image"}] * images, {"type": "text", "text": prompt}]
    return processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)


def text_options(processor: Any, text: str) -> dict[str, bool]:
    """A template that writes the first token itself must not get it twice."""
    first = processor.tokenizer.bos_token
    return {"add_special_tokens": not (first and text.startswith(first))}


def encode_chat(processor: Any, images: Sequence[Any], prompt: str, tensors: str = "pt") -> dict[str, Any]:
    text = chat_text(processor, len(images), prompt)
    options = text_options(processor, text)
    return dict(processor(text=[text], images=[list(images)] if images else None, return_tensors=tensors, **options))


def check_decoding(max_new_tokens: int, temperature: float, top_p: float) -> None:
    if not (max_new_tokens >= 1 and 0 <= temperature < float("inf") and 0 < top_p <= 1):
        raise ValueError("max_new_tokens must be at least 1, temperature at least 0, and top_p above 0 and at most 1.")
