"""The base of every family's model class: loading, and `forward` around the stock decoder."""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.cache_utils import Cache, DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast

from .attention import Step, mitigate, mix_into
from .cache import CacheLayer, Request
from .compat import CACHE
from .images import ImageReading
from .method import Call, Method
from .settings import Depth, Settings
from .tokens import Picture, Tokens, last_true

DISABLED: ContextVar[tuple[int, ...]] = ContextVar("disabled", default=())
OWNERS: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[MitigatedModel]]" = weakref.WeakKeyDictionary()
UNSUPPORTED = (
    "inputs_embeds",
    "mm_encoder_outputs",
    "image_hidden_states",
    "interpolate_pos_encoding",
    "pixel_values_videos",
    "vision_aspect_ratio",
    "vision_feature_layer",
    "vision_feature_select_strategy",
)


class MitigationConfig:
    """Assigning to `mitigation` changes the settings that it names and keeps the others."""

    def __setattr__(self, name: str, value: object) -> None:
        if name == "mitigation":
            if not isinstance(value, Mapping):
                raise ValueError(f"`mitigation` must be a dict of settings, not {value!r}.")
            value = {**getattr(self, name, {}), **value}
        super().__setattr__(name, value)


class InnerModel(nn.Module):
    """Mixed into `model.model`, which some trainers call to apply the output head themselves."""

    def forward(self, *args: Tensor, **kwargs: Any) -> BaseModelOutputWithPast:
        if not (owner := OWNERS[self]() if self in OWNERS else None):
            raise ValueError("Without the model that it was part of, this would skip the mitigation. Keep the whole.")
        return owner.run_decoder(*args, **kwargs)[0]


def shared_columns(input_ids: Tensor, tokens: Tokens) -> int:
    """How many leading columns are the same in all rows, as with beams or questions about one image."""
    if len(input_ids) < 2 or not torch.equal(tokens.images.amax(dim=1), tokens.images.amax().expand(len(input_ids))):
        return 0
    parts = (input_ids.to(tokens.images.device), tokens.positions, tokens.images)
    same = torch.stack([(part == part[0]).all(dim=0) for part in parts]).all(dim=0)
    return int(min(same.cumprod(dim=0).sum(), last_true(tokens.real & ~tokens.visual).min()))


class MitigatedModel(ImageReading, GenerationMixin):
    """Embeds the prompt, and lets the method run the stock decoder over it."""

    method_class: ClassVar[type[Method]]
    settings_class: ClassVar[type[Settings]]
    base_model_type: ClassVar[str]
    attention_mixins: ClassVar[tuple[type, ...]] = ()  # The family's own changes to attention.
    is_recurrent = False  # Whether some layers keep one state in place of a slot for each token.
    # These would replace the attention, and the mitigation with it.
    _supports_flash_attn = _supports_flex_attn = _supports_attention_backend = False

    def __init__(self, config: Any, mitigation: Mapping[str, object] | None = None) -> None:
        if mitigation is not None:
            config.mitigation = mitigation
        super().__init__(config)
        self.current_method()  # Refuses bad settings before any weight is read.
        for layer in self.text_decoder.layers:
            if hasattr(layer, "self_attn"):
                mitigate(layer.self_attn, *self.attention_mixins, self.method_class.attention_class)
        self.method_class.install(self.text_decoder.layers)
        if (inner := getattr(self, "model", self.text_decoder)) is not self.text_decoder:
            mix_into(inner, type(inner).__name__, InnerModel)
            OWNERS[inner] = weakref.ref(self)

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        OWNERS[self.base_model] = weakref.ref(self)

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
    def text_decoder(self) -> PreTrainedModel:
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
        vision = self.config.vision_config
        depth = Depth(
            self.config.text_config.num_hidden_layers, getattr(vision, "depth", 0) or vision.num_hidden_layers
        )
        if id(self) in DISABLED.get():
            return Method(Settings(), depth, 0)
        settings = self.settings_class.parse(self.config.mitigation, depth)
        return self.method_class(settings, depth, self.feature_layer(depth.vision))

    def find_request(self, cache: Cache | None) -> Request:
        """The request that a cache continues, or a new one if it is empty."""
        method = self.current_method()
        if cache is not None and hasattr(cache, "get_seq_length") and cache.get_seq_length():
            if not hasattr(cache, "request") or cache.request.method.settings != method.settings:
                raise ValueError("This cache was filled without the mitigation, or with other settings. Start anew.")
            return cache.request
        request = Request(method)
        if cache is not None:
            request.move_into(cache, self.cache_layer)
        return request

    def cache_layer(self, index: int, static: bool) -> CacheLayer:
        return CacheLayer(static)

    def check_call(self, attention_mask: Tensor | None, options: Mapping[str, object]) -> None:
        for name in UNSUPPORTED:
            if options.get(name) is not None:
                raise ValueError(f"The mitigation cannot follow `{name}`. Pass `input_ids` and `pixel_values`.")
        if False in (options.get("is_causal"), getattr(self.config.text_config, "is_causal", None)):
            raise ValueError("The mitigation needs a causal decoder. Leave out `is_causal`.")
        if attention_mask is not None and attention_mask.dim() != 2:
            raise ValueError("The mitigation builds its own masks. Pass a 2D `attention_mask`.")
        if self.config.text_config._attn_implementation not in ("sdpa", "eager"):
            raise ValueError("The mitigation runs with `attn_implementation` 'sdpa' or 'eager' only.")

    def number(self, tokens: Tokens, start: Tensor | int, given: Tensor | None = None) -> Tokens:
        """Give the real tokens consecutive positions from `start`, or else the caller's."""
        real = tokens.real
        positions = real.cumsum(dim=1) - 1 + start if given is None else given.to(real.device)
        return tokens._replace(positions=torch.where(real, positions, -1))

    def rotary_positions(self, tokens: Tokens) -> Tensor:
        return tokens.positions.clamp(min=0)

    def rotary(self, tokens: Tokens, layer: int) -> tuple[Tensor, Tensor]:
        return self.text_decoder.rotary_emb(tokens.embeds, self.rotary_positions(tokens))

    def decode(self, step: Step, hidden_states: list[Tensor] | None = None) -> Tensor:
        """The stock decoder's output. The step holds the cache and the masks, so the decoder gets neither."""
        output = self.text_decoder(
            inputs_embeds=step.tokens.embeds,
            position_ids=self.rotary_positions(step.tokens),
            attention_mask=step.tokens.embeds.new_zeros(1, 1, 1, 1),
            use_cache=False,
            output_hidden_states=hidden_states is not None,
            step=step,
        )
        if not step.attended:
            raise RuntimeError("The decoder's attention was replaced, which skips the mitigation. Load it unpatched.")
        if hidden_states is not None:
            hidden_states += output.hidden_states
        return output.last_hidden_state.to(step.tokens.embeds.device)

    def begin_prompt(self, request: Request, length: int, attention_mask: Tensor | None) -> None:
        seen = request.sequences["main"].slots.get_seq_length() if request.sequences else 0
        covers_cache = seen and attention_mask is not None and attention_mask.shape[1] == seen + length
        if covers_cache and request.hide_padding(attention_mask[:, :seen]) and self.is_recurrent:  # type: ignore[index]
            raise ValueError("This model cannot forget the padding in its cache. Send the whole conversation again.")
        request.prompt_end = seen + length
        if request.capacity and not request.answering:
            request.room = max(1, request.capacity - request.prompt_end)

    def run_decoder(
        self,
        input_ids: Tensor,
        *,
        pictures: list[list[Picture]] | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        generated: bool | None = None,
        request: Request | None = None,
        **options: Any,
    ) -> tuple[BaseModelOutputWithPast, Call]:
        cache = next((options[name] for name in ("cache", "past_key_values") if options.get(name) is not None), None)
        in_generate = request is not None
        if request is None:
            self.check_call(attention_mask, options)
            if cache is None and (labels is None if use_cache is None else use_cache) and not self.training:
                cache = DynamicCache()
            request = self.find_request(cache)
            continues = request.prompt_end > 0 and input_ids.shape[1] == 1 and options.get("pixel_values") is None
            generated = continues and generated is not False
        request.answering = in_generate
        is_first = not generated and request.sequences and not request.prompt_end
        if not generated:
            pictures = self.checked_pictures(input_ids, pictures or self.read_images(input_ids, **options), request)
            self.begin_prompt(request, input_ids.shape[1], attention_mask)

        tokens = self.embed(input_ids, None if generated else attention_mask, pictures or [], request)
        start = request.sequences["main"].next_position() if request.sequences else 0
        tokens = self.number(tokens, start, position_ids)
        if not generated and tokens.goes_back():
            raise ValueError("`position_ids` start again within a row. Give each sequence a row of its own.")

        call = Call(self, request, tokens, bool(generated), labels)
        call.attentions = [] if options.get("output_attentions") else None
        call.hidden_states = [] if options.get("output_hidden_states") else None
        if is_first and pictures and call.attentions is None and call.hidden_states is None:
            call.shared = shared_columns(input_ids, tokens)
        output = BaseModelOutputWithPast(
            last_hidden_state=request.method.run(call),
            hidden_states=None if call.hidden_states is None else tuple(call.hidden_states),
            attentions=None if call.attentions is None else tuple(call.attentions),
            **{CACHE: cache},
        )
        return output, call

    def forward(
        self,
        input_ids: Tensor | None = None,
        *,
        pixel_values: Tensor | None = None,
        pixel_attention_mask: Tensor | None = None,
        image_sizes: Tensor | None = None,
        qformer_input_ids: Tensor | None = None,
        qformer_attention_mask: Tensor | None = None,
        image_grid_thw: Tensor | None = None,
        batch_num_images: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        labels: Tensor | None = None,
        cache: Cache | None = None,
        past_key_values: Cache | None = None,
        logits_to_keep: int | Tensor = 0,
        return_dict: bool | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast | tuple[Tensor, ...]:
        """Logits aligned with `input_ids`, before guidance.

        A lone token on a filled cache counts as generated, unless `generated` is False. `pictures`, from
        `read_images`, stands in for the image inputs. Trainers read this signature to choose a data set's columns.
        """
        inner, call = self.run_decoder(
            input_ids,  # type: ignore[arg-type]
            pixel_values=pixel_values,
            pixel_attention_mask=pixel_attention_mask,
            image_sizes=image_sizes,
            qformer_input_ids=qformer_input_ids,
            qformer_attention_mask=qformer_attention_mask,
            image_grid_thw=image_grid_thw,
            batch_num_images=batch_num_images,
            attention_mask=attention_mask,
            position_ids=position_ids,
            labels=labels,
            cache=past_key_values if cache is None else cache,
            **kwargs,
        )
        columns = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        hidden = inner.last_hidden_state[:, columns]
        # The references for guidance share their pass over the output head, and stay with the request.
        logits = self.get_output_embeddings()(torch.cat([hidden, *call.references], dim=1))
        call.request.references = logits[:, hidden.shape[1] :].detach().float()
        logits = logits[:, : hidden.shape[1]]
        output = CausalLMOutputWithPast(
            loss=None if labels is None else self.loss_function(logits, labels, logits.shape[-1], **kwargs),
            logits=logits,
            **{name: value for name, value in inner.items() if name != "last_hidden_state"},
        )
        return output.to_tuple() if return_dict is False else output
