"""What a run started from, where that was not scratch."""

from collections.abc import Mapping

import numpy as np
from safetensors.torch import load_file, save_file
from torch import Tensor

from jepaflow.configs.section import Value
from jepaflow.configs.workspace import RunFolder

WEIGHTS = "start.safetensors"
SEEN = "seen.npy"


class StartingPoint(Value):
    """`model.init`, resolved once and copied into the run's folder, so that nothing later needs the source.

    `source` names a version, never an alias.
    """

    source: str

    def save(self, folder: RunFolder, weights: Mapping[str, Tensor], seen: np.ndarray | None) -> None:
        folder.path.mkdir(parents=True, exist_ok=True)
        save_file(dict(weights), folder.path / WEIGHTS)
        if seen is not None:
            np.save(folder.path / SEEN, seen)

    def weights(self, folder: RunFolder) -> dict[str, Tensor]:
        return load_file(folder.path / WEIGHTS)

    def seen(self, folder: RunFolder) -> np.ndarray | None:
        """The keys of the samples that these weights were trained on; None if only their hold-out rule tells."""
        return np.load(folder.path / SEEN) if (folder.path / SEEN).exists() else None
