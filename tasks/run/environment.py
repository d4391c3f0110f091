"""The things besides config and data that decide a run's weights to the last bit."""

import os
from pathlib import Path

from jepaflow.configs.section import Value
from jepaflow.configs.support.torchrun import Torchrun


class Environment(Value):
    device: str
    precision: str
    threads: int
    ranks: int = 1
    gpus: int = 1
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


def sites_at_once(environment: Environment) -> int:
    """As many as fill the cores without oversubscribing them. One fills a GPU, and all of torchrun's ranks."""
    if environment.device != "cpu" or Torchrun.joined():
        return environment.gpus if environment.ranks == 1 else 1
    return max(1, usable_cores() // (environment.threads * environment.ranks))
