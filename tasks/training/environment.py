"""The things besides config and data that decide a run's weights to the last bit."""

import importlib.metadata
import os
import platform
from pathlib import Path

import torch

from jepaflow.configs.schema import Config
from jepaflow.configs.section import Value
from jepaflow.tasks.training.device import choose_device, choose_precision


class Environment(Value):
    device: str
    precision: str
    threads: int
    processor: str
    torch_build: str
    release: str


def usable_cores() -> int:
    """The cores that this process may use, minding a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(cores, int(quota) // int(period)))
    except (OSError, ValueError):
        return cores


def current_environment(config: Config, sites_a_round: int) -> Environment:
    device = choose_device(config.train.device)
    return Environment(
        device=str(device),
        precision=choose_precision(config.train.precision, device),
        threads=config.train.threads or _default_threads(sites_a_round),
        processor=torch.cuda.get_device_name(device) if device.type == "cuda" else _cpu_name(),
        torch_build=str(torch.__version__),
        release=importlib.metadata.version("jepaflow"),
    )


def sites_at_once(environment: Environment) -> int:
    """As many as fill the cores without oversubscribing them; a GPU is filled by one."""
    return max(1, usable_cores() // environment.threads) if environment.device == "cpu" else 1


def _default_threads(sites_a_round: int) -> int:
    share, asked = usable_cores() // sites_a_round, os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(share, int(asked)) if asked.isdecimal() else share)


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.split(":", 1)[1].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"
