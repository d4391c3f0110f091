"""The closed-form head against scikit-learn's logistic regression, and its time with 1,000 classes.

    python benchmarks/head_accuracy.py [FEATURES.npz:KEY ...]

Each further file holds `labels` and embeddings under KEY. The logistic regression gets its best C in hindsight.
"""

import sys
import time

import numpy as np
from fashion_probe import read_split
from gate_error_rates import protocol_of, validated
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score

from jepaflow.tasks.evaluation.head_scores import RAW, UNTRAINED
from jepaflow.tasks.evaluation.head_validation import Embedded
from jepaflow.tasks.evaluation.probes import compared, probe_features
from jepaflow.tasks.evaluation.protocol import standardised


def against_logistic(features: np.ndarray, labels: np.ndarray, known: int, seed: int) -> tuple[float, float]:
    order = np.random.default_rng(seed).permutation(len(labels))
    test, fit = order[: len(labels) // 3], order[len(labels) // 3 :][:known]
    ours = validated(features[fit], labels[fit], 10).head.for_classes(list("0123456789")).predictions(features[test])
    scaled = standardised(features, fit)
    models = (LogisticRegression(C=c, tol=1e-3, max_iter=300).fit(scaled[fit], labels[fit]) for c in (0.01, 0.1, 1))
    theirs = max(balanced_accuracy_score(labels[test], model.predict(scaled[test])) for model in models)
    return balanced_accuracy_score(labels[test], ours), theirs


def seconds_for_many_classes(classes: int = 1000, samples: int = 12_000, width: int = 384) -> float:
    """All that a run fits and scores: the model, two forms of the untrained encoder, and the raw input."""
    generator = np.random.default_rng(0)
    labels, held_out = generator.integers(classes, size=samples), np.arange(samples) >= 10_000
    protocols = [protocol_of(labels, classes, held_out)]

    def features(gap: float) -> np.ndarray:
        means = gap * generator.standard_normal((classes, width), np.float32)
        return means[labels] + generator.standard_normal((samples, width), np.float32)

    sets = {"ours": features(0.3)}, {"plain": features(0.2), "calibrated": features(0.2)}, {RAW: features(0.2)}
    began = time.process_time()
    ours, untrained, raw = (
        probe_features(Embedded(each), protocols, held_out, baseline=each is not sets[0]) for each in sets
    )
    assert compared(ours, {UNTRAINED: untrained, RAW: raw}, None).gain.interval[0] > 0
    return time.process_time() - began


if __name__ == "__main__":
    images, classes = read_split("train")
    sources = {"digits": load_digits(return_X_y=True), "Fashion-MNIST": (images.reshape(len(images), -1), classes)}
    for path, key in (argument.rsplit(":", 1) for argument in sys.argv[1:]):
        sources[f"{path}:{key}"] = np.load(path)[key], np.load(path)["labels"].astype(int)
    for name, (x, y) in sources.items():
        for count in (100, min(6000, 2 * len(y) // 3)):
            seeds = range(1 if count > 2000 else 3)
            figures = np.mean([against_logistic(x.astype(np.float32), y, count, seed) for seed in seeds], 0)
            print(f"{name}, {count} labels: {figures[0]:.1%} against {figures[1]:.1%}", flush=True)
    print(f"1,000 classes: {seconds_for_many_classes():.0f} CPU-seconds")
