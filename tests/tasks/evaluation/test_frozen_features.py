"""Runs on a frozen model, stage by stage in this process. The model is tiny, so nothing here is about accuracy."""

import uuid

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

from jepaflow.configs.loading import load_config
from jepaflow.configs.support.errors import InputError, IntegrityError
from jepaflow.configs.support.workspace import Workspace
from jepaflow.models.frozen import model as frozen
from jepaflow.models.frozen.store import frozen_path, frozen_shapes
from jepaflow.models.objectives.adapt import neighbours
from jepaflow.tasks.cleanup.removal import remove_runs
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.experiments.trial import objective_after, rounds_of
from jepaflow.tasks.registry.initial_weights import resolve_init
from jepaflow.tasks.registry.opening import plan_from
from jepaflow.tasks.sharding.store import Store

SMALL = {"train.steps": 8, "train.batch_size": 16, "train.threads": 1, "federation.rounds": 2, "sharding.shards": 2}


class Adaptation:
    def __init__(self, config):
        init = resolve_init(config)
        self.run, _ = plan_from(init, prepare_data(init.config, Workspace.current().cache, spec=init.spec))
        self.folder = Workspace.current().run_folder(uuid.uuid4().hex)
        self.history = list(rounds_of(self.folder, self.run))
        self.store = Store(str(self.folder.store))

    def objective(self, round_number=-1):
        return objective_after(self.folder, self.run, self.history[round_number])


@pytest.fixture
def adapt(tiny_vit, tmp_path, monkeypatch):
    monkeypatch.setenv("JEPAFLOW_WORKSPACE", str(tmp_path / "workspace"))
    digits = load_digits()

    def run(changes=None, count=120, preset="adapt"):
        source = tmp_path / f"digits-{count}.npz"
        np.savez(source, images=(digits.images[:count] * 15).astype(np.uint8), labels=digits.target[:count])
        start = {"model.init": tiny_vit} if preset == "adapt" else {}
        return Adaptation(load_config(preset, SMALL | start | {"data.source": source} | (changes or {})))

    return run


@pytest.fixture
def passes(monkeypatch):
    """The number of images that went through a frozen network, a batch at a time."""
    counts, compute = [], frozen.FrozenModel.compute
    monkeypatch.setattr(frozen.FrozenModel, "compute", lambda self, x: counts.append(len(x)) or compute(self, x))
    return counts


def test_frozen_weights_are_stored_once_and_neither_they_nor_the_adapter_are_in_an_update(adapt):
    first, second = adapt({"federation.sites": 2}), adapt({"seed": 1})
    assert list(Workspace.current().frozen.iterdir()) == [frozen_path(second.run.config.model.frozen)]
    entry = first.history[-1].entries[0]
    private = Store(str(first.folder.site_store(0))).get(entry.reply.state).tensors
    assert all(".network." in name for name in [*first.store.get(entry.reply.update).tensors, *private])
    backbone = frozen_shapes(first.run.config.model.frozen)
    assert not any(name.endswith(tuple(backbone)) for name in first.store.get(first.history[-1].result).tensors)
    before, after = (first.objective(number).encoder for number in (0, -1))
    assert before.adapter.passes == 3 and before.adapter.directions.equal(after.adapter.directions)
    assert not before.network[0].weight.equal(after.network[0].weight)


def test_a_second_run_costs_no_pass_and_new_files_cost_only_their_own(adapt, passes):
    first = adapt()
    trained = first.run.data.sites[0].train.count
    assert sum(passes) == 2 * trained
    passes.clear()
    assert adapt().history[-1].weights_hash == first.history[-1].weights_hash
    adapt({"seed": 3, "federation.sites": 3, "train.lr": 1e-3})
    assert not passes
    assert 2 * (adapt(count=150).run.data.sites[0].train.count - trained) == sum(passes) > 0
    passes.clear()
    adapt({"views.turns": True})
    assert sum(passes) == trained  # new views of the same images


def test_only_so_many_of_a_sites_images_get_views(adapt, passes):
    trained = adapt({"adapt.viewed": 20}).run.data.sites[0].train.count
    assert trained + 20 <= sum(passes) < 1.5 * trained  # the check for overfitting views a few more


def test_the_first_pass_of_the_adapter_is_the_same_however_the_samples_are_spread(adapt):
    central, spread = (adapt(sites).objective(0).encoder.adapter for sites in ({}, {"federation.sites": 3}))
    torch.testing.assert_close(central.variances, spread.variances, rtol=1e-3, atol=1e-3)
    leading = torch.cosine_similarity(central.directions[:, :5], spread.directions[:, :5], 0)
    assert leading.abs().min() > 0.999


def test_the_adapter_makes_views_agree_better_than_the_frozen_features_do(adapt):
    run = adapt(count=400)
    objective, (site,) = run.objective(0), run.run.data.sites
    batch, encoder = Samples(site.holdout).batch(np.arange(site.holdout.count)), objective.encoder
    views = [encoder.frozen(objective.backbone.normalise(x)) for x in objective.views(batch, None)]

    def disagreement(clean, view):
        return (clean - view).square().sum() / (clean - clean.mean(0)).square().sum()

    frozen_gap = disagreement(*map(encoder.adapter.standardised, views))
    assert disagreement(*(encoder.adapter(view, 8) for view in views)) < 0.5 * frozen_gap


@pytest.mark.parametrize("rank", [0, 2])
def test_only_the_last_blocks_changes_are_exchanged_and_merging_them_gives_the_same_embedding(adapt, rank):
    run = adapt({"adapt.blocks": 1, "adapt.lora_rank": rank, "train.lr": 0.05})
    objective = run.objective()
    assert {name.split(".layer.")[1][0] for name in objective.encoder.changes.names} == {"3"}
    assert any(".changes." in name for name in run.store.get(run.history[-1].entries[0].reply.update).tensors)
    x, weights = Samples(run.run.data.sites[0].holdout).batch(np.arange(4)).x, objective.weights()
    frozen_features = objective.encoder.frozen(objective.backbone.normalise(x))
    with torch.no_grad():
        live = objective.embedder()(x)[0]
        objective.encoder.include_frozen()
        torch.testing.assert_close(objective.embedder()(x)[0], live, rtol=1e-4, atol=1e-5)
        assert (objective.encoder.frozen(objective.backbone.normalise(x)) - frozen_features).abs().max() > 0.01
    assert objective.weights().keys() == weights.keys()


def test_a_student_learns_what_the_teacher_gives_the_image_at_the_teachers_own_size(adapt, tiny_vit, passes):
    student = {"model.objective": "distill", "model.teacher": tiny_vit, "model.width": 16, "model.depth": 2}
    run = adapt(student | {"data.image_size": 8}, preset="images")
    assert run.run.data.spec.shape == (1, 8, 8) and sum(passes) == 120
    teacher = run.objective().teacher
    large = prepare_data(run.run.config, Workspace.current().cache, spec=teacher.spec)
    small, whole = (Samples(data.sites[0].train).batch(np.arange(8)) for data in (run.run.data, large))
    torch.testing.assert_close(teacher.targets(small), teacher.compute(whole.x), rtol=2e-3, atol=2e-3)
    assert run.history[-1].metrics["loss"] < run.history[1].metrics["loss"]


@pytest.mark.slow
def test_two_ranks_train_the_last_blocks_as_one_process_does(adapt):
    changes = {"adapt.blocks": 1, "train.optimizer": "nesterov"}
    one, two = (adapt(changes | {"train.ranks": ranks}).objective().weights() for ranks in (1, 2))
    torch.testing.assert_close(one, two, rtol=1e-3, atol=1e-5)


@pytest.mark.slow
def test_updates_to_the_small_network_are_screened(adapt):
    faulty = {"federation.sites": 3, "train.steps": 60, "inject": [{"fault": "scale", "site": 2, "from_round": 2}]}
    rounds = adapt(faulty, count=600).history[1:]
    assert [[entry.rejection and entry.rejection.reason for entry in each.entries] for each in rounds] == [
        [None, None, None],
        [None, None, "scale"],
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"adapt.blocks": 5}, "adapt.blocks: this model has 4"),
        ({"model.teacher": "hf:any/model"}, "go together"),
        ({"model.objective": "distill", "model.init": "scratch"}, "go together"),
    ],
)
def test_what_cannot_work_is_refused_before_a_run_exists(adapt, changes, message):
    with pytest.raises(InputError, match=message):
        adapt(changes)
    assert not Workspace.current().runs()


def test_gc_removes_a_frozen_model_and_its_features_with_the_last_run_that_needs_them(adapt):
    workspace, runs = Workspace.current(), [adapt({"seed": seed}) for seed in range(2)]
    digest = runs[0].run.config.model.frozen
    for run, kept in zip(runs, (True, False), strict=True):
        remove_runs(workspace, [run.folder.id], 0, dry_run=False)
        assert frozen_path(digest).exists() == (workspace.features / digest).exists() == kept


def test_an_altered_frozen_model_is_not_run(adapt):
    backbone = adapt().objective().encoder.frozen
    with frozen_path(backbone.digest).open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"\x01\x02\x03\x04")
    with pytest.raises(IntegrityError, match="does not match its hash"):
        backbone.load()


@pytest.mark.parametrize("count", [1, 2, 50])
def test_neighbours_are_the_nearest_others(count):
    angles = torch.linspace(0, 1, count) ** 2
    found = neighbours(torch.stack([angles.cos(), angles.sin()], 1).double(), 1)
    assert found.flatten().tolist() == [1, *range(count - 1)][: count * (count > 1)]
