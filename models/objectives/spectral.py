"""Spectral Guidance (Moreira et al., 2026): learn the leading singular functions of the diffusion's E[· | x_t].

They are the K uncorrelated functions that agree most between two independent noisings of one sample, and each one's
correlation between the two is its eigenvalue.
"""

from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Generator, Tensor
from torch.nn import functional

from jepaflow.configs.schema import Config
from jepaflow.configs.support.errors import InputError
from jepaflow.models.batch import Batch
from jepaflow.models.diffusion import alpha_bars, diffuse
from jepaflow.models.embedder import Embedder
from jepaflow.models.encoders.time_conditioned import TimeConditionedConvNet, TimeConditionedEmbedder
from jepaflow.models.inputs import InputSpec
from jepaflow.models.objectives.base import Objective, Outcome, Precision
from jepaflow.models.statistics.distributed import rank_count, shared
from jepaflow.models.statistics.spectrum import ridge_whitening, triangular_whitening
from jepaflow.models.upload import upload

# Added to a whitened column's variance, which is about 1 unless the column is dead.
VARIANCE_FLOOR = 1e-8
# Each term becomes a metric, so eigenvalues are logged at these ranks, and the last.
LOGGED_RANKS = (1, 2, 3, 4, 8, 16, 32, 64, 128, 256)
# An eigendecomposition waits for the device, so a GPU finds its axes in only two steps of 25. One of them has a
# snapshot, which waits anyway. Once in 25 steps learned measurably less.
AXES_PERIOD, AXES_STEPS = 25, (0, 12)


@dataclass(frozen=True)
class Agreement:
    """A whole batch's two views, whitened as for view a, each column then with a spread of 1. `to_b` maps b there."""

    a: Tensor
    b: Tensor
    to_b: Tensor
    axes: Tensor
    variances: Tensor

    @classmethod
    def of(cls, pair: Tensor, ridge: float, columns: int | None = None, axes: Tensor | None = None) -> "Agreement":
        """From rows [features of a, features of b], in all of a's principal axes or the leading ones.

        Given the `axes` of a recent batch, it works where `pair` is. Otherwise it finds them, on the CPU in float64.
        """
        pair = pair.cpu().double() if axes is None else pair.float()
        a, b = (pair - pair.mean(0)).chunk(2, 1)
        if axes is None:
            whitening = ridge_whitening(a.T @ a / len(a), ridge)[:, :columns]
            axes = functional.normalize(whitening, dim=0, eps=0)
        else:
            whitening = axes @ triangular_whitening(a @ axes, ridge)
        to_a, to_b = (whitening * ((own @ whitening).square().mean(0) + VARIANCE_FLOOR).rsqrt() for own in (a, b))
        return cls(a @ to_a, b @ to_b, to_b, axes, (a @ axes).square().mean(0))

    @property
    def correlations(self) -> Tensor:
        return (self.a * self.b).mean(0)

    def gradient(self) -> Tensor:
        """∂loss/∂(features of b): −(â − ρ·b̂)/(N·K), mapped back. ρ·b̂ comes from b's spread."""
        return (self.correlations * self.b - self.a) @ self.to_b.T / self.a.numel()

    def terms(self) -> dict[str, Tensor]:
        terms = {"correlation": self.correlations.mean()}
        for name, values in (("eigenvalue", self.correlations), ("covariance_eigenvalue", self.variances)):
            falling, last = values.sort(descending=True).values, len(values)
            ranks = [rank for rank in LOGGED_RANKS if rank < last] + [last]
            terms |= {f"{name}_{rank}": falling[rank - 1] for rank in ranks}
        return terms


class Spectral(Objective):
    def __init__(self, config: Config, spec: InputSpec) -> None:
        super().__init__()
        if config.model.encoder != "convnet":
            raise InputError(
                f"model.encoder: spectral tells its encoder the timestep, which {config.model.encoder} cannot take. "
                "Set it to convnet."
            )
        if config.train.batch_size <= config.spectral.outputs:
            raise InputError(
                f"train.batch_size: {config.train.batch_size} samples cannot whiten {config.spectral.outputs} outputs. "
                f"Set it to {4 * config.spectral.outputs} or more, or lower spectral.outputs."
            )
        self.config = config.spectral
        self.alpha_bars = alpha_bars(self.config.schedule)
        encoder = TimeConditionedConvNet(config, spec, self.alpha_bars[self.config.embed_timestep])
        self.backbone = TimeConditionedEmbedder(spec, encoder, "mean")
        self._axes: Tensor | None = None

    def forward(self, batch: Batch, generator: Generator) -> Outcome:
        """For held-out batches: always at the embedding timestep, and without gradient."""
        alpha_bar = self.alpha_bars[self.config.embed_timestep]
        views = self._noised_twice(batch.x, alpha_bar, generator)
        pair = torch.cat([self._features(view, alpha_bar, nullcontext) for view in views], 1)
        # A batch can be smaller than K here, and the axes that it cannot estimate would count as disagreement.
        return _outcome(Agreement.of(pair, self.config.ridge, max(1, len(batch) // 2)), pair)

    def backward(self, batch: Batch, generator: Generator, precision: Precision) -> Outcome:
        """The gradient of the whole batch's loss, whatever the chunk and however ranks share the batch."""
        first, last = self.config.train_timesteps
        # One t for all: with a t for each sample, t itself would be what the two views agree on.
        timestep = int(torch.randint(first, last + 1, (), generator=generator))
        alpha_bar = self.alpha_bars[timestep]
        a, b = self._noised_twice(batch.x, alpha_bar, generator)

        # b's spread is the whole batch's too. Only a batch of one chunk can keep its activations from finding it.
        chunks = self._chunks(b)
        kept = self._embed(b, alpha_bar, precision) if len(chunks) == 1 else None
        of_b = self._features(b, alpha_bar, precision) if kept is None else kept.detach()
        pair = torch.cat([self._features(a, alpha_bar, precision), of_b], 1)
        agreement = Agreement.of(pair, self.config.ridge, axes=self._axes)
        self._axes = None if pair.is_cpu else upload(agreement.axes.float(), pair.device)
        gradients = self._chunks(upload(agreement.gradient().to(pair.dtype), pair.device))
        for chunk, gradient in zip(chunks, gradients, strict=True):
            features = self._embed(chunk, alpha_bar, precision) if kept is None else kept
            features.backward(gradient)
        return _outcome(agreement, pair, timestep=torch.tensor(float(timestep)))

    def after_step(self, step: int, total_steps: int) -> None:
        if (step + 1) % AXES_PERIOD in AXES_STEPS:
            self._axes = None

    def views(self, batch: Batch, generator: Generator) -> Tensor:
        """Two noisings at the embedding timestep, each over √ᾱ: the embedder scales its input by that again."""
        alpha_bar, normalise = self.alpha_bars[self.config.embed_timestep], self.backbone.normalise
        return normalise.undo(normalise(self._noised_twice(batch.x, alpha_bar, generator)) / alpha_bar**0.5)

    def embedders(self) -> dict[str, Embedder]:
        return {"image": self.backbone}

    def _noised_twice(self, x: Tensor, alpha_bar: float, generator: Generator) -> Tensor:
        noise = upload(torch.randn(2, *x.shape, generator=generator), x.device)
        return diffuse(x, noise, alpha_bar, self.backbone.normalise)

    @torch.no_grad()
    def _features(self, noisy: Tensor, alpha_bar: float, precision: Precision) -> Tensor:
        return torch.cat([self._embed(chunk, alpha_bar, precision) for chunk in self._chunks(noisy)])

    def _embed(self, noisy: Tensor, alpha_bar: float, precision: Precision) -> Tensor:
        with precision():
            return shared(lambda rows: self.backbone.embed_noisy(rows, alpha_bar), noisy)

    def _chunks(self, rows: Tensor) -> tuple[Tensor, ...]:
        return rows.split(self.config.chunk * rank_count())


def _outcome(agreement: Agreement, pair: Tensor, **terms: Tensor) -> Outcome:
    a, b = (upload(view.float(), pair.device)[:, None] for view in (agreement.a, agreement.b))
    terms = {name: upload(value.float(), pair.device) for name, value in (agreement.terms() | terms).items()}
    return Outcome(-terms["correlation"], terms, prediction=b, target=a, features=pair.chunk(2, 1)[0].float())
