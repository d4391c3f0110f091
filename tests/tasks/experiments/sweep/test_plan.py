import numpy as np
import pytest

from jepaflow.configs.support.errors import InputError


def keys(plan):
    return [trial.key for trial in plan.trials]


def test_a_wider_sweep_shares_the_trials_of_a_narrower_one(planned):
    narrow, wide = planned("train.lr=1e-3"), planned("train.lr=1e-3,2e-3", seeds=2, set={"name": "other"})
    assert len(set(keys(wide))) == 4
    assert keys(narrow) == keys(wide)[:1]
    assert narrow.folder == planned("train.lr=0.001").folder != wide.folder
    assert [trial.name for trial in wide.trials[1:3]] == ["train.lr=0.001 seed=1", "train.lr=0.002 seed=0"]


def test_an_edited_submission_or_changed_data_makes_new_trials(planned, tmp_path):
    submission, data, found = tmp_path / "mine.py", tmp_path / "images.npz", set()
    images = np.random.default_rng(0).integers(0, 255, (201, 8, 8), dtype=np.uint8)
    for text, count in (("# one", 200), ("# two", 200), ("# two", 201), ("# two", 201)):
        submission.write_text(text)
        np.savez(data, images=images[:count], labels=np.arange(count) % 2)
        found |= set(keys(planned(set={"train.optimizer": submission, "data.source": data})))
    assert len(found) == 3


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        (["train.optimizer=adamw,moun"], "Did you mean 'muon'"),
        (["train.optimizer=absent.py"], "does not exist"),
        (["model.encoder=convnet,convent"], "Did you mean 'convnet'"),
        (["data.labels=none"], "Label some"),
        (["workload.network=null,mlp"], "scored differently"),
        (["workload.network=mlp", "federation.sites=2"], "one site"),
    ],
)
def test_a_config_that_cannot_run_is_refused_before_any_trial(planned, grid, message):
    with pytest.raises(InputError, match=message):
        planned(*grid)
