"""Starting the main flow from a command or from Python."""

import importlib
import sys
import time

from jepaflow.configs.errors import InputError
from jepaflow.configs.loading import load_config
from jepaflow.configs.schema import Config
from jepaflow.configs.workspace import RunFolder
from jepaflow.flows.runtime.session import prefect_session
from jepaflow.flows.runtime.workers import site_workers
from jepaflow.tasks.tracking.summary import Summary


def start(config: Config) -> Summary:
    """A rejected or aborted run returns its summary; a failed one raises, with `run_folder` on the exception."""
    check_sources(config)
    return _launch(config, None)


def resume(folder: RunFolder) -> Summary:
    if folder.is_live():
        raise InputError(f"run {folder.id} is still running. Wait for it, or stop it first.")
    if folder.summary.exists() and (summary := Summary.read(folder.summary)).status not in ("failed", "aborted"):
        print(f"Run {folder.id} had already finished, so nothing was resumed. This is its verdict.", file=sys.stderr)
        return summary
    return _launch(load_config(folder.config), folder)


def check_sources(config: Config) -> None:
    if config.data.source is None and isinstance(config.federation.sites, int):
        raise InputError("data.source: is not set. Give the data with --data PATH.")


def _launch(config: Config, resumed: RunFolder | None) -> Summary:
    def load_libraries() -> None:
        importlib.import_module("jepaflow.flows.pretrain")
        importlib.import_module("jepaflow.tasks.tracking.client").mlflow_client()
        if resumed:
            _warn_of_other_hardware(resumed)

    began = time.time()
    print("Starting Prefect, MLflow and the site workers…", file=sys.stderr)
    with site_workers(), prefect_session(load_libraries):
        from jepaflow.flows.pretrain import pretrain

        state = pretrain(config, resumed.id if resumed else None, began, return_state=True)
        result = state.result(raise_on_failure=False)
    if isinstance(result, BaseException):
        raise result
    assert isinstance(result, Summary)
    return result


def _warn_of_other_hardware(folder: RunFolder) -> None:
    from jepaflow.tasks.federation.run import load_run
    from jepaflow.tasks.training.environment import current_environment

    run = load_run(folder)
    then, now = run.environment, current_environment(run.config, run.sites_a_round)
    if (then.processor, then.torch_build, then.release) != (now.processor, now.torch_build, now.release):
        print(
            f"The run began on {then.processor} with torch {then.torch_build} and jepaflow {then.release}. It will go "
            "on here, but its weights may not be bit for bit those of an unbroken run.",
            file=sys.stderr,
        )
