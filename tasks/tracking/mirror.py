"""MLflow as a mirror of the run's folder.

Each metric carries its round's time from the journal, and MLflow keeps one copy of identical points, so anything may be
sent again: after an outage, or on resume.
"""

import functools
import importlib.metadata
import json
import math
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jepaflow.configs.schema import Config
from jepaflow.configs.support.credentials import without_credentials
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.retries import patience, retry_on_outage
from jepaflow.configs.support.text import listed, markdown_text
from jepaflow.configs.support.workspace import RunFolder, Workspace
from jepaflow.tasks.run.description import Run, finetuning_folder, load_run
from jepaflow.tasks.run.journal import RoundEvaluation, RoundRecord, read_journal
from jepaflow.tasks.run.summary import Summary, figure, run_title, score_in_words
from jepaflow.tasks.sharding.store import Store, check_store
from jepaflow.tasks.tracking.client import (
    FLOW_RUN_URL,
    SERVER,
    TRAINING_QUERY,
    experiment_id,
    ignoring,
    key_part,
    mlflow_client,
    save_view,
)

if TYPE_CHECKING:
    from mlflow.entities import DatasetInput, Param

LONGEST_VALUE, MAX_NAME = 6000, 200
# Of a label with more classes, those with the lowest recall become metrics. The summary has all.
MAX_RECALLS = 100
# Seconds that a run which has failed waits for MLflow. What is not sent then goes with its resume.
PARTING_PATIENCE = 10.0


def create_mlflow_run(run: Run) -> str:
    client, config = mlflow_client(), run.config
    for key, url in (("sharding.store", config.sharding.store), ("tracking.artifacts", config.tracking.artifacts)):
        if url:
            check_store(url, key)
    experiment = experiment_id(config.experiment, config.tracking.artifacts)
    save_view(experiment)
    run_id = client.create_run(experiment, tags=config_tags(config), run_name=config.tracking.run_name).info.run_id
    facts = {
        "parameter_count": run.parameters,
        "data_fingerprint": run.data.fingerprint,
        "code_version": " ".join(_code_version().values()),
        "local_steps": run.local_steps,
        "environment": run.environment.model_dump(),
    }
    client.log_batch(run_id, params=config_params(config, facts))
    client.log_inputs(run_id, [_data_set(run)])
    return run_id


def _data_set(run: Run) -> "DatasetInput":
    from mlflow.entities import Dataset, DatasetInput, InputTag

    source, sites = run.config.data.source, run.data.sites
    places = [] if run.config.federation.named else [source] if isinstance(source, str) else source or []
    name = listed([Path(str(place)).name for place in places] or [site.name for site in sites], 3)[:MAX_NAME]
    where = json.dumps({"uri": _value(", ".join(map(str, places)))})
    profile = json.dumps({"num_rows": sum(site.train.count + site.holdout.count for site in sites)})
    found = Dataset(name, run.data.fingerprint[:8], "local", where, profile=profile)
    return DatasetInput(found, [InputTag("mlflow.data.context", "training")])


def config_tags(config: Config) -> dict[str, str]:
    tags = {".".join(map(key_part, key.split("."))): _value(str(value)) for key, value in config.tracking.tags.items()}
    return tags | _code_version()


def config_params(config: Config, facts: Mapping[str, Any]) -> list["Param"]:
    from mlflow.entities import Param

    return [Param(key, _value(value)) for key, value in _flatten(config.model_dump(mode="json") | dict(facts))]


def mark_interrupted_runs(workspace: Workspace) -> None:
    """A process that was killed outright could not say so itself."""
    client = mlflow_client()
    for folder in workspace.runs():
        if not folder.summary.exists() and not folder.is_live():
            with ignoring("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):  # tracked elsewhere, or deleted
                if client.get_run(folder.id).info.status == "RUNNING":
                    client.set_tag(folder.id, "status", "interrupted")
                    client.set_terminated(folder.id, "KILLED")


class Mirror:
    def __init__(self, folder: RunFolder, links: Mapping[str, str]) -> None:
        self._folder, self._run, self._client = folder, load_run(folder), mlflow_client()
        self._flow_run_url = links.get(FLOW_RUN_URL)
        self._rounds_sent = 0
        self._evaluations_sent: set[Path] = set()
        self._warned = False
        self._sender: threading.Thread | None = None
        with ignoring("RESOURCE_DOES_NOT_EXIST"):
            if self._client.get_run(folder.id).info.lifecycle_stage == "active":
                self._open(links)
                return
        raise InputError(f"run {folder.id}: MLflow does not have it. Restore it, or set MLFLOW_TRACKING_URI as it was.")

    def _open(self, links: Mapping[str, str]) -> None:
        folder = self._folder
        self._client.update_run(folder.id, "RUNNING", self._name())
        self._tag({**links, "status": "running"})
        self._client.log_artifact(folder.id, str(folder.config))

    def _name(self, summary: Summary | None = None) -> str:
        """The verdict comes first, since the default list of runs shows no tag, and only the start of a name."""
        config = self._run.config
        title = config.tracking.run_name or run_title(config.name[:MAX_NAME], self._folder.id)
        if not summary or config.tracking.run_name:
            return title
        score = f" {figure(head['value'], head['metric'])}" if (head := next(iter(summary.heads), None)) else ""
        return f"{summary.status}{score} · {title}"

    def _description(self, summary: Summary) -> str:
        experiment = self._client.get_run(summary.run_id).info.experiment_id
        report = f"#/experiments/{experiment}/runs/{summary.run_id}/artifacts/report.html?{TRAINING_QUERY}"
        links = {"Report": report, "Flow run in Prefect": self._flow_run_url}
        reason = markdown_text(f"{summary.status.capitalize()}: {summary.reason}"[: LONGEST_VALUE // 6])
        return f"{reason}\n\n" + " · ".join(f"[{name}]({url})" for name, url in links.items() if url)

    def keep_up(self) -> None:
        """Never waits, so training goes on through an outage. What could not be sent goes with a later round."""
        if not (self._sender and self._sender.is_alive()):
            self._sender = threading.Thread(target=self._try_to_send, daemon=True)
            self._sender.start()

    def _try_to_send(self) -> None:
        try:
            retry_on_outage(SERVER, self._send_metrics, seconds=0)
        except Exception as error:
            if not self._warned:
                why = without_credentials(str(error))[:200]
                print(f"{why}. Training goes on, and its metrics will follow.", file=sys.stderr)
            self._warned = True
        else:
            self._warned = False

    def close(self, summary: Summary, interrupted: bool) -> None:
        seconds = min(patience(), PARTING_PATIENCE) if summary.status == "failed" else patience()
        if self._sender:
            self._sender.join(min(seconds, threading.TIMEOUT_MAX))
        retry_on_outage(SERVER, lambda: self._close(summary, interrupted), seconds)

    def _close(self, summary: Summary, interrupted: bool) -> None:
        folder, client = self._folder, self._client
        # What failed may be the store.
        if (history := self._send_metrics()) and summary.status != "failed":
            manifest = Store(str(folder.store)).manifest(history[-1].result)
            client.log_text(folder.id, manifest.model_dump_json(indent=1), "manifest.json")
            self._log(history[-1], _final_metrics(summary))
            for record in read_journal(finetuning_folder(folder))[1:]:
                self._log(record, {"finetuning/loss": record.metrics.get("loss")})
        client.log_text(folder.id, summary.model_dump_json(indent=1), "summary.json")
        for path in (folder.report, folder.faults):
            client.log_artifact(folder.id, str(path))
        causes = [finding["cause"] for finding in summary.faults if finding["severity"] != "info"]
        tags = {
            "status": summary.status,
            "reason": summary.reason,
            "top_cause": causes[0] if causes else "none",
            "mlflow.note.content": self._description(summary),
        }
        tags |= {"score": score_in_words(summary.heads[0], interval=False)} if summary.heads else {}
        self._tag(tags | {key: summary[key] for key in ("weights_hash", "journal_head", "model_uri") if summary[key]})
        if summary.rejections:
            client.log_text(folder.id, json.dumps(summary.rejections, indent=1), "rejections.json")
        client.update_run(folder.id, name=self._name(summary))
        client.set_terminated(folder.id, "KILLED" if interrupted else "FINISHED" if summary.passed else "FAILED")

    def mark_failed(self) -> None:
        retry_on_outage(SERVER, lambda: self._client.set_terminated(self._folder.id, "FAILED"), seconds=0)

    def _send_metrics(self) -> list[RoundRecord]:
        history = read_journal(self._folder)
        for record in history[self._rounds_sent :]:
            # A stopped round is tried again on resume, and would then have two values.
            if record.entries and record.outcome != "stopped":
                self._log(record, self._round_metrics(record))
            self._rounds_sent += 1
        for record in history:
            path = self._folder.evaluation(record.round)
            if path not in self._evaluations_sent and path.exists():
                self._log(record, RoundEvaluation.read(path).metrics)
                self._evaluations_sent.add(path)
        return history

    def _round_metrics(self, record: RoundRecord) -> dict[str, float]:
        metrics = {f"train/{name}": value for name, value in record.metrics.items()} | {
            "federation/round": record.round,
            "federation/seconds": record.seconds,
            "federation/accepted": sum(entry.accepted for entry in record.entries),
            "federation/rejected": sum(not entry.accepted for entry in record.entries),
            "federation/rolled_back": record.outcome == "rolled_back",
            "federation/bytes_up": sum(entry.bytes_up for entry in record.entries),
        }
        for entry in record.entries if len(self._run.data.sites) > 1 else ():
            site = key_part(self._run.data.sites[entry.site].name)
            reported = entry.reply.metrics | {"accepted": entry.accepted}
            metrics |= {f"sites/{site}/{key_part(name)}": value for name, value in reported.items()}
        return metrics

    def _log(self, record: RoundRecord, values: Mapping[str, float | None]) -> None:
        from mlflow.entities import Metric

        finite = {key: float(value) for key, value in values.items() if value is not None and math.isfinite(value)}
        points = [Metric(key, value, int(record.time * 1000), record.samples_seen) for key, value in finite.items()]
        self._client.log_batch(self._folder.id, metrics=points)

    def _tag(self, tags: Mapping[str, str]) -> None:
        from mlflow.entities import RunTag

        self._client.log_batch(self._folder.id, tags=[RunTag(key, _value(text)) for key, text in tags.items()])


def _final_metrics(summary: Summary) -> dict[str, float | None]:
    if not summary.verification["checks"] or summary.status == "aborted":
        return {}
    gain = summary.verification["gain"]
    sides = {"trained": "ours", "untrained": "theirs", "gain": "gain"}
    metrics = {f"gate/{name}": gain[key] for name, key in sides.items()} if gain else {}
    for probe in summary.probes:
        prefix = f"probe/{key_part(probe['target'])}/{probe['kind']}"
        metrics |= {f"{prefix}/{side}": probe[side] for side in ("trained", "untrained", "raw")}
    metrics |= {head["metric"]: head["value"] for head in summary.heads[:1]}
    for head in summary.heads:
        prefix = f"head/{key_part(head['target'])}"
        metrics[f"{prefix}/{head['metric']}"] = head["value"]
        lowest = sorted(head["by_class"].items(), key=lambda each: each[1])[:MAX_RECALLS]
        metrics |= {f"{prefix}/recall/{key_part(name)}": recall for name, recall in lowest}
    metrics |= {f"baseline/{key_part(each['name'].replace(' ', '_'))}": each["value"] for each in summary.baselines}
    for site in summary.sites:
        metrics |= {f"sites/{key_part(site['name'])}/score/{model}": score for model, score in site["scores"].items()}
    for attribute, values in summary.recoverability.items():
        metrics[f"recoverability/{key_part(attribute)}"] = values["energy_ratio"]
    return metrics | {"spectral/cka_champion": (summary.champion or {}).get("cka")}


def _value(text: str) -> str:
    return without_credentials(text)[:LONGEST_VALUE]


def _flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            yield from _flatten(value, f"{prefix}{key_part(key)}.")
        else:
            yield prefix + key_part(key), value if isinstance(value, str) else json.dumps(value)


@functools.cache
def _code_version() -> dict[str, str]:
    """The release, and the commit too for a checkout or an install from git."""
    distribution = importlib.metadata.distribution("jepaflow")
    commit = json.loads(distribution.read_text("direct_url.json") or "{}").get("vcs_info", {}).get("commit_id")
    root = Path(__file__).resolve().parents[2]
    if not commit and (root / ".git").exists():
        describe = ["git", "-C", str(root), "describe", "--always", "--dirty", "--abbrev=40"]
        try:
            commit = subprocess.run(describe, capture_output=True, text=True, check=True).stdout.strip()
        except (OSError, subprocess.CalledProcessError):
            commit = None
    return {"jepaflow.version": distribution.version} | ({"mlflow.source.git.commit": commit} if commit else {})
