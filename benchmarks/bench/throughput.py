"""Images a second on the peer's model, views and optimizer: lightly's loop, jepaflow's rounds, and the CPU's limit."""

import contextlib
import os
import time

import numpy as np
import torch
from commands import FOUR_LAYERS, empty_workspace, measure, settings
from torch.utils.flop_counter import FlopCounterMode

from bench.peer_venv import run_peer
from jepaflow.configs.support.workspace import Workspace
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.run.description import Run, load_run
from jepaflow.tasks.run.journal import read_journal

CORES = len(os.sched_getaffinity(0))
BATCH, STEPS_A_ROUND, ROUNDS = 64, 150, 3
GEMM_SIDE = 2048


def gemm_peak() -> float:
    """Float32 operations a second, in the fastest of ten large matrix products."""
    matrix, seconds = torch.randn(GEMM_SIDE, GEMM_SIDE), []
    for _ in range(10):
        began = time.perf_counter()
        matrix @ matrix
        seconds.append(time.perf_counter() - began)
    return 2 * GEMM_SIDE**3 / min(seconds)


def operations_an_image(run: Run) -> float:
    batch = Samples(run.data.sites[0].train).batch(np.arange(BATCH))
    with FlopCounterMode(display=False) as counter:
        run.untrained().train().backward(batch, torch.Generator(), contextlib.nullcontext)
    return counter.get_total_flops() / BATCH


def ours(sites: int) -> tuple[float, Run]:
    """Over whole rounds, recording, shards and screening included; but for the first, in which the workers start."""
    shape = f"federation.sites={sites}", f"federation.rounds={ROUNDS}", f"train.steps={sites * ROUNDS * STEPS_A_ROUND}"
    measure(
        [
            "run",
            FOUR_LAYERS,
            *settings("train.precision=float32", *shape, "federation.partition=iid", "data.labels=none"),
        ]
    )
    folder = Workspace.current().find_run("last")
    _, first, *_, last = read_journal(folder)
    return (last.samples_seen - first.samples_seen) / (last.time - first.time), load_run(folder)


def throughput() -> dict:
    choices = {(CORES, 0), (CORES, 1), (max(1, CORES - 1), 1), (max(1, CORES // 2), max(2, CORES // 2))}
    lightly = {f"{threads}+{loaders}": run_peer("central.py", threads, loaders) for threads, loaders in sorted(choices)}
    with empty_workspace():
        (one_site, _), (a_site_a_core, run) = ours(1), ours(CORES)
        operations = operations_an_image(run)
    return {
        "lightly": {name: measured.summary["images"] for name, measured in lightly.items()},
        "one_site": one_site,
        "a_site_a_core": a_site_a_core,
        "operations_an_image": operations,
        "gemm_peak": gemm_peak(),
    }
