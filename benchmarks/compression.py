"""What compressing updates saves and costs on four-layers.yaml, and how many honest updates screening rejects.

python benchmarks/compression.py [none | int8 | topk]...
"""

import functools
import sys

import torch
from commands import FOUR_LAYERS
from harness import train_in_process
from study import Row, described, saved

from jepaflow.configs.loading import load_config
from jepaflow.configs.model import ViewsConfig
from jepaflow.tasks.sharding.store import Store

SEED = 1  # not one that screening's thresholds were set on


def measure(compression: str) -> Row:
    settings = {"seed": SEED, "train.threads": 1, "train.steps": 3600, "views": ViewsConfig().model_dump()}
    config = load_config(FOUR_LAYERS, settings | {"federation.compression": compression})
    trained = train_in_process(config)
    # Every update of a run has the same size; this counts all of its files, with the parity and the manifest.
    update = str(trained.history[-1].entries[0].reply.update)
    return {"bytes": Store(str(trained.folder.store)).manifest(update).stored_bytes} | described(trained)


def main() -> None:
    torch.set_num_threads(1)
    plain = saved("compression", "none", functools.partial(measure, "none"))
    print("| compression | bytes an update | fewer | 10,000 labels | 100 labels | honest updates rejected |")
    for compression in sys.argv[1:] or ("none", "int8", "topk"):
        row = saved("compression", compression, functools.partial(measure, compression))
        print(
            f"| {compression} | {row['bytes']:,} | {plain['bytes'] / row['bytes']:.1f}× | {row['labels_10000']:.1f} | "
            f"{row['labels_100']:.1f} | {sum(row['rejected'].values())} of {sum(row['asked'].values())} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
