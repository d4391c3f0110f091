"""The price of federating: the same images seen centrally, at four sites that share no class, and at each alone."""

from commands import empty_workspace
from harness import train_in_process

from bench.stored_run import accuracies_of
from jepaflow.configs.loading import load_config

SEEDS = (0,)
# As many images as the peer sees: 192,000.
SHAPE = ("train.steps=3000", "train.lr=6e-3", "federation.rounds=25")


def one_seed(seed: int) -> dict:
    together = load_config("fashion-mnist", [f"seed={seed}", *SHAPE])
    single = load_config(together, ["federation.sites=1"])
    with empty_workspace():
        federated, central = train_in_process(together), train_in_process(single)
        data = federated.run.data
        alone = [train_in_process(single, data.model_copy(update={"sites": (site,)})) for site in data.sites]
    return {
        "federated": accuracies_of(federated.objective),
        "central": accuracies_of(central.objective),
        "alone": [accuracies_of(each.objective) for each in alone],
    }


def federating() -> dict:
    return {"runs": [one_seed(seed) for seed in SEEDS]}
