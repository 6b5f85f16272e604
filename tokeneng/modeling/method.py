"""The places where a method can act."""

from typing import Any, ClassVar

from torch import Tensor

from .settings import Depth, Settings
from .tokens import Picture, Tokens


class Method:
    """The base model's behaviour. A method overrides what it changes, and keeps no state but its settings."""

    settings_class: ClassVar[type[Settings]] = Settings
    attention_class: ClassVar[Any] = None

    def __init__(self, settings: Any, depth: Depth, feature_layer: int) -> None:
        self.settings, self.depth = settings, depth
        self.saliency_layers: tuple[int, ...] = ()  # Vision layers whose attention `prepare` reads.
        self.steered = range(0)  # Decoder layers where `Attention.steer` handles generated tokens,
        self.steers_prompt = False  # and the prompt's last token too.
        self.cut = depth.decoder  # The layer whose input goes through `restructure`.
        self.contrasts = False  # Whether `contrast` gives a second sequence to run.
        self.taps: tuple[int, ...] = ()  # Layers whose inputs also go through the output head.

    def distort(self, pixels: Tensor) -> Tensor | None:
        """A second copy of one prompt's crops, for the tower to encode."""
        return None

    def can_use(self, picture: Picture) -> bool:
        """Whether a picture holds all that this method needs."""
        return set(self.saliency_layers) <= set(picture.saliency)

    def prepare(self, picture: Picture) -> dict[str, Tensor]:
        """What the method derives from an image alone. `gains`, one for each token, reach `Attention.steer`."""
        return {}

    def contrast(self, tokens: Tokens, pictures: list[Picture]) -> Tokens:
        """The prompt as the second sequence has it, with deleted tokens marked as padding."""
        raise NotImplementedError

    def restructure(
        self, loop: Any, tokens: Tokens, pictures: list[list[Picture]], labelled: Tensor
    ) -> tuple[Tokens, Tensor]:
        """The prompt as the layers from the cut on see it, and each token's column in the prompt (-1 if new)."""
        raise NotImplementedError

    def wrap_processors(self, request: Any, others: Any, beams: bool) -> Any:
        """The logits processors for `generate`, given those that it would use."""
        return others
