"""Signal channels come in groups, such as an accelerometer's axes. A channel is called `group` or `group/name`."""

from collections.abc import Sequence

from jepaflow.models.inputs import InputSpec

SEPARATOR = "/"
ECG_AND_PPG = ("ecg", "ppg")
# The groups that measure movement.
MOTION = ("acc", "gyro")


def channel_groups(channels: Sequence[str]) -> dict[str, list[int]]:
    """Each group's places among the channels."""
    groups: dict[str, list[int]] = {}
    for place, channel in enumerate(channels):
        groups.setdefault(channel.partition(SEPARATOR)[0], []).append(place)
    return groups


def with_channels(spec: InputSpec, channels: tuple[str, ...]) -> InputSpec:
    """Every window is standardised on its own, so no mean or spread is left to remove."""
    return spec.model_copy(update={"channels": channels, "mean": (0.0,) * len(channels), "std": (1.0,) * len(channels)})


def all_channels(each: Sequence[Sequence[str]]) -> tuple[str, ...]:
    """For sites that hold different channels: every group, as the site with the most of its channels has it."""
    widest: dict[str, list[str]] = {}
    for channels in sorted(each, key=lambda channels: (-len(channels), channels)):
        for group, places in channel_groups(channels).items():
            if len(places) > len(widest.get(group, ())):
                widest[group] = [channels[place] for place in places]
    return tuple(channel for channels in widest.values() for channel in channels)
