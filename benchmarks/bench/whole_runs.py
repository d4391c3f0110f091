"""Whole commands from an empty workspace: the default run, and what ten minutes buy."""

import contextlib
from collections.abc import Iterator

from commands import empty_workspace, measure, settings

from bench.overhead import training_seconds
from bench.start_up import ROOT, import_seconds
from bench.stored_run import after_round, untrained
from jepaflow.configs.support.workspace import RunFolder, Workspace

EXAMPLES = ROOT / "docs/examples"
EUROSAT = ROOT.parent / "shared/data/eurosat/images"
PROBE_KEYS = ("kind", "n", "trained", "untrained", "raw", "interval")


@contextlib.contextmanager
def whole_run(*arguments: str) -> Iterator[tuple[dict, RunFolder]]:
    with empty_workspace():
        command = measure(["run", *arguments])
        summary = command.summary
        figures = {"seconds": command.seconds, "gigabytes": command.gigabytes, "status": summary["status"]}
        figures["rounds"], figures["served"] = summary["seconds"]["training"], summary["heads"][0]["value"]
        figures["probes"] = [{key: probe[key] for key in PROBE_KEYS} for probe in summary["probes"]]
        figures["findings"] = [finding["cause"] for finding in summary["faults"] if finding["severity"] != "info"]
        yield figures, Workspace.current().find_run("last")


def demo() -> dict:
    runs = []
    for seed in range(3):
        with whole_run(*settings(f"seed={seed}")) as (figures, _):
            runs.append(figures)
    return {"runs": runs, "imports": import_seconds("torch, mlflow, prefect")}


def on_fashion(folder: RunFolder) -> dict:
    return {"trained": after_round(folder, -1), "untrained": untrained(folder)}


def fashion() -> dict:
    with whole_run(str(EXAMPLES / "fashion-mnist-long.yaml")) as (figures, folder):
        return figures | on_fashion(folder) | {"training": training_seconds(folder)}


def ijepa() -> dict:
    with whole_run(str(EXAMPLES / "ijepa-cpu.yaml")) as (figures, folder):
        return figures | on_fashion(folder)


def eurosat() -> dict:
    with whole_run(str(EXAMPLES / "eurosat.yaml"), "--data", str(EUROSAT)) as (figures, _):
        return figures
