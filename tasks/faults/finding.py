"""A fault rule, and what it reports: what broke, where, since when, on what evidence, and what to change."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from typing import Any, Literal

from jepaflow.configs.schema import Config
from jepaflow.configs.section import Value
from jepaflow.tasks.faults.history import History

Severity = Literal["info", "warning", "critical"]
SEVERITIES: tuple[Severity, ...] = ("critical", "warning", "info")
Changes = dict[str, Any]
# Symptoms that several rules explain.
COLLAPSED = {"collapse", "dimensional_collapse"}
FLAT_LOSS = {"not_learning", "flat_loss"}
NOT_LEARNING = {"vanishing_gradients", "lr_too_low", "small_gradients", *FLAT_LOSS}
NON_FINITE = {"unstable_operation", "target", "non_finite", "non_finite_loss"}
DIVERGED = COLLAPSED | NOT_LEARNING | NON_FINITE | {"dead_units", "overfitting", "large_gradients"}


class Fix(Value):
    """`set` maps dotted config keys to values. It is empty where no config key undoes the fault."""

    text: str
    set: Changes = {}

    def __str__(self) -> str:
        return self.text


class Finding(Value):
    """`step` is the onset, counted from 0 at its site. `consequences` are the symptoms that this cause explains."""

    cause: str
    severity: Severity
    step: int | None = None
    site: str | None = None
    evidence: str
    fix: Fix
    kind: str | None = None
    consequences: tuple[str, ...] = ()

    @property
    def title(self) -> str:
        return f"{self.cause} ({self.kind})" if self.kind else self.cause

    def __str__(self) -> str:
        where = "" if self.site is None else f" at {self.site}"
        since = "" if self.step is None else f" since step {self.step}"
        led_to = f" It led to: {', '.join(self.consequences)}." if self.consequences else ""
        return f"{self.severity}: {self.title}{where}{since}. {self.evidence}{led_to} {self.fix}"


def alarms(findings: Iterable[Finding]) -> list[Finding]:
    """The findings that a healthy run does not have."""
    return [finding for finding in findings if finding.severity != "info"]


@dataclass(frozen=True)
class Rule:
    """`explains` maps a cause or kind, this rule's or another's, to those that it can bring about."""

    detect: Callable[[History], Iterator[Finding]]
    explains: Mapping[str, Set[str]] = field(default_factory=dict)
    remedy: Callable[[Finding, History, Config], Changes] | None = None
    through_updates: bool = False  # so it cannot explain what was there before the first update
    as_symptom: Mapping[str, str] = field(default_factory=dict)  # a cause's or kind's name among `consequences`
