"""Two lines that let any PyTorch loop be diagnosed."""

from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from jepaflow.configs.support.errors import InputError
from jepaflow.tasks.faults.diagnosis import diagnose
from jepaflow.tasks.faults.finding import Finding
from jepaflow.tasks.faults.recording.loop import LoopProbe
from jepaflow.tasks.faults.recording.recorder import Recorder
from jepaflow.tasks.faults.recording.split import duplicates, shared_subjects
from jepaflow.tasks.faults.trace import Trace

# Where a wrapper keeps the optimizer that takes the steps: Accelerate's, Lightning's and Lookahead's, and SAM's.
WRAPPED = ("optimizer", "base_optimizer")


class Watch:
    """Records from the moment it is made until its `with` block ends. What it recorded stays readable after that."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer, ema: nn.Module | None = None) -> None:
        optimizer = _unwrapped(optimizer)
        if not isinstance(model, nn.Module) or not isinstance(optimizer, torch.optim.Optimizer):
            given = f"{type(model).__name__} and {type(optimizer).__name__}"
            raise InputError(f"watch: takes a torch.nn.Module and then its torch.optim.Optimizer, not {given}.")
        followers = [] if ema is None else list(ema.parameters())
        self._loop = LoopProbe(model, optimizer)
        self._recorder = Recorder(model, optimizer, followers=followers, loop=self._loop)
        self._open = True
        self._recorder.begin()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, Exception):
            self._recorder.crashed(error)
        self._recorder.close()
        self._open = False

    def step(
        self,
        loss: Tensor | float,
        *,
        features: Tensor | None = None,
        prediction: Tensor | None = None,
        target: Tensor | None = None,
    ) -> None:
        """Call once for each batch. A JEPA also gives its `features` [B, ...], to have collapse looked for."""
        if not self._open:
            raise InputError("watch.step: the `with` block has ended. Call it inside the block.")
        inputs, output = self._loop.take()
        self._recorder.end(_number(loss, "watch.step: loss"), inputs, output, features, prediction, target)
        self._recorder.begin()

    def validation(self, loss: Tensor | float | None = None, accuracy: Tensor | float | None = None) -> None:
        self._recorder.validation(
            None if loss is None else _number(loss, "watch.validation: loss"),
            None if accuracy is None else _number(accuracy, "watch.validation: accuracy"),
        )

    def check_split(self, train_x: Any, val_x: Any, train_groups: Any = None, val_groups: Any = None) -> None:
        """Look for validation samples that are training samples too. Groups name each sample's subject."""
        train, held_out = _rows(train_x, "train_x"), _rows(val_x, "val_x")
        if train.shape[1] != held_out.shape[1]:
            sizes = f"train_x has {train.shape[1]} values a sample, and val_x has {held_out.shape[1]}"
            raise InputError(f"watch.check_split: {sizes}. Give both in the same shape.")
        if train.dtype != held_out.dtype:
            train, held_out = train.float(), held_out.float()
        if train_groups is not None or val_groups is not None:
            subjects = (
                _groups(train_groups, len(train), "train_groups"),
                _groups(val_groups, len(held_out), "val_groups"),
            )
            self._recorder.overlaps.append(shared_subjects(*subjects))
        self._recorder.overlaps += duplicates(train, held_out)

    @property
    def trace(self) -> Trace:
        return self._recorder.trace(None if self._open else self._recorder.step)

    def diagnose(self) -> list[Finding]:
        """Most likely cause first. A healthy run has none above `info`."""
        return diagnose(self.trace)

    def save(self, path: str | Path) -> None:
        """For `jepaflow diagnose PATH`."""
        self.trace.save(path)


def watch(model: nn.Module, optimizer: torch.optim.Optimizer, *, ema: nn.Module | None = None) -> Watch:
    """Use as `with watch(model, optimizer) as w:`, with `w.step(loss)` for each batch. `ema` is a target network."""
    return Watch(model, optimizer, ema)


def _unwrapped(optimizer: Any) -> Any:
    for name in WRAPPED:
        if isinstance(inner := getattr(optimizer, name, None), torch.optim.Optimizer) and inner is not optimizer:
            return _unwrapped(inner)
    return optimizer


def _number(value: Any, name: str) -> float:
    try:
        if isinstance(value, Tensor):
            return value.item() if value.numel() == 1 else value.detach().float().mean().item()
        return float(value)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a number or a tensor, not {type(value).__name__}.") from None


def _rows(samples: Any, name: str) -> Tensor:
    try:
        if isinstance(samples, list | tuple) and samples and isinstance(samples[0], Tensor):
            samples = torch.stack(list(samples))
        rows = samples.detach().cpu() if isinstance(samples, Tensor) else torch.from_numpy(np.array(samples, order="C"))
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            f"watch.check_split: {name} must be a tensor or an array of numbers, a row a sample."
        ) from None
    if not rows.ndim or not rows.numel():
        raise InputError(f"watch.check_split: {name} holds no samples.")
    return (rows.float() if rows.dtype == torch.bfloat16 else rows).reshape(len(rows), -1)


def _groups(groups: Any, count: int, name: str) -> np.ndarray:
    names = np.asarray(groups.cpu() if isinstance(groups, Tensor) else groups)
    if names.shape != (count,):
        raise InputError(f"watch.check_split: {name} must name the subject of each of the {count} samples.")
    return names.astype(str) if names.dtype == object else names
