"""The gate, on encoders that were really trained, or really ruined, on real digits."""

import functools

import pytest
import torch

from jepaflow.configs.loading import load_config
from jepaflow.models.inputs import InputSpec
from jepaflow.models.objectives.registry import build_objective
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.evaluation.candidate import Candidate
from jepaflow.tasks.evaluation.evaluate import evaluation_requests, merge_evaluation
from jepaflow.tasks.evaluation.probes import probe_baselines, run_probes
from jepaflow.tasks.evaluation.site import SCRATCH_LAYOUT, evaluate_site
from jepaflow.tasks.sharding.store import Store
from jepaflow.tasks.training.batches import SampleOrder
from jepaflow.tasks.training.device import autocast
from jepaflow.tasks.training.loop import Training, train
from jepaflow.tasks.training.optimizers.base import build_optimizer
from jepaflow.tasks.verification.gate import encoder_moved, verify

SMALL = ["federation.sites=1", "model.width=32", "model.depth=3", "model.projector=[64, 16]"]


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gate")
    config, scratch = load_config("digits", SMALL), str(folder / "scratch")
    data = prepare_data(config, folder / "cache")

    def trained(steps, lr, *overrides, frozen=False):
        objective, samples = build_objective(load_config(config, overrides), data.spec), Samples(data.sites[0].train)
        objective.backbone.requires_grad_(not frozen)
        order = SampleOrder(len(samples), 64, seed=0)
        training = Training(
            objective=objective,
            optimizer=build_optimizer(objective, config.train),
            batch=lambda step: samples.batch(order.rows(step)),
            learning_rate=lambda step: lr * (1 - step / steps),
            total_steps=steps,
            generator=torch.Generator().manual_seed(0),
            precision=autocast("float32", torch.device("cpu")),
        )
        for _ in train(training, range(steps)):
            pass
        return objective.weights()

    def constant():
        return {name: torch.full_like(value, name.endswith(("bias", "var"))) for name, value in trained(0, 0).items()}

    recipes = {
        "healthy": lambda: trained(400, 8e-3),
        "untrained": lambda: trained(0, 0),
        "only_batchnorm_moved": lambda: trained(40, 0),
        "only_the_projector_learned": lambda: trained(200, 8e-3, frozen=True),
        "constant": constant,
        "collapsed": lambda: trained(150, 3e-2, "model.sigreg_weight=0"),
        "non_finite": lambda: {name: value / 0 if "0.weight" in name else value for name, value in constant().items()},
    }

    def evaluate(candidate):
        sums = [evaluate_site(each, lambda: None) for each in evaluation_requests(candidate, data, 999, 1, scratch)]
        return merge_evaluation(candidate, data, sums, scratch)

    baseline = Candidate(config=config, spec=data.spec, device="cpu", store=scratch, weights=None)
    untrained, baselines = evaluate(baseline), probe_baselines(baseline, data)

    @functools.cache
    def measured(recipe):
        weights = recipes[recipe]()
        candidate = baseline.model_copy(update={"weights": Store(scratch).put(weights, SCRATCH_LAYOUT)})
        return candidate.load(), evaluate(candidate), run_probes(candidate, data, baselines).gain

    def judged(recipe, labels):
        objective, evaluation, gain = measured(recipe)
        return verify(objective, baseline.load(), evaluation, untrained, gain if labels else None, [])

    return judged


def failed(verification):
    return {check.name for check in verification.checks if check.result == "fail"}


@pytest.mark.parametrize("labels", [True, False])
class TestWithLabelsAndWithout:
    def test_an_encoder_that_learned_passes(self, judge, labels):
        verification = judge("healthy", labels)
        assert verification.passed, verification.checks
        assert verification.gain.metric.startswith("balanced accuracy" if labels else "neighbour agreement")

    def test_a_constant_encoder_aligns_perfectly_and_is_rejected(self, judge, labels):
        verification = judge("constant", labels)
        assert verification.alignment_score == pytest.approx(100)
        always = {"feature_spread", "target_spread", "rankme", "gain_over_untrained"}
        assert failed(verification) == (always if labels else always | {"structure"})

    @pytest.mark.parametrize("recipe", ["untrained", "only_batchnorm_moved"])
    def test_an_untrained_encoder_is_rejected(self, judge, labels, recipe):
        verification = judge(recipe, labels)
        assert not verification.passed
        assert verification.checks[-1].result != "pass"

    def test_an_encoder_that_collapsed_in_training_is_rejected(self, judge, labels):
        verification = judge("collapsed", labels)
        assert verification.cosine_similarity > 0.95
        assert failed(verification) & {"feature_spread", "target_spread", "rankme"}

    def test_an_encoder_that_stood_still_under_a_trained_projector_is_rejected(self, judge, labels):
        assert "encoder_moved" in failed(judge("only_the_projector_learned", labels))

    def test_non_finite_weights_are_rejected(self, judge, labels):
        assert "finite_weights" in failed(judge("non_finite", labels))


def test_a_matrix_that_starts_at_zero_does_not_count_as_rotated():
    spec = InputSpec(kind="image", channels=("grey",), size=(16, 16), mean=(0.5,), std=(0.3,))
    embedder = build_objective(load_config("spectral"), spec).embedder()
    assert any(not weight.any() for weight in embedder.parameters() if weight.ndim > 1)
    assert encoder_moved(embedder, embedder).result == "fail"
