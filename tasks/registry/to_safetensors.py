"""A model as safetensors: `encoder.*`, `normalise.mean` and `.std`, and `head.weight` and `.bias`."""

import functools
import json
from collections.abc import Callable

import numpy as np
import torch
from safetensors.torch import load, save

from jepaflow.configs.schema import Config
from jepaflow.models.embedder import Embedder
from jepaflow.models.objectives.registry import build_objective
from jepaflow.tasks.evaluation.head import Head
from jepaflow.tasks.registry.card import METADATA_KEY, ExportMetadata
from jepaflow.tasks.registry.export import Outputs, live_outputs
from jepaflow.tasks.sharding.tensors import add_prefixes, strip_prefix


def encode(embedder: Embedder, head: Head | None, metadata: ExportMetadata) -> bytes:
    tensors = add_prefixes(
        encoder=embedder.encoder.state_dict(),
        normalise=dict(embedder.normalise.named_buffers()),
        head={"weight": torch.tensor(head.weight).float(), "bias": torch.tensor(head.bias).float()} if head else {},
    )
    plain = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    return save(plain, {"format": "pt", METADATA_KEY: metadata.model_dump_json()})


def decode(content: bytes, config: Config) -> Callable[[np.ndarray], Outputs]:
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    tensors, metadata = load(content), ExportMetadata.model_validate_json(header["__metadata__"][METADATA_KEY])
    embedders = build_objective(config, metadata.spec).eval().embedders().values()
    embedder = next(each for each in embedders if each.channels == metadata.channels)
    embedder.encoder.load_state_dict(strip_prefix(tensors, "encoder"))
    embedder.normalise.mean, embedder.normalise.std = tensors["normalise.mean"], tensors["normalise.std"]
    head = None
    if predicts := metadata.prediction:
        head = Head(predicts.target, predicts.classes, tensors["head.weight"].numpy(), tensors["head.bias"].numpy())
    return functools.partial(live_outputs, embedder, head)
