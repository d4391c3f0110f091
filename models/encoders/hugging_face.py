"""A vision model from Hugging Face, as an encoder. Only `describe` and `pretrained_weights` reach the hub."""

import contextlib
import functools
import inspect
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from jepaflow.configs.model import ModelConfig
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.workspace import Workspace, turn_telemetry_off
from jepaflow.models.encoders import timm_resnets
from jepaflow.models.encoders.base import Encoder
from jepaflow.models.encoders.convnet import map_to_tokens
from jepaflow.models.inputs import InputSpec

# A classifier's labels are of no use here, and the other keys would choose code to download and run.
LEFT_OUT = re.compile(r"_.*|.*_implementation|auto_map|architectures|id2label|label2id|(torch_)?dtype|.*_version")
CHANNELS = {1: ("grey",), 3: ("red", "green", "blue")}


class HuggingFace(Encoder):
    """Built from `model.architecture` alone, so a site or a stored model needs no download."""

    def __init__(self, config: ModelConfig, spec: InputSpec) -> None:
        super().__init__()
        if not config.architecture:
            raise InputError(
                "model.encoder: hf needs a network. Set model.init: hf:ID, such as hf:microsoft/resnet-50."
            )
        # channels_last: as for the convnet. Only convolutions' kernels are affected.
        self.network = _network(config.architecture).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.tokens, self.width, unused = _measured(json.dumps(config.architecture), spec.shape)
        for name in unused:
            self.network.get_parameter(name).requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        return _tokens(self.network, x)


def describe(name: str, image_size: int | Literal["auto"]) -> tuple[dict[str, Any], InputSpec]:
    """The network's architecture, and its input as it was trained, unless the size is given."""
    with _reading(name):
        described = _json(name, "config.json")
        if "pretrained_cfg" in described:
            architecture, trained = timm_resnets.architecture(described["architecture"]), described["pretrained_cfg"]
            mean, std, side = trained["mean"], trained["std"], trained["input_size"][-1]
        else:
            architecture, processor = described, _json(name, "preprocessor_config.json")
            mean, std = processor["image_mean"], processor["image_std"]
            if not processor.get("do_normalize", True):
                mean, std = [0.0] * len(mean), [1.0] * len(std)
            size = processor.get("crop_size") or processor["size"]
            side = min(filter(None, size.values())) if isinstance(size, dict) else size
        side = side if image_size == "auto" else image_size
        channels = CHANNELS.get(len(mean), tuple(f"band-{index}" for index in range(len(mean))))
        spec = InputSpec(kind="image", channels=channels, size=(side, side), mean=mean, std=std, bounds=(0.0, 1.0))
    architecture = _safe(architecture)
    _measured(json.dumps(architecture), spec.shape)
    return architecture, spec


def pretrained_weights(name: str) -> dict[str, Tensor]:
    """Under the names that `HuggingFace` gives them. They are read from safetensors only."""
    with _reading(name):
        described = _json(name, "config.json")
        if "pretrained_cfg" in described:
            weights = timm_resnets.renamed(load_file(_file(name, "model.safetensors")))
        else:
            network, loading = _transformers().AutoModel.from_pretrained(
                name,
                config=_configuration(described),
                cache_dir=_cache(),
                dtype=torch.float32,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
            if missing := sorted(key for key in loading["missing_keys"] if not re.search("pooler|num_batches", key)):
                raise ValueError(f"its weights lack {missing[0]}")
            weights = network.state_dict()
    return {f"network.{key}": tensor for key, tensor in weights.items()}


def _safe(architecture: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in architecture.items() if not LEFT_OUT.fullmatch(key)}
    return {key: _safe(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _configuration(architecture: dict[str, Any]) -> Any:
    return _transformers().AutoConfig.for_model(**_safe(architecture))


def _network(architecture: dict[str, Any]) -> nn.Module:
    return _transformers().AutoModel.from_config(_configuration(architecture), trust_remote_code=False).train()


def _tokens(network: nn.Module, x: Tensor) -> Tensor:
    resizes = "interpolate_pos_encoding" in inspect.signature(network.forward).parameters
    features = network(pixel_values=x, **({"interpolate_pos_encoding": True} if resizes else {})).last_hidden_state
    return map_to_tokens(features) if features.ndim == 4 else features


@functools.cache
def _measured(architecture: str, shape: tuple[int, ...]) -> tuple[int, int, tuple[str, ...]]:
    """The tokens, their width, and the parameters that they do not depend on, such as a pooler's."""
    _transformers()
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            network = _network(json.loads(architecture)).eval()
            tokens = _tokens(network, torch.zeros(1, *shape))
            tokens.sum().backward()
    except Exception as error:  # each of hundreds of networks objects in its own way
        raise InputError(
            f"model.init: this network does not turn images of shape {list(shape)} into features "
            f"({_first_line(error)}). Choose a vision backbone, or another data.image_size."
        ) from None
    unused = tuple(name for name, parameter in network.named_parameters() if parameter.grad is None)
    return tokens.shape[1], tokens.shape[2], unused


def _json(name: str, file: str) -> dict[str, Any]:
    return json.loads(_file(name, file).read_bytes())


def _file(name: str, file: str) -> Path:
    if Path(name).is_absolute():
        return Path(name) / file
    _transformers()
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(name, file, cache_dir=_cache()))


def _cache() -> Path | None:
    chosen = os.environ.get("HF_HOME") or os.environ.get("HF_HUB_CACHE")
    return None if chosen else Workspace.current().path / "hugging_face"


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        problem = f"its files do not give {error}" if isinstance(error, KeyError) else _first_line(error)
        raise InputError(
            f"model.init: hf:{name} cannot be read as an image model ({problem}). Check the name and the connection, "
            "or give a folder as hf:./FOLDER."
        ) from None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200].rstrip(".") or type(error).__name__


def _transformers() -> ModuleType:
    turn_telemetry_off()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        import transformers
    except ImportError:
        raise InputError('A Hugging Face model needs an extra: pip install ".[hf]"') from None
    return transformers
