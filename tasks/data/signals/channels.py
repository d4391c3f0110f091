"""Groups of channels: their usual names, the groups that some records suggest, and finding a model's in a record."""

import re
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from jepaflow.configs.signals import MAX_GROUPS, MAX_SIGNAL_CHANNELS, SignalsConfig
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.text import listed
from jepaflow.models.channel_groups import ECG_AND_PPG, SEPARATOR, channel_groups
from jepaflow.tasks.data.files.dialect import heading_key
from jepaflow.tasks.data.labels.targets import in_natural_order
from jepaflow.tasks.data.signals.recording import Recording


@dataclass(frozen=True)
class Kind:
    """`names` are patterns, by preference. A channel slower than `min_rate` is a monitor's numeric, not a waveform."""

    names: tuple[str, ...] = ()
    band: tuple[float, float] | None = None
    min_rate: float = 20


ELECTRODE = r"(fp|af|fc|ft|cp|tp|po|[fctpo])(z|\d\d?)"
KINDS = {
    # Lead II comes first: monitors show it, and its R peaks are the tallest. The bands of these two are in the config.
    "ecg": Kind(
        (
            r"((ecg|ekg) ?)?(lead ?|ml ?|d ?)?ii",
            r"ecg|ekg",
            r"((ecg|ekg) ?)?(lead ?|ml ?)?(i|iii)",
            r"((ecg|ekg) ?)?(lead ?)?(v[1-6]?|av[flr]|mcl ?\d?)",
            r"(.* )?(ecg|ekg).*",
        )
    ),
    "ppg": Kind((r"pleth|ppg", r"(.* )?(pleth|ppg|bvp|photopleth).*")),
    "abp": Kind((r"abp|art|bp", r"(.* )?(abp|art|arterial)( ?\d| .*)?"), (0.5, 16)),
    "acc": Kind((r"(.* )?(acc|accel|acceleration|accelerometer)( ?[xyz\d]| .*)?|a[xyz]",), (0.5, 12), 10),
    "gyro": Kind((r"(.* )?(gyr|gyro|gyroscope)( ?[xyz\d]| .*)?|g[xyz]",), (0.5, 12), 10),
    "eeg": Kind((r"(.* )?eeg.*", rf"{ELECTRODE}( ({ELECTRODE}|[am][12]|ref|le))?"), (0.5, 40)),
    "eog": Kind((r"(.* )?[hv]?eog.*",), (0.3, 35)),
    "emg": Kind((r"(.* )?emg.*",)),
    "resp": Kind((r"(.* )?(resp|respiration|respiratory)( ?\d| .*)?",), (0.1, 2), 4),
}
OTHER = Kind(min_rate=4)
# What a device writes beside a signal, often under the signal's name.
NOT_A_SIGNAL = re.compile(
    r"status|timestamp|quality|counter|lead ?off|battery|annotation|"
    r"\b(hr|rate|bpm|sqi|time|count|index|idx|seq|flags?|valid|marker|event|trigger|label|peaks?|id)\d*\b"
)
MIN_SHARE_OF_RECORDS = 0.1  # a rarer group would have an encoder of its own, and little to train it on


def kind_of(group: str) -> Kind:
    return KINDS.get(group, OTHER)


def named_channel(wanted: Sequence[str], channels: Sequence[str]) -> int | None:
    """The place of the first of `wanted` that is there. Case, punctuation and a unit in brackets do not matter."""
    return next(iter(_matching([re.escape(heading_key(name)) for name in wanted], channels)), None)


def usual_channels(group: str, channels: Sequence[str]) -> list[int]:
    """The places of a group's channels, by preference. A group of no known kind is named as they are, less a number."""
    if group in KINDS:
        places = _matching(KINDS[group].names, channels)
    else:
        places = [place for place, name in enumerate(channels) if _stem(name) == group]
    return [place for place in places if channels[place] and not NOT_A_SIGNAL.search(_bare(channels[place]))]


def locate(wanted: Sequence[str], recording: Recording, config: SignalsConfig) -> list[int | None]:
    """For each of a model's channels, its place in the recording."""
    places: list[int | None] = [None] * len(wanted)
    for group, members in channel_groups(wanted).items():
        found: Sequence[int | None]
        if named := config.groups.get(group):
            found = [named_channel(names, recording.channels) for names in named]
            labels = _labels([names[0] for names in named])
        else:
            found = usual = [place for place in usual_channels(group, recording.signals) if place not in places]
            labels = _labels([recording.channels[place] for place in usual])
        slots = [wanted[member].partition(SEPARATOR)[2] for member in members]
        others = iter([place for place, label in zip(found, labels, strict=True) if label not in slots])
        for member, slot in zip(members, slots, strict=True):
            places[member] = found[labels.index(slot)] if slot in labels else next(others, None)
    return places


def model_channels(config: SignalsConfig, records: Sequence[Sequence[tuple[str, float | None]]]) -> tuple[str, ...]:
    """The channels that the config names, or that suit these records' (name, rate) pairs."""
    groups = {group: _labels([names[0] for names in named]) for group, named in config.groups.items()}
    if config.channels is None:
        groups = {group: [""] for group in ECG_AND_PPG}
    elif config.channels == "auto":
        groups = _guessed(Counter(tuple(map(tuple, record)) for record in records)) | groups
    if groups.keys() == set(ECG_AND_PPG):
        groups = {group: groups[group] for group in ECG_AND_PPG}
    if len(groups) > MAX_GROUPS or sum(map(len, groups.values())) > MAX_SIGNAL_CHANNELS:
        raise InputError(
            f"data.signals.channels: {listed(groups)} are past the limit of {MAX_GROUPS} groups and "
            f"{MAX_SIGNAL_CHANNELS} channels. Name the groups to use, as in {{eeg: [C3, C4]}}."
        )
    return tuple(
        group if len(labels) == 1 and (group in KINDS or labels == [group]) else f"{group}{SEPARATOR}{label}"
        for group, labels in groups.items()
        for label in labels
    )


def _guessed(records: Counter[tuple]) -> dict[str, list[str]]:
    """Known kinds if there are any. A group gets as many channels as its median record has, by the commonest names."""
    found = [(_grouped(record, list(KINDS)), count) for record, count in records.items()]
    if not any(groups for groups, _ in found):
        stems = in_natural_order(_stem(name) for record in records for name, _ in record)
        found = [(_grouped(record, stems), count) for record, count in records.items()]
    found = [(groups, count) for groups, count in found if groups]
    having = Counter(group for groups, count in found for group in list(groups) * count)
    kept = {group for group in having if having[group] >= MIN_SHARE_OF_RECORDS * sum(count for _, count in found)}
    kept |= {group for groups, _ in found if kept.isdisjoint(groups) for group in groups}
    guess = {}
    for group in (group for group in dict.fromkeys([*KINDS, *in_natural_order(kept)]) if group in kept):
        each = [groups[group] for groups, count in found if group in groups for _ in range(count)]
        counts = Counter(label for labels in each for label in labels)
        ranked = sorted(in_natural_order(counts), key=lambda label: -counts[label])
        chosen = in_natural_order(ranked[: statistics.median_high(map(len, each))])
        preferred = [chosen[place] for place in usual_channels(group, chosen)]
        guess[group] = list(dict.fromkeys([*preferred, *chosen]))
    return guess


def _grouped(record: Sequence[tuple[str, float | None]], groups: Sequence[str]) -> dict[str, list[str]]:
    left, found = [name for name, _ in record], {}
    for group in groups:
        slowest = kind_of(group).min_rate
        if places := [place for place in usual_channels(group, left) if (record[place][1] or slowest) >= slowest]:
            found[group] = _labels([left[place] for place in places])
            left = ["" if place in places else name for place, name in enumerate(left)]
    return found


def _matching(patterns: Sequence[str], channels: Sequence[str]) -> list[int]:
    spellings = [heading_key(name) for name in channels], [_bare(name) for name in channels]
    matches = (
        place
        for pattern in patterns
        for keys in spellings
        for place, key in enumerate(keys)
        if re.fullmatch(pattern, key)
    )
    return list(dict.fromkeys(matches))


def _bare(name: str) -> str:
    return heading_key(re.sub(r"[\[(].*[\])]", "", name))


def _stem(name: str) -> str:
    """`strain_x` and `Strain 2` are both of the group `strain`, and a bare `x` of `channel`."""
    words = re.findall(r"[a-z0-9]+", re.sub(r"(\b[xyz]|\d+)$", "", _bare(name)))
    stem = "_".join(words)[:32]
    return stem if stem[:1].isalpha() and stem not in (*KINDS, "all") else "channel"


def _labels(names: Sequence[str]) -> list[str]:
    """What channels are called within their group: `MLII` and `Lead II` are both `ii`. No two are alike."""
    seen: Counter[str] = Counter()
    labels = []
    for name in names:
        label = re.sub(r"^((ecg|ekg|eeg) )?(lead ?|ml ?)?(?=\w)", "", _bare(name)).replace(" ", "_")
        seen[label] += 1
        labels.append(label if seen[label] == 1 else f"{label}_{seen[label]}")
    return labels
