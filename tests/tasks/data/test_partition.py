import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jepaflow.configs.federation import FederationConfig
from jepaflow.configs.support.errors import InputError
from jepaflow.tasks.data.partition import assign_sites
from jepaflow.tasks.data.samples import Samples

GROUPS = np.arange(4000)
SIDES = GROUPS % 7 == 0
CLASSES = (GROUPS % 10).astype(float)


def counts(partition, seed=0, classes=CLASSES, rows=slice(None), **options):
    """[site, class]"""
    sites = assign_sites(GROUPS, SIDES, classes, FederationConfig(sites=4, partition=partition, **options), seed)
    return np.histogram2d(sites[rows], CLASSES[rows], (range(5), range(11)))[0]


@given(
    st.lists(st.tuples(st.integers(0, 12), st.sampled_from([0, 1, 2, np.nan])), max_size=60),
    st.sampled_from(["iid", "dirichlet", "by_class"]),
    st.integers(1, 20),
)
def test_every_group_goes_whole_to_one_site(samples, partition, sites):
    groups, classes = np.array([*samples, (99, 0)]).T
    site_of = assign_sites(groups, groups % 2, classes, FederationConfig(sites=sites, partition=partition), 0)
    assert len(set(zip(groups, site_of, strict=True))) == len(set(groups))
    assert set(site_of) <= set(range(sites))


def test_iid_sites_are_even_on_both_sides_of_the_split():
    assert np.ptp(counts("iid", rows=SIDES).sum(1)) <= 1
    assert np.ptp(counts("iid", rows=~SIDES).sum(1)) <= 1


def test_by_class_gives_each_class_to_one_site():
    assert ((counts("by_class") > 0).sum(0) == 1).all()
    assert sorted((counts("by_class") > 0).sum(1)) == [2, 2, 3, 3]


def test_dirichlet_skews_with_alpha_and_skews_the_holdout_alike():
    assert counts("dirichlet", alpha=0.1).max(0).mean() > 280 > 120 > counts("dirichlet", alpha=100).max(0).mean()
    held, trained = counts("dirichlet", rows=SIDES), counts("dirichlet", rows=~SIDES)
    np.testing.assert_allclose(held / held.sum(0), trained / trained.sum(0), atol=0.03)
    assert (counts("dirichlet") == counts("dirichlet")).all()
    assert (counts("dirichlet") != counts("dirichlet", seed=1)).any()


def test_without_labels_dirichlet_makes_uneven_sizes_and_by_class_is_refused():
    unlabelled = np.full(len(GROUPS), np.nan)
    assert np.ptp(counts("dirichlet", classes=unlabelled).sum(1)) > 200
    with pytest.raises(InputError, match="needs class labels"):
        counts("by_class", classes=unlabelled)


def test_a_site_may_end_up_with_nothing(prepare, folder):
    root = folder([f"{index % 2}/{index}.png" for index in range(20)])
    data = prepare(root, federation={"sites": 3, "partition": "by_class"})
    assert [len(Samples(site.labelled)) for site in data.sites] == [10, 10, 0]
    assert list(Samples(data.sites[2].train).batches(4)) == []
    assert "Nothing to train on at site-2" in data.notes
