"""LeJEPA (Balestriero and LeCun, 2025) on any groups of channels: within each group, and on all of them together.

A window's other view is a nearby window. The loss of each group keeps what it alone knows. The joint loss and the
spectrum's, with sensors dropped and motion mixed in, learn what they agree on.
"""

import zlib
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Generator, Tensor, nn

from jepaflow.configs.schema import Config
from jepaflow.models.augmentations import draw_speeds, kept_sensors, sensor_view
from jepaflow.models.batch import Batch, SampleSource
from jepaflow.models.channel_groups import MOTION
from jepaflow.models.embedder import Embedder
from jepaflow.models.encoders.sensors import OneGroup, Sensors, is_present, spec_of
from jepaflow.models.inputs import InputSpec
from jepaflow.models.objectives.base import Objective, Outcome
from jepaflow.models.objectives.lejepa import build_projector, lejepa_outcome
from jepaflow.models.statistics.distributed import shared
from jepaflow.models.upload import as_index, upload


class SensorLeJepa(Objective):
    input_kind = "signal"

    def __init__(self, config: Config, spec: InputSpec) -> None:
        super().__init__()
        self.config, self.spec = config, spec
        self.backbone = Embedder(spec, Sensors(config.model, spec), config.model.pooling)
        self.projectors = nn.ModuleList(build_projector(group.features, config.model) for group in self.sensors.groups)
        self.joint_projector = build_projector(config.model.width, config.model)
        self.spectrum_projector = build_projector(config.model.width, config.model)

    @property
    def sensors(self) -> Sensors:
        assert isinstance(self.backbone.encoder, Sensors)
        return self.backbone.encoder

    def forward(self, batch: Batch, generator: Generator) -> Outcome:
        model, sensors = self.config.model, self.sensors
        names, device = ("x", "partner" if "partner" in batch.tensors else "x"), batch.x.device
        speed = draw_speeds(len(batch), self.config.views, generator)
        views = torch.stack(
            [sensor_view(batch.tensors[name], speed, self.config.views, self.spec, generator) for name in names]
        )
        # A view has the groups that its window has. Finding them on the CPU spares a wait for the device.
        pair = torch.stack([batch.on_cpu(name) for name in names])
        found = torch.stack([is_present(pair[:, :, places]).all(0) for places in sensors.places.values()], -1)
        present = upload(found, device)
        shares = views.new_zeros(2, *present.shape, model.width)
        features, own_losses = [], []
        for index, (places, group) in enumerate(zip(sensors.places.values(), sensors.groups, strict=True)):
            features.append(views.new_zeros(len(batch), group.features))
            # Only the rows that have the group, so that the zeros of the others stay out of its BatchNorm.
            if len(rows := as_index(found[:, index].nonzero()[:, 0], device)):
                own = views[:, rows][:, :, as_index(places, device)]
                pooled = shared(lambda x, group=group: group(x)[0], own.flatten(0, 1))
                features[-1][rows] = pooled[: len(rows)].detach().float()
                shares[:, rows, index] = sensors.to_joint[index](pooled).unflatten(0, (2, -1)).float()
                projections = self.projectors[index](pooled).unflatten(0, (2, -1))
                own_losses.append(lejepa_outcome(projections, pooled, model, generator).loss * len(rows))
        kept = self._kept_groups(present.expand(2, -1, -1), generator).float()
        joint = sensors.fuse(shares, kept)
        group_of = [index for index, places in enumerate(sensors.places.values()) for _ in places]
        spectrum = shared(sensors.spectrum, (views * kept[..., as_index(group_of, device), None]).flatten(0, 1))
        embedded = torch.cat([*features, joint[0].float(), spectrum[: len(batch)].float()], 1)
        outcome, of_spectrum = (
            lejepa_outcome(projector(each).unflatten(0, (2, -1)), embedded, model, generator)
            for projector, each in ((self.joint_projector, joint.flatten(0, 1)), (self.spectrum_projector, spectrum))
        )
        terms = {"own": sum(own_losses, views.new_zeros(())) / present.sum().clamp(min=1), "spectrum": of_spectrum.loss}
        return replace(outcome, loss=sum(terms.values(), outcome.loss) / 3, terms={**outcome.terms, **terms})

    def _kept_groups(self, present: Tensor, generator: Generator) -> Tensor:
        """Motion is never left alone, or the views could agree only on the cadence."""
        kept = kept_sensors(present, self.config.views, generator)
        others = [index for index, name in enumerate(self.sensors.places) if name not in MOTION]
        return torch.where(kept[..., as_index(others, kept.device)].any(-1, keepdim=True), kept, present)

    def training_batches(self, samples: SampleSource) -> Callable[[np.ndarray], Batch]:
        """Each has a `partner` beside `x`: a window of the same record, up to `views.nearby` seconds away."""
        starts, reach = getattr(samples, "start_seconds", None), self.config.views.nearby
        if starts is None or not reach:
            return samples.batch
        first, last = nearby_rows(starts, samples.groups, reach)

        def batch(rows: np.ndarray) -> Batch:
            draw, own = np.random.default_rng([self.config.seed, zlib.crc32(rows.tobytes())]), samples.batch(rows)
            partners = samples.batch(draw.integers(first[rows], last[rows]))
            return replace(own, tensors={**own.tensors, "partner": partners.x})

        return batch

    def views(self, batch: Batch, generator: Generator) -> Tensor:
        # At their own speed: another heart rate is not the same thing.
        config = self.config.views
        return torch.stack(
            [sensor_view(batch.x, torch.ones(()), config, self.spec, generator) for _ in range(config.count)]
        )

    def embedder(self) -> Embedder:
        return self.backbone

    def embedders(self) -> dict[str, Embedder]:
        groups, pooling = self.sensors.places, self.config.model.pooling
        return {"all": self.backbone} | {
            name: Embedder(spec_of(self.spec, places), OneGroup(self.sensors, index), pooling)
            for index, (name, places) in enumerate(groups.items() if len(groups) > 1 else ())
        }


def nearby_rows(starts: np.ndarray, groups: np.ndarray, seconds: float) -> tuple[np.ndarray, np.ndarray]:
    """For each window, the range of rows within `seconds` of it. A record's windows stand together, in order."""
    steps = np.diff(starts, prepend=starts[:1])
    same_record = (steps > 0) & (groups == np.roll(groups, 1))
    line = np.where(same_record, steps, 2 * seconds).cumsum()
    reach = seconds * (1 + 1e-6)
    return np.searchsorted(line, line - reach), np.searchsorted(line, line + reach)
