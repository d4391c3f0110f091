"""Where, and in what precision, a site computes."""

import functools

import torch

from jepaflow.configs.errors import InputError
from jepaflow.models.objectives.base import Precision


def choose_device(setting: str) -> torch.device:
    gpus, has_mps = torch.cuda.device_count(), torch.backends.mps.is_available()
    if setting == "auto":
        return torch.device("cuda" if gpus else "mps" if has_mps else "cpu")
    device = torch.device(setting)
    if (device.type == "cuda" and (device.index or 0) >= gpus) or (device.type == "mps" and not has_mps):
        raise InputError(f"train.device: this machine has no {setting}. Set it to auto or cpu.")
    return device


def device_here(name: str) -> torch.device:
    """A run's device, or the CPU in a process that has no GPU, as may be on a cluster."""
    return torch.device("cpu" if name.startswith("cuda") and not torch.cuda.is_available() else name)


def choose_precision(setting: str, device: torch.device) -> str:
    """bfloat16 only where the hardware computes in it: emulated, it is slower than float32."""
    if setting != "auto":
        return setting
    if device.type == "cuda":
        native = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bfloat16" if native else "float32"


def autocast(precision: str, device: torch.device) -> Precision:
    return functools.partial(torch.autocast, device.type, torch.bfloat16, enabled=precision == "bfloat16")
