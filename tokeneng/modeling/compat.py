"""All that differs between the supported transformers releases."""

from typing import Any

from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping
from transformers.modeling_outputs import CausalLMOutputWithPast

CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"


def unwrap_tower(tower: Any) -> Any:
    """Older releases nest a CLIP or SigLIP tower one level deeper."""
    return getattr(tower, "vision_model", tower)


def inherit_key_names(model_class: Any) -> None:
    """Give a class the key renames of its base architecture, without which its output head loads as random."""
    stock = [base.__name__ for base in model_class.__mro__ if base.__module__.startswith("transformers.models.")]
    found = map(get_checkpoint_conversion_mapping, [*stock[:1], model_class.base_model_type])
    if renames := next(filter(None, found), None):
        register_checkpoint_conversion_mapping(model_class.__name__, renames, overwrite=True)
