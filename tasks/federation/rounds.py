"""Opening the journal with the initial weights, closing each round in it, and pruning old rounds from the store."""

import time
from collections import Counter
from collections.abc import Sequence

from jepaflow.configs.support.workspace import RunFolder
from jepaflow.tasks.faults.finding import Finding
from jepaflow.tasks.federation.aggregation import combine, fitted_to
from jepaflow.tasks.federation.attempts import quorum, site_request
from jepaflow.tasks.federation.screening.screen import damage
from jepaflow.tasks.federation.secure import mean_metrics
from jepaflow.tasks.run.description import Run, load_initial_weights
from jepaflow.tasks.run.journal import Entry, RoundRecord, Verdict, commit, read_journal, reopen, start_hash
from jepaflow.tasks.sharding.store import Store

# One damaging round may be bad luck; this many in a row will not recover by themselves.
MAX_CONSECUTIVE_ROLLBACKS = 3


def open_journal(folder: RunFolder, run: Run) -> RoundRecord:
    """The last round that counts: round 0 for a new run, and where it left off for a resumed one."""
    store = Store(str(folder.store))
    reopen(folder)
    if history := read_journal(folder):
        for path in (folder.store, *map(folder.site_store, run.active)):
            Store(str(path)).sweep()
        for site in run.active:
            folder.trace(site, len(history)).unlink(missing_ok=True)
        return history[-1]
    result = store.put(load_initial_weights(folder, run), run.config.sharding)
    weights_hash = store.manifest(result).weights_hash
    return commit(
        folder,
        RoundRecord(round=0, previous=start_hash(folder), time=time.time(), result=result, weights_hash=weights_hash),
    )


def close_round(
    folder: RunFolder, run: Run, entries: Sequence[Entry], findings: Sequence[Finding], began: float
) -> RoundRecord:
    """Aggregate, reshard and commit; or commit the reason not to, and keep the last good weights."""
    history = read_journal(folder)
    last, store, config = history[-1], Store(str(folder.store)), run.config
    parent = store.get(last.result)
    result, server_state, outcome = last.result, last.server_state, "stopped"
    verdict = _critical(run, findings) or _no_quorum(run, entries)
    if verdict is None:
        state = store.get(server_state).tensors if server_state else {}
        weights, state = combine(store, entries, parent.tensors, state, run.untrained().roles(), config.federation)
        verdict = damage(run, parent.tensors, weights)
        if verdict is None:
            result, outcome = store.put(weights, config.sharding), "applied"
            server_state = store.put(state, config.sharding) if state else None
        elif any(record.outcome != "rolled_back" for record in history[1 - MAX_CONSECUTIVE_ROLLBACKS :]):
            outcome = "rolled_back"
    has_total = config.federation.secure and all(entry.accepted for entry in entries)
    record = RoundRecord(
        round=len(history),
        previous=last.hash,
        time=time.time(),
        seconds=time.time() - began,
        parent=last.result,
        entries=tuple(entries),
        outcome=outcome,
        verdict=verdict,
        result=result,
        weights_hash=store.manifest(result).weights_hash,
        server_state=server_state,
        samples_seen=last.samples_seen + sum(run.samples_a_round(entry.site) for entry in entries),
        rebuilt=parent.rebuilt,
        metrics=mean_metrics(store, entries) if has_total else _mean_metrics(entries),
    )
    record = commit(folder, record)
    if outcome != "stopped":
        prune(folder, run, [*history, record])
    return record


def _critical(run: Run, findings: Sequence[Finding]) -> Verdict | None:
    """One site's trouble is screening's business; trouble that the sites share ends the run."""
    for finding in findings:
        if finding.severity == "critical" and (finding.site is None or len(run.active) == 1):
            return Verdict(reason=finding.cause, evidence=finding.evidence)
    return None


def _no_quorum(run: Run, entries: Sequence[Entry]) -> Verdict | None:
    accepted, needed = sum(entry.accepted for entry in entries), quorum(run.config.federation, len(entries))
    while fitted_to(run.config.federation, needed) is None:
        needed += 1
    if accepted >= needed:
        return None
    reasons = Counter(entry.rejection.reason for entry in entries if entry.rejection)
    counts = ", ".join(f"{count} {reason}" for reason, count in reasons.most_common())
    evidence = f"{accepted} of {len(entries)} updates were accepted, and {needed} are needed ({counts})"
    return Verdict(reason="no_quorum", evidence=evidence)


def _mean_metrics(entries: Sequence[Entry]) -> dict[str, float]:
    reports = [entry.reply.metrics for entry in entries if entry.accepted]
    values = {name: [report[name] for report in reports if name in report] for name in sorted(set().union(*reports))}
    return {name: sum(found) / len(found) for name, found in values.items()}


def first_kept_round(run: Run, history: Sequence[RoundRecord]) -> int:
    """From this round on, everything that it takes to recompute and replay a round is kept."""
    keep = run.config.sharding.keep_rounds
    return 1 if keep == "all" else max(1, len(history) - keep)


def prune(folder: RunFolder, run: Run, history: Sequence[RoundRecord]) -> None:
    """Call between rounds. The last round's result, which resume and the registered model need, always stays."""
    first = first_kept_round(run, history)
    kept: set[str | None] = {history[0].result}
    for record in history[first - 1 :]:
        kept |= {record.result, record.server_state}
    for record in history[first:]:
        kept |= {ref for entry in record.entries for ref in (entry.reply.update, entry.reply.state)}
    for site in run.active:
        kept.add(site_request(folder, history[:first], site).state)
        kept.add(site_request(folder, history, site).last_update)
    for path in (folder.store, *map(folder.site_store, run.active)):
        store = Store(str(path))
        for ref in set(store.refs()) - kept:
            store.remove(ref)
