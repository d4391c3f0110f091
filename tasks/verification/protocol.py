"""Which labelled samples a probe is fitted on, and which it is scored on."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from jepaflow.configs.verification import VerificationConfig
from jepaflow.tasks.data.prepared import Target
from jepaflow.tasks.verification import readouts
from jepaflow.tasks.verification.scores import Scores

# With fewer held-out labels, an accuracy's interval is over ±10 points, and cross-validation tells more.
ENOUGH_HELD_OUT = 100
ENOUGH_GROUPS = 5
FEWEST_LABELS = 50
FOLDS = 5
# Averaging over draws of the few labels takes the luck of one draw out of the verdict.
FEW_LABEL_DRAWS = 20
# A measurement has no classes; its few-label probe gets as many labels as this many classes would.
REGRESSION_CLASSES = 20

Split = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Protocol:
    """`splits` are (rows to fit on, rows to score); no group is in both."""

    target: Target
    name: str
    labels: np.ndarray
    groups: np.ndarray
    splits: tuple[Split, ...]
    labels_per_class: int

    @property
    def classify(self) -> bool:
        return self.target.kind == "classification"

    @property
    def metric(self) -> str:
        return "accuracy" if self.classify else "mae"

    @property
    def few_label_metric(self) -> str:
        few = self.labels_per_class
        labels = f"{few} labels a class" if self.classify else f"{few * REGRESSION_CLASSES} labels"
        return f"{self.metric} on {self.target.name}, from {labels}"

    def scores(self, features: np.ndarray, kind: str) -> Scores:
        """Each sample's accuracy, or absolute error, for a `few_label`, `linear` or `knn` probe."""
        readout = readouts.nearest if kind == "knn" else readouts.linear
        total, finite = Scores.none(), np.isfinite(features).all()
        for known, new in self.splits:
            scaled = readouts.standardised(features, known) if finite else np.zeros_like(features[:, :1])
            scored, truth = scaled[new], self.labels[new]
            draws = self._few(known) if kind == "few_label" else [known]
            guesses = np.array([readout(scaled[rows], self.labels[rows], scored, self.classify) for rows in draws])
            total += Scores.of(self.groups[new], (guesses == truth if self.classify else abs(guesses - truth)).mean(0))
        return total

    def _few(self, known: np.ndarray) -> Iterator[np.ndarray]:
        generator, labels = np.random.default_rng(0), self.labels[known]
        strata = [known[labels == label] for label in np.unique(labels)] if self.classify else [known]
        count = self.labels_per_class * (1 if self.classify else REGRESSION_CLASSES)
        for _ in range(FEW_LABEL_DRAWS // len(self.splits)):
            yield np.concatenate([generator.permutation(stratum)[:count] for stratum in strata])


def choose_protocol(
    target: Target, labels: np.ndarray, groups: np.ndarray, held_out: np.ndarray, config: VerificationConfig
) -> Protocol | None:
    """The hold-out where it has enough labels, else cross-validation by group, else None: too few to probe."""
    labelled = ~np.isnan(labels)
    distinct, place = np.unique(groups[labelled], return_inverse=True)
    if labelled.sum() < FEWEST_LABELS or len(distinct) < FOLDS or np.ptp(labels[labelled]) == 0:
        return None
    known, new = np.flatnonzero(labelled & ~held_out), np.flatnonzero(labelled & held_out)
    if len(new) >= ENOUGH_HELD_OUT and len(set(groups[new])) >= ENOUGH_GROUPS and len(known) >= FEWEST_LABELS:
        name, splits = "held out", [(known, new)]
    else:
        rows, fold = np.flatnonzero(labelled), place % FOLDS
        name, splits = "cross-validated", [(rows[fold != each], rows[fold == each]) for each in range(FOLDS)]
    return Protocol(target, name, labels, groups, tuple(splits), config.labels_per_class)
