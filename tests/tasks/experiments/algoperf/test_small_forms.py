import pytest
import torch

from jepaflow.configs.loading import load_workload
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.training import SMALL_WORKLOADS
from jepaflow.tasks.experiments.algoperf.facade import rng_for, to_algoperf
from jepaflow.tasks.experiments.algoperf.small import metrics
from jepaflow.tasks.experiments.algoperf.spec import ForwardPassMode
from jepaflow.tasks.experiments.check.examine import examine
from jepaflow.tasks.experiments.check.plan import Options, plan
from jepaflow.tasks.experiments.workloads.small import SmallWorkload
from jepaflow.tasks.experiments.workloads.workload import Workload

CTC_TYPES = "CONV_WEIGHT BATCH_NORM_SCALE LAYER_NORM_SCALE"
# AlgoPerf's loss type and target metric, and the parameter types that set the workload apart.
FACTS = {
    "criteo1tb": ("SIGMOID_CROSS_ENTROPY", "loss", "EMBEDDING WEIGHT"),
    "criteo1tb_test": ("SIGMOID_CROSS_ENTROPY", "loss", "EMBEDDING WEIGHT"),
    "fastmri": ("MEAN_ABSOLUTE_ERROR", "ssim", "CONV_WEIGHT"),
    "imagenet_resnet": ("SOFTMAX_CROSS_ENTROPY", "accuracy", "CONV_WEIGHT BATCH_NORM_SCALE BATCH_NORM_BIAS"),
    "imagenet_vit": ("SOFTMAX_CROSS_ENTROPY", "accuracy", "ATTENTION_Q ATTENTION_K ATTENTION_V ATTENTION_OUT"),
    "librispeech_conformer": ("CTC_LOSS", "wer", f"{CTC_TYPES} ATTENTION_QKV ATTENTION_BIAS"),
    "librispeech_deepspeech": ("CTC_LOSS", "wer", CTC_TYPES),
    "ogbg": ("SOFTMAX_CROSS_ENTROPY", "mean_average_precision", "EMBEDDING LAYER_NORM_SCALE"),
    "wmt": ("SOFTMAX_CROSS_ENTROPY", "bleu", "EMBEDDING ATTENTION_QKV ATTENTION_Q ATTENTION_KV"),
}


@pytest.fixture(autouse=True)
def threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


def cell_of(optimizer, workload, **options):
    (pair,) = plan(Options(submission=[optimizer], workload=[workload], **options))
    return examine(pair, lambda: None)


@pytest.mark.parametrize("name", SMALL_WORKLOADS)
def test_a_submission_meets_algoperf_s_types_and_passes_whatever_batch_size_it_asks_for(submission, name):
    path, (loss_type, metric, types) = submission({"raise ValueError(workload_name)": "return 262_144"}), FACTS[name]
    training = SmallWorkload(load_workload(name, {"train.optimizer": path, "train.device": "cpu"})).training()
    workload, model, batch = training.optimizer._workload, training.optimizer._model, to_algoperf(training.batch(0))
    assert (workload.loss_type.name, workload.target_metric_name) == (loss_type, metric)
    assert set(types.split()) <= {kind.name for kind in workload.model_params_types.values()}
    assert any(map(workload.is_output_params, workload.param_shapes))

    logits, _ = workload.model_fn(model, batch, None, ForwardPassMode.TRAIN, rng_for(0), True)
    mask = batch["weights"].clone()
    mask[1:] = 0
    whole, first = (workload.loss_fn(batch["targets"], logits, each) for each in (batch["weights"], mask))
    torch.testing.assert_close(first["summed"], whole["per_example"][0].sum())
    assert 0 < first["n_valid_examples"] < whole["n_valid_examples"]
    whole["summed"].backward()
    assert all(weight.grad is not None for weight in model.parameters())

    cell = cell_of(path, name)
    assert (cell.result, cell.reason) == ("pass", "")
    assert f"test/{metric}" in cell.metrics
    assert "batches of 8" in cell.notes[0]


@pytest.mark.parametrize("optimizer", ["muon", "schedule_free_adamw"])
@pytest.mark.slow
def test_the_built_in_optimizers_that_look_at_layers_pass_on_each(optimizer):
    assert [cell_of(optimizer, name).reason for name in SMALL_WORKLOADS] == [""] * len(SMALL_WORKLOADS)


def test_an_optimizer_that_assumes_two_dimensions_fails_only_where_there_are_kernels(submission):
    step = '    optimizer_state["optimizer"].step()\n'
    path = submission({step: f"    [p.grad.t() for p in model.parameters()]\n{step}"})
    assert [cell_of(path, name).cause for name in ("wmt", "fastmri")] == [None, "exception"]


def test_a_small_form_takes_no_real_data():
    with pytest.raises(InputError, match="fake batches"):
        Workload.of(load_workload("wmt"), None)


def test_the_metrics_give_known_values():
    assert metrics.greedy_ctc([0, 3, 3, 0, 3, 5, 5]) == [3, 3, 5]
    assert metrics.word_error_rate([list(b"kitten"), []], [list(b"sitting"), [1]]) == (3 + 1) / 8
    assert metrics.bleu([[1, 2, 3, 4, 9]], [[1, 2, 3, 4, 5]]) == pytest.approx(100 * (1 / 5) ** 0.25)
    image = torch.rand(2, 16, 16, generator=torch.Generator().manual_seed(0))
    assert metrics.ssim(image, image) == pytest.approx(1)
    assert metrics.ssim(1 - image, image) < -0.9
    logits, labels, known = torch.tensor([[3.0, 2, 1], [0, 1, 1], [1, 1, 0]])[..., None]
    assert metrics.mean_average_precision(logits, labels, known) == 0.5
