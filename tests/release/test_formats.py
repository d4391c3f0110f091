"""Every stored format has a number, and one from a later release is refused: not misread, nor called damaged."""

import hashlib
import json
import pkgutil
import re
from pathlib import Path

import pytest

from jepaflow import InputError, IntegrityError
from jepaflow.configs.site import load_site
from jepaflow.configs.support.errors import is_later
from jepaflow.tasks.data.cache.dataset import MARKER, open_dataset
from jepaflow.tasks.registry.card import ExportMetadata
from jepaflow.tasks.remote.ledger import Ledger
from jepaflow.tasks.run.journal import record_path
from jepaflow.tasks.sharding import files
from jepaflow.tasks.tracking.client import mlflow_client

ROOT = Path(__file__).parents[2]
# A later release may change anything but the name of this key.
LATER = {"format": 1000, "points": "of another shape"}
READ_AS_VALUES = {
    "a run's start": "tasks.run.description:Run",
    "an evaluation": "tasks.run.journal:RoundEvaluation",
    "a summary": "tasks.run.summary:Summary",
    "a run's inputs": "tasks.cleanup.skipping:Inputs",
    "a trial": "tasks.experiments.trial:TrialResult",
    "a model": "tasks.registry.card:ModelCard",
    "a site's data": "tasks.data.at_site:PreparedSite",
    "a site's model": "tasks.remote.site_models:Signature",
}
FORMATS = READ_AS_VALUES | {
    "a round": "tasks.run.journal:RoundRecord",
    "shards": "tasks.sharding.manifest:Manifest",
    "a submission's state": "tasks.experiments.algoperf.state:FORMAT",
    "a trace": "tasks.faults.trace:Trace",
    "prepared data": "tasks.data.cache.dataset:Description",
    "an export": "tasks.registry.card:ExportMetadata",
    "a frozen model": "models.frozen.store:FrozenDescription",
    "a champion's move": "tasks.registry.champion:Move",
    "a site's config": "configs.site:SiteSettings",
    "a site's ledger": "tasks.remote.ledger:Line",
    "an order": "tasks.remote.protocol:Request",
    "an answer": "tasks.remote.protocol:Response",
}
# These are within one of the above, or are written for users and never read back.
NOT_READ_ALONE = {
    *("tasks.data.prepared", "tasks.cleanup.webhook"),
    *("tasks.experiments.check.matrix", "tasks.experiments.drill.score", "tasks.experiments.sweep.summary"),
}


def number_of(name):
    found = pkgutil.resolve_name(f"jepaflow.{name}")
    if isinstance(found, int):
        return found
    field = found.model_fields["format"]
    return max(field.annotation.__args__) if field.is_required() else field.default


def test_the_reference_lists_every_format_with_its_number(page):
    rows = re.findall(r"^\| (.+?) \| (\d+) \|", page.partition("## Stored formats")[2], re.MULTILINE)
    assert {what: int(number) for what, number in rows} == {what: number_of(name) for what, name in FORMATS.items()}
    sources = [path for folder in ("configs", "flows", "models", "tasks") for path in (ROOT / folder).rglob("*.py")]
    numbered = [path for path in sources if re.search(r"^(    format: .*[=\]]|FORMAT = )", path.read_text(), re.M)]
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts) for path in numbered}
    assert modules == {name.partition(":")[0] for name in FORMATS.values()} | NOT_READ_ALONE


@pytest.mark.parametrize("content", [b"", b"\xff", b"[2]", b"{}", b'{"format": 1}', b'{"format": "pt"}', b"[" * 9999])
def test_what_is_not_numbered_above_is_not_later(content):
    assert not is_later(content, 1)


@pytest.mark.parametrize("name", READ_AS_VALUES.values())
def test_a_later_value_is_told_from_a_damaged_one(name, tmp_path):
    kind, path = pkgutil.resolve_name(f"jepaflow.{name}"), tmp_path / "value.json"
    path.write_text(json.dumps(LATER))
    with pytest.raises(InputError, match="later jepaflow"):
        kind.read(path)
    path.write_text(json.dumps(LATER | {"format": 1}))
    with pytest.raises(IntegrityError, match="damaged"):
        kind.read(path)


@pytest.mark.parametrize(
    "read",
    [
        Ledger,
        load_site,
        lambda path: ExportMetadata.parse(path.read_text(), path),
        lambda path: open_dataset(path.parent),
    ],
    ids=["ledger", "site", "export", "prepared data"],
)
def test_other_later_files_are_refused(read, tmp_path):
    (tmp_path / MARKER).write_text(json.dumps(LATER))
    with pytest.raises(InputError, match=r"later jepaflow|format 1000"):
        read(tmp_path / MARKER)


def test_later_shards_are_refused(tmp_path):
    body = json.dumps(LATER).encode()
    (tmp_path / "manifest.json").write_bytes(b'{"ref":"%s",' % hashlib.sha256(body).hexdigest().encode() + body[1:])
    with pytest.raises(IntegrityError, match="later jepaflow"):  # as any manifest that a site may have sent
        files.verify(tmp_path)


def test_commands_refuse_later_parts_of_a_workspace_and_keep_them(kept, succeeds):
    mlflow_client().set_registered_model_tag("kept", "champion_move.00002", json.dumps(LATER))
    with pytest.raises(InputError, match="later jepaflow"):
        succeeds("rollback", "kept")

    kept.folder.trace(0, 1).write_text(json.dumps(LATER))
    with pytest.raises(InputError, match="Upgrade"):
        succeeds("diagnose", "last")

    digest = hashlib.sha256(json.dumps(LATER, sort_keys=True).encode()).hexdigest()
    record_path(kept.folder, 1).write_text(json.dumps(LATER | {"hash": digest}))
    with pytest.raises(InputError, match="later jepaflow"):
        succeeds("audit", "last")

    kept.folder.summary.write_text(json.dumps(LATER))
    assert [run["status"] for run in succeeds("runs")["runs"]] == ["unreadable"]
    mlflow_client().delete_model_version("kept", "1")
    assert succeeds("gc", "--older-than", 0)["removed"] == []
