"""A registered classifier of images and a regressor of recordings: predicted with, served, and exported."""

import csv
import json
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file

import jepaflow
from jepaflow.cli.evaluate import evaluate
from jepaflow.cli.export import export
from jepaflow.cli.inference import predict
from jepaflow.configs.support.workspace import RunFolder, Workspace
from jepaflow.tasks.data.inputs import read_inputs
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.registry import to_safetensors
from jepaflow.tasks.registry.drift import drift_findings
from jepaflow.tasks.registry.versions import load_model
from jepaflow.tasks.run.description import load_initial_weights
from jepaflow.tasks.tracking.client import mlflow_client

pytestmark = pytest.mark.slow

IMAGES, RECORDINGS = "models:/classifier@champion", "models:/pulse@champion"


@pytest.fixture(scope="module")
def classifier(lab):
    trained = lab.train("classifier", {"train.steps": 20})
    trained.register()
    return trained


@pytest.fixture(scope="module")
def regressor(lab, shared_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bidmc")
    for path in sorted((shared_data / "bidmc").glob("bidmc_0[1-6]_*")):
        shutil.copy(path, folder)
    labels = {"path": str(folder / "*_Numerics.csv"), "time": "Time [s]", "columns": ["HR", "PULSE"]}
    changes = {
        "data": {"kind": "signal", "source": str(folder), "labels": labels, "holdout": 0.4},
        "model": {"objective": "cross_lejepa", "pooling": "mean"},
    }
    trained = lab.train("pulse", changes)
    trained.register()
    return SimpleNamespace(trained=trained, recording=next(folder.glob("bidmc_01_Signals*")))


def served(uri):
    import mlflow.pyfunc

    name = uri.removeprefix("models:/").removesuffix("@champion")
    return mlflow.pyfunc.load_model(mlflow_client().get_model_version_download_uri(name, "1"))


def prepared(uri, source):
    card = load_model(uri).card
    return next(read_inputs(source, card.spec, card.config.data)).x


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_the_registered_head_is_the_probe_that_the_report_scored(classifier, lab):
    held_out, probe = Samples(classifier.run.data.sites[0].holdout), classifier.probing.probes[1]
    model = jepaflow.load(IMAGES)
    outputs = model.predict(held_out.batch(np.arange(len(held_out))).x.numpy())
    confusion = np.zeros((10, 10), int)
    np.add.at(confusion, (held_out.labels("label").astype(int), outputs["label"].astype(int)), 1)
    assert confusion.tolist() == [list(row) for row in probe.confusion]
    assert confusion.trace() / confusion.sum() == pytest.approx(probe.trained) and probe.trained > 0.9
    assert np.array(model.targets["label"])[outputs["probabilities"].argmax(1)].tolist() == outputs["label"].tolist()
    np.testing.assert_allclose(outputs["probabilities"].sum(1), 1, rtol=1e-5)


def test_predict_writes_a_row_a_file_and_no_formula(classifier, lab, tmp_path):
    for name, image in zip(("=1+1.png", 'a, "b".png', "é.png"), lab.images[[0, 1, 3]], strict=True):
        Image.fromarray(image).save(tmp_path / name)
    assert predict(IMAGES, str(tmp_path), out=tmp_path / "out.csv").data["samples"] == 3
    rows = read_csv(tmp_path / "out.csv")
    assert [(row["name"], row["label"]) for row in rows] == [("'=1+1.png", "0"), ('a, "b".png', "1"), ("é.png", "3")]
    assert list(rows[0])[2:] == [*(f"p_{digit}" for digit in range(10)), "confidence", "unfamiliar"]

    (tmp_path / "z.png").write_text("not a picture")
    with pytest.raises(jepaflow.InputError, match=r"z\.png"):
        predict(IMAGES, str(tmp_path), out=tmp_path / "out.csv")
    with pytest.raises(jepaflow.InputError, match="Did you mean 'label'"):
        predict(IMAGES, str(tmp_path), out=tmp_path / "out.csv", target="lable")
    assert read_csv(tmp_path / "out.csv") == rows


def test_unfamiliar_input_is_marked_gets_no_confidence_and_ends_in_a_warning(classifier, lab, tmp_path, caplog):
    own = jepaflow.load(IMAGES).predict(lab.images)
    assert own["unfamiliar"].mean() <= 0.05 and not caplog.records
    assert np.median(own["confidence"] / own["probabilities"].max(1)) == 1

    np.save(tmp_path / "mixed.npy", np.concatenate([lab.images[:30], 255 - lab.images[:20]]))
    result = predict(IMAGES, str(tmp_path / "mixed.npy"), out=tmp_path / "out.csv")
    rows = read_csv(tmp_path / "out.csv")
    assert all(row["unfamiliar"] == "1" and float(row["confidence"]) < 0.5 for row in rows[30:])
    assert result.data["unfamiliar"] == sum(row["unfamiliar"] == "1" for row in rows) < 24
    assert f"{result.data['unfamiliar']} of 50 samples" in caplog.records[-1].getMessage()


@pytest.mark.parametrize("drifted", [False, True])
def test_a_run_reports_new_samples_that_are_unlike_the_champions(classifier, lab, tmp_path, drifted):
    new = lab.images[:60] // 2 * 2
    np.savez(tmp_path / "more.npz", images=np.concatenate([lab.images, 255 - new if drifted else new]))
    config = lab.config("classifier", {"data.source": tmp_path / "more.npz"})
    run = classifier.run.model_copy(update={"data": prepare_data(config, Workspace.current().cache)})
    findings = drift_findings(RunFolder(tmp_path), run, lab.here)
    assert [each.cause for each in findings] == ["data_drift"] * drifted
    assert all(re.match(r"(\d\d) of \1 new samples .* models:/classifier/1", each.evidence) for each in findings)


def test_evaluate_scores_the_registered_head_on_labels_that_are_new_to_it(classifier, lab, tmp_path):
    """Every 9 has become a 10, which new heads learn as well as before."""
    np.save(tmp_path / "images.npy", lab.images[:600])
    rows = (f"{row},{label + (label == 9)}" for row, label in enumerate(lab.labels[:600]))
    (tmp_path / "new.csv").write_text("\n".join(["image,class", *rows]))
    result = evaluate(IMAGES, data=[str(tmp_path / "images.npy")], set=[f"data.labels={tmp_path / 'new.csv'}"]).data
    (head,) = result["registered_heads"]
    assert head["unknown_classes"] == ["10"] and head["by_class"]["10"] == 0 and 80 < head["n"] < 160
    assert 0.8 < head["value"] <= 0.9 < result["heads"][0]["by_class"]["10"] + 0.1
    assert head["calibration_error"] > 0.03 and result["unfamiliar"] < 0.1


def test_one_predict_gives_all_findings_with_their_thresholds(lab, tmp_path):
    truth = {"Round": np.isin(lab.labels, [0, 6, 8, 9]), "Six": lab.labels == 6, "Seven": lab.labels == 7}
    cells = ["|".join(name for name in truth if truth[name][row]) or "No Finding" for row in range(len(lab.labels))]
    (tmp_path / "t.csv").write_text("\n".join(["image,seen", *(f"{row},{cells[row]}" for row in range(500))]))
    trained = lab.train("findings", {"train.steps": 20, "data.labels": tmp_path / "t.csv"}, count=600)
    assert any(note.startswith("Gate: the label 'Round' decides") for note in trained.run.data.notes)
    uri = trained.register().model_uri
    np.save(new := tmp_path / "new.npy", lab.images[600:900])
    result = predict(uri, str(new), out=tmp_path / "out.csv").data
    rows, findings = read_csv(tmp_path / "out.csv"), {each["name"]: each for each in result["findings"]}
    assert list(rows[0]) == ["name", "label", *(f"p_{name}" for name in findings), "confidence", "unfamiliar"]
    assert findings.keys() == truth.keys()
    for name, finding in findings.items():
        assert finding["auroc"] > 0.9 and finding["threshold"] == pytest.approx(truth[name][:500].mean(), abs=0.03)
        said = np.array([float(row[f"p_{name}"]) > finding["threshold"] for row in rows])
        assert said.tolist() == [name in row["label"] for row in rows] and (said == truth[name][600:900]).mean() > 0.8
        assert (jepaflow.load(uri).predict(new, target=name)["label"] == "1").tolist() == said.tolist()
    export(uri, out=tmp_path / "model.safetensors")
    assert jepaflow.load(tmp_path / "model.safetensors").predict(new)["label"].tolist() == [r["label"] for r in rows]


def test_recordings_get_a_number_for_each_window_and_target(regressor, tmp_path):
    predict(RECORDINGS, str(regressor.recording), out=tmp_path / "out.csv", target="PULSE")
    rows, model = read_csv(tmp_path / "out.csv"), jepaflow.load(RECORDINGS)
    assert list(rows[0]) == ["name", "start_seconds", "end_seconds", "value", "confidence", "unfamiliar"]
    assert model.targets == {"HR": (), "PULSE": ()}
    pulse, rate = (model.predict(regressor.recording, target=target)["value"] for target in ("PULSE", "HR"))
    np.testing.assert_allclose([float(row["value"]) for row in rows], pulse, rtol=1e-5)
    assert not np.allclose(pulse, rate)
    monitor = np.genfromtxt(regressor.recording.with_name("bidmc_01_Numerics.csv"), delimiter=",")[:, 1]
    assert abs(np.median(rate) - np.nanmedian(monitor)) < 5

    assert np.mean([row["unfamiliar"] == "0" for row in rows]) > 0.9

    x, pyfunc = prepared(RECORDINGS, regressor.recording), served(RECORDINGS)
    np.testing.assert_allclose(pyfunc.predict(x, {"target": "PULSE"})["value"], pulse, rtol=1e-4)
    assert list(pyfunc.predict(x, {"signal": "ppg"})) == ["embeddings"]


def test_mlflow_and_onnx_give_the_same_named_outputs(classifier, lab, tmp_path):
    result = export(IMAGES, out=tmp_path / "model.onnx")
    import onnxruntime

    session, x = onnxruntime.InferenceSession(tmp_path / "model.onnx"), prepared(IMAGES, lab.images[:20])
    names = [output.name for output in session.get_outputs()]
    assert names == result.data["outputs"] == ["embeddings", "label", "probabilities"]
    live = jepaflow.load(IMAGES).predict(lab.images[:20])
    for outputs in (dict(zip(names, session.run(None, {"input": x}), strict=True)), served(IMAGES).predict(x)):
        assert list(outputs) == names
        assert outputs["label"].tolist() == live["label"].tolist()
        np.testing.assert_allclose(outputs["probabilities"], live["probabilities"], atol=1e-3)
    assert str(tmp_path.parent).encode() not in (content := (tmp_path / "model.onnx").read_bytes())
    assert b"site-packages" not in content


def test_an_exported_file_is_a_start_with_its_preprocessing_and_split(classifier, lab, tmp_path):
    export(IMAGES, out=(path := tmp_path / "model.safetensors"))
    assert {name.partition(".")[0] for name in load_file(path)} == {"encoder", "normalise", "head", "novelty"}
    edited = {"model.init": path, "model.width": 48, "data.image_size": 8, "data.holdout": 0.5, "train.lr": 1e-9}
    child = lab.train("child", edited, count=1200)
    assert (child.run.data.spec, child.run.data.holdout_rule.share) == (classifier.run.data.spec, 0.2)
    start, parent = load_initial_weights(child.folder, child.run), classifier.candidate.load().weights()
    same = {name for name in parent if parent[name].equal(start[name]) and parent[name].ndim > 1}
    assert same == {name for name in parent if name.startswith("backbone") and parent[name].ndim > 1}


def test_an_exported_file_predicts_as_its_model_does(classifier, regressor, lab, tmp_path):
    path = tmp_path / "model.safetensors"
    for uri, source, output in ((IMAGES, lab.images[:9], "probabilities"), (RECORDINGS, regressor.recording, "value")):
        export(uri, out=path)
        exported, registered = jepaflow.load(path), jepaflow.load(uri)
        assert exported.weights_hash == registered.weights_hash
        ours, theirs = exported.predict(source), registered.predict(source)
        for name in (output, "confidence", "unfamiliar"):
            np.testing.assert_allclose(ours[name], theirs[name], 1e-3, 1e-4, equal_nan=False)


def test_one_signal_is_exported_without_a_head(regressor, tmp_path):
    path = tmp_path / "ppg.safetensors"
    assert export(RECORDINGS, out=path, signal="ppg").data["outputs"] == ["embeddings"]
    with pytest.raises(jepaflow.InputError, match="one signal alone"):
        jepaflow.load(path)
    assert export(RECORDINGS, out=path).data["outputs"] == ["embeddings", "value"]


def test_an_export_that_differs_is_not_written(classifier, tmp_path, monkeypatch):
    save = to_safetensors.save

    def without_the_mean(tensors, metadata):
        return save(tensors | {"normalise.mean": 0 * tensors["normalise.mean"]}, metadata)

    monkeypatch.setattr(to_safetensors, "save", without_the_mean)
    with pytest.raises(jepaflow.IntegrityError, match="differs from the live model in its embeddings"):
        export(IMAGES, out=tmp_path / "model.safetensors")
    assert not list(tmp_path.iterdir())


def test_an_altered_head_is_refused(classifier, tmp_path):
    source = mlflow_client().get_model_version_download_uri("classifier", "1").removeprefix("file://")
    contents = shutil.copytree(source, tmp_path / "model") / "artifacts" / "encoder"
    assert json.loads((contents / "card.json").read_text())["predictions"][0]["target"] == "label"
    np.savez(contents / "heads.npz", **{name: -array for name, array in np.load(contents / "heads.npz").items()})
    with pytest.raises(jepaflow.IntegrityError, match=r"heads\.npz"):
        jepaflow.load(tmp_path / "model")


def test_a_whole_gets_its_parts_mean_logits_and_a_stated_range_reads_deeper_files(classifier, tmp_path):
    slices = np.random.default_rng(0).integers(0, 256, (300, 8, 8), dtype=np.uint8)
    (tmp_path / "in").mkdir()
    for name, part in (("a", slices[:20]), ("b", slices[20:])):
        np.save(tmp_path / f"in/{name}.npy", part * np.uint16(16))
    predict(IMAGES, str(tmp_path / "in"), out=tmp_path / "out.csv", whole=True, set=["data.range=[0,4080]"])
    rows, model = list(csv.DictReader((tmp_path / "out.csv").open())), jepaflow.load(IMAGES)
    assert [row["name"] for row in rows] == ["a.npy", "b.npy"]
    assert list(rows[0])[-2:] == ["confidence", "unfamiliar"]
    wanted = load_model(IMAGES).head(None).outputs(model.embed(slices[20:]).mean(0)[None])["probabilities"][0]
    np.testing.assert_allclose([float(rows[1][f"p_{name}"]) for name in model.classes()], wanted, atol=1e-3)
    with pytest.raises(jepaflow.InputError, match="fixed by the model"):
        jepaflow.load(IMAGES, set={"data.image_size": 4})
