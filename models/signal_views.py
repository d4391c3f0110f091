"""Random views of a whole batch of signal windows at once."""

import torch
from torch import Generator, Tensor
from torch.nn import functional

from jepaflow.configs.model import ViewsConfig

# A pulse's reflection from the periphery comes back within about a quarter of a second: well inside one beat.
LONGEST_ECHO_SECONDS = 0.24


def retime(signals: Tensor, speed: Tensor, lead: Tensor) -> Tensor:
    """[B, C, L] played `speed` [B, C] times as fast about its middle, and read `lead` [B, C] samples further on.

    Both may be anything that broadcasts to [B, C]. Past its ends, a window is mirrored.
    """
    count, channels, length = signals.shape
    times = 2 * lead[..., None] / (length - 1) + speed[..., None] * torch.linspace(-1, 1, length)
    grid = functional.pad(times.expand(count, channels, length).reshape(-1, 1, length, 1), (0, 1)).to(signals.device)
    with torch.autocast(signals.device.type, enabled=False):
        rows = signals.reshape(-1, 1, 1, length)
        return functional.grid_sample(rows, grid, padding_mode="reflection", align_corners=True).view(signals.shape)


def draw_speeds(count: int, config: ViewsConfig, generator: Generator) -> Tensor:
    """[count, 1], log-uniform. A window's signals play at one speed, so its heart rate stays something they share."""
    return _between(config.stretch, generator, count, 1).exp()


def signal_view(
    signals: Tensor, speed: Tensor, config: ViewsConfig, rate: float, generator: Generator, *, aligned: bool
) -> Tensor:
    """[B, C, L] → the same. Each signal has its own echo and noise and, unless `aligned`, its own shift."""
    count, channels, length = signals.shape
    view = retime(signals, speed, _between(config.shift * length, generator, count, 1 if aligned else channels))
    if config.echo:
        delay = torch.rand(count, channels, generator=generator) * LONGEST_ECHO_SECONDS * rate
        gain = _between(config.echo, generator, count, channels, 1).to(view.device)
        echoed = torch.addcmul(view, gain, retime(view, torch.ones(()), -delay))
        view = functional.normalize(echoed, dim=-1) * view.norm(dim=-1, keepdim=True)
    if config.noise:
        view = view.add(torch.randn(view.shape, generator=generator).to(view.device), alpha=config.noise)
    return view


def _between(limit: float, generator: Generator, *shape: int) -> Tensor:
    return torch.empty(shape).uniform_(-limit, limit, generator=generator)
