"""LeJEPA on a frozen model's cached features. A sample's partner is a view of a near neighbour within its site."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Generator, Tensor
from torch.nn import functional

from jepaflow.configs.schema import Config
from jepaflow.models.augmentations import image_views
from jepaflow.models.batch import Batch, SampleSource
from jepaflow.models.embedder import Embedder
from jepaflow.models.encoders.adapted import Adapted
from jepaflow.models.inputs import InputSpec
from jepaflow.models.objectives.base import Objective, Outcome
from jepaflow.models.objectives.lejepa import sigreg
from jepaflow.models.seeding import seed_for
from jepaflow.models.statistics.distributed import shared
from jepaflow.models.statistics.moments import Moments
from jepaflow.models.upload import upload

CHUNK = 256
# Neighbours are sought within random blocks of this many samples, so that the search is linear in a site's size.
NEIGHBOUR_BLOCK = 20_000
# The network's leading inputs, which tell classes apart best.
GRAPH_DIRECTIONS = 32


@dataclass(frozen=True)
class OtherSites:
    """A Gaussian with the moments of the other sites' inputs, and those sites' `share` of all samples."""

    share: float
    mean: Tensor
    root: Tensor


class Adapt(Objective):
    """SIGReg is meant for all sites' samples together: on a site's own, it would spread the site's few classes over
    the whole space. So the other sites' share of its batch is drawn from their moments."""

    fitted_modules = ("backbone.encoder.adapter",)

    def __init__(self, config: Config, spec: InputSpec) -> None:
        super().__init__()
        self.config = config
        self.backbone = Embedder(spec, Adapted(config, spec), "mean")
        self._others: OtherSites | None = None

    @property
    def encoder(self) -> Adapted:
        assert isinstance(self.backbone.encoder, Adapted)
        return self.backbone.encoder

    def embedders(self) -> dict[str, Embedder]:
        return {"image": self.backbone}

    def views(self, batch: Batch, generator: Generator) -> Tensor:
        """The image itself, and its cached views."""
        return torch.stack([self._view(batch, number) for number in range(self.config.views.count)])

    def forward(self, batch: Batch, generator: Generator) -> Outcome:
        inputs, model = self._pair(batch, generator), self.config.model
        if self.training:
            inputs = inputs + self.config.adapt.noise * upload(
                torch.randn(inputs.shape, generator=generator), inputs.device
            ).to(inputs)
        outputs = self.encoder.network(inputs).float()
        invariance = (outputs - outputs.mean(0)).square().mean()
        gaussianity = sigreg(self._with_other_sites(outputs[0], generator), model.sigreg_directions, generator)
        return Outcome(
            loss=torch.lerp(invariance, gaussianity, model.sigreg_weight),
            terms={"invariance": invariance, "sigreg": gaussianity},
            prediction=outputs[0, :, None],
            target=outputs[1, :, None],
            features=outputs[0],
        )

    def training_batches(self, samples: SampleSource) -> Callable[[np.ndarray], Batch]:
        """Each has a `partner` beside `x`. Both are the network's inputs, or images where blocks train too."""
        inputs = self._of_all(samples, self.encoder.adapter.network_inputs)
        self._others = self._other_sites(Moments.of(inputs[0]))
        graph = neighbours(inputs[0, :, :GRAPH_DIRECTIONS], self.config.adapt.neighbours).numpy()
        graph = np.column_stack([np.arange(len(graph)), graph])  # a walk may stay where it is

        def batch(rows: np.ndarray) -> Batch:
            draw, partners = np.random.default_rng([self.config.seed, zlib.crc32(rows.tobytes())]), rows
            for choices in draw.integers(graph.shape[1], size=(self.config.adapt.hops, len(rows))):
                partners = graph[partners, choices]
            if self.encoder.changes:
                pair = samples.batch(rows).x, samples.batch(partners).x
            else:
                pair = inputs[0, rows], inputs[draw.integers(1, len(inputs), len(rows)), partners]
            ids, groups = torch.from_numpy(samples.ids[rows]), torch.from_numpy(samples.groups[rows])
            return Batch({"x": pair[0], "partner": pair[1]}, ids, groups)

        return batch

    @torch.no_grad()
    def closed_form_sums(self, samples: SampleSource) -> tuple[Moments, Moments]:
        """A site's part in the adapter's next pass: the moments of its features, and of its pairs' differences.

        The first pass pairs an image with its own views, and the second with its neighbours'.
        """
        adapter = self.encoder.adapter
        if adapter.passes == 0:
            total = differences = Moments.empty(len(adapter.mean))
            viewed = self._viewed(samples.ids)
            for rows in _chunks(len(samples), 4 * CHUNK):
                clean, *views = (self._cached(samples, rows, number, viewed) for number in self._numbers)
                total += Moments.of(clean)
                if viewed[rows].any():
                    differences += Moments.of(torch.cat([(clean - view)[viewed[rows]] for view in views]))
            return total, differences
        if adapter.passes == 2:
            return Moments.of(self._of_all(samples, adapter.network_inputs)[0]), Moments.empty(adapter.inputs)
        clean, *views = self._of_all(samples, lambda features: adapter(features, adapter.leading))
        near = neighbours(clean[:, : adapter.inputs], 2 * self.config.adapt.neighbours)
        pairs = (Moments.of(clean - view[partners]) for view in views for partners in near.T)
        return Moments.of(clean), sum(pairs, Moments.empty(adapter.leading))

    def uncached_passes(self, ids: np.ndarray) -> int:
        """For the samples of one site."""
        wanted = (ids[self._viewed(ids)] if number else ids for number in self._numbers)
        return sum(self.encoder.frozen.uncached(own.tolist(), self._view_name(n)) for n, own in enumerate(wanted))

    def cached_embeddings(self, batch: Batch, view: int) -> Tensor:
        return self.encoder.embedding_of(self._features(batch.ids.tolist(), view, batch.take))

    def _viewed(self, ids: np.ndarray) -> np.ndarray:
        """Which samples get views. The choice goes by their ids, so that new files change little of it."""
        viewed = np.zeros(len(ids), bool)
        viewed[np.lexsort((ids, ids & 0xFFFFFFFF))[: self.config.adapt.viewed]] = True
        return viewed

    @property
    def _numbers(self) -> range:
        return range(self.config.views.count)

    def _view(self, batch: Batch, number: int) -> Tensor:
        """View 0 is the image. Any other follows from the sample's id alone, so every run finds it in the cache."""
        if number == 0:
            return batch.x
        one = self.config.views.model_copy(update={"count": 1})
        seeds = (seed_for(0, "cached view", sample, number) for sample in batch.ids.tolist())
        pairs = zip(batch.x.split(1), seeds, strict=True)
        return torch.cat([image_views(image, one, Generator().manual_seed(seed))[0] for image, seed in pairs])

    def _view_name(self, number: int) -> str:
        return f"{number} {self.config.views.model_dump_json(exclude={'count'})}" if number else "0"

    def _features(self, ids: list[int], number: int, read: Callable[[list[int]], Batch]) -> Tensor:
        device = self.encoder.adapter.mean.device

        def inputs(places: list[int]) -> Tensor:
            return self.backbone.normalise(self._view(read(places).to(device), number))

        return upload(self.encoder.frozen.of_samples(ids, self._view_name(number), inputs), device)

    def _cached(self, samples: SampleSource, rows: np.ndarray, number: int, viewed: np.ndarray) -> Tensor:
        """An image that is not `viewed` stands for its own views."""

        def read(some: np.ndarray, view: int) -> Tensor:
            return self._features(samples.ids[some].tolist(), view, lambda places: samples.batch(some[places]))

        features = torch.cat([read(part, 0) for part in _split(rows)])
        for places in _split(np.flatnonzero(viewed[rows])) if number else ():
            features[places] = read(rows[places], number)
        return features

    @torch.no_grad()
    def _of_all(self, samples: SampleSource, reduce: Callable[[Tensor], Tensor]) -> Tensor:
        """[views, N, …] on the CPU."""
        chunks, viewed = _chunks(len(samples), CHUNK), self._viewed(samples.ids)
        views = ([reduce(self._cached(samples, rows, n, viewed)).cpu() for rows in chunks] for n in self._numbers)
        return torch.stack([torch.cat(view) for view in views])

    def _pair(self, batch: Batch, generator: Generator) -> Tensor:
        """[2, B, inputs]. A batch of plain images, as in evaluation, pairs each with its own view."""
        encoder = self.encoder
        if encoder.changes:
            one = self.config.views.model_copy(update={"count": 1})
            images = image_views(torch.cat([batch.x, batch.tensors.get("partner", batch.x)]), one, generator)[0]
            features = shared(lambda rows: encoder.tuned_features(self.backbone.normalise(rows)), images)
            return encoder.adapter.network_inputs(features).unflatten(0, (2, -1))
        if "partner" in batch.tensors:
            return torch.stack([batch.x, batch.tensors["partner"]])
        pair = (self._features(batch.ids.tolist(), number, batch.take) for number in (0, 1))
        return torch.stack([encoder.adapter.network_inputs(features) for features in pair])

    def _other_sites(self, own: Moments) -> OtherSites | None:
        everyone = self.encoder.adapter.input_moments
        if everyone.count <= own.count:
            return None
        others = everyone - own
        # After a warm start the moments are of older data, and their difference need not be a covariance.
        variances, axes = torch.linalg.eigh(others.covariance())
        root = axes * (variances.clamp(min=0) + self.config.adapt.noise**2).sqrt()
        return OtherSites(others.count / everyone.count, others.mean.float(), root.float())

    def _with_other_sites(self, outputs: Tensor, generator: Generator) -> Tensor:
        if not (others := self._others):
            return outputs
        count = min(round(others.share * len(outputs)), len(outputs) - 1)
        drawn = others.mean + torch.randn(count, len(others.mean), generator=generator) @ others.root.T
        return torch.cat([outputs[count:], self.encoder.network(upload(drawn, outputs.device)).float()])


def neighbours(features: Tensor, count: int) -> Tensor:
    """[N, count] rows of the nearest others by cosine; fewer where there are not so many. Rows are in random order."""
    unit, found = functional.normalize(features), []
    count = min(count, len(unit) - 1)
    for block in torch.arange(len(unit)).tensor_split(-(-len(unit) // NEIGHBOUR_BLOCK)):
        known = unit[block]
        for rows in block.split(4 * CHUNK):
            cosines = unit[rows] @ known.T
            cosines[torch.arange(len(rows)), rows - block[0]] = -2
            found.append(block[cosines.topk(count).indices])
    return torch.cat(found)


def _chunks(count: int, size: int) -> list[np.ndarray]:
    return [np.arange(start, min(start + size, count)) for start in range(0, count, size)]


def _split(rows: np.ndarray) -> list[np.ndarray]:
    return [rows[part] for part in _chunks(len(rows), CHUNK)]
