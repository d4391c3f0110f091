"""The run's record: what passed in each round, with the hash of the one before. A round counts once it is written."""

import functools
import hashlib
import json
from pathlib import Path
from typing import Any, Literal

from jepaflow.configs.section import Value
from jepaflow.configs.support.errors import IntegrityError, refuse_later
from jepaflow.configs.support.files import write_atomically
from jepaflow.configs.support.workspace import RunFolder


class SiteRequest(Value):
    """`state` is the site's private state as of the last round that accepted it; `last_update` is what it last sent.

    A `nonce` makes a secure site's masks for this attempt.
    """

    run_folder: str
    site: int
    round: int
    attempt: int = 1
    weights: str
    state: str | None = None
    last_update: str | None = None
    nonce: str | None = None


class Verdict(Value):
    """Why an update was left out, or a round was not applied. An honest site may earn a `borderline` one by chance."""

    reason: str
    evidence: str
    borderline: bool = False


class SiteReply(Value):
    """Either an `update`, or the `failure` that kept the site from sending one."""

    site: int
    attempt: int
    update: str | None = None
    state: str | None = None
    metrics: dict[str, float] = {}
    seconds: float = 0.0
    failure: Verdict | None = None


class Entry(Value):
    """One site's part in a round, as the journal keeps it. No `rejection` means that its update was accepted.

    `content` is the hash of the update's tensors alone, and `measures` are the numbers that screening judged it by.
    """

    reply: SiteReply
    rejection: Verdict | None = None
    samples: int = 0
    bytes_up: int = 0
    content: str | None = None
    rebuilt: tuple[str, ...] = ()
    measures: dict[str, float] = {}

    @property
    def site(self) -> int:
        return self.reply.site

    @property
    def accepted(self) -> bool:
        return self.rejection is None


FORMAT = 1


class RoundRecord(Value):
    """Round 0 is the untrained model; its `previous` is the hash of run.json. A round that was not `applied` keeps
    its parent as its result, and `verdict` says why. A `stopped` round ends the run, and resume tries it again."""

    format: int = FORMAT
    round: int
    previous: str
    time: float
    seconds: float = 0.0
    parent: str | None = None
    entries: tuple[Entry, ...] = ()
    outcome: Literal["applied", "rolled_back", "stopped"] = "applied"
    verdict: Verdict | None = None
    result: str
    weights_hash: str
    server_state: str | None = None
    samples_seen: int = 0
    rebuilt: tuple[str, ...] = ()
    metrics: dict[str, float] = {}
    hash: str = ""

    @functools.cached_property
    def by_site(self) -> dict[int, Entry]:
        return {entry.site: entry for entry in self.entries}


def record_path(folder: RunFolder, number: int) -> Path:
    return folder.journal / f"round-{number:05}.json"


def start_hash(folder: RunFolder) -> str:
    return hashlib.sha256(folder.start.read_bytes()).hexdigest()


def commit(folder: RunFolder, record: RoundRecord) -> RoundRecord:
    record = record.model_copy(update={"hash": _hash_of(json.loads(record.model_dump_json()))})
    folder.journal.mkdir(exist_ok=True)
    write_atomically(record_path(folder, record.round), record.model_dump_json(indent=1))
    return record


def read_journal(folder: RunFolder) -> list[RoundRecord]:
    """Every committed round, in order. A broken chain raises IntegrityError, naming the round."""
    records: list[RoundRecord] = []
    for number in range(len(list(folder.journal.glob("round-*.json")))):
        path = record_path(folder, number)
        if not path.exists():
            raise IntegrityError(f"round {number}: its record, {path}, is missing.")
        try:
            record = _parse(path.read_bytes(), number)
        except IntegrityError as error:
            again = "" if record_path(folder, number + 1).exists() else ", or delete it and resume the run"
            raise IntegrityError(f"{error} Restore {path} from a backup{again}.") from None
        if record.previous != (records[-1].hash if records else start_hash(folder)):
            before = f"round {number - 1}" if records else "run.json"
            raise IntegrityError(f"round {number}: its record does not follow from {before}; one of them was altered.")
        records.append(record)
    return records


def reopen(folder: RunFolder) -> None:
    """Set a final `stopped` round aside, so that it is tried again."""
    records = read_journal(folder)
    if records and records[-1].outcome == "stopped":
        path = record_path(folder, records[-1].round)
        path.rename(path.with_name(f"stopped-{records[-1].hash[:12]}.json"))


def _hash_of(fields: dict[str, Any]) -> str:
    # Over the fields as stored, so that a later release's new fields leave old hashes true.
    content = {key: value for key, value in fields.items() if key != "hash"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


@functools.lru_cache(maxsize=4096)
def _parse(content: bytes, number: int) -> RoundRecord:
    unreadable, altered = (
        IntegrityError(f"round {number}: its record {what}.") for what in ("is not readable", "does not match its hash")
    )
    try:
        fields = json.loads(content)
        intact = fields["hash"] == _hash_of(fields)
    except (ValueError, LookupError, TypeError):
        raise unreadable from None
    if not intact:
        raise altered
    refuse_later(content, FORMAT, f"round {number}'s record")
    try:
        record = RoundRecord.model_validate_json(content)
    except ValueError:
        raise unreadable from None
    if record.round != number:
        raise altered
    return record


class RoundEvaluation(Value):
    """What is kept of an evaluation during training."""

    format: int = 1
    round: int
    metrics: dict[str, float]
