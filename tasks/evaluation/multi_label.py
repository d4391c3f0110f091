"""Several yes/no heads that answer together."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from jepaflow.tasks.data.labels.targets import NO_FINDING
from jepaflow.tasks.evaluation.head import Head


@dataclass(frozen=True)
class MultiLabel:
    """A head weighs yes and no the same. Its odds are here multiplied by those of the finding among the labels, so
    that a rare finding's probability is calibrated. The head says yes from that share on, which is its threshold."""

    heads: Sequence[Head]
    thresholds: Sequence[float]
    target = "findings"

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(head.target for head in self.heads)

    def outputs(self, embeddings: np.ndarray) -> dict[str, np.ndarray]:
        logits = np.hstack([np.diff(head.scores(embeddings)) for head in self.heads])
        labels = ["|".join(np.array(self.classes)[found]) or NO_FINDING for found in logits > 0]
        probabilities = special.expit(logits + special.logit(self.thresholds)).astype(np.float32)
        return {"label": np.array(labels), "probabilities": probabilities}

    def confidence(self, probabilities: np.ndarray) -> np.ndarray:
        """That the answers on all findings are right, if their errors are independent."""
        return np.where(probabilities > self.thresholds, probabilities, 1 - probabilities).prod(1)
