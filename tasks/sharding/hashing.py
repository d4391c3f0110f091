"""The name of a set of weights."""

from collections.abc import Mapping

from torch import Tensor

from jepaflow.tasks.sharding.raw import as_raw
from jepaflow.tasks.sharding.specs import hash_weights


def weights_hash(tensors: Mapping[str, Tensor]) -> str:
    """SHA-256 over sorted names, dtypes, shapes and bytes: the same in any file, shard layout or memory format."""
    return hash_weights(*as_raw(tensors))
