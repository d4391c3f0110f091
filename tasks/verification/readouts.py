"""Simple models fitted on frozen features. Each maps (known features, their labels, new features) to predictions."""

import numpy as np
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

NEIGHBOURS = 10
RIDGE_PENALTIES = np.logspace(-1, 4, 11)
INVERSE_PENALTIES = (0.01, 0.1, 1.0)
# The penalty is chosen on this many of the known samples; with under a tenth of that, the choice would be noise.
TUNING_SAMPLES = 2500
# Pure standardising blows a nearly dead feature up into noise, which would hurt raw pixels most, and flatter us.
VARIANCE_FLOOR = 0.05


def standardised(features: np.ndarray, known: np.ndarray) -> np.ndarray:
    """All the features, scaled by the statistics of the rows `known`."""
    variance = features[known].var(0)
    return (features - features[known].mean(0)) / np.sqrt(variance + VARIANCE_FLOOR * variance.mean() + 1e-12)


def linear(known: np.ndarray, labels: np.ndarray, new: np.ndarray, classify: bool) -> np.ndarray:
    if not classify:
        return RidgeCV(RIDGE_PENALTIES).fit(known.astype(np.float64), labels).predict(new)
    inverse_penalty = INVERSE_PENALTIES[1]
    if len(known) >= TUNING_SAMPLES // 10:
        end = min(len(known), TUNING_SAMPLES)
        fit, check = slice(end // 4, end), slice(end // 4)
        inverse_penalty = max(
            INVERSE_PENALTIES,
            key=lambda option: (_logistic(known[fit], labels[fit], known[check], option, 40) == labels[check]).mean(),
        )
    return _logistic(known, labels, new, inverse_penalty, 100)


def nearest(known: np.ndarray, labels: np.ndarray, new: np.ndarray, classify: bool) -> np.ndarray:
    model = KNeighborsClassifier if classify else KNeighborsRegressor
    return model(min(NEIGHBOURS, len(known)), weights="distance").fit(known, labels).predict(new)


def _logistic(
    known: np.ndarray, labels: np.ndarray, new: np.ndarray, inverse_penalty: float, iterations: int
) -> np.ndarray:
    if np.ptp(labels) == 0:
        return np.full(len(new), labels[0])
    return LogisticRegression(C=inverse_penalty, max_iter=iterations).fit(known, labels).predict(new)
