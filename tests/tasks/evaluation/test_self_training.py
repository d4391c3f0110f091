"""Heads that also use the unlabelled samples."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits

from jepaflow.tasks.data.cache.selections import read_selection, write_selection
from jepaflow.tasks.data.prepared import Target
from jepaflow.tasks.evaluation.candidate import candidate_of
from jepaflow.tasks.evaluation.cross_validation import cross_validate
from jepaflow.tasks.evaluation.head import HeadFitter, HeadSums
from jepaflow.tasks.evaluation.head_sums import Labelled
from jepaflow.tasks.evaluation.head_validation import validate_heads
from jepaflow.tasks.evaluation.label_sources import InMemory
from jepaflow.tasks.evaluation.self_training import Clusters, SelfTrainer, unlabelled_clusters
from jepaflow.tasks.run.executor import InProcess

PIXELS, DIGITS = load_digits(return_X_y=True)
PIXELS = PIXELS.astype(np.float32)
TARGET = Target(name="digit", kind="classification", classes=tuple("0123456789"), labelled=40)


def validated(features, labels, unlabelled):
    none = np.zeros(len(labels), bool)
    samples = Labelled([TARGET], labels[None].astype(float), np.arange(len(labels)), none, ~none[None])
    sites = InMemory(samples, {"embedding": features}, False, lambda: unlabelled)
    return cross_validate(sites, [TARGET])["digit"]


@pytest.mark.parametrize("fewest", [1, 10])
def test_unlabelled_digits_make_a_head_of_forty_labels_more_accurate_on_new_ones(fewest):
    gains = []
    for seed in range(4):
        known, unlabelled, new = np.split(np.random.default_rng(seed).permutation(len(DIGITS)), [40, 1300])
        choices = {}, {"embedding": Clusters.of(PIXELS[unlabelled], fewest)}
        heads = (validated(PIXELS[known], DIGITS[known], each).head for each in choices)
        alone, helped = ((head.outputs(PIXELS[new])["label"].astype(int) == DIGITS[new]).mean() for head in heads)
        gains.append(helped - alone)
    assert np.mean(gains) > 0.02


def test_unlabelled_samples_that_mislead_are_not_used():
    known = np.random.default_rng(0).permutation(len(DIGITS))[:100]
    found = validated(PIXELS[known], DIGITS[known], {"embedding": Clusters.of(16 - PIXELS)})
    assert not found.self_trained and found.alternatives["embedding, self-trained"] < found.scores.mean - 0.1


def test_a_left_out_folds_labels_do_not_reach_its_head():
    def head(last_labels):
        parts = {0: (PIXELS[:30], DIGITS[:30]), 1: (PIXELS[30:60], last_labels)}
        folds = {fold: HeadSums.of(*part, np.ones(10)) for fold, part in parts.items()}
        start = HeadFitter(TARGET, folds, standardise=False).head({1})
        clusters = Clusters.of(PIXELS[60:400])
        sums = clusters.class_sums(torch.from_numpy(start.predictions(PIXELS[60:400])), 10)
        return SelfTrainer(clusters.spread(), folds, False).refit(start, *sums, {1})

    np.testing.assert_allclose(head(DIGITS[30:60]).weight, head(9 - DIGITS[30:60]).weight, atol=1e-6)


@given(st.integers(2, 12), st.integers(0, 80), st.booleans())
def test_every_cluster_has_the_minimum_size_and_all_samples_are_in_one(fewest, extra, all_alike):
    x = PIXELS[: fewest + extra] * (not all_alike)
    clusters = Clusters.of(x, fewest)
    assert fewest <= clusters.sizes.min() <= clusters.sizes.max() < 2 * fewest and clusters.sizes.sum() == len(x)
    torch.testing.assert_close(clusters.sizes @ clusters.means, torch.from_numpy(x.sum(0)))


def test_sites_that_keep_their_samples_self_train_on_whole_clusters_of_the_unlabelled_ones(small_federation):
    federation = small_federation(sites=2, rounds=1, steps=1).train()
    run, scratch = federation.run, str(federation.folder.scratch)

    def with_few_labels(site):
        some = write_selection(read_selection(site.train)[np.arange(140)], Path(site.train.path).parent)
        return site.model_copy(update={"labelled": some, "fewest": 5})

    data = run.data.model_copy(update={"sites": tuple(map(with_few_labels, run.data.sites)), "readable": False})
    candidate = candidate_of(federation.folder, run, federation.history[-1])
    ((found,),) = map(dict.values, validate_heads([(candidate, data)], scratch, 1, InProcess()))
    assert list(found.alternatives) == ["embedding" if found.self_trained else "embedding, self-trained"]
    (sent,) = unlabelled_clusters(data.sites[:1], lambda pool: {"e": PIXELS[: len(pool)]}).values()
    assert sent.sizes.sum() == data.sites[0].train.count - 140 and sent.sizes.min() >= 5
