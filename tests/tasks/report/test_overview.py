import shlex

import pytest

from jepaflow.configs.loading import load_config
from jepaflow.tasks.report.overview import answers, next_steps
from jepaflow.tasks.run.summary import Summary

HEAD = {"target": "cell", "metric": "balanced_accuracy", "value": 0.8, "interval": [0.7, 0.9], "n": 90}
CURE = {"severity": "critical", "fix": {"text": "Lower the rate.", "set": {"train.lr": 0.001}}}


def summary(status, recall=None, checks=(), **fields):
    known = {
        "run_id": "0123456789abcdef",
        "status": status,
        "model_uri": "models:/my cells/2" if status in ("promoted", "registered") else None,
        "heads": [HEAD | {"by_class": {"common": 1.0, "rare": recall}}] if recall else [],
        "verification": {"gain": None, "checks": [{"name": name, "result": result} for name, result in checks]},
    }
    return Summary.model_construct(**{"champion": None, "faults": [], "sites": []} | known | fields)


@pytest.mark.parametrize(
    ("ended", "commands"),
    [
        (summary("promoted", 0.9), ["predict 'models:/my cells/2' FOLDER"]),
        (summary("promoted", 0.6), ["suggest 'models:/my cells/2'", "predict"]),
        (summary("promoted"), ["suggest"]),
        (summary("registered", 0.9), ["promote 'models:/my cells/2'"]),
        (summary("rejected", 0.9, [("gain", "fail")]), ["run 01234567 --set train.steps=300"]),
        (summary("rejected", 0.9, [("gain", "inconclusive")]), ["run 01234567 --set data.holdout=0.4"]),
        (summary("aborted", faults=[CURE]), ["run 01234567 --set train.lr=0.001"]),
        (summary("failed"), ["run --resume 01234567"]),
    ],
)
def test_every_ending_has_its_next_command(ended, commands):
    steps = next_steps(ended, load_config("digits", {"train.steps": 100, "data.holdout": 0.2}))
    for step, start in zip(steps, commands, strict=True):
        assert step.command.startswith(f"jepaflow {start}") and shlex.split(step.command)


@pytest.mark.parametrize(("metric", "weakest"), [("balanced_accuracy", "south: 50.0%"), ("mae", "north: 0.9")])
def test_the_weakest_class_and_site_are_named(metric, weakest):
    scores = {"north": 0.9, "south": 0.5, "withheld": None}
    sites = [{"name": name, "uses": "shared", "metric": metric, "scores": {"shared": scores[name]}} for name in scores]
    told = dict(answers(summary("promoted", 0.6, sites=sites, baselines=[{"name": "raw input", "value": 0.4}])))
    assert told["How good"].startswith("80.0% balanced accuracy (95% interval 70.0% to 90.0%)")
    assert (told["Against"], told["Weakest classes"][:10]) == ("raw input 40.0%.", "rare (60% ")
    assert told["Weakest site"].startswith(weakest)
