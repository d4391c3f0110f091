"""MLflow's model registry: versions, and the `champion` alias."""

import contextlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from jepaflow.configs.errors import InputError
from jepaflow.configs.names import suggestion
from jepaflow.configs.workspace import Workspace
from jepaflow.tasks.tracking.card import CARD, StoredModel
from jepaflow.tasks.tracking.client import ignoring, mlflow_client, tracking_uri, workspace_uri
from jepaflow.tasks.tracking.packaging import CONTENTS, check_load_back, save_model

CHAMPION = "champion"


def add_version(name: str, model: StoredModel, samples: torch.Tensor, scratch: Path) -> str:
    """Store the model, load it back, and only then register it. A resumed run finds the version that it made."""
    client, card = mlflow_client(), model.card
    if existing := _version_of_run(card.run_id):
        return str(existing.version)
    source = f"{client.get_run(card.run_id).info.artifact_uri}/model"
    scratch.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        client.log_artifacts(card.run_id, str(save_model(model, Path(folder))), "model")
    with _downloaded(source) as folder_back:
        check_load_back(folder_back, model, samples)
    with ignoring("RESOURCE_ALREADY_EXISTS"):
        client.create_registered_model(name)
    tags = card.model_dump(include={"objective", "encoder", "pooling", "weights_hash", "journal_head"})
    description = f"A {card.encoder} encoder ({card.pooling} pooling), trained with {card.objective}."
    return str(client.create_model_version(name, source, card.run_id, tags, description=description).version)


def champion_version(name: str) -> str | None:
    version = mlflow_client().get_registered_model(name).aliases.get(CHAMPION)
    return None if version is None else str(version)


def crown(name: str, version: str) -> None:
    mlflow_client().set_registered_model_alias(name, CHAMPION, version)


def registered_head(run_id: str) -> str | None:
    """The journal's head as the run's registered version has it, if there is one."""
    version = _version_of_run(run_id)
    return version.tags.get("journal_head") if version else None


def load_model(uri: str) -> StoredModel:
    """`uri` is `models:/NAME@ALIAS`, `models:/NAME/VERSION`, `runs:/RUN/model`, or a downloaded model's folder."""
    with contextlib.nullcontext(Path(uri)) if Path(uri).is_dir() else _downloaded(_source(uri)) as folder:
        if not (folder / CONTENTS / CARD).exists():
            raise InputError(f"{uri}: is not a model that jepaflow made. `jepaflow runs` lists those that are.")
        return StoredModel.read(folder / CONTENTS)


def _source(uri: str) -> str:
    registered = re.fullmatch(r"models:/([^/@]+)(?:@(.+)|/(\d+|latest))", uri)
    logged = re.fullmatch(r"runs:/(\w+)/(.+)", uri)
    if not registered and not logged:
        raise InputError(f"{uri}: is not a model URI. Write it as models:/NAME@champion or models:/NAME/VERSION.")
    workspace = Workspace.current()
    if tracking_uri() == workspace_uri() and not workspace.mlflow_database.exists():
        raise InputError(f"{uri}: there are no models in {workspace.path}. Train one, or set JEPAFLOW_WORKSPACE.")
    client = mlflow_client()
    if registered:
        name, alias, number = registered.groups()
        with ignoring("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
            if number == "latest":
                number = max(int(version.version) for version in client.get_registered_model(name).latest_versions)
            found = client.get_model_version_by_alias(name, alias) if alias else client.get_model_version(name, number)
            return client.get_model_version_download_uri(name, found.version)
        names = [model.name for model in client.search_registered_models()]
        if name in names:
            raise InputError(f"{uri}: {name} has no such {'alias' if alias else 'version'}. See `jepaflow runs`.")
        raise InputError(f"{uri}: there is no such model. {suggestion(name, names) if names else 'Train one first.'}")
    assert logged
    with ignoring("RESOURCE_DOES_NOT_EXIST"):
        if client.list_artifacts(logged[1], logged[2]):
            return f"{client.get_run(logged[1]).info.artifact_uri}/{logged[2]}"
    raise InputError(f"{uri}: there is no such run, or it has no such model. `jepaflow runs` lists the models.")


def _version_of_run(run_id: str) -> Any:
    return next(iter(mlflow_client().search_model_versions(f"run_id = '{run_id}'")), None)


@contextlib.contextmanager
def _downloaded(source: str) -> Iterator[Path]:
    from mlflow.artifacts import download_artifacts

    with tempfile.TemporaryDirectory() as folder:
        yield Path(download_artifacts(source, dst_path=folder, tracking_uri=tracking_uri()))
