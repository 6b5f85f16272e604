"""The method's part in `generate`: guidance, the loop guard and the request's cache."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, LogitsProcessorList, StoppingCriteriaList
from transformers.cache_utils import DynamicCache, StaticCache

from .cache import Request, find_request
from .compat import CACHE
from .guard import is_looping, unpack_vocabulary
from .questions import encode_questions
from .tokens import Picture

IMAGE_INPUTS = ("pixel_values", "pixel_attention_mask", "image_sizes")


def implausible(logits: Tensor, cutoff: float) -> Tensor:
    """Which tokens have less than `cutoff` times the best one's probability."""
    return logits < logits.amax(dim=-1, keepdim=True) + (math.log(cutoff) if cutoff else -math.inf)


@dataclass
class Turn:
    """What one `generate` call adds to its cache."""

    length: int
    pictures: list[list[Picture]]
    request: Any = None


@dataclass(eq=False)
class Guidance:
    """Applies the method's scores, and then all the other logits processors."""

    request: Request
    others: Any
    beams: bool  # Beam search hands over log-probabilities in place of logits.

    def __call__(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        method, references = self.request.method, self.request.references
        assert references is not None and method.cutoff is not None
        references = (references.log_softmax(dim=-1) if self.beams else references).to(logits.device)
        guided = self.request.tracks["main"].has_image().to(logits.device)[:, None]
        uncut = torch.where(guided, method.score(logits, references), logits)
        scores = self.others(input_ids, uncut.masked_fill(guided & implausible(logits, method.cutoff), -torch.inf))
        # Where a constraint such as `min_new_tokens` forbids every plausible token, the constraint wins.
        if self.others and (stuck := scores.isneginf().all(dim=-1, keepdim=True)).any():
            scores = torch.where(stuck, self.others(input_ids, uncut), scores)
        return scores


@dataclass(eq=False)
class LoopGuard:
    """Stops each row or beam that has an image when its answer repeats a sentence."""

    turn: Turn
    start: int
    vocabulary: dict[int, str]

    def __call__(self, input_ids: Tensor, *_: Any, **__: Any) -> Tensor:
        looping = [is_looping(answer, self.vocabulary) for answer in input_ids[:, self.start :].tolist()]
        guarded = self.turn.request.tracks["main"].has_image().to(input_ids.device)
        return guarded.new_tensor(looping) & guarded.repeat_interleave(len(looping) // len(guarded))


class Generation(GenerationMixin):
    @torch.no_grad()
    def generate(
        self,
        inputs: Tensor | None = None,
        generation_config: Any = None,
        logits_processor: Any = None,
        stopping_criteria: Any = None,
        *args: Any,
        stop_on_repeat: bool | None = None,
        pictures: list[list[Picture]] | None = None,
        **kwargs: Any,
    ) -> Any:
        """The stock `generate` with the mitigation. `stop_on_repeat` switches the loop guard for this call."""
        self.check_call(mask := kwargs.get("attention_mask"), kwargs)
        input_ids = kwargs.pop("input_ids", inputs)
        if input_ids is None or kwargs.get("custom_generate") or kwargs.get("cache_implementation") == "paged":
            raise ValueError("The mitigation needs `input_ids`, and cannot follow custom or paged decoding.")
        if (cache := kwargs.pop("cache", kwargs.pop("past_key_values", None))) is not None:
            kwargs[CACHE] = cache
        length = (input_ids if mask is None else mask).shape[1] - (0 if cache is None else int(cache.get_seq_length()))
        if length < 1:
            raise ValueError("The cache already holds this whole prompt. Pass the conversation with its new tokens.")
        images = {name: kwargs.pop(name, None) for name in IMAGE_INPUTS}
        turn = Turn(length, self.read_images(input_ids, length, **images) if pictures is None else pictures)
        criteria = StoppingCriteriaList(stopping_criteria or [])
        if (
            getattr(self.current_method().settings, "stop_on_repeat", False)
            if stop_on_repeat is None
            else stop_on_repeat
        ):
            if not hasattr(self.config, "vocabulary"):
                raise ValueError("This checkpoint was exported without the loop guard. Pass stop_on_repeat=False.")
            criteria.append(LoopGuard(turn, input_ids.shape[1], unpack_vocabulary(self.config.vocabulary)))
        return super().generate(input_ids, generation_config, logits_processor, criteria, *args, turn=turn, **kwargs)

    def ask(self, processor: Any, images: Any, prompts: Sequence[str], **options: Any) -> list[str]:
        """Answer each prompt about the same image or list of images, reading them once. `options` go to `generate`."""
        inputs = encode_questions(processor, images, prompts)
        with torch.no_grad():
            pictures = self.read_images(
                inputs["input_ids"][:1], **{name: inputs.pop(name, None) for name in IMAGE_INPUTS}
            )
        inputs = {
            name: value if self.device.type == "meta" else value.to(self.device) for name, value in inputs.items()
        }
        output = self.generate(**inputs, pictures=pictures * len(prompts), **options)
        answers = processor.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        return [answer.strip() for answer in answers]

    def _prepare_cache_for_generation(
        self, config: Any, model_kwargs: dict[str, Any], mode: Any, *a: Any, **k: Any
    ) -> None:
        if mode not in ("greedy_search", "sample", "beam_search", "beam_sample"):
            raise ValueError(f"The mitigation cannot follow {mode.value}. Use greedy, sampling or beam search.")
        if config.prefill_chunk_size or config.guidance_scale not in (None, 1):
            raise ValueError(
                "The mitigation reads a prompt whole: leave out `prefill_chunk_size` and `guidance_scale`."
            )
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
        request = arguments["model_kwargs"]["turn"].request = find_request(cache, self.current_method())
        room = config.max_length - arguments["input_ids_seq_length"]
        request.room = room if isinstance(cache, StaticCache) else min(room, 128)
        others = super()._get_logits_processor(**arguments)
        if request.method.cutoff is None:
            return others
        return LogitsProcessorList([Guidance(request, others, (config.num_beams or 1) > 1)])

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, turn: Turn | None = None, is_first_iteration: bool = False, **kwargs: Any
    ) -> dict[str, Any]:
        if turn is None or turn.request is None:
            raise ValueError("This way of decoding would skip the mitigation. Call this model's own `generate`.")
        inputs = {name: kwargs.get(name) for name in (CACHE, "output_attentions", "output_hidden_states")}
        inputs["logits_to_keep"] = 1
        if not is_first_iteration:
            return {
                "input_ids": input_ids[:, -1:].clone(memory_format=torch.contiguous_format),
                "generated": True,
                **inputs,
            }
        if turn.length == 1 and turn.request.answering:
            for track in turn.request.tracks.values():
                for tape in (track.slots, *track.tapes.values()):
                    tape.append(tape.keys[:, :, :0], tape.values[:, :, :0], False, turn.request.room)  # Makes room.
            return {"input_ids": input_ids[:, -1:], "generated": True, **inputs}  # It goes on with the same answer.
        for name in ("attention_mask", "position_ids"):
            inputs[name] = None if kwargs.get(name) is None else kwargs[name][:, -turn.length :]
        copies = len(input_ids) // max(1, len(turn.pictures))  # For beams and `num_return_sequences`.
        inputs["pictures"] = [row for row in turn.pictures for _ in range(copies)]
        return {"input_ids": input_ids[:, -turn.length :], "generated": False, "in_generate": True, **inputs}
