"""Judging each update before aggregation, and the aggregate after it."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from jepaflow.configs.errors import IntegrityError
from jepaflow.configs.workspace import RunFolder
from jepaflow.tasks.federation.journal import RoundRecord
from jepaflow.tasks.federation.messages import Entry, SiteReply, Verdict
from jepaflow.tasks.federation.run import Run
from jepaflow.tasks.federation.update import Claim, unpack
from jepaflow.tasks.sharding.store import Store


def screen(folder: RunFolder, run: Run, history: Sequence[RoundRecord], replies: Sequence[SiteReply]) -> list[Entry]:
    store = Store(str(folder.store))
    weights, roles = store.get(history[-1].result).tensors, run.untrained().roles()

    def judge(reply: SiteReply) -> Entry:
        if reply.update is None:
            return Entry(reply=reply, rejection=reply.failure)
        try:
            stored = store.get(reply.update)
            update = unpack(stored.tensors, weights, roles, run.config.federation)
            claim = Claim.model_validate(stored.metadata)
        except (IntegrityError, ValueError) as error:
            return Entry(reply=reply, rejection=Verdict(reason="unreadable", evidence=str(error)))
        return Entry(
            reply=reply,
            rejection=_non_finite(update.deltas | update.buffers),
            samples=claim.samples,
            bytes_up=store.manifest(reply.update).data_bytes,
            rebuilt=stored.rebuilt,
        )

    return [judge(reply) for reply in sorted(replies, key=lambda reply: reply.site)]


def damage(run: Run, before: Mapping[str, Tensor], after: Mapping[str, Tensor]) -> Verdict | None:
    return _non_finite(after)


def _non_finite(tensors: Mapping[str, Tensor]) -> Verdict | None:
    name = next((name for name, tensor in tensors.items() if not tensor.isfinite().all()), None)
    return None if name is None else Verdict(reason="non_finite", evidence=f"{name} holds NaN or Inf")
