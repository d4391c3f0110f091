"""A vision model from Hugging Face, as an encoder. Only `describe` and `pretrained_weights` reach the hub."""

import contextlib
import inspect
import json
import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from jepaflow.configs.model import ModelConfig
from jepaflow.configs.support.errors import InputError
from jepaflow.models.encoders import hub, image_processor, timm_resnets
from jepaflow.models.encoders.base import Encoder
from jepaflow.models.encoders.convnet import map_to_tokens
from jepaflow.models.encoders.hub import import_transformers
from jepaflow.models.inputs import InputSpec

logger = logging.getLogger(__name__)

# Provenance and a classifier's labels are no part of the network. The other keys would choose code to download and run.
LEFT_OUT = re.compile(
    rf"{hub.PROVENANCE}|_.*|.*_implementation|auto_map|architectures|id2label|label2id|(torch_)?dtype|.*_version"
)


@dataclass(frozen=True)
class Measured:
    """What one pass through a network shows. `unused` are the parameters that its embedding does not depend on."""

    tokens: int
    width: int
    prefix_tokens: int
    features: int
    hidden_widths: tuple[int, ...]
    unused_by_tokens: frozenset[str]
    unused: frozenset[str]


_MEASURED: dict[tuple[str, tuple[int, ...]], Measured] = {}


class HuggingFace(Encoder):
    """Built from `model.architecture` alone, so a site or a stored model needs no download.

    `prefix_tokens` class and register tokens come before the patches. `hidden_widths` are those of `hidden_states`.
    Given its `weights`, it draws no random ones, which halves the time to build it.
    """

    def __init__(self, config: ModelConfig, spec: InputSpec, weights: Mapping[str, Tensor] | None = None) -> None:
        super().__init__()
        if not config.architecture:
            raise InputError(
                "model.encoder: hf needs a network. Set model.init: hf:ID, such as hf:microsoft/resnet-50."
            )
        with _running(spec):
            self.network: Any = _network(config.architecture, weights)
            # channels_last: as for the convnet. Only convolutions' kernels are affected.
            self.network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
            self._resizes = "interpolate_pos_encoding" in inspect.signature(self.network.forward).parameters
            key = json.dumps(config.architecture), spec.shape
            found = _MEASURED[key] = _MEASURED.get(key) or self._measure(spec.shape)
        self.tokens, self.width, self.prefix_tokens = found.tokens, found.width, found.prefix_tokens
        self.features, self.hidden_widths = found.features, found.hidden_widths
        for name in found.unused if config.pooling == "published" else found.unused_by_tokens:
            self.network.get_parameter(name).requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        return as_tokens(self.run(x).last_hidden_state)

    def embed(self, x: Tensor) -> tuple[Tensor, Tensor]:
        output = self.run(x)
        return self.pooled(output), as_tokens(output.last_hidden_state)

    def run(self, x: Tensor, hidden_states: bool = False) -> Any:
        """transformers' output for normalised x. The first of its `hidden_states` is the first block's input."""
        options: dict[str, Any] = {"interpolate_pos_encoding": True} if self._resizes else {}
        if self.network.config.model_type == "vit_mae":  # it sorts the patches by this noise, even to mask none
            options["noise"] = torch.arange(self._patches(x), device=x.device).expand(x.shape[0], -1)
        return self.network(pixel_values=x, output_hidden_states=hidden_states, **options)

    def pooled(self, output: Any) -> Tensor:
        """The publisher's own embedding, [B, features]."""
        if "image_embeds" in output:
            return output.image_embeds
        # A pooler with a dense layer, as in ViT, is missing from most checkpoints, and ViT's own classifier skips it.
        pooler = getattr(self.network, "pooler", None)
        dense = isinstance(pooler, nn.Module) and any(isinstance(layer, nn.Linear) for layer in pooler.modules())
        if "pooler_output" in output and not dense:
            return output.pooler_output.flatten(1)
        tokens = as_tokens(output.last_hidden_state)
        return tokens[:, 0] if self.prefix_tokens else tokens.mean(1)

    def _patches(self, x: Tensor) -> int:
        patch = self.network.config.patch_size
        height, width = (patch, patch) if isinstance(patch, int) else patch
        return (x.shape[2] // height) * (x.shape[3] // width)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _measure(self, shape: tuple[int, ...]) -> Measured:
        x = torch.zeros(1, *shape)
        with torch.random.fork_rng(devices=[]):
            output = self.eval().run(x, hidden_states=True)
        self.train()
        tokens = as_tokens(output.last_hidden_state)
        patched = output.last_hidden_state.ndim == 3 and hasattr(self.network.config, "patch_size")
        # A network that merges patches, such as Swin, ends with fewer tokens than patches, and has no class token.
        self.prefix_tokens = max(0, tokens.shape[1] - self._patches(x)) if patched else 0
        pooled = self.pooled(output)
        return Measured(
            tokens=tokens.shape[1],
            width=tokens.shape[2],
            prefix_tokens=self.prefix_tokens,
            features=pooled.shape[1],
            hidden_widths=tuple(as_tokens(state).shape[2] for state in output.get("hidden_states", ())),
            unused_by_tokens=_unused(self.network, tokens),
            unused=_unused(self.network, pooled),
        )


def as_tokens(state: Tensor) -> Tensor:
    """A hidden state, whether tokens or a feature map, as [B, tokens, width]."""
    return map_to_tokens(state) if state.ndim == 4 else state


def describe(name: str, image_size: int | Literal["auto"]) -> tuple[dict[str, Any], InputSpec]:
    """The network's architecture with its provenance, and its input as it was trained, unless the size is given."""
    with _reading(name):
        described = hub.read_json(name, hub.CONFIG)
        if "pretrained_cfg" in described:
            architecture = timm_resnets.architecture(described["architecture"])
            spec = image_processor.of_timm(described["pretrained_cfg"])
        else:
            architecture, spec = _vision_tower(described), _processed_input(name)
        provenance = {hub.PROVENANCE: hub.read_provenance(name).model_dump()}
    sized = spec if image_size == "auto" else spec.model_copy(update={"size": (image_size, image_size)})
    return _safe(architecture) | provenance, sized


def pretrained_weights(name: str) -> dict[str, Tensor]:
    """Under the names that `HuggingFace` gives them. They are read from safetensors only."""
    with _reading(name):
        described, folder = hub.read_json(name, hub.CONFIG), hub.weights_folder(name)
        if "pretrained_cfg" in described:
            weights = timm_resnets.renamed(load_file(folder / "model.safetensors"))
        else:
            network, missing = _loaded(_vision_tower(described), folder, use_safetensors=True)
            if needed := [key for key in missing if not re.search("pooler|num_batches", key)]:
                raise ValueError(f"its weights lack {needed[0]}")
            weights = network.state_dict()
            # A dense pooler is never used, and random weights in it would change the model's hash at every load.
            weights |= {key: torch.zeros_like(weights[key]) for key in missing if weights[key].ndim == 2}
    return {f"network.{key}": tensor for key, tensor in weights.items()}


def _processed_input(name: str) -> InputSpec:
    """transformers knows each processor's defaults, and so fills in what the file leaves out."""
    path = hub.model_file(name, "preprocessor_config.json", "processor_config.json")
    stated = hub.read_json(name, path.name)
    spec, confirmed = None, False
    with contextlib.suppress(Exception):  # some processors need torchvision, and some refuse their own settings
        processors = import_transformers().AutoImageProcessor
        processor = processors.from_pretrained(path.parent, backend="pil", trust_remote_code=False)
        spec = image_processor.of_processor(processor.to_dict())
        confirmed = image_processor.reproduces(spec, processor)
    spec = spec or image_processor.of_processor(stated.get("image_processor", stated))
    if not confirmed:
        logger.warning(
            "hf:%s: its image processor cannot be run here, or does more than resize, crop and normalise a square. "
            "The embeddings may differ from the publisher's.",
            name,
        )
    return spec


def _safe(architecture: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in architecture.items() if not LEFT_OUT.fullmatch(key)}
    return {key: _safe(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _vision_tower(described: dict[str, Any]) -> dict[str, Any]:
    """Here, the type `clip` stands for the vision tower with its projection."""
    if "CLIPVisionModelWithProjection" in (described.get("architectures") or ()):
        return described | {"model_type": "clip"}
    if described.get("model_type") == "clip":
        whole = import_transformers().AutoConfig.for_model(**_safe(described))
        return whole.vision_config.to_diff_dict() | {"model_type": "clip", "projection_dim": whole.projection_dim}
    return described


def _configuration(architecture: dict[str, Any]) -> Any:
    changes: dict[str, Any] = {"clip": {"model_type": "clip_vision_model"}, "vit_mae": {"mask_ratio": 0.0}}
    return import_transformers().AutoConfig.for_model(
        **_safe(architecture) | changes.get(architecture["model_type"], {})
    )


def _model_class(architecture: dict[str, Any], configuration: Any) -> Any:
    """Always one of transformers' own."""
    transformers = import_transformers()
    if architecture["model_type"] == "clip":
        return transformers.CLIPVisionModelWithProjection
    found = transformers.MODEL_MAPPING[type(configuration)]
    return found[0] if isinstance(found, tuple) else found


def _network(architecture: dict[str, Any], weights: Mapping[str, Tensor] | None) -> nn.Module:
    if weights is None:
        configuration = _configuration(architecture)
        return _model_class(architecture, configuration)(configuration).train()
    own = {name.removeprefix("network."): tensor for name, tensor in weights.items()}
    network, missing = _loaded(architecture, None, state_dict=own)
    if missing:
        raise ValueError(f"its weights lack {missing[0]}")
    return network


def _loaded(architecture: dict[str, Any], folder: Path | None, **source: Any) -> tuple[nn.Module, list[str]]:
    """The network, and the weights that were missing."""
    output = import_transformers().logging
    with contextlib.ExitStack() as stack, torch.random.fork_rng(devices=[]):
        if output.is_progress_bar_enabled():
            output.disable_progress_bar()
            stack.callback(output.enable_progress_bar)
        configuration = _configuration(architecture)
        build = _model_class(architecture, configuration)
        network, loading = build.from_pretrained(
            folder, config=configuration, dtype=torch.float32, output_loading_info=True, **source
        )
    return network.train(), sorted(loading["missing_keys"])


def _unused(network: nn.Module, output: Tensor) -> frozenset[str]:
    """Read off the autograd graph, which spares a backward pass."""
    reached, waiting = set(), [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in reached:
            reached.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    used = {id(node.variable) for node in reached if hasattr(node, "variable")}
    return frozenset(name for name, parameter in network.named_parameters() if id(parameter) not in used)


@contextlib.contextmanager
def _running(spec: InputSpec) -> Iterator[None]:
    import_transformers()
    try:
        yield
    except Exception as error:  # each of hundreds of networks objects in its own way
        raise InputError(
            f"This network does not turn images of shape {list(spec.shape)} into features "
            f"({_first_line(error)}). Choose a vision backbone, or another data.image_size."
        ) from None


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # as do their files
        problem = f"its files do not give {error}" if isinstance(error, KeyError) else _first_line(error)
        raise InputError(
            f"hf:{name} cannot be read as an image model ({problem}). Check the name, set HF_TOKEN if the model is "
            "gated, or give a folder as hf:./FOLDER."
        ) from None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200].rstrip(".") or type(error).__name__
