"""Where jepaflow keeps its state."""

import functools
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from jepaflow.configs.support.errors import InputError, IntegrityError
from jepaflow.configs.support.files import is_locked

TELEMETRY_OFF = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "ORT_DISABLE_TELEMETRY": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "RAY_USAGE_STATS_ENABLED": "0",
}


def turn_telemetry_off() -> None:
    """Call before importing Prefect or MLflow. What the user set stays."""
    for name, value in TELEMETRY_OFF.items():
        os.environ.setdefault(name, value)


@functools.lru_cache(maxsize=16)
def _store_url(start: Path, _version: int) -> str | None:
    try:
        return json.loads(start.read_bytes())["config"]["sharding"].get("store")
    except (ValueError, LookupError, TypeError):
        raise IntegrityError(f"{start}: damaged, so it does not say where the run's shards are.") from None


@dataclass(frozen=True)
class RunFolder:
    """The files of one run. The folder's name is the run's id, here and in MLflow."""

    path: Path

    @property
    def id(self) -> str:
        return self.path.name

    @property
    def start(self) -> Path:
        return self.path / "run.json"

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def journal(self) -> Path:
        return self.path / "journal"

    @property
    def url(self) -> str | None:
        """What holds the run's stores, if `sharding.store` took them out of this folder."""
        url = _store_url(self.start, self.start.stat().st_mtime_ns) if self.start.exists() else None
        return url and f"{url.rstrip('/')}/{self.id}"

    @property
    def store(self) -> Path | str:
        return self._stored("store")

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def faults(self) -> Path:
        return self.path / "faults.json"

    @property
    def lock(self) -> Path:
        return self.path / "lock"

    @property
    def scratch(self) -> Path:
        return self.path / "scratch"

    def site_store(self, site: int) -> Path | str:
        return self._stored(f"sites/{site}/store")

    def site_model(self, site: int) -> Path:
        return self.path / "sites" / str(site) / "model"

    def trace(self, site: int, round_number: int) -> Path:
        return self.path / "sites" / str(site) / "traces" / f"round-{round_number:05}.json"

    def evaluation(self, round_number: int) -> Path:
        return self.path / "evaluations" / f"round-{round_number:05}.json"

    def is_live(self) -> bool:
        return is_locked(self.lock)

    def _stored(self, name: str) -> Path | str:
        return f"{url}/{name}" if (url := self.url) else self.path / name


@dataclass(frozen=True)
class Workspace:
    path: Path

    @classmethod
    def current(cls) -> "Workspace":
        path = Path(os.environ.get("JEPAFLOW_WORKSPACE") or ".jepaflow").expanduser().resolve()
        if path.is_file():
            raise InputError(f"{path}: the workspace must be a folder. Set JEPAFLOW_WORKSPACE to one.")
        # MLflow and Prefect put the path in database URLs, where these would mean another file.
        if escape := re.search(r"\?|%[0-9a-fA-F]{2}", str(path)):
            raise InputError(f"{path}: a workspace's path cannot hold {escape[0]!r}. Set JEPAFLOW_WORKSPACE elsewhere.")
        return cls(path)

    def place(self, name: str) -> Path:
        """Where to write `name`. The first use creates the workspace, for its owner alone."""
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        return self.path / name

    def cached(self, stored: str) -> Path:
        """A file of the cache, by a path that may be from before the workspace was moved or copied."""
        here = self.path / "cache" / stored.rpartition("/cache/")[2]
        return here if here.is_file() else Path(stored)

    @property
    def secret(self) -> Path:
        return self.path / "secret"

    @property
    def cache(self) -> Path:
        return self.place("cache")

    @property
    def frozen(self) -> Path:
        return self.place("frozen")

    @property
    def features(self) -> Path:
        return self.cache / "features" / "v1"

    @property
    def prefect(self) -> Path:
        return self.place("prefect")

    @property
    def mlflow_database(self) -> Path:
        return self.path / "mlflow.db"

    @property
    def mlflow_artifacts(self) -> Path:
        return self.path / "artifacts"

    def lock(self, name: str) -> Path:
        return self.place("locks") / name

    def run_folder(self, run_id: str) -> RunFolder:
        return RunFolder(self.path / "runs" / run_id)

    def runs(self) -> list[RunFolder]:
        """Newest first."""
        starts = sorted(self.path.glob("runs/*/run.json"), key=lambda start: start.stat().st_mtime_ns, reverse=True)
        return [RunFolder(start.parent) for start in starts]

    def matching_runs(self, name: str) -> list[RunFolder]:
        """`name` is `last`, a run's id, or the first six or more of its characters."""
        runs = self.runs()
        return runs[:1] if name == "last" else [run for run in runs if len(name) >= 6 and run.id.startswith(name)]

    def find_run(self, name: str) -> RunFolder:
        matches = self.matching_runs(name)
        if len(matches) != 1:
            problem = "more than one run starts so" if matches else "there is no such run"
            raise InputError(f"{name}: {problem} in {self.path}. `jepaflow runs` lists them.")
        return matches[0]
