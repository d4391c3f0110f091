"""The run's truth: one record a round, each naming the hash of the one before. A round counts once it is written."""

import functools
import hashlib
import json
from pathlib import Path
from typing import Any, Literal

from jepaflow.configs.errors import IntegrityError
from jepaflow.configs.files import write_atomically
from jepaflow.configs.formats import refuse_later
from jepaflow.configs.section import Value
from jepaflow.configs.workspace import RunFolder
from jepaflow.tasks.federation.messages import Entry, Verdict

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
        record = _parse(path.read_bytes(), number)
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
