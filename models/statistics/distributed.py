"""Sharing a batch among the ranks of a torch.distributed group.

Every rank holds the whole batch and the same generator, so all draw the same views and masks. A network runs on the
rank's own rows, and its outputs are gathered. Whatever follows, a loss or a metric, sees the whole batch unawares.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, distributed, nn

Outputs = TypeVar("Outputs", bound=Tensor | tuple[Tensor, ...])

# BatchNorm needs two.
MIN_ROWS = 2

_ranks = contextvars.ContextVar("ranks", default=1)


class RankLost(BaseException):
    """Another rank left the group. It is no Exception, so that nothing records it as a bug in the training code."""


def rank_count() -> int:
    """1 outside `sharing`."""
    return _ranks.get()


def shared(network: Callable[..., Outputs], *inputs: Tensor) -> Outputs:
    """`network(*inputs)`, each rank computing its own rows. Inputs and outputs all have a row for each sample."""
    count = len(inputs[0])
    if not _is_split(count):
        return network(*inputs)
    rank, device = distributed.get_rank(), inputs[0].device
    # Dropout must differ between ranks in here, and their generators must agree again afterwards.
    seed = int(torch.randint(2**62, ())) + rank
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        (torch.cuda.manual_seed if device.type == "cuda" else torch.default_generator.manual_seed)(seed)
        own = network(*(tensor.split(_shares(count))[rank] for tensor in inputs))
    whole = gathered(own, count) if isinstance(own, Tensor) else tuple(gathered(part, count) for part in own)
    return cast(Outputs, whole)


def gathered(own: Tensor, count: int) -> Tensor:
    """All `count` rows of a tensor that was made inside `shared`."""
    return _Gather.apply(own, _shares(count)) if _is_split(count) else own


@contextlib.contextmanager
def sharing(model: nn.Module) -> Iterator[None]:
    """Turn `shared` on, and end each backward pass, whoever starts it, with the whole batch's gradients."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def when_it_ends(_gradient: Tensor) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(lambda: _average(each.grad for each in parameters))

    hook = torch.autograd.graph.register_multi_grad_hook(parameters, when_it_ends, mode="any")
    token = _ranks.set(distributed.get_world_size())
    try:
        yield
    finally:
        _ranks.reset(token)
        hook.remove()


class _Gather(torch.autograd.Function):
    """Every rank goes on to the same loss, so none needs another's gradient of it.

    A weight that is used after this gets its whole gradient on every rank, and one used before it a part. Scaling the
    parts by the number of ranks makes the mean over the ranks right for both.
    """

    @staticmethod
    def forward(context: Any, own: Tensor, shares: list[int]) -> Tensor:
        context.shares, context.rank = shares, distributed.get_rank()
        padded = own.new_zeros(max(shares), *own.shape[1:])
        padded[: len(own)] = own
        parts = [torch.empty_like(padded) for _ in shares]
        _together(distributed.all_gather, parts, padded)
        return torch.cat([part[:share] for part, share in zip(parts, shares, strict=True)])

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0].split(context.shares)[context.rank] * len(context.shares), None


def _is_split(count: int) -> bool:
    """With too few rows to go round, every rank computes them all."""
    return rank_count() > 1 and count >= MIN_ROWS * rank_count()


def _shares(count: int) -> list[int]:
    each, left_over = divmod(count, rank_count())
    return [each + (rank < left_over) for rank in range(rank_count())]


@torch.no_grad()
def _average(gradients: Iterable[Tensor | None]) -> None:
    """In one message. What earlier passes left is the same on every rank, and so stays as it is."""
    present = [gradient for gradient in gradients if gradient is not None]
    if not present:
        return
    flat = torch.cat([gradient.flatten() for gradient in present])
    _together(distributed.all_reduce, flat)
    means = flat.div_(distributed.get_world_size()).split([gradient.numel() for gradient in present])
    for gradient, mean in zip(present, means, strict=True):
        gradient.copy_(mean.view(gradient.shape))


def _together(collective: Callable[..., object], *arguments: object) -> None:
    try:
        collective(*arguments)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise RankLost(str(error)) from None
