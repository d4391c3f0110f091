"""What data preparation hands to the other stages: references into the cache, never samples."""

import operator
from typing import Literal

from pydantic import Field

from jepaflow.configs.section import Value
from jepaflow.models.inputs import InputSpec


class Selection(Value):
    """Some samples of the cache, with their labels. `samples.Samples(selection)` opens them."""

    path: str
    count: int
    groups: int


class Target(Value):
    """A label. Values are float64, NaN where missing; a class is its place in `classes`."""

    name: str
    kind: Literal["classification", "regression"]
    classes: tuple[str, ...] = ()
    labelled: int


class Level(Value):
    """Over a site's samples: the mean and spread of a channel's brightness, or of its signal's mean frequency."""

    mean: float
    std: float


class SiteProfile(Value):
    """What named sites are compared by. `classes` has each label's counts, with None for one that is withheld."""

    classes: dict[str, dict[str, int | None]] = {}
    levels: dict[str, Level] = {}


class SiteData(Value):
    """`labelled` is every sample that has a label: from `train`, from `holdout` or from a second folder.

    The site gives no sum over fewer samples than `fewest`, and only masked ones if it is `secure`. One that keeps its
    data tells its jepaflow `release`, unless that is 0.1.0. An `absent` one did not answer when the run began.
    """

    name: str
    train: Selection
    holdout: Selection
    labelled: Selection
    fewest: int = 1
    profile: SiteProfile | None = Field(None, exclude_if=operator.not_)
    release: str = Field("", max_length=40, exclude_if=operator.not_)
    absent: bool = Field(False, exclude_if=operator.not_)
    secure: bool = Field(False, exclude_if=operator.not_)


class HoldoutRule(Value):
    """A sample is held out when the unseeded hash of its `key`, read as a number in [0, 1), is under `share`."""

    version: int = 1
    key: str
    share: float


class RecordReport(Value):
    """One recording: the windows kept, those dropped by reason, or why all of it was skipped."""

    name: str
    kept: int = 0
    dropped: dict[str, int] = Field(default_factory=dict)
    skipped: str | None = None


class PreparedData(Value):
    """`reference` holds training samples for the coordinator, where it has any. `notes` say what was picked.

    `dropped` holds a few windows that were not kept, for the report to show. Data that is not `readable` stays at
    its sites: their selections mean something only there, and only a site's jobs may open them.
    """

    format: int = 1
    fingerprint: str
    # Of the samples without their labels, and of the labelled ones alone. Release 0.1.0 has neither.
    samples_fingerprint: str = ""
    labels_fingerprint: str = ""
    spec: InputSpec
    sites: tuple[SiteData, ...]
    reference: Selection | None
    targets: tuple[Target, ...]
    holdout_rule: HoldoutRule
    cache_bytes: int
    notes: tuple[str, ...]
    records: tuple[RecordReport, ...] = ()
    dropped: Selection | None = None
    readable: bool = True

    @property
    def secure(self) -> bool:
        return any(site.secure for site in self.sites)
