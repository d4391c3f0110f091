"""The things besides config and data that decide a run's weights to the last bit."""

import importlib.metadata
import os
import platform
from pathlib import Path

import torch

from jepaflow.configs.schema import Config
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.torchrun import Torchrun
from jepaflow.models.statistics.distributed import MIN_ROWS
from jepaflow.tasks.run.environment import Environment, usable_cores
from jepaflow.tasks.training.device import choose_device, choose_precision, device_here


def current_environment(config: Config, sites_a_round: int) -> Environment:
    device = sites_device(config)
    ranks, on_ray = _ranks(config, device), config.runner.kind == "ray"
    return Environment(
        device=str(device),
        # On Ray, each node chooses for its own hardware.
        precision=config.train.precision if on_ray else choose_precision(config.train.precision, device),
        gpus=1 if on_ray or str(device) != "cuda" else max(1, torch.cuda.device_count()),
        threads=config.train.threads or _default_threads(ranks * (1 if Torchrun.joined() else sites_a_round)),
        ranks=ranks,
        processor=torch.cuda.get_device_name(device) if device_here(str(device)).type == "cuda" else _cpu_name(),
        torch_build=str(torch.__version__),
        release=importlib.metadata.version("jepaflow"),
    )


def sites_device(config: Config) -> torch.device:
    """On a cluster, the GPUs that count are those that the sites ask for, not this machine's."""
    runner, sites, setting = config.runner, config.federation.sites, config.train.device
    if runner.kind == "local":
        return choose_device(setting)
    if setting != "auto":
        return torch.device(setting)
    asked = runner.gpus or (isinstance(sites, dict) and any(site.gpus for site in sites.values()))
    return torch.device("cuda" if asked else "cpu")


def _ranks(config: Config, device: torch.device) -> int:
    ranks = here = config.train.ranks
    if torchrun := Torchrun.joined():
        if ranks not in (1, torchrun.ranks):
            raise InputError(f"train.ranks: is {ranks}, and torchrun started {torchrun.ranks}. Make them equal.")
        if config.runner.kind != "local" or (config.federation.workers or 1) > 1:
            raise InputError("torchrun: its ranks train one site at a time. Unset runner and federation.workers.")
        ranks, here = torchrun.ranks, torchrun.local_ranks
    if config.train.batch_size < MIN_ROWS * ranks:
        raise InputError(
            f"train.batch_size: {ranks} ranks share each batch, and {config.train.batch_size} samples are too few. "
            f"Set it to {MIN_ROWS * ranks} or more, or lower train.ranks."
        )
    if ranks > 1 and device.type == "mps":
        raise InputError("train.ranks: mps is one device. Set train.ranks to 1, or train.device to cpu.")
    if ranks > 1 and device.type == "cuda" and config.runner.kind == "local":
        gpus = torch.cuda.device_count() - (device.index or 0)
        if here > gpus:
            raise InputError(f"train.ranks: {here} ranks need a GPU each, and there are {gpus}. Lower it.")
    return ranks


def _default_threads(processes: int) -> int:
    share, asked = usable_cores() // processes, os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(share, int(asked)) if asked.isdecimal() else share)


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.split(":", 1)[1].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"
