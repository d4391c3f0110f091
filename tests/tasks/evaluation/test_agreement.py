import numpy as np
import pytest
import torch
from torch import nn

from jepaflow.models.batch import Batch
from jepaflow.tasks.evaluation.agreement import Agreement, embed_versions, neighbour_agreement
from jepaflow.tasks.evaluation.scores import Scores

ALONE = np.arange(200)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


class Identity(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.features, self.unused = features, nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return x.flatten(1), x


class InMemory:
    def __init__(self, x, ids):
        self.x, self.ids = x, torch.as_tensor(ids)

    def __len__(self):
        return len(self.x)

    def batch(self, places):
        return Batch({"x": self.x[places]}, self.ids[places], self.ids[places])


def test_the_same_geometry_agrees_whatever_its_axes_and_offset():
    x, rotation = normal(200, 8), torch.linalg.qr(normal(8, 8, seed=1)).Q
    assert neighbour_agreement(x, 3 * x.flip(1) + 5, ALONE).mean == pytest.approx(0.96, abs=0.01)
    assert neighbour_agreement(x, x @ rotation, ALONE).mean > 0.85


def test_scaling_up_the_features_that_agree_earns_nothing():
    shared, scale = normal(200, 4), torch.tensor([2.0] * 4 + [1.0] * 4)
    first, second = (torch.cat([shared, normal(200, 4, seed=seed)], 1) for seed in (1, 2))
    plain = neighbour_agreement(first, second, ALONE).mean
    assert neighbour_agreement(first * scale, second * scale, ALONE).mean == pytest.approx(plain, abs=0.02)


@pytest.mark.parametrize("value", [0.0, 1.0, float("nan")])
def test_a_constant_embedding_scores_nothing(value):
    constant = torch.full((200, 8), value)
    assert neighbour_agreement(constant, constant, ALONE).mean == pytest.approx(0, abs=0.01)


@pytest.mark.parametrize("patients", [2, 20])
def test_knowing_the_patient_is_no_significant_agreement(patients):
    groups = ALONE % patients
    first, second = (10 * normal(patients, 8, seed=seed)[groups] + normal(200, 8, seed=seed + 2) for seed in (0, 1))
    assert abs(neighbour_agreement(first, second, groups).mean) < 0.06


def test_a_site_with_one_patient_finds_neighbours_within_that_patient():
    assert neighbour_agreement(normal(200, 8), normal(200, 8), 0 * ALONE).mean > 0.9


@pytest.mark.parametrize("noise", [0.5, 100])
def test_the_interval_covers_the_mean_over_draws(noise):
    draws = [(normal(100, 6, seed=seed), noise * normal(100, 6, seed=-seed)) for seed in range(1, 201)]
    scores = [neighbour_agreement(shared, shared + own, ALONE[:100]) for shared, own in draws]
    truth = np.mean([each.mean for each in scores])
    assert np.mean([low < truth < high for low, high in (each.interval() for each in scores)]) >= 0.9


@pytest.mark.parametrize(("shape", "rate"), [((3, 16, 16), None), ((2, 250), 125.0)])
def test_the_inputs_follow_from_the_sample_alone_and_its_halves_are_disjoint(shape, rate):
    x, embedder = normal(70, *shape).sigmoid(), Identity(int(np.prod(shape)))
    together = embed_versions(embedder, InMemory(x, range(70)), rate)
    assert torch.equal(embed_versions(embedder, InMemory(x[[66, 3]], [66, 3]), rate), together[:, [66, 3]])
    first_view, second_view, left, right = together[:, 0]
    assert not torch.equal(first_view, second_view)
    assert not set(left.tolist()) & set(right.tolist())


def test_a_clear_loss_in_one_measure_is_not_made_up_for_by_the_other():
    def scores(mean, seed):
        return Scores.of(ALONE, mean + 0.1 * normal(200, seed=seed).numpy())

    champion = Agreement(views=scores(0.3, 0), halves=scores(0.3, 1))
    assert Agreement(scores(0.9, 2), scores(0.3, 3)).gain_over(champion).gain == pytest.approx(0.3, abs=0.02)
    assert Agreement(scores(0.9, 2), scores(0.2, 3)).gain_over(champion).gain == pytest.approx(-0.1, abs=0.03)
    assert Agreement(scores(0.9, 2), scores(0.3, 3)).gain_over(champion, "signal").gain == pytest.approx(0, abs=0.03)
