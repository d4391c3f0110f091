import sys

import pytest
import torch

from jepaflow.configs.loading import load_config
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.own_code import import_own, own_code_files, store_code, with_stored_code
from jepaflow.models.inputs import InputSpec
from jepaflow.models.objectives.registry import build_objective
from jepaflow.tasks.cleanup.skipping import fingerprint_code
from jepaflow.tasks.federation.aggregators.registry import aggregate

IMAGES = InputSpec(kind="image", channels=("grey",), size=(8, 8), mean=(0,), std=(1,))
SIGNALS = InputSpec(kind="signal", channels=("ecg", "ppg"), size=(200,), mean=(0, 0), std=(1, 1), rate=125)
HEAD = "import torch\nfrom torch import nn\nfrom jepaflow.extend import *\n"


@pytest.fixture
def own(tmp_path):
    """Writes files, and a config beside them that is loaded from another folder."""

    def own(settings, extends="digits", **files):
        for name, text in files.items():
            path = tmp_path / "user" / f"{name.replace('DOT', '/')}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        (tmp_path / "user" / "c.yaml").write_text(f"extends: {extends}\n{settings}")
        return load_config(tmp_path / "user" / "c.yaml")

    return own


@pytest.mark.parametrize("name", ["models:make", "models.py:make", "./models:make", "../user/models.py:make"])
def test_a_module_is_found_beside_the_config_and_hides_no_other(own, tmp_path, name):
    config = own(f"model: {{encoder: '{name}'}}", models="from blocks import make", blocks="make = 7")
    assert import_own(config.model.encoder, "model.encoder") == 7
    assert not {"models", "blocks"} & sys.modules.keys()
    assert not list(tmp_path.rglob("__pycache__"))


def test_an_installed_module_is_found_too(own):
    assert (
        import_own(own("model: {encoder: 'torch.nn:Linear'}", a="").model.encoder, "model.encoder") is torch.nn.Linear
    )


def test_an_edit_counts_and_a_stored_model_keeps_the_code_that_it_had(own, tmp_path, monkeypatch):
    monkeypatch.setenv("JEPAFLOW_WORKSPACE", str(tmp_path / "workspace"))
    files = {"netsDOT__init__": "", "netsDOTsmall": "from .parts import make", "netsDOTparts": "from sizes import make"}
    old = own("model: {encoder: 'nets.small:make'}", **files, sizes="make = 1", unused="")
    assert [path.name for path in own_code_files(old)] == ["__init__.py", "parts.py", "small.py", "sizes.py"]
    assert import_own(old.model.encoder, "model.encoder") == 1
    store_code(old, tmp_path / "model")
    before = fingerprint_code(old)

    new = own("model: {encoder: 'nets.small:make'}", sizes="make = 2")
    assert fingerprint_code(new) != before
    stored = with_stored_code(old, tmp_path / "model")
    assert [import_own(config.model.encoder, "model.encoder") for config in (new, stored)] == [2, 1]


@pytest.mark.parametrize(
    ("extends", "spec", "layers", "tokens"),
    [
        ("digits", IMAGES, "nn.Flatten(), nn.LazyLinear(6)", 1),
        ("digits", IMAGES, "nn.Conv2d(1, 6, 4, 4), nn.BatchNorm2d(6)", 4),
        ("ecg-ppg", SIGNALS, "nn.Flatten(), nn.LazyLinear(30), nn.Unflatten(1, (5, 6))", 5),
    ],
)
def test_a_plain_module_is_an_encoder(own, extends, spec, layers, tokens):
    objective = "lejepa" if spec is IMAGES else "cross_lejepa"
    code = f"{HEAD}def make(config, spec): return nn.Sequential({layers})"
    config = own(f"model: {{encoder: 'mine:make', objective: {objective}}}", extends, mine=code)
    built = build_objective(config, spec)
    encoders = [module for module in built.modules() if hasattr(module, "network")]
    assert {(encoder.tokens, encoder.width) for encoder in encoders} == {(tokens, 6)}
    assert all(module.training for module in built.modules())
    assert not any(count for name, count in built.state_dict().items() if name.endswith("num_batches_tracked"))
    assert built.embedder()(torch.rand(2, *spec.shape))[1].shape[-1] % 6 == 0


@pytest.mark.parametrize(
    ("key", "code", "message"),
    [
        ("encoder: 'nowhere:make'", "", "no module 'nowhere' beside the config"),
        ("encoder: 'mine:mak'", "def make(): pass", "has no 'mak'. It defines: make"),
        ("encoder: 'mine:make'", "import absent", "No module named 'absent' (mine.py, line 4)"),
        ("encoder: 'mine:make'", "def make(:", "SyntaxError: invalid syntax (mine.py, line 4)"),
        ("encoder: 'mine:make'", "raise SystemExit(2)", "importing mine raised SystemExit"),
        ("encoder: 'mine:make'", "def make(): pass", "2 were given. It is called with (config, spec)"),
        ("encoder: 'mine:make'", "def make(c, s):\n  nn.Linear(3, 3)", "mine:make gave a NoneType"),
        ("encoder: 'mine:make'", "def make(c, s):\n  return nn.Linear(3)", "(mine.py, line 5)"),
        ("encoder: 'mine:make'", "def make(c, s): return nn.Flatten(0)", "gave [192] for a batch of 3"),
        ("encoder: mine", "", "Your own is written module:attribute"),
        ("objective: 'mine:Own'", "class Own(nn.Module): pass", "subclass of jepaflow.extend.Objective"),
        ("objective: 'mine:Own'", "class Own(Objective):\n  def forward(s): pass", "must define views and embedders"),
    ],
)
def test_code_that_breaks_its_contract_is_refused_before_training(own, key, code, message):
    with pytest.raises(InputError) as caught:
        build_objective(own(f"model: {{{key}}}", mine=HEAD + code), IMAGES)
    assert message in str(caught.value)


def aggregated(own, body):
    code = f"{HEAD}def rule(updates, config, buffers): return {body}"
    config = own("federation: {aggregator: 'mine:rule'}", mine=code)
    updates = (({"w": torch.full((2,), value / 1), "count": torch.tensor(value)}, 5) for value in (1, 5))
    return aggregate(updates, config.federation, ["count"])


def test_an_aggregator_may_read_its_updates_twice_and_average_counters(own):
    merged = aggregated(own, "{k: torch.stack([u[k] for u, _ in updates]).mean(0) for k in updates[0][0]}")
    assert (merged["w"].tolist(), merged["count"].item(), merged["count"].dtype) == ([3, 3], 3, torch.int64)


@pytest.mark.parametrize("body", ["None", "{}", "{k: v.sum() for k, v in updates[0][0].items()}", "1 / 0"])
def test_an_aggregate_of_the_wrong_form_is_refused_and_not_broadcast(own, body):
    with pytest.raises(InputError, match=r"federation\.aggregator: mine:rule .* names and shapes"):
        aggregated(own, body)
