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
        self.taps: tuple[int, ...] = ()  # Layers whose inputs go through the output head, for `score`.
        self.cutoff: float | None = None  # Turns on `score`, for tokens at least this likely relative to the best.

    def distort(self, pixels: Tensor) -> Tensor | None:
        """A second copy of one prompt's crops, for the tower to encode."""
        return None

    def prepare(self, picture: Picture) -> dict[str, Tensor]:
        """What the method derives from an image alone. `gains`, one for each token, reach `Attention.steer`."""
        return {}

    def contrast(self, tokens: Tokens, pictures: list[Picture]) -> Tokens:
        """The prompt as the second sequence has it, with deleted tokens marked as padding."""
        raise NotImplementedError

    def restructure(self, row: Any) -> tuple[Tokens, Tensor]:
        """A `Row` as the layers from the cut on see it, and each token's column in the prompt (-1 if new)."""
        raise NotImplementedError

    def score(self, logits: Tensor, references: Tensor) -> Tensor:
        """Scores from logits (batch, vocabulary) and those of the contrast or the taps (batch, n, vocabulary)."""
        raise NotImplementedError
