"""Each parameter's weights, gradient and update at one step, and whether the optimizer used that gradient once."""

import functools
import math
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from jepaflow.tasks.faults.recording.activity import Activity
from jepaflow.tasks.faults.trace import Layer

# An update is measured on evenly spaced rows that hold about this many weights, so that no model is copied whole.
SAMPLED_WEIGHTS = 8192


def _real(tensor: Tensor) -> Tensor:
    """Like all that reads tensors here, it is called under `no_grad`."""
    if tensor.dtype is torch.float32 and not tensor.is_sparse:
        return tensor
    tensor = tensor.coalesce().values() if tensor.is_sparse else tensor
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor.float()


def _rows(parameter: Tensor) -> Tensor:
    stride = parameter.numel() // SAMPLED_WEIGHTS
    return _real(parameter[::stride] if stride > 1 else parameter)


def as_floats(values: Sequence[float | Tensor]) -> list[float]:
    """One transfer from the device, not one for each number."""
    scalars = [value for value in values if isinstance(value, Tensor)]
    read = iter(torch.stack(_beside(scalars, scalars[:1] * len(scalars))).tolist() if scalars else ())
    return [next(read) if isinstance(value, Tensor) else value for value in values]


def _beside(tensors: list[Tensor], others: list[Tensor]) -> list[Tensor]:
    """On the others' devices. Comparing is several times cheaper than a `to` that does nothing."""
    return [it if it.device == other.device else it.to(other.device) for it, other in zip(tensors, others, strict=True)]


def _norms(tensors: list[Tensor]) -> Sequence[Tensor]:
    return torch._foreach_norm(tensors) if tensors else ()


class LayerProbe:
    """Made before a step; `read_gradients` follows the backward pass, and `layers` the update."""

    @torch.no_grad()
    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._parameters: dict[str, Tensor] = {}
        self._owners: dict[str, nn.Module] = {}
        seen = set()
        for path, module in modules.items():
            for key, parameter in module._parameters.items():
                if parameter is not None and id(parameter) not in seen and not is_lazy(parameter) and parameter.numel():
                    name = f"{path}.{key}" if path else key
                    self._parameters[name], self._owners[name] = parameter, module
                    seen.add(id(parameter))
        self._before = [_rows(parameter).clone() for parameter in self._parameters.values()]
        self._grad_norms: dict[str, float] = {}
        self._dead: dict[nn.Module, float] = {}
        self.has_gradients = False

    @torch.no_grad()
    def read_gradients(self, activity: Activity) -> None:
        gradients = {name: _real(p.grad) for name, p in self._parameters.items() if p.grad is not None}
        self._grad_norms = dict(zip(gradients, as_floats(_norms(list(gradients.values()))), strict=True))
        self._dead = activity.dead_shares()
        self.has_gradients = True

    @torch.no_grad()
    def layers(self, activity: Activity, optimised: Collection[int], updates: int) -> dict[str, Layer]:
        after = [_rows(parameter) for parameter in self._parameters.values()]
        moves = list(torch._foreach_sub(after, _beside(self._before, after))) if after else []
        weights = [_in_memory_order(_real(parameter)) for parameter in self._parameters.values()]
        norms = _norms(weights + moves + self._before)
        sums, extremes = [weight.sum() for weight in weights], [weight.aminmax() for weight in weights]
        read = as_floats([*norms, *sums, *(each.min for each in extremes), *(each.max for each in extremes)])
        layers, count = {}, len(weights)
        for index, ((name, parameter), weight) in enumerate(zip(self._parameters.items(), weights, strict=True)):
            norm, move, before, total, lowest, highest = read[index::count]
            size, owner, finite = weight.numel(), self._owners[name], math.isfinite(norm)
            mean = total / size
            layers[name] = Layer(
                size=size,
                matrix=parameter.ndim > 1,
                trainable=parameter.requires_grad,
                optimised=id(parameter) in optimised,
                order=activity.order(owner),
                grad_norm=self._grad_norms.get(name),
                update_ratio=move / before / max(1, updates) if before else None,
                dead=self._dead.get(owner) if name.endswith("weight") else None,
                norm=norm,
                mean=mean,
                std=math.sqrt(max(0.0, norm * norm / size - mean * mean)) if finite else math.nan,
                min=lowest,
                max=highest,
                nans=0 if finite else int(weight.isnan().sum()),
                infs=0 if finite else int(weight.isinf().sum()),
            )
        return layers


def _in_memory_order(weight: Tensor) -> Tensor:
    """Reductions copy a channels_last kernel first, unless they are shown it as it lies."""
    return weight.permute(0, 2, 3, 1) if weight.ndim == 4 and not weight.is_contiguous() else weight


SENTINELS = 2


class GradientFlow:
    """Looks at what `.grad` holds as each backward pass arrives, so it does not matter where `zero_grad` stands."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        # The smallest tensor of each part of the model: cheap to look at, and one of them is likely to be in use.
        length = max(1, -(-len(parameters) // SENTINELS))
        parts = (parameters[start : start + length] for start in range(0, len(parameters), length))
        self._sentinels = [min(part, key=Tensor.numel) for part in parts]
        self._hooks = [
            sentinel.register_hook(functools.partial(self._arriving, index))
            for index, sentinel in enumerate(self._sentinels)
        ]
        self._spent: set[int] = set()
        self._unused: set[int] = set()
        self._updates, self._stale, self._discarded = 0, False, False

    def _arriving(self, index: int, _gradient: Tensor) -> None:
        held = self._sentinels[index].grad
        if held is None or not (held._nnz() if held.is_sparse else held.any()):
            self._spent.discard(index)
            self._discarded |= index in self._unused
        self._unused.add(index)

    def stepped(self) -> None:
        self._updates += 1
        self._stale |= bool(self._spent & self._unused)
        self._spent |= self._unused
        self._unused.clear()

    def take(self) -> tuple[int, bool, bool]:
        """Since the last call: the optimizer's steps, whether one used a stale gradient, and whether one was lost."""
        taken = self._updates, self._stale, self._discarded
        self._updates, self._stale, self._discarded = 0, False, False
        return taken

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
