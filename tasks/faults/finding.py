"""What a diagnosis says: what broke, where, since when, on what evidence, and what to change."""

from collections.abc import Iterable
from typing import Any, Literal

from jepaflow.configs.section import Value

Severity = Literal["info", "warning", "critical"]
SEVERITIES: tuple[Severity, ...] = ("critical", "warning", "info")


class Fix(Value):
    """`set` maps dotted config keys to values. It is empty where no config key undoes the fault."""

    text: str
    set: dict[str, Any] = {}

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
