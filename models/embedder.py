"""The part of an objective that users keep: raw samples in, embeddings out."""

import copy

import torch
from torch import Tensor, nn

from jepaflow.configs.support.errors import InputError
from jepaflow.models.encoders.base import Encoder
from jepaflow.models.inputs import InputSpec


class Normalise(nn.Module):
    """Subtract each channel's mean and divide by its spread. Both come from the data, so they are not weights."""

    mean: Tensor
    std: Tensor

    def __init__(self, spec: InputSpec) -> None:
        super().__init__()
        shape = (-1,) + (1,) * len(spec.size)
        self.register_buffer("mean", torch.tensor(spec.mean).view(shape), persistent=False)
        self.register_buffer("std", torch.tensor(spec.std).view(shape), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std

    def undo(self, x: Tensor) -> Tensor:
        return x * self.std + self.mean


class Embedder(nn.Module):
    """[B, len(channels), *size] → embeddings [B, features] and tokens [B, T, D]."""

    def __init__(self, spec: InputSpec, encoder: Encoder, pooling: str) -> None:
        super().__init__()
        self.channels = spec.channels
        self.normalise = Normalise(spec)
        self.encoder = encoder
        self.pooling = pooling
        if pooling != "published":
            self.features = encoder.width * (encoder.tokens if pooling == "flatten" else 1)
        elif encoder.features:
            self.features = encoder.features
        else:
            raise InputError("model.pooling: published needs model.init: hf:ID. Choose mean or flatten.")

    def pool(self, tokens: Tensor) -> Tensor:
        return tokens.flatten(1) if self.pooling == "flatten" else tokens.mean(1)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if self.pooling == "published":
            return self.encoder.embed(self.normalise(x))
        tokens = self.encoder(self.normalise(x))
        return self.pool(tokens), tokens

    def embed_noisy(self, x: Tensor, alpha_bar: float) -> Tensor:
        """Embeddings of samples noised to ᾱ. Only a time-conditioned encoder has a use for that number."""
        return self(x)[0]


def exported(network: torch.nn.Module, shape: tuple[int, ...]) -> torch.export.ExportedProgram:
    """For any number of samples of `shape`. While it traces, no other thread may run a network."""
    # The archive stores a tensor plainly only if it is contiguous; an example of one sample would fix the batch size.
    network = copy.deepcopy(network).requires_grad_(False)
    for tensor in network.parameters():
        tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)
    program = torch.export.export(network, (torch.zeros(2, *shape),), dynamic_shapes=({0: torch.export.Dim("batch")},))
    for node in program.graph.nodes:  # or the model would name folders of the machine that trained it
        node.meta.pop("stack_trace", None)
    return program
