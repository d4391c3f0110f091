"""Running a network for its outputs alone, as fast as this machine can."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# Under this many multiplications, setting oneDNN up takes longer than it saves.
MIN_PRODUCTS = 1 << 24


class _OneDnnLinear(TorchFunctionMode):
    """torch gives float32 linear layers to MKL, which on AMD's AVX-512 processors is half as fast as oneDNN."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is functional.linear and len(args) == 3 and _suits_onednn(args[0], args[1]):
            return torch.ops.mkldnn._linear_pointwise(*args, "none", [], "")
        return func(*args, **(kwargs or {}))


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    return x.is_cpu and x.dtype == weight.dtype == torch.float32 and x.numel() * len(weight) >= MIN_PRODUCTS


@contextlib.contextmanager
def inference() -> Iterator[None]:
    """`torch.no_grad`, with faster linear layers under AVX-512. With AVX2, MKL is a quarter faster than oneDNN."""
    wide = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    with torch.no_grad(), _OneDnnLinear() if wide else contextlib.nullcontext():
        yield
