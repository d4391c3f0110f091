"""A Hugging Face model's files and provenance. `name` is an id on the hub, or a folder's absolute path."""

import json
import os
from pathlib import Path
from types import ModuleType
from typing import Any

from jepaflow.configs.section import Value
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.workspace import Workspace, turn_telemetry_off

HUGGING_FACE = "hf:"
CONFIG = "config.json"
# The key of `model.architecture` that holds the Provenance.
PROVENANCE = "published"
# Missing, or closed to this user. Any other status is an outage.
REFUSALS = (401, 403, 404)


class Provenance(Value):
    """`revision` is the hub's commit; a folder has none. `licence` is what the model's README.md states."""

    id: str
    revision: str | None = None
    licence: str | None = None


def provenance_of(architecture: dict[str, Any] | None) -> Provenance | None:
    return Provenance(**architecture[PROVENANCE]) if architecture and PROVENANCE in architecture else None


def read_provenance(name: str) -> Provenance:
    if Path(name).is_absolute():  # an exported file names no path of this machine
        return Provenance(id=Path(name).name, licence=_licence(name))
    return Provenance(id=name, revision=_revision(name), licence=_licence(name))


def model_file(name: str, *alternatives: str) -> Path:
    """The first of these files that the model has. What was downloaded once is used without asking the hub."""
    import_transformers()
    if Path(name).is_absolute():
        if found := [Path(name) / file for file in alternatives if (Path(name) / file).is_file()]:
            return found[0]
        raise FileNotFoundError(f"there is no {Path(name) / alternatives[0]}")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    revision = None if alternatives == (CONFIG,) else _revision(name)  # all files come from one commit
    for file in alternatives:
        if isinstance(cached := try_to_load_from_cache(name, file, _cache(), revision), str):
            return Path(cached)
    for file in alternatives:
        if _is_on_hub(name, file, revision):
            return Path(hf_hub_download(name, file, revision=revision, cache_dir=_cache()))
    raise FileNotFoundError(f"the hub gives no {alternatives[0]} for it")


def read_json(name: str, file: str) -> dict[str, Any]:
    return json.loads(model_file(name, file).read_bytes())


def weights_folder(name: str) -> Path:
    """With the safetensors file in it, or all of its shards."""
    weights = model_file(name, "model.safetensors", "model.safetensors.index.json")
    if weights.suffix == ".json":
        for shard in sorted(set(read_json(name, weights.name)["weight_map"].values())):
            model_file(name, shard)
    return weights.parent


def import_transformers() -> ModuleType:
    turn_telemetry_off()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        import transformers
    except ImportError:
        raise InputError('A Hugging Face model needs an extra: pip install ".[hf]"') from None
    return transformers


def _is_on_hub(name: str, file: str, revision: str | None) -> bool:
    """Asked once. Without a network, a download would spend half a minute on retries."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.errors import HfHubHTTPError

    url = hf_hub_url(name, file, revision=revision)
    try:
        get_hf_file_metadata(url)
    except Exception as error:  # the HTTP library, and so the errors' types, differ by the hub client's release
        if isinstance(error, HfHubHTTPError) and error.response.status_code in REFUSALS:
            return False
        raise InputError(
            f"{HUGGING_FACE}{name}: its {file} is not downloaded yet, and the Hugging Face hub cannot be reached "
            f"({type(error).__name__}). Connect once, or download the model elsewhere and give it as hf:./FOLDER."
        ) from None
    return True


def _revision(name: str) -> str:
    return model_file(name, CONFIG).parent.name


def _licence(name: str) -> str | None:
    import yaml
    from huggingface_hub import metadata_load

    try:
        stated = metadata_load(model_file(name, "README.md")) or {}
    except (OSError, ValueError, yaml.YAMLError):  # the model works without it
        return None
    licence = stated.get("license_name") or stated.get("license")
    return ", ".join(map(str, licence)) if isinstance(licence, list) else str(licence) if licence else None


def _cache() -> Path | None:
    chosen = os.environ.get("HF_HOME") or os.environ.get("HF_HUB_CACHE")
    return None if chosen else Workspace.current().place("hugging_face")
