"""Fine-tuning at sites that keep their samples and labels."""

import pytest

from jepaflow.tasks.federation.rounds import open_journal
from jepaflow.tasks.run.description import load_run
from jepaflow.tasks.verification.finetuning import judge_stage, open_stage

pytestmark = pytest.mark.slow


def test_remote_sites_fine_tune_and_score_only_held_out_labels(study):
    config = study.config({"federation.rounds": 1, "train.steps": 2, "finetune": {"steps": 160, "rounds": 2}})
    with study.serving("north"), study.serving("south"), study.opened(config) as (folder, run, executor):
        study.round(folder, run, executor)
        stage = open_stage(folder, executor)
        open_journal(stage, load_run(stage))
        first, last = (study.round(stage, load_run(stage), executor) for _ in range(2))
        result = judge_stage(folder, executor)
    assert [entry.accepted for entry in last.entries] == [True, True]
    assert last.metrics["loss"] < 0.8 * first.metrics["loss"]
    held_out = sum(site.holdout.count for site in run.data.sites)
    assert 0.8 * held_out < result.gain.samples <= held_out and result.gain.gain > 0
