from pathlib import Path

import pytest
import torch

from jepaflow.tasks.sharding.store import Store


@pytest.fixture
def store(tmp_path):
    return Store(str(tmp_path / "store"))


@pytest.fixture
def weights():
    generator = torch.Generator().manual_seed(0)
    shapes = {"a.weight": (40, 30), "a.bias": (40,), "b.weight": (7, 5, 3, 3), "c.weight": (3, 200), "gain": ()}
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


@pytest.fixture(scope="session")
def bits():
    """Dtypes, shapes and bytes by name, by another route than the store's."""

    def of(tensors):
        fresh = {name: torch.empty(t.shape, dtype=t.dtype).copy_(t.detach()) for name, t in tensors.items()}
        return {name: (t.dtype, t.shape, bytes(t.untyped_storage().tolist())) for name, t in fresh.items()}

    return of


@pytest.fixture(scope="session")
def flip():
    def one_bit(path, position=-1):
        content = bytearray(Path(path).read_bytes())
        content[position] ^= 1
        Path(path).write_bytes(content)

    return one_bit
