"""From scores to a token."""

from typing import Any

import numpy as np


def log_softmax(logits: Any) -> Any:
    shifted = logits - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def choose_token(scores: Any, temperature: float, top_p: float, generator: Any) -> int:
    if not temperature:
        return int(scores.argmax())
    order = np.argsort(-scores)
    mass = np.exp((scores[order].astype(np.float64) - scores.max()) / temperature).cumsum()
    mass = mass[: mass.searchsorted(top_p * mass[-1]) + 1]
    return int(order[mass.searchsorted(generator.random() * mass[-1])])
