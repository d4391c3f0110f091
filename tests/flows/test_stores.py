"""The shard store and artifacts on a real S3 server, and MLflow on a real PostgreSQL, both of which crash."""

import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import jepaflow
from jepaflow.configs.loading import load_config
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.retries import Outage
from jepaflow.tasks.audit.audit import audit
from jepaflow.tasks.run.description import load_run
from jepaflow.tasks.run.journal import read_journal
from jepaflow.tasks.sharding.objects import Objects
from jepaflow.tasks.sharding.store import Store, check_store
from jepaflow.tasks.tracking.client import experiment_id, mlflow_client

from ..tasks.conftest import SmallFederation
from .servers import PostgresServer, S3Server, free_ports

pytestmark = pytest.mark.slow

ROUNDS = 8


@pytest.fixture(scope="module")
def config(small):
    """With no retries, an outage that passed for a site's fault would show in the weights."""
    corrupt = {"fault": "corrupt_shard", "site": 1, "from_round": ROUNDS, "strength": 1}
    return small("stored", federation={"rounds": ROUNDS, "retries": 0}, inject=[corrupt])


@pytest.fixture(scope="module")
def servers():
    pytest.importorskip("s3fs")
    users = {"reader": ["Read", "List"]}
    with S3Server(users=users) as s3, PostgresServer() as database, pytest.MonkeyPatch.context() as patch:
        for name, value in (s3.environment() | database.environment()).items():
            patch.setenv(name, value)
        yield s3, database


@pytest.fixture(scope="module")
def broken(workspace, config, servers, eventually, tmp_path_factory):
    """PostgreSQL is down from round 2 until the run has nothing else left to do, and S3 crashes after round 3."""
    (s3, database), scratch = servers, tmp_path_factory.mktemp("stores")
    places = {"sharding": {"store": f"{s3.url}/shards"}, "tracking": {"artifacts": f"{s3.url}/artifacts"}}
    (scratch / "config.yaml").write_text(json.dumps(config | places))
    line, log = [sys.executable, "-P", "-m", "jepaflow", "run", scratch / "config.yaml", "--json"], scratch / "log"

    earlier = set(workspace.runs())

    def until(condition):
        eventually(lambda: condition() or (process.poll() is not None and pytest.fail(log.read_text())), 600)

    with log.open("w") as errors, subprocess.Popen(line, stdout=subprocess.PIPE, stderr=errors, text=True) as process:
        try:
            until(lambda: set(workspace.runs()) - earlier)
            folder = workspace.runs()[0]
            until(lambda: (folder.journal / "round-00001.json").exists())
            with database.down():
                until(lambda: (folder.journal / "round-00003.json").exists())
                with s3.down():
                    until(lambda: "The store at s3://" in log.read_text())
                until(lambda: "MLflow or its artifact store is not answering; waiting" in log.read_text())
                rounds_without_mlflow = read_journal(folder)[-1].round
            summary = json.loads(process.communicate(timeout=600)[0])
        finally:
            process.kill()
    assert process.returncode == 0, log.read_text()
    return SimpleNamespace(folder=folder, summary=summary, log=log.read_text(), rounds=rounds_without_mlflow)


def test_outages_cost_no_training(broken, config, tmp_path):
    local = SmallFederation(tmp_path / "run", load_config(config), load_run(broken.folder).data).train()
    assert (broken.summary["status"], broken.summary["weights_hash"]) == ("promoted", local.history[-1].weights_hash)
    assert broken.rounds == ROUNDS
    assert "Traceback" not in broken.log


def test_outages_cost_no_metric_and_repeat_none(broken):
    logged = mlflow_client().get_metric_history(broken.folder.id, "train/loss")
    rounds = read_journal(broken.folder)[1:]
    assert [(point.step, point.value) for point in logged] == [(r.samples_seen, r.metrics["loss"]) for r in rounds]
    assert mlflow_client().get_run(broken.folder.id).info.status == "FINISHED"


def test_shards_and_the_model_are_in_the_bucket_and_not_in_the_workspace(broken, workspace, servers):
    assert not list(broken.folder.path.rglob("*.safetensors"))
    assert not (workspace.mlflow_artifacts / broken.folder.id).exists()
    stored = Objects(servers[0].url).sizes()
    assert f"artifacts/{broken.folder.id}/artifacts/report.html" in stored
    assert not [path for path in stored if "/probe-" in path]
    assert np.isfinite(jepaflow.load("models:/stored@champion").embed(np.zeros((2, 16, 16), np.uint8))).all()


def test_on_s3_old_rounds_are_pruned_a_damaged_shard_is_rebuilt_and_the_audit_passes(broken):
    history, store = read_journal(broken.folder), Store(broken.folder.store)
    assert not store.exists(history[1].result) and store.exists(history[-1].result)
    assert history[-1].by_site[1].accepted and history[-1].by_site[1].rebuilt
    assert not audit(broken.folder, replays=False).altered


def test_no_credential_is_in_the_log_the_workspace_the_bucket_or_the_database(broken, workspace, servers):
    s3, database = servers
    bucket = Objects(s3.url)
    dump = subprocess.run([database.programs / "pg_dump", database.url], capture_output=True, check=True).stdout
    assert broken.folder.id.encode() in dump
    places = {"log": broken.log.encode(), "database": dump} | {path: bucket.read(path) for path in bucket.sizes()}
    places |= {path: path.read_bytes() for path in workspace.path.rglob("*") if path.is_file()}
    secrets = [secret.encode() for secret in (*s3.keys["admin"], database.password)]
    assert [place for place, content in places.items() if any(secret in content for secret in secrets)] == []


def test_an_experiment_that_keeps_its_artifacts_elsewhere_is_refused(broken):
    with pytest.raises(InputError, match=r"tracking\.artifacts: .* Set tracking\.experiment"):
        experiment_id("stored", "s3://jepaflow/other")


def test_a_wrong_password_is_named_at_once_and_not_shown(servers, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", servers[1].url.replace(servers[1].password, "hunter2"))
    with pytest.raises(InputError, match=r"MLFLOW_TRACKING_URI: .*authentication failed") as caught:
        mlflow_client()
    assert "hunter2" not in str(caught.value)


def test_a_wrong_key_bucket_or_address_is_named_at_once(servers, monkeypatch):
    import s3fs

    s3 = servers[0]
    for changes, url, advice in [
        ({"AWS_SECRET_ACCESS_KEY": "not-the-secret"}, s3.url, "credentials"),
        (s3.environment("reader"), s3.url, "credentials"),
        ({"AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_ports(1)[0]}"}, s3.url, "AWS_ENDPOINT_URL"),
    ]:
        with monkeypatch.context() as patch, pytest.raises(InputError, match=rf"sharding\.store: .*{advice}") as caught:
            for name, value in changes.items():
                patch.setenv(name, value)
            s3fs.S3FileSystem.clear_instance_cache()  # a client reads the environment once
            check_store(url)
        assert "not-the-secret" not in str(caught.value)
    s3fs.S3FileSystem.clear_instance_cache()


def test_a_store_that_stays_away_is_an_outage_and_not_a_damaged_shard(broken, servers, monkeypatch):
    monkeypatch.setenv("JEPAFLOW_OUTAGE_SECONDS", "0.5")
    servers[0].stop()
    with pytest.raises(Outage, match=r"did not answer for 0\.5 s"):
        Store(broken.folder.store).get(read_journal(broken.folder)[-1].result)
