"""Augmentations: random views of a whole batch of images, or of signal windows, at once."""

import math
from typing import NamedTuple

import torch
from torch import Generator, Tensor
from torch.nn import functional

from jepaflow.configs.model import ViewsConfig
from jepaflow.models.channel_groups import MOTION, channel_groups
from jepaflow.models.inputs import InputSpec
from jepaflow.models.upload import as_index, upload

# A power of exactly 0 takes a slow path on CPUs.
DARKEST = 1e-4


class ImageChanges(NamedTuple):
    """What is drawn for N views: `affine` [N, 2, 3], `exponent` [N, 1, 1, 1] if any, and `gain` [N, C, 1, 1]."""

    affine: Tensor
    exponent: Tensor | None
    gain: Tensor


def image_views(images: Tensor, config: ViewsConfig, generator: Generator, window: int | None = None) -> Tensor:
    """[B, C, H, W] in [0, 1] → [config.count, B, C, H, W]. A `window` cuts H and W down to it, at the same scale."""
    height, width = (min(side, window or side) for side in images.shape[2:])
    shown = width / images.shape[3], height / images.shape[2]
    changes = draw_changes(config.count * len(images), images.shape[1], config, generator, shown)
    views = changed(images.repeat(config.count, 1, 1, 1), changes, height, width)
    if config.noise:
        views = views.add_(upload(torch.randn(views.shape, generator=generator), views.device), alpha=config.noise)
    return views.clamp_(0, 1).unflatten(0, (config.count, len(images)))


def draw_changes(
    count: int, channels: int, config: ViewsConfig, generator: Generator, shown: tuple[float, float] = (1.0, 1.0)
) -> ImageChanges:
    affine = _random_affine(count, torch.tensor(shown), config, generator)
    exponent = _between(config.gamma, generator, count, 1, 1, 1).exp() if config.gamma else None
    gain = 1 + _between(config.brightness, generator, count, 1, 1, 1)
    return ImageChanges(affine, exponent, gain * (1 + _between(config.colour, generator, count, channels, 1, 1)))


def changed(images: Tensor, changes: ImageChanges, height: int, width: int) -> Tensor:
    """[N, C, H, W] → [N, C, height, width], not yet clipped to [0, 1]."""
    device = images.device
    with torch.autocast(device.type, enabled=False):
        grid = _grid(upload(changes.affine, device), height, width)
        views = functional.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
    if changes.exponent is not None:
        views = views.clamp_(min=DARKEST).log_().mul_(upload(changes.exponent, device)).exp_()
    return views.mul_(upload(changes.gain, device))


def _grid(affine: Tensor, height: int, width: int) -> Tensor:
    """torch's `affine_grid`, as one matrix product in place of one for each image: 20 times faster on a CPU."""
    down, across = ((2 * torch.arange(side, device=affine.device) + 1) / side - 1 for side in (height, width))
    down, across = torch.meshgrid(down, across, indexing="ij")
    pixels = torch.stack([across, down, torch.ones_like(down)]).flatten(1)
    return (affine.flatten(0, 1) @ pixels).view(-1, 2, height, width).permute(0, 2, 3, 1)


def _between(limit: float, generator: Generator, *shape: int) -> Tensor:
    return (2 * torch.rand(shape, generator=generator) - 1) * limit


def _random_affine(count: int, shown: Tensor, config: ViewsConfig, generator: Generator) -> Tensor:
    """[count, 2, 3] maps from a view's coordinates to its image's: crop, flip, rotation and shift in one resampling."""
    sides = torch.ones(count, 2)
    if config.crop:
        area = torch.empty(count, 1).uniform_(*config.crop, generator=generator)
        stretch = _between(config.aspect / 2, generator, count, 1).exp()
        sides = (area.sqrt() * torch.cat([stretch, 1 / stretch], 1)).clamp(max=1)
    sides = sides * shown
    centre = _between(1, generator, count, 2) * (1 - sides + 2 * config.shift)
    if config.flip:
        sides[:, 0] *= 2 * torch.randint(2, (count,), generator=generator) - 1
    angle = _between(math.radians(config.rotate), generator, count)
    if config.turns:
        angle += torch.randint(4, (count,), generator=generator) * (math.pi / 2)
    rotation = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1).view(count, 2, 2)
    return torch.cat([sides.abs()[:, :, None] * rotation * sides.sign()[:, None, :], centre[:, :, None]], 2)


# A pulse's reflection from the periphery comes back within about a quarter of a second: well inside one beat.
LONGEST_ECHO_SECONDS = 0.24


def retime(signals: Tensor, speed: Tensor, lead: Tensor) -> Tensor:
    """[B, C, L] played `speed` [B, C] times as fast about its middle, and read `lead` [B, C] samples further on.

    Both may be anything that broadcasts to [B, C]. Past its ends, a window is mirrored.
    """
    count, channels, length = signals.shape
    times = 2 * lead[..., None] / (length - 1) + speed[..., None] * torch.linspace(-1, 1, length)
    grid = upload(
        functional.pad(times.expand(count, channels, length).reshape(-1, 1, length, 1), (0, 1)), signals.device
    )
    with torch.autocast(signals.device.type, enabled=False):
        rows = signals.reshape(-1, 1, 1, length)
        return functional.grid_sample(rows, grid, padding_mode="reflection", align_corners=True).view(signals.shape)


def draw_speeds(count: int, config: ViewsConfig, generator: Generator) -> Tensor:
    """[count, 1], log-uniform. A window's signals play at one speed, so its heart rate stays something they share."""
    return _uniform(config.stretch, generator, count, 1).exp()


def signal_view(
    signals: Tensor, speed: Tensor, config: ViewsConfig, rate: float, generator: Generator, *, aligned: bool
) -> Tensor:
    """[B, C, L] → the same. Each signal has its own echo and noise and, unless `aligned`, its own shift.

    One that is absent, all zeros, stays so.
    """
    count, channels, length = signals.shape
    view = retime(signals, speed, _uniform(config.shift * length, generator, count, 1 if aligned else channels))
    if config.echo:
        delay = torch.rand(count, channels, generator=generator) * LONGEST_ECHO_SECONDS * rate
        gain = upload(_uniform(config.echo, generator, count, channels, 1), view.device)
        echoed = torch.addcmul(view, gain, retime(view, torch.ones(()), -delay))
        view = functional.normalize(echoed, dim=-1) * view.norm(dim=-1, keepdim=True)
    if config.noise:
        view = view.add(upload(torch.randn(view.shape, generator=generator), view.device), alpha=config.noise)
    return view * signals.ne(0).any(-1, keepdim=True)


def sensor_view(signals: Tensor, speed: Tensor, config: ViewsConfig, spec: InputSpec, generator: Generator) -> Tensor:
    """`signal_view` for groups of channels, after mixing in motion and dropping some channels of each group."""
    assert spec.rate
    groups, present = channel_groups(spec.channels), signals.ne(0).any(-1)
    view = _with_motion(signals, groups, config, spec.rate, generator) * present[..., None]
    for places in (as_index(group, signals.device) for group in groups.values()):
        kept = view[:, places] * kept_sensors(present[:, places], config, generator)[..., None]
        power = kept.square().mean(-1).sum(-1) / kept.ne(0).any(-1).sum(-1).clamp(min=1)
        view[:, places] = kept / power.clamp(min=1e-6).sqrt()[:, None, None]
    return signal_view(view, speed, config, spec.rate, generator, aligned=True)


def kept_sensors(present: Tensor, config: ViewsConfig, generator: Generator) -> Tensor:
    """`present` [..., sensors] with each dropped at the chance `sensor_dropout`, unless that would leave none."""
    kept = present & upload(torch.rand(present.shape, generator=generator) >= config.sensor_dropout, present.device)
    return torch.where(kept.any(-1, keepdim=True), kept, present)


def _with_motion(
    signals: Tensor, groups: dict[str, list[int]], config: ViewsConfig, rate: float, generator: Generator
) -> Tensor:
    """Another window's movement is added to the motion sensors, and a delayed mix of its axes to the rest."""
    moving = [place for group in MOTION for place in groups.get(group, ())]
    if not moving or not config.motion:
        return signals
    count, channels, _ = signals.shape
    axes = as_index(moving, signals.device)
    other = signals[as_index(torch.randperm(count, generator=generator), signals.device)][:, axes]
    mix = torch.randn(count, channels, len(moving), generator=generator) / math.sqrt(len(moving))
    delay = torch.rand(count, channels, generator=generator) * LONGEST_ECHO_SECONDS * rate
    with torch.autocast(other.device.type, enabled=False):
        added = retime(upload(mix, other.device) @ other, torch.ones(()), -delay)
    added[:, axes] = other
    gain = _uniform(config.motion, generator, count, 1, 1).clamp(min=0)  # so half of the windows stay as they are
    return torch.addcmul(signals, upload(gain, other.device), added)


def _uniform(limit: float, generator: Generator, *shape: int) -> Tensor:
    return torch.empty(shape).uniform_(-limit, limit, generator=generator)
