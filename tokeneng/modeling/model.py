"""The base of every family's model class: loading, images and `forward`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import GenerationMixin
from transformers.cache_utils import DynamicCache
from transformers.modeling_outputs import CausalLMOutputWithPast

from .attention import Attention
from .cache import Request, find_request
from .compat import CACHE
from .decoder import DecoderLoop
from .images import ImageReading
from .method import Method
from .settings import Depth, Settings
from .tokens import Picture, Tokens, last_true, number

DISABLED: ContextVar[tuple[int, ...]] = ContextVar("disabled", default=())
UNSUPPORTED = (
    "inputs_embeds",
    "mm_encoder_outputs",
    "image_hidden_states",
    "pixel_values_videos",
    "vision_feature_layer",
    "vision_feature_select_strategy",
)


class MitigationConfig:
    """Assigning to `mitigation` changes the settings that it names and keeps the others."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "mitigation":
            if not isinstance(value, Mapping):
                raise ValueError(f"`mitigation` must be a dict of settings, not {value!r}.")
            value = {**getattr(self, name, {}), **value}
        super().__setattr__(name, value)


def shared_columns(input_ids: Tensor, tokens: Tokens, pictures: list[list[Picture]]) -> int:
    """How many leading columns are the same in all rows, as with beams or questions about one image."""
    if len(pictures) < 2 or any(list(map(id, row)) != list(map(id, pictures[0])) for row in pictures):
        return 0
    same = ((input_ids == input_ids[0]) & (tokens.positions == tokens.positions[0])).all(dim=0)
    return int(min(same.cumprod(dim=0).sum(), last_true(tokens.real & ~tokens.visual).min()))


def check_positions(tokens: Tokens) -> None:
    if (tokens.real & (tokens.positions < tokens.positions.cummax(dim=1).values)).any():
        raise ValueError("`position_ids` start again within a row. Give each sequence a row of its own.")


class MitigatedModel(ImageReading, GenerationMixin):
    """Runs a stock model's own modules through a loop in which the method can act."""

    method_class: ClassVar[type[Method]]
    settings_class: ClassVar[type[Settings]]
    base_model_type: ClassVar[str]
    # These would replace the attention, and the mitigation with it.
    _supports_flash_attn = _supports_flex_attn = _supports_attention_backend = False

    def __init__(self, config: Any, mitigation: Mapping[str, Any] | None = None) -> None:
        if mitigation is not None:
            config.mitigation = mitigation
        super().__init__(config)
        self.current_method()  # Refuses bad settings before any weight is read.
        for layer in self.text_decoder.layers:
            layer.self_attn = (self.method_class.attention_class or Attention)(layer.self_attn)

    @classmethod
    def from_pretrained(cls, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        model, report = super().from_pretrained(*args, output_loading_info=True, **kwargs)
        if missing := sorted([*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])]):
            raise ValueError(
                f"The checkpoint lacks {len(missing)} weights, which would be random, such as {missing[0]}. "
                "Download or export it again."
            )
        if unused := sorted(key for key in report["unexpected_keys"] if not key.endswith(("inv_freq", "position_ids"))):
            raise ValueError(
                f"The checkpoint has {len(unused)} weights that its config gives no place, such as {unused[0]}. "
                "Correct the source's config.json or remove them, and export again."
            )
        return (model, report) if output_loading_info else model

    @property
    def text_decoder(self) -> Any:
        return self.model.language_model

    @contextmanager
    def mitigation_disabled(self) -> Iterator[None]:
        """Behave as the base model, in this thread only."""
        token = DISABLED.set((*DISABLED.get(), id(self)))
        try:
            yield
        finally:
            DISABLED.reset(token)

    def current_method(self) -> Method:
        depth = Depth(self.config.text_config.num_hidden_layers, self.config.vision_config.num_hidden_layers)
        if id(self) in DISABLED.get():
            return Method(Settings(), depth, self.feature_layer)
        settings = self.settings_class.parse(self.config.mitigation, depth)
        return self.method_class(settings, depth, self.feature_layer)

    def check_call(self, attention_mask: Tensor | None, options: Mapping[str, Any]) -> None:
        for name in UNSUPPORTED:
            if options.get(name) is not None:
                raise ValueError(f"The mitigation cannot follow `{name}`. Pass `input_ids` and `pixel_values`.")
        if False in (options.get("is_causal"), getattr(self.config.text_config, "is_causal", None)):
            raise ValueError("The mitigation needs a causal decoder. Leave out `is_causal`.")
        if attention_mask is not None and attention_mask.dim() != 2:
            raise ValueError("The mitigation builds its own masks. Pass a 2D `attention_mask`.")
        if self.config.text_config._attn_implementation not in ("sdpa", "eager"):
            raise ValueError("The mitigation runs with `attn_implementation` 'sdpa' or 'eager' only.")

    def embed(
        self, input_ids: Tensor, real: Tensor, positions: Tensor | None, pictures: list[Picture], request: Request
    ) -> Tokens:
        embeds = self.text_decoder.embed_tokens(input_ids)
        real, visual = real.to(embeds.device), torch.zeros_like(input_ids, dtype=torch.bool, device=embeds.device)
        gains = visual.float()
        if pictures:
            visual = input_ids.to(embeds.device) == self.config.image_token_id
            embeds = embeds.masked_scatter(visual[..., None], torch.cat([p.embeds for p in pictures]).to(embeds))
            if request.method.steered:
                gains[visual] = torch.cat([request.method.prepare(p)["gains"] for p in pictures]).to(gains)
        if positions is None:
            positions = number(real, request.tracks["main"].next_position() if request.tracks else 0)
        return Tokens(embeds, torch.where(real, positions.to(embeds.device), -1), visual, gains)

    def forward(
        self,
        input_ids: Any = None,
        *,
        pixel_values: Tensor | None = None,
        pixel_attention_mask: Tensor | None = None,
        image_sizes: Tensor | None = None,
        pictures: list[list[Picture]] | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        labels: Tensor | None = None,
        cache: Any = None,
        past_key_values: Any = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        generated: bool | None = None,
        request: Request | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        return_dict: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """Logits aligned with `input_ids`, before guidance.

        A lone token on a filled cache counts as generated, unless `generated` is False. `pictures`, from
        `read_images`, stands in for the image inputs. Only `generate` passes `request`.
        """
        cache, in_generate = past_key_values if cache is None else cache, request is not None
        if request is None:
            self.check_call(attention_mask, kwargs)
            if cache is None and (labels is None if use_cache is None else use_cache) and not self.training:
                cache = DynamicCache()
            request = find_request(cache, self.current_method())
            continues = request.prompt_end > 0 and input_ids.shape[1] == 1 and pixel_values is None
            generated = continues and generated is not False
        request.answering, real = in_generate, torch.ones_like(input_ids, dtype=torch.bool)
        if generated:
            pictures = []
        else:
            images: dict[str, Any] = {"pixel_attention_mask": pixel_attention_mask, "image_sizes": image_sizes}
            pictures = pictures or self.read_images(input_ids, pixel_values=pixel_values, **images)
            pictures = self.checked_pictures(input_ids, pictures, request.method)
            request.begin_prompt(input_ids.shape[1], attention_mask)
            if pictures and request.method.settings.checks:
                request.album.add(pictures)
            real = real if attention_mask is None else attention_mask[:, -input_ids.shape[1] :].bool()
        tokens = self.embed(input_ids, real, position_ids, [p for row in pictures for p in row], request)
        if position_ids is not None and not generated:
            check_positions(tokens)

        method = request.method
        kept = set(range(method.depth.decoder) if output_hidden_states else method.taps)
        loop = DecoderLoop(self.text_decoder, request, bool(generated), kept, [] if output_attentions else None)
        fresh = pictures and request.tracks and not request.tracks["main"].slots.buffers and not output_attentions
        shared = shared_columns(input_ids.to(tokens.visual.device), tokens, pictures) if fresh else 0
        labelled = torch.zeros_like(tokens.visual) if labels is None else labels.to(tokens.visual.device) != -100
        hidden, reached = loop.run(tokens, pictures, labelled, shared)

        columns = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = self.read_out(hidden[:, columns], loop)
        if reached is not None:
            logits = logits.masked_fill(~reached[:, columns, None].to(logits.device), 0)
        output = CausalLMOutputWithPast(
            loss=None if labels is None else self.loss_function(logits, labels, logits.shape[-1], **kwargs),
            logits=logits,
            hidden_states=(*loop.states.values(), self.text_decoder.norm(hidden)) if output_hidden_states else None,
            attentions=None if loop.attentions is None else tuple(loop.attentions),
            **{CACHE: cache},
        )
        return output.to_tuple() if return_dict is False else output

    def read_out(self, hidden: Tensor, loop: DecoderLoop) -> Tensor:
        """Logits. The references for guidance share their pass over the output head, and stay with the request."""
        length = hidden.shape[1]
        if loop.contrast_state is not None:
            hidden = torch.cat([hidden, loop.contrast_state], dim=1)
        hidden = self.text_decoder.norm(hidden)
        taps = [loop.states[index][:, -1:].to(hidden) for index in loop.request.method.taps]
        logits = self.lm_head(torch.cat([hidden, *taps], dim=1) if taps else hidden)
        loop.request.references = logits[:, length:].detach().float()
        return logits[:, :length]
