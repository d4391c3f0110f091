"""Each workload's kind of network, with one or two narrow blocks."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional

from jepaflow.models.encoders.vit import sinusoids
from jepaflow.tasks.experiments.algoperf.spec import ParameterType

WIDTH, HEADS, CLASSES, VOCABULARY = 16, 2, 10, 32
DENSE_FEATURES, SPARSE_FEATURES = 13, 26
MEL_BINS = 8
NODE_FEATURES, EDGE_FEATURES, GRAPH_LABELS = 9, 3, 8


def typed(layer: nn.Module, weight: ParameterType, bias: ParameterType = ParameterType.ATTENTION_BIAS) -> nn.Module:
    """For a layer whose class does not say what its parameters are."""
    vars(layer)["parameter_types"] = weight, bias
    return layer


def mlp(*widths: int) -> nn.Sequential:
    layers = [nn.Linear(*sides) for sides in itertools.pairwise(widths)]
    return nn.Sequential(*(part for layer in layers[:-1] for part in (layer, nn.ReLU(), nn.Dropout(0.0))), layers[-1])


def with_positions(tokens: Tensor) -> Tensor:
    return tokens + sinusoids(torch.arange(tokens.shape[1], device=tokens.device), WIDTH)


class Attention(nn.Module):
    """Pre-norm and residual. `projections` says which of query, key and value share a matrix, as "q kv" does."""

    def __init__(self, projections: str) -> None:
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(WIDTH), nn.Dropout(0.0)
        self.projections = nn.ModuleDict(
            {
                name: typed(nn.Linear(WIDTH, len(name) * WIDTH), ParameterType[f"ATTENTION_{name.upper()}"])
                for name in projections.split()
            }
        )
        self.out = typed(nn.Linear(WIDTH, WIDTH), ParameterType.ATTENTION_OUT)

    def forward(self, x: Tensor, memory: Tensor | None = None, kept: Tensor | None = None) -> Tensor:
        """`kept` says which keys a query may see, and broadcasts to [B, heads, queries, keys]."""
        normed = self.norm(x)
        parts = (
            part.unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for name, layer in self.projections.items()
            for part in layer(normed if memory is None or "q" in name else memory).split(WIDTH, -1)
        )
        query, key, value = parts
        mixed = functional.scaled_dot_product_attention(query, key, value, kept)
        return x + self.dropout(self.out(mixed.transpose(1, 2).flatten(2)))


class FeedForward(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.LayerNorm(WIDTH), mlp(WIDTH, 2 * WIDTH, WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Dlrm(nn.Module):
    """Dense and categorical features [B, 13 + 26] → a click's logit [B, 1]."""

    def __init__(self, width: int = WIDTH) -> None:
        super().__init__()
        self.embedding, self.bottom = nn.Embedding(8 * VOCABULARY, width), mlp(DENSE_FEATURES, width, width)
        self.top = mlp(width + SPARSE_FEATURES * (SPARSE_FEATURES + 1) // 2, width, width)
        self.head = nn.Linear(width, 1)

    def forward(self, x: Tensor) -> Tensor:
        dense = self.bottom(x[:, :DENSE_FEATURES])
        vectors = torch.cat([dense[:, None], self.embedding(x[:, DENSE_FEATURES:].long())], 1)
        rows, columns = torch.triu_indices(SPARSE_FEATURES + 1, SPARSE_FEATURES + 1, 1, device=x.device)
        products = (vectors @ vectors.mT)[:, rows, columns] / vectors.shape[-1]
        return self.head(self.top(torch.cat([dense, products], 1)).relu())


class UNet(nn.Module):
    """[B, H, W] → [B, H, W]"""

    def __init__(self) -> None:
        super().__init__()
        half = WIDTH // 2
        self.down, self.middle, self.up = self._block(1, half), self._block(half, WIDTH), self._block(WIDTH, half)
        self.transposed, self.head = nn.ConvTranspose2d(WIDTH, half, 2, 2, bias=False), nn.Conv2d(half, 1, 1)

    @staticmethod
    def _block(inputs: int, outputs: int) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return nn.Sequential(convolution, nn.InstanceNorm2d(outputs), nn.LeakyReLU(0.2), nn.Dropout2d(0.0))

    def forward(self, x: Tensor) -> Tensor:
        skip = self.down(x[:, None])
        below = self.transposed(self.middle(functional.avg_pool2d(skip, 2)))
        return self.head(self.up(torch.cat([below, skip], 1)))[:, 0]


class ResNet(nn.Module):
    """A stem and one bottleneck block, whose last scale starts at zero."""

    def __init__(self) -> None:
        super().__init__()
        quarter = WIDTH // 4
        self.stem = nn.Sequential(*self._layers(3, WIDTH, 7, 2), nn.MaxPool2d(2))
        *layers, last_norm, _ = (
            *(*self._layers(WIDTH, quarter, 1), *self._layers(quarter, quarter, 3)),
            *self._layers(quarter, WIDTH, 1),
        )
        self.block, self.head = nn.Sequential(*layers, last_norm), nn.Linear(WIDTH, CLASSES)
        nn.init.zeros_(last_norm.get_parameter("weight"))

    @staticmethod
    def _layers(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        return self.head((x + self.block(x)).relu().mean((2, 3)))


class Vit(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patches, self.attention, self.feed_forward = nn.Conv2d(3, WIDTH, 4, 4), Attention("q k v"), FeedForward()
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.feed_forward(self.attention(with_positions(self.patches(x).flatten(2).mT)))
        return self.head(self.norm(tokens).mean(1))


class Speech(nn.Module):
    """Spectrograms [B, T, bins] and their paddings [B, T] → logits [B, T / 2, vocabulary] and theirs."""

    def __init__(self, body: type[nn.Module]) -> None:
        super().__init__()
        self.subsample, self.project = nn.Conv2d(1, 4, 3, 2, 1), nn.Linear(2 * MEL_BINS, WIDTH)
        self.body, self.norm, self.head = body(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, x: Tensor, paddings: Tensor) -> tuple[Tensor, Tensor]:
        frames = self.subsample((x * (1 - paddings[..., None]))[:, None]).relu().transpose(1, 2).flatten(2)
        paddings = paddings[:, ::2]
        return self.head(self.norm(self.body(self.project(frames), paddings == 0))), paddings


class Conformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.before, self.attention, self.after = FeedForward(), Attention("qkv"), FeedForward()
        self.gate = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GLU())
        depthwise = nn.Conv1d(WIDTH, WIDTH, 5, padding=2, groups=WIDTH, bias=False)
        self.convolution = nn.Sequential(depthwise, nn.BatchNorm1d(WIDTH), nn.SiLU())

    def forward(self, x: Tensor, kept: Tensor) -> Tensor:
        x = self.attention(self.before(with_positions(x)), kept=kept[:, None, None])
        return self.after(x + self.convolution((self.gate(x) * kept[..., None]).mT).mT)


class DeepSpeech(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.feed_forward = nn.BatchNorm1d(WIDTH), mlp(WIDTH, WIDTH, WIDTH)
        self.lstm = nn.LSTM(WIDTH, WIDTH // 2, batch_first=True, bidirectional=True)

    def forward(self, x: Tensor, kept: Tensor) -> Tensor:
        x = x + self.lstm(self.norm(x.mT).mT * kept[..., None])[0]
        return x + self.feed_forward(x)


class GraphNetwork(nn.Module):
    """One round of message passing over nodes [B, N, 9], edges [B, E, 3], and their ends [B, E]."""

    def __init__(self) -> None:
        super().__init__()
        self.node_embedder, self.edge_embedder = (
            typed(nn.Linear(features, WIDTH), ParameterType.EMBEDDING, ParameterType.BIAS)
            for features in (NODE_FEATURES, EDGE_FEATURES)
        )
        self.edge_update, self.node_update, self.graph_update = (
            nn.Sequential(nn.Linear(parts * WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.ReLU(), nn.Dropout(0.0))
            for parts in (3, 2, 2)
        )
        self.head = nn.Linear(WIDTH, GRAPH_LABELS)

    def forward(self, nodes: Tensor, edges: Tensor, senders: Tensor, receivers: Tensor) -> Tensor:
        nodes, edges = self.node_embedder(nodes), self.edge_embedder(edges)
        sends, receives = (functional.one_hot(ends, nodes.shape[1]).to(nodes) for ends in (senders, receivers))
        edges = self.edge_update(torch.cat([edges, sends @ nodes, receives @ nodes], -1))
        nodes = self.node_update(torch.cat([nodes, receives.mT @ edges], -1))
        return self.head(self.graph_update(torch.cat([nodes.sum(1), edges.sum(1)], -1)))


class Translator(nn.Module):
    """Source and target tokens [B, T], padded with 0 → logits [B, T, vocabulary]. One embedding serves all three."""

    def __init__(self) -> None:
        super().__init__()
        self.shared_embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.encoder_attention, self.encoder = Attention("qkv"), nn.Sequential(FeedForward(), nn.LayerNorm(WIDTH))
        self.self_attention, self.cross_attention = Attention("qkv"), Attention("q kv")
        self.decoder = nn.Sequential(FeedForward(), nn.LayerNorm(WIDTH))

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        kept, shifted = (source > 0)[:, None, None], functional.pad(target, (1, -1))
        memory = self.encoder(self.encoder_attention(with_positions(self.shared_embedding(source)), kept=kept))
        causal = kept.new_ones(target.shape[1], target.shape[1]).tril()
        x = self.self_attention(with_positions(self.shared_embedding(shifted)), kept=causal)
        return self.decoder(self.cross_attention(x, memory, kept)) @ self.shared_embedding.weight.T / WIDTH**0.5
