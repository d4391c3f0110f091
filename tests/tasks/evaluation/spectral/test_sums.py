import pytest
import torch

from jepaflow.models.statistics.spectrum import rankme
from jepaflow.tasks.evaluation.spectral.measures import count_sketch


def test_a_narrow_embedding_is_left_alone():
    features = torch.ones(3, 8)
    assert count_sketch(features, 8) is features


def test_each_feature_goes_into_one_place_and_the_places_share_them_evenly():
    fold = count_sketch(torch.eye(22), 8).abs()
    assert fold.sum(1).tolist() == [1] * 22 and sorted(set(fold.sum(0).tolist())) == [2, 3]


def test_lengths_and_a_low_rank_survive():
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(200, 20, generator=generator) @ torch.randn(20, 1536, generator=generator)
    assert float(count_sketch(features, 512).norm() / features.norm()) == pytest.approx(1, rel=0.03)
    assert rankme(count_sketch(features, 512)) == pytest.approx(rankme(features), rel=0.03)
