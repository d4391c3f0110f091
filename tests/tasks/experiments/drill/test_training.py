import pytest
import torch

from jepaflow.tasks.experiments.drill.cases import HEALTHY, WORKLOADS, Case, CaseResult, Pair
from jepaflow.tasks.experiments.drill.plan import FAULTS, plan
from jepaflow.tasks.experiments.drill.score import cured, score
from jepaflow.tasks.experiments.drill.training import run_case, run_pair
from jepaflow.tasks.faults.finding import Finding, Fix

# Each draws its own model, strength, onset and distraction for every fault.
SEEDS = range(3)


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


def test_the_score_counts_wrong_causes_false_alarms_and_failed_cures():
    def result(truth, cause, accuracy=0.9):
        findings = [Finding(cause=cause, severity="warning", evidence="", fix=Fix(text=""))] if cause else []
        case = Case(workload="mlp", source="digits", seed=0, truth=truth, onset=20)
        return CaseResult(case=case, findings=findings, noticed=60, accuracy=accuracy)

    fine, collapsed = result(HEALTHY, None), result("collapse", "collapse")
    total = score(
        [
            Pair(healthy=fine, faulty=collapsed, mended=fine),
            Pair(healthy=fine, faulty=collapsed, mended=result("collapse", None, accuracy=0.5)),
            Pair(healthy=fine, faulty=collapsed, mended=collapsed),
            Pair(healthy=result(HEALTHY, "overfitting"), faulty=result("collapse", "dead_units"), mended=None),
        ]
    )
    assert total.metrics() == {
        "right_cause_first": 0.75,
        "false_alarm_rate": 0.25,
        "cure_rate": 1 / 3,
        "median_delay": 40,
    }
    assert total.confusion["collapse"] == {"collapse": 3, "dead_units": 1}


@pytest.mark.slow
def test_the_right_cause_comes_first_in_nine_faulty_runs_of_ten_and_every_fault_is_found():
    cases = [faulty for seed in SEEDS for _, faulty in plan(len(FAULTS), seed, ["digits"])]
    verdicts = [(case.truth, run_case(case)[0].verdict) for case in cases]
    wrong = [(truth, verdict) for truth, verdict in verdicts if verdict != truth]
    assert len(wrong) <= 0.1 * len(cases), wrong
    assert {truth for truth, verdict in verdicts if verdict == truth} == FAULTS.keys()


@pytest.mark.slow
def test_no_healthy_run_draws_a_warning():
    cases = [healthy for seed in SEEDS for healthy, _ in plan(len(FAULTS), seed, ["digits"])[::2]]
    assert {case.workload for case in cases} == WORKLOADS.keys()
    assert [(case, verdict) for case in cases if (verdict := run_case(case)[0].verdict) != HEALTHY] == []


@pytest.mark.slow
def test_a_jepa_loss_that_rises_as_its_target_moves_on_is_healthy(fashion_mnist):
    settings = {"model.ema": [0.98, 1.0], "train.final_lr_ratio": 0.0, "train.lr": 2e-3}
    case = Case(workload="ijepa", source="fashion-mnist", seed=387347476, settings=settings)
    result, trace = run_case(case)
    losses = [sum(point.loss for point in trace.points[start : start + 20]) for start in range(0, 200, 20)]
    assert losses[-1] > 1.05 * min(losses)
    assert result.verdict == HEALTHY
