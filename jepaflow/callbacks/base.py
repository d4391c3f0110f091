"""What the callbacks share: one watch for each training, and its findings at the end."""

import sys
from pathlib import Path

import torch
from torch import nn

from jepaflow.configs.support.errors import InputError
from jepaflow.tasks.faults.finding import Finding, alarms
from jepaflow.tasks.faults.watch import Watch


class Watching:
    """`path` receives the trace when training ends, for `jepaflow diagnose`."""

    def __init__(self, path: str | Path | None = None) -> None:
        self._path = path
        self._watch: Watch | None = None
        self._running = False

    @property
    def watch(self) -> Watch:
        """Of the latest training."""
        if self._watch is None:
            raise InputError("WatchCallback: nothing has been trained yet. Pass it in the trainer's `callbacks`.")
        return self._watch

    def diagnose(self) -> list[Finding]:
        return self.watch.diagnose()

    def _start(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._stop(report=False)
        self._watch, self._running = Watch(model, optimizer), True

    def _stop(self, report: bool, error: BaseException | None = None) -> None:
        if not self._running:
            return
        self._running = False
        self.watch.__exit__(None, error, None)
        if report:
            for finding in alarms(self.diagnose()):
                print(f"jepaflow {finding}", file=sys.stderr)
            if self._path:
                self.watch.save(self._path)
