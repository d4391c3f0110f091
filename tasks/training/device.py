"""Where, in what precision and with what allocator a site computes."""

import ctypes
import functools
import platform

import torch

from jepaflow.configs.support.errors import InputError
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


M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
MAX_REUSED_BLOCK = 32 << 20  # the most that glibc allows
MAX_KEPT = 256 << 20


def keep_freed_memory() -> None:
    """By default glibc returns each step's activations to the kernel; faulting them in again is a sixth of a step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, MAX_REUSED_BLOCK)
        mallopt(M_TRIM_THRESHOLD, MAX_KEPT)
