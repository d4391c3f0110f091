"""A network that never trains. Its weights are in no objective's state, and its outputs are cached."""

import functools
import threading
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from jepaflow.configs.support.retries import busy
from jepaflow.configs.support.workspace import Workspace
from jepaflow.models.frozen.cache import FeatureCache, key_of, open_cache
from jepaflow.models.frozen.store import frozen_description
from jepaflow.models.inference import inference
from jepaflow.models.inputs import InputSpec

# Values in a pass, about 16 images of 112 pixels: a CPU is fastest while the activations stay in its cache.
PASS_VALUES = {"cpu": 600_000}
GPU_PASS_VALUES = 20_000_000
TIMED_BATCH, TIMED_SECONDS = 32, 0.5
# A pass with changed weights swaps them into the shared network while it lasts.
RUNNING = threading.RLock()


class FrozenModel(nn.Module):
    """[B, *spec.shape] → [B, width]. The network is loaded only for an input that is not in the cache.

    A subclass says how to `load` it and how to `run` it, and names in `settings` all else that its outputs depend on.
    """

    network: nn.Module | None

    def __init__(self, digest: str, spec: InputSpec, width: int, settings: object = None) -> None:
        super().__init__()
        self.digest, self.spec, self.width, self._settings = digest, spec, width, settings
        self.description = frozen_description(digest)
        self.register_module("network", None)

    def load(self) -> nn.Module:
        raise NotImplementedError

    def run(self, network: nn.Module, x: Tensor) -> Tensor:
        raise NotImplementedError

    def shared_network(self, device: torch.device) -> nn.Module:
        """One copy for the process, which nothing may change."""
        with busy():
            slot = _slot(self.digest, self.spec, device)
            if not slot:
                with torch.random.fork_rng(devices=[]):  # or loading it would move the dropout's generator
                    slot.append(self.load().eval().requires_grad_(False).to(device))
            return slot[0]

    def forward(self, x: Tensor) -> Tensor:
        if self.network is not None:
            return self.run(self.network, x)
        return self._cache.read(self._rows_of(x)).to(x.device)

    def of_samples(self, ids: Sequence[int], view: str, inputs: Callable[[list[int]], Tensor]) -> Tensor:
        """The outputs for one view of some samples, on the CPU. `inputs` is asked only for places not in the cache."""
        keys = [key_of(f"{sample} {view}".encode()) for sample in ids]
        return self._cache.read(self._cache.rows(keys, lambda places: self._rows_of(inputs(places))))

    def uncached(self, ids: Sequence[int], view: str) -> int:
        return len(self._cache.missing([key_of(f"{sample} {view}".encode()) for sample in ids]))

    def compute(self, x: Tensor) -> Tensor:
        network, size = self.shared_network(x.device), PASS_VALUES.get(x.device.type, GPU_PASS_VALUES) // x[0].numel()
        with busy(), RUNNING, inference(), torch.autocast(x.device.type, enabled=False):
            return torch.cat([self.run(network, part) for part in x.float().split(max(1, size))])

    def samples_a_second(self, device: torch.device) -> float:
        return samples_a_second(self.compute, self.spec, device)

    def _rows_of(self, x: Tensor) -> np.ndarray:
        """By the input's own bytes, so that evaluation finds what training left, and the other way round."""
        keys = [key_of(sample.data) for sample in x.detach().cpu().float().contiguous().numpy()]
        return self._cache.rows(keys, lambda places: self._cache.add(self.compute(x[places])))

    @property
    def _cache(self) -> FeatureCache:
        name = key_of(f"{self.spec.model_dump_json()} {self._settings}".encode()).hex()
        return open_cache(Workspace.current().features / self.digest / name, self.width)


@functools.lru_cache(maxsize=2)
def _slot(digest: str, spec: InputSpec, device: torch.device) -> list[nn.Module]:
    return []


@inference()
def samples_a_second(network: Callable[[Tensor], Tensor], spec: InputSpec, device: torch.device) -> float:
    """On noise, after a first batch that loads whatever has to be loaded."""
    x, count = torch.rand(TIMED_BATCH, *spec.shape, generator=torch.Generator().manual_seed(0)).to(device), 0
    network(x[:2]).cpu()
    began = time.perf_counter()
    while not count or time.perf_counter() - began < TIMED_SECONDS:
        count += len(network(x).cpu())
    return count / (time.perf_counter() - began)
