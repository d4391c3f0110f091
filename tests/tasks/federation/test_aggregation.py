import pytest
import torch

from jepaflow.configs.federation import FederationConfig
from jepaflow.tasks.federation.aggregation import SERVER_OPTIMIZERS, server_step
from jepaflow.tasks.sharding.tensors import weights_hash


def draw(seed, scale=0.01, size=5):
    generator = torch.Generator().manual_seed(seed)
    return {"w": scale * torch.randn(size, 3, generator=generator), "s": scale * torch.randn((), generator=generator)}


@pytest.mark.parametrize(
    ("settings", "reference", "arguments"),
    [
        ({"server_optimizer": "sgd"}, torch.optim.SGD, {"lr": 1}),
        ({"server_optimizer": "sgd", "server_lr": 0.3}, torch.optim.SGD, {"lr": 0.3}),
        ({"server_optimizer": "nesterov"}, torch.optim.SGD, {"lr": 0.7, "momentum": 0.7, "nesterov": True}),
        ({"server_optimizer": "nesterov", "server_momentum": 0}, torch.optim.SGD, {"lr": 0.7}),
        ({"server_optimizer": "adam"}, torch.optim.Adam, {"lr": 0.01, "betas": (0.7, 0.99), "eps": 1e-3}),
    ],
)
def test_it_steps_as_torch_does_on_the_negated_delta(settings, reference, arguments):
    weights, state, parameters = draw(0, 1), {}, draw(0, 1)
    optimizer = reference(list(parameters.values()), **arguments)
    for number in range(1, 9):
        weights, state = server_step(weights, draw(number), state, FederationConfig(**settings))
        for name, delta in draw(number).items():
            parameters[name].grad = -delta
        optimizer.step()
        torch.testing.assert_close(weights, parameters, rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", SERVER_OPTIMIZERS)
def test_a_step_is_pure_and_the_same_on_any_number_of_threads(name):
    config, delta = FederationConfig(server_optimizer=name), draw(1, size=30_001)
    weights, state = server_step(draw(0, 1, size=30_001), delta, {}, config)
    before, outcomes = torch.get_num_threads(), set()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            outcomes.add(tuple(map(weights_hash, server_step(weights, delta, state, config))))
    finally:
        torch.set_num_threads(before)
    assert len(outcomes) == 1


def test_a_delta_of_another_shape_is_an_error():
    with pytest.raises(ValueError, match="shapes"):
        server_step(draw(0), draw(1, size=1), {}, FederationConfig())
