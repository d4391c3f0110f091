"""What the journal says about the sites, as findings."""

from collections.abc import Sequence

from jepaflow.tasks.faults.finding import Finding, Fix
from jepaflow.tasks.federation.journal import RoundRecord
from jepaflow.tasks.federation.run import Run


def run_findings(run: Run, history: Sequence[RoundRecord], from_traces: Sequence[Finding]) -> list[Finding]:
    """All of a run's findings, the most likely cause first. A run that was stopped always has a critical one."""
    findings = list(from_traces)
    verdict = history[-1].verdict if history and history[-1].outcome == "stopped" else None
    if verdict and not any(finding.severity == "critical" for finding in findings):
        fix = Fix(text="Mend the sites, then resume the run.", set={})
        step = (len(history) - 2) * run.local_steps
        stop = Finding(
            cause=verdict.reason, severity="critical", step=step, site=None, evidence=verdict.evidence, fix=fix
        )
        findings.insert(0, stop)
    return findings
