"""How often the gate's intervals miss, and how often the wrong model becomes the champion, with labels.

    python benchmarks/gate_error_rates.py [COMPARISONS] [LABELS ...]

The product's own code fits, scores and decides. Only the embeddings are simulated: each class is a normal cloud, and
two encoders share half of their noise. A head's true score is computed from the clouds, not from the labelled samples.
"""

import functools
import itertools
import sys
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from jepaflow.configs.evaluation import VerificationConfig
from jepaflow.tasks.data.prepared import Target
from jepaflow.tasks.evaluation.cross_validation import Validated, cross_validate
from jepaflow.tasks.evaluation.head import EMBEDDING, Head
from jepaflow.tasks.evaluation.head_scores import learning_gain
from jepaflow.tasks.evaluation.head_validation import as_labelled
from jepaflow.tasks.evaluation.label_sources import InMemory
from jepaflow.tasks.evaluation.protocol import Protocol, choose_protocol
from jepaflow.tasks.evaluation.scores import Gain, measurable
from jepaflow.tasks.verification.checks import gain_check

WIDTH = 24
HOLDOUT = 0.1
# The champion's best possible score, and how far each challenger's lies from it.
CHAMPION = 0.8
WORSE, BETTER = -0.02, 0.05
TEST_SAMPLES = 2000


def protocol_of(labels: np.ndarray, classes: int, held_out: np.ndarray) -> Protocol:
    names = tuple(map(str, range(classes)))
    target = Target(name="label", kind="classification", classes=names, labelled=len(labels))
    return choose_protocol(target, labels.astype(float), np.arange(len(labels)), held_out, VerificationConfig())


def validated(features: np.ndarray, labels: np.ndarray, classes: int, holdout: float = 0.0) -> Validated:
    held_out = np.arange(len(labels)) < holdout * len(labels)
    protocol = protocol_of(labels, classes, held_out)
    return cross_validate(InMemory(as_labelled([protocol], held_out), {EMBEDDING: features}), [protocol.target])[
        "label"
    ]


@functools.cache
def fresh_noise() -> np.ndarray:
    return np.random.default_rng(1).standard_normal((10, TEST_SAMPLES, WIDTH))


@functools.cache
def class_means(classes: int, best: float) -> np.ndarray:
    """So far apart that the best possible AUROC (two classes) or balanced accuracy is `best`."""
    z = np.linspace(-8, 8, 801)
    density = np.exp(-(z**2) / 2) / np.exp(-(z**2) / 2).sum()
    gap = optimize.brentq(lambda gap: density @ special.ndtr(z + gap) ** (classes - 1) - best, 0, 10)
    return np.eye(classes, WIDTH) * (special.ndtri(best) if classes == 2 else gap)


def true_score(head: Head, means: np.ndarray) -> float:
    """Over the classes that it knows."""
    if len(means) == 2:
        direction = head.weight[1] - head.weight[0]
        return float(special.ndtr(direction @ (means[1] - means[0]) / np.linalg.norm(direction) / np.sqrt(2)))
    known = [(place, int(name)) for place, name in enumerate(head.classes)]
    return float(np.mean([head.predictions(means[each] + fresh_noise()[each]) == place for place, each in known]))


class Model(NamedTuple):
    found: Validated
    truth: float


@dataclass(frozen=True)
class Cell:
    """If `skewed`, half of the classes have 95% of the samples."""

    classes: int
    skewed: bool
    labels: int

    def draw_labels(self, generator: np.random.Generator) -> np.ndarray:
        shares = np.repeat([0.95, 0.05] if self.skewed else [0.5, 0.5], self.classes // 2) / (self.classes // 2)
        return generator.permutation(np.repeat(range(self.classes), np.round(shares * self.labels).astype(int)))

    def compare(self, seed: int) -> dict[str, list[bool]]:
        """Two comparisons of each kind on one data set: each of two equal models is the champion once."""
        generator = np.random.default_rng([seed, self.classes, self.skewed, self.labels])
        labels = self.draw_labels(generator)
        shared = generator.standard_normal((len(labels), WIDTH))

        def model(better_by: float) -> Model:
            means = class_means(self.classes, CHAMPION + better_by)
            features = means[labels] + (shared + generator.standard_normal(shared.shape)) / np.sqrt(2)
            found = validated(features.astype(np.float32), labels, self.classes, HOLDOUT)
            return Model(found, true_score(found.head, means))

        champions, worse = [model(0), model(0)], model(WORSE)
        equals = [(ours.found, theirs.found) for ours, theirs in (champions, champions[::-1])]
        losses = [(worse.found.gain_over(each.found), worse.truth - each.truth) for each in champions]
        found = {
            "score covered": [_covers(each.found.scores.interval(), each.truth) for each in champions],
            "gain covered": [_covers(gain.interval, truth) for gain, truth in losses],
            "equal wins": [_wins(ours.gain_over(theirs)) for ours, theirs in equals],
            "equal passes the gate": [_wins(learning_gain(*pair)) for pair in equals],
            "worse wins": [_wins(gain) for gain, _ in losses],
        }
        if self.labels == 1000:
            better = model(BETTER).found
            found["better wins"] = [_wins(better.gain_over(each.found)) for each in champions]
        return found

    def rates(self, comparisons: int) -> dict[str, float]:
        found = [self.compare(seed) for seed in range(comparisons // 2)]
        return {name: float(np.mean([each[name] for each in found])) for name in found[0]}

    def few_label_coverage(self, comparisons: int) -> float:
        """The truth is the probe's mean over all the data sets, each with other labels to draw from."""
        means, found = class_means(self.classes, CHAMPION + 0.1), []
        for seed in range(comparisons):
            generator = np.random.default_rng([seed, self.classes, self.skewed, self.labels])
            labels = self.draw_labels(generator)
            features = (means[labels] + generator.standard_normal((len(labels), WIDTH))).astype(np.float32)
            # Half are held out, since a narrow interval is the hardest to keep honest.
            protocol = protocol_of(labels, self.classes, np.arange(len(labels)) < len(labels) // 2)
            found.append(protocol.measure(features, "few_label"))
        truth = np.mean([each.scores.mean for each in found])
        return float(np.mean([_covers(each.interval(classify=True), truth) for each in found]))


def _covers(interval: tuple[float, float], truth: float) -> bool:
    return interval[0] <= truth <= interval[1]


def _wins(gain: Gain | None) -> bool:
    return gain is not None and measurable(gain) and gain_check(gain).result == "pass"


if __name__ == "__main__":
    count, *sizes = [*map(int, sys.argv[1:])] or [200]
    for cell in itertools.starmap(Cell, itertools.product((2, 10), (False, True), sizes or (100, 1000, 6000))):
        rates = cell.rates(count) | {"few-label covered": cell.few_label_coverage(count)}
        print(cell, *(f"{name} {rate:.1%}" for name, rate in rates.items()), sep=" | ", flush=True)
