"""MLflow's model registry: adding versions, and finding them by URI."""

import contextlib
import json
import os
import re
import tempfile
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import torch

from jepaflow.configs.paths import URI
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.names import suggestion
from jepaflow.configs.support.retries import retry_on_outage
from jepaflow.configs.support.workspace import Workspace
from jepaflow.models.encoders.hub import HUGGING_FACE
from jepaflow.tasks.registry.card import CARD, StoredModel
from jepaflow.tasks.registry.packaging import CONTENTS, check_copy, check_load_back, has_programs_of, save_model
from jepaflow.tasks.registry.published import load_published
from jepaflow.tasks.registry.to_safetensors import load_export
from jepaflow.tasks.remote.site_models import check_signature, delivered_to_sites, delivered_version
from jepaflow.tasks.tracking.client import ignoring, mlflow_client, tracking_uri, workspace_uri
from jepaflow.tasks.tracking.database import stored_version

REGISTERED = re.compile(r"models:/([^/@]+)(?:@(.+)|/(\d+|latest))")
LOGGED = re.compile(r"runs:/(\w+)/(.+)")


def add_version(name: str, model: StoredModel, samples: torch.Tensor, scratch: Path, refits: str | None = None) -> int:
    """Store the model, load it back, and only then register it. A resumed run finds the version that it made.

    `refits` names the model whose encoder it has, if it only has new heads.
    """
    client, card = mlflow_client(), model.card
    if existing := _version_of_run(card.run_id):
        return int(existing.version)
    source = f"{client.get_run(card.run_id).info.artifact_uri}/model"
    scratch.mkdir(exist_ok=True)
    with contextlib.ExitStack() as stack:
        parent = stack.enter_context(_opened(refits)) if refits else None
        like = parent if parent and has_programs_of(parent, card) else None
        saved = save_model(model, Path(stack.enter_context(tempfile.TemporaryDirectory(dir=scratch))), like)
        client.log_artifacts(card.run_id, str(saved), "model")
        back = stack.enter_context(_downloaded(source))
        if like:
            check_copy(back, saved)
        else:
            check_load_back(back, model, samples)
    # What fills the Models column of MLflow's list of runs.
    logged = {"run_id": card.run_id, "artifact_path": "model", "flavors": {"python_function": {}}}
    logged |= {"utc_time_created": f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S.%f}"}
    client.set_tag(card.run_id, "mlflow.log-model.history", json.dumps([logged]))
    with ignoring("RESOURCE_ALREADY_EXISTS"):
        client.create_registered_model(name)
    tags = card.model_dump(include={"objective", "encoder", "pooling", "weights_hash", "journal_head"})
    tags |= {"started_from": card.started_from} if card.started_from else {}
    if card.published:
        tags |= {f"published.{key}": value for key, value in card.published if value}

    def create() -> Any:  # tried again after an outage, which may have taken only the answer
        found = _version_of_run(card.run_id)
        return found or client.create_model_version(name, source, card.run_id, tags)

    return int(retry_on_outage("MLflow", create).version)


def registered_head(run_id: str) -> str | None:
    """The journal's head as the run's registered version has it, if there is one."""
    version = _version_of_run(run_id)
    return version.tags.get("journal_head") if version else None


def load_model(uri: str) -> StoredModel:
    """`uri` is `models:/NAME@ALIAS`, `models:/NAME/VERSION`, `runs:/RUN/model`, `hf:ID`, a downloaded model's
    folder, or a safetensors file from `export`."""
    if uri.startswith(HUGGING_FACE):
        return load_published(uri)
    if uri.lower().endswith(".safetensors") and not URI.match(uri):
        return load_export(Path(uri))
    if delivered := _delivered(uri):
        check_signature(delivered)
        return StoredModel.read(delivered)
    if (Path(uri) / CARD).is_file():  # a site's own
        return StoredModel.read(Path(uri))
    with _opened(uri) as folder:
        if not (folder / CONTENTS / CARD).exists():
            raise InputError(f"{uri}: is not a model that jepaflow made. `jepaflow runs` lists those that are.")
        return StoredModel.read(folder / CONTENTS)


def find_version(uri: str) -> tuple[str, int]:
    if not (parts := REGISTERED.fullmatch(uri)):
        raise InputError(f"{uri}: is not a model URI. Write it as models:/NAME@champion or models:/NAME/VERSION.")
    (name, alias, number), client = parts.groups(), _client_with_models(uri)
    with ignoring("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
        if number == "latest":
            number = max((int(each.version) for each in client.get_registered_model(name).latest_versions), default=1)
        found = client.get_model_version_by_alias(name, alias) if alias else client.get_model_version(name, number)
        return name, int(found.version)
    require_model(name, uri)
    raise InputError(f"{uri}: {name} has no such {'alias' if alias else 'version'}. See `jepaflow runs`.")


def require_model(name: str, written: str) -> None:
    client = _client_with_models(written)
    with ignoring("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
        client.get_registered_model(name)
        return
    names = [model.name for model in client.search_registered_models()]
    raise InputError(f"{written}: there is no such model. {suggestion(name, names) if names else 'Train one first.'}")


def pinned(uri: str) -> str:
    """A URI that will name the same model tomorrow."""
    if delivered := _delivered(uri):
        return f"models:/{unquote(delivered.parent.name)}/{delivered.name}"
    return uri if LOGGED.fullmatch(uri) else "models:/{}/{}".format(*find_version(uri))


def _delivered(uri: str) -> Path | None:
    """At a remote site, a name that its own registry does not have stands for the model that it was sent."""
    if not ((parts := REGISTERED.fullmatch(uri)) and (folders := delivered_to_sites(parts[1]))):
        return None
    with contextlib.suppress(InputError):
        require_model(parts[1], uri)
        return None
    return delivered_version(uri, folders, parts[2], parts[3])


def _source(uri: str) -> str:
    if not (logged := LOGGED.fullmatch(uri)):
        name, version = find_version(uri)
        return mlflow_client().get_model_version_download_uri(name, str(version))
    client = _client_with_models(uri)
    with ignoring("RESOURCE_DOES_NOT_EXIST"):
        if client.list_artifacts(logged[1], logged[2]):
            return f"{client.get_run(logged[1]).info.artifact_uri}/{logged[2]}"
    raise InputError(f"{uri}: there is no such run, or it has no such model. `jepaflow runs` lists the models.")


def _client_with_models(uri: str) -> Any:
    """Looking for a model must not leave an empty workspace behind."""
    workspace = Workspace.current()
    if tracking_uri() == workspace_uri() and not workspace.mlflow_database.exists():
        raise InputError(f"{uri}: there are no models in {workspace.path}. Train one, or set JEPAFLOW_WORKSPACE.")
    return mlflow_client()


def _version_of_run(run_id: str) -> Any:
    return next(iter(mlflow_client().search_model_versions(f"run_id = '{run_id}'")), None)


def _opened(uri: str) -> contextlib.AbstractContextManager[Path]:
    folder, parts = Path(uri) if Path(uri).is_dir() else None, REGISTERED.fullmatch(uri)
    if parts and tracking_uri() == workspace_uri() and not os.environ.get("MLFLOW_REGISTRY_URI"):
        folder = stored_version(Workspace.current(), *parts.groups())
    return contextlib.nullcontext(folder) if folder else _downloaded(_source(uri))


@contextlib.contextmanager
def _downloaded(source: str) -> Iterator[Path]:
    from mlflow.artifacts import download_artifacts

    with tempfile.TemporaryDirectory() as folder:
        yield Path(
            retry_on_outage("MLflow", lambda: download_artifacts(source, dst_path=folder, tracking_uri=tracking_uri()))
        )
