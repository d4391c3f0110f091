import contextlib
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import jepaflow
from jepaflow.cli.diagnose import diagnose
from jepaflow.tasks.faults.figures import gradient_heat_map, onset_curves
from jepaflow.tasks.faults.trace import Trace


@pytest.fixture
def idle():
    model = nn.Linear(1, 1)
    with jepaflow.watch(model, torch.optim.SGD(model.parameters())) as watch:
        pass
    return watch


def test_training_is_bit_for_bit_unchanged(mlp, digits):
    def train(watched):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Dropout(0.1), mlp(norm=nn.BatchNorm1d))
        optimizer = torch.optim.AdamW(model.parameters())
        with jepaflow.watch(model, optimizer) if watched else contextlib.nullcontext() as watch:
            for _ in range(30):
                rows = torch.randint(1400, (32,))
                loss = cross_entropy(model(digits.x[rows]), digits.y[rows])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                if watch:
                    watch.step(loss)
                    watch.check_split(digits.x[:50].repeat(1, 3), digits.val_x[:5].repeat(1, 3))
        return [*model.state_dict().values(), torch.get_rng_state()]

    assert all(torch.equal(*pair) for pair in zip(train(True), train(False), strict=True))


def test_no_hook_is_left_behind(fit, mlp):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    fit(model, optimizer, 25)
    assert not nn.modules.module._global_forward_hooks
    assert not optimizer._optimizer_step_post_hooks
    assert not any(parameter._backward_hooks for parameter in model.parameters())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Using `torch.compile")
def test_a_compiled_model_is_compiled_once(fit, mlp, named):
    graphs = []
    model = torch.compile(mlp(), backend=lambda graph, inputs: graphs.append(graph) or graph.forward)
    assert (named(fit(model, steps=60)), len(graphs)) == ([], 1)


def test_a_snapshot_holds_what_torch_itself_measures(fit, mlp):
    model = mlp()
    before = model[0].weight.detach().clone()
    snapshot = fit(model, torch.optim.SGD(model.parameters(), 0.5), 1).trace.snapshots[0]
    layer, weight = snapshot.layers["0.weight"], model[0].weight.detach()
    expected = [weight.norm(), weight.mean(), weight.std(correction=0), weight.min(), weight.max()]
    expected += [model[0].weight.grad.norm(), (weight - before).norm() / before.norm()]
    measured = [layer.norm, layer.mean, layer.std, layer.min, layer.max, layer.grad_norm, layer.update_ratio]
    assert measured == pytest.approx([float(value) for value in expected], rel=1e-3)
    assert snapshot.lr == 0.5


def test_a_long_run_takes_no_more_room_than_a_short_one():
    model = nn.Linear(1, 1)
    sizes = []
    with jepaflow.watch(model, torch.optim.SGD(model.parameters())) as watch:
        for step in range(1, 30_001):
            watch.step(1 / step)
            if step % 50 == 0:
                watch.validation(1 / step)
            if step % 1000 == 0:
                sizes.append(len(watch.trace.model_dump_json()))
    assert watch.trace.steps == 30_000
    assert max(sizes[15:]) < 1.3 * max(sizes[:15])


@pytest.mark.slow
def test_watch_imports_neither_prefect_nor_mlflow():
    script = "import sys, jepaflow; jepaflow.watch; print({'prefect', 'mlflow', 'matplotlib'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True).stdout == "set()\n"


def test_the_command_reads_a_saved_trace(fit, mlp, tmp_path):
    model = mlp()
    watch = fit(model, torch.optim.SGD(model.parameters(), 1e30), 10)
    watch.save(tmp_path / "trace.json")
    json.loads((tmp_path / "trace.json").read_text(), parse_constant=pytest.fail)
    result = diagnose(str(tmp_path / "trace.json"))
    assert result.data["faults"] == [finding.model_dump() for finding in watch.diagnose()]
    assert result.text.startswith("critical: lr_too_high since step 0.")
    with pytest.raises(jepaflow.InputError, match="neither a trace file nor a run"):
        diagnose(str(tmp_path / "absent.json"))


@pytest.mark.parametrize("draw", [gradient_heat_map, onset_curves])
def test_figures_mark_the_onset_and_keep_names_as_text(fit, mlp, draw, tmp_path):
    model = nn.Sequential()
    model.add_module(r"$\broken{$", mlp())
    watch = fit(model, torch.optim.SGD(model.parameters(), 1e30), 10)
    figure = draw(watch.trace, watch.diagnose())
    figure.savefig(tmp_path / "figure.png", dpi=30)
    assert [text.get_text().strip() for text in figure.axes[0].texts] == ["lr_too_high"]
    assert draw(Trace(), []).axes


@pytest.mark.parametrize(
    ("kind", "copy"),
    [("exact_duplicates", lambda x: x), ("near_duplicates", lambda x: x + 0.03 * torch.randn_like(x))],
)
@pytest.mark.parametrize("scale", [1e-3, 255])
def test_copies_in_the_validation_set_are_leakage_at_any_scale(idle, digits, kind, copy, scale):
    leaked = torch.cat([digits.val_x, copy(digits.x[:20])])
    idle.check_split(scale * digits.x.view(-1, 1, 8, 8), (scale * leaked).double().numpy())
    finding = idle.diagnose()[0]
    assert (finding.cause, finding.kind, finding.severity) == ("data_leakage", kind, "warning")


def test_oversampling_before_the_split_is_leakage(idle, digits, named):
    copies = digits.x[:200].repeat(5, 1)[torch.randperm(1000)]
    idle.check_split(copies[:800], copies[800:])
    assert named(idle) == ["data_leakage"]


def test_one_subject_on_both_sides_is_leakage(idle, digits):
    idle.check_split(digits.x[:3], digits.val_x[:2], ["ann", "ann", "bo"], ["cy", "bo"])
    assert idle.diagnose()[0].evidence.startswith("1 of 2 held-out samples come from a subject")


@pytest.mark.parametrize("samples", ["digits", "line", "plane", "coins"])
def test_a_clean_split_is_not_leakage_however_close_its_samples_lie(idle, digits, named, samples):
    random = np.random.default_rng(0)
    x = {
        "digits": torch.cat([digits.x, digits.val_x]),
        "line": random.normal(size=1800),
        "plane": random.normal(size=(1800, 2)),
        "coins": random.integers(2, size=(1800, 9)),
    }[samples]
    idle.check_split(x[:1400], x[1400:])
    assert named(idle) == []


def test_misuse_is_refused_with_the_reason(idle):
    with pytest.raises(jepaflow.InputError, match="not str and NoneType"):
        jepaflow.watch("model", None)
    with pytest.raises(jepaflow.InputError, match="inside the block"):
        idle.step(1.0)
    with pytest.raises(jepaflow.InputError, match="same shape"):
        idle.check_split(np.ones((3, 2)), np.ones((3, 4)))
    with pytest.raises(jepaflow.InputError, match="val_groups"):
        idle.check_split(np.ones((3, 2)), np.ones((3, 2)), [1, 2, 3])


def test_figures_show_the_targets_only_where_there_are_some(fit, mlp, digits):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with jepaflow.watch(model, optimizer) as watch:
        features = model(digits.x[:32])
        features.square().mean().backward()
        optimizer.step()
        watch.step(0.0, features=features, prediction=features, target=features)
    panels = {axes.get_title(): axes for axes in onset_curves(watch.trace, []).axes}
    assert panels["Cosine of prediction and target"].lines[0].get_ydata() == pytest.approx([1])
    assert "Variance of the targets" in panels
    assert "Variance of the targets" not in [
        axes.get_title() for axes in onset_curves(fit(mlp(), steps=3).trace, []).axes
    ]
