"""The method's part in `generate`: its scores and the request's cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, LogitsProcessorList, StoppingCriteriaList
from transformers.cache_utils import DynamicCache, StaticCache

from .compat import CACHE
from .questions import answer_rows, encode_questions, rows_interfere
from .settings import Settings
from .tokens import Picture

IMAGE_INPUTS = (
    *("pixel_values", "pixel_attention_mask", "image_sizes", "image_grid_thw", "batch_num_images"),
    *("qformer_input_ids", "qformer_attention_mask"),
)
LATER_ARGUMENTS = ("prefix_allowed_tokens_fn", "synced_gpus", "assistant_model", "streamer")


@dataclass
class Turn:
    """What one `generate` call adds to its cache."""

    prompt: Tensor
    length: int  # How many of the prompt's tokens are new to the cache.
    pictures: list[list[Picture]]
    criteria: list[Any]
    watchers: list[Any] = field(default_factory=list)  # Logits processors that see the logits before all others.
    may_stop: Callable[[int, list[int]], bool] | None = None  # For the loop guard, by prompt row and answer.
    request: Any = None  # These two are known once the stock `generate` has begun.
    config: Any = None

    def answers(self, sequences: Tensor) -> list[list[int]]:
        return sequences[:, self.prompt.shape[1] :].tolist()

    def prompt_rows(self, count: int) -> list[int]:
        """Which prompt each of `count` beams or returned sequences answers."""
        return [index * len(self.prompt) // count for index in range(count)]

    def has_image(self) -> list[bool]:
        """For each prompt, once the model has read it. Earlier turns count."""
        rows = self.request.sequences["main"].has_image()
        return rows[:: len(rows) // len(self.prompt)].tolist()


class Generation(GenerationMixin):
    # Some families' own versions look for image inputs, or keep a request's positions on the model.
    _expand_inputs_for_generation = GenerationMixin.__dict__["_expand_inputs_for_generation"]
    _prepare_position_ids_for_generation = GenerationMixin._prepare_position_ids_for_generation

    @staticmethod
    def extend_settings(settings_class: type[Settings]) -> type[Settings]:
        """The checkpoint's settings, given its method's."""
        return settings_class

    @torch.no_grad()
    def generate(
        self,
        inputs: Tensor | None = None,
        generation_config: Any = None,
        logits_processor: Any = None,
        stopping_criteria: Any = None,
        *args: Any,
        pictures: list[list[Picture]] | None = None,
        **kwargs: Any,
    ) -> Any:
        """The stock `generate` with the mitigation."""
        self.check_call(mask := kwargs.get("attention_mask"), kwargs)
        input_ids = kwargs.pop("input_ids", inputs)
        if input_ids is None or kwargs.get("custom_generate") or kwargs.get("cache_implementation") == "paged":
            raise ValueError("The mitigation needs `input_ids`, and cannot follow custom or paged decoding.")
        if (cache := kwargs.pop("cache", kwargs.pop("past_key_values", None))) is not None:
            kwargs[CACHE] = cache
        length = (input_ids if mask is None else mask).shape[1] - (0 if cache is None else int(cache.get_seq_length()))
        if length < 1:
            raise ValueError("The cache already holds this whole prompt. Pass the conversation with its new tokens.")
        if length > input_ids.shape[1]:
            raise ValueError("The cache lacks some of the tokens before `input_ids`. Pass the whole conversation.")
        images = {name: kwargs.pop(name, None) for name in IMAGE_INPUTS}
        for name in ("token_type_ids", "mm_token_type_ids"):  # These only say again which tokens are visual.
            kwargs.pop(name, None)
        if pictures is None:
            pictures = self.read_images(input_ids, length, **images)
        turn = Turn(input_ids, length, pictures, list(stopping_criteria or []))
        kwargs.update(zip(LATER_ARGUMENTS, args, strict=False))
        kwargs |= {"generation_config": generation_config, "logits_processor": logits_processor}
        try:
            return self.take_turn(turn, **kwargs)
        finally:  # These point back to the turn, and would keep its cache alive until the next garbage collection.
            turn.criteria = turn.watchers = []
            turn.may_stop = None

    def take_turn(self, turn: Turn, **options: Any) -> Any:
        if options.pop("stop_on_repeat", None):
            raise ValueError("This method has no loop guard. Leave out `stop_on_repeat`.")
        if options.pop("check", None):
            raise ValueError("The self-check is off, or this checkpoint has none. Export with --method check.")
        criteria = StoppingCriteriaList(turn.criteria)
        return GenerationMixin.generate(self, turn.prompt, stopping_criteria=criteria, turn=turn, **options)

    def ask(self, processor: Any, images: Any, prompts: Sequence[str], **options: Any) -> list[str]:
        """Answer each prompt about the same image or list of images, reading them once. `options` go to `generate`."""
        if self.reads_instruction and not isinstance(prompts, str) and len(prompts) > 1:
            return [self.ask(processor, images, [prompt], **options)[0] for prompt in prompts]
        inputs = encode_questions(processor, images, prompts)
        ids, mask = inputs.pop("input_ids"), inputs.pop("attention_mask")
        with torch.no_grad():
            options["pictures"] = self.read_images(ids[:1], **inputs) * len(prompts)
        if not rows_interfere(self):
            return answer_rows(self, processor, ids, mask, **options)[0]
        options["pictures"] = options["pictures"][:1]
        rows = [row[real.bool()][None] for row, real in zip(ids, mask, strict=True)]
        return [answer_rows(self, processor, row, torch.ones_like(row), **options)[0][0] for row in rows]

    def _prepare_cache_for_generation(
        self, config: Any, model_kwargs: dict[str, Any], mode: Any, *a: Any, **k: Any
    ) -> None:
        if mode not in ("greedy_search", "sample", "beam_search", "beam_sample"):
            raise ValueError(f"The mitigation cannot follow {mode.value}. Use greedy, sampling or beam search.")
        if config.prefill_chunk_size or config.guidance_scale not in (None, 1):
            raise ValueError(
                "The mitigation reads a prompt whole: leave out `prefill_chunk_size` and `guidance_scale`."
            )
        if config.cache_implementation == "hybrid":  # Gemma's files name it. The tokens are the same without.
            config.cache_implementation = None
        if config.cache_implementation not in (None, "dynamic", "static"):
            raise ValueError("The mitigation works with `cache_implementation` 'dynamic' or 'static' only.")
        config.use_cache = True  # The request's state lives in the cache, and the tokens are the same.
        if model_kwargs.get(CACHE) is not None:
            super()._prepare_cache_for_generation(config, model_kwargs, mode, *a, **k)
        elif config.cache_implementation == "static":
            model_kwargs[CACHE] = StaticCache(config=self.config.text_config, max_cache_len=config.max_length)
        else:
            model_kwargs[CACHE] = DynamicCache()

    def _get_logits_processor(self, **arguments: Any) -> Any:
        config, cache = arguments["generation_config"], arguments["model_kwargs"][CACHE]
        turn = arguments["model_kwargs"]["turn"]
        turn.request = request = self.find_request(cache)
        turn.config = config
        room = config.max_length - arguments["input_ids_seq_length"]
        request.room = room if isinstance(cache, StaticCache) else min(room, 128)
        others = super()._get_logits_processor(**arguments)
        processors = request.method.wrap_processors(request, others, beams=(config.num_beams or 1) > 1)
        return LogitsProcessorList([*turn.watchers, *processors])

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, turn: Turn | None = None, is_first_iteration: bool = False, **kwargs: Any
    ) -> dict[str, Any]:
        if turn is None or turn.request is None:
            raise ValueError("This way of decoding would skip the mitigation. Call this model's own `generate`.")
        inputs = {name: kwargs.get(name) for name in (CACHE, "output_attentions", "output_hidden_states")}
        inputs |= {"logits_to_keep": 1, "request": turn.request, "generated": True}
        resumes = is_first_iteration and turn.length == 1 and turn.request.answering  # The same answer goes on.
        if resumes:
            for layer in turn.request.cache_layers():
                layer.make_room(turn.request.room)
        if resumes or not is_first_iteration:
            return inputs | {"input_ids": input_ids[:, -1:].clone(memory_format=torch.contiguous_format)}
        positions, copies = kwargs.get("position_ids"), len(input_ids) // max(1, len(turn.pictures))
        return inputs | {
            "input_ids": input_ids[:, -turn.length :],
            "attention_mask": kwargs.get("attention_mask"),
            "position_ids": None if positions is None else positions[:, -turn.length :],
            "pictures": [row for row in turn.pictures for _ in range(copies)],  # For beams and several sequences.
            "generated": False,
        }
