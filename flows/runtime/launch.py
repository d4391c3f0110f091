"""Starting the main flow from a command or from Python."""

import contextlib
import contextvars
import importlib
import sys
import time
from typing import Any

from jepaflow.configs.loading import ConfigSource, Overrides, load_config
from jepaflow.configs.schema import Config
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.workspace import RunFolder, Workspace
from jepaflow.flows.runtime.executors.registry import executor_for
from jepaflow.flows.runtime.session import outcome, prefect_session
from jepaflow.tasks.cleanup.webhook import webhook_url
from jepaflow.tasks.run.summary import Summary
from jepaflow.tasks.tracking.client import check_registry, mlflow_client

_began: contextvars.ContextVar[float | None] = contextvars.ContextVar("began", default=None)


def start(config: Config, if_changed: bool = False) -> Summary:
    """A rejected or aborted run returns its summary; a failed one raises, with `run_folder` on the exception."""
    check_startable(config)
    return _launch(config, None, if_changed)


def start_fit(model: str, paths: list[tuple[str, Any]], overrides: Overrides) -> Summary:
    """Its config is the model's, so it is read while Prefect starts."""
    resolved: list[tuple[str, Config]] = []

    def read_model() -> None:
        importlib.import_module("jepaflow.flows.fit")
        from jepaflow.tasks.registry.fitting import requested_fit

        resolved.append(requested_fit(model, paths, overrides))

    check_registry()
    print("Starting Prefect and MLflow…", file=sys.stderr)
    with contextlib.ExitStack() as stack:
        stack.callback(_began.reset, _began.set(time.time()))
        stack.enter_context(prefect_session(read_model))
        from jepaflow.flows.fit import fit

        ((uri, config),) = resolved
        webhook_url(config.notify)
        stack.enter_context(executor_for(config, trains=False))
        return outcome(fit(uri, config, return_state=True))


def resume(folder: RunFolder) -> Summary:
    if summary := verdict_of(folder):
        print(f"Run {folder.id} had already finished, so nothing was resumed. This is its verdict.", file=sys.stderr)
        return summary
    return _launch(load_config(folder.config), folder, if_changed=False)


def verdict_of(folder: RunFolder) -> Summary | None:
    """None for a run that can be resumed."""
    if folder.is_live():
        raise InputError(f"run {folder.id} is still running. Wait for it, or stop it first.")
    summary = Summary.read(folder.summary) if folder.summary.exists() else None
    return summary if summary and summary.finished else None


def requested_config(config: ConfigSource, overrides: Overrides | None, resume: str | None) -> Config:
    """The config that the main flow's parameters stand for."""
    if resume:
        return load_config(Workspace.current().find_run(resume).config)
    return config if isinstance(config, Config) and not overrides else load_config(config, overrides or ())


def start_time() -> float:
    """When the command began, or now for a flow that Prefect started."""
    return _began.get() or time.time()


def check_startable(config: Config) -> None:
    check_registry()
    webhook_url(config.notify)
    if config.data.source is None and isinstance(config.federation.sites, int):
        raise InputError("data.source: is not set. Give the data with --data PATH.")


def _launch(config: Config, resumed: RunFolder | None, if_changed: bool) -> Summary:
    def load_libraries() -> None:
        stack.enter_context(executor_for(config))  # first, since it may fork
        importlib.import_module("jepaflow.flows.pretrain")
        mlflow_client()
        if resumed:
            _warn_of_other_hardware(resumed)

    print("Starting Prefect, MLflow and the site workers…", file=sys.stderr)
    with contextlib.ExitStack() as stack:
        stack.callback(_began.reset, _began.set(time.time()))
        stack.enter_context(prefect_session(load_libraries))
        from jepaflow.flows.pretrain import pretrain

        return outcome(pretrain(config, None, if_changed, resumed.id if resumed else None, return_state=True))


def _warn_of_other_hardware(folder: RunFolder) -> None:
    from jepaflow.tasks.run.description import load_run
    from jepaflow.tasks.training.environment import current_environment

    run = load_run(folder)
    then, now = run.environment, current_environment(run.config, run.sites_a_round)
    if (then.processor, then.torch_build, then.release) != (now.processor, now.torch_build, now.release):
        print(
            f"The run began on {then.processor} with torch {then.torch_build} and jepaflow {then.release}. It will go "
            "on here, but its weights may not be bit for bit those of an unbroken run.",
            file=sys.stderr,
        )
