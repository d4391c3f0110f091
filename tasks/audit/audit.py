"""Checking afterwards what went into a run's weights: the chain, the stored objects, the aggregates, the sites."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence

from jepaflow.configs.section import Value
from jepaflow.configs.support.errors import InputError, IntegrityError
from jepaflow.configs.support.workspace import RunFolder
from jepaflow.models.objectives.supervised import PRETRAINED
from jepaflow.tasks.audit.objects import Check, check_objects
from jepaflow.tasks.audit.rounds import recompute, replay, why_not_replayable
from jepaflow.tasks.federation.rounds import first_kept_round
from jepaflow.tasks.run.description import Run, finetuning_folder
from jepaflow.tasks.run.journal import RoundRecord, read_journal
from jepaflow.tasks.sharding.store import ShardError, Store
from jepaflow.tasks.sharding.tensors import strip_prefix, weights_hash


class Audit(Value):
    run_id: str
    head: str | None
    checks: tuple[Check, ...]

    @property
    def altered(self) -> list[Check]:
        return [check for check in self.checks if check.result == "altered"]


def audit(folder: RunFolder, registered_head: str | None = None, *, replays: bool = True) -> Audit:
    """`registered_head` is the head that the run's registered version carries, if there is one."""
    if folder.is_live():
        raise InputError(f"{folder.id}: the run is still going, and pruning its store. Audit it once it has ended.")
    try:
        history = read_journal(folder)
    except IntegrityError as error:
        return Audit(run_id=folder.id, head=None, checks=(_broken_chain(str(error)),))
    checks = [*_check_chain(history), _check_summary(folder, history)]
    if registered_head:
        checks.append(_check_head("registry", registered_head, history, finished=True))
    if history:
        checks += _check_rounds(folder, Run.read(folder.start), history, replays)
    if history and finetuning_folder(folder).start.exists():
        for check in _check_finetuning(folder, history[-1], replays):
            checks.append(check.model_copy(update={"subject": f"fine-tuning {check.subject}"}))
    return Audit(run_id=folder.id, head=history[-1].hash if history else None, checks=tuple(checks))


def _check_finetuning(folder: RunFolder, last: RoundRecord, replays: bool) -> Iterator[Check]:
    """Its own journal, which must lead from the pretraining's last weights to those that the summary names."""
    stage = finetuning_folder(folder)
    try:
        history = read_journal(stage)
    except IntegrityError as error:
        yield _broken_chain(str(error))
        return
    if not history:
        return
    yield from _check_chain(history)
    yield from _check_rounds(stage, Run.read(stage.start), history, replays)
    with contextlib.suppress(OSError, ValueError, AttributeError, ShardError):  # other checks report these
        store, ends = Store(str(stage.store)), (history[0], history[-1])
        first, final = (weights_hash(strip_prefix(store.get(each.result).tensors, PRETRAINED)) for each in ends)
        if first != last.weights_hash:
            yield Check(
                subject="chain", result="altered", round=0, detail="it did not start from the pretraining's end"
            )
        told = json.loads(folder.summary.read_bytes()).get("finetuning") or {}
        if told:
            yield _check_head("summary", told.get("journal_head"), history, finished=True)
        if told.get("kept") and told.get("weights_hash") != final:
            yield Check(subject="summary", result="altered", detail="summary.json names other weights")


def _broken_chain(message: str) -> Check:
    named = re.fullmatch(r"round (\d+): (.*)", message, re.DOTALL)
    number, detail = (int(named[1]), named[2]) if named else (None, message)
    return Check(subject="chain", result="altered", round=number, detail=detail)


def _check_chain(history: Sequence[RoundRecord]) -> Iterator[Check]:
    for number, record in enumerate(history):
        kept_weights = record.outcome == "applied" or record.result == record.parent
        if number and not (kept_weights and record.parent == history[number - 1].result):
            detail = "its weights do not follow from the round before"
            yield Check(subject="chain", result="altered", round=number, detail=detail)
        else:
            yield Check(subject="chain", result="intact", round=number)


def _check_summary(folder: RunFolder, history: Sequence[RoundRecord]) -> Check:
    if not folder.summary.exists():
        return Check(subject="summary", result="skipped", detail="the run has no summary.json, so it did not end")
    try:
        summary = json.loads(folder.summary.read_bytes())
        # A run that failed may have committed a round while it wrote its summary.
        head, finished = summary.get("journal_head"), summary["status"] != "failed"
    except (ValueError, KeyError, AttributeError):
        return Check(subject="summary", result="altered", detail="summary.json is not readable")
    if not finished and head is None:
        return Check(subject="summary", result="skipped", detail="the run failed before its first round")
    check = _check_head("summary", head, history, finished=finished)
    tuned = finetuning_folder(folder).start.exists() and (summary.get("finetuning") or {}).get("weights_hash")
    if check.result == "intact" and finished and summary.get("weights_hash") != (tuned or history[-1].weights_hash):
        return check.model_copy(update={"result": "altered", "detail": "summary.json names other weights"})
    return check


def _check_head(subject: str, head: object, history: Sequence[RoundRecord], *, finished: bool) -> Check:
    number = next((record.round for record in history if record.hash == head), None)
    if number is None:
        detail = f"the {subject} names the head {head!s:.12}: the journal was rewritten, or cut off after this round"
        return Check(subject=subject, result="altered", round=max(0, len(history) - 1), detail=detail)
    if finished and number + 1 < len(history):
        detail = f"it was added after the head that the {subject} names"
        return Check(subject=subject, result="altered", round=number + 1, detail=detail)
    return Check(subject=subject, result="intact", round=number)


def _check_rounds(folder: RunFolder, run: Run, history: Sequence[RoundRecord], replays: bool) -> Iterator[Check]:
    first = first_kept_round(run, history)
    yield from check_objects(folder, run, history)
    if first > 1:
        rounds = "round 1 was" if first == 2 else f"rounds 1 to {first - 1} were"
        yield Check(subject="aggregate", result="skipped", detail=f"{rounds} pruned (sharding.keep_rounds)")
    for number in range(first, len(history)):
        if history[number].outcome == "applied":
            yield recompute(folder, run, history[number - 1], history[number])
    if run.config.federation.secure:
        detail = "they are masked, so only their totals were screened and recomputed"
        yield Check(subject="single updates", result="skipped", detail=detail)
    if obstacle := why_not_replayable(run) if replays else "not asked for":
        yield Check(subject="replay", result="skipped", detail=obstacle)
        return
    for number in range(first, len(history)):
        for entry in history[number].entries:
            if entry.reply.update:
                yield replay(folder, run, history[:number], entry)
