"""Adapted models and students in the registry. The published model is a tiny one."""

import shutil

import numpy as np
import pytest

import jepaflow
from jepaflow.cli.export import export
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.workspace import Workspace
from jepaflow.tasks.evaluation.teacher import student_and_teacher
from jepaflow.tasks.registry.initial_weights import resolve_init
from jepaflow.tasks.registry.versions import load_model
from jepaflow.tasks.run.description import load_initial_weights

pytestmark = pytest.mark.slow
ADAPT = {"model.objective": "adapt", "data.image_size": 32, "train.steps": 20}
URI = "models:/adapted@champion"


@pytest.fixture(scope="module")
def adapted(lab, tiny_vit):
    trained = lab.train("adapted", ADAPT | {"model.init": tiny_vit}, count=600)
    assert trained.register().promoted
    return trained


def test_the_labels_choose_the_embedding_and_the_frozen_model_is_the_baseline(adapted, lab):
    (head,), card = adapted.probing.head_scores, load_model(URI).card
    assert {head.features, *head.alternatives} == {"network", "adapter", "published"}
    assert card.config.adapt.embedding == head.features
    assert adapted.probing.baselines[0].name == "frozen model as published"
    assert adapted.probing.baselines[0].value == pytest.approx(head.alternatives["published"])
    assert (jepaflow.load(URI).predict(lab.images[600:900])["label"].astype(int) == lab.labels[600:900]).mean() > 0.7


def test_the_frozen_model_can_be_what_is_registered(lab, tiny_vit):
    plain = lab.train("plain", ADAPT | {"model.init": tiny_vit, "adapt.embedding": "published"}, count=600)
    assert "gain_over_untrained" not in plain.checks() and plain.register(promote=True).promoted
    assert jepaflow.load("models:/plain@champion").embed(lab.images[:5]).shape == (5, 16)


def test_a_version_brings_its_frozen_weights_and_starts_the_next_run(adapted, lab):
    before = jepaflow.load(URI).embed(lab.images[:5])
    shutil.rmtree(Workspace.current().frozen)
    np.testing.assert_array_equal(jepaflow.load(URI).embed(lab.images[:5]), before)
    night = lab.train("adapted", ADAPT | {"model.init": "champion", "adapt.blocks": 1, "train.steps": 2}, count=700)
    start = load_initial_weights(night.folder, night.run)
    assert all(start[name].equal(tensor) for name, tensor in adapted.candidate.load().weights().items())
    with pytest.raises(InputError, match="distill"):
        resolve_init(lab.config("other", {"model.init": URI}))


@pytest.mark.parametrize("ending", ["onnx", "safetensors"])
def test_an_export_holds_the_frozen_weights_with_the_trained_changes_merged(lab, tiny_vit, tmp_path, ending):
    tuned = {"model.init": tiny_vit, "adapt.blocks": 2, "adapt.embedding": "network", "train.lr": 0.03}
    uri = lab.train(ending, ADAPT | tuned, count=200).register().model_uri
    path = tmp_path / f"model.{ending}"
    assert export(uri, out=path).data["difference"] < 1e-3
    if ending == "safetensors":
        live = jepaflow.load(uri).embed(lab.images[:5])
        shutil.rmtree(Workspace.current().frozen)
        np.testing.assert_allclose(jepaflow.load(path).embed(lab.images[:5]), live, atol=1e-5)


def test_a_student_is_shown_beside_its_teacher_and_serves_without_it(adapted, lab):
    taught = lab.train("student", {"model.objective": "distill", "model.teacher": URI, "train.steps": 60}, count=600)
    assert taught.run.config.model.teacher == "models:/adapted/1"
    student, teacher = student_and_teacher(taught.candidate, taught.run.data, taught.probing)
    assert student.value == taught.probing.head_scores[0].value and student.value > 0.8
    assert teacher.value == pytest.approx(adapted.probing.head_scores[0].value, abs=0.03)
    uri = taught.register().model_uri
    shutil.rmtree(Workspace.current().frozen)
    assert len(jepaflow.load(uri).predict(lab.images[:4])["label"]) == 4
