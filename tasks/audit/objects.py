"""Every stored object that the journal names, checked against its hashes, parity included."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from jepaflow.configs.section import Value
from jepaflow.configs.support.workspace import RunFolder
from jepaflow.tasks.federation.attempts import site_request
from jepaflow.tasks.federation.rounds import first_kept_round
from jepaflow.tasks.run.description import Run
from jepaflow.tasks.run.journal import RoundRecord
from jepaflow.tasks.sharding.store import ShardError, Store


class Check(Value):
    """`noted` is amiss, but just as the journal has it; `skipped` could not be checked. Only `altered` fails."""

    subject: str
    result: Literal["intact", "noted", "skipped", "altered"]
    round: int | None = None
    site: str | None = None
    detail: str = ""

    def __str__(self) -> str:
        place = [] if self.round is None else [f"round {self.round}"]
        place += [self.site] if self.site else []
        return f"{self.result}: {', '.join([*place, self.subject])}: {self.detail}"


@dataclass(frozen=True)
class _Named:
    """`kept` objects must be there. `known` is damage that the run itself met, and wrote in the journal."""

    subject: str
    round: int
    store: Path | str
    ref: str | None
    kept: bool
    site: str | None = None
    known: frozenset[str] = frozenset()
    arrived_corrupt: bool = False
    weights_hash: str | None = None


def check_objects(folder: RunFolder, run: Run, history: Sequence[RoundRecord]) -> Iterator[Check]:
    for named in _named(folder, run, history):
        store = Store(str(named.store))
        if named.ref and (named.kept or store.exists(named.ref)):
            yield _check(store, named.ref, named)


def _named(folder: RunFolder, run: Run, history: Sequence[RoundRecord]) -> Iterator[_Named]:
    first = first_kept_round(run, history)
    needed = {site_request(folder, history[:first], site).state for site in run.active}
    needed |= {site_request(folder, history, site).last_update for site in run.active}
    for number, record in enumerate(history):
        known = frozenset(name for later in history[number:] if later.parent == record.result for name in later.rebuilt)
        kept = number == 0 or number >= first - 1
        yield _Named("weights", number, folder.store, record.result, kept, None, known, False, record.weights_hash)
        yield _Named("server state", number, folder.store, record.server_state, number >= first - 1)
        for entry in record.entries:
            update, state, site = entry.reply.update, entry.reply.state, run.data.sites[entry.site].name
            corrupt = entry.rejection is not None and entry.rejection.reason == "corrupt_shard"
            kept = number >= first or update in needed
            yield _Named("update", number, folder.store, update, kept, site, frozenset(entry.rebuilt), corrupt)
            if run.config.runner.kind != "remote":  # whose sites keep theirs
                kept = number >= first or state in needed
                yield _Named("private state", number, folder.site_store(entry.site), state, kept, site)


def _check(store: Store, ref: str, named: _Named) -> Check:
    def found(result: str, detail: str = "") -> Check:
        fields = {"subject": named.subject, "round": named.round, "site": named.site}
        return Check.model_validate(fields | {"result": result, "detail": detail})

    if named.arrived_corrupt:
        return found("noted", "it arrived damaged, and was rejected for that")
    try:
        damaged = store.verify(ref)
    except ShardError as error:
        return found("altered", str(error))
    if new := [name for name in damaged if name not in named.known]:
        return found("altered", f"{', '.join(new)} in {ref} lost or damaged; the parity can rebuild that")
    if named.weights_hash not in (None, store.manifest(ref).weights_hash):
        return found("altered", "the stored weights do not have the journal's weights_hash")
    return found("noted", f"the run rebuilt {', '.join(damaged)} from parity") if damaged else found("intact")
