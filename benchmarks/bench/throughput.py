"""Images a second on the peer's model, views and optimizer: lightly's loop, jepaflow's rounds, and the CPU's limit."""

import contextlib
import os
import timeit

import numpy as np
import torch
from commands import FOUR_LAYERS, empty_workspace, measure, settings
from torch.utils.flop_counter import FlopCounterMode

from bench.peer_venv import run_peer
from jepaflow.configs.support.workspace import Workspace
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.run.description import Run, load_run
from jepaflow.tasks.run.journal import read_journal
from jepaflow.tasks.training.device import choose_precision

CORES = len(os.sched_getaffinity(0))
BATCH, STEPS_A_ROUND, ROUNDS = 64, 150, 6
GEMM_SIDE = 2048


def gemm_peak() -> float:
    """Float32 operations a second, in the fastest of ten large matrix products by each of torch's two libraries."""
    matrix = torch.randn(GEMM_SIDE, GEMM_SIDE)
    products = (
        lambda: matrix @ matrix,
        lambda: torch.ops.mkldnn._linear_pointwise(matrix, matrix, None, "none", [], ""),
    )
    return 2 * GEMM_SIDE**3 / min(min(timeit.repeat(product, number=1, repeat=10)) for product in products)


def operations_an_image(run: Run) -> float:
    batch = Samples(run.data.sites[0].train).batch(np.arange(BATCH))
    with FlopCounterMode(display=False) as counter:
        run.untrained().train().backward(batch, torch.Generator(), contextlib.nullcontext)
    return counter.get_total_flops() / BATCH


def ours(sites: int, precision: str) -> float:
    """Over whole rounds, recording, shards and screening included; but for the first, in which the workers start."""
    shape = f"federation.sites={sites}", f"federation.rounds={ROUNDS}", f"train.steps={sites * ROUNDS * STEPS_A_ROUND}"
    changes = settings(f"train.precision={precision}", *shape, "federation.partition=iid", "data.labels=none")
    measure(["run", FOUR_LAYERS, *changes])
    _, first, *_, last = read_journal(Workspace.current().find_run("last"))
    return (last.samples_seen - first.samples_seen) / (last.time - first.time)


def lightly(precision: str) -> float:
    """With its best numbers of threads and loader workers."""
    choices = {(CORES, 0), (CORES, 1), (max(1, CORES - 1), 1), (max(1, CORES // 2), max(2, CORES // 2))}
    return max(run_peer("central.py", *choice, precision).summary["images"] for choice in sorted(choices))


def throughput() -> dict:
    precisions = dict.fromkeys(("float32", choose_precision("auto", torch.device("cpu"))))
    with empty_workspace():
        rates = {
            each: {"lightly": lightly(each), "one_site": ours(1, each), "a_site_a_core": ours(CORES, each)}
            for each in precisions
        }
        operations = operations_an_image(load_run(Workspace.current().find_run("last")))
    return {"rates": rates, "operations_an_image": operations, "gemm_peak": gemm_peak()}
