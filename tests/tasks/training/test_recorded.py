import functools

import pytest
import torch

from jepaflow.configs.support.errors import InputError
from jepaflow.configs.training import Injection
from jepaflow.tasks.experiments.drill.cases import Case, config_of, objective_of
from jepaflow.tasks.experiments.drill.splits import split_of
from jepaflow.tasks.training.batches import SampleOrder
from jepaflow.tasks.training.device import autocast
from jepaflow.tasks.training.injection.registry import TRAINING_FAULTS
from jepaflow.tasks.training.loop import Training, train
from jepaflow.tasks.training.optimizers.base import build_optimizer
from jepaflow.tasks.training.recorded import train_recorded


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Returns a fresh training, and the call that records some of its steps."""
    plain = Case(workload="lejepa", source="digits", seed=0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JEPAFLOW_WORKSPACE", str(tmp_path_factory.mktemp("recorded")))
        split = split_of(plain, config_of(plain))

    def build(workload, *faults):
        case = plain.model_copy(update={"workload": workload})
        config, order = config_of(case), SampleOrder(len(split.train), 32, 0)
        objective = objective_of(case, config, split.spec, split.classes)
        training = Training(
            objective,
            build_optimizer(objective, config.train),
            lambda step: split.train.batch(order.rows(step)),
            lambda step: 2e-3 * 0.99**step,
            200,
            torch.Generator().manual_seed(0),
            autocast("float32", torch.device("cpu")),
        )
        injections = [Injection(fault=fault) for fault in faults]
        rest = {"config": config, "faults": injections, "train": split.train, "holdout": split.holdout}
        return training, functools.partial(train_recorded, training, **rest)

    return build


@pytest.mark.parametrize("workload", ["lejepa", "ijepa"])
def test_recording_and_validating_change_no_weight_or_statistic(site, workload):
    (bare, _), (training, record), steps = site(workload), site(workload), range(46, 53)
    losses = [step.outcome.loss.item() for step in train(bare, steps)]
    recorded = record(steps)
    assert (len(recorded.trace.validations), [shot.step for shot in recorded.trace.snapshots]) == (1, [50])
    assert all(
        torch.equal(weight, bare.objective.weights()[name]) for name, weight in training.objective.weights().items()
    )
    assert (recorded.metrics["loss"], recorded.samples) == (pytest.approx(sum(losses) / 7), 7 * 32)
    assert {"cosine", "lr", "grad_norm", "feature_variance", "effective_rank"} <= recorded.metrics.keys()


def test_the_measured_ema_movement_is_what_the_momentum_asks_for(site):
    assert site("ijepa")[1](range(2)).trace.snapshots[0].ema_rate == pytest.approx(1 - 0.99, rel=0.02)


def test_an_exception_is_reported_and_not_raised(site):
    recorded = site("lejepa", "inplace_operation")[1](range(10, 20))
    assert "inplace operation" in recorded.error
    assert (recorded.trace.crash.step, recorded.samples) == (10, 0)


def test_the_round_ends_at_a_loss_that_is_not_finite(site):
    recorded = site("lejepa", "non_finite_input")[1](range(10, 20))
    assert (recorded.trace.steps, recorded.error, recorded.trace.breaks[0].bad_inputs) == (1, None, 256)


@pytest.mark.parametrize("fault", TRAINING_FAULTS)
def test_each_fault_changes_the_weights_and_not_their_names(site, fault):
    workload = "ijepa" if fault == "ema_misconfigured" else "lejepa"
    (healthy, record_healthy), (faulty, record_faulty) = site(workload), site(workload, fault)
    record_healthy(range(10, 12))
    record_faulty(range(10, 12))
    ours, theirs = faulty.objective.weights(), healthy.objective.weights()
    assert ours.keys() == theirs.keys()
    assert not all(torch.equal(ours[name], theirs[name]) for name in ours)


def test_a_fault_that_the_model_cannot_have_is_refused(site):
    with pytest.raises(InputError, match="needs an EMA target"):
        site("lejepa", "ema_misconfigured")[1](range(1))
