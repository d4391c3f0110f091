"""Doing a round's work again: the coordinator's aggregate, and each site's training."""

from collections.abc import Sequence

import numpy as np

from jepaflow.configs.support.errors import InputError, IntegrityError
from jepaflow.configs.support.workspace import RunFolder
from jepaflow.tasks.audit.objects import Check
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.federation.aggregation import combine
from jepaflow.tasks.federation.attempts import site_request
from jepaflow.tasks.federation.site import train_locally
from jepaflow.tasks.federation.update import pack
from jepaflow.tasks.run.description import Run
from jepaflow.tasks.run.executor import SiteFailure
from jepaflow.tasks.run.journal import Entry, RoundRecord
from jepaflow.tasks.run.masking import MasksRemain
from jepaflow.tasks.sharding.store import ShardError, Store
from jepaflow.tasks.sharding.tensors import weights_hash
from jepaflow.tasks.training.environment import current_environment


def recompute(folder: RunFolder, run: Run, before: RoundRecord, record: RoundRecord) -> Check:
    """The aggregate's arithmetic has the same bits on any machine, so this needs no like hardware."""
    store = Store(str(folder.store))
    check = Check(subject="aggregate", result="intact", round=record.round)
    try:
        parent = store.get(before.result).tensors
        state = store.get(before.server_state).tensors if before.server_state else {}
        weights, state = combine(store, record.entries, parent, state, run.untrained().roles(), run.config.federation)
        recorded_state = store.manifest(record.server_state).weights_hash if record.server_state else weights_hash({})
    except ShardError:
        return check.model_copy(update={"result": "skipped", "detail": "an object that it needs cannot be read"})
    except (ValueError, MasksRemain) as error:
        return check.model_copy(update={"result": "altered", "detail": f"its updates cannot be aggregated: {error}"})
    if (weights_hash(weights), weights_hash(state)) != (record.weights_hash, recorded_state):
        return check.model_copy(update={"result": "altered", "detail": "its accepted updates give another result"})
    return check


def why_not_replayable(run: Run) -> str | None:
    """A replay pins the run's own thread count; the rest of its environment has to be the same here."""
    then = run.environment
    if run.config.runner.kind == "remote":
        return "the samples and the private state are at the remote sites"
    if then.device != "cpu":
        return f"the sites trained on {then.device}, where training is not repeatable to the bit"
    train = run.config.train.model_copy(update=then.model_dump(include={"device", "precision", "threads", "ranks"}))
    now = current_environment(run.config.model_copy(update={"train": train}), run.sites_a_round)
    changes = [f"{key} was {value}, and is {getattr(now, key)}" for key, value in then if value != getattr(now, key)]
    return f"not replayable here: {'; '.join(changes)}" if changes else None


def replay(folder: RunFolder, run: Run, history: Sequence[RoundRecord], entry: Entry) -> Check:
    """Train the site's round that follows `history` without any injected fault, and compare the updates."""
    site, number = run.data.sites[entry.site], len(history)

    def found(result: str, detail: str = "") -> Check:
        fields = {"subject": "replay", "round": number, "site": site.name}
        return Check.model_validate(fields | {"result": result, "detail": detail})

    try:
        for selection in (site.train, site.holdout):
            Samples(selection).batch(np.arange(min(1, selection.count)))
    except (OSError, ValueError, InputError, IntegrityError):
        return found("skipped", "the site's data cannot be read here")
    honest = run.model_copy(update={"config": run.config.model_copy(update={"inject": ()})})
    try:
        sent = Store(str(folder.store)).manifest(str(entry.reply.update)).weights_hash
        result = train_locally(honest, site_request(folder, history, entry.site), lambda: None)
    except ShardError:
        return found("skipped", "an object that it needs cannot be read")
    except SiteFailure as failure:
        return found("skipped", f"the replay failed: {failure}")
    if result.recorded.error:
        return found("skipped", f"the replay failed: {result.recorded.error}")

    same = weights_hash(pack(result.update, result.residual, run.config.federation)[0]) == sent
    if entry.rejection:
        verb = "are" if same else "are not"
        return found("noted", f"rejected ({entry.rejection.reason}); its tensors {verb} what honest training gives")
    if same and entry.samples == site.train.count:
        return found("intact")
    detail = "it was accepted, but is not what honest training on the site's data gives"
    if any(injection.applies_to(entry.site, site.name, number) for injection in run.config.inject):
        return found("noted", f"{detail}; a fault was injected there")
    return found("altered", detail)
