"""Eight skewed sites, two of them bad: each fault with default settings and undefended, against the six honest alone.

python benchmarks/bad_sites.py [FAULT]...
"""

import sys
from typing import Any

import torch
from commands import FOUR_LAYERS
from harness import train_in_process
from study import Row, described, probe, saved

from jepaflow.configs.loading import load_config
from jepaflow.configs.model import ViewsConfig
from jepaflow.configs.support.workspace import Workspace
from jepaflow.models.objectives.registry import build_objective
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.data.prepared import PreparedData
from jepaflow.tasks.federation.injection import SITE_FAULTS

SITES, HONEST = 8, 6
ROUNDS, STEPS_A_ROUND = 16, 20
# A narrow encoder: in so short a run the preset's gains under a point, so any defence would look good.
SETTINGS = {
    "views": ViewsConfig().model_dump(),
    "federation.sites": SITES,
    "federation.partition": "dirichlet",
    "federation.rounds": ROUNDS,
    "model.width": 64,
    "model.projector": [128, 16],
    "model.sigreg_weight": 0.02,
    "train.lr": 6e-3,
    "train.steps": SITES * ROUNDS * STEPS_A_ROUND,
    "train.batch_size": 32,
    "train.threads": 1,
}
UNDEFENDED = {"federation.screening.enabled": False}
ROBUST = UNDEFENDED | {"federation.aggregator": "multi_krum", "federation.tolerate": 2, "federation.mixing": True}


def measure(name: str, data: PreparedData, changes: dict[str, Any]) -> Row:
    config = load_config(FOUR_LAYERS, SETTINGS | changes)
    return saved("bad_sites", name, lambda: described(train_in_process(config, data)))


def accuracies(row: Row) -> str:
    return f"{row['labels_10000']:.1f} / {row['labels_100']:.1f}"


def left_out(row: Row, sites: range) -> str:
    counts = {key: count for key, count in row["rejected"].items() if int(key.split(":")[0]) in sites}
    reasons = ", ".join(sorted({key.split(":")[1] for key in counts}))
    return f"{sum(counts.values())} of {sum(row['asked'][str(site)] for site in sites)} {reasons}".strip()


def main() -> None:
    torch.set_num_threads(1)
    config = load_config(FOUR_LAYERS, SETTINGS)
    data = prepare_data(config, Workspace.current().cache)
    # The bad sites are the last, so the honest keep their numbers, and with them their batches and views.
    honest_data = data.model_copy(update={"sites": data.sites[:HONEST]})
    honest = measure(
        "honest", honest_data, {"federation.sites": HONEST, "train.steps": HONEST * ROUNDS * STEPS_A_ROUND}
    )
    untrained = saved("bad_sites", "untrained", lambda: probe(build_objective(config, data.spec)))
    print(f"Accuracy from 10,000 / 100 labels. Untrained: {accuracies(untrained)}. Honest six: {accuracies(honest)}.")
    print("| fault | screened | undefended | bad updates left out | honest left out | the honest six's weights |")
    for fault in sys.argv[1:] or [*SITE_FAULTS, "collapse"]:
        inject = {"inject": [{"fault": fault, "site": site} for site in range(HONEST, SITES)]}
        screened, undefended = measure(fault, data, inject), measure(f"{fault}-undefended", data, inject | UNDEFENDED)
        cells = [fault, accuracies(screened), accuracies(undefended)]
        cells += [left_out(screened, range(HONEST, SITES)), left_out(screened, range(HONEST))]
        print("|", " | ".join([*cells, str(screened["weights_hash"] == honest["weights_hash"])]), "|", flush=True)
        if fault == "alie":
            print("alie, multi_krum with mixing, no screening:", accuracies(measure("robust", data, inject | ROBUST)))


if __name__ == "__main__":
    main()
