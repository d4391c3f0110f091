"""What training asks of a body of samples."""

from typing import Protocol

import numpy as np

from jepaflow.models.batch import Batch


class SampleSource(Protocol):
    @property
    def ids(self) -> np.ndarray: ...

    @property
    def groups(self) -> np.ndarray: ...

    def __len__(self) -> int: ...

    def batch(self, rows: np.ndarray) -> Batch: ...
