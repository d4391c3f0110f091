import math

import numpy as np
import pytest
import torch
from safetensors.torch import load, save
from scipy import linalg, stats

from jepaflow.configs.schema import Config
from jepaflow.models.statistics.spectrum import rankme
from jepaflow.tasks.evaluation.spectral.measures import (
    FeatureMoments,
    SpectralMeasures,
    spectral_measures,
    spectral_sums,
)


def measure(clean, views, cuts=()):
    parts = zip(torch.tensor(clean).tensor_split(cuts), torch.tensor(views).tensor_split(cuts, 1), strict=True)
    return spectral_measures(
        (f"site-{site}", load(save(FeatureMoments.of(*part).tensors()))) for site, part in enumerate(parts)
    )


def embeddings(rng, samples=400, width=12, views=2):
    clean = rng.normal(size=(samples, width)) @ rng.normal(size=(width, width)) + np.linspace(0, 9, samples)[:, None]
    return clean, clean + rng.normal(size=(views, samples, width))


@pytest.mark.parametrize(("samples", "width"), [(400, 12), (40, 60)])
def test_merged_over_uneven_sites_every_measure_equals_the_pooled_one(rng, samples, width):
    clean, views = embeddings(rng, samples, width, views=3)
    pooled, merged = measure(clean, views), measure(clean, views, cuts=(1, 1, 8, 30))
    for name, value in pooled:
        if not name.startswith("site_cka"):
            assert getattr(merged, name) == pytest.approx(value, abs=1e-8, rel=0), name


def test_the_spectrum_and_its_summaries_are_those_of_the_centred_features(rng):
    clean, views = embeddings(rng)
    found, singular = measure(clean, views), linalg.svdvals(clean - clean.mean(0))
    assert found.spectrum == pytest.approx(singular**2 / len(clean))
    assert found.rankme == pytest.approx(math.exp(stats.entropy(singular)))
    assert found.rankme == pytest.approx(rankme(torch.tensor(clean)))
    assert found.spread == pytest.approx(math.sqrt(clean.var(0).mean() / (clean**2).mean()))
    assert found.participation_ratio == pytest.approx((singular**2).sum() ** 2 / (singular**4).sum())


def test_canonical_correlations_are_the_principal_angles_of_the_views_in_both_orders(rng):
    clean, (a, b) = embeddings(rng)
    first, second = (both - both.mean(0) for both in (np.vstack([a, b]), np.vstack([b, a])))
    cosines = np.sort(np.cos(linalg.subspace_angles(first, second)))[::-1]
    assert measure(clean, np.stack([a, b])).canonical_correlations[:8] == pytest.approx(cosines[:8])


def test_lidar_is_the_effective_rank_of_the_discriminant_matrix(rng):
    clean, views = embeddings(rng, views=4)
    within = np.mean([np.cov(views[:, sample].T) for sample in range(len(clean))], 0)
    between = np.cov(views.mean(0).T, bias=True) - within / len(views)
    eigenvalues = linalg.eigvalsh(between, within).clip(0)
    assert measure(clean, views).lidar == pytest.approx(math.exp(stats.entropy(eigenvalues)), rel=0.01)


def test_lidar_sees_through_noise_that_inflates_rankme(rng):
    signal = np.pad(3 * rng.normal(size=(2000, 3)), ((0, 0), (0, 17)))
    views = signal + rng.normal(size=(2, 2000, 20))
    found = measure(views[0], views)
    assert found.rankme > 15 and found.lidar < 3.5


def test_unrelated_views_do_not_agree_just_because_samples_are_few(rng):
    views = rng.normal(size=(2, 100, 200))
    assert max(measure(views[0], views).canonical_correlations) < 0.7


def test_a_site_measures_known_spectra_and_correlations(rng, transparent, in_memory):
    variances = 9.0 / np.arange(1, 9)
    samples = in_memory(rng.normal(size=(6000, 8)) * variances**0.5)
    found = spectral_measures([("a", spectral_sums(transparent(8), samples, Config()))])
    assert (found.samples, found.features) == (6000, 8)
    assert found.alpha == pytest.approx(1, abs=0.05)
    assert found.canonical_correlations == pytest.approx(variances / (variances + 1), abs=0.03)


def test_the_same_rows_get_the_same_views(rng, transparent, in_memory):
    samples, rows = in_memory(rng.normal(size=(50, 4))), np.arange(10, 30)
    first, second = (spectral_sums(transparent(4), samples, Config(), rows) for _ in range(2))
    assert first["clean.count"] == 20
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_constant_features_have_no_rank_and_no_spread():
    found = measure(np.full((30, 4), 2.5), np.full((2, 30, 4), 2.5), cuts=(7,))
    assert found.scalars() == {"rankme": 0, "spread": 0, "lidar": 0, "participation_ratio": 0}


@pytest.mark.parametrize("features", [np.full((9, 4), np.nan), np.full((9, 4), np.inf), np.zeros((0, 4))])
def test_without_finite_features_nothing_is_measured_and_nothing_raises(features, transparent, in_memory):
    found = spectral_measures([("a", load(save(spectral_sums(transparent(4), in_memory(features), Config()))))])
    assert found.samples == len(features) and found.scalars() == {}
    assert math.isnan(SpectralMeasures.model_validate_json(found.model_dump_json()).rankme)
