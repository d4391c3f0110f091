"""`watch` in the real Accelerate, Trainer and Lightning."""

import importlib

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from jepaflow.tasks.faults.trace import Trace

pytestmark = pytest.mark.slow
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


@pytest.fixture(autouse=True)
def _no_hook_is_left_behind():
    yield
    assert not nn.modules.module._global_forward_hooks


def test_accelerate_s_optimizer_is_watched_through_its_wrapper(fit, mlp, named):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), mlp()
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 3e-3))

    def step(number, x, y):
        with accelerator.accumulate(model):
            accelerator.backward(loss := cross_entropy(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
        return loss

    watch = fit(model, optimizer, 100, step=step)
    assert (named(watch), sum(point.updates for point in watch.trace.points)) == ([], 50)


@pytest.mark.parametrize(
    ("shift", "settings", "expected"),
    [(0, {"gradient_accumulation_steps": 2}, []), (1, {}, ["not_learning"]), (0, {"label_smoothing_factor": 0.1}, [])],
)
def test_the_trainer_s_callback(digits, named, tmp_path, shift, settings, expected):
    from transformers import Trainer, TrainingArguments, ViTConfig, ViTForImageClassification

    from jepaflow.callbacks.transformers import WatchCallback

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = ViTConfig(**sizes, image_size=8, patch_size=4, num_channels=1, num_labels=10, hidden_dropout_prob=0.1)
    pairs = zip(digits.x.view(-1, 1, 8, 8), digits.y.roll(shift), strict=True)
    samples = [{"pixel_values": x, "labels": y} for x, y in pairs]
    settings |= {"eval_strategy": "steps", "eval_steps": 30, "save_strategy": "no", "disable_tqdm": True}
    arguments = TrainingArguments(
        tmp_path, max_steps=90, learning_rate=5e-3, per_device_train_batch_size=16, use_cpu=True, **settings
    )
    callback, data = (
        WatchCallback(tmp_path / "trace.json"),
        {"train_dataset": samples[64:], "eval_dataset": samples[:64]},
    )
    Trainer(ViTForImageClassification(config), arguments, callbacks=[callback], **data).train()
    trace = Trace.load(tmp_path / "trace.json")
    assert (named(callback), trace.steps, len(trace.validations)) == (expected, 90, 3)
    assert all(point.updates == 1 for point in trace.points)


def lightning_module(lightning, network, fail_at=None):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network

        def training_step(self, batch, number):
            if number == fail_at:
                raise ValueError("a bad batch")
            return cross_entropy(self.network(batch[0]), batch[1])

        def validation_step(self, batch):
            self.log("val_loss", cross_entropy(self.network(batch[0]), batch[1]))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 3e-3)

    return Module()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("package", "last", "expected"),
    [("lightning.pytorch", nn.Identity(), []), ("pytorch_lightning", nn.Softmax(1), ["softmax_before_cross_entropy"])],
)
def test_lightning_s_callback(digits, mlp, named, capsys, package, last, expected):
    from jepaflow.callbacks.lightning import WatchCallback

    lightning, callback = importlib.import_module(package), WatchCallback()
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, accumulate_grad_batches=2, callbacks=callback, **QUIET)
    splits = (digits.x, digits.y), (digits.val_x, digits.val_y)
    trainer.fit(
        lightning_module(lightning, nn.Sequential(mlp(), last)),
        *(DataLoader(TensorDataset(*split), 28) for split in splits),
    )
    trace = callback.watch.trace
    assert (named(callback), trace.steps, len(trace.validations)) == (expected, 100, 2)
    assert trace.points[0].loss == pytest.approx(2.3, abs=0.1)
    assert ("jepaflow warning" in capsys.readouterr().err) == bool(expected)


@pytest.mark.filterwarnings("ignore")
def test_an_exception_under_lightning_is_diagnosed(digits, mlp, named):
    import lightning

    from jepaflow.callbacks.lightning import WatchCallback

    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, callbacks=(callback := WatchCallback()), **QUIET)
    with pytest.raises(ValueError, match="a bad batch"):
        trainer.fit(lightning_module(lightning, mlp(), 3), DataLoader(TensorDataset(digits.x, digits.y), 28))
    assert [(it.cause, it.step) for it in callback.diagnose()] == [("crash", 3)]
