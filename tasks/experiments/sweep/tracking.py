"""A sweep in MLflow: one run, with a child for each trial. The trials' files are the truth, and may be sent again."""

import contextlib
import math
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jepaflow.configs.support.files import write_atomically
from jepaflow.configs.support.retries import retry_on_outage
from jepaflow.tasks.experiments.sweep.plan import Plan, PlannedTrial
from jepaflow.tasks.experiments.sweep.summary import SweepSummary
from jepaflow.tasks.experiments.trial import TrialResult
from jepaflow.tasks.tracking.client import SERVER, experiment_id, ignoring, metric_points, mlflow_client
from jepaflow.tasks.tracking.mirror import LONGEST_VALUE, config_params, config_tags

PARENT_TAG, KEY_TAG = "mlflow.parentRunId", "trial_key"


class SweepMirror:
    """`children` are the ids of the trials that MLflow has whole, by their keys."""

    def __init__(self, plan: Plan, links: Mapping[str, str]) -> None:
        self._plan, self._client = plan, mlflow_client()
        self._experiment = experiment_id(plan.base.experiment, plan.base.tracking.artifacts)
        self._warned = False
        self._created: dict[str, str] = {}
        self.children: dict[str, str] = {}
        self.run_id = self._earlier_run() or self._new_run()
        self._client.update_run(self.run_id, status="RUNNING")
        for key, value in {**links, "status": "running"}.items():
            self._client.set_tag(self.run_id, key, value)

    def try_send(self, results: Mapping[str, TrialResult]) -> None:
        """Trials go on through an outage; what could not be sent goes with a later one."""
        try:
            retry_on_outage(SERVER, lambda: self.send(results), seconds=0)
        except Exception as error:
            if not self._warned:
                print(f"MLflow is not answering ({type(error).__name__}); trials will follow.", file=sys.stderr)
            self._warned = True

    def send(self, results: Mapping[str, TrialResult]) -> None:
        for planned in self._plan.trials:
            if planned.key in results and planned.key not in self.children:
                self.children[planned.key] = self._child(planned, results[planned.key])

    def close(self, summary: SweepSummary) -> None:
        client = self._client
        for path in (summary.curves, summary.best_config, Path(summary.sweep_dir, "summary.json")):
            if path:
                client.log_artifact(self.run_id, str(path))
        if summary.best and summary.best.validation:
            client.log_metric(self.run_id, f"best/{summary.score}", summary.best.validation.mean, timestamp=0)
        columns, rows = summary.table()
        lines = [summary.verdict(), "", *(" | ".join(row) for row in (columns, *rows))]
        self._describe(self.run_id, "\n".join(lines))
        self.end(summary.status)

    def end(self, status: str) -> None:
        self._client.set_tag(self.run_id, "status", status)
        self._client.set_terminated(self.run_id, {"failed": "FAILED", "interrupted": "KILLED"}.get(status, "FINISHED"))

    def abort(self, error: BaseException) -> None:
        """Without waiting: MLflow may be what broke."""
        with contextlib.suppress(Exception):
            retry_on_outage(
                SERVER, lambda: self.end("failed" if isinstance(error, Exception) else "interrupted"), seconds=0
            )

    def _earlier_run(self) -> str | None:
        """Children that were half sent, or whose trial will be run again, are deleted."""
        with ignoring("RESOURCE_DOES_NOT_EXIST"):  # tracked elsewhere
            run_id = self._plan.mlflow_run.read_text() if self._plan.mlflow_run.exists() else None
            if not run_id or self._client.get_run(run_id).info.lifecycle_stage != "active":
                return None
            kept, token = {planned.key for planned in self._plan.trials if planned.path.exists()}, None
            children: list[Any] = []
            while True:
                page = self._client.search_runs(
                    [self._experiment], f"tags.`{PARENT_TAG}` = '{run_id}'", page_token=token
                )
                children += page
                if not (token := page.token):
                    break
            for child in children:
                if child.info.status == "FINISHED" and (key := child.data.tags.get(KEY_TAG)) in kept:
                    self.children[key] = child.info.run_id
                else:
                    self._client.delete_run(child.info.run_id)
            return run_id
        return None

    def _new_run(self) -> str:
        base = self._plan.base
        name = base.tracking.run_name or f"sweep-{self._plan.folder.name}"
        run_id = self._client.create_run(self._experiment, tags=config_tags(base), run_name=name).info.run_id
        write_atomically(self._plan.mlflow_run, run_id)
        return run_id

    def _child(self, planned: PlannedTrial, result: TrialResult) -> str:
        client, trial, started = self._client, result.trial, int(result.started * 1000)
        tags = config_tags(planned.config) | {PARENT_TAG: self.run_id, KEY_TAG: planned.key, "status": result.status}
        tags |= {"weights_hash": result.weights_hash} if result.weights_hash else {}
        run_id = self._created.get(planned.key)  # an outage may have cut it short
        if run_id is None:
            run_id = client.create_run(self._experiment, started, tags, planned.name[:250]).info.run_id
            self._created[planned.key] = run_id
        points = []
        # On the trial's own clock, so that MLflow's relative time leaves evaluation out too.
        for each in trial.evaluations if trial else ():
            values = each.metrics | {"train/seconds": each.seconds, "train/cpu_seconds": each.cpu_seconds}
            if trial and each is trial.final and trial.target is not None:
                values |= {
                    "target/reached": math.isfinite(trial.steps_to_target),
                    "target/steps": trial.steps_to_target,
                }
                values |= {"target/seconds": trial.seconds_to_target}
            points += metric_points(values, started + int(each.seconds * 1000), each.step)
        facts = {"data_fingerprint": planned.data.fingerprint}
        client.log_batch(run_id, metrics=points, params=config_params(planned.config, facts))
        if text := result.error or "\n".join(trial.notes if trial else ()):
            self._describe(run_id, text)
        client.set_terminated(run_id, "FAILED" if result.error else "FINISHED", int(result.ended * 1000))
        return run_id

    def _describe(self, run_id: str, text: str) -> None:
        """Indented, it is shown as text and not read as Markdown."""
        note = "\n".join(f"    {line}" for line in text.splitlines())
        self._client.set_tag(run_id, "mlflow.note.content", note[:LONGEST_VALUE])
