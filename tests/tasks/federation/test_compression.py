import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from jepaflow.configs.federation import FederationConfig
from jepaflow.tasks.federation.compression import compress, decompress

NONE, INT8, TOPK = (FederationConfig(compression=name) for name in ("none", "int8", "topk"))
SHAPES = {"w": torch.Size([50, 40]), "b": torch.Size([7]), "s": torch.Size([]), "e": torch.Size([0, 2])}


def each(*configs):
    return pytest.mark.parametrize("config", configs, ids=lambda config: config.compression)


def draw(seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}


def received(delta, config):
    return decompress(compress(delta, {}, config)[0], {name: value.shape for name, value in delta.items()}, config)


def test_none_passes_the_delta_through():
    torch.testing.assert_close(received(draw(), NONE), draw(), rtol=0, atol=0)


def test_int8_is_within_half_a_level_and_an_outlier_coarsens_only_its_block():
    delta = torch.linspace(-1, 1, 1000)
    delta[0] = 1e6
    assert (received({"w": delta}, INT8)["w"] - delta)[256:].abs().max() <= 0.5 / 127 + 1e-7


def test_topk_picks_over_all_tensors_and_sends_the_mean_size_of_each_half():
    delta = {"a": torch.tensor([0.5, -9, 1, 3]), "b": torch.tensor([7, -1, 0, -2.0])}
    config = FederationConfig(compression="topk", topk=0.5)
    assert {name: value.tolist() for name, value in received(delta, config).items()} == {
        "a": [0, -8, 0, 2.5],
        "b": [8, 0, 0, -2.5],
    }
    assert compress(delta, {}, config)[1]["a"].tolist() == [0.5, -1, 1, 0.5]


@given(size=st.integers(2, 3000), share=st.floats(1e-4, 0.7), seed=st.integers(0, 99))
def test_topk_delivers_exactly_the_largest_entries_with_their_signs(size, share, seed):
    delta = (torch.randperm(size, generator=torch.Generator().manual_seed(seed)) + 1.0) * (-1) ** torch.arange(size)
    result = received({"w": delta}, FederationConfig(compression="topk", topk=share))["w"]
    assert result.sign().equal(delta.sign() * (delta.abs() > size - max(1, round(share * size))))


def test_the_default_topk_payload_is_under_a_twenty_fourth_of_the_delta():
    delta = {"w": torch.randn(100_000)}
    assert sum(tensor.nbytes for tensor in compress(delta, {}, TOPK)[0].values()) < delta["w"].nbytes / 24


@each(INT8, TOPK)
def test_error_feedback_loses_nothing_and_its_residual_stays_bounded(config):
    residual, owed = {}, dict.fromkeys(SHAPES, 0.0)
    for seed in range(60):
        payload, residual = compress(draw(seed), residual, config)
        sent = decompress(payload, SHAPES, config)
        owed = {name: owed[name] + delta - sent[name] for name, delta in draw(seed).items()}
    torch.testing.assert_close(residual, owed, rtol=0, atol=1e-4)
    assert residual["w"].std() < 2  # never sending it would give √60


@each(INT8, TOPK)
def test_zeros_stay_zeros(config):
    assert received({"w": torch.zeros(600)}, config)["w"].eq(0).all()


@each(NONE, INT8, TOPK)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_what_is_not_finite_arrives_so_and_does_not_linger(config, poison):
    delta = draw()
    delta["b"][3] = poison
    payload, residual = compress(delta, {}, config)
    assert not decompress(payload, SHAPES, config)["b"][3].isfinite()
    later = decompress(compress(draw(1), residual, config)[0], SHAPES, config)
    assert all(value.isfinite().all() for value in later.values())


@each(NONE, INT8, TOPK)
def test_wrong_names_shapes_and_dtypes_are_refused(config):
    payload, _ = compress(draw(), {}, config)
    with pytest.raises(ValueError, match="unknown 'extra'"):
        decompress(payload | {"extra": torch.ones(1)}, SHAPES, config)
    for name, tensor in payload.items():
        for changed, reason in [
            ({key: value for key, value in payload.items() if key != name}, "lacks"),
            (payload | {name: tensor[None]}, "shape"),
            (payload | {name: tensor.long()}, "dtype"),
        ]:
            with pytest.raises(ValueError, match=reason):
                decompress(changed, SHAPES, config)


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ([0b0000_1000, 0], "1 positions for 2"),
        ([0b0000_1100, 0], "repeated"),
        ([0b1000_1100, 0], "out of order"),
        ([0b0000_1000, 0b1000_0000], "out of range"),
    ],
)
def test_impossible_positions_are_refused(code, reason):
    """Two of 12 entries: two low bits each, then the high parts in unary."""
    config = FederationConfig(compression="topk", topk=1 / 6)
    payload, _ = compress({"w": torch.arange(12.0)}, {}, config)
    with pytest.raises(ValueError, match=reason):
        decompress(payload | {"positions": torch.tensor(code, dtype=torch.uint8)}, {"w": torch.Size([12])}, config)
