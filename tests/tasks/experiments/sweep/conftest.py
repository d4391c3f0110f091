import pytest
import torch

from jepaflow.configs.loading import load_config
from jepaflow.tasks.experiments.sweep.plan import plan_sweep
from jepaflow.tasks.experiments.sweep.points import sweep_points

TINY = {
    "data": {"source": "digits", "image_size": 8, "holdout": 0.3},
    "model": {"width": 16, "depth": 2, "projector": [16, 8], "sigreg_directions": 16},
    "train": {"steps": 12, "batch_size": 16, "device": "cpu", "precision": "float32"},
    "workload": {"evaluations": 2},
    "sharding": {"shards": 2},
}


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def planned(tmp_path, cache):
    threads = torch.get_num_threads()

    def plan(*grid, seeds=1, set=()):
        base = load_config(TINY, set)
        return plan_sweep(base, sweep_points(base, grid, None, None, seeds), seeds, tmp_path, cache)

    yield plan
    torch.set_num_threads(threads)
