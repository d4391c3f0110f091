import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

from jepaflow.models.statistics.moments import Moments
from jepaflow.tasks.evaluation.novelty import MAX_FALSE_ALARMS, NoveltyDetector, bounded_moments, is_much


def fitted(sites, held_out, groups=None):
    detector = NoveltyDetector.of([bounded_moments(site) for site in sites])
    distances = Moments.of(torch.from_numpy(detector.log_distances(held_out)[:, None]))
    return detector.calibrated(distances, groups or len(held_out))


@pytest.fixture(scope="module")
def digits():
    return np.random.default_rng(0).permutation(load_digits().data)


@pytest.mark.parametrize("sites", [1, 8])
def test_new_digits_are_familiar_and_shuffled_pixels_are_not(digits, sites):
    detector, new = fitted(np.split(digits[:800], sites), digits[800:900]), digits[900:]
    assert 0 < detector.unfamiliar(new).mean() <= MAX_FALSE_ALARMS
    assert np.median(detector.familiarity(new)) == 1
    assert detector.unfamiliar(np.random.default_rng(0).permuted(new, axis=1)).mean() > 0.99


def test_false_alarms_stay_few_with_few_held_out_samples(digits):
    rates = [fitted([digits[:600]], few).unfamiliar(digits[900:]).mean() for few in np.split(digits[600:900], 50)]
    assert np.mean(rates) <= MAX_FALSE_ALARMS


def test_an_odd_training_sample_cannot_be_read_from_the_detector_and_is_not_familiar():
    draw = np.random.default_rng(0)
    features = draw.normal(size=(40, 3)) @ draw.normal(size=(3, 200)) + draw.normal(size=(40, 200))
    odd = np.eye(200)[0]
    detector = fitted([np.vstack([features[:30], 1e4 * odd])], features[30:])
    assert 0 < len(detector.directions) <= 3
    assert np.abs(detector.directions @ odd).max() < 0.3 and abs(detector.mean[0]) < 2
    assert detector.unfamiliar(1e4 * odd[None]).all()


def test_features_that_do_not_vary_give_no_detector_and_nan_is_unfamiliar(digits):
    assert NoveltyDetector.of([bounded_moments(np.ones((20, 4)))]) is None
    assert fitted([digits[:100]], digits[100:120]).unfamiliar(np.full((1, 64), np.nan)).all()


@pytest.mark.parametrize(
    ("unfamiliar", "samples", "much"),
    [(0, 0, False), (1, 1, True), (1, 8, False), (6, 20, True), (90, 1000, False), (110, 1000, True)],
)
def test_much_is_more_than_false_alarms_explain(unfamiliar, samples, much):
    assert is_much(unfamiliar, samples) is much
