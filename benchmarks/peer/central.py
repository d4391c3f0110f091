"""Prints lightly's images a second.   python central.py THREADS LOADER_WORKERS PRECISION"""

import json
import sys
import time

import torch
from recipe import BATCH, Trainer, training_set

WARM_STEPS, TIMED_STEPS = 10, 150


def main() -> None:
    threads, workers = map(int, sys.argv[1:3])
    torch.set_num_threads(threads)
    trainer = Trainer(training_set()[0], WARM_STEPS + TIMED_STEPS, workers, mixed=sys.argv[3] == "bfloat16")
    trainer.train(WARM_STEPS)
    began = time.perf_counter()
    trainer.train(TIMED_STEPS)
    print(json.dumps({"images": TIMED_STEPS * BATCH / (time.perf_counter() - began)}))


if __name__ == "__main__":
    main()
