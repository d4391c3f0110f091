"""A few held-out samples, and the training samples that the encoder finds most like them."""

from dataclasses import dataclass

import numpy as np

from jepaflow.tasks.data.prepared import PreparedData
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.data.thumbnails import sample_pictures
from jepaflow.tasks.evaluation.candidate import Candidate
from jepaflow.tasks.evaluation.pool import Pool

QUERIES = 6
NEIGHBOURS = 7
GALLERY = 2000


@dataclass(frozen=True)
class Picture:
    name: str
    png: bytes


def nearest_neighbours(candidate: Candidate, data: PreparedData) -> list[list[Picture]]:
    """A row for each held-out sample: itself, then its neighbours. Empty if the embeddings are not finite."""
    queries = Pool.of([Samples(site.holdout) for site in data.sites], QUERIES)
    gallery = Pool.of([Samples(site.train) for site in data.sites], GALLERY)
    if not len(queries):
        return []
    embedder = candidate.load().embedder()
    asked, known = queries.embed(embedder), gallery.embed(embedder)
    if not (np.isfinite(asked).all() and np.isfinite(known).all()):
        return []
    asked, known = asked - known.mean(0), known - known.mean(0)
    closest = np.argsort(-asked @ known.T / (np.linalg.norm(known, axis=1) + 1e-12))[:, :NEIGHBOURS]

    def pictures(pool: Pool) -> list[Picture]:
        x = pool.batch(np.arange(len(pool))).x.numpy()
        return list(map(Picture, pool.names(), sample_pictures(x, data.spec)))

    return [[query, *pictures(gallery.take(row))] for query, row in zip(pictures(queries), closest, strict=True)]
