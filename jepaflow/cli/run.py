"""`jepaflow run` and `jepaflow config`."""

from typing import Annotated

from cyclopts import Parameter

from jepaflow.cli.result import DONE, FAILED, FAILED_CHECKS, Result
from jepaflow.configs.errors import InputError

Repeated = Annotated[tuple[str, ...], Parameter(json_list=False)]
EXIT_CODES = {"rejected": FAILED_CHECKS, "aborted": FAILED_CHECKS, "failed": FAILED}


def run(
    config: str | None = None,
    /,
    *,
    data: Repeated = (),
    set: Repeated = (),
    dry_run: bool = False,
    if_changed: bool = False,
    resume: str | None = None,
) -> Result:
    """Train an encoder, verify it and register it.

    Parameters
    ----------
    config
        A preset (digits, images, fashion-mnist, ijepa, ecg-ppg, spectral), a YAML file, or an earlier run.
    data
        The data: a folder or a file. May be repeated.
    set
        KEY=VALUE, with a YAML value, such as train.lr=1e-3. May be repeated.
    dry_run
        Show what would be trained, and how long it should take.
    if_changed
        For cron: skip the run if config, data and labels are as last time, and leave files still being written.
    resume
        Go on with a run that was interrupted: its id, or `last`.
    """
    from jepaflow import running
    from jepaflow.cli.verdict import verdict
    from jepaflow.tasks.tracking.summary import Summary

    if dry_run:
        if resume:
            raise InputError("--dry-run is for a new run. Leave out --resume.")
        resolved = running.resolve_config(config, data, set)
        from jepaflow.flows.runtime.preview import preview

        plan = preview(resolved)
        return Result(plan, "\n".join(plan["notes"]))
    try:
        summary = running.run(config, data=data, set=set, resume=resume, if_changed=if_changed)
    except BaseException as error:
        folder = getattr(error, "run_folder", None)
        if folder is None or not folder.summary.exists():
            raise
        summary = Summary.read(folder.summary)
    return Result(summary.model_dump(), verdict(summary), EXIT_CODES.get(summary.status, DONE))


def config(config: str | None = None, /, *, data: Repeated = (), set: Repeated = ()) -> Result:
    """Check a config, and print it with every default filled in.

    Parameters
    ----------
    config
        A preset, a YAML file, or an earlier run.
    data
        The data: a folder or a file. May be repeated.
    set
        KEY=VALUE, with a YAML value. May be repeated.
    """
    from jepaflow.configs.loading import config_yaml
    from jepaflow.running import resolve_config

    resolved = resolve_config(config, data, set)
    return Result(resolved.model_dump(mode="json"), config_yaml(resolved).rstrip())
