"""What every aggregator takes, and all sites' updates side by side for the robust rules.

Their arithmetic is NumPy's, without BLAS: it sums in one fixed order, where torch's depends on the thread count.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from jepaflow.configs.federation import FederationConfig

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


BLOCK_ENTRIES = 1 << 16  # of all sites together: their differences in float64 stay in the CPU's cache

Reduce = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Stack:
    """Each array is [sites, entries]. Only deltas count in distances: a counter or a variance would drown them."""

    deltas: dict[str, np.ndarray]
    buffers: dict[str, np.ndarray]
    sites: int
    form: Form

    def squared_distances(self) -> np.ndarray:
        """[sites, sites]. An update that is not finite is infinitely far from all others."""
        upper = np.zeros((self.sites, self.sites))
        width = max(1, BLOCK_ENTRIES // self.sites)
        with np.errstate(invalid="ignore", over="ignore"):
            for rows in self.deltas.values():
                for start in range(0, rows.shape[1], width):
                    block = rows[:, start : start + width].astype(np.float64)
                    for site in range(self.sites - 1):
                        gaps = block[site + 1 :] - block[site]
                        upper[site, site + 1 :] += np.square(gaps, out=gaps).sum(axis=1)
        return np.where(np.isnan(upper + upper.T), np.inf, upper + upper.T)

    def reduce(self, deltas: Reduce, buffers: Reduce) -> dict[str, Tensor]:
        """One update, by functions from [sites, entries] to [entries]."""
        values = {name: deltas(rows) for name, rows in self.deltas.items()}
        values |= {name: buffers(rows) for name, rows in self.buffers.items()}
        return in_form({name: torch.from_numpy(value) for name, value in values.items()}, self.form)


def mean(rows: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return rows.mean(axis=0, dtype=np.float64)


def stacked(updates: Updates, config: FederationConfig, buffers: Collection[str]) -> Stack:
    """Sample counts are dropped: a bad site could claim any."""
    form: Form | None = None
    columns: dict[str, list[np.ndarray]] = {}
    sites = 0
    for update, _ in updates:
        form = form_of(update, form)
        sites += 1
        for name, (_, dtype) in form.items():
            exact = torch.float32 if dtype.is_floating_point and dtype.itemsize <= 4 else torch.float64
            columns.setdefault(name, []).append(update[name].detach().to("cpu", exact).flatten().numpy())
    if form is None or sites < config.fewest_updates:
        raise ValueError(
            f"{config.aggregator} needs at least {config.fewest_updates} updates to withstand {config.tolerate} bad, "
            f"and has {sites}"
        )
    return Stack(
        deltas={name: np.stack(columns.pop(name)) for name in form if name not in buffers},
        buffers={name: np.stack(columns.pop(name)) for name in form if name in buffers},
        sites=sites,
        form=form,
    )
