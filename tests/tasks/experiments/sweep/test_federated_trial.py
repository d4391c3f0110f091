from safetensors.torch import save_file

from jepaflow.configs.support.workspace import RunFolder
from jepaflow.models.objectives.registry import build_objective
from jepaflow.tasks.experiments.trial import rounds_of, run_request
from jepaflow.tasks.federation.planning import plan_run

SITES = {"federation.sites": 2, "federation.rounds": 3}


def replies(plan):
    return [run_request(plan.request(trial), lambda: None) for trial in plan.trials]


def test_scoring_a_federation_leaves_its_weights_as_they_would_be_and_divergence_is_a_result(planned, tmp_path):
    plan = planned("train.lr=4e-3,1e30", set=SITES)
    finished, diverged = replies(plan)
    *_, last = rounds_of(RunFolder(tmp_path / "plain"), plan_run(plan.trials[0].config, plan.trials[0].data))
    assert (finished.trial.status, finished.weights_hash) == ("finished", last.weights_hash)
    assert [each.step for each in finished.trial.evaluations] == [0, 8, 12]
    assert diverged.trial.status == "diverged"
    assert "Stopped in round 1" in diverged.trial.notes[0]
    assert not list(plan.scratch.iterdir())


def test_a_warm_trial_begins_with_the_score_of_its_weights(planned, tmp_path):
    [other] = planned(set={"seed": 5}).trials
    save_file(build_objective(other.config, other.data.spec).weights(), tmp_path / "start.safetensors")
    cold, warm = replies(planned(f"model.init=scratch,{tmp_path}/start.safetensors", set={"federation.rounds": 1}))
    [source] = replies(planned(set={"seed": 5}))
    first = [reply.trial.evaluations[0].metrics["validation/loss"] for reply in (cold, warm, source)]
    assert first[0] != first[1] == first[2]
