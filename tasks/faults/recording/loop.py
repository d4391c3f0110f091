"""What only a loop that the user wrote can get wrong: its passes, its gradients' way to the optimizer, and dropout."""

import math
from collections import deque
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional
from torch.nn.modules.dropout import _DropoutNd
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import register_optimizer_step_post_hook

from jepaflow.tasks.faults.recording.activity import Activity, is_plain
from jepaflow.tasks.faults.recording.outputs import OutputProbe, batched_outputs
from jepaflow.tasks.faults.trace import Backward, Loop, Tally

# Forward passes in one step that are remembered: several views, or several batches of an accumulation.
MAX_PASSES = 8
# In fewer dimensions, two unrelated gradients can point the same way.
MIN_SENTINEL_SIZE = 8
SAME_DIRECTION = 0.999
# A GradScaler's scale is a power of two, and seldom under this. Clipping alone seldom shrinks a gradient as much.
MIN_LOSS_SCALE = 64


class LoopProbe:
    """Follows one small parameter's gradient, and the first and last module of each forward pass.

    The first is hooked as well as the model, which a loop may call by keyword or in parts. The hook stays in place
    throughout, since torch.compile compiles anew whenever the hooks change.
    """

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._model, self._optimizer = model, optimizer
        self._known = {id(module) for module in model.modules()}
        self._dropout = IdleDropout(model, optimizer)
        self._inputs: deque[Tensor] = deque(maxlen=MAX_PASSES)
        self._output: Tensor | None = None
        # The first input since the last backward pass, and the one whose gradient no optimizer has had yet.
        self._input: Tensor | None = None
        self._waiting: Tensor | None = None
        self._passes = self._lost = self._window_start = 0
        self._delivered: Tensor | None = None
        self._outputs: OutputProbe | None = None
        self._activity: Activity | None = None
        self._final: nn.Module | None = None
        self._latest: nn.Module | None = None
        self._measured_passes = 0
        self._measured: tuple[int, float] | None = None
        self._lost_batches: Tally | None = None
        self._other_optimizers = False
        self._hooks = [register_module_forward_hook(self._ran), register_optimizer_step_post_hook(self._any_stepped)]
        held = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad and not is_lazy(p)]
        self._sentinel = min(reversed(held), key=lambda p: (p.numel() < MIN_SENTINEL_SIZE, p.numel()), default=None)
        if self._sentinel is not None:
            self._hooks.append(self._sentinel.register_hook(self._arriving))
            self._hooks.append(self._sentinel.register_post_accumulate_grad_hook(self._arrived))

    def _ran(self, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if is_dynamo_compiling():
            return
        if self._activity:
            self._activity.ran(module, inputs, output)
        elif self._input is not None and module is not self._model:
            return
        if id(module) not in self._known or not torch.is_grad_enabled():
            return
        if inputs and isinstance(inputs[0], Tensor) and (self._input is None or module is self._model):
            self._input = inputs[0] if self._input is None else self._input
            if is_plain(inputs[0]):
                self._inputs.append(inputs[0].detach())
        if module is self._model:
            self._output = output.detach() if is_plain(output) else None
        # One snapshot finds the last module to give outputs, and the next ones follow those.
        if self._outputs and (self._final is None or module is self._final) and (tensors := batched_outputs(output)):
            self._latest = module
            for tensor in tensors if module is self._final else ():
                self._outputs.follow(tensor)

    def _arriving(self, _gradient: Tensor) -> None:
        # A gradient for the inputs (adversarial training) or a second look at one batch (SAM) is cleared on purpose.
        earlier, now = self._waiting, self._input
        if earlier is None or now is None or earlier.requires_grad or self._sentinel is None:
            return
        held = self._sentinel.grad
        if held is None or (is_plain(held) and not held.any()):
            self._lost += earlier.layout == torch.strided and not earlier.is_nested and not torch.equal(earlier, now)

    def _arrived(self, sentinel: Tensor) -> None:
        self._waiting, self._input = self._input, None
        self._passes += 1
        self._measured_passes += 1
        if (self._outputs or self._lost) and sentinel.grad is not None and is_plain(sentinel.grad):
            self._delivered = sentinel.grad.detach().to(torch.float32, copy=True).flatten()

    def _any_stepped(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._waiting = None
        if optimizer is not self._optimizer and not self._other_optimizers:
            self._other_optimizers = not _held(optimizer) <= _held(self._optimizer)

    def stepped(self, step: int) -> None:
        """Call right after the optimizer's step."""
        self._dropout.stepped(step, look_again=self._outputs is not None)
        used = None if self._sentinel is None else self._sentinel.grad
        if self._delivered is not None and used is not None:
            used = used.detach().float().flatten()
            # A loop that sums the gradients elsewhere, as DP-SGD does, hands the optimizer another direction.
            if self._lost and functional.cosine_similarity(used, self._delivered, 0, eps=1e-30) > SAME_DIRECTION:
                self._lost_batches = Tally.after(self._lost_batches, self._window_start)
            self._measured = self._passes, float(self._delivered.norm() / used.norm())
        self._passes, self._lost, self._delivered, self._window_start = 0, 0, None, step + 1

    def listen(self, activity: Activity) -> None:
        self._activity, self._latest = activity, None
        self._outputs, self._measured, self._measured_passes = OutputProbe(), None, 0

    def backward(self, loss: float) -> Backward | None:
        """Since `listen`, if there was an update."""
        outputs, self._final = self._outputs, self._latest
        self._outputs = self._activity = None
        if outputs is None or self._measured is None or not 0 < self._measured[1] < math.inf:
            return None
        passes, shrink = self._measured
        scale = shrink if shrink >= MIN_LOSS_SCALE else 1.0
        # Where a gradient was both unscaled and clipped, the scale is not known.
        known = loss > 0 and outputs.gross_change > 0 and abs(math.remainder(math.log2(scale), 1)) < 1e-3
        share = outputs.gross_change * passes / max(1, self._measured_passes) / scale / loss if known else math.nan
        return Backward(
            shrink=shrink,
            softmax_twice=bool(outputs.softmax_twice),
            difference=outputs.difference,
            sensitivity=share,
            alignment=outputs.net_change / outputs.gross_change if outputs.gross_change else math.nan,
        )

    def take(self) -> tuple[list[Tensor], Tensor | None]:
        """The inputs and the model's output since the last call."""
        taken = list(self._inputs), self._output
        self._inputs.clear()
        self._output = self._input = None
        return taken

    def summary(self) -> Loop:
        return Loop(
            other_optimizers=self._other_optimizers,
            lost_batches=self._lost_batches,
            dropout_off=self._dropout.updates,
            idle_dropout=self._dropout.first_names,
        )

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self.take()
        self._waiting = self._outputs = self._activity = None


class IdleDropout:
    """Counts the updates in which dropout was off in a part of the model that is being trained."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._model, self._optimizer = model, optimizer
        self._layers = {name: module for name, module in model.named_modules() if _dropout_rate(module)}
        self._modes: list[bool] = []
        self._was_on: set[str] = set()
        self._idle: tuple[str, ...] = ()
        self.first_names: tuple[str, ...] = ()
        self.updates: Tally | None = None

    def stepped(self, step: int, look_again: bool) -> None:
        modes = [layer.training for layer in self._layers.values()]
        if modes != self._modes or (look_again and not all(modes)):
            self._modes, held = modes, _held(self._optimizer)
            self._was_on |= {name for name, layer in self._layers.items() if layer.training}
            self._idle = tuple(name for name in self._layers if self._is_idle(name, held))
        if self._idle:
            self.updates, self.first_names = Tally.after(self.updates, step), self.first_names or self._idle

    def _is_idle(self, name: str, held: set[int]) -> bool:
        """Its block is the nearest module around it that has weights. A frozen block is in eval mode on purpose."""
        block, path = self._layers[name], name
        if block.training or not _dropout_rate(block):
            return False
        while path and next(block.parameters(), None) is None:
            path = path.rpartition(".")[0]
            block = self._model.get_submodule(path)
        weights = [p for p in block.parameters() if not is_lazy(p)]
        trained = sum(p.numel() for p in weights if p.requires_grad and p.grad is not None and id(p) in held)
        switched_off = name in self._was_on and not self._model.training
        return not block.training and trained > (0 if switched_off else sum(p.numel() for p in weights) / 2)


def _dropout_rate(module: nn.Module) -> float:
    if isinstance(module, nn.MultiheadAttention) or (isinstance(module, nn.RNNBase) and module.num_layers > 1):
        return module.dropout
    return module.p if isinstance(module, _DropoutNd) else 0.0


def _held(optimizer: torch.optim.Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
