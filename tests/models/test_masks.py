import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from jepaflow.configs.model import ModelConfig
from jepaflow.configs.support.errors import InputError
from jepaflow.models.masks import BlockMasks


@given(st.integers(4, 14), st.integers(4, 14), st.integers(1, 40), st.integers(0, 99))
def test_the_context_is_never_empty_and_never_shows_a_target(rows, columns, count, seed):
    masks = BlockMasks((rows, columns), ModelConfig()).draw(count, torch.Generator().manual_seed(seed))
    assert masks.targets.shape[:2] == (count, 4)
    for context, targets in zip(masks.context.tolist(), masks.targets.flatten(1).tolist(), strict=True):
        assert 0 < len(context) == len(set(context))
        assert not set(context) & set(targets)
        assert max(context + targets) < rows * columns


@pytest.mark.parametrize("count", [1, 512])
@pytest.mark.parametrize("side", [4, 8])
def test_every_patch_is_sometimes_a_target_and_sometimes_context(side, count):
    masks, generator = BlockMasks((side, side), ModelConfig()), torch.Generator().manual_seed(0)
    draws = [masks.draw(count, generator) for _ in range(300 if count == 1 else 3)]
    for part in ("context", "targets"):
        assert torch.cat([getattr(draw, part).flatten() for draw in draws]).unique().numel() == side * side


def test_blocks_have_the_papers_scale():
    masks, generator = BlockMasks((14, 14), ModelConfig()), torch.Generator().manual_seed(0)
    shares = torch.tensor([masks.draw(1, generator).targets.shape[-1] / 196 for _ in range(100)])
    assert 0.165 < shares.mean() < 0.185


@pytest.mark.parametrize(("grid", "config"), [((2, 2), ModelConfig()), ((8, 8), ModelConfig(target_scale=(0.3, 0.5)))])
def test_blocks_that_cannot_fit_are_a_config_error(grid, config):
    with pytest.raises(InputError, match=r"model\."):
        BlockMasks(grid, config)
