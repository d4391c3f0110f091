import importlib.util
import sys

import pytest
import torch
from torch.nn import functional

from jepaflow.configs.loading import load_workload
from jepaflow.tasks.experiments.algoperf.facade import rng_for, to_algoperf
from jepaflow.tasks.experiments.algoperf.planning import with_batch_size
from jepaflow.tasks.experiments.algoperf.spec import ForwardPassMode, ParameterType
from jepaflow.tasks.experiments.algoperf.submission import BrokenSubmission, Submission
from jepaflow.tasks.experiments.trial import evaluations
from jepaflow.tasks.experiments.workloads.splits import fake_splits
from jepaflow.tasks.experiments.workloads.workload import Workload
from jepaflow.tasks.training.loop import prepare_for_evaluation, train

CPU = torch.device("cpu")
STEP = '    optimizer_state["optimizer"].step()\n'
TRAIN, EVAL = ForwardPassMode


def workload_with(optimizer, name="mnist", **changes):
    settings = {"train": {"optimizer": optimizer, "batch_size": 8, "device": "cpu", "precision": "float32"}}
    config = load_workload(name, settings | changes)
    return Workload(config, fake_splits(config))


def weights_after(training, steps):
    list(train(training, range(steps)))
    return training.objective.weights()


def offered(optimizer, name):
    """What a submission is handed: the workload, the model and a batch."""
    training = workload_with(optimizer, name).training()
    return training.optimizer._workload, training.optimizer._model, to_algoperf(training.batch(0))


def test_adamw_as_a_submission_is_the_built_in_one(submission):
    flat = {"train.lr": 4e-3, "train.warmup": 0, "train.final_lr_ratio": 1, "train.weight_decay": 0, "train.clip": None}
    ours = weights_after(workload_with("adamw", **flat).training(), 5)
    submitted = weights_after(workload_with(submission({"0.5, total": "1.0, total"})).training(), 5)
    torch.testing.assert_close(submitted, ours, atol=1e-5, rtol=0)


def test_algoperf_resolves_only_while_a_submission_runs(submission):
    path = submission({"        return 16": "        import algoperf.spec\n        return len(algoperf.spec.LossType)"})
    assert Submission(path, CPU).call("get_batch_size", "mnist") == 5
    assert [name for name in ("algoperf", "algorithmic_efficiency") if importlib.util.find_spec(name)] == []


@pytest.mark.parametrize("statement", ["import sizes", "from . import sizes", "from entries.{} import sizes"])
def test_each_submission_finds_its_own_neighbours(submission, tmp_path, statement):
    found = []
    for folder, size in (("a", 5), ("b", 7)):
        changes = {"import torch": f"import torch\n{statement.format(folder)}", "return 16": "return sizes.SIZE"}
        path = submission(changes, f"entries/{folder}/submission.py")
        (tmp_path / "entries" / folder / "sizes.py").write_text(f"SIZE = {size}")
        found.append(Submission(path, CPU).call("get_batch_size", "mnist"))
    assert found == [5, 7]
    assert not {"sizes", "entries"} & sys.modules.keys()
    assert not list(tmp_path.rglob("__pycache__"))


def test_the_batch_size_is_the_submission_s_or_else_the_default(submission):
    known, note = with_batch_size(load_workload("mnist", {"train.optimizer": submission()}))
    assert (known.train.batch_size, note) == (16, ("changed.py sets the batch size for mnist: 16, not 128",))
    unknown, (note,) = with_batch_size(load_workload("lejepa", {"train.optimizer": submission()}))
    assert unknown.train.batch_size == 64
    assert "no batch size for lejepa" in note


def test_a_classifier_s_loss_takes_masks_and_smoothing(submission):
    workload, model, batch = offered(submission(), "mnist")
    logits, _ = workload.model_fn(model, batch, None, TRAIN, rng_for(0), True)
    mask = torch.tensor([1.0, 0] * 4)
    losses = workload.loss_fn(batch["targets"], logits, mask, label_smoothing=0.2)
    wanted = functional.cross_entropy(logits[::2], batch["targets"][::2], label_smoothing=0.2, reduction="sum")
    torch.testing.assert_close(losses["summed"], wanted)
    assert (losses["n_valid_examples"], losses["per_example"][1::2].tolist()) == (4, [0] * 4)
    dropped, _ = workload.model_fn(model, batch, None, TRAIN, rng_for(0), True, dropout_rate=0.5)
    assert not torch.equal(dropped, logits)
    assert torch.equal(workload.model_fn(model, batch, None, EVAL, rng_for(0), False)[0], logits)


def test_a_jepa_leaves_masked_samples_out_before_its_forward_pass(submission):
    workload, model, batch = offered(submission(), "lejepa")
    mask, before = torch.tensor([1.0] * 6 + [0] * 2), model.objective.weights()

    def loss(batch):
        logits, _ = workload.model_fn(model, batch, None, TRAIN, rng_for(0), update_batch_norm=False)
        losses = workload.loss_fn(batch["targets"], logits, batch["weights"])
        return losses["summed"] / losses["n_valid_examples"]

    torch.testing.assert_close(loss(batch | {"weights": mask}), loss({name: rows[:6] for name, rows in batch.items()}))
    torch.testing.assert_close(model.objective.weights(), before, atol=0, rtol=0)
    with pytest.raises(BrokenSubmission, match="before model_fn"):
        workload.loss_fn(batch["targets"], workload.model_fn(model, batch, None, TRAIN, rng_for(0), True)[0], mask)


def test_a_submission_sees_typed_parameters_and_no_ema_target(submission):
    workload, model, _ = offered(submission(), "ijepa")
    types = workload.model_params_types
    assert list(types) == [name for name, weight in model.objective.named_parameters() if weight.requires_grad]
    assert workload.param_shapes["predictor.query"].shape_tuple == model.predictor.query.shape
    block = {name.removeprefix("predictor.blocks.0."): kind.name for name, kind in types.items()}
    assert [block[name] for name in ("qkv.weight", "qkv.bias", "out.weight", "norm.weight", "mlp.1.bias")] == [
        *("ATTENTION_QKV", "ATTENTION_BIAS", "ATTENTION_OUT", "LAYER_NORM_SCALE", "BIAS")
    ]
    convolutional = set(offered(submission(), "cifar")[0].model_params_types.values())
    assert {ParameterType.CONV_WEIGHT, ParameterType.BATCH_NORM_SCALE} < convolutional


def test_init_model_fn_gives_a_new_model_that_eval_model_scores(submission):
    workload, model, _ = offered(submission(), "mnist")
    other, _ = workload.init_model_fn(rng_for(1), dropout_rate=0.3, aux_dropout_rate=0.1)
    assert other.head[0].p == 0.3
    ours, theirs = (workload.eval_model(8, each, None, rng_for(0), "", None, 0) for each in (model, other))
    assert ours["test/loss"] != theirs["test/loss"]
    assert workload.has_reached_validation_target(ours | {"validation/accuracy": 1.0})
    assert not workload.has_reached_validation_target(ours)


def test_a_submission_is_told_its_evaluations_and_the_time_and_may_end_its_trial(submission):
    ending = (
        "    if len(eval_results) == 2 and train_state['accumulated_submission_time'] > 0:\n"
        "        assert eval_results[-1][0] == 4 and 'validation/accuracy' in eval_results[-1][1]\n"
        "        raise spec.TrainingCompleteError\n"
    )
    workload = workload_with(submission({"    rng,\n)": "    rng,\n    train_state=None,\n)", STEP: ending + STEP}))
    found = list(evaluations(workload, workload.training(), [0, 2, 4, 6, 8], lambda: None))
    assert [each.step for each in found] == [0, 2, 4, 4]
    assert found[1].metrics["submission_loss"] > 0


def test_data_selection_may_draw_more_than_one_batch(submission):
    joined = "    a, b = next(input_queue), next(input_queue)\n    return {k: torch.cat([a[k], b[k]]) for k in a}"
    training = workload_with(submission({"    return next(input_queue)": joined}), **{"train.steps": 1}).training()
    assert len(next(train(training, range(1))).outcome.features.unique(dim=0)) == 16


def test_a_model_that_prepare_for_eval_returns_is_scored_and_training_goes_on_from_its_own(submission):
    averaging = {
        '"scheduler": warmup}': '"scheduler": warmup, "live": model_params, "start": copy.deepcopy(model_params)}',
        "model = current_param_container": 'model = optimizer_state["live"]',
        "import torch": "import copy\nimport torch",
        "def data_selection(": "def prepare_for_eval(optimizer_state, **_):\n"
        "    return optimizer_state, optimizer_state['start'], None\n\n\ndef data_selection(",
    }
    workload = workload_with(submission(averaging))
    training = workload.training()
    weights_after(training, 2)
    prepare_for_evaluation(training, 2)
    torch.testing.assert_close(training.objective.weights(), workload.untrained(0).weights(), atol=0, rtol=0)
    list(train(training, range(2, 4)))
    torch.testing.assert_close(training.objective.weights(), weights_after(workload.training(), 4), atol=0, rtol=0)
