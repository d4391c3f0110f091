from types import SimpleNamespace

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional

import jepaflow
from jepaflow.tasks.faults.finding import alarms


@pytest.fixture(scope="session")
def digits():
    x, y = load_digits(return_X_y=True)
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    x, y = torch.tensor(x).float()[order] / 16, torch.tensor(y)[order]
    return SimpleNamespace(x=x[:1400], y=y[:1400], val_x=x[1400:], val_y=y[1400:])


@pytest.fixture(autouse=True)
def _seeded():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def mlp():
    def build(depth=2, activation=nn.ReLU, norm=nn.Identity, outputs=10):
        layers = [
            part for place in range(depth) for part in (nn.Linear(32 if place else 64, 32), norm(32), activation())
        ]
        return nn.Sequential(*layers, nn.Linear(32, outputs))

    return build


@pytest.fixture(scope="session")
def fit(digits):
    """A plain loop, as a user writes it. `step(number, x, y)` replaces its body and returns the loss."""

    def run(model, optimizer=None, steps=120, scheduler=None, step=None, samples=1400, validate=False):
        optimizer = optimizer or torch.optim.Adam(model.parameters(), 3e-3)

        def usual(number, x, y):
            optimizer.zero_grad()
            loss = functional.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            return loss

        with jepaflow.watch(model, optimizer) as watch:
            for number in range(steps):
                rows = torch.randint(samples, (32,))
                watch.step((step or usual)(number, digits.x[rows], digits.y[rows]))
                if scheduler:
                    scheduler.step()
                if validate and number % 20 == 19:
                    model.eval()
                    with torch.no_grad():
                        watch.validation(functional.cross_entropy(model(digits.val_x), digits.val_y))
                    model.train()
        return watch

    return run


@pytest.fixture(scope="session")
def named():
    """What a watch warns of: each finding's cause, or for a code bug its kind."""
    return lambda watch: [it.kind if it.cause == "code_bug" else it.cause for it in alarms(watch.diagnose())]
