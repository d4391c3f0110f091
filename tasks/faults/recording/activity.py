"""Which layers run, in what order, and which of their units never fire."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.hooks import RemovableHandle

# A live unit that fires on one sample in five is silent on 16 of them less than 3 times in 100.
MIN_SAMPLES = 16
MAX_SAMPLES, FEW_SAMPLES = 32, 2
# Most of a narrower layer can be silent by the luck of its first weights, so it counts only when all of it is.
MIN_UNITS = 16
# Rounding error, after a normalisation has magnified it.
SAME_OUTPUT = 1e-3
CHANNELS_FIRST = (nn.Conv1d, nn.Conv2d, nn.Conv3d, _NormBase, nn.GroupNorm)
CHANNELS_LAST = (nn.Linear, nn.LayerNorm)
RECTIFIERS = (nn.ReLU, nn.ReLU6)
NORMS = (_NormBase, nn.GroupNorm, nn.LayerNorm)
WATCHED = CHANNELS_FIRST + CHANNELS_LAST + RECTIFIERS


class Activity:
    """Listens through torch's global hook, so that the model can be copied and pickled while it is watched.

    Without `own_hook`, the caller has such a hook, and passes each module's run on to `ran`.
    """

    def __init__(self, modules: list[nn.Module], own_hook: bool) -> None:
        self._known = {id(module) for module in modules}
        self._own_hook = own_hook
        self._hook: RemovableHandle | None = None
        self._order: dict[nn.Module, int] = {}
        self._peaks: dict[nn.Module, tuple[Tensor | None, int]] = {}
        self._rectified: set[nn.Module] = set()
        self._normalised: set[nn.Module] = set()
        self._latest: tuple[nn.Module, Tensor, object] | None = None

    def listen(self) -> None:
        self._order = {}
        if self._own_hook:
            self._hook = self._hook or register_module_forward_hook(self.ran)

    def stop(self) -> None:
        if self._hook:
            self._hook.remove()
        self._hook = self._latest = None

    def ran(self, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if torch.compiler.is_compiling() or id(module) not in self._known:
            return
        learning = torch.is_grad_enabled()
        if learning or module.training:
            self._order.setdefault(module, len(self._order))
        if not learning or not isinstance(module, WATCHED) or not is_plain(output):
            return
        if self._latest and inputs and inputs[0] is self._latest[1]:
            self._note_follower(module, *self._latest)
        if not isinstance(module, RECTIFIERS) and output.ndim > 1 and output.numel():
            self._latest = module, output, output.grad_fn
            if module not in self._normalised or module in self._rectified:
                self._note_peaks(module, output.detach())

    def _note_follower(self, module: nn.Module, layer: nn.Module, output: Tensor, made_by: object) -> None:
        """`module` took `layer`'s output. An operation in place between the two would have changed its grad_fn."""
        if isinstance(module, RECTIFIERS):
            self._rectified.add(layer)
        elif isinstance(module, NORMS) and module._parameters.get("weight") is not None and output.grad_fn is made_by:
            self._normalised.add(layer)  # its sign says nothing, and the norm's own units are measured
            self._peaks.pop(layer, None)

    def _note_peaks(self, module: nn.Module, output: Tensor) -> None:
        """A layer's peaks are None once all its units have fired, which a few samples usually show."""
        known, seen = self._peaks.get(module, (None, 0))
        samples, channels = seen + min(len(output), MAX_SAMPLES), 1 if isinstance(module, CHANNELS_FIRST) else -1
        others = [axis for axis in range(output.ndim) if axis != channels % output.ndim]
        few = FEW_SAMPLES if output.ndim > 2 else MAX_SAMPLES
        if (seen and known is None) or float((peak := output[:few].amax(others)).min()) > 0:
            self._peaks[module] = None, samples
        elif not _no_signal(units := output[:MAX_SAMPLES]):
            peak = peak if len(units) <= few else units.movedim(channels, -1).flatten(0, -2).amax(0)
            self._peaks[module] = (
                peak.maximum(known) if known is not None and known.shape == peak.shape else peak,
                samples,
            )

    def order(self, module: nn.Module) -> int | None:
        return self._order.get(module)

    def dead_shares(self) -> dict[nn.Module, float]:
        """For each layer that has seen enough samples, the share of its units that were never above zero.

        Where no ReLU module follows, a unit must also have no gradient at all: that finds `F.relu`, and spares `tanh`.
        """
        shares = {}
        for module, (peak, samples) in list(self._peaks.items()):
            if samples < MIN_SAMPLES:
                continue
            del self._peaks[module]
            if peak is None:
                shares[module] = 0.0
                continue
            silent = peak <= 0
            if module not in self._rectified and silent.any():
                weight = module._parameters.get("weight")
                if weight is None or weight.grad is None or len(weight) != len(silent):
                    continue
                silent &= ~weight.grad.reshape(len(silent), -1).any(1)
            if len(silent) >= MIN_UNITS or silent.all():
                shares[module] = int(silent.sum()) / len(silent)
        return shares


def _no_signal(units: Tensor) -> bool:
    """Different samples give the same output: whatever silences these units lies in an earlier layer."""
    return len(units) > 1 and bool(torch.dist(units[0], units[-1]) <= SAME_OUTPUT * units[0].norm())


def is_plain(value: Any) -> bool:
    """A dense floating-point tensor with values of its own, which one inside `torch.func.vmap` is not."""
    return (
        isinstance(value, Tensor)
        and value.is_floating_point()
        and value.layout == torch.strided
        and not value.is_nested
        and not torch._C._functorch.is_functorch_wrapped_tensor(value)
    )
