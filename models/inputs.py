"""What a model is fed, described without torch."""

from jepaflow.configs.section import Value


class InputSpec(Value):
    """One sample is float32 [channels, *size]: an image in [0, 1], or a window of signals."""

    kind: str
    channels: tuple[str, ...]
    size: tuple[int, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    bounds: tuple[float, float] | None = None
    rate: float | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.channels), *self.size)
