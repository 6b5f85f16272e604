"""From images and a prompt to a model's inputs."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

NO_TEMPLATE = (
    "The model has no chat template that places images, which `run`, `eval` and `ask` need. "
    "Add its base model's chat_template.jinja to the source, and export again."
)


def conversation_text(processor: Any, turns: Sequence[Mapping[str, Any]], continues: bool = False) -> str:
    """Turns in the model's chat template, up to where it answers or `continues` the last one."""
    placeholder = str(processor.image_token)
    parts = [part for turn in turns for part in turn["content"]]
    said = "".join(part.get("text", "") for part in parts)
    if placeholder in said:
        raise ValueError(f"The prompt holds {placeholder}, which the chat template adds for each image. Remove it.")
    if re.search("[\ud800-\udfff]", said):
        raise ValueError("The prompt is not UTF-8 text. Type it again, or convert its file to UTF-8.")
    template = processor.chat_template or processor.tokenizer.chat_template
    options: dict[str, Any] = {"continue_final_message" if continues else "add_generation_prompt": True}
    if not processor.chat_template:
        options["chat_template"] = template
    if "enable_thinking" in str(template):  # An answer is wanted, and not the reasoning before it.
        options["enable_thinking"] = False
    try:
        text = processor.apply_chat_template(list(turns), **options) if template else ""
    except TypeError:  # A language model's template takes only strings.
        text = ""
    if not text or text.count(placeholder) != sum(part["type"] == "image" for part in parts):
        raise ValueError(NO_TEMPLATE)
    return text


def chat_text(processor: Any, images: int, prompt: str) -> str:
    content = [*[{"type": "image"}] * images, {"type": "text", "text": prompt}]
    return conversation_text(processor, [{"role": "user", "content": content}])


def text_options(processor: Any, text: str) -> dict[str, bool]:
    """A template that writes the first token itself must not get it twice."""
    first = processor.tokenizer.bos_token
    return {"add_special_tokens": not (first and text.startswith(first))}


def encode_text(processor: Any, images: Sequence[Any], text: str, tensors: str = "pt") -> dict[str, Any]:
    options = text_options(processor, text)
    return dict(processor(text=[text], images=[list(images)] if images else None, return_tensors=tensors, **options))


def encode_chat(processor: Any, images: Sequence[Any], prompt: str, tensors: str = "pt") -> dict[str, Any]:
    return encode_text(processor, images, chat_text(processor, len(images), prompt), tensors)


def check_decoding(max_new_tokens: int, temperature: float, top_p: float) -> None:
    if not (max_new_tokens >= 1 and 0 <= temperature < float("inf") and 0 < top_p <= 1):
        raise ValueError("max_new_tokens must be at least 1, temperature at least 0, and top_p above 0 and at most 1.")


def check_longest_edge(edge: int, is_sized: bool) -> None:
    if edge < 1:
        raise ValueError(f"--longest-edge must be at least 1, not {edge}.")
    if not is_sized:
        raise ValueError("--longest-edge is for models that follow an image's size, such as SmolVLM. Leave it out.")


def sizes_within(edge: int, settings: Mapping[str, Any]) -> dict[str, int]:
    """An image processor's new `size`. Qwen's counts pixels, so an image gets the area of a square with that edge."""
    if not settings.get("merge_size"):
        return {"longest_edge": edge}
    fewest = settings.get("min_pixels") or dict(settings.get("size") or {}).get("shortest_edge", 3136)
    return {"longest_edge": edge**2, "shortest_edge": min(fewest, edge**2)}


def set_longest_edge(processor: Any, edge: int | None) -> None:
    if edge is not None:
        images = processor.image_processor
        check_longest_edge(edge, is_sized=hasattr(images, "max_image_size") or hasattr(images, "merge_size"))
        images.size = type(images.size)(**sizes_within(edge, images.to_dict()))


def context_length(decoder: Mapping[str, Any]) -> int:
    """Past its context a model goes on, with nonsense. Scaled positions stretch the context."""
    rope = decoder.get("rope_parameters") or {}
    original = rope.get("original_max_position_embeddings", decoder["max_position_embeddings"])
    return max(decoder["max_position_embeddings"], int(original * (rope.get("factor") or 1)))


def check_context(decoder: Mapping[str, Any], length: int) -> None:
    if length >= (context := context_length(decoder)):
        raise ValueError(
            f"The prompt and its images take {length} tokens, and the model's context is {context}. "
            "Shorten the prompt, or pass fewer or smaller images."
        )
