"""What every aggregator takes, and how its result gets the updates' form back."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

Updates = Iterable[tuple[Mapping[str, Tensor], int]]
Form = dict[str, tuple[torch.Size, torch.dtype]]


def form_of(update: Mapping[str, Tensor], expected: Form | None) -> Form:
    """An update's shapes and dtypes, which must be those of the updates before it: broadcasting would hide a slip."""
    form = {name: (update[name].shape, update[name].dtype) for name in sorted(update)}
    if expected is not None and form != expected:
        name = min(name for name in form | expected if form.get(name) != expected.get(name))
        raise ValueError(f"the updates differ in the presence, shape or dtype of {name!r}")
    return form


def in_form(values: Mapping[str, Tensor], form: Form) -> dict[str, Tensor]:
    """Counters are rounded to the nearest integer."""
    return {
        name: (values[name] if dtype.is_floating_point else values[name].round()).to(dtype).reshape(shape)
        for name, (shape, dtype) in form.items()
    }
