"""One run of the drill, and what came of it."""

from typing import Any

from jepaflow.configs.section import Value
from jepaflow.tasks.faults.finding import Finding, alarms

HEALTHY = "healthy"


class Case(Value):
    """`settings` are dotted config keys. `flaw` is a fault of the network or the split that no config key makes."""

    workload: str
    source: str
    seed: int
    sgd: bool = False
    distraction: str = "none"
    truth: str = HEALTHY
    settings: dict[str, Any] = {}
    flaw: str | None = None
    strength: float | None = None
    onset: int = 0


class Trial(Value):
    """`noticed` is the steps taken when the true cause first led the findings; `accuracy` is on held-out samples."""

    case: Case
    findings: tuple[Finding, ...]
    noticed: int | None
    accuracy: float

    @property
    def verdict(self) -> str:
        return verdict(self.findings)

    @property
    def delay(self) -> int | None:
        return None if self.noticed is None else self.noticed - self.case.onset


class Pair(Value):
    """A faulty run, its healthy twin, and the faulty run again with the suggested config change, if there was one."""

    healthy: Trial
    faulty: Trial
    mended: Trial | None


def verdict(findings: tuple[Finding, ...] | list[Finding]) -> str:
    """The first cause, and for a code bug its kind."""
    first = next(iter(alarms(findings)), None)
    return HEALTHY if first is None else (first.cause == "code_bug" and first.kind) or first.cause
