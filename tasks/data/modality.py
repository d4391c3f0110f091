"""What the cache asks of a kind of data. Everything after decoding is the same for all kinds."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from pydantic import Field

from jepaflow.configs.data import DataConfig
from jepaflow.configs.section import Value
from jepaflow.configs.support.names import resolve
from jepaflow.models.inputs import InputSpec
from jepaflow.tasks.data.files.listing import File

MODALITIES = {
    "image": "jepaflow.tasks.data.images.modality:Images",
    "signal": "jepaflow.tasks.data.signals.modality:Recordings",
}
DROP_REASONS = ("kept", "gap", "flat", "clipped")
MARKED = "marked"  # a column of samples that were kept in spite of one of these


class Unusable(Exception):
    """A sound file that holds nothing for us, such as a recording without a PPG. It is skipped by name."""


class Layout(Value):
    """All that decides a decoded sample besides its file. The spec's mean and std are not yet the data's."""

    spec: InputSpec
    dtype: str
    settings: dict[str, Any] = Field(default_factory=dict)


@dataclass(frozen=True)
class Block:
    """Consecutive samples of one file: `x` is [n, *spec.shape], the others [n] or one value for all.

    `ids` hash a sample's content. `origins` hash what it was cut from, and stand in where no group is given.
    `dropped` indexes DROP_REASONS. `extras` are the modality's own `columns`. `remarks` say what was guessed about
    the file, each as `Topic: text`. `names` follow the file's own name, where `sample_names` cannot tell them.
    """

    x: np.ndarray
    ids: np.ndarray
    origins: np.ndarray | int
    start_seconds: np.ndarray | float = np.nan
    dropped: np.ndarray | int = 0
    extras: Mapping[str, np.ndarray] = field(default_factory=dict)
    remarks: tuple[str, ...] = ()
    names: Sequence[str] = ()


class Modality(Protocol):
    sample: str  # what notes call one sample
    file: str  # what they call one file
    origin: str  # what the hold-out rule hashes where no group is given
    folders_are_classes: bool  # whether `labels: auto` may take subfolders for classes

    def select(self, files: list[File]) -> list[File]:
        """Those of a source's files that hold samples."""

    def parts(self, path: Path) -> list[Path]:
        """Every file that decoding this one reads."""

    def reading(self, path: Path) -> list[Any]:
        """What decides a file's survey and samples besides its bytes and the layout, such as its reader's revision."""
        return []

    def survey(self, path: Path) -> list[Any]:
        """What `layout` needs to know of a file, from its header, as JSON."""

    def layout(self, surveys: Sequence[list[Any]], spec: InputSpec | None) -> Layout:
        """The layout that suits these files, or that gives samples of `spec`."""

    def columns(self, layout: Layout) -> tuple[str, ...]:
        """The float32 values that each sample has beside `x`, in the cache and in a batch."""
        return ()

    def decode(self, path: Path, layout: Layout) -> Iterator[Block]:
        """A file's samples, a few at a time."""

    def from_array(self, array: np.ndarray, layout: Layout) -> Iterator[Block]:
        """The samples of an array in memory."""

    def sample_names(self, file: File, rows: range, *, alone: bool) -> list[str]:
        """The names of some of a file's samples; `alone` if it has just one."""

    def own_labels(self, path: Path) -> dict[str, np.ndarray]:
        """The labels that come with a file's samples, by name."""

    def grouping(self, layout: Layout, surveys: Sequence[list[Any]]) -> str | None:
        """What the samples' origins are, such as patients, if they are to count as groups."""
        return None

    def describe(self, layout: Layout, surveys: Sequence[list[Any]]) -> str:
        """One line on what was picked."""


def modality_of(kind: str, config: DataConfig) -> Modality:
    return resolve(kind, MODALITIES, "data.kind")(config)


def as_float(x: np.ndarray) -> np.ndarray:
    """Stored samples as float32. Whole numbers are fractions of their type's largest."""
    floats = x.astype(np.float32)
    if x.dtype.kind == "u":
        floats /= np.iinfo(x.dtype).max
    return floats
