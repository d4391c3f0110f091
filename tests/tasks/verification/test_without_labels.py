"""The gate and the champion comparison without labels, on encoders that were really trained."""

import numpy as np
import pytest

from jepaflow.configs.loading import load_config
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.evaluation.agreement import Agreement, agreement_sums, embed_versions
from jepaflow.tasks.evaluation.candidate import candidate_of
from jepaflow.tasks.evaluation.evaluate import evaluation_requests, merge_evaluation
from jepaflow.tasks.evaluation.label_free import LabelFreeComparison
from jepaflow.tasks.evaluation.pool import Pool
from jepaflow.tasks.evaluation.site import SCRATCH_LAYOUT, compare_at_site, evaluate_site
from jepaflow.tasks.sharding.store import Store
from jepaflow.tasks.verification.checks import gain_check
from jepaflow.tasks.verification.gate import verify

MODEL = {"model.width": 32, "model.depth": 3, "model.projector": [64, 16], "model.sigreg_weight": 0.02}
TRAINING = MODEL | {"data.labels": "none", "data.image_size": 16, "train.batch_size": 64, "train.lr": 8e-3}
IJEPA = {"model": {"objective": "ijepa", "encoder": "vit", "width": 12, "depth": 1, "pred_width": 12, "pred_depth": 1}}


def as_of_release_0_1_0(reply, scratch):
    store = Store(scratch)
    sums = {name: tensor for name, tensor in store.get(reply.ref).tensors.items() if "agreement" not in name}
    return reply.model_copy(update={"ref": store.put(sums, SCRATCH_LAYOUT)})


class Site:
    def __init__(self, old):
        self.old = old

    def call(self, job, request, reply, deadline, site=""):
        sums = compare_at_site(request, lambda: None)
        return as_of_release_0_1_0(sums, request.ours.scratch) if self.old else sums


class Trained:
    def __init__(self, federation):
        self.model = candidate_of(federation.folder, federation.run, federation.train().history[-1])
        self.data, self.scratch = federation.run.data, str(federation.folder.scratch)

    def gain(self, ours, theirs, old=False):
        data = self.data.model_copy(update={"readable": not old})
        return LabelFreeComparison((ours, data), (theirs, data), self.scratch, 1, Site(old)).gain()

    def verified(self, old=False):
        def evaluate(model):
            (request,) = evaluation_requests(model, self.data, 999, 1, self.scratch)
            sums = evaluate_site(request, lambda: None)
            sums = as_of_release_0_1_0(sums, self.scratch) if old else sums
            return merge_evaluation(model, self.data, [sums], self.scratch)

        model, untrained = self.model, self.model.untrained()
        return verify(model.load(), untrained.load(), evaluate(model), evaluate(untrained), None, [])


@pytest.fixture(scope="module")
def train(small_federation):
    return lambda steps, changes=(): Trained(small_federation(TRAINING | dict(changes), sites=1, rounds=1, steps=steps))


@pytest.fixture(scope="module")
def good(train):
    return train(400)


@pytest.fixture(scope="module")
def turned(train):
    """To this one a 6 is a 9, which costs it several points of accuracy."""
    return train(150, {"views.flip": True, "views.turns": True})


def wins(gain):
    return gain_check(gain).result == "pass"


@pytest.mark.parametrize("old", [False, True])
def test_a_worse_challenger_does_not_win_by_its_own_views(good, turned, old):
    gain = good.gain(turned.model, good.model, old)
    assert gain.gain < 0
    assert ("too old to compare embeddings" in gain.metric) == old


def test_a_better_challenger_wins_whatever_the_champions_views(good, turned):
    assert wins(good.gain(good.model, turned.model))


@pytest.mark.parametrize("old", [False, True])
def test_the_same_weights_tie_whatever_their_masks(train, old):
    ijepa = train(2, IJEPA)
    config = load_config(ijepa.model.config, {"model.target_blocks": 1, "views.rotate": 0})
    gain = ijepa.gain(ijepa.model.model_copy(update={"config": config}), ijepa.model, old)
    assert (gain.gain, gain.interval, gain.samples > 300) == (0, (0, 0), True)


def test_a_trained_projector_is_no_gain_over_the_same_encoder_without_one(good):
    untrained = good.model.untrained().load().weights()
    exported = good.model.load().weights() | {name: untrained[name] for name in untrained if "projector" in name}
    start = good.model.model_copy(update={"weights": Store(good.model.store).put(exported, SCRATCH_LAYOUT)})
    assert good.gain(good.model, start).gain == 0


def test_pure_noise_is_rejected(train, tmp_path):
    np.save(tmp_path / "noise.npy", np.random.default_rng(0).integers(256, size=(1500, 8, 8), dtype=np.uint8))
    verification = train(150, {"data.source": tmp_path / "noise.npy"}).verified()
    assert {check.name: check.result for check in verification.checks}["structure"] == "fail"
    assert (verification.passed, verification.remark) == (False, None)


@pytest.mark.parametrize(("old", "metric"), [(False, "neighbour agreement"), (True, "matching")])
def test_a_pass_says_what_it_does_not_show(good, old, metric):
    verification = good.verified(old)
    assert verification.passed and verification.gain.metric.startswith(metric)
    assert "not that it is useful" in verification.remark and "30 labels" in verification.remark
    assert ("too old" in verification.remark) == old


def test_over_resampled_hold_outs_the_worse_encoder_never_wins_and_the_better_mostly_does(good, turned):
    (site,), generator = good.data.sites, np.random.default_rng(0)
    pool = Pool.of([Samples(site.holdout)])
    embedded = [embed_versions(each.model.load().embedder(), pool, None) for each in (good, turned)]
    draws = [generator.permutation(len(pool))[:180] for _ in range(20)]
    pairs = [[Agreement.merged([agreement_sums(each[:, rows], rows, site)]) for each in embedded] for rows in draws]
    assert not any(wins(worse.gain_over(better)) for better, worse in pairs)
    assert np.mean([wins(better.gain_over(worse)) for better, worse in pairs]) > 0.5
