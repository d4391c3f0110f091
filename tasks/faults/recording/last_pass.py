"""What went into a model and what came out, kept by reference in case the loss turns out not to be finite."""

from collections import deque
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from jepaflow.tasks.faults.recording.activity import is_plain

# Forward passes in one step that are remembered: several views, or several batches of an accumulation.
MAX_PASSES = 8


class LastPass:
    """The first layer to run is hooked as well as the model, which a loop may call by keyword or in parts."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._known = {id(module) for module in model.modules()}
        self._inputs: deque[Tensor] = deque(maxlen=MAX_PASSES)
        self._output: Tensor | None = None
        self._heard = False
        self._hook = register_module_forward_hook(self._ran)

    def _ran(self, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if torch.compiler.is_compiling() or (self._heard and module is not self._model):
            return
        if id(module) in self._known and torch.is_grad_enabled():
            self._heard = True
            if inputs and is_plain(inputs[0]):
                self._inputs.append(inputs[0].detach())
            if module is self._model:
                self._output = output.detach() if is_plain(output) else None

    def take(self) -> tuple[list[Tensor], Tensor | None]:
        taken = list(self._inputs), self._output
        self._inputs.clear()
        self._output, self._heard = None, False
        return taken

    def close(self) -> None:
        self._hook.remove()
        self.take()
