"""`watch` for Hugging Face's Trainer: `Trainer(callbacks=[WatchCallback()])`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.hooks import RemovableHandle
from transformers import TrainerCallback

from jepaflow.callbacks.base import Watching


class WatchCallback(Watching, TrainerCallback):
    """A step is an update. Trainer tells its callbacks no loss, so that is read from the model's output.

    Where the model returns none, as under label smoothing or `compute_loss_func`, Trainer is asked to log each step.
    """

    def __init__(self, path: str | Path | None = None) -> None:
        super().__init__(path)
        self._losses: list[Tensor] = []
        self._awaits_log = False
        self._hook: RemovableHandle | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        def read_loss(module: nn.Module, _inputs: Any, output: Any) -> None:
            if not torch.compiler.is_compiling() and module is given["model"] and torch.is_grad_enabled():
                first = output[0] if isinstance(output, tuple) and output else None
                loss = output.get("loss") if isinstance(output, Mapping) else first
                if isinstance(loss, Tensor) and not loss.ndim:
                    self._losses.append(loss.detach())

        self._start(given["model"], given["optimizer"])
        self._hook = register_module_forward_hook(read_loss)

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._losses:
            self.watch.step(torch.stack(self._losses))
            self._losses.clear()
        else:
            self._awaits_log = control.should_log = True

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._awaits_log and "loss" in given["logs"]:
            self._awaits_log = False
            self.watch.step(float(given["logs"]["loss"]))

    def on_evaluate(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        loss, accuracy = (given["metrics"].get(name) for name in ("eval_loss", "eval_accuracy"))
        if self._running and (loss, accuracy) != (None, None):
            self.watch.validation(loss, accuracy)

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._stop(state.is_world_process_zero)

    def _stop(self, report: bool, error: BaseException | None = None) -> None:
        if self._hook:
            self._hook.remove()
        self._hook, self._losses, self._awaits_log = None, [], False
        super()._stop(report, error)
