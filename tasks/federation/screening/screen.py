"""Judging each update before aggregation, and the aggregate after it. Nothing here reads `inject` or a trace."""

import math
from collections.abc import Mapping, Sequence

from torch import Tensor

from jepaflow.configs.support.workspace import RunFolder
from jepaflow.tasks.federation.screening.admission import (
    UpdateReader,
    false_claim,
    impossible_buffers,
    non_finite,
    repeat,
)
from jepaflow.tasks.federation.screening.direction import reputation_of
from jepaflow.tasks.federation.screening.measurer import UpdateMeasurer
from jepaflow.tasks.federation.screening.peers import compare_with_peers
from jepaflow.tasks.federation.screening.reference import Reference
from jepaflow.tasks.federation.secure import masked_entries
from jepaflow.tasks.federation.update import Claim
from jepaflow.tasks.run.description import Run
from jepaflow.tasks.run.journal import Entry, RoundRecord, SiteReply, Verdict
from jepaflow.tasks.sharding.store import Store

# A healthy JEPA's loss may rise as its targets get richer, and its targets may draw together as it starts. So a round
# is damaging only if two signs agree, or the spread is all but gone. Healthy rounds of the presets reach none of these.
LOSS_RISE = 0.5
MISMATCH_RISE = 0.5
SPREAD_HALVED, SPREAD_GONE = -math.log(2), -math.log(30)
SPREAD_BURST = math.log(4)  # over the unit scale that targets are meant to have


def screen(folder: RunFolder, run: Run, history: Sequence[RoundRecord], replies: Sequence[SiteReply]) -> list[Entry]:
    """An entry for each reply, in site order."""
    store, config = Store(str(folder.store)), run.config.federation
    replies = sorted(replies, key=lambda reply: reply.site)
    if config.secure:
        return masked_entries(store, replies, [site.train.count for site in run.data.sites])
    reader = UpdateReader(store, store.get(history[-1].result).tensors, run.untrained().roles(), config)
    if not config.screening.enabled or config.screening.updates is False:
        return [reader.receive(reply)[0] for reply in replies]
    measurer = UpdateMeasurer(run, history, reader) if run.sites_a_round > 1 else None
    reputations = {reply.site: reputation_of(history, reply.site) for reply in replies}
    first_sent = {entry.content: record.round for record in reversed(history) for entry in record.entries}
    entries, measures = {}, {}
    for reply in replies:
        entry, received = reader.receive(reply)
        if received:
            claim, update = received
            rejection = (
                false_claim(claim, _expected(folder, run, history, reply))
                or non_finite(update.deltas | update.buffers)
                or impossible_buffers(update)
                or repeat(entry, update, first_sent)
            )
            entry = entry.model_copy(update={"rejection": rejection})
            if measurer and entry.accepted:
                measures[reply.site] = measurer.measure(reply.site, update, reputations[reply.site])
        entries[reply.site] = entry
    if measurer and measures:
        for site, found in measures.items():
            found |= measurer.against_peers(site, str(entries[site].reply.update))
        for site, (own, rejection) in compare_with_peers(run, history, measures, reputations).items():
            entries[site] = entries[site].model_copy(update={"measures": own, "rejection": rejection})
    return list(entries.values())


def _expected(folder: RunFolder, run: Run, history: Sequence[RoundRecord], reply: SiteReply) -> Claim:
    return Claim(
        run=folder.id,
        site=reply.site,
        round=len(history),
        attempt=reply.attempt,
        base=history[-1].result,
        samples=run.data.sites[reply.site].train.count,
    )


def damage(run: Run, before: Mapping[str, Tensor], after: Mapping[str, Tensor]) -> Verdict | None:
    """Why the round that leads from `before` to `after` must be rolled back, if it must."""
    if not run.config.federation.screening.enabled:
        return None
    if (verdict := non_finite(after)) or not (reference := Reference.of(run)):
        return verdict
    old, new = reference.score(before), reference.score(after)
    if old.finite and not new.finite:
        return Verdict(reason="nan", evidence="the new weights' outputs on the reference samples are not finite")
    loss_rose, spread = new.loss - old.loss > LOSS_RISE * abs(old.loss), new.spread - old.spread
    evidence = (
        f"on the reference samples the loss went from {old.loss:.3g} to {new.loss:.3g}, the mismatch from "
        f"{old.mismatch:.2f} to {new.mismatch:.2f} nats, and the log spread from {old.spread:.2f} to {new.spread:.2f}"
    )
    if spread < (SPREAD_HALVED if loss_rose else SPREAD_GONE):
        return Verdict(reason="collapse", evidence=evidence)
    burst = new.spread - max(old.spread, 0.0) > SPREAD_BURST
    if loss_rose and (new.mismatch - old.mismatch > MISMATCH_RISE or burst):
        return Verdict(reason="harmful", evidence=evidence)
    return None
