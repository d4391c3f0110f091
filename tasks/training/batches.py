"""Which samples a step trains on."""

import functools

import numpy as np

from jepaflow.models.seeding import seed_for


class SampleOrder:
    """Shuffled epochs that run on across rounds. Any step's rows follow from the seed, so there is no state to keep."""

    def __init__(self, samples: int, batch_size: int, seed: int) -> None:
        self.samples, self.seed = samples, seed
        # Batch statistics need two rows, even at a site that has one sample.
        self.batch_size = max(2, min(batch_size, samples))
        self._shuffled = functools.lru_cache(maxsize=2)(self._shuffle)

    def rows(self, step: int) -> np.ndarray:
        epochs, places = np.divmod(np.arange(step * self.batch_size, (step + 1) * self.batch_size), self.samples)
        return np.concatenate([self._shuffled(int(epoch))[places[epochs == epoch]] for epoch in np.unique(epochs)])

    def _shuffle(self, epoch: int) -> np.ndarray:
        return np.random.default_rng(seed_for(self.seed, epoch)).permutation(self.samples)
