import math

import pytest
import torch

from jepaflow.configs.schema import Config
from jepaflow.configs.support.errors import InputError
from jepaflow.models.batch import Batch
from jepaflow.models.inputs import InputSpec
from jepaflow.models.objectives.cross_contrastive import info_nce
from jepaflow.models.objectives.ema import ema_momentum
from jepaflow.models.objectives.lagged_jepa import draw_lags
from jepaflow.models.objectives.registry import build_objective

SPEC = InputSpec(kind="signal", channels=("ecg", "ppg"), size=(400,), mean=(0.5, -1), std=(2, 3), rate=100)
TINY = {"width": 16, "depth": 2, "heads": 2, "patch": 20, "pred_width": 8, "pred_depth": 1, "projector": (16, 8)}
PLAIN_VIEWS = {"stretch": 0, "echo": 0}
CROSS_MODAL = ["cross_jepa", "lagged_jepa", "cross_contrastive", "cross_lejepa"]


def build(objective, views=PLAIN_VIEWS, **model):
    return build_objective(Config(model=TINY | {"objective": objective} | model, views=views), SPEC)


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def windows(seed=0, count=4):
    return torch.randn(count, *SPEC.shape, generator=seeded(seed))


def run(objective, x, ptt_ms=200.0):
    ids = torch.arange(len(x))
    return objective(Batch({"x": x, "ptt_ms": torch.as_tensor(ptt_ms).expand(len(x))}, ids, ids), seeded())


def test_both_signals_embed_as_each_one_alone_side_by_side():
    embedders, x = build("cross_lejepa").eval().embedders(), windows()
    assert [(name, embedder.channels) for name, embedder in embedders.items()] == [
        ("both", ("ecg", "ppg")),
        ("ecg", ("ecg",)),
        ("ppg", ("ppg",)),
    ]
    alone = torch.cat([embedders["ecg"](x[:, :1])[0], embedders["ppg"](x[:, 1:])[0]], 1)
    torch.testing.assert_close(embedders["both"](x)[0], alone)


@pytest.mark.parametrize("name", CROSS_MODAL)
def test_the_prediction_comes_from_the_ecg_alone_and_the_target_from_the_ppg_alone(name):
    objective, x, other = build(name).eval(), windows(), windows(1)
    first = run(objective, x)
    new_ppg = run(objective, torch.stack([x[:, 0], other[:, 1]], 1))
    new_ecg = run(objective, torch.stack([other[:, 0], x[:, 1]], 1))
    assert torch.equal(first.prediction, new_ppg.prediction) and not torch.equal(first.target, new_ppg.target)
    assert torch.equal(first.target, new_ecg.target) and not torch.equal(first.prediction, new_ecg.prediction)


@pytest.mark.parametrize("name", ["cross_contrastive", "cross_lejepa"])
def test_a_loss_over_the_batch_is_evaluated_on_the_views_that_it_is_trained_on(name):
    objective = build(name, views={"noise": 0.1, "shift": 0.1}, norm="group")
    torch.testing.assert_close(run(objective.train(), windows()).loss, run(objective.eval(), windows()).loss)


@pytest.mark.parametrize("name", ["signal_jepa", "cross_jepa", "lagged_jepa"])
def test_in_evaluation_nothing_but_the_signals_tells_windows_apart(name):
    objective = build(name, views={"noise": 0.1, "shift": 0.1}, log_uniform_frac=0.5).eval()
    outcome = run(objective, windows()[:1].expand(4, -1, -1), ptt_ms=[100.0, 200, 300, 400])
    torch.testing.assert_close(outcome.prediction[1:], outcome.prediction[:-1])
    torch.testing.assert_close(outcome.target[1:], outcome.target[:-1])


def test_the_lagged_target_is_the_ppg_that_much_later():
    objective, x = build("lagged_jepa", log_uniform_frac=0, norm="group"), windows()
    later = torch.cat([x[:, 1:, 20:], x[:, 1:, -21:-1].flip(-1)], -1)
    latents = objective.embedders()["ppg"](later)[1]
    target = run(objective, x, ptt_ms=200.0).target
    assert target.shape[1] == 43  # of 50 tokens of 80 ms, those that the longest lag keeps inside the window
    torch.testing.assert_close(target, torch.layer_norm(latents, [16])[:, :43], atol=2e-3, rtol=0)


def test_the_lagged_predictor_is_told_the_lag_and_the_loss_adds_both_terms():
    objective = build("lagged_jepa", log_uniform_frac=0)
    soon, late = run(objective, windows(), ptt_ms=100.0), run(objective, windows(), ptt_ms=300.0)
    assert not torch.allclose(soon.prediction, late.prediction)
    assert soon.loss == soon.terms["cross"] + soon.terms["self"]


def test_the_stated_share_of_lags_is_log_uniform_and_the_rest_is_measured():
    lags = draw_lags(torch.full((20_000,), 700.0), 0.6, seeded())
    drawn = lags[lags != 700]
    assert len(drawn) / len(lags) == pytest.approx(0.6, abs=0.01)
    quantiles = drawn.quantile(torch.tensor([0, 0.25, 0.5, 1.0]))
    assert quantiles.tolist() == pytest.approx([50, 50 * 10**0.25, 50 * 10**0.5, 500], rel=0.03)


def test_a_window_without_a_measured_delay_gets_a_drawn_lag():
    lags = draw_lags(torch.tensor([math.nan, 700.0]), 0, seeded())
    assert 50 <= lags[0] <= 500 and lags[1] == 700


def test_info_nce_by_hand():
    assert info_nce(3 * torch.eye(2), torch.eye(2), 0.5).item() == pytest.approx(math.log(1 + math.exp(-2)))
    assert info_nce(torch.ones(5, 3), torch.ones(5, 3), 0.1).item() == pytest.approx(math.log(5))


@pytest.mark.parametrize(("mode", "learned"), [("learned", True), ("sinusoidal", False)])
def test_queries_are_weights_only_when_learned(mode, learned):
    objective = build("cross_jepa", query_mode=mode)
    assert ("ecg_to_ppg.queries" in objective.weights()) == learned
    assert run(objective, windows()).loss.isfinite()


@pytest.mark.parametrize("name", ["signal_jepa", *CROSS_MODAL])
def test_tokens_may_be_flattened_instead_of_averaged(name):
    objective = build(name, pooling="flatten")
    assert run(objective, windows()).features.shape == (4, objective.embedder().features) == (4, 2 * 50 * 16)


def test_the_target_moves_as_far_in_a_short_run_as_in_the_full_one():
    model = Config(model={"ema": (0.996, 0.9999), "ema_ramp": 0.3, "ema_steps": 10_000}).model
    assert [ema_momentum(model, step, 20_000) for step in (0, 3000, 6000, 19_999)] == pytest.approx(
        [0.996, 0.99795, 0.9999, 0.9999]
    )
    full, short = (sum(math.log(ema_momentum(model, step, steps)) for step in range(steps)) for steps in (10_000, 500))
    assert short == pytest.approx(full, rel=0.01)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"encoder": "resnet18"}, "model.encoder .*convnet, vit"),
        ({"encoder": "vit", "patch": 400}, "none can be hidden"),
        ({"pred_width": 9}, "model.pred_width"),
    ],
)
def test_a_model_that_cannot_work_is_refused_by_its_key(model, message):
    with pytest.raises(InputError, match=message):
        build("signal_jepa", **model)
