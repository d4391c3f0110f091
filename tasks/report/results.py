"""What the stages after training found, gathered into a summary."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jepaflow.configs.section import Value
from jepaflow.configs.support.text import listed
from jepaflow.configs.support.workspace import RunFolder
from jepaflow.tasks.evaluation.evaluate import Evaluation
from jepaflow.tasks.evaluation.neighbours import Picture
from jepaflow.tasks.evaluation.probes import Probing
from jepaflow.tasks.evaluation.site_scores import SiteScores
from jepaflow.tasks.evaluation.spectral.measures import SpectralMeasures
from jepaflow.tasks.evaluation.spectral.recoverability import Recoverability
from jepaflow.tasks.faults.finding import SEVERITIES, Finding, Fix
from jepaflow.tasks.faults.trace import Trace
from jepaflow.tasks.registry.promotion import Registration
from jepaflow.tasks.report.wording import SITE_MODELS
from jepaflow.tasks.run.description import Run
from jepaflow.tasks.run.journal import RoundRecord
from jepaflow.tasks.run.summary import Status, Summary, plain
from jepaflow.tasks.verification.finetuning import Finetuning
from jepaflow.tasks.verification.gate import Verification


class Drawn(Value):
    """A figure as a data URL, and its width on the page."""

    url: str
    width: int
    title: str


class Figures(Value):
    curves: tuple[Drawn, ...]
    finetuning: tuple[Drawn, ...]
    spectrum: Drawn | None
    recoverability: Drawn | None
    data: Drawn | None
    traced_site: str | None
    faults: tuple[Drawn, ...]


@dataclass(frozen=True)
class Results:
    """A run that failed has only `error`, whether that was a `damaged` store, and what its traces showed."""

    findings: Sequence[Finding]
    traces: Mapping[str, Trace]
    trained: Evaluation | None = None
    untrained: Evaluation | None = None
    probing: Probing = field(default_factory=Probing)
    neighbours: Sequence[Sequence[Picture]] = ()
    verification: Verification = field(default_factory=Verification)
    registration: Registration | None = None
    finetuning: Finetuning | None = None
    error: str | None = None
    damaged: bool = False
    site_scores: Mapping[str, SiteScores] = field(default_factory=dict)
    figures: Figures | None = None


class FigureRequest(Value):
    """`spectra` are the trained encoder's and the untrained one's. `trace` and `findings` are those of `site`."""

    run_folder: str
    finetuned: bool
    spectra: tuple[SpectralMeasures, SpectralMeasures] | None
    recoverability: Recoverability | None
    site: str | None
    trace: Trace | None
    findings: tuple[Finding, ...]

    @classmethod
    def of(cls, folder: RunFolder, results: Results) -> "FigureRequest":
        """For the site of the most likely cause, or else the first."""
        trained, untrained, traces = results.trained, results.untrained, results.traces
        blamed = (finding.site for finding in results.findings if finding.site and finding.site in traces)
        site = next(blamed, next(iter(traces), None))
        return cls(
            run_folder=str(folder.path),
            finetuned=results.finetuning is not None,
            spectra=(trained.spectral, untrained.spectral) if trained and untrained else None,
            recoverability=trained.recoverability if trained else None,
            site=site,
            trace=None if site is None else traces[site],
            findings=tuple(finding for finding in results.findings if finding.site in (None, site)),
        )


def summarise(folder: RunFolder, run: Run, history: Sequence[RoundRecord], results: Results, began: float) -> Summary:
    status, reason = verdict(history, results)
    reason = f"{run.preface} {reason}" if run.preface and not results.error else reason
    if results.registration and (worse := results.registration.comparison.worse_at):
        reason += f" It is worse than the last champion at {listed(worse)}."
    tuning = results.finetuning
    trained, probing, registration = results.trained, results.probing, results.registration
    names = [site.name for site in run.data.sites]
    entries = [(record.round, entry) for record in history for entry in record.entries]
    return Summary(
        run_id=folder.id,
        run_dir=str(folder.path),
        name=run.config.name,
        status=status,
        reason=f"{reason} {tuning.reason}" if tuning else reason,
        report=str(folder.report),
        model_uri=registration.model_uri if registration else None,
        weights_hash=tuning.weights_hash if tuning and tuning.kept else history[-1].weights_hash if history else None,
        journal_head=history[-1].hash if history else None,
        started_from=run.starting_point.source if run.starting_point else None,
        verification=plain(results.verification),
        probes=plain(probing.probes),
        heads=plain(probing.head_scores),
        baselines=plain(probing.baselines),
        distillation=plain(probing.distillation),
        finetuning=plain(tuning),
        spectral=plain(trained.spectral) if trained else {},
        recoverability=plain(trained.recoverability.clean()) if trained and trained.recoverability else {},
        champion=plain(registration.comparison) if registration else None,
        faults=plain(_findings(results)),
        sites=[
            {
                "name": site.name,
                "samples": site.train.count,
                "rounds_accepted": sum(record.by_site[index].accepted for record in history if index in record.by_site),
                "rounds_rejected": sum(
                    not record.by_site[index].accepted for record in history if index in record.by_site
                ),
                **_scores(results.site_scores.get(site.name, SiteScores())),
                "model": str(folder.site_model(index)) if folder.site_model(index).exists() else None,
            }
            for index, site in enumerate(run.data.sites)
        ],
        rejections=[
            {"site": names[entry.site], "round": number, **entry.rejection.model_dump()}
            for number, entry in entries
            if entry.rejection
        ],
        seconds={"total": time.time() - began, "training": sum(record.seconds for record in history)},
    )


def _scores(site: SiteScores) -> dict[str, Any]:
    """A model that was not scored is null."""
    told = plain(site)
    return told | {"scores": {model: told["scores"].get(model) for model in SITE_MODELS}}


def _findings(results: Results) -> list[Finding]:
    """The gravest first. A training that went wrong explains its poor head."""
    broke = any(finding.severity == "critical" for finding in results.findings)
    found = [*results.findings, *(() if broke else results.probing.findings)]
    for site, loss in results.registration.comparison.worse_at.items() if results.registration else ():
        evidence = f"The new champion won on all sites' samples together, and is worse here. {loss.in_words()}."
        fix = Fix(text="See which model the site uses. `jepaflow rollback` restores the last champion for all.")
        found.append(Finding(cause="worse_at_site", severity="warning", site=site, evidence=evidence, fix=fix))
    return sorted(found, key=lambda finding: SEVERITIES.index(finding.severity))


def verdict(history: Sequence[RoundRecord], results: Results) -> tuple[Status, str]:
    if results.error:
        return "aborted" if results.damaged else "failed", results.error
    if history[-1].outcome == "stopped":
        cause = results.findings[0]
        return "aborted", f"Stopped in round {history[-1].round}, with the last good weights kept: {cause.cause}."
    if results.registration:
        heads, reason = results.probing.heads, results.registration.comparison.reason
        if heads and heads[0].features == "published":
            reason += " The frozen model as published scored best on the labels, so that is what is registered."
        return "promoted" if results.registration.promoted else "registered", reason
    checks = results.verification.checks
    worst = [check for result in ("fail", "inconclusive") for check in checks if check.result == result]
    # Where all is inconclusive, the last check is the one that says how much data is needed.
    return "rejected", (worst[0] if worst[0].result == "fail" else worst[-1]).reason
