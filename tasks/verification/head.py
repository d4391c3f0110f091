"""A fitted linear probe, as plain numbers: what turns one encoder's embeddings into one label."""

from dataclasses import dataclass

import numpy as np
from scipy import special


@dataclass(frozen=True)
class Head:
    """scores = embeddings @ weight.T + bias, with any standardising folded in: `weight` is [K, D] and `bias` [K].

    With `classes` there is a score for each, and their softmax is the probabilities. Without, K is 1: the number.
    """

    target: str
    classes: tuple[str, ...]
    weight: np.ndarray
    bias: np.ndarray

    def scores(self, embeddings: np.ndarray) -> np.ndarray:
        return embeddings @ self.weight.T + self.bias

    def probabilities(self, embeddings: np.ndarray) -> np.ndarray:
        return special.softmax(self.scores(embeddings), 1)
