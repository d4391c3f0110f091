import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from jepaflow.tasks.run.masking import RANGE, SCALE, MasksRemain, Roster, unmasked_total

KEYS = {name: X25519PrivateKey.from_private_bytes(name.encode() * 32) for name in "abcde"}


def rosters(names):
    return [Roster(me, KEYS[me], {peer: KEYS[peer].public_key() for peer in names if peer != me}) for me in names]


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.data(), st.integers(3, 5), array_shapes(min_dims=0, min_side=0, max_side=3))
def test_the_total_is_the_sum_to_within_rounding(data, sites, shape):
    parts = data.draw(arrays(np.float64, (sites, *shape), elements=st.floats(-1e6, 1e6)))
    masked = [
        site.masked({"x": torch.tensor(x)}, "job") for site, x in zip(rosters("abcde"[:sites]), parts, strict=True)
    ]
    np.testing.assert_allclose(unmasked_total(masked)["x"].numpy(), parts.sum(0), rtol=0, atol=sites / SCALE)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_values_do_not_wrap_around(sign):
    value = torch.tensor(sign * (RANGE / 3 - 1), dtype=torch.float64)
    total = unmasked_total(site.masked({"x": value}, "job") for site in rosters("abc"))
    assert float(total["x"]) == pytest.approx(3 * float(value))


@pytest.mark.parametrize("bad", [np.nan, np.inf, RANGE / 2])
def test_a_value_out_of_range_spoils_only_its_own_tensor(bad):
    parts = [{"x": torch.tensor([1.0, x]), "y": torch.tensor(2)} for x in (0.0, bad, 0.0)]
    total = unmasked_total(site.masked(part, "job") for site, part in zip(rosters("abc"), parts, strict=True))
    assert total["x"].isnan().all() and total["y"] == 6


@pytest.mark.parametrize(
    ("sites", "contexts"),
    [(rosters("abc")[:2], "jj"), (rosters("abc"), "jjk"), ([*rosters("abc")[:2], rosters("abcd")[2]], "jjj")],
    ids=["a site is missing", "another job", "another roster"],
)
def test_masks_cancel_only_over_the_whole_roster_and_one_job(sites, contexts):
    with pytest.raises(MasksRemain):
        unmasked_total(
            site.masked({"x": torch.ones(2)}, context) for site, context in zip(sites, contexts, strict=True)
        )
