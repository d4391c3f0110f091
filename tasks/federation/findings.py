"""What the journal and the sites' traces say about a run, as findings."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from jepaflow.configs.support.workspace import RunFolder
from jepaflow.tasks.data.site_profiles import differences
from jepaflow.tasks.faults.finding import SEVERITIES, Finding, Fix
from jepaflow.tasks.faults.trace import Trace
from jepaflow.tasks.run.description import Run
from jepaflow.tasks.run.journal import RoundRecord, Verdict

FIXES = {
    "nan": "Look at the site's data for values that are not finite, and at its hardware and precision.",
    "sign_flip": "Check that the site sends new weights minus old ones; if it does, ask who else controls it.",
    "ipm": "The site knew its peers' updates. Take it out, and find out how it could read them.",
    "alie": "The site knew its peers' updates. Take it out, and set a robust `federation.aggregator`.",
    "scale": "Check that the site trains with the run's learning rate and steps, and does not scale its update.",
    "noise": "Check the site for added noise (privacy tooling) and for failing memory.",
    "free_ride": "Check that the site really trains: its optimizer must step, at the run's learning rate.",
    "stale": "Clear what the site has cached, so that it trains from each round's weights.",
    "collapse": "Check that the site runs the same objective as its peers, with its regulariser or EMA target.",
    "inflated_count": "Have the site report its true sample count. If its data has grown, start a new run.",
    "bad_buffers": "Check the site's input scaling, and that nothing edits its BatchNorm statistics.",
    "harmful": "Compare the site's data and code with its peers'.",
    "corrupt_shard": "Check the disk, and the link from the site to the store. More `sharding.parity` rebuilds more.",
    "malformed": "Check that the site runs the same jepaflow release and config as the coordinator.",
    "crash": "Look for an out-of-memory kill at the site; a smaller `train.batch_size` needs less.",
    "hang": "Check the site's machine, storage and link. If it is only slow, raise `federation.deadline`.",
    "refused": "Change the run to fit, or ask the site to change its config.",
    "bad_signature": "Compare the site's key in `federation.sites` with its own. If they agree, someone else wrote it.",
    "replayed": "Someone put an old response in the new one's place. Check who can write to the bucket.",
    "error": "Fix what the error names, at the site.",
}
ROLLBACK_FIX = (
    "Lower `train.lr` or `federation.server_lr`; if a site is to blame, set a robust `federation.aggregator`."
)
# Rejections that an honest site's training can lead to, and the causes that do so before they are critical.
SYMPTOMS = ("nan", "scale", "noise", "free_ride", "collapse", "bad_buffers", "harmful", "sign_flip", "error")
DESTABILISING = ("lr_too_high", "collapse", "non_finite_input", "scheduler_misconfigured", "code_bug")

Rejections = dict[tuple[str, str], list[tuple[int, Verdict]]]


def run_findings(run: Run, history: Sequence[RoundRecord], from_traces: Sequence[Finding]) -> list[Finding]:
    """All of a run's findings, the most likely cause first. A run that was stopped always has a critical one."""
    findings = [*training_findings(run, history, from_traces), *_of_the_data(run)]
    return sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))


def training_findings(run: Run, history: Sequence[RoundRecord], from_traces: Sequence[Finding]) -> list[Finding]:
    rejections = _rejections(run, history)
    stop = history[-1].verdict if history and history[-1].outcome == "stopped" else None
    fatal = set(_rejections(run, history[-1:])) if stop and stop.reason == "no_quorum" else set()
    causes: list[Finding] = []
    others: list[Finding] = []
    for finding in from_traces:
        unstable = finding.severity == "critical" or (finding.severity == "warning" and finding.cause in DESTABILISING)
        explained = [key for key in rejections if unstable and finding.site in (None, key[0]) and key[1] in SYMPTOMS]
        shared = finding.site is None or len(run.active) == 1
        if fatal.intersection(explained) or (stop and unstable and shared):
            finding = finding.model_copy(update={"severity": "critical"})
        elif finding.severity == "critical" and not shared:
            finding = finding.model_copy(update={"severity": "warning"})
        if finding.severity == "critical" and shared:
            led_to = [reason for _, reason in explained if reason != finding.cause]
            finding = finding.model_copy(
                update={"consequences": tuple(dict.fromkeys([*finding.consequences, *led_to]))}
            )
            rejections = {key: met for key, met in rejections.items() if key not in explained}
        (causes if explained or finding.severity == "critical" else others).append(finding)

    of_sites = _site_findings(run, rejections, fatal)
    named = {(finding.site, finding.cause) for finding in of_sites if finding.site}
    causes, others = ([one for one in some if (one.site, one.cause) not in named] for some in (causes, others))
    findings = [*causes, *of_sites, *_rollbacks(run, history), *others, *_recovered_faults(run, history)]
    if stop and not any(finding.severity == "critical" and finding.cause == stop.reason for finding in findings):
        findings.append(_stop(run, history[-1].round, stop))
    return findings


def _first_step(run: Run, round_number: int) -> int:
    return (round_number - 1) * run.local_steps


def _rounds(numbers: Sequence[int]) -> str:
    if len(numbers) == 1:
        return f"round {numbers[0]}"
    return f"{len(numbers)} rounds from {numbers[0]} to {numbers[-1]}"


def _rejections(run: Run, history: Sequence[RoundRecord]) -> Rejections:
    found: Rejections = defaultdict(list)
    for record in history:
        for entry in record.entries:
            if entry.rejection and entry.rejection.reason != "resting":
                found[run.data.sites[entry.site].name, entry.rejection.reason].append((record.round, entry.rejection))
    return found


def _site_findings(run: Run, rejections: Rejections, fatal: set[tuple[str, str]]) -> list[Finding]:
    """One for each site and reason, the most often met first. Only what cost the quorum is critical."""
    findings = []
    for (site, reason), met in sorted(rejections.items(), key=lambda item: -len(item[1])):
        first, verdict = met[0]
        when = _rounds([number for number, _ in met]) + ("" if len(met) == 1 else ". In the first")
        by_chance = len(met) == 1 and verdict.borderline
        findings.append(
            Finding(
                cause=reason,
                severity="critical" if (site, reason) in fatal else "info" if by_chance else "warning",
                step=_first_step(run, first),
                site=site,
                evidence=f"Left out of {when}: {verdict.evidence.rstrip('.')}.",
                fix=Fix(text=FIXES.get(reason, FIXES["error"])),
            )
        )
    return findings


def _rollbacks(run: Run, history: Sequence[RoundRecord]) -> Iterator[Finding]:
    undone = [
        (record.round, record.verdict) for record in history if record.outcome == "rolled_back" and record.verdict
    ]
    if undone:
        first, verdict = undone[0]
        yield Finding(
            cause="rollback",
            kind=verdict.reason,
            severity="warning",
            step=_first_step(run, first),
            evidence=f"The model was damaged, and rolled back, in {_rounds([number for number, _ in undone])}: "
            f"{verdict.evidence}.",
            fix=Fix(text=ROLLBACK_FIX),
        )


def _stop(run: Run, round_number: int, verdict: Verdict) -> Finding:
    otherwise = (
        ": secure aggregation needs them all"
        if run.config.federation.secure
        else ", or start one with a lower `federation.quorum`"
    )
    restore = f"Fix the sites and resume the run{otherwise}."
    return Finding(
        cause=verdict.reason,
        severity="critical",
        step=_first_step(run, round_number),
        evidence=f"Stopped in round {round_number}, with the last good model kept: {verdict.evidence.rstrip('.')}.",
        fix=Fix(text=restore if verdict.reason == "no_quorum" else ROLLBACK_FIX),
    )


def _recovered_faults(run: Run, history: Sequence[RoundRecord]) -> Iterator[Finding]:
    """What cost no update, but should be seen to."""
    rebuilt: dict[str | None, list[tuple[int, tuple[str, ...]]]] = defaultdict(list)
    retried: dict[str, list[int]] = defaultdict(list)
    for record in history:
        if record.rebuilt:
            rebuilt[None].append((record.round, record.rebuilt))
        for entry in record.entries:
            if entry.rebuilt:
                rebuilt[run.data.sites[entry.site].name].append((record.round, entry.rebuilt))
            if entry.reply.update and entry.reply.attempt > 1:
                retried[run.data.sites[entry.site].name].append(record.round)
    for owner, met in rebuilt.items():
        yield Finding(
            cause="corrupt_shard",
            kind="rebuilt",
            severity="warning",
            step=_first_step(run, met[0][0]),
            site=owner,
            evidence=f"Shards of {'its update' if owner else 'the global weights'} were rebuilt from parity in "
            f"{_rounds([number for number, _ in met])}, first {', '.join(met[0][1])}. Nothing was lost.",
            fix=Fix(text=FIXES["corrupt_shard"], set={"sharding.parity": run.config.sharding.parity + 1}),
        )
    for name, numbers in retried.items():
        evidence = f"It died or hung in {_rounds(numbers)}, and a further attempt succeeded. Nothing was lost."
        fix = Fix(text="Nothing, unless it becomes frequent.")
        step = _first_step(run, numbers[0])
        yield Finding(cause="retried", severity="info", step=step, site=name, evidence=evidence, fix=fix)


def _of_the_data(run: Run) -> Iterator[Finding]:
    for site in run.data.sites:
        if site.absent:
            fix = Fix(text="Start `jepaflow site serve` there, and it takes part in the next run.")
            evidence = "It did not answer when the run began, and took no part."
            yield Finding(cause="absent", severity="warning", site=site.name, evidence=evidence, fix=fix)
        elif not site.train.count:
            fix = Fix(text="Give it data; for simulated sites, lower `federation.sites` or raise `federation.alpha`.")
            evidence = "It has no sample to train on, and took no part."
            yield Finding(cause="no_samples", severity="warning", site=site.name, evidence=evidence, fix=fix)
    for cause, name, evidence, text in differences(run.data.sites, run.data.targets, run.data.spec):
        yield Finding(cause=cause, severity="warning", site=name, evidence=evidence, fix=Fix(text=text))


class SiteTraces:
    """Joins the sites' traces round by round, in the same way for an unbroken run and a resumed one."""

    def __init__(self, folder: RunFolder, names: Sequence[str]) -> None:
        self._folder, self._names = folder, names
        self._traces: dict[str, Trace] = {}
        self._rounds = 0

    def through(self, last_round: int) -> dict[str, Trace]:
        for number in range(self._rounds + 1, last_round + 1):
            paths = {name: self._folder.trace(site, number) for site, name in enumerate(self._names)}
            if new := {name: Trace.load(path) for name, path in paths.items() if path.exists()}:
                # The run went on, so an earlier exception cost only that round's update, which the journal reports.
                self._traces = {name: trace.model_copy(update={"crash": None}) for name, trace in self._traces.items()}
            for name, trace in new.items():
                self._traces[name] = Trace.join([self._traces[name], trace] if name in self._traces else [trace])
            self._rounds = number
        return {name: self._traces[name] for name in self._names if name in self._traces}
