"""Pruning old rounds from the store."""

from collections.abc import Sequence

from jepaflow.configs.workspace import RunFolder
from jepaflow.tasks.federation.attempts import site_request
from jepaflow.tasks.federation.journal import RoundRecord
from jepaflow.tasks.federation.run import Run
from jepaflow.tasks.sharding.store import Store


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
