"""Where, in what precision and with what allocator a site computes."""

import ctypes
import functools
import platform
import re

import torch

from jepaflow.configs.support.errors import InputError
from jepaflow.configs.training import DEVICES
from jepaflow.models.objectives.base import Precision

# Set in a worker process. Workers that run at once have different numbers, and so take different GPUs.
_worker_number: int | None = None


def number_this_worker(number: int) -> None:
    global _worker_number
    _worker_number = number


def choose_device(setting: str, key: str = "train.device") -> torch.device:
    """A GPU counts only if torch can use it, which it cannot with a driver that is too old."""
    found = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if setting == "auto":
        return _own_gpu(found)
    if not re.fullmatch(DEVICES, setting):
        raise InputError(f"{key}: {setting!r} is unknown. Choose auto, cpu, mps, cuda or cuda:N.")
    device = torch.device(setting)
    if device.type != "cpu" and (device.type != found.type or (device.index or 0) >= torch.accelerator.device_count()):
        raise InputError(f"{key}: {unusable_gpu() or f'this machine has no {setting}.'} Set it to auto or cpu.")
    return _own_gpu(device)


def unusable_gpu() -> str | None:
    if torch.cuda.device_count() and not torch.cuda.is_available():
        return f"This machine has a GPU that torch {torch.__version__} cannot use. Its driver is probably too old."
    return None


def device_here(name: str) -> torch.device:
    """A run's device, or the CPU in a process that has no GPU, as may be on a cluster."""
    return _own_gpu(torch.device("cpu" if name.startswith("cuda") and not torch.cuda.is_available() else name))


def _own_gpu(device: torch.device) -> torch.device:
    if device.type != "cuda" or device.index is not None or not _worker_number:
        return device
    torch.cuda.set_device(index := _worker_number % torch.cuda.device_count())
    return torch.device("cuda", index)


def release_memory(name: str) -> None:
    """torch keeps what a process has freed, and the coordinator shares its GPU with a site."""
    if device_here(name).type in ("cuda", "mps"):
        torch.get_device_module(name).empty_cache()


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


def return_freed_memory() -> None:
    """glibc keeps what each thread has freed: some hundreds of megabytes after fitting heads."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def keep_freed_memory() -> None:
    """By default glibc returns each step's activations to the kernel; faulting them in again is a sixth of a step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, MAX_REUSED_BLOCK)
        mallopt(M_TRIM_THRESHOLD, MAX_KEPT)
