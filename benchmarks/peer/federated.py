"""Flower's FedAvg over loopback, at four sites that share no class.   python federated.py FOLDER SEED

Each round's global weights go to FOLDER/ROUND.npz, whose time of writing says when they were to be had.
"""

import multiprocessing
import socket
import sys
import time
from pathlib import Path

import numpy as np
import torch
from flwr.client import NumPyClient, start_client
from flwr.common import NDArrays, ndarrays_to_parameters
from flwr.server import ServerConfig, start_server
from flwr.server.strategy import FedAvg
from recipe import Network, Trainer, training_set

SITES, ROUNDS, LOCAL_STEPS = 4, 25, 30
LOOPBACK = "127.0.0.1"
# bfloat16 where jepaflow uses it too.
MIXED = torch.cpu._is_avx512_bf16_supported()


def arrays_of(network: Network) -> NDArrays:
    return [tensor.numpy() for tensor in network.state_dict().values()]


def load(network: Network, arrays: NDArrays) -> Network:
    network.load_state_dict(dict(zip(network.state_dict(), map(torch.tensor, arrays), strict=True)))
    return network


class Site(NumPyClient):
    def __init__(self, images: np.ndarray) -> None:
        # With more sites than cores, a second thread or a loader's worker only competes.
        self.trainer, self.samples = Trainer(images, ROUNDS * LOCAL_STEPS, workers=0, mixed=MIXED), len(images)

    def fit(self, parameters: NDArrays, config: dict) -> tuple[NDArrays, int, dict]:
        load(self.trainer.network, parameters)
        self.trainer.train(LOCAL_STEPS)
        return arrays_of(self.trainer.network), self.samples, {}


def serve_site(port: int, number: int, seed: int) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(SITES * seed + number)
    images, labels = training_set()
    classes = np.random.default_rng(seed).permutation(10)[number::SITES]
    site = Site(images[np.isin(labels, classes)])
    del images
    while True:
        with socket.socket() as probe:
            if not probe.connect_ex((LOOPBACK, port)):
                break
        time.sleep(0.05)
    start_client(server_address=f"{LOOPBACK}:{port}", client=site.to_client(), insecure=True)


def main() -> None:
    folder, seed = Path(sys.argv[1]), int(sys.argv[2])
    with socket.create_server((LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    # Forked, the sites share one import of torch and lightly: less time and memory than a command each.
    fork = multiprocessing.get_context("fork")
    sites = [fork.Process(target=serve_site, args=(port, number, seed), daemon=True) for number in range(SITES)]
    for site in sites:
        site.start()
    torch.manual_seed(seed)
    strategy = FedAvg(
        fraction_evaluate=0,
        min_fit_clients=SITES,
        min_available_clients=SITES,
        initial_parameters=ndarrays_to_parameters(arrays_of(Network())),
        evaluate_fn=lambda number, arrays, _: np.savez(folder / f"{number}.npz", *arrays),
    )
    start_server(server_address=f"{LOOPBACK}:{port}", config=ServerConfig(ROUNDS), strategy=strategy)
    for site in sites:
        site.join()
    if any(site.exitcode for site in sites):
        sys.exit("A site failed.")


if __name__ == "__main__":
    main()
