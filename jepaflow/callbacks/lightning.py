"""`watch` for Lightning: `Trainer(callbacks=[WatchCallback()])`."""

import importlib
import importlib.util
from collections.abc import Mapping
from typing import Any

import pytorch_lightning
from torch import Tensor

from jepaflow.callbacks.base import Watching

# Lightning comes under two names, and each Trainer takes only callbacks of its own. `lightning` installs both.
CALLBACKS = [pytorch_lightning.Callback]
if importlib.util.find_spec("lightning"):
    CALLBACKS.append(importlib.import_module("lightning.pytorch").Callback)


class WatchCallback(Watching, *CALLBACKS):  # type: ignore[misc]
    """Watches the first optimizer. A logged `val_loss` is taken as the validation loss."""

    _loss: Tensor | None = None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.optimizers:
            self._start(pl_module, trainer.optimizers[0])

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Tensor) -> None:
        """Under manual optimization, `training_step` need not return a loss."""
        self._loss = loss.detach() if self._loss is None else self._loss

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        returned = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        loss, self._loss = self._loss if returned is None else returned, None
        if self._running and loss is not None:
            self.watch.step(loss * trainer.accumulate_grad_batches)  # Lightning has divided it

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._running and "val_loss" in trainer.callback_metrics:
            self.watch.validation(trainer.callback_metrics["val_loss"])

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._stop(trainer.is_global_zero)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._stop(trainer.is_global_zero, exception)
