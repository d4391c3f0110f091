"""What a submission may ask about the training that it is part of."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from jepaflow.models.batch import Batch
from jepaflow.models.inputs import InputSpec
from jepaflow.models.objectives.base import Objective, Precision


class Scoring(Protocol):
    """A workload. An ordinary run has none: it is judged once it is over."""

    @property
    def score(self) -> str: ...

    @property
    def sizes(self) -> Mapping[str, int]: ...

    def untrained(self, seed: int) -> Objective: ...

    def evaluate(self, objective: Objective) -> dict[str, float]: ...

    def reaches_target(self, score: float) -> bool: ...


@dataclass(frozen=True)
class SubmissionContext:
    """`batch` takes any step's number, even one past `total_steps`."""

    spec: InputSpec
    samples: int
    batch: Callable[[int], Batch]
    total_steps: int
    seed: int
    precision: Precision
    scoring: Scoring | None = None
