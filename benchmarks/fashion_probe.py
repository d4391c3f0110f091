"""The Fashion-MNIST probe: logistic regression on standardised frozen features, scored on the 10,000 test images."""

import functools
import gzip
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

FOLDER = Path("/usr/share/datasets/fashion-mnist")
LABELS = 10_000
FEW_PER_CLASS = 10
FEW_DRAWS = 5
INVERSE_PENALTY = 0.01


@functools.cache
def read_split(name: str) -> tuple[np.ndarray, np.ndarray]:
    """The first 10,000 uint8 images [N, 28, 28] of `train` or `t10k`, and their labels."""
    with gzip.open(FOLDER / f"{name}-images-idx3-ubyte.gz") as file:
        images = np.frombuffer(file.read(16 + LABELS * 784), np.uint8, offset=16).reshape(-1, 28, 28)
    with gzip.open(FOLDER / f"{name}-labels-idx1-ubyte.gz") as file:
        return images, np.frombuffer(file.read(8 + LABELS), np.uint8, offset=8)


def probe_accuracies(embed: Callable[[np.ndarray], np.ndarray]) -> tuple[float, float]:
    """Percent correct from 10,000 labels, and from 100 (the mean of five draws). `embed` takes uint8 [N, 28, 28]."""
    (train_images, labels), (test_images, truth) = read_split("train"), read_split("t10k")
    train, test = embed(train_images), embed(test_images)
    if not (np.isfinite(train).all() and np.isfinite(test).all()):
        return 10.0, 10.0  # chance: no probe can be fitted
    scaler = StandardScaler().fit(train)
    train, test = scaler.transform(train), scaler.transform(test)

    def accuracy(rows: np.ndarray) -> float:
        # NumPy's, SciPy's and OpenMP's threads would spin against each other.
        with threadpool_limits(1), warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            probe = LogisticRegression(C=INVERSE_PENALTY, max_iter=200).fit(train[rows], labels[rows])
        return 100 * float(probe.score(test, truth))

    by_class = np.stack([np.flatnonzero(labels == label)[: FEW_DRAWS * FEW_PER_CLASS] for label in range(10)])
    few = [accuracy(draw.flatten()) for draw in np.split(by_class, FEW_DRAWS, axis=1)]
    return accuracy(np.arange(LABELS)), float(np.mean(few))
