"""What the loop, the federation and the registry rely on, of every objective."""

import contextlib
import functools

import pytest
import torch

from jepaflow.configs.loading import load_config
from jepaflow.configs.model import ModelConfig
from jepaflow.configs.schema import Config
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.names import resolve
from jepaflow.models.batch import Batch
from jepaflow.models.channel_groups import with_channels
from jepaflow.models.encoders.hugging_face import HuggingFace
from jepaflow.models.frozen.backbone import store_backbone
from jepaflow.models.frozen.store import FrozenDescription, store_frozen
from jepaflow.models.inputs import InputSpec
from jepaflow.models.objectives.base import Role
from jepaflow.models.objectives.registry import OBJECTIVES, build_objective
from jepaflow.models.objectives.supervised import LabelSpec, Supervised
from jepaflow.tasks.training.device import choose_device

SPECS = {
    "image": InputSpec(kind="image", channels=("grey",), size=(16, 16), mean=(0.4,), std=(0.3,), bounds=(0, 1)),
    "signal": InputSpec(kind="signal", channels=("ecg", "ppg"), size=(200,), mean=(0.1, 0), std=(1, 2), rate=50),
}
TINY = {"width": 16, "depth": 2, "heads": 2, "pred_width": 8, "pred_depth": 1, "projector": (16, 8), "ema": (0.9, 1)}
# The defaults leave these off.
MORE_VIEWS = {
    "turns": True,
    "rotate": 5,
    "shift": 0.05,
    "colour": 0.1,
    "noise": 0.01,
    "sensor_dropout": 0.2,
    "motion": 1,
}
PATCH = {"image": 4, "signal": 20}
ONLY_ENCODERS = {"ijepa": ["vit"], "spectral": ["convnet"], "adapt": ["hf"]}
SAMPLES = 6


def kind_of(name):
    return resolve(name, OBJECTIVES, "model.objective").input_kind


def config_for(name, encoder, seed=0):
    model = TINY | {"objective": name, "encoder": encoder, "patch": PATCH[kind_of(name)]}
    return Config(seed=seed, model=model, views=MORE_VIEWS)


def batch_for(spec, count=SAMPLES):
    x = torch.rand(count, *spec.shape, generator=seeded(1))
    ptt_ms = torch.linspace(200, 400, count).index_fill(0, torch.tensor(0), torch.nan)
    return Batch({"x": x, "ptt_ms": ptt_ms}, torch.arange(count), torch.arange(count))


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


@pytest.fixture(
    params=[(name, encoder) for name in OBJECTIVES for encoder in ONLY_ENCODERS.get(name, ["convnet", "vit"])],
    ids="-".join,
)
def case(request):
    return request.param


@pytest.fixture
def spec(case):
    spec = SPECS[kind_of(case[0])]
    return with_channels(spec, ("ppg", "acc/x", "acc/y")) if case[0] == "sensor_lejepa" else spec


@pytest.fixture
def build(case, spec, tmp_path, monkeypatch):
    monkeypatch.setenv("JEPAFLOW_WORKSPACE", str(tmp_path))
    frozen = None
    if case[0] == "adapt":
        vit = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4, "num_channels": 1}
        architecture = vit | {"model_type": "dinov2", "image_size": 16}
        network = HuggingFace(ModelConfig(architecture=architecture), spec)
        frozen = store_backbone(architecture, spec, network.state_dict())
    elif case[0] == "distill":
        teacher = config_for("lejepa", "convnet", seed=9)
        description = FrozenDescription(config=teacher, spec=spec, features=TINY["width"])
        frozen = store_frozen(description, build_objective(teacher, spec).weights())
    changes = {"model.frozen": frozen} | ({"model.projector": (16, 16)} if case[0] == "distill" else {})
    return lambda seed=0: build_objective(load_config(config_for(*case, seed), changes), spec)


def take_step(objective, batch, seed=0, precision=contextlib.nullcontext):
    objective.zero_grad()
    outcome = objective.backward(batch, seeded(seed), precision)
    with torch.no_grad():
        for parameter in objective.parameters():
            if parameter.grad is not None:
                parameter -= 0.1 * parameter.grad
    objective.after_step(0, 10)
    return outcome


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_step_gives_a_finite_outcome_of_the_stated_shapes(build, spec, dtype):
    precision = functools.partial(torch.autocast, "cpu", torch.bfloat16, enabled=dtype == "bfloat16")
    outcome = take_step(build(), batch_for(spec), precision=precision)
    assert outcome.loss.shape == () and outcome.loss.dtype == torch.float32
    assert outcome.terms and all(value.isfinite() for value in [outcome.loss, *outcome.terms.values()])
    assert outcome.prediction.shape == outcome.target.shape and outcome.prediction.ndim == 3
    assert len(outcome.prediction) == len(outcome.features) == SAMPLES and outcome.features.ndim == 2


def test_mixed_precision_leaves_the_views_as_they_are(build, spec):
    objective, batch = build(), batch_for(spec)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = objective.views(batch, seeded())
    assert mixed.equal(objective.views(batch, seeded()))


def test_gradients_reach_every_trainable_tensor_and_no_ema_one(build, spec):
    objective = build()
    # A layer that starts at zero holds the gradient back until the second step.
    for seed in range(2):
        take_step(objective, batch_for(spec), seed)
    reached = {name for name, tensor in objective.named_parameters() if tensor.grad is not None and tensor.grad.any()}
    assert reached == {name for name, role in objective.roles().items() if role == Role.TRAINABLE}


def test_fine_tuning_trains_the_served_encoder_and_nothing_else_of_it(build, spec):
    labels = [LabelSpec(target="class", classes=2), LabelSpec(target="number", classes=0, unit=2)]
    pretrained, batch = build().train(), batch_for(spec)
    for seed in range(10):  # as a pretraining would, give BatchNorm the data's statistics
        pretrained(batch, seeded(seed))
    objective = Supervised(pretrained, labels, Config().views).train()
    y = (
        torch.stack([torch.arange(SAMPLES) % 2, torch.arange(SAMPLES)], 1)
        .float()
        .index_fill(0, torch.tensor(0), torch.nan)
    )
    labelled = Batch({**batch.tensors, "y": y, "weight": y.isfinite().float()}, batch.ids, batch.groups)
    before, embeddings = objective.weights(), objective.eval().embedder()(batch.x)[0]
    for seed in range(3):
        assert take_step(objective.train(), labelled, seed).loss.isfinite()
    moved = {name for name, tensor in objective.weights().items() if not tensor.equal(before[name])}
    assert moved == {name for name, role in objective.roles().items() if role == Role.TRAINABLE}
    assert not objective.eval().embedder()(batch.x)[0].equal(embeddings)


def test_learning_moves_every_embedder(build, spec):
    objective, untrained = build(), build()
    for seed in range(2):
        take_step(objective, batch_for(spec), seed)
    for name, embedder in objective.embedders().items():
        pairs = zip(embedder.parameters(), untrained.embedders()[name].parameters(), strict=True)
        assert not all(torch.equal(*pair) for pair in pairs), name


def test_the_seeds_decide_the_result_and_the_global_generator_does_not(build, spec):
    def weights_after_a_step(weights_seed, step_seed, global_seed):
        torch.manual_seed(global_seed)
        objective = build(weights_seed)
        take_step(objective, batch_for(spec), step_seed)
        return torch.cat([tensor.flatten().float() for tensor in objective.weights().values()])

    first = weights_after_a_step(0, 0, global_seed=0)
    assert torch.equal(first, weights_after_a_step(0, 0, global_seed=1))
    assert not torch.equal(first, weights_after_a_step(1, 0, global_seed=0))
    assert not torch.equal(first, weights_after_a_step(0, 1, global_seed=0))


def test_roles_say_which_tensors_are_trained_and_none_is_listed_twice(build):
    objective = build()
    roles, parameters = objective.roles(), dict(objective.named_parameters(remove_duplicate=False))
    assert len(parameters) == len(list(objective.parameters()))
    assert {name: roles[name] for name in parameters} == {
        name: Role.TRAINABLE if tensor.requires_grad else Role.EMA for name, tensor in parameters.items()
    }
    assert (Role.EMA in roles.values()) == (objective.after_step(0, 10) is not None)


def test_the_weights_are_the_whole_state(build, spec):
    objective, restored, batch = build(), build(seed=1), batch_for(spec)
    take_step(objective, batch)
    restored.load_state_dict(objective.weights())
    assert torch.equal(objective.eval()(batch, seeded()).loss, restored.eval()(batch, seeded()).loss)


def test_evaluation_and_views_leave_the_weights_and_the_batch_alone(build, spec):
    objective, batch = build().eval(), batch_for(spec)
    before = objective.weights()
    objective(batch, seeded())
    views = objective.views(batch, seeded())
    assert views.shape[1:] == batch.x.shape and not torch.equal(views[0], views[1])
    torch.testing.assert_close(objective.weights(), before, rtol=0, atol=0)
    assert torch.equal(batch.x, batch_for(spec).x)


@pytest.mark.slow
def test_every_embedder_exports_with_a_dynamic_batch(build, spec):
    embedders = build().eval().embedders()
    assert next(iter(embedders.values())).channels == spec.channels
    for embedder in embedders.values():
        embedder.encoder.include_frozen()
        x = batch_for(spec).x[:, [spec.channels.index(channel) for channel in embedder.channels]]
        exported = torch.export.export(embedder, (x[:2],), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)).module()
        embeddings, tokens = embedder(x)
        assert embeddings.shape == (SAMPLES, embedder.features) and tokens.ndim == 3
        torch.testing.assert_close(exported(x), (embeddings, tokens))
        torch.testing.assert_close(exported(x[:1])[0], embeddings[:1])


@pytest.mark.parametrize("name", OBJECTIVES)
def test_the_wrong_kind_of_data_is_refused_with_the_objectives_that_fit(name):
    other, fitting = ("signal", "cross_lejepa") if kind_of(name) == "image" else ("image", "ijepa")
    with pytest.raises(InputError, match=f"model.objective: {name} .* Choose from: .*{fitting}"):
        build_objective(config_for(name, "vit"), SPECS[other])


@pytest.mark.device
def test_it_gives_the_same_loss_and_embeddings_on_any_device(build, spec):
    device, batch, results = choose_device("auto"), batch_for(spec), []
    for each in (torch.device("cpu"), device):
        objective, moved = build().to(each), batch.to(each)
        loss = take_step(objective, moved).loss.detach()
        objective.eval()
        assert objective.views(moved, seeded()).device.type == objective(moved, seeded()).loss.device.type == each.type
        results.append((loss.cpu(), objective.embedder()(moved.x)[0].detach().cpu()))
    torch.testing.assert_close(*results, rtol=1e-2, atol=1e-2)


@pytest.mark.device
def test_a_step_does_not_wait_for_the_device(build, spec, device_waits):
    device = choose_device("auto")
    objective = build().to(device)
    for seed in range(2):  # the first may upload constants, or find axes
        device_waits.clear()
        take_step(objective, batch_for(spec).to(device), seed)
    assert device_waits == []
