"""A model as safetensors: `encoder.*`, `normalise.mean` and `.std`, `head.weight` and `.bias`, and `novelty.*`."""

import functools
import json
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save
from torch import Tensor

from jepaflow.configs.schema import Config
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.own_code import own_code
from jepaflow.models.adoption import adopt
from jepaflow.models.embedder import Embedder
from jepaflow.models.frozen.backbone import store_backbone
from jepaflow.models.objectives.registry import build_objective
from jepaflow.tasks.evaluation.head import Head
from jepaflow.tasks.evaluation.novelty import NoveltyDetector
from jepaflow.tasks.registry.card import METADATA_KEY, ExportMetadata, ModelCard, Prediction, StoredModel
from jepaflow.tasks.registry.export import Extras, Outputs, live_outputs
from jepaflow.tasks.sharding.tensors import add_prefixes, strip_prefix

BACKBONE = "encoder.frozen.network"


def encode(embedder: Embedder, head: Head | None, metadata: ExportMetadata, extras: Extras) -> bytes:
    tensors = add_prefixes(
        encoder={
            name: tensor for name, tensor in embedder.encoder.state_dict().items() if not name.startswith("changes.")
        },
        normalise=dict(embedder.normalise.named_buffers()),
        novelty=extras.detector.tensors() if extras.detector else {},
        **{
            _head_prefix(place): {part: torch.tensor(getattr(each, part)).float() for part in ("weight", "bias")}
            for place, each in enumerate([head, *extras.others.values()] if head else [])
        },
    )
    metadata = metadata.model_copy(update={"others": tuple(extras.others)})
    plain = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    return save(plain, {"format": "pt", METADATA_KEY: metadata.model_dump_json()})


def decode(content: bytes, config: Config) -> Callable[[np.ndarray], Outputs]:
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    tensors, metadata = load(content), ExportMetadata.model_validate_json(header["__metadata__"][METADATA_KEY])
    tensors, metadata = _without_frozen(tensors, metadata)
    config = metadata.config if metadata.config.model.frozen else config
    embedders = build_objective(config, metadata.spec).eval().embedders().values()
    embedder = next(each for each in embedders if each.channels == metadata.channels)
    embedder.encoder.load_state_dict(strip_prefix(tensors, "encoder"))
    embedder.encoder.include_frozen()
    embedder.normalise.mean, embedder.normalise.std = tensors["normalise.mean"], tensors["normalise.std"]
    return functools.partial(live_outputs, embedder, next(iter(_heads(tensors, metadata)), None))


def read_file(path: Path) -> tuple[dict[str, Tensor], ExportMetadata | None]:
    """Any safetensors file's tensors, with the metadata if `export` wrote it."""
    try:
        with safe_open(path, "pt") as file:
            tensors, metadata = {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except SafetensorError as error:
        raise InputError(
            f"{path} is not a safetensors file ({error}). Pickles are never read: save the state dict "
            "with safetensors.torch.save_file."
        ) from None
    if METADATA_KEY not in metadata:
        return tensors, None
    return _without_frozen(tensors, ExportMetadata.parse(metadata[METADATA_KEY], path))


def load_export(path: Path) -> StoredModel:
    """The file holds the encoder and heads, so the objective's other parts are untrained."""
    if not path.is_file():
        raise InputError(f"{path}: there is no such file. `jepaflow export` writes one.")
    tensors, metadata = read_file(path)
    if metadata is None:
        raise InputError(f"{path}: does not describe its network, as `jepaflow export` would. Give it as model.init.")
    if own := own_code(metadata.config):  # a file must not choose what is imported
        raise InputError(f"{path}: needs the code of {min(own.values())}, which it does not hold. Use the model's URI.")
    if metadata.channels != metadata.spec.channels:
        raise InputError(f"{path}: holds the encoder of one signal alone. Export the model without --signal.")
    objective = build_objective(metadata.config, metadata.spec).eval()
    try:
        adopt(objective, tensors)
        heads, novelty = _heads(tensors, metadata), strip_prefix(tensors, "novelty")
        detector = NoveltyDetector.from_tensors(novelty) if novelty else None
    except (ValueError, KeyError) as error:
        raise InputError(f"{path}: its tensors do not fit its metadata ({error}). Export it again.") from None
    known = metadata.model_dump(include={"run_id", "weights_hash", "spec", "holdout_rule"})
    card = ModelCard.of(objective, metadata.config, predictions=_predictions(metadata), **known)
    return StoredModel(card, objective, heads, detector=detector)


def _predictions(metadata: ExportMetadata) -> tuple[Prediction, ...]:
    return (metadata.prediction, *metadata.others) if metadata.prediction else ()


def _head_prefix(place: int) -> str:
    return f"head_{place}" if place else "head"


def _heads(tensors: Mapping[str, Tensor], metadata: ExportMetadata) -> tuple[Head, ...]:
    parts = ((each, strip_prefix(tensors, _head_prefix(place))) for place, each in enumerate(_predictions(metadata)))
    return tuple(Head(each.target, each.classes, own["weight"].numpy(), own["bias"].numpy()) for each, own in parts)


def _without_frozen(tensors: dict[str, Tensor], metadata: ExportMetadata) -> tuple[dict[str, Tensor], ExportMetadata]:
    """An adapted model's backbone moves to the workspace's frozen models, and its config gets the hash."""
    config, backbone = metadata.config, strip_prefix(tensors, BACKBONE)
    if not backbone:
        return tensors, metadata
    digest = store_backbone(config.model.architecture or {}, metadata.spec, backbone)
    config = config.model_copy(update={"model": config.model.model_copy(update={"frozen": digest})})
    rest = {name: tensor for name, tensor in tensors.items() if not name.startswith(BACKBONE)}
    return rest, metadata.model_copy(update={"config": config})
