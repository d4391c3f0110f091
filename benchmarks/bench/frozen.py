"""Passes a second through the frozen model of `adapt`, from files to sums, beside a bare transformers loop."""

import shutil
import tempfile
import time

import torch
from commands import empty_workspace
from transformers import AutoModel

from bench.whole_runs import EUROSAT
from jepaflow.configs.loading import load_config
from jepaflow.configs.support.workspace import Workspace
from jepaflow.models.objectives.registry import build_objective
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.registry.initial_weights import resolve_init
from jepaflow.tasks.training.device import keep_freed_memory

FILES, BARE_PASSES, BARE_BATCHES = 800, 256, (8, 32)


@torch.inference_mode()
def bare_loop(name: str, shape: tuple[int, ...], batch: int) -> float:
    """On tensors that are already in memory."""
    network, x = AutoModel.from_pretrained(name).eval(), torch.rand(BARE_PASSES, *shape)
    network(x[:batch])
    began = time.perf_counter()
    for part in x.split(batch):
        network(part)
    return BARE_PASSES / (time.perf_counter() - began)


def frozen() -> dict:
    keep_freed_memory()  # as in a site's worker; the bare loop gains by it too
    with empty_workspace(), tempfile.TemporaryDirectory() as folder:
        files = sorted(EUROSAT.glob("*/*"))
        for path in files[:: len(files) // FILES]:
            shutil.copy(path, folder)
        given = load_config("adapt", {"data.source": folder, "data.labels": "none"})
        init, began = resolve_init(given), time.perf_counter()
        data = prepare_data(init.config, Workspace.current().cache, spec=init.spec)
        objective, samples = build_objective(init.config, data.spec), Samples(data.sites[0].train)
        passes = objective.uncached_passes(samples.ids)
        objective.closed_form_sums(samples)
        ours = passes / (time.perf_counter() - began)
    bare = max(bare_loop(given.model.init.removeprefix("hf:"), data.spec.shape, batch) for batch in BARE_BATCHES)
    return {"ours": ours, "bare": bare, "side": data.spec.size[0]}
