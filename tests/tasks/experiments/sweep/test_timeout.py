import time

import pytest
import torch._dynamo  # noqa: F401 (the first optimizer would import it within the timeout; a worker has it already)

from jepaflow.configs.support import retries
from jepaflow.tasks.experiments.timeout import step_timeout
from jepaflow.tasks.experiments.trial import run_request
from jepaflow.tasks.run.executor import SiteFailure

STEP = '    optimizer_state["optimizer"].step()\n'


@pytest.fixture(autouse=True)
def _quick_ticks(monkeypatch):
    monkeypatch.setattr(retries, "TICK", 0.02)


@pytest.mark.parametrize("sites", [1, 2])
def test_a_hung_trial_is_stopped_and_names_its_line(planned, submission, sites):
    spinning = "    while global_step == 4:\n        try: sum(range(99))\n        except Exception: pass\n"
    settings = {"train.optimizer": submission({STEP: spinning + STEP}), "federation.deadline": 2}
    plan = planned(set=settings | ({"federation.sites": 2, "federation.rounds": 1} if sites > 1 else {}))
    assert plan.federated == (sites > 1)
    with pytest.raises(SiteFailure, match=r"no step for \d+ s, and was stopped at changed.py, line (48|49)"):
        run_request(plan.request(plan.trials[0]), lambda: None)


def test_the_heartbeats_end_when_a_hang_cannot_be_interrupted():
    beats = []
    with step_timeout(lambda: beats.append(1), 0.1):
        try:
            time.sleep(60)
        except BaseException:
            before = len(beats)
            time.sleep(0.2)
    assert len(beats) == before
