"""Every part of each release's workspace still opens, and means what it did."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

import jepaflow
from jepaflow.configs.loading import load_config
from jepaflow.tasks.cleanup.skipping import Inputs, NothingToDo
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.evaluation.seen import trained_on
from jepaflow.tasks.faults.trace import Trace
from jepaflow.tasks.federation.attempts import site_request
from jepaflow.tasks.federation.site import train_locally
from jepaflow.tasks.registry.champion import moves
from jepaflow.tasks.registry.initial_weights import initial_weights, resolve_init
from jepaflow.tasks.run.description import Run
from jepaflow.tasks.run.journal import RoundEvaluation, read_journal
from jepaflow.tasks.sharding.tensors import weights_hash


def stored_summary(kept):
    return json.loads(kept.moved(kept.folder.summary.read_text()))


@pytest.mark.parametrize("kind", ["workspace", "sites"])
def test_a_release_has_its_archives_and_a_version_in_development_has_none_yet(kind):
    release, in_development, _ = jepaflow.__version__.partition(".dev")
    assert Path(__file__).with_name(f"{kind}-{release}.tar.xz").exists() != bool(in_development)


def test_its_shards_verify_and_join_even_with_one_lost(kept, succeeds):
    folders = [manifest.parent for manifest in kept.folder.path.rglob("manifest.json")]
    assert len(folders) >= 10
    assert {succeeds("shards", "verify", folder)["status"] for folder in folders} == {"intact"}
    (last,) = (folder for folder in folders if folder.name == read_journal(kept.folder)[-1].result)
    max(last.glob("data-*"), key=lambda path: path.stat().st_size).unlink()
    assert succeeds("shards", "join", last, kept.home / "joined.safetensors")["status"] == "repairable"
    assert weights_hash(load_file(kept.home / "joined.safetensors")) == stored_summary(kept)["weights_hash"]


def test_its_audit_finds_everything_intact(kept, succeeds):
    audit = succeeds("audit", "last", "--skip-replay")
    assert audit["journal_head"] == stored_summary(kept)["journal_head"]
    intact = {check["subject"] for check in audit["checks"] if check["result"] == "intact"}
    assert intact == {"chain", "summary", "registry", "weights", "server state", "update", "private state", "aggregate"}


def test_its_run_is_listed_and_keeps_its_verdict(kept, succeeds):
    stored = stored_summary(kept)
    (listed,) = succeeds("runs")["runs"]
    assert (listed["status"], listed["model_uri"]) == ("promoted", "models:/kept/1")
    assert stored.items() <= succeeds("run", "--resume", "last").items() and stored["run_dir"] == str(kept.folder.path)
    evaluations = [RoundEvaluation.read(path) for path in kept.folder.evaluation(0).parent.iterdir()]
    assert max(evaluations, key=lambda each: each.round).metrics["spectral/rankme"] == stored["spectral"]["rankme"]


def test_its_config_is_the_same_config(kept):
    run = Run.read(kept.folder.start)
    assert load_config(kept.folder.config) == run.config
    with pytest.raises(NothingToDo):
        Inputs.of(run.config, run.data.fingerprint).require_change(kept.workspace)


def test_its_traces_are_diagnosed_as_healthy(kept, succeeds):
    run, path = Run.read(kept.folder.start), kept.folder.trace(0, 1)
    assert Trace.load(path).steps == run.local_steps
    for source in ("last", path):
        assert [each for each in succeeds("diagnose", source)["faults"] if each["severity"] == "critical"] == []


def test_a_site_goes_on_from_its_state_and_its_prepared_data(kept):
    run, history = Run.read(kept.folder.start), read_journal(kept.folder)
    assert len(Samples(run.data.sites[0].train)) == stored_summary(kept)["sites"][0]["samples"]
    again = train_locally(run, site_request(kept.folder, history[:-1], 0), lambda: None)
    assert again.residual
    counts = {value.item() for name, value in again.kept.items() if name.endswith("/step")}
    assert counts == {run.local_steps * sum(record.by_site[0].accepted for record in history[1:])}
    # Other CPUs round differently, and a later release may draw other views.
    assert again.recorded.metrics["loss"] == pytest.approx(history[-1].by_site[0].reply.metrics["loss"], rel=0.15)


def test_its_model_gives_the_same_embeddings_and_predictions(kept):
    import mlflow.pyfunc

    then, model = np.load(kept.home / "outputs.npz"), jepaflow.load(kept.model)
    assert model.weights_hash == stored_summary(kept)["weights_hash"]
    (description,) = kept.workspace.mlflow_artifacts.rglob("MLmodel")
    served = mlflow.pyfunc.load_model(str(description.parent)).predict(then["images"][:, None] / np.float32(255))
    for now in (model.predict(then["images"]) | {"embeddings": model.embed(then["images"])}, served):
        assert now["label"].tolist() == then["label"].tolist()
        for name in ("embeddings", "probabilities"):
            np.testing.assert_allclose(now[name], then[name], atol=1e-4)
    for name in ("confidence", "unfamiliar"):  # a model of 0.1.0 has neither
        np.testing.assert_allclose(model.predict(then["images"])[name], then.get(name, np.nan), atol=1e-3)
    assert [(move.action, move.version) for move in moves("kept")] == [("run", 1)]


@pytest.mark.parametrize("source", ["champion", "exported.safetensors"])
def test_a_run_can_start_from_its_model(kept, source):
    run = Run.read(kept.folder.start)
    init = source if source == "champion" else str(kept.home / source)
    start = initial_weights(resolve_init(load_config(run.config, {"model.init": init})), run.data)
    last = read_journal(kept.folder)[-1]
    trained = load_file(next(kept.workspace.mlflow_artifacts.rglob("objective.safetensors")))
    assert weights_hash(trained) == last.weights_hash
    encoder = [name for name in trained if ".encoder." in f".{name}"]
    assert encoder
    assert all(start.weights[name].equal(trained[name]) for name in encoder)
    if source == "champion":
        assert np.array_equal(start.seen, trained_on(run.data))


def test_commands_and_the_summary_have_the_keys_that_the_reference_lists(kept, succeeds, page, monkeypatch):
    monkeypatch.chdir(kept.home)
    np.save("images.npy", np.load("outputs.npz")["images"])
    key, summary = succeeds("site", "key"), succeeds("run", "--resume", "last")
    (row,) = (row for row in page.splitlines() if row.startswith("| [what a site gained]"))
    gains = set(re.findall(r"\w+", row.split(" | ")[-1])) - {"and", "each", "of", "shared", "personal", "alone"}
    assert gains & summary["sites"][0].keys() in (gains, set())  # a run of 0.1.0 has none of them
    found = {
        "jepaflow site key": key,
        "jepaflow runs": {"runs", "each", "with", *succeeds("runs")["runs"][0]},
        "sites": {*summary["sites"][0].keys() - gains, "site", "round", "reason", "evidence", "borderline"},
        "recoverability": {"for", "each", "label", *next(iter(summary["recoverability"].values()))},
    }
    for name, *arguments in (
        ("embed", kept.model, "images.npy", "--out", "out.npz"),
        ("predict", kept.model, "images.npy", "--out", "out.csv"),
        ("export", kept.model, "--out", "out.safetensors"),
        ("promote", "models:/kept/1"),
        ("gc",),
        ("audit", "last", "--skip-replay"),
        ("shards split", "out.safetensors", "shards"),
        ("shards verify", "shards"),
        ("site init", "north", "--data", "digits", "--store", "s3://bucket/study", "--coordinator", key["key"]),
    ):
        found[f"jepaflow {name}"] = succeeds(*name.split(), *arguments)
    for owner, keys in found.items():
        (row,) = (row for row in page.splitlines() if row.startswith(f"| `{owner}"))
        assert set(re.findall(r"\w+", row.split(" | ")[-1])) == set(keys), owner
    assert set(np.load("out.npz")) == {"embeddings", "names", "weights_hash"}
    assert Path("out.csv").read_text().startswith("name,label,p_0,p_1,")
