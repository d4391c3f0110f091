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

    def outputs(self, embeddings: np.ndarray) -> dict[str, np.ndarray]:
        scores = self.scores(embeddings)
        if not self.classes:
            return {"value": scores[:, 0].astype(np.float32)}
        probabilities = special.softmax(scores, 1).astype(np.float32)
        return {"label": np.array(self.classes)[scores.argmax(1)], "probabilities": probabilities}
