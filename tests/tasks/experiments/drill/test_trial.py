import pytest
import torch

from jepaflow.tasks.experiments.drill.case import HEALTHY, Case, Pair, Trial
from jepaflow.tasks.experiments.drill.plan import FAULTS, plan
from jepaflow.tasks.experiments.drill.score import cured, score
from jepaflow.tasks.experiments.drill.trial import run_pair, run_trial
from jepaflow.tasks.faults.finding import Finding, Fix


@pytest.fixture(scope="module", autouse=True)
def _own_workspace_and_one_thread(tmp_path_factory):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JEPAFLOW_WORKSPACE", str(tmp_path_factory.mktemp("drill")))
        yield
    torch.set_num_threads(threads)


def test_a_plan_covers_every_fault_and_follows_from_its_seed():
    pairs = plan(len(FAULTS), 0, ["digits"])
    assert [faulty.truth for _, faulty in pairs] == list(FAULTS)
    assert pairs[:3] == plan(3, 0, ["digits"]) != plan(3, 1, ["digits"])


def test_the_suggested_rate_cures_a_run_that_diverged():
    healthy = Case(workload="mlp", source="digits", seed=0, settings={"train.steps": 200})
    faulty = healthy.model_copy(update={"truth": "lr_too_high", "settings": {"train.steps": 200, "train.lr": 3.0}})
    pair = run_pair(healthy, faulty)
    assert (pair.healthy.verdict, pair.faulty.verdict, pair.faulty.delay) == (HEALTHY, "lr_too_high", 20)
    assert pair.faulty.accuracy < 0.5
    assert cured(pair)


def test_the_score_counts_mistakes_false_alarms_and_failed_cures():
    def trial(truth, cause, accuracy=0.9):
        findings = [Finding(cause=cause, severity="warning", evidence="", fix=Fix(text=""))] if cause else []
        case = Case(workload="mlp", source="digits", seed=0, truth=truth, onset=20)
        return Trial(case=case, findings=findings, noticed=60, accuracy=accuracy)

    fine, collapsed = trial(HEALTHY, None), trial("collapse", "collapse")
    result = score(
        [
            Pair(healthy=fine, faulty=collapsed, mended=fine),
            Pair(healthy=fine, faulty=collapsed, mended=trial("collapse", None, accuracy=0.5)),
            Pair(healthy=fine, faulty=collapsed, mended=collapsed),
            Pair(healthy=trial(HEALTHY, "overfitting"), faulty=trial("collapse", "dead_units"), mended=None),
        ]
    )
    assert result.metrics() == {
        "right_cause_first": 0.75,
        "false_alarm_rate": 0.25,
        "cure_rate": 1 / 3,
        "median_delay": 40,
    }
    assert result.confusion["collapse"] == {"collapse": 3, "dead_units": 1}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_each_injected_fault_is_named_first(fault):
    cases = {faulty.truth: faulty for _, faulty in plan(len(FAULTS), 1, ["digits"])}
    assert run_trial(cases[fault])[0].verdict == fault


@pytest.mark.slow
def test_a_jepa_loss_that_rises_as_its_target_moves_on_is_healthy(fashion_mnist):
    settings = {"model.ema": [0.98, 1.0], "train.final_lr_ratio": 0.0, "train.lr": 2e-3}
    case = Case(workload="ijepa", source="fashion-mnist", seed=387347476, settings=settings)
    trial, trace = run_trial(case)
    losses = [sum(point.loss for point in trace.points[start : start + 20]) for start in range(0, 200, 20)]
    assert losses[-1] > 1.05 * min(losses)
    assert trial.verdict == HEALTHY
