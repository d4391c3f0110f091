import pytest
import torch

from jepaflow.configs.model import ViewsConfig
from jepaflow.models.augmentations import image_views

OFF = {"crop": False, "flip": False, "gamma": 0, "brightness": 0}
IMAGES = torch.rand(16, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def views(**settings):
    return image_views(IMAGES, ViewsConfig(**OFF | settings), torch.Generator().manual_seed(1))


def test_with_everything_off_a_view_is_its_image():
    torch.testing.assert_close(views(count=3), IMAGES.expand(3, -1, -1, -1, -1))


@pytest.mark.parametrize(
    "setting",
    [
        {"crop": (0.3, 0.6)},
        {"rotate": 20},
        {"shift": 0.2},
        {"gamma": 0.5},
        {"brightness": 0.4},
        {"colour": 0.3},
        {"noise": 0.1},
    ],
    ids=str,
)
def test_each_augmentation_makes_views_differ_within_range(setting):
    first, second = views(**setting)
    assert (first != second).flatten(1).any(1).all()
    assert 0 <= first.min() <= first.max() <= 1


def test_flips_and_turns_reach_all_eight_symmetries_and_nothing_else():
    symmetries = torch.stack([side.rot90(turns, (2, 3)) for side in (IMAGES, IMAGES.flip(3)) for turns in range(4)])
    gaps = (views(flip=True, turns=True, count=8)[:, None] - symmetries).flatten(3).abs().amax(3).min(1)
    assert gaps.values.max() < 1e-4
    assert gaps.indices.unique().numel() == 8


def test_a_window_shows_a_piece_of_the_image_at_its_own_scale():
    ramp = (torch.arange(32) / 32).expand(50, 1, 12, 32)
    pieces = image_views(ramp, ViewsConfig(**OFF), torch.Generator().manual_seed(0), window=16)
    assert pieces.shape == (2, 50, 1, 12, 16)
    torch.testing.assert_close(pieces.diff(), torch.full((2, 50, 1, 12, 15), 1 / 32))
    assert pieces[..., 0].min() < 1 / 32 and pieces[..., -1].max() > 30 / 32
